"""Numbers, times and users' text, as the pages show them."""

from __future__ import annotations

import re
from datetime import datetime

from markupsafe import Markup

from echomq.wording import UNITS, escaped, many, number, size, stamp
from echomq.wording import percent as percent


def visible(value: object) -> object:
    """Applied to all that a template prints, before it is escaped."""
    if not isinstance(value, str) or isinstance(value, Markup):
        return value
    return escaped(value, but="\t\n")


def sentence(text: str) -> str:
    return text[:1].upper() + text[1:]


def around_ids(text: str) -> list[tuple[str, str]]:
    """Pieces of text, each with the job id that follows it, if one does."""
    parts = [*re.split(r"\b(JOB[0-9A-Za-z]{11})\b", text), ""]
    return [*zip(parts[::2], parts[1::2], strict=True)]


def rate(value: float) -> str:
    return f"{number(round(value, 3 if value < 0.01 else 2 if value < 1 else 1))}/s"


def duration(seconds: float) -> str:
    if seconds < 1:
        return f"{seconds * 1000:.0f} ms"
    unit, length = next(entry for entry in UNITS if seconds >= entry[1])
    amount = seconds / length
    return f"{number(round(amount, 1 if amount < 10 else 0))} {unit}"


def relative(time: datetime, now: datetime) -> str:
    seconds = round((time - now).total_seconds())
    if not seconds:
        return "just now"
    unit, length = next(entry for entry in UNITS if abs(seconds) >= entry[1])
    amount = f"{round(abs(seconds) / length):,} {unit}"
    return f"in {amount}" if seconds > 0 else f"{amount} ago"


def fraction(progress: object) -> float | None:
    """How far along a job is, if its progress is a share of 1, or says `done` and `total`."""
    match progress:
        case float(share) if 0 <= share <= 1:
            return share
        case {"done": int(done) | float(done), "total": int(total) | float(total)}:
            return done / total if 0 <= done <= total < 1e300 and total else None
    return None


FILTERS = sentence, around_ids, number, many, rate, duration, relative, stamp, size, fraction
