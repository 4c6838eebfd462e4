"""Reading jobs for a list or a search. No command loses its place when jobs come, go or move."""

import heapq
from collections.abc import Iterable, Iterator, Sequence
from itertools import islice, takewhile
from typing import Any, NamedTuple

from msgspec import Struct

from echomq.model.job import FOREVER, SECOND, Job, State, Tags
from echomq.model.persistent.sortedset import SortedSet
from echomq.model.state import Draft
from echomq.model.tuning import BATCH, SAMPLED_KEEPS, SCAN_BATCH

__all__ = ["Counts", "Keeps", "Range", "Ranged", "Scan", "Scanned", "Tagged"]

_IN_ROW = 512  # A longer payload is stored beside its row.
_RANK_BIAS = 1 << 31

Position = tuple[int, bytes]  # A score, and a member of the index, which ends with a job's id.


class Brief(Struct, frozen=True, gc=False):
    """What a filter needs of a job. It is small, as a scan makes millions."""

    id: str
    state: State
    at: int
    payload: bytes  # Empty if it has more than 512 bytes.
    group: str | None = None  # Only `Range` gives this and the rest.
    last_error: str | None = None
    tags: Tags = ()
    size: int = 0  # Of a payload that is left out.

    @classmethod
    def of(cls, job: Job) -> "Brief":
        size = len(job.payload) if len(job.payload) > _IN_ROW else 0
        payload = b"" if size else job.payload
        return cls(job.id, job.state, job.at, payload, job.group, job.last_error, job.tags, size)


class Scanned(NamedTuple):
    jobs: list[Brief]
    cursor: str  # Where to go on from. Empty at the end.


def _briefs(q: Draft, jobs: Iterable[Job]) -> list[Brief]:
    briefs = (Brief.of(job) for job in jobs if not job.has_lapsed(q.now))
    return [Brief(job.id, job.state, job.at, job.payload) for job in briefs]


class Scan(NamedTuple):
    """Some of the jobs in one state or in any, in no order. The cursor is the backend's own.

    A job that is there from the first page to the last is on at least one of them.
    """

    state: State | None = None
    cursor: str = ""

    def apply(self, q: Draft) -> Scanned:
        later = (job for job in q.rows.values() if job.id > self.cursor)
        ids = heapq.nsmallest(SCAN_BATCH, (j.id for j in later if self.state in (None, j.state)))
        cursor = ids[-1] if len(ids) == SCAN_BATCH else ""
        return Scanned(_briefs(q, (q.rows[id] for id in ids)), cursor)


class Tagged(NamedTuple):
    """The newest jobs with all these tags, and an id from `least` up to but not `cursor`."""

    tags: Tags
    least: str
    cursor: str

    def apply(self, q: Draft) -> Scanned:
        # Any one tag's page holds all the matches that it spans, so take the one that spans most.
        ids = min((self._page(q, tag) for tag in self.tags), key=lambda p: (_cursor(p), len(p)))
        jobs = (job for id in ids if {*self.tags} <= {*(job := q.rows[id]).tags})
        return Scanned(_briefs(q, jobs), _cursor(ids))

    def _page(self, q: Draft, tag: tuple[str, str]) -> list[str]:
        end = q.tags.rank((*tag, self.cursor))
        entries = map(q.tags.at, range(end)[::-1][:BATCH])
        return [id for *_, id in takewhile(lambda entry: entry >= (*tag, self.least), entries)]


def _cursor(ids: list[str]) -> str:
    return ids[-1] if len(ids) == BATCH else ""


class Ranged(NamedTuple):
    entries: list[tuple[Position, Brief | None]]  # None if the job has lapsed or has no row.
    last: Position | None  # Of the last entry that was read. None if the index ended first.


class Range(NamedTuple):
    """The entries of an index from a position on, that position included.

    `key` is a state, "grouped" or "tags". The last two have only scores of 0. An entry's keep is
    its score less its job's `at`. It is left out if that is not `only`, or is one of `without`.
    """

    key: str
    start: Position
    descending: bool
    limit: int
    only: int = 0
    without: Sequence[int] = ()

    def apply(self, q: Draft) -> Ranged:
        limit = min(self.limit, SCAN_BATCH)
        read, entries = [*islice(self._positions(q), limit)], []
        for position in read:
            job = q.rows[position[1][-14:].decode()]
            keep = position[0] - job.at
            if self.only in (0, keep) and keep not in self.without:
                entries.append((position, None if job.has_lapsed(q.now) else Brief.of(job)))
        return Ranged(entries, read[-1] if len(read) == limit else None)

    def _positions(self, q: Draft) -> Iterator[Position]:
        stored = getattr(q, self.key)
        index: SortedSet[Any] = getattr(stored, "order", stored)
        low, high = 0, len(index)
        while low < high:
            middle = (low + high) // 2
            found = self._position(index.at(middle))
            if found < self.start or (self.descending and found == self.start):
                low = middle + 1
            else:
                high = middle
        ranks = range(low)[::-1] if self.descending else range(low, len(index))
        return (self._position(index.at(rank)) for rank in ranks)

    def _position(self, entry: Any) -> Position:
        if self.key == "grouped":
            return 0, entry[0] + (entry[1] + _RANK_BIAS).to_bytes(4) + entry[2].encode()
        if self.key == "tags":
            return 0, "\0".join(entry).encode()
        return entry[0], entry[1].encode()


class Counts(NamedTuple):
    """How many jobs of a timed state have a score from each of `bounds` up to but not the next."""

    state: State
    bounds: Sequence[int]

    def apply(self, q: Draft) -> list[int]:
        ranks = [getattr(q, self.state).order.rank((bound, "")) for bound in self.bounds]
        return [ranks[n] - ranks[n - 1] for n in range(1, len(ranks))]


class Keeps(NamedTuple):
    """For how long outcomes are kept: what the queue has noted, and what a sample of them shows.

    The sample is for outcomes that release 0.1.0 stored, as it notes nothing.
    """

    state: State

    def apply(self, q: Draft) -> list[int]:
        index = getattr(q, self.state).order
        first, end = index.rank((q.now + 1, "")), index.rank((FOREVER, ""))
        ranks = [first + (end - 1 - first) * n // SAMPLED_KEEPS for n in range(SAMPLED_KEEPS + 1)]
        # Short keeps are at the head, where an even sample could pass over them.
        ranks += [index.rank((q.now + 3**n * SECOND, "")) for n in range(SAMPLED_KEEPS)]
        entries = [index.at(rank) for rank in ranks if first <= rank < end]
        return sorted({*q.keeps, *(score - q.rows[id].at for score, id in entries)})
