"""The model as plain functions: each takes a state, and gives the next and a reply.

`now` and durations are in seconds here. Any other command runs through `apply`.
"""

from typing import TypeVar

from echomq import ids
from echomq.model import limits
from echomq.model.admission import Enqueue, Options
from echomq.model.exchange import Exchange
from echomq.model.history import take_sample
from echomq.model.job import FOREVER, SECOND, Job, Receipt, Verdict
from echomq.model.job_commands import Cancel, Remove, Replay
from echomq.model.leases import Extend, Nack, NackKind, Progress, SaveProgress
from echomq.model.limits import Limit, Scope
from echomq.model.state import Command, Draft, QueueState

__all__ = [
    "apply",
    "cancel",
    "claim",
    "complete",
    "enqueue",
    "extend",
    "fail",
    "pause",
    "progress",
    "promote",
    "reap",
    "release",
    "remove",
    "replay",
    "resume",
]

R = TypeVar("R")
_Decided = tuple[QueueState, Verdict]


def transact(state: QueueState, command: Command[R], now: int) -> tuple[Draft, R]:
    q = Draft(state, now)
    reply = command.apply(q)
    limits.review_touched(q)
    if q.totals != state.totals or q.returned != state.returned:
        take_sample(q, state.totals)
    return q, reply


def apply(state: QueueState, command: Command[R], now: float) -> tuple[QueueState, R]:
    q, reply = transact(state, command, _micros(now))
    return q.freeze(), reply


def _micros(seconds: float) -> int:
    return round(seconds * SECOND)


def enqueue(
    state: QueueState,
    payload: bytes,
    *,
    now: float,
    id: str | None = None,
    delay: float = 0,
    priority: int = 0,
    group: str | None = None,
    unique: str | None = None,
    keep: int = 0,
) -> tuple[QueueState, Receipt]:
    if id is not None:
        ids.validate(id)
    options = Options(keep, priority, group, delay=_micros(delay), unique=unique, id=id)
    state, reply = apply(state, Enqueue([(options, [payload])]), now)
    return state, Receipt(reply.ids[0], reply.admissions[0])


def claim(state: QueueState, *, now: float, lease: float = 30) -> tuple[QueueState, Job | None]:
    command = Exchange(promote=True, reap=FOREVER, want=1, lease=_micros(lease))
    while True:
        state, reply = apply(state, command, now)
        if reply.jobs or not reply.more:
            return state, next(iter(reply.jobs), None)


def _settle(state: QueueState, command: Exchange, now: float) -> _Decided:
    state, reply = apply(state, command, now)
    return state, reply.refused.get(0, Verdict.OK)


def complete(
    state: QueueState, id: str, token: int, result: bytes = b"", *, now: float
) -> _Decided:
    return _settle(state, Exchange(completions=[(id, token, result)]), now)


def fail(
    state: QueueState, id: str, token: int, error: str, *, now: float, retry_in: float | None = None
) -> _Decided:
    kind = NackKind.DIE if retry_in is None else NackKind.RETRY
    nack = Nack(id, token, kind, _micros(retry_in or 0), error)
    return _settle(state, Exchange(nacks=[nack]), now)


def release(state: QueueState, id: str, token: int, *, now: float, delay: float = 0) -> _Decided:
    return _settle(state, Exchange(nacks=[Nack(id, token, NackKind.RELEASE, _micros(delay))]), now)


def extend(state: QueueState, id: str, token: int, *, now: float, lease: float = 30) -> _Decided:
    state, verdicts = apply(state, Extend([(id, token)], _micros(lease)), now)
    return state, verdicts[0]


def progress(state: QueueState, id: str, token: int, value: bytes, *, now: float) -> _Decided:
    state, verdicts = apply(state, SaveProgress([Progress(id, token, value)]), now)
    return state, verdicts[0]


def promote(state: QueueState, *, now: float) -> tuple[QueueState, int]:
    state, reply = apply(state, Exchange(promote=True), now)
    return state, reply.promoted


def reap(state: QueueState, *, now: float) -> tuple[QueueState, int]:
    state, reply = apply(state, Exchange(reap=FOREVER), now)
    return state, reply.reaped


def _one(state: QueueState, command: Cancel | Remove | Replay, now: float) -> _Decided:
    state, reply = apply(state, command, now)
    return state, reply.verdicts[0]


def cancel(state: QueueState, id: str, *, now: float) -> _Decided:
    return _one(state, Cancel([id]), now)


def remove(state: QueueState, id: str, *, now: float) -> _Decided:
    return _one(state, Remove([id]), now)


def replay(state: QueueState, id: str, *, now: float) -> _Decided:
    return _one(state, Replay([id]), now)


def pause(state: QueueState, *, now: float) -> tuple[QueueState, None]:
    return apply(state, Limit(Scope.QUEUE, {"paused": True}), now)


def resume(state: QueueState, *, now: float) -> tuple[QueueState, None]:
    return apply(state, Limit(Scope.QUEUE, {"paused": False}), now)
