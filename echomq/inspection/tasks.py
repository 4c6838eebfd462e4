"""Each task's figures: its lifetime counts, and its recent rates and timings."""

from __future__ import annotations

from bisect import bisect_left
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from datetime import datetime
from itertools import accumulate, pairwise

from echomq import model
from echomq.errors import InvalidInput
from echomq.model import Period, TaskTotals
from echomq.model.job import SECOND, moment
from echomq.model.task_counts import TASK_PERIODS, TASKS_AT_ONCE, merged, middle_of
from echomq.queue import Queue, validation
from echomq.styles import BLOCKING, block

__all__ = ["TaskRates", "TaskSummary", "task_totals", "tasks"]

# By name, the length of the periods that a span is read in.
SPANS = dict(zip(("5m", "1h", "6h"), TASK_PERIODS, strict=True))
_ENOUGH = 5  # Runs. With fewer, a change is taken for chance.
_SLOW = 0.01  # Seconds. A task that is quicker than this has not become slow.


@dataclass(frozen=True)
class TaskRates:
    """What one task did in a period. Times are in seconds, and None if nothing ran."""

    at: datetime
    """When the period ended."""
    seconds: float
    """The length of the period."""
    completed: int
    """How many jobs completed."""
    failed: int
    """How many attempts failed, whether retried or not."""
    dead: int
    """How many jobs died."""
    cancelled: int
    """How many jobs were cancelled."""
    throughput: float
    """The jobs completed per second."""
    failure_rate: float | None
    """The share that failed of the attempts that completed or failed, from 0 to 1."""
    run_p50: float | None
    """The median time that it ran."""
    run_p95: float | None
    """The 95th percentile of the time that it ran."""
    wait_p50: float | None
    """The median time that its jobs were pending."""
    wait_p95: float | None
    """The 95th percentile of the time that its jobs were pending."""

    @classmethod
    def of(cls, period: Period, end: int) -> TaskRates:
        completed, cancelled, dead, failed = period.counts
        seconds = (end - period.start) / SECOND
        return cls(
            moment(end),
            seconds,
            completed,
            failed,
            dead,
            cancelled,
            completed / seconds,
            failed / (completed + failed) if completed or failed else None,
            *_percentiles(period.runs),
            *_percentiles(period.waits),
        )


@dataclass(frozen=True)
class TaskSummary:
    """One task, as `inspection.tasks` returns it."""

    name: str
    """The task's name. It is empty for the tasks that are not known."""
    queues: list[str]
    """The names of the queues that it has run on."""
    totals: TaskTotals
    """Its lifetime counts."""
    recent: TaskRates
    """Its rates over the span, up to this moment."""
    # Its last quarter of the span, against the first half.
    is_failing_more: bool
    """Whether its failure rate has clearly risen."""
    is_slower: bool
    """Whether its run time has clearly risen."""
    history: list[TaskRates]
    """The span's finished periods, oldest first."""


def _percentiles(histogram: Mapping[int, int]) -> tuple[float | None, float | None]:
    """The 50th and the 95th, in seconds."""
    if not histogram:
        return None, None
    bins = sorted(histogram)
    ranks = [*accumulate(map(histogram.__getitem__, bins))]
    p50, p95 = (bins[bisect_left(ranks, ranks[-1] * n / 100)] for n in (50, 95))
    return middle_of(p50) / SECOND, middle_of(p95) / SECOND


def _readable(name: str) -> str:
    """Any producer may have written a name, and it need not be UTF-8."""
    return name.encode(errors="backslashreplace").decode()


def task_totals(queue: Queue) -> dict[str, model.TaskTotals]:
    """Return the lifetime counts of each task on `queue`, by the task's name.

    The empty name stands for tasks that are not known.
    """
    counts = block(queue.send(BLOCKING, model.TaskCounts()))
    return {_readable(name): counts[name] for name in sorted(counts)}


def _highest(field: str) -> Callable[[TaskSummary], object]:
    return lambda task: -(getattr(task.recent, field) or 0)


def _by_change(task: TaskSummary) -> object:
    return not task.is_failing_more, not task.is_slower, -task.recent.failed, -task.recent.completed


ORDERS: dict[str, Callable[[TaskSummary], object]] = {
    "change": _by_change,
    "name": lambda task: task.name,
    "throughput": _highest("throughput"),
    "failures": _highest("failure_rate"),
    "dead": _highest("dead"),
    "run-p50": _highest("run_p50"),
    "run-p95": _highest("run_p95"),
    "wait-p50": _highest("wait_p50"),
    "wait-p95": _highest("wait_p95"),
}


def tasks(
    queues: Sequence[Queue],
    span: str = "5m",
    *,
    name: str | None = None,
    sort: str = "change",
    histories: slice = slice(None),
) -> list[TaskSummary]:
    """Return the throughput, failure rate and timings of every task that has run.

    Args:
        queues: The queues to read.
        span: How far back to look: "5m", "1h" or "6h".
        name: Return only the task with this name.
        sort: "name", "throughput", "failures", "dead", "run-p50", "run-p95", "wait-p50" or
            "wait-p95". With "change", the tasks that have changed for the worse come first, and
            then those with the most failures.
        histories: Only the tasks in this slice of the result have their `history` filled in.
    """
    for option, given, choices in (("span", span, SPANS), ("sort", sort, ORDERS)):
        if given not in choices:
            shown = validation.shown(given)
            raise InvalidInput(f"{option} must be one of {', '.join(choices)}, not {shown}")
    length, times = SPANS[span], []
    totals: dict[str, dict[str, TaskTotals]] = defaultdict(dict)
    stored: dict[str, list[Period]] = defaultdict(list)
    for queue in queues:
        counts = queue.backend.run(queue.name, model.TaskCounts())
        names = [each for each in sorted(counts) if name in (None, _readable(each))]
        for first in range(0, len(names), TASKS_AT_ONCE):
            some = names[first : first + TASKS_AT_ONCE]
            now, periods = queue.backend.run(queue.name, model.TaskHistory(some, length))
            times.append(now)
            for task, each in zip(some, periods, strict=True):
                totals[_readable(task)][queue.name] = counts[task]
                stored[_readable(task)] += each
    now = min(times, default=0)
    starts = range((now // length + 1 - TASK_PERIODS[length]) * length, now + 1, length)
    found = [_summary(task, totals[task], stored[task], starts, now) for task in sorted(totals)]
    found.sort(key=ORDERS[sort])  # type: ignore[arg-type]
    found[histories] = [
        replace(task, history=_history(stored[task.name], starts)) for task in found[histories]
    ]
    return found


def _summary(
    name: str, totals: dict[str, TaskTotals], periods: list[Period], starts: range, now: int
) -> TaskSummary:
    cuts = starts[0], starts[len(starts) // 2], starts[-1 - len(starts) // 4], now + 1
    early, middle, late = (
        merged(start, (period for period in periods if start <= period.start < end))
        for start, end in pairwise(cuts)
    )
    return TaskSummary(
        name=name,
        queues=[*totals],
        totals=TaskTotals(*map(sum, zip(*totals.values(), strict=True))),
        recent=TaskRates.of(merged(starts[0], (early, middle, late)), now),
        is_failing_more=_is_failing_more(early.counts, late.counts),
        is_slower=_is_slower(early.runs, late.runs),
        history=[],
    )


def _is_failing_more(early: TaskTotals, late: TaskTotals) -> bool:
    before, after = (each.failed / (each.completed + each.failed or 1) for each in (early, late))
    is_enough = min(early.completed + early.failed, late.failed) >= _ENOUGH
    return is_enough and after >= min(2 * before + 0.05, before + 0.25)


def _is_slower(early: Mapping[int, int], late: Mapping[int, int]) -> bool:
    if min(sum(early.values()), sum(late.values())) < _ENOUGH:
        return False
    before, after = (_percentiles(runs)[1] or 0 for runs in (early, late))
    return after >= max(2 * before, _SLOW)


def _history(periods: list[Period], starts: range) -> list[TaskRates]:
    parts = defaultdict(list)
    for period in periods:
        parts[period.start // starts.step * starts.step].append(period)
    return [
        TaskRates.of(
            each[0]._replace(start=start)
            if len(each := parts[start]) == 1
            else merged(start, each),
            start + starts.step,
        )
        for start in starts[:-1]
    ]
