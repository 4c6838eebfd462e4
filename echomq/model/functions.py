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
    """Run any `command` on `state` at `now`, in Unix seconds. Return the new state and a reply."""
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
    """Add a job with this `payload` to `state` at `now`. Return the new state and a receipt.

    `id`, `delay`, `priority`, `group`, `unique` and `keep` mean the same as in `JobOptions`.

    Example:
        >>> state, receipt = model.enqueue(model.QueueState("builds"), b"one", now=1_900_000_000)
        >>> state, job = model.claim(state, now=1_900_000_001)
        >>> job.id == receipt.id
        True
    """
    if id is not None:
        ids.validate(id)
    options = Options(keep, priority, group, delay=_micros(delay), unique=unique, id=id)
    state, reply = apply(state, Enqueue([(options, [payload])]), now)
    return state, Receipt(reply.ids[0], reply.admissions[0])


def claim(state: QueueState, *, now: float, lease: float = 30) -> tuple[QueueState, Job | None]:
    """Take the next job of `state` at `now` for `lease` seconds. The reply is the job or None."""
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
    """Complete the job `id`, held under `token`, with `result` in `state` at `now`."""
    return _settle(state, Exchange(completions=[(id, token, result)]), now)


def fail(
    state: QueueState, id: str, token: int, error: str, *, now: float, retry_in: float | None = None
) -> _Decided:
    """Record `error` for the job `id`, held under `token`, in `state` at `now`.

    The job runs again after `retry_in` seconds or, with None, is dead.
    """
    kind = NackKind.DIE if retry_in is None else NackKind.RETRY
    nack = Nack(id, token, kind, _micros(retry_in or 0), error)
    return _settle(state, Exchange(nacks=[nack]), now)


def release(state: QueueState, id: str, token: int, *, now: float, delay: float = 0) -> _Decided:
    """Give back the job `id`, held under `token`, for `delay` seconds in `state` at `now`."""
    return _settle(state, Exchange(nacks=[Nack(id, token, NackKind.RELEASE, _micros(delay))]), now)


def extend(state: QueueState, id: str, token: int, *, now: float, lease: float = 30) -> _Decided:
    """Make the lease `token` of the job `id` in `state` end `lease` seconds after `now`."""
    state, verdicts = apply(state, Extend([(id, token)], _micros(lease)), now)
    return state, verdicts[0]


def progress(state: QueueState, id: str, token: int, value: bytes, *, now: float) -> _Decided:
    """Save `value` as the progress of the job `id`, held under `token`, in `state` at `now`."""
    state, verdicts = apply(state, SaveProgress([Progress(id, token, value)]), now)
    return state, verdicts[0]


def promote(state: QueueState, *, now: float) -> tuple[QueueState, int]:
    """Make a batch of the jobs of `state` that are due at `now` pending. The reply counts them."""
    state, reply = apply(state, Exchange(promote=True), now)
    return state, reply.promoted


def reap(state: QueueState, *, now: float) -> tuple[QueueState, int]:
    """Take back a batch of the leases of `state` that ended by `now`. The reply counts them."""
    state, reply = apply(state, Exchange(reap=FOREVER), now)
    return state, reply.reaped


def _one(state: QueueState, command: Cancel | Remove | Replay, now: float) -> _Decided:
    state, reply = apply(state, command, now)
    return state, reply.verdicts[0]


def cancel(state: QueueState, id: str, *, now: float) -> _Decided:
    """Cancel the job `id` in `state` at `now`, or ask it to stop if it is active."""
    return _one(state, Cancel([id]), now)


def remove(state: QueueState, id: str, *, now: float) -> _Decided:
    """Delete the job `id` from `state` at `now`."""
    return _one(state, Remove([id]), now)


def replay(state: QueueState, id: str, *, now: float) -> _Decided:
    """Make the dead job `id` pending again in `state` at `now`."""
    return _one(state, Replay([id]), now)


def pause(state: QueueState, *, now: float) -> tuple[QueueState, None]:
    """Stop all claims from `state`, starting at `now`."""
    return apply(state, Limit(Scope.QUEUE, {"paused": True}), now)


def resume(state: QueueState, *, now: float) -> tuple[QueueState, None]:
    """End the pause of `state` at `now`."""
    return apply(state, Limit(Scope.QUEUE, {"paused": False}), now)
