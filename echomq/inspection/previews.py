"""Showing payloads and values without the code that made them: as short text, or as JSON."""

from __future__ import annotations

import base64
import contextlib
import dataclasses
import math
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from datetime import date, time, timedelta
from enum import Enum
from itertools import chain, groupby
from typing import Any

import msgpack

from echomq.tasks import envelope
from echomq.tasks.codec import PreviewCodec, Shown, shown_output

__all__ = ["Preview", "to_json"]

LONG = 4000
_OUTPUT = shown_output(0).name
# In msgpack: a small map or any array; and extensions of type 65, which stand for outputs.
_CONTAINERS = {*range(0x80, 0xA0), 0xDC, 0xDD}
_OUTPUTS = re.compile(rb"(?s)(?:\xc7\x05A.{5}|\xc7\x03A.{3}|\xd5A.{2}|\xd4A.)++")
_BRACKETS: dict[type, str] = {list: "[]", tuple: "()", set: "{}", frozenset: "{}", dict: "{}"}
MAX_DECIMAL_BITS = 2000  # Python may refuse to write a longer integer in decimal.


@dataclass(frozen=True)
class Preview:
    text: str  # As Python would write it; raw bytes as their text, if they are UTF-8.
    size: int  # Bytes stored.
    whole: bool
    data: Any = None  # The value as plain JSON, if it is whole and not raw.

    def __str__(self) -> str:
        return self.text


def of_bytes(body: bytes, limit: int = LONG) -> Preview:
    text = body[:limit].decode(errors="backslashreplace")
    whole = max(len(body), len(text)) <= limit
    return Preview(text if whole else text[:limit] + "…", len(body), whole)


def of_value(packed: bytes, limit: int = LONG) -> Preview:
    """Of a value that a task's codec packed."""
    try:
        value = PreviewCodec().decode(packed)
        return _preview(_pieces(value, limit), value, len(packed), limit)
    except Exception:  # Anyone may store any bytes, and they must still be shown.
        return of_bytes(packed, limit)


def of_chunk(codec: PreviewCodec, packed: bytes) -> str:
    """Text as it is, so that a stream of it reads as text. Any other value is a line."""
    with contextlib.suppress(Exception):  # As above.
        if isinstance(value := codec.decode(packed), str):
            return value
    return of_value(packed).text + "\n"


def of_payload(payload: bytes, limit: int = LONG) -> tuple[str | None, Preview, dict[str, Any]]:
    """The task, arguments and headers; for a raw payload None, its bytes, and no headers."""
    try:
        task, args, kwargs, headers = envelope.read(_counted(payload), PreviewCodec(), _output)
        if envelope.is_notice(args):
            args, kwargs = [], _notice(args)
        pieces = _joined(chain((("", arg) for arg in args), _keywords(kwargs)), limit)
        arguments = _preview(pieces, {"args": args, "kwargs": kwargs}, len(payload), limit)
        return task[:limit], arguments, headers
    except Exception:  # As above.
        return task_of(payload, limit), of_bytes(payload, limit), {}


def _counted(packed: bytes, depth: int = 4) -> bytes:
    """A long array of outputs becomes one output, whose number is minus their count.

    Decoding 100,000 of them would take longer than all the rest of a page.
    """
    if len(packed) < LONG or not depth or packed[0] not in _CONTAINERS:
        return packed
    unpacker = msgpack.Unpacker(max_buffer_size=len(packed))
    unpacker.feed(packed)
    is_map = packed[0] < 0x90
    count = 2 * unpacker.read_map_header() if is_map else unpacker.read_array_header()
    if _OUTPUTS.fullmatch(packed, start := unpacker.tell()):
        return bytes(msgpack.packb([msgpack.ExtType(65, msgpack.packb(-count))]))
    if count > 32:
        return packed
    parts = [packed[:start]]
    for _ in range(count):
        unpacker.skip()
        parts.append(_counted(packed[start : (start := unpacker.tell())], depth - 1))
    return b"".join(parts)


def _output(number: int) -> Shown:
    return Shown(f"outputs of {-number:,} dependencies") if number < 0 else shown_output(number)


def _notice(args: list[Any]) -> dict[str, Any]:
    """With its job's payload and result decoded, as their bytes would show any secret."""
    id, queue, state, _, error, _, _, result, payload = args
    fields = {"id": id, "queue": queue, "state": state}
    with contextlib.suppress(Exception):  # A raw job's are left out.
        task, inner, kwargs, _ = envelope.read(payload, PreviewCodec())
        inner = [_notice(inner)] if envelope.is_notice(inner) else inner
        fields |= {"task": task, "args": inner, "kwargs": kwargs}
        fields |= {"result": PreviewCodec().decode(result)} if result else {}
    return fields | ({"error": error} if error else {})


def task_of(payload: bytes, limit: int = LONG) -> str | None:
    name = envelope.task_name(payload)
    return name and name[:limit]


def _preview(pieces: Iterable[str], value: Any, size: int, limit: int) -> Preview:
    text = ""
    for piece in pieces:
        text += piece
        if len(text) > limit:
            return Preview(text[:limit] + "…", size, False)
    return Preview(text, size, True, to_json(value))


def _keywords(kwargs: dict[str, Any]) -> Iterator[tuple[str, Any]]:
    return ((f"{name}=", value) for name, value in kwargs.items())


def _joined(items: Iterable[tuple[str, Any]], limit: int) -> Iterator[str]:
    """The outputs of dependencies all look alike, so a row of them is counted."""
    separator = ""
    for are_outputs, alike in groupby(items, lambda item: not item[0] and _is_output(item[1])):
        some = [*alike] if are_outputs else []
        if len(some) > 1:
            yield separator + repr(_output(-len(some)))
            separator = ", "
            continue
        for label, value in some or alike:
            yield separator + label
            yield from _pieces(value, limit)
            separator = ", "


def _is_output(value: Any) -> bool:
    return type(value) is Shown and not value.parts and value.name == _OUTPUT


def _pieces(value: Any, limit: int) -> Iterator[str]:
    """`repr`, lazily, so that a huge value costs only what is shown of it."""
    if isinstance(value, Shown) and value.parts:
        [parts] = value.parts
        yield value.name + "("
        yield from _joined(_keywords(parts) if isinstance(parts, dict) else [("", parts)], limit)
        yield ")"
    elif value and (brackets := _BRACKETS.get(type(value))):
        yield brackets[0]
        if isinstance(value, dict):
            pairs = (("".join(_pieces(key, limit)) + ": ", item) for key, item in value.items())
            yield from _joined(pairs, limit)
        else:
            yield from _joined((("", item) for item in value), limit)
        yield ",)" if type(value) is tuple and len(value) == 1 else brackets[1]
    elif isinstance(value, str | bytes | bytearray):
        yield repr(value[:limit])
    elif isinstance(value, int) and value.bit_length() > MAX_DECIMAL_BITS:
        yield hex(value)
    else:
        yield repr(value)


def to_json(value: Any) -> Any:
    """Convert a `value` from this module to plain data for `json.dumps`.

    Times become ISO 8601, durations seconds, bytes Base64, and other types their text.
    """
    if isinstance(value, Enum):
        return value.value
    if value is None or isinstance(value, str):
        return value
    if isinstance(value, int):
        return value if value.bit_length() <= MAX_DECIMAL_BITS else hex(value)
    if isinstance(value, float):
        return value if math.isfinite(value) else str(value)
    if isinstance(value, dict):
        return {str(to_json(key)): to_json(item) for key, item in value.items()}
    if hasattr(value, "_asdict"):
        return to_json(value._asdict())
    if isinstance(value, list | tuple | set | frozenset):
        return [to_json(item) for item in value]
    if dataclasses.is_dataclass(value):
        return {f.name: to_json(getattr(value, f.name)) for f in dataclasses.fields(value)}
    if isinstance(value, Shown) and value.parts:
        return to_json(value.parts[0])
    if isinstance(value, date | time):
        return value.isoformat()
    if isinstance(value, timedelta):
        return value.total_seconds()
    if isinstance(value, bytes | bytearray):
        return base64.b64encode(value).decode()
    return str(value)
