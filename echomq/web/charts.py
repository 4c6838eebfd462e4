"""Charts and sparklines, of queues' rates and of tasks'.

Each point is an interval that has ended, drawn as a level step, so nothing is drawn between points.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from datetime import timedelta
from typing import NamedTuple

from echomq.errors import InvalidInput
from echomq.inspection import Rates, TaskRates
from echomq.web import formats
from echomq.web.rendering import PageRequest

_WIDTH, _HEIGHT = 1000, 100
_NOTHING = "\N{EN DASH}"


class Span(NamedTuple):
    seconds: int
    points: int  # In a queue's charts.


SPANS = {"5m": Span(300, 30), "1h": Span(3600, 60), "6h": Span(21_600, 72)}


def span_of(request: PageRequest) -> str:
    if (span := request.query.get("span", "5m")) not in SPANS:
        raise InvalidInput(f"span must be one of {', '.join(SPANS)}")
    return span


class Measure(NamedTuple):
    title: str
    tone: str
    caption: str
    field: str
    show: Callable[[float], str]
    least: float  # The top of an axis with nothing on it.
    median: str = ""  # The field for a second line.

    def shown(self, rates: Rates | TaskRates | None) -> str:
        value = getattr(rates, self.field) if rates else None
        if value is None:
            return _NOTHING
        median = self.median and f"{self.show(getattr(rates, self.median))} / "
        return median + self.show(value)


QUEUE_MEASURES = (
    Measure("Throughput", "accent", "jobs completed", "completed", formats.rate, 1),
    Measure("Failures", "bad", "attempts failed", "failed", formats.rate, 0.1),
    Measure("Waiting time", "warn", "mean wait", "wait", formats.duration, 0.01),
)
TASK_MEASURES = (
    Measure("Throughput", "accent", "jobs completed", "throughput", formats.rate, 0.1),
    Measure("Failure rate", "bad", "of attempts", "failure_rate", formats.percent, 0.1),
    Measure("Run time", "accent", "p50 / p95", "run_p95", formats.duration, 0.01, "run_p50"),
    Measure("Waiting time", "warn", "p50 / p95", "wait_p95", formats.duration, 0.01, "wait_p50"),
)


@dataclass(frozen=True)
class Chart:
    measure: Measure
    value: str  # The large figure.
    levels: list[str]  # The labels of the vertical axis, from the top.
    times: list[str]  # Those of the horizontal one.
    line: str  # This and the next two are SVG paths.
    area: str
    median: str
    points: list[tuple[float, str, str]]  # Where, the value and the time.


def chart(
    measure: Measure, history: Sequence[Rates | TaskRates], recent: Rates | TaskRates | None
) -> Chart:
    values = [getattr(rates, measure.field) for rates in history]
    top = _round_up(max([measure.least, *filter(None, values)]), measure)
    runs = _steps(values, top)
    medians = [getattr(rates, measure.median) for rates in history if measure.median]
    step = timedelta(seconds=history[0].seconds if history else 0)
    clock = "%H:%M:%S" if step.seconds % 60 else "%H:%M"
    points = [
        (
            round(_WIDTH * (n + 0.5) / len(history), 1),
            measure.shown(rates),
            f"{rates.at - step:{clock}} to {rates.at:{clock}} UTC",
        )
        for n, rates in enumerate(history)
    ]
    shares = (1, 0.5, 0) if history else ()
    return Chart(
        measure=measure,
        value=measure.shown(recent),
        levels=[*map(measure.show, (top, top / 2)), "0"],
        times=[f"{history[-1].at - step * len(history) * share:{clock}}" for share in shares],
        line=_line(runs),
        area="".join(f"M{x} {_HEIGHT}V{y}{path}V{_HEIGHT}Z" for x, y, path in runs),
        median=_line(_steps(medians, top)),
        points=points,
    )


def sparkline(measure: Measure, history: Sequence[TaskRates]) -> str:
    """An SVG path."""
    values = [getattr(rates, measure.field) for rates in history]
    return _line(_steps(values, max([measure.least, *filter(None, values)])))


def _steps(values: Sequence[float | None], top: float) -> list[tuple[int, float, str]]:
    """For each run of known values: where it starts, and its path from there."""
    runs: list[tuple[int, float, str]] = []
    for n, value in enumerate(values):
        if value is not None:
            y = round(_HEIGHT * (1 - value / top), 1)
            if not n or values[n - 1] is None:
                runs.append((_WIDTH * n // len(values), y, ""))
            runs[-1] = *runs[-1][:2], f"{runs[-1][2]}V{y}H{_WIDTH * (n + 1) // len(values)}"
    return runs


def _line(runs: list[tuple[int, float, str]]) -> str:
    return "".join(f"M{x} {y}{path}" for x, y, path in runs)


def _round_up(peak: float, measure: Measure) -> float:
    """To a round number of the unit that it is shown in."""
    is_time = measure.show is formats.duration
    unit = next((unit for unit in (86_400, 3600, 60) if is_time and peak > unit), 1)
    scale: float = unit * 10.0 ** math.floor(math.log10(peak / unit))
    return next(scale * n for n in (1, 2, 3, 4, 6, 8, 10, 20) if scale * n >= peak)
