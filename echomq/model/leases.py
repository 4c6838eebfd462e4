"""Leases: what their holder may write, and how they end by completion, nack or running out."""

from collections.abc import Sequence
from enum import StrEnum
from typing import NamedTuple

from echomq.model import clock, limits
from echomq.model.faults import log_fault
from echomq.model.history import count_return
from echomq.model.job import Ending, Job, State, Verdict, Wake
from echomq.model.lifecycle import (
    add_record,
    enter,
    fence,
    finish,
    has_record,
    leave,
    ready,
    replace_record,
    save,
    start_expiry,
)
from echomq.model.links import check_dependencies
from echomq.model.runs import note_end, note_run
from echomq.model.state import Draft
from echomq.model.tuning import BATCH, MAX_LOST

__all__ = ["Completion", "Extend", "Nack", "NackKind", "Progress", "Record"]
__all__ += ["SaveProgress", "SaveRecords"]

Completion = tuple[str, int, bytes]  # Id, token, result: a bare tuple, as workers make millions.


class NackKind(StrEnum):
    RETRY = "retry"  # A failure; run again after `delay`.
    DIE = "die"  # A failure for good.
    RELEASE = "release"  # No failure; run again after `delay`. `text` may be its `Ending`.
    DEFER = "defer"  # The same, from a worker that does not know the task.
    FULL = "full"  # The same, for lack of room on the server, or in the `full_queue` in `text`.
    AWAIT = "await"  # Block until the record `text` exists, or for `delay` at most.
    JOIN = "join"  # Block until its dependencies have ended.


class Nack(NamedTuple):
    """Any end of a lease but completion."""

    id: str
    token: int
    kind: NackKind
    delay: int = 0
    text: str = ""
    traceback: str = ""
    tolerant: bool = False
    wake_on: int = 0  # For AWAIT and JOIN: the `Wake` events that also end the wait.
    also_awaiting: Sequence[str] = ()  # For AWAIT: the other records that it waits for.
    needs: Sequence[str] = ()  # Its new `needs` and `costs`, if it lacked some of its task's.
    waited: int | None = None  # Only for a job that never started: its `waited` at the claim.


_ENDINGS = {
    NackKind.RETRY: Ending.FAILED,
    NackKind.DIE: Ending.FAILED,
    NackKind.DEFER: Ending.DEFERRED,
    NackKind.FULL: Ending.FULL,
    NackKind.AWAIT: Ending.WAITED,
    NackKind.JOIN: Ending.GATHERED,
}


def _ending_of(nack: Nack) -> Ending | None:
    """None for a claim that is given back."""
    if nack.kind is NackKind.FULL and nack.text:
        return Ending.QUEUE_FULL
    if nack.kind is not NackKind.RELEASE:
        return _ENDINGS[nack.kind]
    if nack.text in (Ending.SLEPT, Ending.SNOOZED, Ending.INTERRUPTED, Ending.DEFERRED):
        return Ending(nack.text)
    return Ending.SNOOZED if nack.delay else None


def complete(q: Draft, id: str, token: int, result: bytes, worker: int) -> Verdict:
    verdict = fence(q, id, token)
    if verdict is Verdict.OK:
        job = note_run(leave(q, q.rows[id]), worker)
        if job.cancelling:
            finish(q, note_end(q, job, Ending.CANCELLED), State.CANCELLED)
        else:
            finish(q, job._replace(result=result), State.COMPLETED)
    return verdict


def apply_nack(q: Draft, nack: Nack, worker: int) -> Verdict:
    verdict = fence(q, nack.id, nack.token)
    if verdict is not Verdict.OK:
        return verdict
    job, kind = leave(q, q.rows[nack.id]), nack.kind
    has_started = kind is not NackKind.RELEASE or nack.delay  # A plain release may come before.
    if how := _ending_of(nack):
        how = Ending.CANCELLED if job.cancelling else how
        job = note_end(q, note_run(job, worker), how, nack.delay)
    if nack.waited is not None:
        count_return(q, nack.waited)
    elif kind not in (NackKind.RETRY, NackKind.DIE):
        q.suspended += 1
    if job.cancelling:
        finish(q, job, State.CANCELLED)
        return verdict
    if nack.needs:
        job = job._replace(needs=nack.needs[0], costs=nack.needs[1])
    if job.start_by[:1] == (nack.token,) and (nack.waited is not None or how is Ending.DEFERRED):
        job = job._replace(expires=job.start_by[1])  # Its handler has not been called.
        start_expiry(q, job)
    if has_started:
        full, full_queue = (job.full + 1, nack.text) if kind is NackKind.FULL else (0, "")
        job = job._replace(full=full, full_queue=full_queue or None)
    if kind is NackKind.DEFER:
        job = job._replace(deferred=job.deferred or q.now, last_error=nack.text)
    elif kind in (NackKind.RETRY, NackKind.DIE):
        job = log_fault(q, job, nack.text, nack.traceback)
        job = job._replace(failures=job.failures + 1, deferred=0)
    elif kind is not NackKind.RELEASE or nack.delay:  # It has run, so a worker knew its task.
        job = job._replace(deferred=0)
    if kind is NackKind.DIE:
        finish(q, job, State.DEAD)
    elif kind in (NackKind.AWAIT, NackKind.JOIN):
        _block(q, job, nack)
    elif nack.waited is not None and not nack.delay:  # It goes on with the same wait.
        enter(q, job, State.PENDING, min(job.at, q.now) - nack.waited)
    else:
        ready(q, job, q.now + nack.delay)
    return verdict


def _block(q: Draft, job: Job, nack: Nack) -> None:
    is_join, wake_on = nack.kind is NackKind.JOIN, nack.wake_on
    is_over = wake_on and (job.woken or (wake_on & Wake.GATHER and not job.waiting))
    job = job._replace(woken=False, signalled=())
    if is_join or wake_on & Wake.GATHER:  # Its children may need the group's order.
        limits.release_order(q, job)
    if is_over or (not is_join and has_record(q, job.id, nack.text)):
        ready(q, job, q.now)
    elif is_join:
        job = job._replace(tolerant=nack.tolerant, wake_on=wake_on)
        check_dependencies(q, enter(q, job, State.BLOCKED, q.now))
    else:
        job = job._replace(awaiting=nack.text, also_awaiting=tuple(nack.also_awaiting))
        enter(q, job._replace(wake_on=wake_on), State.BLOCKED, q.now)
        if nack.delay:
            q.timers = q.timers.put("w" + job.id, q.now + nack.delay)


def reap(q: Draft, time: int) -> int:
    expired = q.active.due(time, BATCH)
    for id in expired:
        job = note_end(q, note_run(leave(q, q.rows[id]), 0), Ending.LOST)
        job = log_fault(q, job, "its worker lost the lease")
        job = job._replace(lost=job.lost + 1, leaked=True)
        if job.cancelling:
            finish(q, job, State.CANCELLED)
        elif job.lost >= MAX_LOST:
            finish(q, job, State.DEAD)
        else:
            ready(q, job, q.now)
    return len(expired)


class Extend(NamedTuple):
    """Move leases' deadlines to `lease` from now."""

    leases: Sequence[tuple[str, int]]
    lease: int
    worker: int = 0  # Their holder's `worker_key`.

    def apply(self, q: Draft) -> list[Verdict]:
        clock.note_time(q)
        return [self._extend(q, id, token) for id, token in self.leases]

    def _extend(self, q: Draft, id: str, token: int) -> Verdict:
        verdict = fence(q, id, token)
        if verdict is not Verdict.OK:
            return verdict
        q.active = q.active.put(id, q.now + self.lease)
        if self.worker:
            save(q, note_run(q.rows[id], self.worker))
        return Verdict.CANCELLING if q.rows[id].cancelling else verdict


def amend(q: Draft, id: str, token: int, **changes: object) -> Verdict:
    """Change a job's fields for the holder of its lease."""
    verdict = fence(q, id, token)
    if verdict is Verdict.OK:
        save(q, q.rows[id]._replace(**changes))
    return verdict


class Progress(NamedTuple):
    id: str
    token: int
    value: bytes


class SaveProgress(NamedTuple):
    reports: Sequence[Progress]

    def apply(self, q: Draft) -> list[Verdict]:
        return [_save_progress(q, *report) for report in self.reports]


def _save_progress(q: Draft, id: str, token: int, value: bytes) -> Verdict:
    verdict = amend(q, id, token, progress=value)
    if verdict is Verdict.OK:
        q.changed.append(id)
    return verdict


class Record(NamedTuple):
    """A value that later attempts can read. The first stands, unless `replace` is set."""

    id: str
    token: int
    name: str
    value: bytes
    replace: bool = False


class SaveRecords(NamedTuple):
    records: Sequence[Record]

    def apply(self, q: Draft) -> list[Verdict]:
        return [_save_record(q, record) for record in self.records]


def _save_record(q: Draft, record: Record) -> Verdict:
    id, token, name, value, replace = record
    if (verdict := fence(q, id, token)) is not Verdict.OK:
        return verdict
    return (replace_record if replace else add_record)(q, q.rows[id], name, value)
