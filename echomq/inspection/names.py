"""Finding groups and schedules: by part of a name, or by what is wrong with them."""

from __future__ import annotations

import itertools
import re
from dataclasses import dataclass, replace

from echomq import model
from echomq.errors import InvalidInput
from echomq.model import NameKind, StatusCounts
from echomq.model.tuning import BATCH, NAMES_AT_ONCE
from echomq.queue import Queue, validation

__all__ = ["NameKind", "Names", "count_of", "find_names"]

_ENOUGH = 1000  # Matches, after which a search with a bound on its steps stops.


@dataclass(frozen=True)
class Names:
    names: list[str]  # One page.
    count: int  # On all pages.
    steps: int = 0  # How many commands the search took.
    resume: str | None = None  # The `start` of the rest of a search that was cut short.
    searched: int = 0  # About how many names it has looked at by then,
    total: int = 0  # and of how many.


def count_of(kind: NameKind, status: StatusCounts) -> int:
    return {
        NameKind.STOPPED_GROUPS: status.paused_groups + status.held_groups,
        NameKind.LIMITED_GROUPS: status.limited_groups,
        NameKind.FAILING_SCHEDULES: status.failing_schedules,
        NameKind.PAUSED_SCHEDULES: status.paused_schedules,
    }[kind]


def find_names(
    queue: Queue,
    kind: NameKind,
    text: str = "",
    *,
    offset: int = 0,
    limit: int = 50,
    start: str = "",
    steps: int | None = None,
) -> Names:
    """A page of one kind. `text` is part of a name, and is only for GROUPS and SCHEDULES.

    Where there is no index it looks through all the names, or through 2,000 for each of `steps`.
    """
    known: list[str] = []
    if kind in (NameKind.GROUPS, NameKind.SCHEDULES):
        known = _exact(queue, kind, text) if text and not start else []
    else:
        status = queue.backend.run(queue.name, model.Status())
        if status.groups_indexed or kind in (NameKind.FAILING_SCHEDULES, NameKind.PAUSED_SCHEDULES):
            return Names(_listed(queue, kind, offset, limit), count_of(kind, status))
        if count_of(kind, status) and not start:
            known = _listed(queue, kind, 0, BATCH)
    found = _search(queue, kind, text.strip(), start, steps)
    names = [*dict.fromkeys([*known, *found.names])]
    return replace(found, names=names[offset : offset + limit], count=len(names))


def _listed(queue: Queue, kind: NameKind, offset: int, limit: int) -> list[str]:
    pages = (model.ListNames(kind, offset + n, limit - n) for n in range(0, limit, BATCH))
    names = itertools.takewhile(bool, (queue.backend.run(queue.name, page) for page in pages))
    return [name for page in names for name in page]


def _exact(queue: Queue, kind: NameKind, text: str) -> list[str]:
    """A whole name is found at once, however many others there are."""
    names = [validation.text("a name", text)]
    if kind is NameKind.SCHEDULES:
        return [s.name for s in queue.backend.run(queue.name, model.Schedules(names=names))[1]]
    groups = queue.backend.run(queue.name, model.Groups(names))
    return [name for name, limiter in groups if limiter != model.LimiterState()]


def _search(queue: Queue, kind: NameKind, text: str, start: str, steps: int | None) -> Names:
    if not (place := re.fullmatch(r"(?:([0-9]{1,19})-([0-9]{1,12}))?", start)):
        raise InvalidInput(f"{validation.shown(start)} is not a place in a search")
    cursor, searched = place[1] or "", int(place[2] or 0)
    found: set[str] = set()
    for step in itertools.count(1):
        names, cursor, total = queue.backend.run(queue.name, model.FindNames(kind, text, cursor))
        found.update(names)
        searched = min(searched + NAMES_AT_ONCE, total)
        if not cursor or (steps is not None and (step >= steps or len(found) >= _ENOUGH)):
            break
    resume = f"{cursor}-{searched}" if cursor else None
    return Names(sorted(found), len(found), step, resume, searched, total)
