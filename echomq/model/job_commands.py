"""What anyone may do to a job from outside."""

from collections.abc import Callable, Sequence
from itertools import islice
from typing import NamedTuple

from echomq.model import links
from echomq.model.admission import retake_key
from echomq.model.job import FINISHED, KEPT, Job, State, Verdict, Wake
from echomq.model.lifecycle import (
    add_record,
    cancel,
    deletable,
    enter,
    leave,
    notify,
    ready,
    remove,
)
from echomq.model.queries import ids_in
from echomq.model.state import Draft
from echomq.model.tuning import BATCH

__all__ = ["Cancel", "Prioritize", "Purge", "Remove", "Replay", "Reschedule", "Signal", "Verdicts"]


class Verdicts(NamedTuple):
    verdicts: list[Verdict]
    has_messages: bool


def _each(
    q: Draft,
    ids: Sequence[str],
    change: Callable[[Draft, Job], Verdict],
    states: Sequence[State] = (),
    token: int | None = None,
) -> Verdicts:
    def one(job: Job | None) -> Verdict:
        if job is None:
            return Verdict.GONE
        if (states and job.state not in states) or token not in (None, job.attempts):
            return Verdict.STALE
        return change(q, job)

    verdicts = [one(q.rows.get(id)) for id in ids]
    links.fan_out(q)
    return Verdicts(verdicts, links.has_messages(q))


def _remove(q: Draft, job: Job) -> Verdict:
    if job.staged and job.state is State.BLOCKED:
        cancel(q, job._replace(keep=0))
    else:
        remove(q, job)
    return Verdict.OK


def _replay(q: Draft, job: Job) -> Verdict:
    if job.state is not State.DEAD:
        return Verdict.STALE
    if job.stranded:
        return Verdict.STRANDED
    if not retake_key(q, job):
        return Verdict.TAKEN
    enter(q, links.revive(q, job), State.PENDING, q.now)
    return Verdict.OK


class Cancel(NamedTuple):
    """With `states`, a job that is in none of them is left alone, as `STALE`."""

    ids: Sequence[str]
    states: Sequence[State] = ()

    def apply(self, q: Draft) -> Verdicts:
        return _each(q, self.ids, cancel, self.states)


class Remove(NamedTuple):
    """With `states`, a job that is in none of them is left alone, as `STALE`."""

    ids: Sequence[str]
    states: Sequence[State] = ()

    def apply(self, q: Draft) -> Verdicts:
        return _each(q, self.ids, _remove, self.states)


class Replay(NamedTuple):
    """A job is `STALE` unless it is dead. With `token`, so is one that has run again since."""

    ids: Sequence[str]
    token: int | None = None

    def apply(self, q: Draft) -> Verdicts:
        return _each(q, self.ids, _replay, token=self.token)


class Purge(NamedTuple):
    """Remove a batch of the jobs in one state."""

    state: State

    def apply(self, q: Draft) -> Verdicts:
        return _each(q, deletable(q, islice(ids_in(q, self.state, 0), BATCH)), _remove)


class Reschedule(NamedTuple):
    """Bring a scheduled job forward to `delay` from now, unless it has run since `token`."""

    id: str
    token: int
    delay: int

    def apply(self, q: Draft) -> Verdict:
        job = q.rows.get(self.id)
        if job is None or job.state in FINISHED:
            return Verdict.GONE
        if job.state is not State.SCHEDULED or job.attempts != self.token:
            return Verdict.STALE
        ready(q, leave(q, job), min(job.at, q.now + self.delay))
        return Verdict.OK


class Prioritize(NamedTuple):
    """Raise those of the jobs that are pending to at least this priority."""

    ids: Sequence[str]
    priority: int

    def apply(self, q: Draft) -> None:
        for id in self.ids:
            job = q.rows.get(id)
            if job and job.state is State.PENDING and job.priority < self.priority:
                enter(q, leave(q, job)._replace(priority=self.priority), State.PENDING, job.at)


class Signal(NamedTuple):
    """Save a record for a job, and wake the job if it is waiting for that one."""

    id: str
    name: str
    value: bytes

    def apply(self, q: Draft) -> Verdict:
        job = q.rows.get(self.id)
        if job is None or job.state in KEPT:
            return Verdict.GONE
        verdict = add_record(q, job, self.name, self.value)
        if verdict is Verdict.OK:
            job = q.rows[self.id]._replace(signalled=(*job.signalled, job.records, q.now))
        if job.awaiting == self.name:
            ready(q, leave(q, job), q.now)
        elif verdict is Verdict.OK:
            notify(q, job, Wake.SIGNAL)
        return verdict
