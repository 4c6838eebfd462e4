"""Listing jobs a page at a time, and choosing all that match for a bulk action."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from datetime import UTC, datetime

from echomq import ids, model
from echomq.inspection import previews
from echomq.inspection.indexes import cause_id, causes_of, with_payloads
from echomq.inspection.walk import Found, Walk
from echomq.model import Job, State, Verdict
from echomq.model.job import FINISHED, moment
from echomq.queue import Bus, Queue, validation
from echomq.queue.batching import chunks
from echomq.styles import BLOCKING, block, iterate
from echomq.tasks import bulk
from echomq.tasks.bulk import Action, Match, Report
from echomq.tasks.error_kinds import error_kind
from echomq.tasks.filters import ANY, Filter

__all__ = [
    "Action",
    "Filter",
    "JobPage",
    "JobRow",
    "Match",
    "Report",
    "Selection",
    "change",
    "error_kind",
    "jobs",
    "replay",
    "select",
]

_SHORT = 256
SCAN_JOBS = 3000
MOST_URGENT_FIRST = (
    *(State.DEAD, State.ACTIVE, State.PENDING, State.SCHEDULED),
    *(State.BLOCKED, State.COMPLETED, State.CANCELLED),
)


@dataclass(frozen=True)
class JobRow:
    """One job of a `JobPage`. The fields that `Status` also has mean the same as there."""

    id: str
    """The job's id."""
    queue: str
    """The name of its queue."""
    state: State
    """Its state."""
    task: str | None
    """The name of its task, or None for a raw payload."""
    arguments: str
    """The start of its arguments or of its raw payload, as text."""
    created: datetime
    """The time in its id."""
    since: datetime
    """When it entered its state or, while scheduled, when it is due."""
    group: str | None
    """Its group, or None."""
    priority: int
    """Its priority."""
    failures: int
    """Its failed attempts since it was enqueued or last replayed."""
    lost: int
    """Its lost leases since it was enqueued or last replayed."""
    last_error: str | None
    """Its last error, as text."""
    progress: str | None
    """Its last report of progress, as text."""
    tags: dict[str, str]
    """Its tags."""
    started: datetime | None
    """When its current or latest attempt started."""
    ended: datetime | None
    """When it ended."""
    attempts: int
    """How many times it has run."""
    token: int
    """The token of its latest lease."""
    lease_expired: bool
    """Whether it is active under a lease that has run out."""
    stranded: bool
    """Whether it died because a dependency did, so that it cannot be replayed itself."""
    dependants: int
    """How many jobs depend on it directly, and still need it."""
    children: int
    """How many unfinished children would be cancelled with it."""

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
            children=job.live_children,
        )


@dataclass(frozen=True)
class JobPage:
    """One page of a list, as `inspection.jobs` returns it."""

    jobs: list[JobRow]
    """The jobs on this page."""
    cursor: str | None
    """Pass it back for the next page. With a filter, even an empty page may have one."""
    scanned: int
    """How many jobs were read to fill this page."""
    total: int
    """How many jobs are in the listed states, whatever the filter."""
    now: datetime
    """The server's time when this was read."""
    previous: str | None
    """The cursor of the page before."""
    backwards: bool
    """Whether the page was read from its end, so that `previous` continues the list."""
    sizes: dict[State, int]
    """How many jobs are in each state, whatever the filter."""


def jobs(
    queues: Queue | Sequence[Queue],
    state: State | str | Sequence[State | str] | None,
    where: Filter = ANY,
    *,
    cursor: str | None = None,
    limit: int = 50,
    scan: int = SCAN_JOBS,
) -> JobPage:
    """List a page of jobs, in one order over all the queues.

    Finished jobs come newest first, and several states come one after the other.

    Args:
        queues: One `Queue` or several.
        state: One state or several. With None, each page has some of the most recent jobs of every
            state, and there is no `previous`.
        where: A `Filter` that the jobs must fit.
        cursor: The `cursor` or `previous` of an earlier page.
        limit: The most jobs to return.
        scan: The most jobs to read in search of them. It also stops after 32 MiB.
    """
    given = [state] if isinstance(state, str) else state
    states = MOST_URGENT_FIRST if given is None else [*map(validation.state, given)]
    chosen = [queues] if isinstance(queues, Queue) else queues
    walk = Walk(chosen, states, where, cursor, together=state is None)
    found = walk.take(validation.whole("limit", limit, 1), validation.whole("scan", scan, 1))
    back = walk.turn(found[0] if found else None) if cursor and not walk.together else None
    rows = _rows(walk, found[::-1] if walk.backwards else found)
    if walk.together:
        rows.sort(key=lambda row: row.id, reverse=True)
    times = [moment(stats.now) for stats in walk.reader.stats.values()]
    return JobPage(
        jobs=rows,
        cursor=back if walk.backwards else walk.cursor,
        scanned=walk.scanned,
        total=walk.total,
        now=max(times, default=datetime.now(UTC)),
        previous=walk.cursor if walk.backwards else back,
        backwards=walk.backwards,
        sizes=walk.sizes,
    )


def _rows(walk: Walk, found: list[Found]) -> list[JobRow]:
    """Of those that are still in the state that they were found in."""
    readers = {
        name: with_payloads(queue, [each.job.id for each in found if each.queue == name])
        for name, queue in walk.reader.queues.items()
    }
    pairs = ((each, next(readers[each.queue])) for each in found)
    kept = [(e.queue, job) for e, job in pairs if job and job.state is e.job.state]
    if not kept:
        return []
    causes = causes_of(walk.reader.queues[kept[0][0]], (job for _, job in kept))
    return [
        JobRow.of(name, job._replace(last_error=causes.get(cause_id(job), job.last_error)))
        for name, job in kept
    ]


@dataclass(frozen=True)
class Selection:
    """Some of the jobs that a bulk action would touch."""

    matches: list[Match]
    tasks: dict[str, int]  # Of those whose task was read.
    scanned: int  # So far, of `total`.
    total: int
    cursor: str | None


def select(
    queues: Sequence[Queue],
    states: Sequence[State],
    where: Filter = ANY,
    *,
    cursor: str | None = None,
    scan: int = SCAN_JOBS,
) -> Iterator[Selection]:
    """All that match, `scan` jobs at a time. One that changes state meanwhile may come twice."""
    walk = Walk(queues, states, where, cursor)
    while True:
        found = walk.take(scan, scan)
        tasks = Counter(task for each in found if (task := previews.task_of(each.payload)))
        matches = [Match(each.job.id, each.queue, each.job.state) for each in found]
        yield Selection(matches, tasks, walk.scanned, walk.total, walk.cursor)
        if walk.cursor is None:
            return


def change(bus: Bus, action: Action, matches: Iterable[Match]) -> Iterator[Report]:
    """Change these jobs and no others, with a report for each batch. Stop iterating to stop."""
    return iterate(bulk.change(BLOCKING, bus, action, matches))


def replay(queue: Queue, where: Filter = ANY) -> int:
    """Replay every dead job that fits and can be, however many there are. Gives how many."""
    ids = [match.id for part in select([queue], [State.DEAD], where) for match in part.matches]
    replies = (queue.send_and_relay(BLOCKING, model.Replay(chunk)) for chunk in chunks(ids[::-1]))
    return sum(block(reply).verdicts.count(Verdict.OK) for reply in replies)
