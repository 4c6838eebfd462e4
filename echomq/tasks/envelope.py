"""A task's payload: the array of its name, arguments, keyword arguments and, if any, headers.

It is msgpack or, from producers that have only plain values, JSON.
"""

from __future__ import annotations

import json
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import msgpack

from echomq.tasks.codec import Codec

JSON_BELOW = 0x80  # Any lower first byte is that of JSON.
INPUTS = "@inputs"  # A header: for each queue in order, how many of its parents are arguments.
TOLERANT = "@tolerant"  # A header: an error may stand in for such an argument.
TICK = "@tick"  # A header: when the schedule that made the job was due.
TAGS = "@tags"  # In a schedule's headers: its jobs' tags. 0.1.0 would refuse them as an option.
NEEDS = "@needs"  # Likewise: their needs and costs.

_to_json = json.JSONEncoder(separators=(",", ":"), allow_nan=False).encode


class Envelope(NamedTuple):
    task: str
    args: list[Any]
    kwargs: dict[str, Any]
    headers: dict[str, Any]


def is_json(payload: bytes) -> bool:
    return payload[0] < JSON_BELOW


def is_notice(args: list[Any]) -> bool:
    """Whether these are a notice's arguments. The last two are a job's result and its payload."""
    is_packed = len(args) == 9 and [*map(type, args[5:])] == [list, list, bytes, bytes]
    return is_packed and type(args[2]) is str and args[2] in ("completed", "dead", "cancelled")


def with_headers(payload: bytes, headers: Mapping[str, Any]) -> bytes:
    """For a msgpack payload that has none yet."""
    return b"\x94" + payload[1:] + msgpack.packb(headers) if headers else payload


def prefixes(task: str) -> tuple[bytes, ...]:
    """How a task's msgpack payloads begin, without headers and with."""
    return tuple(start + msgpack.packb(task) for start in (b"\x93", b"\x94"))


def as_json(task: str, args: list[Any], kwargs: dict[str, Any]) -> bytes:
    return _to_json([task, args, kwargs]).encode()


def _unpacker(payload: bytes) -> tuple[msgpack.Unpacker, int]:
    unpacker = msgpack.Unpacker(max_buffer_size=len(payload))
    unpacker.feed(payload)
    return unpacker, unpacker.read_array_header()


def task_name(payload: bytes) -> str | None:
    """None if the payload is not an envelope."""
    try:
        kind, size = payload[0], payload[1] - 0xA0
        if kind in (0x93, 0x94) and 0 < size < 32:
            return payload[2 : 2 + size].decode()
        parts = json.loads(payload) if is_json(payload) else [_unpacker(payload[:300])[0].unpack()]
        name = parts[0] if isinstance(parts, list) else None
    except (ValueError, IndexError, RecursionError, msgpack.UnpackException):
        return None
    return name if isinstance(name, str) else None


def headers_of(payload: bytes) -> dict[str, Any]:
    """Without building the arguments."""
    if payload[:1] == b"\x93":  # An array of three has none, and an unpacker is slow to make.
        return {}
    if is_json(payload):
        return _filled(json.loads(payload)).headers
    unpacker, length = _unpacker(payload)
    for _ in range(3 if length > 3 else 0):
        unpacker.skip()
    return dict(unpacker.unpack()) if length > 3 else {}


def read(payload: bytes, codec: Codec, outputs: Callable[[int], Any] | None = None) -> Envelope:
    return _filled(json.loads(payload) if is_json(payload) else codec.decode(payload, outputs))


def _filled(parts: Any) -> Envelope:
    envelope = Envelope(*parts, *([], {}, {})[len(parts) - 1 :])
    if [*map(type, envelope)] != [str, list, dict, dict]:
        raise ValueError("it is not an array of a name, a list of arguments and two maps")
    return envelope
