"""The throughput, failure and waiting-time charts of some queues together."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from datetime import UTC, datetime
from itertools import groupby
from typing import NamedTuple

from echomq import inspection
from echomq.inspection import QueueSummary, Rates
from echomq.queue import Bus
from echomq.web import formats

MAX_QUEUES = 20  # Six hours of one queue are 2,160 samples.
_WIDTH, _HEIGHT = 1000, 100
_ENOUGH = 4  # Seconds. A step that has only just begun is mostly noise.


class Span(NamedTuple):
    seconds: int
    step: int  # The seconds behind one point.


SPANS = {"5m": Span(300, 10), "1h": Span(3600, 60), "6h": Span(21_600, 300)}


class Measure(NamedTuple):
    title: str
    tone: str
    caption: str
    read: Callable[[Rates], float | None]
    combine: Callable[[list[float]], float]  # Across queues.
    show: Callable[[float], str]
    least: float  # The top of an axis with nothing on it.


MEASURES = (
    Measure("Throughput", "accent", "jobs completed", lambda r: r.completed, sum, formats.rate, 1),
    Measure("Failures", "bad", "attempts failed", lambda r: r.failed, sum, formats.rate, 0.1),
    Measure("Waiting time", "warn", "mean wait", lambda r: r.wait, max, formats.duration, 0.01),
)


@dataclass(frozen=True)
class Chart:
    measure: Measure
    value: str  # Over the last minute.
    levels: list[str]  # The labels of the vertical axis, from the top.
    line: str  # This and the next are SVG paths.
    area: str
    points: list[tuple[float, str, str]]  # Where, the value and the time.


def charts(bus: Bus, queues: Sequence[QueueSummary], span: Span) -> list[Chart]:
    busiest = sorted(queues, key=lambda queue: -queue.claimed_total)[:MAX_QUEUES]
    seconds = span.seconds + 4 * span.step  # So that the line comes in from past the left edge.
    points = 2 * seconds // span.step
    histories = [inspection.history(bus.queue(q.name), seconds, points) for q in busiest]
    now = max(queue.now for queue in queues).timestamp()
    recent = [queue.recent for queue in queues if queue.recent]
    return [chart(measure, histories, recent, span, now) for measure in MEASURES]


def chart(
    measure: Measure, histories: list[list[Rates]], recent: list[Rates], span: Span, now: float
) -> Chart:
    # Steps are fixed to the clock, so that the line keeps its shape as it moves left.
    first = (int(now - span.seconds) // span.step - 1) * span.step
    starts = range(first, math.ceil(now), span.step)
    means = [_means(measure, history, starts) for history in histories]
    values = [_combined(measure, (each.get(start) for each in means)) for start in starts]
    top = _round_up(max([measure.least, *filter(None, values)]), measure)
    times = [min(start + span.step, now) for start in starts]
    xs = [round(_WIDTH * (1 - (now - time) / span.seconds), 1) for time in times]
    line = area = ""
    for is_known, pairs in groupby(zip(xs, values, strict=True), lambda pair: pair[1] is not None):
        if is_known:
            run = [(x, _HEIGHT * (1 - (value or 0) / top)) for x, value in pairs]
            path = "".join(f"L{x} {y:.1f}" for x, y in run)
            line += f"M{run[0][0]} {run[0][1]:.1f}{path}"
            area += f"M{run[0][0]} {_HEIGHT}{path}V{_HEIGHT}Z"
    points = [
        (x, _shown(measure, value), f"at {datetime.fromtimestamp(time, UTC):%H:%M:%S} UTC")
        for x, value, time in zip(xs, values, times, strict=True)
        if x >= 0
    ]
    latest = _shown(measure, _combined(measure, map(measure.read, recent)))
    return Chart(measure, latest, [*map(measure.show, (top, top / 2)), "0"], line, area, points)


def _means(measure: Measure, history: list[Rates], starts: range) -> dict[int, float]:
    """Each queue is sampled at its own moments: share its intervals out among the steps."""
    sums: dict[int, tuple[float, float]] = {}
    for rates in history:
        value, end = measure.read(rates), rates.at.timestamp()
        if value is None:
            continue
        begin = end - rates.seconds
        for start in range(int(begin) // starts.step * starts.step, math.ceil(end), starts.step):
            overlap = min(end, start + starts.step) - max(begin, start)
            total, seconds = sums.get(start, (0, 0))
            sums[start] = total + value * overlap, seconds + overlap
    return {
        start: total / seconds for start, (total, seconds) in sums.items() if seconds >= _ENOUGH
    }


def _combined(measure: Measure, values: Iterable[float | None]) -> float | None:
    known = [value for value in values if value is not None]
    return measure.combine(known) if known else None


def _shown(measure: Measure, value: float | None) -> str:
    return "\N{EN DASH}" if value is None else measure.show(value)


def _round_up(peak: float, measure: Measure) -> float:
    """To a round number of the unit that it is shown in."""
    is_time = measure.show is formats.duration
    unit = next((unit for unit in (86_400, 3600, 60) if is_time and peak > unit), 1)
    scale: float = unit * 10.0 ** math.floor(math.log10(peak / unit))
    return next(scale * n for n in (1, 2, 3, 4, 6, 8, 10, 20) if scale * n >= peak)
