"""What an autoscaler needs to know: how many jobs a queue could be running now."""

from __future__ import annotations

import math
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from statistics import fmean

from echomq import model
from echomq.inspection.limited_jobs import LimitedJobs, LimiterWait, next_in_order
from echomq.model import Candidate, CandidateGroup, CandidateJobs, DueJob, LimiterState
from echomq.model.limits import fits_at, rules_of, unexpired
from echomq.model.state import Rate
from echomq.model.tuning import SOON
from echomq.queue import Queue

__all__ = ["Demand", "demand"]


@dataclass(frozen=True)
class Demand:
    """How much work a queue has for workers, for an autoscaler.

    Scale on `slots`: it counts running jobs too, so busy workers are not taken away.
    """

    slots: int
    """The sum of `startable` and `running`, and at least 1 if `needs_worker`."""
    startable: int
    """The jobs that would start now if workers had enough free slots."""
    running: int
    """The jobs that are running."""
    needs_worker: bool
    """Whether there is upkeep to do, or time will let a job start within a minute."""
    is_estimate: bool
    """Whether `startable` comes from a sample, or upkeep may change it."""


def demand(queue: Queue) -> Demand:
    """Return how many jobs of `queue` are running or could start. It needs no worker."""
    return demand_and_waits(queue)[0]


def demand_and_waits(queue: Queue) -> tuple[Demand, list[LimiterWait]]:
    """Also gives the named limiters that its jobs need, from the same reading."""
    found = queue.backend.run(queue.name, model.Candidates())
    count = _Count(found)
    offers = count.offers()
    limited = LimitedJobs(queue, found, count.plain)
    offers += (_Offer(*each) for each in limited.startable)
    count.needs_claim |= limited.needs_claim and count.is_open_by(found.now, 1)
    # Every source of startable jobs is in `offers` by here. The queue's own limits apply to all.
    startable = math.ceil(count.within_queue_limits(offers))
    has_jobs = bool(offers) or found.has_jobs_soon or limited.may_start_soon
    needs_worker = found.needs_upkeep or count.needs_claim or (has_jobs and count.opens_soon())
    is_estimate = found.is_partial or count.is_estimate or limited.is_estimate
    total = Demand(
        slots=max(startable + found.running, int(needs_worker)),
        startable=startable,
        running=found.running,
        needs_worker=needs_worker,
        is_estimate=is_estimate or count.needs_claim,
    )
    return total, limited.waits


@dataclass
class _Offer:
    """The jobs of one group that its own limits would let start."""

    count: float = 0
    first: list[Candidate] = field(default_factory=list)  # Those whose costs are known, in order.


class _Count:
    def __init__(self, found: CandidateJobs) -> None:
        self._found = found
        self.is_estimate = False
        self.needs_claim = False  # To end a job that costs more than a rate allows, or move one.
        self.plain: dict[str, tuple[float, list[Candidate]]] = {}  # Each group's offer, unweighted.
        self._next_cost = 1  # Of the job at which the queue's rate stops a claim.

    def offers(self) -> list[_Offer]:
        """Of the jobs that need no named limiter."""
        due = defaultdict(list)
        for job in self._found.due:
            due[job.group].append(job)
        offers = []
        for group in self._found.groups:
            jobs = due[group.name]
            if group.name and len(jobs) == 1 and jobs[0].weight > 1:
                # Met once in a sample, it stands for many such groups and not for many jobs.
                offer = self._offer(group, [jobs[0]._replace(weight=1)])
                self.plain[group.name] = offer.count, offer.first
                added = offer.count - self._offer(group, []).count
                offer.count += max(added, 0) * (jobs[0].weight - 1)
            else:
                offer = self._offer(group, jobs)
                self.plain[group.name] = offer.count, offer.first
            offer.count *= group.weight
            offers.append(offer)
        return [offer for offer in offers if offer.count]

    def _offer(self, group: CandidateGroup, due: Sequence[DueJob]) -> _Offer:
        state, now = group.state, self._found.now
        rules = rules_of(state, self._found.defaults) if group.name else LimiterState()
        active = max(state.active - sum(job.weight for job in due if job.was_active), 0)
        free = (rules.concurrency or math.inf) - active
        if state.paused or state.held > now or free <= 0 or fits_at(state, rules.rate, 1) > now:
            return _Offer()
        count = group.pending + sum(job.weight for job in due if not job.job.needs)
        jobs = sorted([*group.first, *(job.job for job in due if not job.job.needs)])
        if rules.ordered:
            first = next_in_order(group, due)
            if not first or first.needs:
                return _Offer()
            jobs = [first]
        elif group.first and len(group.first) < group.pending:  # Unread jobs may come first.
            jobs = [job for job in jobs if job <= group.first[-1]]
        most = min((rate[0] for rate in (rules.rate, self._found.own.rate) if rate), default=None)
        if most and (oversized := sum(job.cost > most for job in jobs)):
            self.needs_claim |= self.is_open_by(now, 1)
            jobs, count = [job for job in jobs if job.cost <= most], count - oversized
        count = self._within_rate(state, rules.rate, jobs, min(count, free))
        return _Offer(count, jobs[: int(count)])

    def _within_rate(
        self, state: LimiterState, rate: Rate | None, jobs: Sequence[Candidate], count: float
    ) -> float:
        """How many of `count` fit. Those after `jobs` are taken to cost the mean of these."""
        if rate is None:
            return count
        left = rate[0] - sum(cost for _, cost in unexpired(state, rate, self._found.now))
        for started, job in enumerate(jobs):
            if started >= count or job.cost > left:
                return min(started, count)
            left -= job.cost
        if count <= len(jobs) or left <= 0:
            return min(len(jobs), count)
        self.is_estimate = True
        return min(count, len(jobs) + left // fmean([job.cost for job in jobs] or [1]))

    def within_queue_limits(self, offers: Sequence[_Offer]) -> float:
        own, now = self._found.own, self._found.now
        free = max((own.concurrency or math.inf) - self._found.running, 0)
        count = min(sum(offer.count for offer in offers), free)
        if not count or not self.is_open_by(now, 1):
            return 0
        if own.rate is None:
            return count
        jobs = _in_claim_order(offers)
        if len(offers) > 1 and len({job.cost for job in jobs}) > 1:
            self.is_estimate = True
        self.is_estimate |= len(offers) > 1 and any(o.count > len(o.first) for o in offers)
        self._next_cost = jobs[0].cost if jobs else 1
        return self._within_rate(own, own.rate, jobs, count)

    def opens_soon(self) -> bool:
        """Under a rate, nothing can start at most moments, and yet a worker is needed."""
        return self.is_open_by(self._found.now + SOON, self._next_cost)

    def is_open_by(self, time: int, cost: int) -> bool:
        own = self._found.own
        return not own.paused and max(own.held, fits_at(own, own.rate, cost)) <= time


def _in_claim_order(offers: Sequence[_Offer]) -> list[Candidate]:
    """By priority, and then about as the groups would take their turns."""
    places = []
    for position, offer in enumerate(offers):
        rounds = Counter[int]()
        for job in offer.first:
            rounds[job.rank] += 1
            places.append((job.rank, rounds[job.rank], position, job))
    return [place[-1] for place in sorted(places)]
