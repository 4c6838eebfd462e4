"""Which task a job runs, and each task's counts and timings.

A worker names the task of each job that it settles. Otherwise the name is read from the start of
the payload, which is the only thing that the store ever reads in one.

Counts and timings are also kept for recent periods, in a ring for each length of period. Counts
gather in an open period first, so that the rings are seldom written.
"""

import math
import re
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from echomq.model.job import SECOND, Job
from echomq.model.state import Draft, Period, TaskTotals
from echomq.model.tuning import BYTES, MAX_COUNTED_TASKS, SHORT_PAYLOAD

__all__ = ["TaskCounts", "TaskHistory", "Timing"]

# By their length: how many are kept. They cover 5 minutes, 1 hour and 6 hours, and one is open.
TASK_PERIODS = {20 * SECOND: 16, 180 * SECOND: 21, 900 * SECOND: 25}
TASKS_AT_ONCE = 100  # For the timings of one heartbeat, and for one read.

UNNAMED = ""  # For tasks past `MAX_COUNTED_TASKS`, and payloads that were too long to read.

_JSON_NAME = re.compile(rb'\s*\[\s*"([^"]{1,256})"')


def name_in(payload: bytes) -> str | None:
    """None if the payload is not a task's."""
    if match := _JSON_NAME.match(payload):
        name = match[1]
    elif len(payload) > 3 and 0x91 <= payload[0] <= 0x94:
        width = {0xD9: 1, 0xDA: 2}.get(payload[1], 0)
        size = int.from_bytes(payload[2 : 2 + width]) if width else payload[1] - 0xA0
        name = payload[2 + width : 2 + width + size] if 0 < size <= (256 if width else 31) else b""
    else:
        return None
    return name.decode(errors="surrogateescape") or None


def may_read(q: Draft, job: Job) -> bool:
    """One command reads `BYTES` of long payloads at most."""
    size = len(job.payload)
    if size > SHORT_PAYLOAD and job.id not in q.read and sum(q.read.values()) + size <= BYTES:
        q.read[job.id] = size
    return size <= SHORT_PAYLOAD or job.id in q.read


def task_of(q: Draft, job: Job) -> str | None:
    return q.named.get(job.id) or (name_in(job.payload) if may_read(q, job) else UNNAMED)


def count_task(q: Draft, job: Job, field: str) -> None:
    """Completions count only if their worker names them, so that no plain row has to be read."""
    task = q.named.get(job.id) or None if field == "completed" else task_of(q, job)
    if task is not None:
        _add_count(q, task, TaskTotals(**{field: 1}))


def _add_count(q: Draft, task: str, counts: TaskTotals) -> str:
    """Gives the name that it is counted under."""
    if task not in q.tasks and len(q.tasks) >= MAX_COUNTED_TASKS:
        task = UNNAMED
    q.tasks = {**q.tasks, task: _sum(q.tasks.get(task, TaskTotals()), counts)}
    start = q.now - q.now % min(TASK_PERIODS)
    period = q.open_periods.get(task, Period(start))
    if period.start != start:
        _add_to_periods(q, task, period)
        period = Period(start)
    q.open_periods = {**q.open_periods, task: Period(start, _sum(period.counts, counts))}
    return task


def _sum(*counts: TaskTotals) -> TaskTotals:
    return TaskTotals(*map(sum, zip(*counts, strict=True)))


def merged(start: int, periods: Iterable[Period]) -> Period:
    """The sum of some periods."""
    counts = [TaskTotals()]
    runs: dict[int, int] = {}
    waits: dict[int, int] = {}
    for period in periods:
        counts.append(period.counts)
        for sums, histogram in ((runs, period.runs), (waits, period.waits)):
            for key, count in histogram.items():
                sums[key] = sums.get(key, 0) + count
    return Period(start, _sum(*counts), runs, waits)


def _add_to_periods(q: Draft, task: str, added: Period) -> None:
    for length, slots in TASK_PERIODS.items():
        key, start = (task, length, added.start // length % slots), added.start // length * length
        old = q.periods.get(key)
        parts = [old, added] if old and old.start == start else [added]
        q.periods = q.periods.set(key, merged(start, parts))


def bin_of(micros: float) -> int:
    """Four to each doubling. They start at 2, or Lua could take a histogram for a list."""
    return int(4 * math.log2(micros)) if micros >= 2 else 2


def middle_of(bin: int) -> float:
    """Microseconds, within 9.1% of every duration in the bin."""
    return float(2 ** ((bin + 0.5) / 4))


class Timing(NamedTuple):
    """Histograms of how long some of a task's runs took, and of how long their jobs had waited."""

    task: str
    runs: dict[int, int]
    waits: dict[int, int]


def add_timings(q: Draft, timings: Sequence[Timing]) -> None:
    for task, runs, waits in timings:
        name = _add_count(q, task, TaskTotals())
        _add_to_periods(q, name, Period(q.now, TaskTotals(), runs, waits))


class TaskHistory(NamedTuple):
    """The time, and each task's stored periods of one length, in no order.

    Some may be long past. The open period, which is of the shortest length, is one of them.
    """

    tasks: Sequence[str]  # `TASKS_AT_ONCE` at most.
    length: int  # One of `TASK_PERIODS`.

    def apply(self, q: Draft) -> tuple[int, list[list[Period]]]:
        def periods(task: str) -> list[Period]:
            keys = ((task, self.length, slot) for slot in range(TASK_PERIODS[self.length]))
            return [*filter(None, (q.open_periods.get(task), *map(q.periods.get, keys)))]

        return q.now, [*map(periods, self.tasks)]


class TaskCounts(NamedTuple):
    """Read each task's counts, by its name."""

    def apply(self, q: Draft) -> dict[str, TaskTotals]:
        return dict(q.tasks)
