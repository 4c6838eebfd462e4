"""The table of store commands, at the end, and the functions that its entries name.

The memory backend reads the traits from it too, so it imports neither redis-py nor hiredis.
"""

from __future__ import annotations

import secrets
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import repeat
from typing import Any

import msgpack
from msgspec.structs import force_setattr

from echomq import ids, model
from echomq.backends.valkey import limiters, status
from echomq.backends.valkey.rows import (
    INLINE,
    LETTERS,
    LONG,
    STATES,
    read_briefs,
    read_jobs,
    read_limiter,
    read_page,
    without_payload,
    write_pages,
)
from echomq.model import Job, Verdict, faults

Bodies = list[bytes]  # A request's long values, which follow its fields as arguments of their own.
ReadBodies = dict[bytes, Any]  # A reply's, by name.
Upload = dict[bytes, bytes]  # Fields for the data hash: the upload's id, then its payloads.

_FIRST_BODY = 5  # Its position in ARGV.
_ID_START = ord("J")
_NO_BODIES: ReadBodies = {}
_VERDICTS = {verdict.encode(): verdict for verdict in Verdict}
_SHIFTED = b"shifted"  # In a schedule, in the place of `fresh`.


@dataclass(slots=True)
class Entry:
    """How one command is sent. With no `request` or `reply`, the value is passed as it is."""

    script: str  # In `lua/`. Its header lists the fields that it takes.
    reply: Callable[[Any, Any, ReadBodies], Any] | None = None
    request: Callable[[Any, Bodies], Any] | None = None
    reads_only: bool = False
    creates_queue: bool = False  # To any other command, a queue that was never used is empty.
    durable: bool = True  # If not, a failover may lose the write, so it waits for no replica.

    def encode(
        self, command: Any, channel: bytes, cap: int, may_upload: bool = True, may_push: bool = True
    ) -> tuple[str, Sequence[bytes], Upload | None]:
        """The script to call, its arguments from ARGV[4] on, and any payloads to upload."""
        is_enqueue, upload = type(command) is model.Enqueue, None
        if is_enqueue and may_push and len(command.runs) == 1:
            options, payloads = command.runs[0]
            if options.is_plain and max(map(len, payloads)) <= LONG:
                return "push", (b"%d" % options.keep, *payloads), None
        bodies: Bodies = []
        fields = self.request(command, bodies) if self.request else command
        if is_enqueue and may_upload and max(map(len, bodies), default=0) > LONG:
            # Each send has fields of its own, so a resend's copies are never those of a job.
            id = b"~" + secrets.token_urlsafe(12).encode()
            upload, sizes = {id: b""}, {n: len(b) for n, b in enumerate(bodies) if len(b) > LONG}
            for count, n in enumerate(sizes):
                field = b"%b%d" % (id, count)
                upload[field], bodies[n] = bodies[n], field
            fields = (*fields, id, sizes)
        # The server's msgpack has no binary type.
        packed = msgpack.packb((channel, cap, *fields), use_bin_type=False)
        return self.script, (packed, *bodies), upload

    def decode(self, script: str, command: Any, reply: Any) -> Any:
        """The script's reply, as the value that the model gives."""
        if script == "push" and reply[0] == _ID_START:  # Else `enqueue` ran for an earlier send.
            return model.Admitted(reply.decode().split(), {})
        bodies = _NO_BODIES
        if type(reply) is list:
            reply, bodies = reply[0], dict(_pairs(reply[1:]))
        value = msgpack.unpackb(reply, raw=True)
        return self.reply(value, command, bodies) if self.reply else value


def unread_bodies(command: Any, reply: list[Any]) -> list[int]:
    """Where a reply leaves out a body that was too long to pass through Lua."""
    if type(command) is model.Records:  # Whose values may be empty.
        return []
    return [n for n in range(2, len(reply), 2) if reply[n] == b""]


# Requests: a command's fields, as its script takes them.


def _body(value: bytes, bodies: Bodies) -> bytes | int:
    if len(value) <= INLINE:
        return value
    bodies.append(value)
    return len(bodies) + _FIRST_BODY - 1


def _options(options: model.Options) -> dict[str, Any]:
    changed = options.changed()
    if options.tags:
        changed["tags"] = dict(options.tags)
    if options.id:
        parsed = ids.parse(options.id)
        changed.update(id_ms=parsed.snowflake >> 22, id_node=parsed.node)
    return changed


def _enqueue(command: model.Enqueue, bodies: Bodies) -> Any:
    runs: list[Any] = []
    firsts: dict[tuple[int, int], int] = {}  # Equal options are mostly one object.
    for n, (options, payloads) in enumerate(command.runs, 1):
        bodies += payloads
        first = firsts.setdefault((id(options), len(payloads)), n)
        runs.append(first if first < n else (_options(options), len(payloads)))
    return runs, command.when_full


def _exchange(command: model.Exchange, bodies: Bodies) -> Any:
    ids, tokens, results = zip(*command.completions, strict=True) if command[0] else ((), (), ())
    longest = max(map(len, results), default=0)
    sent = [_body(r, bodies) for r in results] if longest > INLINE else results if longest else ()
    if len(tasks := command.tasks) > 1 and tasks.count(tasks[0]) == len(tasks):
        command = command._replace(tasks=tasks[:1])
    if command.nacks:
        return (ids, tokens, sent, _nacks(command.nacks, bodies), *command[2:])
    return (ids, tokens, sent, *command[1:])


_NACK_DEFAULTS = tuple(model.Nack._field_defaults[name] for name in model.Nack._fields[6:])
_BLOCKING = model.NackKind.AWAIT, model.NackKind.JOIN


def _nacks(nacks: Sequence[model.Nack], bodies: Bodies) -> list[Any]:
    """A long text that several tracebacks share is sent once."""
    fields, sent = [], {}
    for nack in nacks:
        rest, texts = faults.split_traceback(nack.text, nack.traceback)
        split: list[Any] = [rest]
        for key, text in texts.items():
            if key not in sent:
                sent[key] = _body(text.encode(), bodies)
            split += key, sent[key]
        last = () if nack[6:] == _NACK_DEFAULTS and nack.kind not in _BLOCKING else nack[6:]
        fields.append((*nack[:5], split if texts else rest, *last))
    return fields


def _with_body(command: model.Signal, bodies: Bodies) -> Any:
    return command._replace(value=_body(command.value, bodies))  # type: ignore[arg-type]


def _save_records(command: model.SaveRecords, bodies: Bodies) -> Any:
    records = command.records
    return ([r if len(r[3]) <= INLINE else (*r[:3], _body(r[3], bodies), r[4]) for r in records],)


def _append(command: model.Append, bodies: Bodies) -> Any:
    return ([(*part[:-1], _body(part.data, bodies)) for part in command.parts],)


def _with_state(command: Any, bodies: Bodies) -> Any:
    return (LETTERS.get(command[0], command[0]), *command[1:])


def _with_states(command: model.Cancel | model.Remove, bodies: Bodies) -> Any:
    return (command.ids, b"".join(LETTERS[state] for state in command.states) or None)


def _limit(command: model.Limit, bodies: Bodies) -> Any:
    # A limiter stores nothing for a field at its default.
    blank = model.LimiterState._field_defaults
    changes = [(k, None if v == blank.get(k) else v) for k, v in command.changes.items()]
    return (command.scope, changes, command.group, command.hold)


def _stage(command: model.Stage, bodies: Bodies) -> Any:
    members, last, options = [], None, {}
    for id, given, payload, parents, dependants, tolerant in command.members:
        if given is not last:
            last, options = given, _options(given)
        links = write_pages(parents), write_pages(dependants)
        members.append((id, options, payload and _body(payload, bodies), *links, tolerant))
    return (command.home, command.deadline, members, command.needs)


def _write_once(command: model.WriteOnce, bodies: Bodies) -> Any:
    numbers: dict[model.Options, int] = {}
    writes = []
    for key, (id, options, payload, parents, dependants, tolerant), staged in command.writes:
        number = numbers.setdefault(options, len(numbers) + 1)
        links = (write_pages(parents), write_pages(dependants)) if payload is None else ()
        writes.append(
            (key, id, number, payload and _body(payload, bodies), staged, tolerant, *links)
        )
    latest = ids.snowflake_of(max(w.member.id for w in command.writes)) >> 22 if writes else -1
    return command.mark, [*map(_options, numbers)], writes, " ".join(command.opens), latest


def _commit(command: model.Commit, bodies: Bodies) -> Any:
    adoption = command.adoption
    fields = adoption and (*adoption[:2], write_pages(adoption.parents), *adoption[3:])
    return (command.gate, command.abort, fields, command.needs)


def _deliver(command: model.Deliver, bodies: Bodies) -> Any:
    messages = [(n, event, " ".join(ids), *rest) for _, n, event, ids, *rest in command.messages]
    return (command.source, messages)


def _fire(command: model.Fire, bodies: Bodies) -> Any:
    jobs = ((_options(t.job[0]), t.job[1]) if t.job else () for t in command.ticks)
    return ([(*t[:4], t.at, t.missed, *job) for t, job in zip(command.ticks, jobs, strict=True)],)


def _run_schedule(command: model.RunSchedule, bodies: Bodies) -> Any:
    return (command.name, command.digest, _options(command.options), command.payload)


def _heartbeat(command: model.Heartbeat, bodies: Bodies) -> Any:
    limits = [dict(zip(limiter._fields[:4], limiter, strict=False)) for limiter in command.limits]
    declared = command.dead._asdict(), _handlers(command.handlers)
    return (*command[:5], limits, *command[6:9], *declared, *command[11:])


def _handlers(declared: model.Handlers) -> Any:
    handlers = [
        (name, b"".join(LETTERS[s] for s in states), queue, dict.fromkeys(tasks, True), options)
        for name, states, queue, tasks, options in declared.handlers
    ]
    return handlers, dict.fromkeys(declared.tasks, True)


def _notify(command: model.Notify, bodies: Bodies) -> Any:
    return (command.source, [(*n[1:4], _body(n.payload, bodies)) for n in command.notices])


def _task_names(command: model.TaskHistory, bodies: Bodies) -> Any:
    return ([task.encode(errors="surrogateescape") for task in command.tasks], command.length)


def _gate(command: model.Gate, bodies: Bodies) -> Any:
    return (command.id, write_pages(command.members), command.timeout)


# Replies: each function is given the unpacked value, the command and the bodies.


def _pairs(flat: list[Any]) -> Iterator[tuple[Any, Any]]:
    return zip(flat[::2], flat[1::2], strict=True)


def _verdict(value: bytes, *_: Any) -> Verdict:
    return _VERDICTS[value]


def _each_verdict(value: list[bytes], *_: Any) -> list[Verdict]:
    return [*map(_VERDICTS.__getitem__, value)]


def _verdicts(value: Any, *_: Any) -> model.Verdicts:
    return model.Verdicts(_each_verdict(value[0]), value[1])


def _full(value: Any, *_: Any) -> model.Full | None:
    return model.Full(value[0].decode() if value[0] else None, *value[1:]) if value else None


def _refusals(flat: list[Any]) -> dict[int, Any]:
    return {position: _full(value) for position, value in _pairs(flat)}


def _verdict_or_full(value: Any, *_: Any) -> Any:
    return _full(value) if type(value) is list else _verdict(value)


def _committed(value: Any, *_: Any) -> model.Committed:
    return model.Committed([_verdict_or_full(value[0][0])], value[1])


def _admitted(value: Any, *_: Any) -> model.Admitted:
    unusual = {position: model.Admission(word.decode()) for position, word in _pairs(value[1])}
    refused = _refusals(value[2]) if len(value) > 2 else {}
    return model.Admitted(value[0].decode().split(), unusual, refused)


def _written(value: Any, *_: Any) -> model.Written:
    mark, is_stale, flat, refused = value
    receipts = ((position, receipt.decode()) for position, receipt in _pairs(flat))
    unusual = {n: (text[: ids.LENGTH], model.Admission(text[ids.LENGTH :])) for n, text in receipts}
    return model.Written(mark, is_stale, unusual, _refusals(refused))


def _exchanged(value: Any, command: model.Exchange, bodies: ReadBodies) -> model.Exchanged:
    (now, refused, *event, missing, wanted), ids, waits = value
    refused = {position: _verdict(word) for position, word in _pairs(refused)} if refused else {}
    jobs = read_jobs(ids.decode().split(), bodies[b"rows"], bodies)
    if waits:
        # Nobody has these yet, and a copy of each would cost ten times as much.
        deque(map(force_setattr, jobs, repeat("waited"), waits), 0)
    last = [id.decode() for id in missing], limiters.permits(wanted) if wanted else ()
    return model.Exchanged._make((now, refused, jobs, *event, *last))


def _jobs(value: Any, command: Any, bodies: ReadBodies) -> list[Job | None]:
    payloads, results = (False, True) if type(command) is model.Watch else command[-2:]
    ids, rows = value[0].decode().split(), value[1]
    if not payloads:
        rows = [row and without_payload(row) for row in rows]
    found = read_jobs(
        [id for id, r in zip(ids, rows, strict=True) if r], [*filter(None, rows)], bodies
    )
    if expired := {id.decode() for id in value[2]}:
        found = [job._replace(lease_expired=job.id in expired) for job in found]
    jobs = iter(found if results else [job._replace(result=b"") for job in found])
    return [next(jobs) if row else None for row in rows]


def _scanned(value: Any, *_: Any) -> model.Scanned:
    joined, rows, cursor, now = value
    briefs = read_briefs(joined.decode().split(), rows, now, extras=False)
    return model.Scanned([*filter(None, briefs)], cursor.decode())


def _ranged(value: Any, *_: Any) -> model.Ranged:
    scores, members, rows, last, now = value
    briefs = read_briefs([member[-14:].decode() for member in members], rows, now, extras=True)
    entries = zip(zip(map(int, scores), members, strict=True), briefs, strict=True)
    return model.Ranged([*entries], (int(last[0]), last[1]) if last else None)


def _message_batch(value: Any, *_: Any) -> model.MessageBatch:
    messages = []
    for member in value[0]:
        queue, tail = member.split(b" ", 1)
        event, ids, *rest = msgpack.unpackb(tail[16:])
        head = queue.decode(), int(tail[:16]), model.LinkEvent(event)
        messages.append(model.Message(*head, tuple(ids.split()), *rest))
    return model.MessageBatch(messages, *value[1:])


def _notices(value: Any, *_: Any) -> list[model.Notice]:
    return [
        model.Notice(queue.decode(), number, dict(msgpack.unpackb(options)), *rest)
        for queue, number, options, *rest in value
    ]


def _task_counts(value: Any, *_: Any) -> dict[str, model.TaskTotals]:
    return {
        name.decode(errors="surrogateescape"): model.TaskTotals(*msgpack.unpackb(counts)[:4])
        for name, counts in _pairs(value)
    }


def _task_history(value: Any, *_: Any) -> tuple[int, list[list[model.Period]]]:
    def periods(packed_counts: bytes, stored: list[bytes]) -> Iterator[model.Period]:
        if packed_counts and (opened := msgpack.unpackb(packed_counts)[4:]):
            yield model.Period(opened[0], model.TaskTotals(*opened[1:]))
        for packed in filter(None, stored):
            start, counts, runs, waits = msgpack.unpackb(packed, strict_map_key=False)
            yield model.Period(start, model.TaskTotals(*counts), runs or {}, waits or {})

    return value[0], [[*periods(*task)] for task in value[1]]


def _dead_limit(record: Any) -> model.DeadLimit:
    return model.DeadLimit(*map(dict(record).get, (b"count", b"age")))


def _summary(value: Any, *_: Any) -> model.Summary:
    now, sizes, totals, own, defaults, *rest, dead, returned, suspended = value
    by_state = {state: sizes[letter] for letter, state in STATES.items()}
    limiters = read_limiter(own), read_limiter(defaults)
    last = _dead_limit(dead), model.Totals(*returned), suspended
    return model.Summary._make((now, by_state, model.Totals(*totals), *limiters, *rest, *last))


def _sizes(value: Any, *_: Any) -> dict[model.State, tuple[int, list[model.SizedJob]]]:
    def sized(id: bytes, row: bytes, *sizes: int) -> model.SizedJob:
        return model.SizedJob(read_jobs([id.decode()], [row], _NO_BODIES)[0], *sizes)

    return {STATES[s]: (count, [sized(*job) for job in jobs]) for s, (count, jobs) in value.items()}


def _schedules(value: Any, *_: Any) -> tuple[int, list[model.Schedule]]:
    return value[0], [
        model.Schedule(
            name.decode(), digest.decode(), spec, due, flag is True, declared, flag == _SHIFTED
        )
        for name, (digest, due, flag, declared, spec) in value[1]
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
        dead=_dead_limit(record.get(b"dead", ())),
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


def _faults(value: Any, _: Any, bodies: ReadBodies) -> list[model.Fault]:
    shared = {key.decode(): text.decode() for key, text in bodies.items()}
    return faults.expand([model.Fault(*msgpack.unpackb(fault)) for fault in value], shared)


def _records(value: Any, _: Any, bodies: ReadBodies) -> list[tuple[str, bytes]]:
    return [(name.decode(), bodies[name]) for name in value]


def _unfinished(value: Any, *_: Any) -> dict[model.State, list[str]]:
    return {STATES[letter]: ids.decode().split() for letter, ids in value.items()}


def _links(value: Any, *_: Any) -> list[model.Page | None]:
    return [read_page(page) if page else None for page in value]


COMMANDS: dict[type, Entry] = {
    model.Append: Entry("append", _each_verdict, _append),
    model.Apps: Entry("apps", _apps, reads_only=True),
    model.Cancel: Entry("cancel", _verdicts, _with_states),
    model.Candidates: Entry("candidates", status.candidates, reads_only=True),
    model.Cap: Entry("cap", lambda *_: None, creates_queue=True),
    model.ChangeLimiter: Entry("change_limiter", limiters.wakes, limiters.change),
    model.Commit: Entry("commit", _committed, _commit),
    model.Counts: Entry("counts", request=_with_state, reads_only=True),
    model.Deliver: Entry("deliver", request=_deliver),
    model.Enqueue: Entry("enqueue", _admitted, _enqueue, creates_queue=True),
    model.Exchange: Entry("exchange", _exchanged, _exchange),
    model.Extend: Entry("extend", _each_verdict, durable=False),
    model.Faults: Entry("faults", _faults, reads_only=True),
    model.FindNames: Entry("find_names", status.found_names, status.find_names, reads_only=True),
    model.Fire: Entry("fire", request=_fire),
    model.Forget: Entry("forget", creates_queue=True),
    model.Gate: Entry("gate", request=_gate, creates_queue=True),
    model.Get: Entry("get", _jobs, reads_only=True),
    model.Groups: Entry("groups", _groups, reads_only=True),
    model.Heartbeat: Entry("heartbeat", _listed, _heartbeat, creates_queue=True, durable=False),
    model.History: Entry("history", _history, reads_only=True),
    model.Keeps: Entry("keeps", lambda v, *_: sorted({*v}), _with_state, reads_only=True),
    model.Lead: Entry("lead", durable=False),
    model.Limit: Entry("limit", lambda *_: None, _limit, creates_queue=True),
    model.Links: Entry("links", _links, reads_only=True),
    model.List: Entry("list", _jobs, _with_state, reads_only=True),
    model.ListNames: Entry("list_names", lambda v, *_: [*map(bytes.decode, v)], reads_only=True),
    model.Mint: Entry("mint", lambda value, *_: value.decode().split(), creates_queue=True),
    model.Notify: Entry("notify", lambda *_: None, _notify, creates_queue=True),
    model.OfferHandlers: Entry(
        "offer_handlers", lambda *_: None, lambda c, _: (_handlers(c.declared),), creates_queue=True
    ),
    model.Oldest: Entry("oldest", reads_only=True),
    model.PauseSchedule: Entry("pause_schedule", _verdict),
    model.Presences: Entry("presences", status.presences, reads_only=True),
    model.Prioritize: Entry("prioritize", lambda *_: None, durable=False),
    model.Purge: Entry("purge", _verdicts, _with_state),
    model.Range: Entry("range", _ranged, _with_state, reads_only=True),
    model.Read: Entry("read", lambda v, *_: model.Entries(*v) if v else None, reads_only=True),
    model.ReadLimiters: Entry("read_limiters", limiters.uses, reads_only=True),
    model.Records: Entry("records", _records, reads_only=True),
    model.Relay: Entry("relay", _message_batch),
    model.RelayNotices: Entry("relay_notices", _notices),
    model.Remove: Entry("remove", _verdicts, _with_states),
    model.Reopen: Entry("reopen", lambda *_: None, durable=False),
    model.Replay: Entry("replay", _verdicts),
    model.Reschedule: Entry("reschedule", _verdict),
    model.Room: Entry("room", _full, reads_only=True),
    model.RunSchedule: Entry("run_schedule", status.receipt, _run_schedule),
    model.SaveProgress: Entry("save_progress", _each_verdict, durable=False),
    model.SaveRecords: Entry("save_records", _each_verdict, _save_records),
    model.SaveSchedules: Entry("save_schedules", creates_queue=True),
    model.Scan: Entry("scan", _scanned, _with_state, reads_only=True),
    model.ScheduleLogs: Entry("schedule_logs", status.schedule_logs, reads_only=True),
    model.Schedules: Entry("schedules", _schedules, reads_only=True),
    model.Senders: Entry("senders", lambda v, *_: [*map(bytes.decode, v)], reads_only=True),
    model.Signal: Entry("signal", _verdict, _with_body),
    model.Sizes: Entry("sizes", _sizes, reads_only=True),
    model.Spend: Entry("spend", limiters.wakes),
    model.Stage: Entry("stage", _verdict_or_full, _stage, creates_queue=True),
    model.Stall: Entry("stall", _verdict, durable=False),
    model.Stats: Entry("stats", _summary, reads_only=True),
    model.Status: Entry("status", lambda v, *_: model.StatusCounts(*v), reads_only=True),
    model.Tagged: Entry("tagged", _scanned, reads_only=True),
    model.Take: Entry("take", limiters.taken),
    model.TaskCounts: Entry("task_counts", _task_counts, reads_only=True),
    model.TaskHistory: Entry("task_history", _task_history, _task_names, reads_only=True),
    model.Trim: Entry("trim", durable=False),
    model.Unfinished: Entry("unfinished", _unfinished, reads_only=True),
    model.Watch: Entry("watch", _jobs, durable=False),
    model.WorkerNames: Entry(
        "worker_names", lambda v, *_: [*map(bytes.decode, v)], reads_only=True
    ),
    model.Workers: Entry("workers", _workers, reads_only=True),
    model.WriteOnce: Entry("write_once", _written, _write_once, creates_queue=True),
}
