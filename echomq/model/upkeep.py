"""What time alone calls for. It rides on workers' exchanges, so no janitor process is needed."""

from __future__ import annotations

from echomq.model import limits
from echomq.model.job import FOREVER, LinkEvent, Side, State
from echomq.model.lifecycle import deletable, delete, enter, finish, leave, ready, start_fan_out
from echomq.model.state import Draft
from echomq.model.tuning import BATCH


def promote(q: Draft) -> int:
    due = q.scheduled.due(q.now, BATCH)
    for id in due:
        job = q.rows[id]
        enter(q, leave(q, job), State.PENDING, job.at)
    return len(due)


def close_gate(q: Draft, gate: str, event: LinkEvent) -> None:
    start_fan_out(q, event, gate, Side.MEMBERS, q.gates[gate])
    q.gates = q.gates.delete(gate)
    q.timers = q.timers.drop("f" + gate)


def fire_timers(q: Draft) -> None:
    """A timer's first letter says what it is for, and the rest which one."""
    for timer in q.timers.due(q.now, BATCH):
        if timer not in q.timers.times:  # An earlier one of this batch ended its job.
            continue
        q.timers = q.timers.drop(timer)
        kind, name = timer[0], timer[1:]
        if kind == "e":
            job = leave(q, q.rows[name])._replace(last_error="it expired before it started")
            finish(q, job, State.CANCELLED)
        elif kind == "w":
            ready(q, leave(q, q.rows[name]), q.now)
        elif kind == "g":
            limits.put_limiter(q, name, q.groups[name])
        elif kind == "t":
            q.uniques = q.uniques.delete(name)
        elif kind == "f":
            close_gate(q, name, LinkEvent.DISCARD)
        else:
            q.workers = q.workers.delete(name)


def trim(q: Draft) -> bool:
    """Delete outcomes that have lapsed or are over the cap, and say whether more may be left."""
    left = False
    for kept in (q.cancelled, q.completed):
        due = kept.due(FOREVER - 1 if q.kept > q.kept_cap else q.now, BATCH)
        ids = deletable(q, due)
        for id in ids:
            if q.kept <= q.kept_cap and kept.times[id] > q.now:
                break
            delete(q, leave(q, q.rows[id]))
        else:
            left = left or len(due) == BATCH or len(ids) < len(due)
    return left
