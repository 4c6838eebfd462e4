"""Choosing the next jobs: the highest priority first, and groups in turn within it.

The jobs that have no group take their turns as one more group, of weight 1.
"""

from collections.abc import Callable
from enum import Enum, auto
from itertools import islice
from typing import Any

from echomq.model import limits
from echomq.model.faults import log_fault
from echomq.model.job import Job, State
from echomq.model.lifecycle import enter, finish, free_key, leave, stop_expiry
from echomq.model.state import Draft, LimiterState
from echomq.model.tuning import BATCH, BYTES, MANY_GROUPS, QUANTUM, SPARE_VISITS


class Batch:
    """One claim: `want` jobs, and `prefetch` more that nothing counts on starting at once."""

    def __init__(self, want: int, prefetch: int, lease: int, lag: int) -> None:
        self.want, self.prefetch, self.lease, self.lag = want, prefetch, lease, lag
        self.room = min(want + prefetch, BATCH)
        self.jobs: list[Job] = []
        self.size = 0
        self.costly = False
        self.opens = 0  # When the queue's rate will let the job start that it stopped at.
        self.has_throttled = False  # Another claim may find more jobs that need limiters.
        self.asked: dict[str, int] = {}  # By limited group: how many such jobs it keeps room for.


class Obstacle(Enum):
    """Whose rate keeps a job from starting, or that it has died of its cost."""

    GROUP = auto()
    QUEUE = auto()
    DIED = auto()


def has_room(q: Draft) -> bool:
    """Whether only time can be keeping the queue's own limits from letting a job start."""
    return not q.own.paused and (q.own.concurrency is None or len(q.active) < q.own.concurrency)


def may_start(q: Draft) -> bool:
    return has_room(q) and limits.opens_at(q.own, q.own.rate) <= q.now


def claim(q: Draft, batch: Batch, room_at: Callable[[int], int] | None = None) -> None:
    """Lease jobs that need no limiter. `room_at` gives how full those of a rank may make it."""
    visits = min(batch.want + batch.prefetch + SPARE_VISITS, BATCH)
    quantum = QUANTUM if batch.prefetch and min(visits, len(q.turns)) >= MANY_GROUPS else 1
    for _ in range(visits):
        ranks = [entry[0] for entry in (q.pending.first(), q.turns.first()) if entry]
        room = min(batch.room, room_at(min(ranks))) if room_at and ranks else batch.room
        if not ranks or len(batch.jobs) >= room or batch.size >= BYTES or not may_start(q):
            break
        group, job, rules = _next(q)
        if job is None:
            continue
        if is_too_soon(q, batch, job, rules):
            break
        if group and job.needs:
            _pass_to_subqueue(q, job, group, rules)
            batch.has_throttled = True
        elif group in batch.asked:
            _end_turn(q, group)
        elif found := obstacle(q, batch, job, rules):
            if found is Obstacle.QUEUE:
                break
            limits.review_touched(q)
        else:
            is_alone = _is_limited(q, rules) or _must_start_at_once(job)
            for each in _quantum(q, job, 1 if is_alone else min(quantum, room - len(batch.jobs))):
                if batch.size < BYTES:
                    start(q, batch, each, rules)
            _end_turn(q, group)


def _pass_to_subqueue(q: Draft, job: Job, group: str, rules: LimiterState) -> None:
    """A job of an ordered group takes the order, and only then waits for its limiters."""
    leave(q, job)
    if rules.ordered:
        limits.put_limiter(q, group, q.groups[group]._replace(holder=job.id))
    enter(q, job, State.PENDING, job.at)
    limits.review(q, group)


def _is_limited(q: Draft, rules: LimiterState) -> bool:
    return bool(q.own.concurrency or q.own.rate or rules.concurrency or rules.rate)


def is_too_soon(q: Draft, batch: Batch, job: Job, rules: LimiterState) -> bool:
    """Whether the job would be prefetched, and may not be."""
    return len(batch.jobs) >= batch.want and (_is_limited(q, rules) or _must_start_at_once(job))


def obstacle(q: Draft, batch: Batch, job: Job, rules: LimiterState) -> Obstacle | None:
    if any(rate and job.cost > rate[0] for rate in (q.own.rate, rules.rate)):
        error = f"its cost of {job.cost} is more than the rate limit ever allows"
        finish(q, log_fault(q, leave(q, job), error), State.DEAD)
        return Obstacle.DIED
    if job.group and (rest := limits.fits_at(q.groups[job.group], rules.rate, job.cost)) > q.now:
        limits.put_limiter(q, job.group, q.groups[job.group]._replace(rest=rest))
        return Obstacle.GROUP
    if (opens := limits.fits_at(q.own, q.own.rate, job.cost)) > q.now:
        batch.opens = opens
        return Obstacle.QUEUE
    return None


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


def start(q: Draft, batch: Batch, job: Job, rules: LimiterState) -> None:
    lease, lag = batch.lease, batch.lag
    batch.costly |= _must_start_at_once(job) or bool(q.own.rate or rules.rate)
    if job.expires:
        job = job._replace(start_by=(job.attempts + 1, job.expires))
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
    batch.jobs.append(job._replace(waited=waited))
    batch.size += len(job.payload)


def _quantum(q: Draft, first: Job, length: int) -> list[Job]:
    """`first`, and those after it in its group that have its priority and no deadline."""
    rank, jobs = -first.priority, [first]
    place: Any = (limits.group_key(first.group), rank) if first.group else (rank,)
    index: Any = q.grouped if first.group else q.pending
    for entry in islice(index.iter_from((*place, first.id)), 1, length) if length > 1 else ():
        job = q.rows[entry[-1]]
        if entry[:-1] != place or _must_start_at_once(job) or job.needs:
            break
        jobs.append(job)
    return jobs


def _end_turn(q: Draft, group: str | None) -> None:
    if group:
        limits.review(q, group, served=True)
    else:
        q.ungrouped_turn = q.turn = q.turn + 1
