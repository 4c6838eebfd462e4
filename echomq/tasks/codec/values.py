"""The standard types that msgpack lacks, each as plain parts and back.

A type's number is its msgpack extension code. The numbers are stored, so they never change.
"""

from __future__ import annotations

import sys
from collections.abc import Callable
from datetime import UTC, date, datetime, time, timedelta, timezone, tzinfo
from decimal import Decimal
from pathlib import Path, PurePosixPath, PureWindowsPath
from typing import Any, NamedTuple
from uuid import UUID
from zoneinfo import ZoneInfo


class Unencodable(Exception):
    """The text says what the value is and what to do about it."""


class Unknown(ValueError):
    """A payload holds something that another version of the code may know."""


class Form(NamedTuple):
    code: int
    split: Callable[[Any], Any]
    join: Callable[[Any], Any]


def _split_zone(value: datetime | time) -> Any:
    zone = value.tzinfo
    if zone is None:
        return None
    if isinstance(zone, ZoneInfo) and zone.key:
        return zone.key
    try:
        offset, name = zone.utcoffset(None), zone.tzname(None)
    except (AttributeError, TypeError, NotImplementedError):  # It can speak only of a given time.
        offset = name = None
    if offset is None or offset != value.utcoffset():
        raise Unencodable(f"its zone is a {type(zone).__name__}; use zoneinfo.ZoneInfo")
    return [offset // timedelta.resolution, None if name == timezone(offset).tzname(None) else name]


def _join_zone(parts: Any) -> tzinfo | None:
    if not isinstance(parts, list):
        return None if parts is None else ZoneInfo(parts)
    offset, name = timedelta(microseconds=parts[0]), parts[1]
    return timezone(offset, name) if name else timezone(offset) if offset else UTC


def _split_clock(value: datetime | time) -> list[Any]:
    return [value.replace(tzinfo=None).isoformat(), value.fold, _split_zone(value)]


def _join_clock(kind: type[datetime | time]) -> Callable[[Any], Any]:
    return lambda parts: kind.fromisoformat(parts[0]).replace(
        fold=parts[1], tzinfo=_join_zone(parts[2])
    )


# `int` and `str` are for those that msgpack cannot hold: past 64 bits, or with lone surrogates.
FORMS: dict[type, Form] = {
    tuple: Form(1, list, tuple),
    set: Form(2, list, set),
    frozenset: Form(3, list, frozenset),
    int: Form(4, hex, lambda digits: int(digits, 16)),
    str: Form(
        5,
        lambda text: text.encode(errors="surrogatepass"),
        lambda encoded: encoded.decode(errors="surrogatepass"),
    ),
    bytearray: Form(6, bytes, bytearray),
    Decimal: Form(7, str, Decimal),
    UUID: Form(8, lambda uuid: uuid.bytes, lambda raw: UUID(bytes=raw)),
    datetime: Form(9, _split_clock, _join_clock(datetime)),
    date: Form(10, date.isoformat, date.fromisoformat),
    time: Form(11, _split_clock, _join_clock(time)),
    timedelta: Form(12, lambda t: [t.days, t.seconds, t.microseconds], lambda p: timedelta(*p)),
    type(Path()): Form(13, str, Path),
    PurePosixPath: Form(14, str, PurePosixPath),
    PureWindowsPath: Form(15, str, PureWindowsPath),
    complex: Form(16, lambda number: [number.real, number.imag], lambda parts: complex(*parts)),
    range: Form(17, lambda span: [span.start, span.stop, span.step], lambda parts: range(*parts)),
}
JOINS = {form.code: form.join for form in FORMS.values()}


def from_numpy(value: Any) -> Any:
    """One of numpy's scalars as the equal value of Python's. Anything else stays as it is."""
    numpy = sys.modules.get("numpy")
    if numpy is None or not isinstance(value, numpy.generic):
        return value
    kind, plain = value.dtype.kind, value.item()
    if kind in "mM":
        if isinstance(plain, int) and numpy.datetime_data(value.dtype)[0].endswith("s"):
            micros = value.astype(f"{kind}8[us]")
            plain = micros.item() if micros == value else None
        is_exact = isinstance(plain, date | timedelta)
    elif kind in "fc":
        plain = float(value) if kind == "f" else complex(value)
        is_exact = plain == value or plain != plain
    else:
        is_exact = kind != "V"
    if not is_exact:
        raise Unencodable(
            f"no value of Python's own is equal to this numpy.{type(value).__name__}: "
            "round it, or send it as text"
        )
    return plain
