"""Putting into words why a job is not running."""

from __future__ import annotations

from collections.abc import Sequence
from datetime import datetime
from typing import NamedTuple

from echomq import model
from echomq.backends.base import Backend
from echomq.model import Ending, Job, LimiterState, State, Summary, Wake
from echomq.model.job import FINISHED, SECOND, moment
from echomq.model.limits import IDLE, fits_at, rules_of
from echomq.queue.needs import describe, read_needs
from echomq.styles import Style
from echomq.wording import UNITS, many, stamp


class Reason(NamedTuple):
    """Why a job is not running, as `Handle.why` returns it."""

    code: str
    """The reason for programs, such as "scheduled", "queue-rate" or "no-worker"."""
    text: str
    """The reason for people."""
    until: datetime | None = None
    """When the wait ends, if that is known."""
    behind: str | None = None
    """The id of the job that it waits behind, if there is one."""

    def __str__(self) -> str:
        return self.text


def rate_text(rate: tuple[int, int]) -> str:
    amount, window = rate
    for unit, length in UNITS:
        if window % (length * SECOND) == 0:
            count = window // (length * SECOND)
            return f"{amount}/{count if count > 1 else ''}{unit}"
    return f"{amount}/{window / SECOND:g}s"


def _until(code: str, text: str, time: int) -> Reason:
    return Reason(code, f"{text} {stamp(moment(time))}", moment(time))


ABSENT = Reason("absent", "there is no such job, or its outcome is no longer kept")
_NO_WORKER = "no worker is serving its queue"
_BEHIND_OTHERS = ("behind", "queue-concurrency", "group-concurrency")
_DUE_AFTER: dict[Ending | None, str] = {
    Ending.FAILED: "it failed; it runs again at",
    Ending.SLEPT: "it sleeps until",
    Ending.SNOOZED: "it snoozed; it runs again at",
    Ending.INTERRUPTED: "it was interrupted; it runs again at",
}


async def reasons_for(
    style: Style, backend: Backend, queue: str, jobs: Sequence[Job]
) -> list[Reason]:
    """For up to a batch of one queue's jobs."""
    summary = await backend.send(style, queue, model.Stats())
    has_workers = (await backend.send(style, queue, model.Status())).workers > 0
    names = [*{job.group for job in jobs if job.group}]
    groups = dict(await backend.send(style, queue, model.Groups(names))) if names else {}
    reasons = [_explain(j, summary, groups.get(j.group or "", IDLE), has_workers) for j in jobs]
    for n, job in enumerate(jobs):
        if job.needs and reasons[n].code in ("waiting", "no-worker"):
            reason = await _limiters(style, backend, job, summary.now)
            # A worker would declare its limiters, and take its turn.
            if reason and (has_workers or reason.code not in ("limiter-undefined", "limiter-turn")):
                reasons[n] = reason
    if not has_workers and any(reason.code in _BEHIND_OTHERS for reason in reasons):
        # Any claim would free the places that expired leases hold, so the limit is not the cause.
        first = await backend.send(style, queue, model.List(State.ACTIVE, 0, 1, False, False))
        if first and first[0] and first[0].lease_expired:
            text = f"{_NO_WORKER}, and the lease of {first[0].id} has run out"
            reasons = [
                Reason("no-worker", text) if r.code in _BEHIND_OTHERS else r for r in reasons
            ]
    return reasons


def _explain(job: Job, queue: Summary, group: LimiterState, has_workers: bool) -> Reason:
    if job.lease_expired:
        then = "the next claim will take it back" if has_workers else _NO_WORKER
        return Reason("lease-expired", f"its lease has run out, and {then}")
    if job.state is State.ACTIVE and job.stalled == job.attempts:
        if job.full_queue:
            return Reason("queue-full", f"it has started, and waits for room in {_full_place(job)}")
        return Reason("server-full", "it has started, and waits for room: the server is full")
    if job.state is State.ACTIVE:
        return Reason("active", "it is running" + ", and was asked to stop" * job.cancelling)
    if job.state is State.SCHEDULED and job.at > queue.now:
        return _scheduled(job)
    if job.state is State.BLOCKED and not _has_timed_out(job, queue.now):
        return _blocked(job)
    if job.state in FINISHED:
        cause = f": {job.last_error}" if job.last_error and job.state != State.COMPLETED else ""
        return Reason(job.state.value, f"it is {job.state}{cause}")
    own = queue.own._replace(active=queue.sizes[State.ACTIVE])
    reason = _limit("queue", "its queue", own, own, job, queue.now)
    if job.group and not reason:
        rules = rules_of(group, queue.defaults)
        reason = _limit("group", f"its group {job.group!r}", group, rules, job, queue.now)
    if reason:
        return reason
    if not has_workers:
        return Reason("no-worker", _NO_WORKER)
    return Reason("waiting", "it waits for its turn and a free worker")


async def _limiters(style: Style, backend: Backend, job: Job, now: int) -> Reason | None:
    """The limiter that keeps a job back for longest."""
    needs = read_needs(job.needs, job.costs)
    costs = {need.name: 1 for need in needs} | {need.id: need.cost for need in needs}
    uses = await backend.send(
        style, model.LIMITERS, model.ReadLimiters([*costs], [*costs.values()])
    )
    used = {need.id for need in needs}
    found = (_limiter(use, use.id in used, now) for use in sorted(uses, key=lambda u: -u.opens_in))
    return min(filter(None, found), key=lambda reason: reason.code == "limiter-turn", default=None)


def _limiter(use: model.LimiterUse, is_used: bool, now: int) -> Reason | None:
    """A job with a key does not use the limiter's own budget, but is stopped with it."""
    whose = describe(use.id)
    if not use.is_defined:
        return Reason("limiter-undefined", f"nobody has given {whose} any limits yet")
    if use.paused:
        return Reason("limiter-paused", f"{whose} is paused")
    if use.held_for:
        return _until("limiter-held", f"{whose} is held until", now + use.held_for)
    if not is_used:
        return None
    if use.opens_in:
        text = f"{whose} is at its rate limit of {' and '.join(map(rate_text, use.rates))} until"
        return _until("limiter-rate", text, now + use.opens_in)
    if use.concurrency and use.places >= use.concurrency:
        text = f"{whose} is at its concurrency limit of {use.concurrency:,}"
        return Reason("limiter-concurrency", text)
    return Reason("limiter-turn", f"it waits for its turn at {whose}") if use.waiting else None


def _full_place(job: Job) -> str:
    queue, group = job.full_place
    return f"the group {group!r} of " * bool(group) + f"the queue {queue!r}"


def _scheduled(job: Job) -> Reason:
    if job.full and job.full_queue:
        text = f"{_full_place(job)} had no room for what it enqueues; it tries again at"
        return _until("queue-full", text, job.at)
    if job.full:
        return _until("server-full", "the server was too full for it; it tries again at", job.at)
    if job.deferred:
        return _until("scheduled", f"{job.last_error}; it runs again at", job.at)
    # Release 0.1.0 notes no ends. If each of its leases ended in a fault, so did the last.
    failed = Ending.FAILED if job.failures and job.attempts == job.faults else None
    how = job.last_end.how if job.last_end else failed
    return _until("scheduled", _DUE_AFTER.get(how, "it is due at"), job.at)


def _wakes_at(job: Job) -> int:
    """When a blocked job goes on at the latest, or 0."""
    end = job.last_end
    return job.at + end.delay if job.awaiting and end and end.delay else 0


def _has_timed_out(job: Job, now: int) -> bool:
    return 0 < _wakes_at(job) <= now


def _blocked(job: Job) -> Reason:
    if not (names := job.signals):
        return Reason("blocked", f"it waits for {many(job.waiting, 'other job')}")
    text = f"it waits for the signal{'s' * (len(names) > 1)} {', '.join(map(repr, names))}"
    text += f", or for {many(job.waiting, 'other job')}" * bool(job.wake_on & Wake.GATHER)
    until = _wakes_at(job)
    return _until("signal", f"{text}, until", until) if until else Reason("signal", text)


def _limit(
    scope: str, whose: str, limiter: LimiterState, rules: LimiterState, job: Job, now: int
) -> Reason | None:
    if limiter.paused:
        return Reason(f"{scope}-paused", f"{whose} is paused")
    if limiter.held > now:
        return _until(f"{scope}-held", f"{whose} is held until", limiter.held)
    if rules.ordered and limiter.holder not in (None, job.id):
        return Reason(
            "behind", f"{whose} is ordered, and {limiter.holder} is ahead", None, limiter.holder
        )
    if rules.concurrency and limiter.active >= rules.concurrency:
        text = f"{whose} is at its concurrency limit of {rules.concurrency:,}"
        return Reason(f"{scope}-concurrency", text)
    opens = max(limiter.rest, fits_at(limiter, rules.rate, job.cost))
    if rules.rate and opens > now:
        text = f"{whose} is at its rate limit of {rate_text(rules.rate)} until"
        return _until(f"{scope}-rate", text, opens)
    return None
