"""Text, times and tables. Every string passes through `text`, so none is read as markup."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from datetime import datetime

from rich.cells import cell_len
from rich.console import Console, ConsoleOptions, Group, RenderableType, RenderResult
from rich.text import Text

from echomq import wording
from echomq.model import State
from echomq.wording import escaped

Cell = str | Text | None

_COLOURS = {
    State.SCHEDULED: "blue",
    State.BLOCKED: "magenta",
    State.PENDING: "yellow",
    State.ACTIVE: "cyan",
    State.COMPLETED: "green",
    State.DEAD: "red",
    State.CANCELLED: "dim",
}
_GAP = "  "
_NARROWEST = 12
_BARS = "▁▂▃▄▅▆▇█"


def text(plain: str, style: str = "") -> Text:
    return Text(escaped(plain), style)


def state(value: State | None) -> Text:
    return text(value, _COLOURS[value]) if value else text("gone", "dim")


def number(count: int, style: str = "") -> Text:
    return text(f"{count:,}", style if count else "dim")


def stack(*blocks: RenderableType | None) -> Group:
    """With a blank line between those that are there."""
    present = [block for block in blocks if block is not None]
    return Group(*[part for block in present for part in (Text(), block)][1:])


class Table:
    """One line a row, at any width.

    Marks after a heading: `>` aligns right, `~` lets the cells be cut short, and `?` lets the
    column be left out, the last one first. A column with nothing in it is left out anyway.
    """

    def __init__(self, headings: str, rows: Iterable[Sequence[Cell]]) -> None:
        cells = [[c if isinstance(c, Text) else text(c or "") for c in row] for row in rows]
        columns = zip(headings.split("|"), *cells, strict=True)
        self._columns = [_Column(heading, rest) for heading, *rest in columns if any(rest)]

    def __rich_console__(self, console: Console, options: ConsoleOptions) -> RenderResult:
        widths = self._fit(options.max_width)
        for row in zip(*(column.cut(width) for column, width in widths.items()), strict=True):
            line = Text(_GAP, no_wrap=True, overflow="ellipsis").join(row)
            line.rstrip()
            yield line

    def _fit(self, room: int) -> dict[_Column, int]:
        widths = {column: column.width for column in self._columns}
        room += len(_GAP)
        for column in reversed(self._columns):
            if "?" in column.marks and sum(c.wanted + len(_GAP) for c in widths) > room:
                del widths[column]
        elastic = [column for column in widths if "~" in column.marks]
        for _ in range(sum(widths.values()) + len(_GAP) * len(widths) - room if elastic else 0):
            widest = max(elastic, key=widths.__getitem__)
            widths[widest] -= widths[widest] > _NARROWEST
        return widths


class _Column:
    def __init__(self, heading: str, cells: list[Text]) -> None:
        title = heading.rstrip(">~?")
        self.marks = heading[len(title) :]
        self._cells = [text(title, "bold"), *cells]
        self.width = max(cell_len(cell.plain) for cell in self._cells)
        self.wanted = min(self.width, 2 * _NARROWEST) if "~" in self.marks else self.width

    def cut(self, width: int) -> list[Text]:
        cells = [cell.copy() for cell in self._cells]
        for cell in cells:
            cell.truncate(width, overflow="ellipsis")
            cell.align("right" if ">" in self.marks else "left", width)
        return cells


def duration(seconds: float) -> str:
    if seconds < 1:
        return f"{seconds * 1000:.0f}ms"
    minutes, rest = divmod(int(seconds), 60)
    hours, minutes = divmod(minutes, 60)
    days, hours = divmod(hours, 24)
    if days:
        return f"{days}d{hours}h"
    return f"{hours}h{minutes:02}m" if hours else f"{minutes}m{rest:02}s" if minutes else f"{rest}s"


def timing(seconds: float) -> str:
    """A measured run or wait, for which whole seconds are too coarse."""
    return f"{seconds:.1f}s" if 1 <= seconds < 10 else duration(seconds)


def ago(time: datetime, now: datetime) -> str:
    seconds = (now - time).total_seconds()
    return f"{duration(seconds)} ago" if seconds >= 0 else f"in {duration(-seconds)}"


def stamp(time: datetime, now: datetime) -> str:
    return f"{wording.stamp(time)} ({ago(time, now)})"


def rate(per_second: float) -> str:
    return f"{per_second:,.0f}" if per_second >= 10 else f"{per_second:.2g}"


def sparkline(values: Sequence[float]) -> str:
    top = max(values, default=0) or 1
    return "".join(_BARS[round(value / top * (len(_BARS) - 1))] for value in values)
