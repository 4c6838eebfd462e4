"""Listing jobs: filters, bounded scans, pages, and dead jobs grouped by error."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from datetime import datetime
from itertools import islice

from echomq import ids, model
from echomq.inspection import previews
from echomq.inspection.previews import task_of
from echomq.model import Job, State
from echomq.model.job import FINISHED, moment
from echomq.model.tuning import BATCH
from echomq.queue import Queue, validation
from echomq.styles import BLOCKING, iterate

__all__ = [
    "DeadJobs",
    "ErrorGroup",
    "Filter",
    "JobPage",
    "JobRow",
    "dead_by_error",
    "error_kind",
    "jobs",
    "replay",
]

_SHORT = 256
SCAN_JOBS = 5000
SCAN_BYTES = 32 << 20
_VARYING = re.compile(
    r"""(?P<id>
          \bJOB[0-9A-Za-z]{11}\b
        | \b[0-9a-fA-F]{8}(?:-[0-9a-fA-F]{4}){3}-[0-9a-fA-F]{12}\b
        | \b0x[0-9a-fA-F]+\b
        | (?<![0-9A-Za-z])(?!\d+\b)(?=[a-f]*\d)[0-9a-f]{8,}\b
        )
        | (?<![0-9A-Za-z])\d+(?:[.,]\d+)*  # Not the digits of a name, as in S3Error.
    """,
    re.VERBOSE,
)


def error_kind(error: str | None) -> str:
    """An error's text with `<id>` and `<n>` for the parts that differ from job to job."""
    return _VARYING.sub(lambda match: "<id>" if match["id"] else "<n>", error or "no error text")


@dataclass(frozen=True)
class Filter:
    """A job must fit every part that is given."""

    task: str | None = None  # Its full name, or the end of it after a dot.
    group: str | None = None
    error: str | None = None  # Part of its last error or of that error's kind, in any case.
    kind: str | None = None  # Exactly the `error_kind` of its last error.

    def __bool__(self) -> bool:
        return any((self.task, self.group, self.error, self.kind))

    def accepts(self, job: Job) -> bool:
        return self.accepts_row(job) and (
            not self.task or f".{task_of(job.payload) or ''}".endswith(f".{self.task}")
        )

    def accepts_row(self, job: Job) -> bool:
        """All that can be told without the payload."""
        if self.group and job.group != self.group:
            return False
        if self.kind and error_kind(job.last_error) != self.kind:
            return False
        if not self.error:
            return True
        texts = (job.last_error, error_kind(job.last_error)) if job.last_error else ()
        return any(self.error.casefold() in text.casefold() for text in texts)


ANY = Filter()


def with_payloads(queue: Queue, ids: Sequence[str]) -> Iterator[Job | None]:
    """Lazily, so that a caller that has seen enough reads no more."""
    return iterate(queue.fetch(BLOCKING, ids, payloads=True, results=False))


class Scan:
    """Finished jobs come newest first, and the others in the store's order.

    A cursor is a position, so jobs that come or go between two scans can shift it.
    """

    def __init__(
        self, queue: Queue, state: State, where: Filter, cursor: int | None, most: int
    ) -> None:
        self._queue, self._state, self._where = queue, state, where
        self._most = validation.whole("scan", most, 1)
        summary = queue.backend.run(queue.name, model.Stats())
        self.now, self.total = summary.now, summary.sizes[state]
        self._backwards = state in FINISHED
        first = self.total if self._backwards else 0
        start = first if cursor is None else min(validation.whole("cursor", cursor, 0), self.total)
        self._places = range(start)[::-1] if self._backwards else range(start, self.total)
        self.scanned = 0

    @property
    def cursor(self) -> int | None:
        """Where to go on from. None at the end."""
        left = self._places[self.scanned :]
        return left[0] + self._backwards if left else None

    def __iter__(self) -> Iterator[Job]:
        size = 0
        while window := self._places[self.scanned : min(self.scanned + BATCH, self._most)]:
            start, rows = self.scanned, self._rows(window)
            wanted = {row.id: n for n, row in rows if self._where.accepts_row(row)}
            for n, job in zip(wanted.values(), with_payloads(self._queue, [*wanted]), strict=True):
                self.scanned = start + n + 1
                if job and job.state is self._state and self._where.accepts(job):
                    yield job
                size += len(job.payload) if job else 0
                if size >= SCAN_BYTES:
                    return
            self.scanned = start + len(window)

    def _rows(self, window: range) -> list[tuple[int, Job]]:
        """Without their bodies, each after its place in the window."""
        offset = min(window[0], window[-1])
        command = model.List(self._state, offset, len(window), payloads=False, results=False)
        page = self._queue.backend.run(self._queue.name, command)
        rows = [(window.index(offset + n), row) for n, row in enumerate(page) if row]
        return rows[::-1] if self._backwards else rows


@dataclass(frozen=True)
class JobRow:
    id: str
    queue: str
    state: State
    task: str | None  # None for a raw payload.
    arguments: str  # The start of them, or of the raw payload.
    created: datetime  # The time in its id.
    since: datetime  # When it entered its state or, while scheduled, when it is due.
    group: str | None
    priority: int
    failures: int  # This and the next: since it was enqueued or last replayed.
    lost: int
    last_error: str | None
    progress: str | None
    tags: dict[str, str]
    started: datetime | None  # Its current or latest attempt.
    ended: datetime | None
    attempts: int  # How many times it has run.
    token: int  # Of its latest lease.
    lease_expired: bool
    stranded: bool  # It died of a dependency, so it cannot be replayed itself.
    dependants: int  # How many jobs depend on it directly, and still need it.

    @classmethod
    def of(cls, queue: str, job: Job) -> JobRow:
        task, arguments, _ = previews.of_payload(job.payload, _SHORT)
        return cls(
            id=job.id,
            queue=queue,
            state=job.state,
            task=task,
            arguments=arguments.text,
            created=ids.time_of(job.id),
            since=job.since,
            group=job.group,
            priority=job.priority,
            failures=job.failures,
            lost=job.lost,
            last_error=job.last_error,
            progress=previews.of_value(job.progress, _SHORT).text if job.progress else None,
            tags=dict(job.tags),
            started=moment(run.started) if (run := job.last_run) else None,
            ended=job.since if job.state in FINISHED else None,
            attempts=job.times_run,
            token=job.attempts,
            lease_expired=job.lease_expired,
            stranded=job.stranded,
            dependants=job.pins,
        )


@dataclass(frozen=True)
class JobPage:
    jobs: list[JobRow]
    cursor: int | None  # Pass it back for more. With a filter, even an empty page may have one.
    scanned: int
    total: int  # In that state, whatever the filter.
    now: datetime


def jobs(
    queue: Queue,
    state: State | str,
    where: Filter = ANY,
    *,
    cursor: int | None = None,
    limit: int = 50,
    scan: int = SCAN_JOBS,
) -> JobPage:
    """Up to `limit` jobs, found among the next `scan` jobs or 32 MiB. Finished: newest first."""
    found = Scan(queue, validation.state(state), where, cursor, scan)
    rows = [
        JobRow.of(queue.name, job) for job in islice(found, validation.whole("limit", limit, 1))
    ]
    return JobPage(rows, found.cursor, found.scanned, found.total, moment(found.now))


@dataclass(frozen=True)
class ErrorGroup:
    queue: str
    kind: str  # `Filter(kind=...)` chooses exactly this group.
    count: int
    tasks: dict[str, int]  # The commonest first. Raw payloads are not counted here.
    example: str  # The id of the newest.
    error: str | None  # That job's own text.
    first: datetime
    last: datetime


@dataclass(frozen=True)
class DeadJobs:
    groups: list[ErrorGroup]  # The largest first.
    cursor: int | None  # Not None if older jobs were left uncounted.
    scanned: int
    total: int
    now: datetime


def dead_by_error(
    queue: Queue, where: Filter = ANY, *, cursor: int | None = None, scan: int = SCAN_JOBS
) -> DeadJobs:
    """Of the newest `scan` dead jobs."""
    found = Scan(queue, State.DEAD, where, cursor, scan)
    kinds: dict[str, list[tuple[Job, str | None]]] = {}
    for job in found:
        member = job._replace(payload=b""), task_of(job.payload)
        kinds.setdefault(error_kind(job.last_error), []).append(member)
    groups = [_group(queue.name, kind, members) for kind, members in kinds.items()]
    groups.sort(key=lambda group: -group.count)
    return DeadJobs(groups, found.cursor, found.scanned, found.total, moment(found.now))


def _group(queue: str, kind: str, members: list[tuple[Job, str | None]]) -> ErrorGroup:
    newest, oldest = members[0][0], members[-1][0]
    tasks = dict(Counter(task for _, task in members if task).most_common())
    return ErrorGroup(
        queue, kind, len(members), tasks, newest.id, newest.last_error, oldest.since, newest.since
    )


def replay(queue: Queue, where: Filter = ANY) -> int:
    """Replay every dead job that fits and can be, however many there are. Gives how many."""
    return queue.replay_all(where.accepts if where else None)
