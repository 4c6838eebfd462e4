"""The children of a gather: their record, and matching them to the calls of a later attempt."""

from __future__ import annotations

import zlib
from collections.abc import Iterable
from itertools import islice
from typing import Any

import msgpack

from echomq.model import Job, Side, State
from echomq.queue import Bus
from echomq.queue.watching import Key, by_queue
from echomq.styles import Style
from echomq.tasks import envelope
from echomq.tasks.call import Call
from echomq.tasks.flow_graph import Jobs, iter_jobs, read_links
from echomq.tasks.handle import Client, outcome_of
from echomq.tasks.keys import fingerprint
from echomq.tasks.retries import Fail

_READABLE = 4096  # A longer list of children is compressed, to keep its script short.


def pack_children(keys: list[Key]) -> bytes:
    packed = msgpack.packb(keys)
    return packed if len(packed) <= _READABLE else msgpack.packb(zlib.compress(packed, 1))


def unpack_children(packed: bytes) -> list[Key]:
    keys: tuple[Key, ...] | bytes = msgpack.unpackb(packed, use_list=False)
    return unpack_children(zlib.decompress(keys)) if isinstance(keys, bytes) else list(keys)


def first_children(packed: bytes, most: int) -> tuple[int, list[Key]]:
    """How many children there are, and the first few, without unpacking them all."""
    if len(packed) > _READABLE or isinstance(msgpack.unpackb(packed), bytes):
        packed = zlib.decompressobj().decompress(msgpack.unpackb(packed), _READABLE)
    unpacker = msgpack.Unpacker(use_list=False, max_array_len=2**31)
    unpacker.feed(packed)
    return unpacker.read_array_header(), [*islice(unpacker, most)]


def outcomes(
    app: Client, keys: Iterable[Any], jobs: dict[Any, Job | None], allow_failures: bool
) -> list[Any]:
    """Dependencies' results. An error stands for a missing one, if failures are allowed."""
    values = []
    for key in keys:
        job = jobs[key]
        values.append(outcome_of(app.codec_for(key[0]), key[1], job))
        if not allow_failures and (job is None or job.state is not State.COMPLETED):
            raise Fail(f"dependency {values[-1]}")
    return values


async def match_children(
    style: Style, bus: Bus, name: str, calls: list[Call[Any]], keys: list[Key]
) -> tuple[list[Key], Jobs]:
    """The child that each call made in an earlier attempt, and those jobs with their results.

    The calls may come in another order, as those from a set do. Any other change raises `Fail`.
    """
    if len(calls) != len(keys):
        raise _changed(name, f"it had {len(keys):,} calls, and now has {len(calls):,}")
    jobs: Jobs = {}
    moved: list[int] = []
    spare: dict[str | None, list[Key]] = {}  # By what their calls were; None if that is unknown.
    async for position, job in iter_jobs(style, bus, keys, payloads=True, results=True):
        key, call = keys[position], calls[position]
        jobs[key] = job and job._replace(payload=b"")
        if job is None or not _has_payload(job, call):
            moved.append(position)
            spare.setdefault(_identity(call, job.payload) if job else None, []).append(key)
    matched = keys.copy()
    for position in reversed(moved):
        call = calls[position]
        same = spare.get(_identity(call, call.payload)) or spare.get(None)
        if not same:
            raise _changed(name, f"its call {position + 1:,}, of {call.task.name}, is a new one")
        matched[position] = same.pop()
    await _check_parents(style, bus, name, dict(zip(matched, calls, strict=True)), jobs)
    return matched, jobs


async def _check_parents(
    style: Style, bus: Bus, name: str, calls: dict[Key, Call[Any]], jobs: Jobs
) -> None:
    """A child may be the end of a flow. What is still stored of that must be the same too."""
    seen: set[Key] = set()
    while calls := {key: call for key, call in calls.items() if call.parents and jobs[key]}:
        parents: dict[Key, Call[Any]] = {}
        for queue, ids in by_queue(calls).items():
            linked = [job for id in ids if (job := jobs[queue, id])]
            for id, keys in (await read_links(style, bus, queue, linked, Side.PARENTS)).items():
                given = calls[queue, id].parents
                queues = [*dict.fromkeys(parent.queue for parent in given)]
                in_order = sorted(given, key=lambda parent: queues.index(parent.queue))
                parents.update(zip(keys, in_order, strict=False))
        keys, jobs = [key for key in parents if key not in seen], {}
        seen.update(keys)
        async for position, job in iter_jobs(style, bus, keys, payloads=True, results=False):
            call = parents[keys[position]]
            may_differ = job and not _has_payload(job, call)
            if job and may_differ and _identity(call, job.payload) != _identity(call, call.payload):
                raise _changed(name, f"a call of {call.task.name} that it depends on is new")
            jobs[keys[position]] = job and job._replace(payload=b"")
        calls = {key: parents[key] for key in keys}


def _has_payload(job: Job, call: Call[Any]) -> bool:
    """Byte for byte, apart from the headers, which come last and change the first byte."""
    return job.payload.startswith(memoryview(call.payload)[1:], 1)


def _identity(call: Call[Any], payload: bytes) -> str:
    """The same for equal calls, though another process or release encoded them differently."""
    codec = call.task.app.codec_for(call.queue)
    try:
        name, args, kwargs, _ = envelope.read(payload, codec, lambda number: ("@output", number))
        name = call.task.name if call.task.names.include(name) else name
        return fingerprint([name, args, kwargs], codec.encode)
    except Exception:  # It holds a class that this code no longer has.
        return ""


def _changed(name: str, how: str) -> Fail:
    return Fail(
        f"the calls given to the gather {name!r} have changed since it ran them: {how}. Give a "
        "changed gather a new name, and work out anything that varies in a step"
    )
