"""Scripts' replies, as the values that the model gives."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any

import msgpack

from echomq import model
from echomq.backends.valkey.rows import (
    STATES,
    is_whole,
    read_jobs,
    read_limiter,
    read_page,
    without_payload,
)
from echomq.model import Job, Verdict

Bodies = dict[bytes, Any]
_NO_BODIES: Bodies = {}


def decode(script: str, command: Any, reply: Any) -> Any:
    if script == "push":
        return model.Admitted(reply.decode().split(), {})
    bodies = _NO_BODIES
    if type(reply) is list:
        reply, bodies = reply[0], dict(_pairs(reply[1:]))
    return _DECODERS[type(command)](msgpack.unpackb(reply, raw=True), command, bodies)


def unread_bodies(command: Any, reply: list[Any]) -> list[int]:
    """Where a reply leaves out a body that was too long to pass through Lua."""
    if type(command) is model.Records:  # Whose values may be empty.
        return []
    return [n for n in range(2, len(reply), 2) if reply[n] == b""]


def decode_changes(message: bytes) -> Iterator[tuple[str, str, Job | None]]:
    queue, ids, rows = msgpack.unpackb(message, raw=True)
    for id, row in zip(ids.decode().split(), rows, strict=True):
        job = read_jobs([id], [row], _NO_BODIES)[0] if row and is_whole(row) else None
        yield queue.decode(), id, job


def read_info(reply: bytes) -> dict[str, str]:
    lines = reply.decode(errors="replace").splitlines()
    return dict(line.split(":", 1) for line in lines if ":" in line)


def _pairs(flat: list[Any]) -> Iterator[tuple[Any, Any]]:
    return zip(flat[::2], flat[1::2], strict=True)


def _verdict(value: bytes, *_: Any) -> Verdict:
    return Verdict(value.decode())


def _verdicts(value: Any, *_: Any) -> model.Verdicts:
    return model.Verdicts([_verdict(verdict) for verdict in value[0]], value[1])


def _admitted(value: Any, *_: Any) -> model.Admitted:
    unusual = {position: model.Admission(word.decode()) for position, word in _pairs(value[1])}
    return model.Admitted(value[0].decode().split(), unusual)


def _exchanged(value: Any, command: model.Exchange, bodies: Bodies) -> model.Exchanged:
    (now, refused, *event, missing), ids, waits = value
    refused = {position: _verdict(word) for position, word in _pairs(refused)} if refused else {}
    jobs = read_jobs(ids.decode().split(), bodies[b"rows"], bodies)
    if waits:
        jobs = [job._replace(waited=wait) for job, wait in zip(jobs, waits, strict=True)]
    return model.Exchanged._make((now, refused, jobs, *event, [id.decode() for id in missing]))


def _jobs(value: Any, command: Any, bodies: Bodies) -> list[Job | None]:
    payloads, results = (False, True) if type(command) is model.Watch else command[-2:]
    ids, rows = value[0].decode().split(), value[1]
    if not payloads:
        rows = [row and without_payload(row) for row in rows]
    found = read_jobs(
        [id for id, r in zip(ids, rows, strict=True) if r], [*filter(None, rows)], bodies
    )
    jobs = iter(found if results else [job._replace(result=b"") for job in found])
    return [next(jobs) if row else None for row in rows]


def _message_batch(value: Any, *_: Any) -> model.MessageBatch:
    messages = []
    for member in value[0]:
        queue, tail = member.split(b" ", 1)
        event, ids, *rest = msgpack.unpackb(tail[16:])
        number = int(tail[:16])
        messages.append(
            model.Message(queue.decode(), number, model.LinkEvent(event), tuple(ids.split()), *rest)
        )
    return model.MessageBatch(messages, value[1])


def _summary(value: Any, *_: Any) -> model.Summary:
    now, sizes, totals, own, defaults, *rest = value
    by_state = {state: sizes[letter] for letter, state in STATES.items()}
    limiters = read_limiter(own), read_limiter(defaults)
    return model.Summary(now, by_state, model.Totals(*totals), *limiters, *rest)


def _schedules(value: Any, *_: Any) -> tuple[int, list[model.Schedule]]:
    return value[0], [
        model.Schedule(name.decode(), digest.decode(), spec, due, fresh, declared)
        for name, (digest, due, fresh, declared, spec) in value[1]
    ]


def _workers(value: Any, *_: Any) -> list[model.Presence]:
    return sorted(model.Presence(id.decode(), t, e.decode(), info) for id, t, e, info in value)


def _listed(value: Any, *_: Any) -> model.Listed | None:
    return model.Listed(sorted(peer.decode() for peer in value[0]), value[1]) if value else None


def _declared(record: dict[bytes, Any]) -> model.Declared:
    def texts(field: bytes) -> tuple[str, ...]:
        return tuple(text.decode() for text in record[field])

    own, groups = (read_limiter(msgpack.packb(r, use_bin_type=False)) for r in record[b"limits"])
    return model.Declared(
        id=record[b"id"].decode(),
        identity=record[b"identity"],
        version=record[b"edition"].decode(),
        schedules=tuple(zip(texts(b"names"), texts(b"digests"), strict=True)),
        limits=(own, groups),
        versions=texts(b"editions"),
        waiting=frozenset(texts(b"waiting")),
    )


def _apps(value: Any, *_: Any) -> model.KnownApps:
    now, revision, apps = value
    return model.KnownApps(
        now, revision, [model.KnownApp(_declared(a), *rest) for a, *rest in apps]
    )


def _history(value: Any, *_: Any) -> list[model.Sample]:
    samples = map(msgpack.unpackb, value)
    return [model.Sample(at, pending, model.Totals(*totals)) for at, pending, totals in samples]


def _groups(value: Any, *_: Any) -> list[tuple[str, model.LimiterState]]:
    return [(name.decode(), read_limiter(packed)) for name, packed in zip(*value, strict=True)]


def _as_is(value: Any, *_: Any) -> Any:
    return value


def _nothing(*_: Any) -> None:
    return None


_DECODERS: dict[type, Callable[[Any, Any, Bodies], Any]] = {
    model.Enqueue: _admitted,
    model.Mint: lambda value, *_: value.decode().split(),
    model.Exchange: _exchanged,
    model.Extend: lambda value, *_: [_verdict(verdict) for verdict in value],
    model.Stage: _verdict,
    model.Commit: _verdicts,
    model.Relay: _message_batch,
    model.Heartbeat: _listed,
    model.Apps: _apps,
    model.Faults: lambda value, *_: [model.Fault(*msgpack.unpackb(fault)) for fault in value],
    model.Records: lambda value, _, bodies: [(name.decode(), bodies[name]) for name in value],
    model.Links: lambda value, *_: [read_page(page) if page else None for page in value],
    model.Stats: _summary,
    model.Groups: _groups,
    model.Schedules: _schedules,
    model.Workers: _workers,
    model.History: _history,
    **dict.fromkeys([model.Get, model.Watch, model.List], _jobs),
    **dict.fromkeys([model.Progress, model.Record, model.Reschedule, model.Signal], _verdict),
    **dict.fromkeys([model.Cancel, model.Remove, model.Replay, model.Purge], _verdicts),
    **dict.fromkeys([model.Gate, model.Deliver, model.SaveSchedules, model.Fire], _as_is),
    **dict.fromkeys([model.Limit, model.Cap], _nothing),
}
