"""Commands, as the bytes that the server reads."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import hiredis

Start = tuple[int, bytes]  # How many arguments begin a command, and those arguments packed.

pack: Callable[[Any], bytes] = hiredis.pack_command


def start_of(arguments: tuple[Any, ...]) -> Start:
    return len(arguments), pack(arguments).partition(b"\n")[2]


def pack_after(start: Start, arguments: tuple[Any, ...]) -> bytes:
    """A script's keys outnumber its other arguments, and are the same on every call."""
    count = b"*%d\r\n" % (start[0] + len(arguments))
    return count + start[1] + pack(arguments).partition(b"\n")[2]


def parts_of(arguments: list[bytes]) -> list[bytes]:
    """What `pack` gives, in parts to join later, as it would copy each argument twice."""
    parts = [b"*%d\r\n" % len(arguments)]
    for argument in arguments:
        parts += b"$%d\r\n" % len(argument), argument, b"\r\n"
    return parts
