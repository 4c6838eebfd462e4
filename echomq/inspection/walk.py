"""Going through the jobs that fit a filter, a bounded step at a time, by a cursor."""

from __future__ import annotations

import base64
from collections import deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import chain
from typing import Annotated, NamedTuple

import msgspec

from echomq.errors import InvalidInput
from echomq.inspection.indexes import Entry, Place, Reader, Section, is_newest_first, sections
from echomq.model import State
from echomq.model.job import FOREVER
from echomq.model.search import Brief
from echomq.queue import Queue, validation
from echomq.tasks.filters import Filter

SCAN_BYTES = 32 << 20
_FILTERED_AT_ONCE = 64
_SKIPPED = 100  # What passing over a batch of other keeps costs, in jobs read.

_Score = Annotated[int, msgspec.Meta(ge=-FOREVER, le=FOREVER)]
_Cursor = tuple[bool, list[tuple[int, tuple[_Score, bytes, str] | None]]]


class Found(NamedTuple):
    job: Brief
    queue: str
    payload: bytes  # Empty if it is long, and the filter had no need of it.
    part: int
    place: Place


@dataclass
class _Part:
    """One section of one state, and how far it has been read."""

    number: int
    state: State | None
    section: Section
    after: Place | None
    entries: Iterator[tuple[Place, Brief | None, bytes | None]] | None = None


class Walk:
    """Reads the states one after the other or, with `together`, a little of each in turn.

    `together` starts at the recent end of each state. It suits a search, but cannot go backwards.
    """

    def __init__(
        self,
        queues: Sequence[Queue],
        states: Sequence[State],
        where: Filter,
        cursor: str | None = None,
        *,
        together: bool = False,
    ) -> None:
        self.reader, self._states = Reader(queues, where), states
        stats = self.reader.stats.values()
        self.sizes = {state: sum(each.sizes[state] for each in stats) for state in State}
        self.total, self.scanned = sum(self.sizes[state] for state in states), 0
        self.together = together and not where.tags
        self._all: list[tuple[State | None, Section]] = [(None, "tags")]
        if not where.tags:
            self._all = [(state, section) for state in states for section in sections(state)]
        self.backwards, places = self._decode(cursor)
        self._start = places[0]
        parts = (_Part(n, *self._all[n], after) for n, after in places)
        self._parts = deque(part for part in parts if not part.state or self.sizes[part.state])

    def _decode(self, cursor: str | None) -> _Cursor:
        if cursor is None:
            return False, [(n, None) for n in range(len(self._all))]
        try:
            backwards, places = msgspec.msgpack.decode(
                base64.urlsafe_b64decode(cursor + "=="), type=_Cursor
            )
            if 0 < len(places) == len({n for n, _ in places if 0 <= n < len(self._all)}):
                return backwards, places
        except (ValueError, TypeError, msgspec.DecodeError):
            pass
        raise InvalidInput(f"{validation.shown(cursor)} is not a cursor for this list")

    @property
    def cursor(self) -> str | None:
        """Where to go on from. None at the end."""
        places = [(part.number, part.after) for part in self._parts]
        return _encode((self.backwards, places)) if places else None

    def turn(self, found: Found | None) -> str | None:
        """A cursor for what lies the other way from a job or, with none, from the start."""
        number, place = (found.part, found.place) if found else self._start
        if place and not found:  # The job at the start belongs to that way, so start past it.
            place = place[0], place[1], "" if self._is_down(number) else "\U0010ffff"
        later = range(number + 1, len(self._all))
        others = later if self.backwards else range(number)[::-1]
        places = [*[(number, place)] * bool(place), *((n, None) for n in others)]
        return _encode((not self.backwards, places)) if places else None

    def _is_down(self, number: int) -> bool:
        return is_newest_first(*self._all[number]) != self.backwards

    def take(self, limit: int, scan: int) -> list[Found]:
        """Up to `limit` more jobs that fit, from among about the next `scan` jobs or 32 MiB."""
        found: list[Found] = []
        self._left, self._bytes, began = scan, SCAN_BYTES, self.reader.cost
        while self._parts and len(found) < limit and min(self._left, self._bytes) > 0:
            # Each part's first turn is short, so that all are soon looked at.
            share = len(self._parts) if self.together and not self._parts[0].after else 1
            room, part = limit - len(found), self._parts.popleft()
            if self._read(part, found, min(-(-limit // share), room), max(scan // share, 1)):
                self._parts.insert(len(self._parts) if self.together else 0, part)
            if self.together and self.reader.cost - began >= scan:
                return found
        while self._parts and not self.together and not self._has_more(self._parts[0]):
            self._parts.popleft()  # So that the last page has no cursor.
        return found

    def _read(self, part: _Part, found: list[Found], limit: int, scan: int) -> bool:
        """Add to `found`, and say whether the part may have more."""
        full, stop = len(found) + limit, max(self._left - scan, 0)
        skips = self.reader.skips
        for place, job, payload in self._entries(part):
            part.after = place
            if payload is None:
                self._left -= 1 + (self.reader.skips - skips) * _SKIPPED
                skips = self.reader.skips
            else:
                self._left -= 1
                self._bytes -= len(payload) or (job.size if job else 0)
                self.scanned += 1
                if job and job.state in self._states:
                    found.append(Found(job, place[2], payload, part.number, place))
            if len(found) >= full or self._left <= stop or self._bytes <= 0:
                return True
        return False

    def _has_more(self, part: _Part) -> bool:
        entries = self._entries(part)
        if first := next(entries, None):
            part.entries = chain([first], entries)
        return bool(first)

    def _entries(self, part: _Part) -> Iterator[tuple[Place, Brief | None, bytes | None]]:
        if part.entries is None:
            backwards = self.backwards or (self.together and part.state is State.PENDING)
            entries = self.reader.read(part.state, part.section, part.after, backwards)
            part.entries = chain.from_iterable(map(self.reader.filtered, _batches(entries)))
        return part.entries


def _batches(entries: Iterator[Entry]) -> Iterator[list[Entry]]:
    """An entry with no job ends one, as each of those may have cost a command."""
    batch = []
    for entry in entries:
        batch.append(entry)
        if not entry[1] or len(batch) == _FILTERED_AT_ONCE:
            yield batch
            batch = []
    yield batch


def _encode(cursor: object) -> str:
    return base64.urlsafe_b64encode(msgspec.msgpack.encode(cursor)).decode().rstrip("=")
