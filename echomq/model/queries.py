"""Commands that change nothing. Each gives one bounded page."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import chain, islice
from typing import Any, NamedTuple, TypeVar

from echomq.model import faults, limits
from echomq.model.job import KEPT, Fault, Job, Page, Side, State
from echomq.model.persistent.sortedset import SortedSet
from echomq.model.state import DeadLimit, Draft, LimiterState, Presence, Schedule, Totals
from echomq.model.tuning import BATCH, BYTES, SAMPLED_JOBS, SCATTER

__all__ = [
    "Faults",
    "Get",
    "Groups",
    "Links",
    "List",
    "Oldest",
    "Records",
    "Schedules",
    "SizedJob",
    "Sizes",
    "Stats",
    "Summary",
    "Unfinished",
    "Watch",
    "Workers",
]

T = TypeVar("T")


def _from(index: SortedSet[Any], offset: int) -> Iterator[Any]:
    return index.iter_from(index.at(offset)) if offset < len(index) else iter(())


def _within_budget(items: Iterable[T], size_of: Callable[[T], int]) -> list[T]:
    page, size = [], 0
    for item in items:
        if size >= BYTES:
            break
        page.append(item)
        size += size_of(item)
    return page


def ids_in(q: Draft, state: State, offset: int) -> Iterator[str]:
    """Pending jobs come ungrouped first and then group by group; the others by their time."""
    if state is not State.PENDING:
        return (id for _, id in _from(getattr(q, state).order, offset))
    entries = chain(_from(q.pending, offset), _from(q.grouped, max(offset - len(q.pending), 0)))
    return (entry[-1] for entry in entries)


def _lapsed(q: Draft, state: State) -> int:
    """How many outcomes at the head of an index only wait to be trimmed."""
    return int(getattr(q, state).order.rank((q.now + 1, ""))) if state in KEPT else 0


def _visible(q: Draft, id: str, payloads: bool, results: bool) -> Job | None:
    job = q.rows.get(id)
    if job is None or job.has_lapsed(q.now):
        return None
    return job._replace(
        payload=job.payload if payloads else b"",
        result=job.result if results else b"",
        lease_expired=job.state is State.ACTIVE and q.active.times[id] <= q.now,
    )


def _jobs(q: Draft, ids: Iterable[str], payloads: bool, results: bool) -> list[Job | None]:
    jobs = (_visible(q, id, payloads, results) for id in ids)
    return _within_budget(jobs, lambda job: len(job.payload) + len(job.result) if job else 0)


class Get(NamedTuple):
    """The jobs for as many of `ids` as fit one reply, with the bodies asked for."""

    ids: Sequence[str]
    payloads: bool = True
    results: bool = True

    def apply(self, q: Draft) -> list[Job | None]:
        return _jobs(q, *self)


class Watch(NamedTuple):
    """`Get` for results, which also asks that listeners hear of those jobs from now on."""

    ids: Sequence[str]

    def apply(self, q: Draft) -> list[Job | None]:
        return _jobs(q, self.ids, payloads=False, results=True)


class List(NamedTuple):
    """A page of one state. A job whose row is missing from the server comes as None."""

    state: State
    offset: int
    limit: int
    payloads: bool = True
    results: bool = True

    def apply(self, q: Draft) -> list[Job | None]:
        offset = self.offset + _lapsed(q, self.state)
        ids = islice(ids_in(q, self.state, offset), min(self.limit, BATCH))
        return _jobs(q, ids, self.payloads, self.results)


class Unfinished(NamedTuple):
    """The ids of the first jobs in each live state, and of the newest dead ones."""

    limit: int

    def apply(self, q: Draft) -> dict[State, list[str]]:
        limit = min(self.limit, 8 * BATCH)
        offsets = {s: max(len(q.dead) - limit, 0) if s is State.DEAD else 0 for s in State}
        return {s: [*islice(ids_in(q, s, offsets[s]), limit)] for s in State if s not in KEPT}


class Faults(NamedTuple):
    id: str

    def apply(self, q: Draft) -> list[Fault]:
        return faults.expand(q.faults.get(self.id, ()), q.texts)


class Records(NamedTuple):
    id: str
    offset: int = 0

    def apply(self, q: Draft) -> list[tuple[str, bytes]]:
        records = q.records.get(self.id, ())[self.offset : self.offset + BATCH]
        return _within_budget(records, lambda record: len(record[1]))


class Links(NamedTuple):
    """Pages of links, each named by its job, side and number. None for one that is gone."""

    pages: Sequence[tuple[str, Side, int]]

    def apply(self, q: Draft) -> list[Page | None]:
        return [q.pages.get(page) for page in self.pages]


class Summary(NamedTuple):
    now: int
    sizes: dict[State, int]  # How many rows are in each state.
    totals: Totals
    own: LimiterState
    defaults: LimiterState
    kept: int
    cap: int
    groups: int  # With pending jobs.
    schedules: int
    dead_limit: DeadLimit
    returned: Totals
    suspended: int


class Stats(NamedTuple):
    def apply(self, q: Draft) -> Summary:
        sizes = {s: q.pending_count if s is State.PENDING else len(getattr(q, s)) for s in State}
        sizes = {state: size - _lapsed(q, state) for state, size in sizes.items()}
        return Summary(
            now=q.now,
            sizes=sizes,
            totals=q.totals,
            own=q.own,
            defaults=q.defaults,
            kept=q.kept,
            cap=q.kept_cap,
            groups=len(q.backlog),
            schedules=len(q.schedules),
            dead_limit=q.dead_limit,
            returned=q.returned,
            suspended=q.suspended,
        )


class Oldest(NamedTuple):
    """Since when the oldest pending job has been pending, or 0.

    Above `OLDEST_READS` jobs the Lua searches for it within a bound, as its script explains.
    """

    def apply(self, q: Draft) -> int:
        return min((q.rows[id].at for id in ids_in(q, State.PENDING, 0)), default=0)


class SizedJob(NamedTuple):
    job: Job  # Without its bodies.
    payload_size: int
    result_size: int


class Sizes(NamedTuple):
    """For each state: how many jobs it stores, lapsed outcomes included, and a sample of them."""

    def apply(self, q: Draft) -> dict[State, tuple[int, list[SizedJob]]]:
        return {state: _sample(q, state) for state in State}


def _sample(q: Draft, state: State) -> tuple[int, list[SizedJob]]:
    count = q.pending_count if state is State.PENDING else len(getattr(q, state))
    offsets: Iterable[int] = range(count)
    if count > SAMPLED_JOBS:  # One from each equal part.
        offsets = ((n * count + n * SCATTER % count) // SAMPLED_JOBS for n in range(SAMPLED_JOBS))
    jobs = (q.rows[next(ids_in(q, state, offset))] for offset in offsets)
    return count, [
        SizedJob(job._replace(payload=b"", result=b""), len(job.payload), len(job.result))
        for job in jobs
    ]


class Groups(NamedTuple):
    """The named groups or, with no names, a page of groups from the longest backlog down."""

    names: Sequence[str] = ()
    offset: int = 0
    limit: int = BATCH

    def apply(self, q: Draft) -> list[tuple[str, LimiterState]]:
        page = islice(_from(q.backlog, self.offset), min(self.limit, BATCH))
        names = self.names or [name for _, name in page]
        found = ((name, q.groups.get(name, limits.IDLE)) for name in names)
        return [(name, limiter._replace(turn=0, rank=0, place=0)) for name, limiter in found]


class Schedules(NamedTuple):
    """The time, and the named schedules or, with no names, a page from the next to tick on."""

    offset: int = 0
    limit: int = BATCH
    only_due: bool = False
    names: Sequence[str] = ()

    def apply(self, q: Draft) -> tuple[int, list[Schedule]]:
        ticks = islice(_from(q.ticks.order, self.offset), min(self.limit, BATCH))
        stored = map(q.schedules.get, self.names or (name for _, name in ticks))
        found = (s for s in stored if s and (s.due <= q.now or not self.only_due))
        return q.now, _within_budget(found, lambda schedule: len(schedule.spec))


class Workers(NamedTuple):
    def apply(self, q: Draft) -> list[Presence]:
        return sorted(worker for worker in q.workers.values() if worker.is_live(q.now))
