"""Choosing the next jobs: the highest priority first, and groups in turn within it.

The jobs that have no group take their turns as one more group, of weight 1.
"""

from itertools import islice
from typing import Any

from echomq.model import limits
from echomq.model.faults import log_fault
from echomq.model.job import Job, State
from echomq.model.lifecycle import enter, finish, free_key, leave, stop_expiry
from echomq.model.state import Draft, LimiterState
from echomq.model.tuning import BATCH, BYTES, MANY_GROUPS, QUANTUM, SPARE_VISITS


def is_open(q: Draft) -> bool:
    """Whether only time can be keeping the queue from starting a job."""
    own = q.own
    if own.paused or not (q.pending or q.turns):
        return False
    return own.concurrency is None or len(q.active) < own.concurrency


def claim(q: Draft, want: int, prefetch: int, lease: int, lag: int) -> tuple[list[Job], int, bool]:
    """Lease `want` jobs, and `prefetch` more that no limit or deadline counts on starting at once.

    Also gives the time before which the queue's own rate or hold lets no more start, and
    whether the claim was costly.
    """
    taken: list[Job] = []
    size, costly = 0, False
    room, visits = min(want + prefetch, BATCH), min(want + prefetch + SPARE_VISITS, BATCH)
    quantum = QUANTUM if prefetch and min(visits, len(q.turns)) >= MANY_GROUPS else 1
    for _ in range(visits):
        opens = limits.opens_at(q.own, q.own.rate)
        if len(taken) >= room or size >= BYTES or not is_open(q) or opens > q.now:
            break
        group, job, rules = _next(q)
        if job is None:
            continue
        limited = q.own.concurrency or q.own.rate or rules.concurrency or rules.rate
        at_once = _must_start_at_once(job)
        if len(taken) >= want and (limited or at_once):
            break
        if any(rate and job.cost > rate[0] for rate in (q.own.rate, rules.rate)):
            error = f"its cost of {job.cost} is more than the rate limit ever allows"
            finish(q, log_fault(q, leave(q, job), error), State.DEAD)
            limits.review_touched(q)
        elif group and (rest := limits.fits_at(q.groups[group], rules.rate, job.cost)) > q.now:
            q.groups = q.groups.set(group, q.groups[group]._replace(rest=rest))
            limits.review(q, group)
        elif (opens := limits.fits_at(q.own, q.own.rate, job.cost)) > q.now:
            return taken, opens, costly
        else:
            costly = costly or at_once or bool(q.own.rate or rules.rate)
            length = 1 if limited or at_once else min(quantum, room - len(taken))
            for each in _quantum(q, job, length):
                if size < BYTES:
                    taken.append(_start(q, each, rules, lease, lag))
                    size += len(each.payload)
            _end_turn(q, group)
    return taken, limits.opens_at(q.own, q.own.rate), costly


def _must_start_at_once(job: Job) -> bool:
    return bool(job.expires or job.latest)


def _next(q: Draft) -> tuple[str | None, Job | None, LimiterState]:
    """The group whose turn it is, its job, and its rules. No job if it cannot start one."""
    plain, turn = q.pending.first(), q.turns.first()
    if plain and (turn is None or (plain[0], q.ungrouped_turn) < turn[:2]):
        return None, q.rows[plain[1]], limits.IDLE
    assert turn is not None
    group = turn[2]
    limiter = q.groups[group]
    rules = limits.rules_of(limiter, q.defaults)
    if limits.has_slot(limiter, rules) and limits.opens_at(limiter, rules.rate) <= q.now:
        return group, limits.next_of(q, group, limiter, rules.ordered), rules
    limits.review(q, group)
    return group, None, rules


def _start(q: Draft, job: Job, rules: LimiterState, lease: int, lag: int) -> Job:
    job = stop_expiry(q, leave(q, job))
    if job.latest:
        free_key(q, job)
        job = job._replace(unique=None, latest=0)
    totals, waited = q.totals, max(q.now - job.at, 0)
    q.totals = totals._replace(claimed=totals.claimed + 1, waited=totals.waited + waited // 1000)
    job = enter(q, job._replace(attempts=job.attempts + 1), State.ACTIVE, q.now, q.now + lease)
    q.own = limits.spend(q.own, q.own.rate, job.cost, q.now, lag)
    if job.group:
        limiter = limits.spend(q.groups[job.group], rules.rate, job.cost, q.now, lag)
        if rules.ordered:
            limiter = limiter._replace(holder=job.id, holder_rank=None)
        q.groups = q.groups.set(job.group, limiter)
    return job._replace(waited=waited)


def _quantum(q: Draft, first: Job, length: int) -> list[Job]:
    """`first`, and those after it in its group that have its priority and no deadline."""
    rank, jobs = -first.priority, [first]
    place: Any = (limits.group_key(first.group), rank) if first.group else (rank,)
    index: Any = q.grouped if first.group else q.pending
    for entry in islice(index.iter_from((*place, first.id)), 1, length) if length > 1 else ():
        job = q.rows[entry[-1]]
        if entry[:-1] != place or _must_start_at_once(job):
            break
        jobs.append(job)
    return jobs


def _end_turn(q: Draft, group: str | None) -> None:
    if group:
        limits.review(q, group, served=True)
    else:
        q.ungrouped_turn = q.turn = q.turn + 1
