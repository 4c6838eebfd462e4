"""Commands, as the bytes that the server reads."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import hiredis

Start = tuple[int, bytes]  # How many arguments begin a command, and those arguments packed.

_pack_bytes: Callable[[Any], bytes] = hiredis.pack_command


def pack(arguments: Sequence[Any]) -> bytes:
    """hiredis is given only bytes: it crashes if a signal raises while it formats a number."""
    words = tuple(word if type(word) is bytes else str(word).encode() for word in arguments)
    return _pack_bytes(words)


def start_of(arguments: tuple[Any, ...]) -> Start:
    return len(arguments), pack(arguments).partition(b"\n")[2]


def pack_after(start: Start, arguments: tuple[bytes, ...]) -> bytes:
    """A script's keys outnumber its other arguments, and are the same on every call."""
    rest = _pack_bytes(arguments).partition(b"\n")[2]
    return b"*%d\r\n%b%b" % (start[0] + len(arguments), start[1], rest)


def parts_of(arguments: list[bytes]) -> list[bytes]:
    """What `pack` gives, in parts to join later, as it would copy each argument twice."""
    parts = [b"*%d\r\n" % len(arguments)]
    for argument in arguments:
        parts += b"$%d\r\n" % len(argument), argument, b"\r\n"
    return parts
