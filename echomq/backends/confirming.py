"""Waiting for a write to reach a replica or the disk.

The commands follow the script on its own connection, whose writes are all that they count.
"""

from __future__ import annotations

from typing import Any

from echomq.backends.failures import Unconfirmed
from echomq.backends.packing import pack

_PATIENCE_MS = 1500

_COMMANDS: dict[tuple[str, bool], list[bytes]] = {
    ("replica", True): [pack(("WAIT", 1, _PATIENCE_MS))],
    ("fsync", False): [pack(("WAITAOF", 1, 0, _PATIENCE_MS))],
    # A replica answers the first request before its fsync, and unasked only once a second.
    ("fsync", True): [pack(("WAIT", 1, 500)), pack(("WAITAOF", 1, 1, _PATIENCE_MS))],
}


def commands_for(durability: str, replicas: int) -> list[bytes]:
    return _COMMANDS.get((durability, replicas > 0), [])


def check(reply: Any, replicas: int) -> None:
    """`reply` is that of the last of the commands."""
    if isinstance(reply, Exception):
        raise reply
    on_disk, reached = reply if isinstance(reply, list) else (1, reply)
    if not on_disk or reached < min(replicas, 1):
        raise Unconfirmed(f"no {'replica' if on_disk else 'fsync'} confirmed it in time")
