"""Reading one state's jobs in order, over several queues, from any place and in either direction.

A state is read in sections, one after the other. A place in a section is a number, a member of an
index and a queue. It does not depend on other jobs, so it stays good as they come and go.

| Section  | Has                                                    | The number is          |
|----------|--------------------------------------------------------|------------------------|
| index    | Dead, blocked, scheduled, or ungrouped pending jobs    | The index's score      |
| grouped  | Pending jobs, group by group                           | 0                      |
| timed    | Outcomes and active jobs that can be put in time order | The job's `at`         |
| rest     | Any other outcomes and active jobs                     | The index's score      |
| tags     | The jobs that have a tag                               | 0                      |

An outcome's score is when it ended plus its keep. So `timed` merges one range of scores for each
keep in use, and adds whatever is few enough to be read whole and sorted.
"""

from __future__ import annotations

import heapq
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from operator import itemgetter
from typing import Literal, TypeVar

import msgspec

from echomq import model
from echomq.model import Job, State
from echomq.model.job import FINISHED, FOREVER, KEPT
from echomq.model.search import Brief, Position
from echomq.model.tuning import MAX_KEEPS, SCAN_BATCH
from echomq.queue import Queue, validation
from echomq.queue.dependencies import current_causes, named_in
from echomq.styles import BLOCKING, block, iterate
from echomq.tasks.filters import ABOVE_ALL, Filter, first_id_at

R = TypeVar("R")
Section = Literal["index", "grouped", "timed", "rest", "tags"]
Place = tuple[int, bytes, str]
Entry = tuple[Place, Brief | None]  # With no job, it only says how far the reading has got.

_LOWEST, _HIGHEST = (-FOREVER, b""), (FOREVER, b"\xff")
_SORTED_AT_MOST = 3000  # Jobs that one page may read whole, over all its queues.
_READ_AHEAD = 1500  # Jobs that may have been read and not yet used, over all ranges.
_FIRST_READ = 16
_COMMAND = 25  # What a round trip costs, in jobs read.


def with_payloads(queue: Queue, ids: Sequence[str]) -> Iterator[Job | None]:
    """Lazily, so that a caller that has seen enough reads no more."""
    return iterate(queue.fetch(BLOCKING, ids, payloads=True, results=False))


def cause_id(job: Job | Brief | None) -> str:
    """That of the dependency that a job died of, as it was stored. Else empty."""
    error = job.last_error if job and job.state is State.DEAD else None
    return "".join(named_in(error)) if error and error.startswith("dependency ") else ""


def causes_of(queue: Queue, jobs: Iterable[Job | Brief | None]) -> dict[str, str]:
    """By `cause_id`, the errors that these jobs have now. They may be on any queue of its bus."""
    return block(current_causes(BLOCKING, queue.backend, filter(None, map(cause_id, jobs))))


def with_cause(job: Brief | None, causes: dict[str, str]) -> Brief | None:
    cause = causes.get(cause_id(job)) if causes else None
    return msgspec.structs.replace(job, last_error=cause) if job and cause else job


def tag_ends(tag: tuple[str, str]) -> tuple[Position, Position]:
    """Between which a tag's jobs are in the index of tags."""
    prefix = "\0".join((*tag, "")).encode()
    return (0, prefix), (0, prefix + ABOVE_ALL.encode())


def sections(state: State) -> tuple[Section, ...]:
    if state in KEPT or state is State.ACTIVE:
        return "timed", "rest"
    return ("index", "grouped") if state is State.PENDING else ("index",)


def is_newest_first(state: State | None, section: Section) -> bool:
    """The others come oldest first, or in the order that they will run."""
    return section == "tags" or state in FINISHED


class Reader:
    """Reads some queues as they are now.

    `cost` is the work so far, in jobs read. `skips` counts the batches that held only other keeps.
    """

    def __init__(self, queues: Sequence[Queue], where: Filter) -> None:
        self.queues, self._where = {queue.name: queue for queue in queues}, where
        self.stats = {q.name: q.backend.run(q.name, model.Stats()) for q in queues}
        self.cost = self.skips = 0
        since, until = where.since, where.until
        self._since = validation.instant("since", since) if since else -FOREVER
        self._until = validation.instant("until", until) if until else FOREVER + 1
        self._ids = first_id_at(self._since).encode(), first_id_at(self._until).encode()
        self._most = SCAN_BATCH

    def read(
        self, state: State | None, section: Section, after: Place | None, backwards: bool
    ) -> Iterator[Entry]:
        """A section's entries after a place, merged over the queues."""
        down = is_newest_first(state, section) != backwards
        start = after[:2] if after else _HIGHEST if down else _LOWEST
        names = [name for name, stats in self.stats.items() if not state or stats.sizes[state]]
        ranges = [r for name in names for r in self._ranges(name, state, section, start, down)]
        self._most = max(min(_READ_AHEAD // max(len(ranges), 1), SCAN_BATCH), _FIRST_READ)
        for entry in heapq.merge(*ranges, key=itemgetter(0), reverse=down):
            place, job = entry
            if after is None or (place < after if down else place > after):
                fits = job and state in (None, job.state) and self._is_in_time(job)
                yield entry if fits else (place, None)

    def _is_in_time(self, job: Brief) -> bool:
        if job.state is State.PENDING:
            return self._ids[0] <= job.id.encode() < self._ids[1]
        return self._since <= job.at < self._until

    def _ranges(
        self, name: str, state: State | None, section: Section, start: Position, down: bool
    ) -> list[Iterator[Entry]]:
        if section == "tags" or state is None:
            return [self._range(name, "tags", start, down, tag_ends(self._where.tags[0]))]
        if state is State.PENDING:
            return [self._range(name, state if section == "index" else section, start, down)]
        times = (self._since, b""), (self._until - 1, b"\xff")
        if section == "index":
            return [self._range(name, state, start, down, times)]
        now, few = self.stats[name].now, _SORTED_AT_MOST // len(self.queues)
        live = (now + 1 if state in KEPT else 0, b""), _HIGHEST
        if self.stats[name].sizes[state] <= few:
            return [self._sorted(name, state, live[0], start, down)] * (section == "timed")
        keeps = self._run(name, model.Keeps(state)) if state in KEPT else []
        keeps = keeps if len(keeps) <= MAX_KEEPS else []
        pinned = self._run(name, model.Counts(state, [FOREVER, FOREVER + 1]))[0]
        if section == "rest":
            ends = live[0], _HIGHEST if pinned > few else (FOREVER - 1, b"\xff")
            return [self._range(name, state, start, down, ends, without=keeps)]
        ranges = [self._sorted(name, state, (FOREVER, b""), start, down)] * (0 < pinned <= few)
        for keep in keeps:
            ends = max(times[0], (now + 1 - keep, b"")), min(times[1], (now, b"\xff"))
            ranges.append(self._range(name, state, start, down, ends, keep))
        return ranges

    def _sorted(
        self, name: str, state: State, lowest: Position, start: Position, down: bool
    ) -> Iterator[Entry]:
        """All from `lowest` up, by time."""
        read = self._range(name, state, lowest, False, size=SCAN_BATCH)
        jobs = {job.id: job for _, job in read if job}.values()
        entries = [((job.at, job.id.encode(), name), job) for job in jobs]
        ahead = [e for e in entries if (e[0][:2] <= start if down else e[0][:2] >= start)]
        yield from sorted(ahead, key=itemgetter(0), reverse=down)

    def _range(
        self,
        name: str,
        key: str,
        start: Position,
        down: bool,
        ends: tuple[Position, Position] = (_LOWEST, _HIGHEST),
        keep: int = 0,
        without: Sequence[int] = (),
        size: int = _FIRST_READ,
    ) -> Iterator[Entry]:
        """One index's entries between two `ends`, with `keep` taken off their scores."""
        low, high = ends
        start, previous = min(start, high) if down else max(start, low), None
        while low <= start <= high:
            stored = start[0] + keep, start[1]
            page = self._run(name, model.Range(key, stored, down, size, keep, without))
            self.cost += len(page.entries)
            for (score, member), job in page.entries:
                if not low <= (position := (score - keep, member)) <= high:
                    return
                if position != previous:
                    yield (*position, name), job
            if page.last is None:
                return
            start = previous = page.last[0] - keep, page.last[1]
            if not (page.entries and page.entries[-1][0] == page.last) and low <= start <= high:
                self.skips += not page.entries
                yield (*start, name), None
            if key in (State.PENDING, "grouped"):
                start = self._seek(start, down, key == "grouped")
            # Passing over other keeps sends no rows, so it is cheap.
            size = SCAN_BATCH if not page.entries else max(min(size * 4, self._most), size)

    def _seek(self, position: Position, down: bool, is_grouped: bool) -> Position:
        """Pass over what is outside the times: ids are in time order within a group and rank."""
        (score, member), (least, below) = position, self._ids
        run, id = member[:-14], member[-14:]
        if least <= id < below:
            return position
        if (id >= below) == down:
            return score, run + (below if down else least)
        return score, run + (b"" if down else ABOVE_ALL.encode())

    def _run(self, name: str, command: model.Command[R]) -> R:
        self.cost += _COMMAND
        return self.queues[name].backend.run(name, command)

    def filtered(
        self, entries: Sequence[Entry]
    ) -> Iterator[tuple[Place, Brief | None, bytes | None]]:
        """Each place, its job if that fits the filter, and its payload as far as that was read.

        The payload is None if there was no job. Long ones are read lazily, and only if needed.
        """
        where, long = self._where, defaultdict(list)
        if entries and (where.error or where.kind or where.search):
            causes = causes_of(self.queues[entries[0][0][2]], (job for _, job in entries))
            entries = [(place, with_cause(job, causes)) for place, job in entries]
        fits = [bool(job and where.accepts_row(job)) for _, job in entries]
        for (place, job), is_fit in zip(entries, fits, strict=True):
            if job and is_fit and not job.payload and where.reads_payloads:
                long[place[2]].append(job.id)
        bodies = {name: with_payloads(self.queues[name], ids) for name, ids in long.items()}
        for (place, job), is_fit in zip(entries, fits, strict=True):
            if not (job and is_fit and where.reads_payloads):
                yield place, job if is_fit else None, job.payload if job else None
            elif whole := job if job.payload else next(bodies[place[2]]):
                is_found = where.accepts_payload(job, whole.payload)
                yield place, job if is_found else None, whole.payload
