"""Commands, as the fields that their scripts take. Each script's header lists them."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import msgpack

from echomq import ids, model
from echomq.backends.valkey.rows import INLINE, LETTERS, LONG, write_pages
from echomq.backends.valkey.upload import Stowage

_FIRST_BODY = 5  # Its position in ARGV.
_DEFAULTS = model.Options()

Bodies = list[bytes]


def encode(command: Any, channel: bytes, cap: int) -> tuple[str, Sequence[bytes], Stowage | None]:
    """A command's script, its arguments from ARGV[4] on, and any payloads that go around it."""
    kind, stowage = type(command), None
    if kind is model.Enqueue and len(command.runs) == 1:
        options, payloads = command.runs[0]
        if options.is_plain and max(map(len, payloads)) <= LONG:
            return "push", (b"%d" % options.keep, *payloads), None
    bodies: Bodies = []
    fields = _ENCODERS[kind](command, bodies) if kind in _ENCODERS else command
    if kind is model.Enqueue and max(map(len, bodies), default=0) > LONG:
        stowage, sizes = Stowage(), {n: len(b) for n, b in enumerate(bodies) if len(b) > LONG}
        bodies = [stowage.add(body) if n in sizes else body for n, body in enumerate(bodies)]
        fields = (*fields, stowage.ticket, sizes)
    # The server's msgpack has no binary type.
    packed = msgpack.packb((channel, cap, *fields), use_bin_type=False)
    return kind.__name__.lower(), (packed, *bodies), stowage


def _body(value: bytes, bodies: Bodies) -> bytes | int:
    if len(value) <= INLINE:
        return value
    bodies.append(value)
    return len(bodies) + _FIRST_BODY - 1


def _options(options: model.Options) -> dict[str, Any]:
    changed = {
        name: value
        for name, value, default in zip(options._fields, options, _DEFAULTS, strict=True)
        if value != default
    }
    if options.id:
        parsed = ids.parse(options.id)
        changed.update(id_ms=parsed.snowflake >> 22, id_node=parsed.node)
    return changed


def _enqueue(command: model.Enqueue, bodies: Bodies) -> Any:
    for _, payloads in command.runs:
        bodies += payloads
    return ([(_options(options), len(payloads)) for options, payloads in command.runs],)


def _exchange(command: model.Exchange, bodies: Bodies) -> Any:
    ids, tokens, results = zip(*command.completions, strict=True) if command[0] else ((), (), ())
    longest = max(map(len, results), default=0)
    sent = [_body(r, bodies) for r in results] if longest > INLINE else results if longest else ()
    return (ids, tokens, sent, *command[1:])


def _with_body(command: model.Record | model.Signal, bodies: Bodies) -> Any:
    return command._replace(value=_body(command.value, bodies))  # type: ignore[arg-type]


def _with_state(command: model.List | model.Purge, bodies: Bodies) -> Any:
    return (LETTERS[command.state], *command[1:])


def _limit(command: model.Limit, bodies: Bodies) -> Any:
    # A lane stores nothing for a field at its default.
    blank = model.LimiterState._field_defaults
    changes = [(k, None if v == blank[k] else v) for k, v in command.changes.items()]
    return (command.scope, changes, command.group, command.hold)


def _stage(command: model.Stage, bodies: Bodies) -> Any:
    members, last, options = [], None, {}
    for id, given, payload, parents, dependants, tolerant in command.members:
        if given is not last:
            last, options = given, _options(given)
        links = write_pages(parents), write_pages(dependants)
        members.append((id, options, payload and _body(payload, bodies), *links, tolerant))
    return (command.home, command.deadline, members)


def _commit(command: model.Commit, bodies: Bodies) -> Any:
    adoption = command.adoption
    fields = adoption and (*adoption[:2], write_pages(adoption.parents), *adoption[3:])
    return (command.gate, command.abort, fields)


def _deliver(command: model.Deliver, bodies: Bodies) -> Any:
    messages = [(n, event, " ".join(ids), *rest) for _, n, event, ids, *rest in command.messages]
    return (command.source, messages)


def _fire(command: model.Fire, bodies: Bodies) -> Any:
    return ([(*t[:4], _options(t.job[0]), t.job[1]) if t.job else t[:4] for t in command.ticks],)


def _heartbeat(command: model.Heartbeat, bodies: Bodies) -> Any:
    limits = [dict(zip(limiter._fields[:3], limiter, strict=False)) for limiter in command.limits]
    return (*command[:5], limits, *command[6:])


_ENCODERS: dict[type, Callable[[Any, Bodies], Any]] = {
    model.Enqueue: _enqueue,
    model.Exchange: _exchange,
    model.Record: _with_body,
    model.Signal: _with_body,
    model.List: _with_state,
    model.Purge: _with_state,
    model.Limit: _limit,
    model.Gate: lambda command, _: (command.id, write_pages(command.members), command.timeout),
    model.Stage: _stage,
    model.Commit: _commit,
    model.Deliver: _deliver,
    model.Fire: _fire,
    model.Heartbeat: _heartbeat,
}
