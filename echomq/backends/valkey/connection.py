"""One connection to one server: packing commands, and what it has learnt of that server."""

from __future__ import annotations

import time
from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable, Sequence
from typing import Any

import hiredis
import redis
from redis.connection import DefaultParser

from echomq.backends.valkey.failures import Unconfirmed
from echomq.backends.valkey.rows import read_info
from echomq.backends.valkey.urls import Address, Target
from echomq.errors import Misconfigured
from echomq.model.tuning import KEPT_CAP

Start = tuple[int, bytes]  # How many arguments begin a command, and those arguments packed.

_RECHECK = 2.0  # How often a connection looks at whether the server has replicas.
_WAIT_MS = 1500  # For a write to reach a replica or the disk.
_LAST_TRY = 0.1  # A server has this long to answer, though the caller's time is up.
_LEEWAY = 0.05  # A wait may pass its deadline by this much, which spares most a timer of their own.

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


# The commands that wait for a write, by durability and whether a replica is online. They follow
# the script on its own connection, whose writes are all that they count.
_WAITS: dict[tuple[str, bool], list[bytes]] = {
    ("replica", True): [pack(("WAIT", 1, _WAIT_MS))],
    ("fsync", False): [pack(("WAITAOF", 1, 0, _WAIT_MS))],
    # A replica answers the first request before its fsync, and unasked only once a second.
    ("fsync", True): [pack(("WAIT", 1, 500)), pack(("WAITAOF", 1, 1, _WAIT_MS))],
}


class Connection(ABC):
    def __init__(self, target: Target, address: Address, deadline: float) -> None:
        self._target, self._address = target, address
        self.silence = target.silence
        self.deadline = deadline  # That of the call that is using it.
        self.least_left = self.silence - _LEEWAY  # With less time than this, waits are cut short.
        self._reader = hiredis.Reader(redis.InvalidResponse, DefaultParser.parse_error)
        self.replicas = 0
        self.waits: list[bytes] = []  # What confirms a write.
        self.kept_cap = KEPT_CAP
        self.check_at = 0.0

    def patience(self, usual: float = 0) -> float:
        """For how long the server may now be silent."""
        usual, left = usual or self.silence, self.deadline - time.monotonic()
        return usual if left + _LEEWAY >= usual else min(usual, max(left, _LAST_TRY))

    async def connect(self) -> None:
        """Connect, sign in and choose the database."""
        await self._open()
        target = self._target
        if target.username or target.password:
            await self.call("AUTH", *filter(None, [target.username]), target.password or "")
        if target.db:
            await self.call("SELECT", target.db)

    @abstractmethod
    async def _open(self) -> None: ...

    @abstractmethod
    def exchange(self, packed: bytes, replies: int = 1, blocks: float = 0) -> Awaitable[list[Any]]:
        """Send commands and read their replies; the server's errors are among those."""

    @abstractmethod
    def raise_if_stale(self) -> None:
        """Fail now, with nothing written, if the server hung up while the connection lay idle."""

    @abstractmethod
    def close(self) -> None: ...

    async def call(self, *arguments: Any, blocks: float = 0) -> Any:
        reply = (await self.exchange(pack(arguments), 1, blocks))[0]
        if isinstance(reply, Exception):
            raise reply
        return reply

    def confirm(self, reply: Any) -> None:
        """Raise unless `reply`, that of the last of `waits`, says that the write is safe."""
        if isinstance(reply, Exception):
            raise reply
        on_disk, reached = reply if isinstance(reply, list) else (1, reply)
        if not on_disk or reached < min(self.replicas, 1):
            raise Unconfirmed(f"no {'replica' if on_disk else 'fsync'} confirmed it in time")

    async def check(self) -> None:
        """Learn what the server is like, and refuse one that could lose jobs."""
        if self.check_at:
            info = read_info(await self.call("INFO", "replication", "memory"))
        else:
            info = read_info(await self.call("INFO"))
            self._check_kind(info)
        if info.get("loading") == "1":
            raise redis.BusyLoadingError("it is loading its data")
        if info.get("role", "master") != "master":
            raise redis.ReadOnlyError("it is a replica, not a primary")
        limit, policy = int(info.get("maxmemory", 0)), info.get("maxmemory_policy", "")
        if limit and policy.startswith("allkeys"):
            raise Misconfigured(
                f"{self._target} has maxmemory-policy {policy}, which could evict a whole queue: "
                "set maxmemory-policy to noeviction"
            )
        self.kept_cap = min(KEPT_CAP, limit // 10) if limit else KEPT_CAP
        self.replicas = sum("state=online" in v for k, v in info.items() if k.startswith("slave"))
        self.waits = _WAITS.get((self._target.durability, self.replicas > 0), [])
        self.check_at = time.monotonic() + _RECHECK

    def _check_kind(self, info: dict[str, str]) -> None:
        target = self._target
        version = tuple(map(int, info.get("redis_version", "7.2").split(".")[:2]))
        mode = info.get("server_mode") or info.get("redis_mode")
        problem = None
        if version < (7, 0):
            problem = "is too old: EchoMQ needs Valkey 7.2 or Redis 7.0"
        elif mode == "cluster" and target.kind != "cluster":
            problem = f"is a node of a cluster: use valkey+cluster://{target}"
        elif mode == "sentinel":
            problem = f"is a Sentinel: use valkey+sentinel://{target}/SERVICE"
        elif target.durability == "fsync" and (version < (7, 2) or info.get("aof_enabled") == "0"):
            problem = "cannot give durability=fsync, which needs version 7.2 and appendonly yes"
        if problem:
            raise Misconfigured(f"{target} {problem}")
