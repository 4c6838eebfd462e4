"""Dead jobs, counted by kind of error.

Counting reads every dead job, so a `DeadCounter` keeps its counts, in buckets of time. A bucket in
the past can only lose jobs, so its size tells whether it has to be read again. But the error of a
job that died of a dependency changes when that is replayed, so each count looks at some causes too.
"""

from __future__ import annotations

import heapq
import math
import threading
import time
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from datetime import UTC, datetime

from echomq import model
from echomq.inspection.indexes import cause_id, causes_of, with_cause, with_payloads
from echomq.inspection.previews import task_of
from echomq.model import State
from echomq.model.job import FOREVER, moment
from echomq.model.search import Brief, Position
from echomq.model.tuning import SCAN_BATCH
from echomq.queue import Queue
from echomq.queue.dependencies import current_causes
from echomq.styles import BLOCKING, block
from echomq.tasks.error_kinds import error_kind
from echomq.tasks.filters import ANY, Filter

__all__ = ["DeadCounter", "DeadJobs", "ErrorGroup", "dead_by_error"]

_BUCKET = 1000  # Jobs.
_SMALL = 50  # A smaller bucket is read again with its neighbour, so that buckets stay few.
_BUCKET_BYTES = 8 << 20
_CAUSES = 500  # About how many one count looks at again.


@dataclass(frozen=True)
class ErrorGroup:
    queue: str  # That of the example.
    kind: str  # `Filter(kind=...)` chooses exactly this group.
    count: int
    tasks: dict[str, int]  # The commonest first. Raw payloads are not counted here.
    example: str  # The id of the newest.
    error: str | None  # That job's own text.
    first: datetime
    last: datetime
    queues: dict[str, int]  # The fullest first.


@dataclass(frozen=True)
class DeadJobs:
    groups: list[ErrorGroup]  # The largest first.
    kinds: int  # How many groups there are, with those that were left out.
    scanned: int  # Less than `total` until the count is complete.
    total: int
    now: datetime


@dataclass(slots=True)
class _Tally:
    """One kind's jobs in one bucket."""

    example: str
    error: str | None
    last: int
    first: int
    tasks: dict[str | None, int] = field(default_factory=dict)


@dataclass(slots=True)
class _Bucket:
    """The jobs that died from `start` until the next bucket's."""

    start: int
    size: int = 0  # Of the entries that were read.
    tallies: dict[str, _Tally] = field(default_factory=dict)
    is_past: bool = True
    causes: dict[str, int] = field(default_factory=dict)  # By id, the hash of the text counted.
    checked: int = 0  # The number of the count that last looked at them.

    def add(self, job: Brief, task: str | None) -> None:
        """Jobs come newest first."""
        kind = error_kind(job.last_error)
        if not (tally := self.tallies.get(kind)):
            tally = self.tallies[kind] = _Tally(job.id, job.last_error, job.at, job.at)
        tally.first, tally.tasks[task] = job.at, tally.tasks.get(task, 0) + 1


class _QueueCounts:
    def __init__(self, queue: Queue, where: Filter) -> None:
        self._queue, self._where = queue, where
        self.buckets = [_Bucket(0)]  # The oldest first.
        self.counts: Counter[str] = Counter()
        self.tasks: dict[str, Counter[str | None]] = {}  # By kind.
        self.unread: list[_Bucket] = []
        self.now = self.total = 0

    @property
    def scanned(self) -> int:
        return min(sum(bucket.size for bucket in self.buckets), self.total)

    def check(self) -> None:
        """Forget each bucket that has changed, and join it to its small neighbours."""
        run, name = self._queue.backend.run, self._queue.name
        self.now = run(name, model.Stats()).now
        bounds, sizes = [*(bucket.start for bucket in self.buckets), FOREVER], []
        for n in range(0, len(self.buckets), SCAN_BATCH):
            sizes += run(name, model.Counts(State.DEAD, bounds[n : n + SCAN_BATCH + 1]))
        old, self.buckets, self.unread, self.total = self.buckets, [], [], sum(sizes)
        for bucket, size in zip(old, sizes, strict=True):
            if size != bucket.size or not bucket.is_past:
                self._count(bucket, -1)
                start = bucket.start
                while self.buckets and self.buckets[-1].size < _SMALL:
                    self._count(joined := self.buckets.pop(), -1)
                    start = joined.start
                    if self.unread and self.unread[-1] is joined:
                        self.unread.pop()
                self.unread.append(bucket := _Bucket(start))
            self.buckets.append(bucket)

    def _count(self, bucket: _Bucket, sign: int) -> None:
        for kind, tally in bucket.tallies.items():
            tasks = self.tasks.setdefault(kind, Counter())
            for task, count in tally.tasks.items():
                tasks[task] += sign * count
            self.counts[kind] += sign * sum(tally.tasks.values())
            if not self.counts[kind]:
                del self.counts[kind], self.tasks[kind]

    def ends(self, kind: str) -> tuple[_Tally, _Tally]:
        """A kind's oldest and newest tallies."""
        oldest, newest = (
            next(bucket.tallies[kind] for bucket in buckets if kind in bucket.tallies)
            for buckets in (self.buckets, reversed(self.buckets))
        )
        return oldest, newest

    def _fits(self, job: Brief, payload: bytes) -> bool:
        where = self._where
        if (where.since and moment(job.at) < where.since) or (
            where.until and moment(job.at) >= where.until
        ):
            return False
        return where.accepts_row(job) and where.accepts_payload(job, payload)

    def read(self, limit: int) -> int:
        """Split a bucket of about `limit` jobs off the newest unread one. Gives its size."""
        unread = self.unread[-1]
        n = next(n for n in range(len(self.buckets))[::-1] if self.buckets[n] is unread)
        end = self.buckets[n + 1].start if n + 1 < len(self.buckets) else FOREVER
        bucket, newest, read = _Bucket(unread.start), None, 0
        oldest = end
        for score, job, payload, cause in self._entries(unread.start, end):
            if (bucket.size >= limit or read >= _BUCKET_BYTES) and score < oldest:
                bucket.start = oldest  # Jobs that died together stay together.
                break
            newest, oldest, read = newest or score, score, read + len(payload)
            bucket.size += 1
            if job and cause:
                bucket.causes[cause] = hash(job.last_error)
            if job and self._fits(job, payload):
                bucket.add(job, task_of(payload))
        else:
            self.unread.pop()
        bucket.is_past = newest is None or newest < self.now
        above = [_Bucket(newest + 1)] if newest and end == FOREVER else []  # For later deaths.
        self.buckets[n : n + 1] = [*[unread] * (bucket.start > unread.start), bucket, *above]
        self._count(bucket, 1)
        return bucket.size

    def _entries(self, start: int, end: int) -> Iterator[tuple[int, Brief | None, bytes, str]]:
        """Each score, its job, the payload, and the id of its cause if that is still stored."""
        queue, size = self._queue, _SMALL * 2
        position: Position | None = (end, b"")
        while position:
            page = queue.backend.run(queue.name, model.Range(State.DEAD, position, True, size))
            entries = [(p[0], job) for p, job in page.entries if p != position and p[0] >= start]
            long = with_payloads(queue, [job.id for _, job in entries if job and not job.payload])
            causes = causes_of(queue, (job for _, job in entries))
            for score, job in entries:
                whole = next(long) if job and not job.payload else job
                cause = cause_id(job) if cause_id(job) in causes else ""
                yield score, with_cause(job, causes), whole.payload if whole else b"", cause
            position = page.last if page.last and page.last[0] >= start else None
            size = min(size * 5, SCAN_BATCH - _SMALL + 2)  # So that three commands fill a bucket.


class DeadCounter:
    """Counts again and again, reading only what has changed. Threads may share one."""

    def __init__(self, where: Filter = ANY) -> None:
        self._where, self._lock = where, threading.Lock()
        self._queues: dict[str, _QueueCounts] = {}
        self._counts = 0

    def count(
        self,
        queues: Sequence[Queue],
        *,
        limit: int | None = None,
        scan: int | None = None,
        seconds: float | None = None,
    ) -> DeadJobs:
        """The `limit` largest groups. It stops after about `scan` more jobs or so many `seconds`.

        The newest jobs are counted first. Call it again to go on.
        """
        with self._lock:
            deadline = time.monotonic() + (math.inf if seconds is None else seconds)
            self._check_causes(queues)
            for queue in queues:
                self._queues.setdefault(queue.name, _QueueCounts(queue, self._where)).check()
            chosen = {queue.name: self._queues[queue.name] for queue in queues}
            left = FOREVER if scan is None else scan
            while left > 0 and (behind := [each for each in chosen.values() if each.unread]):
                # Each queue is counted to the same share, so that early ranks are fair.
                next_up = min(behind, key=lambda each: each.scanned / max(each.total, 1))
                left -= next_up.read(min(_BUCKET, left))
                if time.monotonic() >= deadline:
                    break
            return _summary(chosen, limit)

    def _check_causes(self, queues: Sequence[Queue]) -> None:
        """Have a bucket read again if one of its causes has changed. They take turns."""
        self._counts += 1
        known = (self._queues[queue.name] for queue in queues if queue.name in self._queues)
        buckets = [bucket for each in known for bucket in each.buckets if bucket.causes]
        left = _CAUSES
        for bucket in sorted(buckets, key=lambda bucket: bucket.checked):
            causes = block(current_causes(BLOCKING, queues[0].backend, bucket.causes))
            bucket.is_past &= bucket.causes == {id: hash(text) for id, text in causes.items()}
            bucket.checked, left = self._counts, left - len(bucket.causes) - _SMALL
            if left <= 0:
                break


def _summary(queues: dict[str, _QueueCounts], limit: int | None) -> DeadJobs:
    counts: Counter[str] = Counter()
    for each in queues.values():
        counts.update(each.counts)
    largest = heapq.nlargest(limit or len(counts), counts, key=counts.__getitem__)
    groups = [_group(kind, queues) for kind in largest]
    groups.sort(key=lambda group: (group.count, group.last), reverse=True)
    total, now = sum(q.total for q in queues.values()), [q.now for q in queues.values()]
    scanned = sum(q.scanned if q.unread else q.total for q in queues.values())
    return DeadJobs(
        groups, len(counts), scanned, total, moment(max(now)) if now else datetime.now(UTC)
    )


def _group(kind: str, queues: dict[str, _QueueCounts]) -> ErrorGroup:
    having = {name: each for name, each in queues.items() if kind in each.counts}
    counts = Counter({name: each.counts[kind] for name, each in having.items()})
    tasks: Counter[str | None] = sum((each.tasks[kind] for each in having.values()), Counter())
    ends = {name: each.ends(kind) for name, each in having.items()}
    queue, (_, newest) = max(ends.items(), key=lambda entry: entry[1][1].last)
    return ErrorGroup(
        queue=queue,
        kind=kind,
        count=counts.total(),
        tasks={task: count for task, count in tasks.most_common() if task},
        example=newest.example,
        error=newest.error,
        first=moment(min(oldest.first for oldest, _ in ends.values())),
        last=moment(newest.last),
        queues=dict(counts.most_common()),
    )


def dead_by_error(
    queues: Queue | Sequence[Queue], where: Filter = ANY, *, scan: int | None = None
) -> DeadJobs:
    """Count all the dead jobs once, or about the newest `scan`."""
    return DeadCounter(where).count([queues] if isinstance(queues, Queue) else queues, scan=scan)
