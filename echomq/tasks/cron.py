"""Checking cron expressions, and rewriting them as what cronsim reads."""

from __future__ import annotations

import re
from datetime import datetime
from typing import NamedTuple

from cronsim import CronSim, CronSimError

from echomq.errors import InvalidInput
from echomq.queue import validation

_ALIASES = {
    "@yearly": "0 0 1 1 *",
    "@annually": "0 0 1 1 *",
    "@monthly": "0 0 1 * *",
    "@weekly": "0 0 * * 0",
    "@daily": "0 0 * * *",
    "@midnight": "0 0 * * *",
    "@hourly": "0 * * * *",
}


class _Field(NamedTuple):
    name: str  # As cronsim's errors have it.
    unit: str
    values: range
    words: tuple[str, ...] = ()

    def position(self, text: str) -> int | None:
        """The place of a number or word among the values."""
        if text in self.words:
            return self.words.index(text)
        if self.name == "day-of-week" and text == "7":
            return 0
        return int(text) - self.values[0] if text.isdecimal() and int(text) in self.values else None

    def usage(self) -> str:
        words = f" or {self.words[0]} to {self.words[-1]}" if self.words else ""
        return (
            f"the {self.name} field takes {self.values[0]} to {self.values[-1]}{words}, "
            "or *, in lists (a,b), ranges (a-b) and steps (*/n)"
        )


_FIELDS = (
    _Field("second", "seconds", range(60)),
    _Field("minute", "minutes", range(60)),
    _Field("hour", "hours", range(24)),
    _Field("day-of-month", "days", range(1, 32)),
    _Field(
        "month",
        "months",
        range(1, 13),
        ("JAN", "FEB", "MAR", "APR", "MAY", "JUN", "JUL", "AUG", "SEP", "OCT", "NOV", "DEC"),
    ),
    _Field("day-of-week", "days", range(7), ("SUN", "MON", "TUE", "WED", "THU", "FRI", "SAT")),
)


def checked_cron(expression: str) -> str:
    """The expression to store. It is the one given, unless it is an alias or a range wraps."""
    cron = _ALIASES.get(validation.text("cron", expression).strip().lower(), expression)
    try:
        return _checked(cron)
    except ValueError as error:
        raise InvalidInput(f"bad cron expression {expression!r}: {error}") from None


def _checked(cron: str) -> str:
    given = cron.upper().split()
    if len(given) not in (5, 6):
        raise ValueError(
            "Wrong number of fields: write five (minute, hour, day of month, month, day of week), "
            f"six with seconds first, or one of {', '.join(_ALIASES)}"
        )
    fields = [
        ",".join(_term(field, term) for term in text.split(","))
        for field, text in zip(_FIELDS[-len(given) :], given, strict=True)
    ]
    cron = cron if fields == given else " ".join(fields)
    try:
        next(CronSim(cron, datetime.now()))
    except StopIteration:
        raise ValueError("it is never due") from None
    except CronSimError as error:
        usage = next((f.usage() for f in _FIELDS if str(error) == f"Bad {f.name}"), "")
        if "day-of-month" in usage:
            usage += ", and the month must have that day"
        raise ValueError(f"{error}: {usage}") from None
    return cron


def _term(field: _Field, term: str) -> str:
    """One item of a list. What is malformed is left for cronsim to refuse."""
    if not (parts := re.fullmatch(r"(\*|\w+)(?:-(\w+))?(?:/([0-9]+))?", term)):
        return term
    size, step = len(field.values), int(parts[3] or 1)
    if parts[3] and parts[1] in ("L", "LW"):
        raise ValueError(f"{parts[1]} is one day, and takes no step")
    if step > size:
        interval = "..." if field.unit == "months" else f"{field.unit}={step}"
        raise ValueError(
            f"the {field.name} field starts again after {size} {field.unit}, so it cannot count "
            f"to {step}: for an interval, use every=timedelta({interval}) or app.every"
        )
    first, last = field.position(parts[1]), field.position(parts[2] or "")
    if first is None or last is None or not step:
        return term
    if parts[2] == "7" and field.name == "day-of-week":
        return term  # Sunday, at the end of the week.
    if first <= last and not (parts[1] == "7" and field.name == "day-of-week"):
        return term
    places = range(first, first + (last - first) % size + 1, step)
    return ",".join(str(field.values[place % size]) for place in places)
