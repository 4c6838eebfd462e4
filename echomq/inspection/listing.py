"""Pages of jobs."""

from __future__ import annotations

from dataclasses import dataclass
from datetime import datetime
from itertools import islice

from echomq import ids
from echomq.inspection import excerpts
from echomq.inspection.filters import ANY, Filter
from echomq.inspection.scanning import SCAN_JOBS, Scan
from echomq.model import Job, State
from echomq.model.job import moment
from echomq.queue import Queue, validation

_SHORT = 256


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

    @classmethod
    def of(cls, queue: str, job: Job) -> JobRow:
        task, arguments, _ = excerpts.of_payload(job.payload, _SHORT)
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
            progress=excerpts.of_value(job.progress, _SHORT).text if job.progress else None,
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
    walk = Scan(queue, validation.state(state), where, cursor, scan)
    rows = [JobRow.of(queue.name, job) for job in islice(walk, validation.whole("limit", limit, 1))]
    return JobPage(rows, walk.cursor, walk.scanned, walk.total, moment(walk.now))
