"""The results as tables for a terminal, as Markdown and as JSON."""

import json
import statistics
from dataclasses import dataclass
from typing import Any, NamedTuple

from rich import box
from rich.console import Console
from rich.table import Table

from benchmarks.figures import Metric, rounded
from benchmarks.results import FIELDS, Lead, Results
from benchmarks.systems import ECHOMQ, System
from benchmarks.workloads import METRICS

_LEGEND = (
    "Medians, with the lowest and highest round. A ratio above 1 means that EchoMQ is ahead. "
    "The drain with every default is set against the peers' best tuned drain, and one caller "
    "against their best in either calling style. Pickup on several queues is set against "
    "their pickup on one."
)
_COMMIT_LEGEND = (
    "The ratio is the working tree's figure divided by the commit's in the same round: the median, "
    "with the lowest and highest. Above 1 is better for a rate, and worse for a time or a size."
)


class _Grid(NamedTuple):
    title: str
    header: list[str]
    rows: list[list[str]]
    note: str = ""


@dataclass(frozen=True)
class Report:
    results: Results
    systems: list[System]
    facts: dict[str, str]

    def show(self, console: Console) -> None:
        # The summary comes last, where the eye is when the run ends.
        for grid in reversed(self._grids()):
            table = Table(*grid.header, title=grid.title, caption=grid.note, box=box.SIMPLE_HEAD)
            for row in grid.rows:
                table.add_row(*row)
            console.print(table)
        for failure in self.results.failures:
            console.print(f"{failure.system} failed at {failure.workload}:", style="bold red")
            console.print(failure.reason, soft_wrap=True)

    def to_markdown(self) -> str:
        blocks = []
        for grid in self._grids():
            rows = [grid.header, ["---"] * len(grid.header), *grid.rows]
            table = "\n".join(f"| {' | '.join(row)} |" for row in rows)
            blocks += [f"## {grid.title}", grid.note, table]
        if self.results.failures:
            failed = (f"- {each.system}: {each.workload}" for each in self.results.failures)
            blocks += ["## Failed runs", "\n".join(failed)]
        return "\n\n".join(filter(None, blocks)) + "\n"

    def to_json(self) -> str:
        document = {
            "setup": self.facts,
            "systems": {
                system.name: {
                    "title": system.title,
                    "version": system.version,
                    "packages": system.packages,
                    "acknowledges": system.acknowledges,
                    "durability": system.durability,
                }
                for system in self.systems
            },
            "metrics": {metric.name: self._entry(metric) for metric in self._metrics()},
            "failures": [failure._asdict() for failure in self.results.failures],
        }
        return json.dumps(document, indent=2) + "\n"

    def _entry(self, metric: Metric) -> dict[str, Any]:
        return {
            "title": metric.title,
            "unit": metric.unit,
            "systems": {
                system.name: {
                    "median": statistics.median(values),
                    "min": min(values),
                    "max": max(values),
                    "samples": values,
                }
                for system, values in self.results.samples[metric].items()
            },
            "ratios": {
                field: {"ratio": lead.ratio, "rival": lead.rival.name}
                for field, among in FIELDS.items()
                if (lead := self.results.lead(metric, among))
            },
            "against": {
                system.name: {"ratio": statistics.median(ratios), "samples": ratios}
                for system in self.systems
                if system.commit and (ratios := self.results.ratios(metric, system))
            },
        }

    def _metrics(self) -> list[Metric]:
        ordered = dict.fromkeys([*METRICS, *self.results.samples])
        return [metric for metric in ordered if metric in self.results.samples]

    def _grids(self) -> list[_Grid]:
        setup = _Grid("Setup", ["Item", "Value"], [list(fact) for fact in self.facts.items()])
        grids = [self._against(system) for system in self.systems if system.commit]
        if not grids or any(system.is_peer for system in self.systems):
            grids += [self._summary(), self._ranking()]
        return [grid for grid in (*grids, self._versions(), setup) if grid.rows]

    def _against(self, commit: System) -> _Grid:
        rows = []
        for metric in self._metrics():
            samples, ratios = self.results.samples[metric], self.results.ratios(metric, commit)
            columns = samples.get(ECHOMQ, []), samples.get(commit, []), ratios
            rows.append([f"{metric.title} ({metric.unit})", *map(_median_and_spread, columns)])
        header = ["Workload", "Working tree", commit.title, "Ratio"]
        return _Grid(f"Against {commit.title}", header, rows, _COMMIT_LEGEND)

    def _summary(self) -> _Grid:
        rows = [
            [
                f"{metric.title} ({metric.unit})",
                _median_and_spread(ours),
                *(_lead(self.results.lead(metric, among)) for among in FIELDS.values()),
            ]
            for metric in self._metrics()
            if (ours := self.results.samples[metric].get(ECHOMQ))
        ]
        header = ["Workload", ECHOMQ.title, *(f"vs {field}" for field in FIELDS)]
        return _Grid("Summary", header, rows, _LEGEND)

    def _ranking(self) -> _Grid:
        rows = []
        for metric in self._metrics():
            samples = self.results.samples[metric]
            if samples.keys() == {ECHOMQ}:
                continue
            ranked = sorted(
                samples.items(),
                key=lambda item: statistics.median(item[1]),
                reverse=not metric.lower_is_better,
            )
            for place, (system, values) in enumerate(ranked):
                title = "" if place else f"{metric.title} ({metric.unit})"
                rows.append([title, system.title, _median_and_spread(values)])
        return _Grid("Every system, best first", ["Workload", "System", "Median (spread)"], rows)

    def _versions(self) -> _Grid:
        rows = [
            [it.title, it.version, "yes" if it.acknowledges else "no", it.durability]
            for it in self.systems
        ]
        return _Grid("Systems", ["System", "Version", "Acknowledges", "Durability"], rows)


def _median_and_spread(values: list[float]) -> str:
    if not values:
        return ""
    median = rounded(statistics.median(values))
    if len(values) == 1:
        return median
    return f"{median} ({rounded(min(values))} to {rounded(max(values))})"


def _lead(lead: Lead | None) -> str:
    if lead is None:
        return ""
    return f"{rounded(lead.ratio)}x {lead.rival.title}, {rounded(lead.rival_median)}"
