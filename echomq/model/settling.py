"""How a lease ends: by its holder's word, or by running out."""

from __future__ import annotations

from enum import StrEnum
from typing import NamedTuple

from echomq.model import lanes
from echomq.model.job import BATCH, MAX_LOST, Job, State, Verdict, Wake
from echomq.model.lifecycle import enter, fence, finish, has_record, leave, log_fault, ready
from echomq.model.links import reconsider
from echomq.model.state import Draft

Completion = tuple[str, int, bytes]  # Id, token, result: a bare tuple, as workers make millions.


class Way(StrEnum):
    RETRY = "retry"  # A failure; run again after `delay`.
    DIE = "die"  # A failure for good.
    RELEASE = "release"  # No failure; run again after `delay`.
    DEFER = "defer"  # The same, from a worker that does not know the task.
    AWAIT = "await"  # Block until the record `text` exists, or for `delay` at most.
    JOIN = "join"  # Block until its dependencies have ended.


class Setback(NamedTuple):
    """Any end of a lease but completion."""

    id: str
    token: int
    way: Way
    delay: int = 0
    text: str = ""
    traceback: str = ""
    tolerant: bool = False
    wake_on: int = 0  # For AWAIT and JOIN: the `Wake` events that also end the wait.


def complete(q: Draft, id: str, token: int, result: bytes) -> Verdict:
    verdict = fence(q.rows.get(id), token)
    if verdict is Verdict.OK:
        job = leave(q, q.rows[id])
        if job.cancelling:
            finish(q, job, State.CANCELLED)
        else:
            finish(q, job._replace(result=result), State.COMPLETED)
    return verdict


def set_back(q: Draft, setback: Setback) -> Verdict:
    verdict = fence(q.rows.get(setback.id), setback.token)
    if verdict is Verdict.OK:
        _set_back(q, leave(q, q.rows[setback.id]), setback)
    return verdict


def _set_back(q: Draft, job: Job, setback: Setback) -> None:
    way = setback.way
    if job.cancelling:
        finish(q, job, State.CANCELLED)
        return
    if way is Way.DEFER:
        job = job._replace(deferred=job.deferred or q.now, last_error=setback.text)
    elif way in (Way.RETRY, Way.DIE):
        job = log_fault(q, job, setback.text, setback.traceback)
        job = job._replace(failures=job.failures + 1, deferred=0)
    elif way is not Way.RELEASE or setback.delay:  # It has run, so a worker knew its task.
        job = job._replace(deferred=0)
    if way is Way.DIE:
        finish(q, job, State.DEAD)
    elif way in (Way.AWAIT, Way.JOIN):
        _block(q, job, setback)
    else:
        ready(q, job, q.now + setback.delay)


def _block(q: Draft, job: Job, setback: Setback) -> None:
    is_join, wake_on = setback.way is Way.JOIN, setback.wake_on
    is_over = wake_on and (job.woken or (wake_on & Wake.GATHER and not job.waiting))
    job = job._replace(woken=False, signalled=())
    if is_join or wake_on & Wake.GATHER:  # Its children may need the line.
        lanes.give_up_line(q, job)
    if is_over or (not is_join and has_record(q, job.id, setback.text)):
        ready(q, job, q.now)
    elif is_join:
        job = job._replace(tolerant=setback.tolerant, wake_on=wake_on)
        reconsider(q, enter(q, job, State.BLOCKED, q.now))
    else:
        enter(q, job._replace(awaiting=setback.text, wake_on=wake_on), State.BLOCKED, q.now)
        if setback.delay:
            q.timers = q.timers.put("w" + job.id, q.now + setback.delay)


def reap(q: Draft, time: int) -> int:
    lapsed = q.active.due(time, BATCH)
    for id in lapsed:
        job = log_fault(q, leave(q, q.rows[id]), "its worker lost the lease")
        job = job._replace(lost=job.lost + 1, leaked=True)
        if job.cancelling:
            finish(q, job, State.CANCELLED)
        elif job.lost >= MAX_LOST:
            finish(q, job, State.DEAD)
        else:
            ready(q, job, q.now)
    return len(lapsed)
