"""Concurrency, rates, pauses and ordered groups: which group may start a job, and when.

A rank is minus a priority, so that the first entry of an index is the one to run.
"""

from collections.abc import Mapping
from enum import StrEnum
from typing import Any, NamedTuple

from echomq.model import clock, wait_lists
from echomq.model.job import FOREVER, Job
from echomq.model.state import Draft, LimiterState, Rate
from echomq.model.tuning import BATCH, RATE_BUCKETS, WAKE_AGAIN, WINDOW_PER_LAG

__all__ = ["Cap", "Limit", "Scope"]

IDLE = LimiterState()


def group_key(group: str) -> bytes:
    """The length comes first, so that no group's key is a prefix of another's."""
    name = group.encode()
    return len(name).to_bytes(2) + name


def subqueue_key(group: str, needs: str) -> bytes:
    """Its jobs come after the others of its group, as no rank starts with this byte."""
    return b"%b\xff%b\t" % (group_key(group), needs.encode())


def rules_of(limiter: LimiterState, defaults: LimiterState) -> LimiterState:
    """The limits in force for a group: its own, else the defaults."""
    ordered = defaults.ordered if limiter.ordered is None else limiter.ordered
    concurrency = 1 if ordered else limiter.concurrency or defaults.concurrency
    return LimiterState(concurrency, limiter.rate or defaults.rate, ordered, weight=limiter.weight)


def fits_at(limiter: LimiterState, rate: Rate | None, cost: int) -> int:
    """When enough of the limiter's spending will have left the window for `cost` to fit."""
    if rate is None:
        return 0
    amount, window = rate
    excess = sum(spent for _, spent in limiter.spent) + cost - amount
    time = 0
    for stamp, spent in limiter.spent:
        if excess <= 0:
            break
        excess -= spent
        time = stamp + window
    return time


def unexpired(limiter: LimiterState, rate: Rate | None, now: int) -> tuple[tuple[int, int], ...]:
    return tuple(entry for entry in limiter.spent if entry[0] + rate[1] > now) if rate else ()


def unspent(limiter: LimiterState, rate: Rate | None, now: int) -> int:
    return rate[0] - sum(cost for _, cost in unexpired(limiter, rate, now)) if rate else FOREVER


def spend(limiter: LimiterState, rate: Rate | None, cost: int, now: int, lag: int) -> LimiterState:
    """Count `cost` from when the job will have started, which is `lag` after its claim."""
    if rate is None:
        return limiter
    log = unexpired(limiter, rate, now)
    stamp = now + min(lag, rate[1] // WINDOW_PER_LAG)
    bucket = max(1, rate[1] // RATE_BUCKETS)
    if log and stamp // bucket <= log[-1][0] // bucket:
        return limiter._replace(spent=(*log[:-1], (max(stamp, log[-1][0]), log[-1][1] + cost)))
    return limiter._replace(spent=(*log, (stamp, cost)))


def put_limiter(q: Draft, group: str, limiter: LimiterState) -> None:
    old = q.groups.get(group, IDLE).pending
    if old != limiter.pending:
        q.backlog = q.backlog.discard((-old, group))
        if limiter.pending:
            q.backlog = q.backlog.add((-limiter.pending, group))
    q.groups = q.groups.set(group, limiter)
    q.touched.setdefault(group)


def join_group(q: Draft, job: Job, group: str) -> None:
    key, limiter = group_key(group), q.groups.get(group, IDLE)
    q.grouped = q.grouped.add((key, -job.priority, job.id))
    q.group_order = q.group_order.add((key, job.id))
    rank = -job.priority if limiter.holder == job.id else limiter.holder_rank
    put_limiter(q, group, limiter._replace(pending=limiter.pending + 1, holder_rank=rank, rest=0))


def leave_group(q: Draft, job: Job, group: str) -> None:
    key, limiter = group_key(group), q.groups[group]
    q.grouped = q.grouped.discard((key, -job.priority, job.id))
    q.group_order = q.group_order.discard((key, job.id))
    rank = None if limiter.holder == job.id else limiter.holder_rank
    put_limiter(q, group, limiter._replace(pending=limiter.pending - 1, holder_rank=rank, rest=0))


def join_subqueue(q: Draft, job: Job) -> bool:
    """For a job that needs limiters. False if it has to wait for its group's order first."""
    limiter = q.groups.get(job.group or "", IDLE)
    rules = rules_of(limiter, q.defaults) if job.group else IDLE
    if rules.ordered and limiter.holder != job.id:
        return False
    q.grouped = q.grouped.add((subqueue_key(job.group or "", job.needs), -job.priority, job.id))
    _count_throttled(q, job.group, 1)
    wait_lists.join(q, job, rules.weight or 1)
    return True


def leave_subqueue(q: Draft, job: Job) -> bool:
    """False if it was in none."""
    size = len(q.grouped)
    q.grouped = q.grouped.discard((subqueue_key(job.group or "", job.needs), -job.priority, job.id))
    if len(q.grouped) == size:
        return False
    _count_throttled(q, job.group, -1)
    wait_lists.leave(q, job)
    return True


def _count_throttled(q: Draft, group: str | None, change: int) -> None:
    if group:
        old = q.groups.get(group, IDLE)
        new = old._replace(pending=old.pending + change, throttled=old.throttled + change, rest=0)
        put_limiter(q, group, new)


def count_active(q: Draft, group: str, change: int) -> None:
    limiter = q.groups.get(group, IDLE)
    put_limiter(q, group, limiter._replace(active=limiter.active + change))


def release_order(q: Draft, job: Job) -> None:
    if job.group and (limiter := q.groups.get(job.group, IDLE)).holder == job.id:
        put_limiter(q, job.group, limiter._replace(holder=None))


def next_of(q: Draft, group: str, limiter: LimiterState, ordered: bool | None) -> Job:
    """The job that a group with pending jobs would start."""
    key = group_key(group)
    if not ordered:
        return q.rows[next(q.grouped.iter_from((key, -(2**31), "")))[2]]
    return q.rows[limiter.holder or next(q.group_order.iter_from((key, "")))[1]]


def is_below_limit(limiter: LimiterState, rules: LimiterState) -> bool:
    return not limiter.paused and limiter.active < (rules.concurrency or FOREVER)


def has_slot(limiter: LimiterState, rules: LimiterState) -> bool:
    """Whether only time can be keeping a group from starting a job that is in no subqueue."""
    if rules.ordered and limiter.holder and limiter.holder_rank is None:
        return False
    return limiter.pending > limiter.throttled and is_below_limit(limiter, rules)


def opens_at(limiter: LimiterState, rate: Rate | None) -> int:
    return max(limiter.held, limiter.rest, fits_at(limiter, rate, 1))


def count_turns(limiter: LimiterState, weight: int | None, served: bool) -> LimiterState:
    """A group gives up its `turn` once it has been served as often as its weight."""
    count = limiter.served + served
    if count >= (weight or 1):
        return limiter._replace(served=0, place=0, turn=0)
    place = limiter.place or limiter.turn
    return limiter._replace(served=count, place=place, turn=place) if count else limiter


def review(q: Draft, group: str, *, served: bool = False) -> None:
    """Give a group its place: in `turns`, on a timer, or neither."""
    q.touched.pop(group, None)
    limiter = q.groups.get(group, IDLE)
    rules = rules_of(limiter, q.defaults)
    q.turns = q.turns.discard((limiter.rank, limiter.turn, group))
    limiter = count_turns(limiter, rules.weight, served)._replace(
        spent=unexpired(limiter, rules.rate, q.now),
        held=limiter.held if limiter.held > q.now else 0,
        rest=limiter.rest if limiter.rest > q.now else 0,
    )
    turn = rank = timer = 0
    if has_slot(limiter, rules):
        timer = opens_at(limiter, rules.rate)
        if not timer:
            turn = limiter.turn
            if not turn:
                turn = q.turn = q.turn + 1
            rank = -next_of(q, group, limiter, rules.ordered).priority
            q.turns = q.turns.add((rank, turn, group))
    elif not limiter.pending and not limiter.active:
        timer = max(
            limiter.held,
            limiter.spent[-1][0] + rules.rate[1] if rules.rate and limiter.spent else 0,
        )
    if not limiter.throttled:
        limiter = limiter._replace(has_sleepers=False)
    elif limiter.has_sleepers and is_below_limit(limiter, rules):
        timer = opens_at(limiter, rules.rate)
        if not timer:
            has_more = wait_lists.wake_some(q, wait_lists.FOR_GROUP + group)
            limiter, timer = (
                limiter._replace(has_sleepers=has_more),
                has_more * (q.now + WAKE_AGAIN),
            )
    q.timers = q.timers.put("g" + group, timer) if timer else q.timers.drop("g" + group)
    limiter = limiter._replace(turn=turn, rank=rank)
    q.groups = q.groups.delete(group) if limiter == IDLE else q.groups.set(group, limiter)
    q.wake = True


def review_touched(q: Draft) -> None:
    for group in list(q.touched):
        review(q, group)


def sweep(q: Draft) -> None:
    """Apply the new defaults to the next batch of groups with pending jobs."""
    for _ in range(BATCH):
        if q.sweep is None:
            return
        start = q.sweep + b"\xff\xff" if q.sweep else b"\0\1"  # After those with no group.
        after = next(q.grouped.iter_from((start, 0, "")), None)
        q.sweep = None if after is None else after[0][: 2 + int.from_bytes(after[0][:2])]
        if q.sweep is not None:
            group = q.sweep[2:].decode()
            put_limiter(q, group, q.groups[group]._replace(rest=0))


class Scope(StrEnum):
    QUEUE = "queue"
    GROUPS = "groups"
    GROUP = "group"
    DEAD = "dead"  # The changes are to the `DeadLimit`.


class Limit(NamedTuple):
    """Apply `changes` to a `LimiterState`; None clears a field. `hold` only lengthens a hold."""

    scope: Scope
    changes: Mapping[str, Any]
    group: str = ""
    hold: int = 0

    def apply(self, q: Draft) -> None:
        if self.hold:
            clock.note_time(q)
        if self.scope is Scope.QUEUE:
            q.own = self._changed(q, q.own)
        elif self.scope is Scope.DEAD:
            q.dead_limit = q.dead_limit._replace(**self.changes)
        elif self.scope is Scope.GROUP:
            limiter = self._changed(q, q.groups.get(self.group, IDLE))
            put_limiter(q, self.group, limiter._replace(rest=0))
        else:
            q.defaults = self._changed(q, q.defaults)
            q.sweep = b""
            sweep(q)
        q.wake = True

    def _changed(self, q: Draft, limiter: LimiterState) -> LimiterState:
        limiter = limiter._replace(**self.changes)
        return limiter._replace(held=max(limiter.held, q.now + self.hold)) if self.hold else limiter


class Cap(NamedTuple):
    """Set how many bytes of outcomes the queue keeps; None is the default."""

    size: int | None

    def apply(self, q: Draft) -> None:
        q.cap = self.size
