"""Which runs a command line asks for."""

import sys
from collections.abc import Sequence
from dataclasses import dataclass

from benchmarks import environments, scenarios
from benchmarks.errors import BenchmarkError
from benchmarks.figures import Metric
from benchmarks.systems import ECHOMQ, SYSTEMS, System
from benchmarks.workloads import METRICS, WORKLOADS, Workload

_EVERY_SCENARIO = "scenarios"


@dataclass(frozen=True)
class Plan:
    runs: dict[Workload, list[System]]
    scenarios: dict[str, scenarios.Scenario]
    rounds: int
    seconds: float
    payload_size: int
    commits: list[System]
    skipped: list[str]
    """The peers that this Python cannot run, and why."""

    @property
    def systems(self) -> list[System]:
        used = {system for systems in self.runs.values() for system in systems}
        if self.scenarios:
            used |= {ECHOMQ, *self.commits}
        return [system for system in (*SYSTEMS.values(), *self.commits) if system in used]


def make_plan(
    only: Sequence[str],
    names: Sequence[str],
    revisions: Sequence[str],
    rounds: int,
    seconds: float,
    payload_size: int,
) -> Plan:
    known = scenarios.discover() if only else {}
    choices = [*(metric.name for metric in METRICS), *known]
    for word in only:
        if word != _EVERY_SCENARIO and not any(_selects(word, name) for name in choices):
            raise BenchmarkError(f"no workload is named {word!r}; choose from {', '.join(choices)}")
    for name in names:
        if name not in SYSTEMS:
            raise BenchmarkError(f"no system is named {name!r}; choose from {', '.join(SYSTEMS)}")

    metrics = [m for m in METRICS if not only or any(_selects(word, m.name) for word in only)]
    commits = [environments.at_revision(revision) for revision in dict.fromkeys(revisions)]
    systems = [system for system in SYSTEMS.values() if system.name in names]
    if commits:
        systems = list(dict.fromkeys([ECHOMQ, *commits, *systems]))
    too_new = [system for system in systems if system.python > sys.version_info]
    skipped = [
        "{}: it needs Python {}.{} or later (make bench BENCH_PYTHON=3.14)".format(
            it.title, *it.python
        )
        for it in too_new
        if any(_needed(workload, it, metrics) for workload in WORKLOADS)
    ]
    systems = [system for system in systems if system not in too_new]
    runs = {
        workload: taking_part
        for workload in WORKLOADS
        if (taking_part := [system for system in systems if _needed(workload, system, metrics)])
    }
    chosen = {
        name: scenario
        for name, scenario in known.items()
        if any(word == _EVERY_SCENARIO or _selects(word, name) for word in only)
    }
    if not runs and not chosen:
        raise BenchmarkError(
            "; ".join(["there is nothing to run for those workloads and systems", *skipped])
        )
    return Plan(runs, chosen, rounds, seconds, payload_size, commits, skipped)


def _selects(word: str, name: str) -> bool:
    return name == word or name.startswith(f"{word}-")


def _needed(workload: Workload, system: System, metrics: Sequence[Metric]) -> bool:
    if not system.is_peer:
        wanted = {metric.name for metric in metrics}
    else:
        wanted = {name for metric in metrics for name in metric.compared_with}
    takes_part = workload.kind in system.kinds and workload.suits(system)
    return takes_part and not wanted.isdisjoint(workload.gives)
