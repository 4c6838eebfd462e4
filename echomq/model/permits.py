"""Claiming the jobs that need named limiters, which takes a worker two exchanges.

The first names the jobs that are next, and keeps room for them. The worker takes permits for those
from the limiters, and the second claims with them. A permit is good for any job of its subqueue
with such costs, so workers that were shown the same jobs do not get in each other's way.
"""

from bisect import insort
from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import islice, takewhile
from typing import NamedTuple

from echomq.model import claiming, limits, wait_lists
from echomq.model.claiming import Batch, Obstacle
from echomq.model.job import FOREVER, Job, State
from echomq.model.lifecycle import enter, leave
from echomq.model.state import Draft, LimiterState
from echomq.model.tuning import BATCH, BYTES, MAX_SHAPES, QUANTUM, SPARE_VISITS
from echomq.model.wait_lists import FOR_GROUP, FOR_KEYS, READY, parts_of

__all__ = ["Answer", "Permit"]


class Permit(NamedTuple):
    """For the next jobs of a subqueue, whether it is wanted or has been granted."""

    subqueue: str
    jobs: int
    costs: Sequence[str]  # Those of each job, or one for them all.
    rank: int

    def first(self, jobs: int) -> "Permit":
        """For only so many of its jobs."""
        return self._replace(jobs=jobs, costs=self.costs[:jobs]) if jobs < self.jobs else self

    def each_cost(self) -> list[str]:
        return [*self.costs] * (self.jobs // len(self.costs))


class Answer(NamedTuple):
    """What the limiters have said since a worker's last exchange."""

    permits: Sequence[Permit] = ()
    refused: Sequence[tuple[str, int]] = ()  # A blocker, and for how long.
    reopened: Sequence[str] = ()
    stamp: int = 0


def claim(q: Draft, batch: Batch, answer: Answer | None) -> list[Permit]:
    """Claim with the permits and then without, and say which are wanted next.

    With no `answer`, the caller cannot take permits.
    """
    if answer is None or not q.subqueues:
        claiming.claim(q, batch)
        return []
    for permit in answer.permits:
        _use(q, batch, permit)
    for blocker, wait in answer.refused:
        wait_lists.close(q, blocker, wait, answer.stamp)
    wait_lists.Reopen(answer.reopened, answer.stamp).apply(q)
    limits.review_touched(q)
    free = _free(q, batch)
    line = _first_subqueues(q, batch, free)
    rivals = len(line)
    wanted = _next_jobs(q, batch, line, free)
    limits.review_touched(q)
    if not wanted:
        claiming.claim(q, batch)
        return []
    # At equal priority, room is shared as if each subqueue were one more group.
    others = min(len(q.turns), _visits(free)) + bool(q.pending)
    share, q.share_left = divmod(q.share_left + free * rivals, rivals + others)
    total = len(batch.jobs) + free

    def room_at(rank: int) -> int:
        ahead = sum(each.jobs for each in wanted if each.rank < rank)
        equal = sum(each.jobs for each in wanted if each.rank == rank)
        return total - ahead - min(equal, share)

    claiming.claim(q, batch, room_at)
    kept, left = [], total - len(batch.jobs)
    for permit in wanted:
        kept += [permit.first(left)] if left > 0 else []
        left -= permit.jobs
    for shape in dict.fromkeys(parts_of(each.subqueue)[0] for each in kept):
        if shape in q.open_shapes.times:
            wait_lists.send_to_back(q, shape)
    batch.has_throttled |= left < 0
    return kept


def _jobs_of(q: Draft, subqueue: str, skip: int = 0) -> Iterator[Job]:
    _, needs, group = parts_of(subqueue)
    key = limits.subqueue_key(group, needs)
    entries = takewhile(lambda e: e[0] == key, q.grouped.iter_from((key, -(2**31), "")))
    return (q.rows[id] for *_, id in islice(entries, skip, None))


def _rules_of(q: Draft, group: str) -> LimiterState:
    return limits.rules_of(q.groups[group], q.defaults) if group else limits.IDLE


def _is_group_ready(q: Draft, job: Job, rules: LimiterState) -> bool:
    limiter = q.groups[job.group or ""]
    if rules.ordered and limiter.holder != job.id:
        return False
    return limits.is_below_limit(limiter, rules) and limits.opens_at(limiter, rules.rate) <= q.now


def _use(q: Draft, batch: Batch, permit: Permit) -> None:
    name, started = permit.subqueue, 0
    if not (old := q.subqueues.get(name)):
        return
    shape, _, group = parts_of(name)
    rules = _rules_of(q, group)
    stride = wait_lists.stride_of(q, name, rules.weight or 1)
    left = Counter(permit.each_cost())
    for job in [*islice(_jobs_of(q, name), permit.jobs)]:
        is_full = len(batch.jobs) >= batch.room or batch.size >= BYTES
        if is_full or not left[job.costs] or not claiming.may_start(q):
            break
        if group and not _is_group_ready(q, job, rules):
            break
        if claiming.is_too_soon(q, batch, job, rules) or claiming.obstacle(q, batch, job, rules):
            break
        claiming.start(q, batch, job, rules)
        started, left[job.costs] = started + 1, left[job.costs] - 1
    if started and (state := q.shapes.get(shape)):
        if sub := q.subqueues.get(name):
            turn = wait_lists.turn_after(q, name, old.turn, stride, started)
            wait_lists.put(q, name, sub._replace(turn=turn))
        q.shapes = q.shapes.set(shape, state._replace(clock=max(state.clock, old.turn)))


def _free(q: Draft, batch: Batch) -> int:
    """How many more jobs the worker and the queue's own limits have room for."""
    if not claiming.may_start(q):
        return 0
    own = q.own
    most = batch.want if own.concurrency or own.rate else batch.want + batch.prefetch
    free = min(most - len(batch.jobs), BATCH)
    if own.concurrency:
        free = min(free, own.concurrency - len(q.active))
    return max(min(free, limits.unspent(own, own.rate, q.now)), 0)


def _visits(free: int) -> int:
    return min(free + SPARE_VISITS, BATCH)


class _Visit(NamedTuple):
    rank: int
    order: int  # That of its shape.
    turn: int
    subqueue: str
    named: int = 0  # How many of its jobs have been named,
    most: int = 0  # and how many may be.


def _first_subqueues(q: Draft, batch: Batch, free: int) -> list[_Visit]:
    line: list[_Visit] = []
    batch.has_throttled = len(q.open_shapes) > (MAX_SHAPES if free else 0)
    for order, (_, shape) in enumerate([*islice(q.open_shapes.order, MAX_SHAPES if free else 0)]):
        names = wait_lists.first_on(q, READY + shape, _visits(free))
        batch.has_throttled |= len(names) == _visits(free)
        if not names:
            q.open_shapes = q.open_shapes.drop(shape)
        for name in names:
            _enter_line(line, _Visit(q.subqueues[name].rank, order, q.subqueues[name].turn, name))
    return line


def _enter_line(line: list[_Visit], visit: _Visit) -> None:
    insort(line, visit, key=lambda each: each[:3])


def _next_jobs(q: Draft, batch: Batch, line: list[_Visit], free: int) -> list[Permit]:
    """In the order that they should start. Their turns are taken only if they do."""
    wanted: list[Permit] = []
    count = 0
    for _ in range(_visits(free)):
        if not line or count >= free:
            break
        visit = line.pop(0)
        name, group = visit.subqueue, parts_of(visit.subqueue)[2]
        if not visit.named:
            if not (first := next(_jobs_of(q, name), None)):
                continue
            if -first.priority != visit.rank:
                wait_lists.put(q, name, q.subqueues[name]._replace(rank=-first.priority))
                _enter_line(line, visit._replace(rank=-first.priority))
                continue
            visit = visit._replace(most=_allowance(q, batch, first, count))
        length = free if not line else QUANTUM if batch.prefetch else 1
        length = min(length, free - count, visit.most - visit.named)
        if length <= 0:
            continue
        jobs, taken = [*islice(_jobs_of(q, name, visit.named), length + 1)], 0
        while taken < min(length, len(jobs)) and -jobs[taken].priority == visit.rank:
            taken += 1
        if taken:
            costs = tuple(job.costs for job in jobs[:taken])
            wanted.append(
                Permit(name, taken, costs if len({*costs}) > 1 else costs[:1], visit.rank)
            )
        count, named = count + taken, visit.named + taken
        if group in batch.asked:
            batch.asked[group] += taken
        if taken < len(jobs) and named < visit.most:
            stride = wait_lists.stride_of(q, name, _rules_of(q, group).weight or 1)
            turn = wait_lists.turn_after(q, name, visit.turn, stride, taken)
            _enter_line(line, visit._replace(rank=-jobs[taken].priority, turn=turn, named=named))
    batch.has_throttled |= bool(line)
    return wanted


def _allowance(q: Draft, batch: Batch, first: Job, count: int) -> int:
    """How many jobs its subqueue's keys, group and queue allow. It may go to sleep."""
    name = wait_lists.subqueue_of(first)
    shape, needs, group = parts_of(name)
    rules = _rules_of(q, group)
    if needs != shape and "l" + needs in q.timers.times:
        wait_lists.move(q, name, FOR_KEYS + needs)
        return 0
    if rules.ordered and q.groups[group].holder != first.id:  # It came before the order did.
        enter(q, leave(q, first), State.PENDING, first.at)
        batch.has_throttled = True
        return 0
    obstacle = Obstacle.GROUP if group and not _is_group_ready(q, first, rules) else None
    if obstacle := obstacle or claiming.obstacle(q, batch, first, rules):
        if obstacle is Obstacle.GROUP:
            wait_lists.move(q, name, FOR_GROUP + group)
            limits.put_limiter(q, group, q.groups[group]._replace(has_sleepers=True))
        else:
            batch.has_throttled = True
        return 0
    most = limits.unspent(q.own, q.own.rate, q.now) // first.cost
    if not (rules.concurrency or rules.rate):
        return most
    # Its other jobs compete for the same room, so the better of the two goes first.
    limiter = q.groups[group]
    if limiter.pending > limiter.throttled and not rules.ordered:
        other = limits.next_of(q, group, limiter, False)
        if (-other.priority, other.id) < (-first.priority, first.id):
            return 0
    room = limits.unspent(limiter, rules.rate, q.now) // first.cost
    room = min(room, (rules.concurrency or FOREVER) - limiter.active)
    slots = batch.want - len(batch.jobs) - count
    batch.has_throttled |= slots < room
    return min(most, room - batch.asked.setdefault(group, 0), slots)
