"""A queue's jobs that need named limiters: how many could start, and what holds back the rest.

The queue is counted as if it had its limiters' free room to itself.
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from enum import StrEnum
from statistics import fmean

from echomq import model
from echomq.backends.base import Backend
from echomq.model import (
    Candidate,
    CandidateGroup,
    CandidateJobs,
    CandidateSubqueue,
    DueJob,
    LimiterState,
    LimiterUse,
)
from echomq.model.limits import fits_at, rules_of, unspent
from echomq.model.tuning import BATCH, SOON
from echomq.queue import Queue
from echomq.queue.needs import Need, read_needs
from echomq.wording import many

__all__ = ["LimiterWait", "WaitReason"]

Startable = tuple[float, list[Candidate]]  # How many jobs, and those whose costs are known.


class WaitReason(StrEnum):
    """Why a limiter holds jobs back. The gravest comes first."""

    UNDEFINED = "undefined"
    PAUSED = "paused"
    KEY_PAUSED = "key-paused"
    HELD = "held"
    KEY_HELD = "key-held"
    FULL = "full"


_WHICH = {
    WaitReason.UNDEFINED: "which has not been given limits",
    WaitReason.PAUSED: "which is paused",
    WaitReason.HELD: "which is held",
    WaitReason.KEY_PAUSED: "which has a paused key",
    WaitReason.KEY_HELD: "which has a held key",
    WaitReason.FULL: "which has no room now",
}


@dataclass(frozen=True)
class LimiterWait:
    """One queue's jobs that need one limiter."""

    limiter: str
    queue: str
    pending: int  # In an ordered group, only the next job counts.
    waiting: int  # Those of them that it holds back, and not a tighter limit.
    reasons: dict[WaitReason, int]  # The same jobs, with the gravest reason first.
    is_estimate: bool

    @property
    def reason(self) -> WaitReason | None:
        """The gravest."""
        return next(iter(self.reasons), None)

    @property
    def jobs(self) -> str:
        """How many wait, in words."""
        return "about " * self.is_estimate + many(self.waiting, "job")

    @property
    def jobs_wait(self) -> str:
        """The start of a sentence on those that wait for the gravest reason."""
        count = next(iter(self.reasons.values()), 0)
        return f"{'about ' * self.is_estimate}{many(count, 'job')} wait{'s' * (count == 1)}"

    @property
    def which(self) -> str:
        """The reason, in words that follow the limiter's name."""
        return _WHICH[self.reason] if self.reason else ""

    def __str__(self) -> str:
        return f"{self.jobs_wait} for the limiter {self.limiter!r}, {self.which}"


def next_in_order(group: CandidateGroup, due: Sequence[DueJob]) -> Candidate | None:
    """The job that an ordered group would start, unless that is in a subqueue."""
    jobs = [*group.first, *(job.job for job in due)]
    allowed = (job for job in jobs if group.state.holder in (None, job.id))
    return min(allowed, key=lambda job: job.id, default=None)


@dataclass
class _Room:
    """What a limiter, a key or a group has left, as jobs are counted against it."""

    places: float
    cost: float
    most: float  # A job that costs more can never start.
    is_shared: bool = False  # If not, each subqueue that a sampled one stands for has its own.
    users: int = 0

    @property
    def is_limited(self) -> bool:
        return min(self.places, self.cost) < math.inf

    def _scale(self, jobs: CandidateSubqueue) -> float:
        return 1 if self.is_shared or self.users > 1 else jobs.weight

    def allows(self, jobs: CandidateSubqueue, costs: Sequence[int]) -> float:
        """Those after `costs` are taken to cost the mean of these."""
        count, left = jobs.size * jobs.weight, self.cost
        if left < math.inf:
            fit = next((n for n, cost in enumerate(costs) if (left := left - cost) < 0), None)
            fit = len(costs) + int(left // fmean(costs)) if fit is None else fit
            count = min(count, fit * self._scale(jobs))
        return max(min(count, self.places * self._scale(jobs)), 0)

    def take(self, count: float, costs: Sequence[int]) -> None:
        known = costs[: int(count)]
        self.places -= count
        self.cost -= sum(known) + (count - len(known)) * fmean(costs or [1])


@dataclass
class _Tally:
    pending: float = 0
    waiting: dict[WaitReason, float] = field(default_factory=lambda: defaultdict(float))

    def reasons(self) -> dict[WaitReason, int]:
        return {reason: n for reason in WaitReason if (n := round(self.waiting[reason]))}


class LimitedJobs:
    """`plain` is what each group would start of its other jobs, which uses up the group's room."""

    def __init__(self, queue: Queue, found: CandidateJobs, plain: Mapping[str, Startable]) -> None:
        self._found = found
        self._due: dict[str, list[DueJob]] = defaultdict(list)
        for job in found.due:
            self._due[job.group].append(job)
        subqueues = sorted(self._subqueues(), key=lambda jobs: jobs.first[0].rank)
        self._uses = _read_limiters(queue, subqueues)
        self._limiters = {id: _room_of(use) for id, use in self._uses.items()}
        self._groups = {jobs.group: self._group_room(jobs, plain) for jobs in subqueues}
        self._tallies: dict[str, _Tally] = defaultdict(_Tally)
        for jobs in subqueues:
            for room, _ in self._rooms(jobs):
                room.users += 1
        is_sample = any(jobs.weight > 1 for jobs in subqueues)
        self.is_estimate = is_sample
        self.needs_claim = False  # To end a job that costs too much, or to put one in its order.
        # A sample may have missed the few jobs that can start.
        self.may_start_soon = is_sample and not all(map(self._is_stopped_for_all, subqueues))
        counts = [self._count(jobs) for jobs in subqueues]
        pairs = [*zip(counts, subqueues, strict=True)]
        self.startable = [(n, jobs.first[: int(n)]) for n, jobs in pairs if n]
        is_cut = any(counts) and any(n < jobs.size for n, jobs in pairs)
        self.is_estimate |= is_cut and self._does_order_matter(subqueues, plain)
        self.waits = [
            LimiterWait(
                limiter=name,
                queue=queue.name,
                pending=round(tally.pending),
                waiting=sum(tally.reasons().values()),
                reasons=tally.reasons(),
                is_estimate=is_sample,
            )
            for name, tally in sorted(self._tallies.items())
        ]

    def _rules(self, group: str, state: LimiterState) -> LimiterState:
        return rules_of(state, self._found.defaults) if group else LimiterState()

    def _subqueues(self) -> Iterator[CandidateSubqueue]:
        """Those that are stored, with the jobs that upkeep or a claim would add to them."""
        found = {(jobs.needs, jobs.group): jobs for jobs in self._found.subqueues if jobs.first}
        for group in self._found.groups:
            due = self._due[group.name]
            if self._rules(group.name, group.state).ordered:
                first = next_in_order(group, due)
                weight = next((job.weight for job in due if len(due) == 1), 1) * group.weight
                due = [DueJob(first, group.name, False, weight)] if first else []
            for job, name, _, weight in (each for each in due if each.job.needs):
                new = CandidateSubqueue(job.needs, name, group.state, 1, [job], weight)
                if not (old := found.get((job.needs, name))):
                    found[job.needs, name] = new
                elif old.weight > 1 or weight > 1:
                    yield new
                else:  # Unread jobs may come before it.
                    is_known = len(old.first) == old.size or job < old.first[-1]
                    jobs = sorted(old.first + [job] * is_known)
                    found[job.needs, name] = old._replace(size=old.size + 1, first=jobs)
        yield from found.values()

    def _group_room(self, jobs: CandidateSubqueue, plain: Mapping[str, Startable]) -> _Room:
        state, rules, now = jobs.state, self._rules(jobs.group, jobs.state), self._found.now
        expired = sum(job.weight for job in self._due[jobs.group] if job.was_active)
        places = (rules.concurrency or math.inf) - max(state.active - expired, 0)
        rates = (rate[0] for rate in (rules.rate, self._found.own.rate) if rate)
        room = _Room(
            places=0 if state.paused or state.held > now else places,
            cost=unspent(state, rules.rate, now) if rules.rate else math.inf,
            most=min(rates, default=math.inf),
        )
        count, first = plain.get(jobs.group, (0, []))
        room.take(count, [job.cost for job in first])
        return room

    def _rooms(self, jobs: CandidateSubqueue) -> list[tuple[_Room, list[int]]]:
        """Its group's and then each limiter's, with what its first jobs cost there."""
        each = zip(*(read_needs(jobs.needs, job.costs) for job in jobs.first), strict=True)
        return [
            (self._groups[jobs.group], [job.cost for job in jobs.first]),
            *((self._limiters[needs[0].id], [need.cost for need in needs]) for needs in each),
        ]

    def _count(self, jobs: CandidateSubqueue) -> float:
        rooms, needs = self._rooms(jobs), read_needs(jobs.needs, "")
        stops = [self._stop(need) for need in needs]
        allowed = [room.allows(jobs, costs) for room, costs in rooms]
        allowed[1:] = (0 if stop else n for stop, n in zip(stops, allowed[1:], strict=True))
        count, total = min(allowed), jobs.size * jobs.weight
        is_stopped = any(stops) or jobs.state.paused or jobs.state.held > self._found.now
        if self._rules(jobs.group, jobs.state).ordered:
            is_next = jobs.state.holder in (None, jobs.first[0].id)
            self.needs_claim |= not is_stopped and (jobs.size > 1 or not is_next)
            count *= is_next
        for room, costs in rooms:
            self.needs_claim |= not is_stopped and max(costs[: int(count) + 1]) > room.most
            self.is_estimate |= room.cost < math.inf and len(costs) <= count and len(costs) < total
            room.take(count, costs)
        for need, stop, most in zip(needs, stops, allowed[1:], strict=True):
            tally = self._tallies[need.name]
            tally.pending += total
            if stop or (most == min(allowed) and not is_stopped):
                tally.waiting[stop or WaitReason.FULL] += total - most
        self.may_start_soon |= self._opens_soon(jobs)
        return count

    def _stop(self, need: Need) -> WaitReason | None:
        base, own = self._uses[need.name], self._uses[need.id]
        applies = not base.is_defined, base.paused, own.paused, base.held_for, own.held_for
        return next(
            (reason for reason, is_so in zip(WaitReason, applies, strict=False) if is_so), None
        )

    def _is_stopped_for_all(self, jobs: CandidateSubqueue) -> bool:
        uses = (self._uses[need.name] for need in read_needs(jobs.needs, ""))
        return any(use.paused or use.held_for > SOON for use in uses)

    def _opens_soon(self, jobs: CandidateSubqueue) -> bool:
        """Only a worker can wait in turn for a place, or declare a limiter that has no limits."""
        state, rate = jobs.state, self._rules(jobs.group, jobs.state).rate
        opens = max(state.held, fits_at(state, rate, jobs.first[0].cost))
        if state.paused or opens > self._found.now + SOON or self._is_stopped_for_all(jobs):
            return False
        uses = (self._uses[need.id] for need in read_needs(jobs.needs, ""))
        return not any(use.paused or use.opens_in > SOON for use in uses)

    def _does_order_matter(
        self, subqueues: Sequence[CandidateSubqueue], plain: Mapping[str, Startable]
    ) -> bool:
        """It does where subqueues compete, unless for one limit alone and at one cost."""
        for jobs in subqueues:
            group = self._groups[jobs.group]
            rooms = [(room, costs) for room, costs in self._rooms(jobs) if room.is_limited]
            has_rivals = any(room.users > 1 for room, _ in rooms)
            has_rivals |= group.is_limited and plain.get(jobs.group, (0, []))[0] > 0
            if has_rivals and (len(rooms) > 1 or max(rooms[0][1]) > 1 or group.cost < math.inf):
                return True
        return False


def _room_of(use: LimiterUse) -> _Room:
    left = (amount - used for (amount, _), used in zip(use.rates, use.used, strict=True))
    return _Room(
        places=(use.concurrency or math.inf) - use.places,
        cost=min(left, default=math.inf),
        most=min((amount for amount, _ in use.rates), default=math.inf),
        is_shared=" " not in use.id,
    )


def _read_limiters(queue: Queue, subqueues: Sequence[CandidateSubqueue]) -> dict[str, LimiterUse]:
    """Each is asked when it will allow the cheapest job that is next."""
    needs = [need for jobs in subqueues for need in read_needs(jobs.needs, jobs.first[0].costs)]
    costs = {need.name: 1 for need in needs}
    costs |= {need.id: need.cost for need in sorted(needs, key=lambda need: -need.cost)}
    return read_uses(queue.backend, costs)


def read_uses(backend: Backend, costs: Mapping[str, int]) -> dict[str, LimiterUse]:
    """The limiters with these ids, a batch at a time."""
    ids, found = [*costs], dict[str, LimiterUse]()
    for batch in (ids[n : n + BATCH] for n in range(0, len(ids), BATCH)):
        command = model.ReadLimiters(batch, [costs[id] for id in batch])
        found |= {use.id: use for use in backend.run(model.LIMITERS, command)}
    return found
