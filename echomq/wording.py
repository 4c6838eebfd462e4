"""Counts, times and users' text, as errors, logs, the command line and the pages all put them."""

from __future__ import annotations

import re
from collections.abc import Sequence
from datetime import datetime

UNITS = (("d", 86_400), ("h", 3600), ("min", 60), ("s", 1))

# Controls, which a terminal obeys; marks that reorder text; and what UTF-8 cannot hold.
_UNSAFE = re.compile("[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")


def escaped(text: str, but: str = "") -> str:
    """Text that will be shown and not obeyed. It is one line, unless `but` spares the newline."""
    return _UNSAFE.sub(lambda match: match[0] if match[0] in but else ascii(match[0])[1:-1], text)


def many(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"


def number(value: float) -> str:
    return f"{value:,.0f}" if value >= 100 else f"{round(value, 3):.3g}"


def size(count: int) -> str:
    power = min(max(count.bit_length() - 1, 0) // 10, 3)
    return f"{number(round(count / 1024**power, 1))} {('B', 'KiB', 'MiB', 'GiB')[power]}"


def stamp(time: datetime) -> str:
    return f"{time:%Y-%m-%d %H:%M:%S} UTC"


def suggest(names: Sequence[str]) -> str:
    """The end of an error about a name that does not exist."""
    return f"; did you mean {' or '.join(names)}?" if names else ""


def percent(share: float) -> str:
    """Only none is 0%, and only all is 100%."""
    if 0 < share < 0.001:
        return "<0.1%"
    return f"{round(min(share * 100, 100 if share == 1 else 99.9), 1):g}%"


def exact_duration(seconds: float) -> str:
    """In the largest unit that needs no rounding."""
    unit, length = next((u for u in UNITS if seconds % u[1] == 0), UNITS[-1])
    return f"{seconds / length:,.6f}".rstrip("0").rstrip(".") + f" {unit}"
