"""Reading what a server's memory is used for, with plain commands."""

from __future__ import annotations

from collections.abc import Sequence

import msgpack
from redis import exceptions

from echomq.backends.base import Kept
from echomq.backends.valkey.connection import Connection, pack
from echomq.backends.valkey.rows import FORMAT, info_number, read_info
from echomq.backends.valkey.urls import Target

_HEADROOM = 0.25  # Of `maxmemory`.
_LEAST_HEADROOM = 3 << 20  # A first worker's scripts and statistics take up to 1 MiB.
# Buffers are left out, or the connections of many workers would leave none of it for their jobs.
# So is the replication backlog, which each write adds to and no job's end frees.
_NOT_DATA = ("mem_not_counted_for_evict", "mem_clients_normal", "mem_replication_backlog")


async def read_bound(connection: Connection, share: float) -> tuple[int, bool]:
    """The bytes in use at which a share of the headroom ends, and whether fewer are."""
    info = read_info(await connection.call("INFO", "memory"))
    limit, used = info_number(info, "maxmemory"), info_number(info, "used_memory")
    uncounted = sum(info_number(info, name) for name in _NOT_DATA)
    bound = limit and limit + int(share * max(limit * _HEADROOM, _LEAST_HEADROOM))
    return bound, not limit or used - uncounted < bound


async def read_kept(connection: Connection, target: Target, queues: Sequence[str]) -> Kept:
    """One round trip, however many queues there are. A cluster's node skips those of others."""
    reads = [pack(("HMGET", target.key(queue, "meta"), "format", "state")) for queue in queues]
    answers = await connection.exchange(b"".join(reads), len(reads))
    kept = Kept(connection.server.kept_cap, {}, {})
    for queue, answer in zip(queues, answers, strict=True):
        if isinstance(answer, exceptions.TryAgainError):  # MOVED, among others.
            continue
        if isinstance(answer, Exception):
            raise answer
        if 1 <= int(answer[0] or 0) <= FORMAT and answer[1]:
            state = msgpack.unpackb(answer[1], raw=True)
            if size := state[b"kept"]:
                (kept.capped if b"cap" in state else kept.sizes)[queue] = size
    return kept
