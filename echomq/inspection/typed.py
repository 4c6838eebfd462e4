"""What an operator types to narrow a list: ages, times, a task's name, and a search."""

from __future__ import annotations

import contextlib
import re
from collections.abc import Sequence
from dataclasses import replace
from datetime import UTC, datetime, timedelta

from echomq import model
from echomq.errors import InvalidInput
from echomq.inspection.indexes import tag_ends
from echomq.inspection.tasks import task_totals
from echomq.inspection.walk import Walk
from echomq.model import State
from echomq.queue import Queue, validation
from echomq.tasks.filters import MAX_TEXT, Filter, as_pair
from echomq.wording import UNITS

__all__ = ["parse_age", "parse_bound", "task_names", "with_search", "with_task"]

_AGE = re.compile(r"(\d{1,9}(?:\.\d+)?) ?([a-z]+?)s??(?: ago)?")
_SECONDS = dict(UNITS, w=604_800, week=604_800, day=86_400, hour=3600, minute=60, m=60, second=1)
_SAMPLED = 700  # Jobs among which to look for a task that has no counts.
_LONGEST_AGE = 50 * 365 * 86_400


def parse_age(text: str) -> float | None:
    """The seconds in `7d`, `30min` or `2 hours`. A unit is required."""
    match = _AGE.fullmatch(text.strip().lower())
    if not match or match[2] not in _SECONDS or text.strip().lower().endswith("ms"):
        return None
    return float(match[1]) * _SECONDS[match[2]]


def parse_bound(name: str, text: str, now: datetime, *, in_utc: bool = False) -> datetime:
    """An end of a time range: an age, `in 2h`, or a time. With `in_utc`, that needs no zone."""
    text = text.strip()
    if (age := parse_age(text.removeprefix("in "))) is not None:
        return now + timedelta(seconds=min(age, _LONGEST_AGE) * (1 if text[:3] == "in " else -1))
    whole = f"{now.date()} {text.zfill(5)}" if re.match(r"\d\d?:", text) else text
    with contextlib.suppress(ValueError):
        time = datetime.fromisoformat(whole.replace(" UTC", "Z"))
        if time.tzinfo or in_utc:
            return time if time.tzinfo else time.replace(tzinfo=UTC)
    example = "09:30 or 2030-01-31 09:30" if in_utc else "with a zone, such as 2030-01-31T09:00Z"
    raise InvalidInput(
        f"{name} must be an age such as 2h, or a time {'such as ' * in_utc}{example}, "
        f"not {validation.shown(text)}"
    )


def task_names(queues: Sequence[Queue]) -> list[str]:
    """The tasks that have run on these queues."""
    return sorted({name for queue in queues for name in task_totals(queue) if name})


def with_task(
    where: Filter, typed: str | None, queues: Sequence[Queue], *, by_end: bool = False
) -> Filter:
    """Any part of a name, in any case. But a task's full name, or one in quotes, means only it.

    With `by_end`, so does a name's end after a dot, as it does for a command that changes jobs.
    """
    if not (name := (typed or "").strip()):
        return where
    if len(name) > 2 and name[0] == name[-1] == '"':
        return replace(where, task=name[1:-1], task_match="whole")
    exact = Filter(task=name, task_match="end" if by_end else "whole")
    # A task is not counted until it has run, nor by workers of release 0.1.0.
    is_exact = any(map(exact.accepts_task, task_names(queues))) or (
        (by_end or "." in name) and Walk(queues, [*State], exact, together=True).take(1, _SAMPLED)
    )
    return replace(where, task=name, task_match=exact.task_match if is_exact else "part")


def with_search(where: Filter, typed: str | None, queues: Sequence[Queue]) -> Filter:
    """Tags, if some job has those that were typed. Otherwise text, as it always is in quotes."""
    if not (text := (typed or "").strip()):
        return where
    validation.text("a search", text, MAX_TEXT)
    if len(text) > 2 and text[0] == text[-1] in "'\"" and text[0] not in text[1:-1]:
        return replace(where, search=text[1:-1])
    for parts in ([text], re.split(r",? +|[,&]", text)):
        pairs = [pair for part in parts[:10] if (pair := as_pair(part))]
        if len(pairs) == len(parts) and all(_is_used(pair, queues) for pair in pairs):
            return replace(where, tags=tuple(pairs))
    return replace(where, search=text)


def _is_used(tag: tuple[str, str], queues: Sequence[Queue]) -> bool:
    low, high = tag_ends(tag)
    command = model.Range("tags", high, True, 1)
    pages = (queue.backend.run(queue.name, command) for queue in queues)
    return any(page.last and page.last >= low for page in pages)
