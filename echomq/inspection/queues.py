"""Queues: a summary of each."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from datetime import datetime

from echomq import model
from echomq.inspection.demand import Demand, demand_and_waits
from echomq.inspection.groups import groups
from echomq.inspection.limited_jobs import LimiterWait
from echomq.inspection.limits import DeadLimit, Limits
from echomq.inspection.rates import Rates, last_minute, net_totals
from echomq.model import State
from echomq.model.job import SECOND, moment
from echomq.model.tuning import BATCH
from echomq.queue import Bus, Queue

__all__ = [
    "QueueSummary",
    "summaries",
    "summary",
]


@dataclass(frozen=True)
class QueueSummary:
    """One queue at one moment, as `summary` returns it."""

    name: str
    """The queue's name."""
    counts: dict[State, int]
    """The jobs stored now, by state. Completed and cancelled jobs expire; see the totals."""
    completed_total: int
    """How many jobs have ever completed."""
    cancelled_total: int
    """How many jobs have ever been cancelled."""
    failed_total: int
    """How many attempts have ever failed, whether retried or not."""
    claimed_total: int
    """How many claims there have ever been."""
    waited_total: float
    """The total seconds that the claimed jobs had been pending."""
    started_total: int
    """The claims, less those whose jobs were given back unstarted."""
    started_waited_total: float
    """The total seconds that those jobs had been pending."""
    suspended_total: int
    """The runs that neither completed nor failed, as with a snooze or a wait."""
    oldest_age: float | None
    """For how many seconds the oldest pending job has been pending."""
    demand: Demand
    """How many jobs are running or could start."""
    limiters: list[LimiterWait]
    """The named limiters that its jobs need."""
    recent: Rates | None
    """Its rates over the last minute. None if no worker has ever served it."""
    limits: Limits
    """The limits of the whole queue."""
    group_limits: Limits
    """The default limits of each group."""
    dead_limit: DeadLimit
    """How many dead jobs it keeps, and for how long."""
    groups: int
    """How many groups have pending jobs."""
    full_groups: int
    """How many of the 256 groups with the longest backlogs are at their `max_pending`."""
    schedules: int
    """How many schedules it has."""
    workers: int
    """How many workers are live and not late."""
    status: model.StatusCounts
    """Counts of late and lost workers, paused groups, failing schedules and the like."""
    kept_bytes: int
    """The size of its stored outcomes."""
    kept_cap: int
    """The most bytes of outcomes that it may keep."""
    now: datetime
    """The server's time when this was read."""

    @property
    def is_full(self) -> bool:
        """Whether it is at its `max_pending`."""
        return self.limits.is_full(self.counts[State.PENDING])


def summary(queue: Queue) -> QueueSummary:
    """Return the counts, totals, limits, recent rates and demand of a `queue`.

    Example:
        >>> from echomq import inspection
        >>> handle = add.enqueue(1, 2)
        >>> inspection.summary(app.queue("default")).counts["pending"]
        1
    """
    stats = queue.backend.run(queue.name, model.Stats())
    totals, now, net = stats.totals, stats.now, net_totals(stats.totals, stats.returned)
    oldest = stats.sizes[State.PENDING] and queue.backend.run(queue.name, model.Oldest())
    dead_count, dead_age = stats.dead_limit
    demand, limiters = demand_and_waits(queue)
    return QueueSummary(
        name=queue.name,
        counts={state: stats.sizes[state] for state in State},
        completed_total=totals.completed,
        cancelled_total=totals.cancelled,
        failed_total=totals.failed,
        claimed_total=totals.claimed,
        waited_total=totals.waited / 1000,
        started_total=net.claimed,
        started_waited_total=net.waited / 1000,
        suspended_total=stats.suspended,
        oldest_age=max(now - oldest, 0) / SECOND if oldest else None,
        demand=demand,
        limiters=limiters,
        recent=last_minute(queue, stats),
        limits=Limits.of(stats.own, stats.own, now),
        group_limits=Limits.of(stats.defaults, stats.defaults, now),
        dead_limit=DeadLimit(dead_count, dead_age and dead_age / SECOND),
        groups=stats.groups,
        schedules=stats.schedules,
        workers=(status := queue.backend.run(queue.name, model.Status())).workers,
        status=status,
        full_groups=_full_groups(queue, stats, status),
        kept_bytes=stats.kept,
        kept_cap=stats.cap,
        now=moment(now),
    )


def _full_groups(queue: Queue, stats: model.Summary, status: model.StatusCounts) -> int:
    if not (stats.groups and (stats.defaults.max_pending or status.limited_groups)):
        return 0
    return sum(group.limits.is_full(group.pending) for group in groups(queue, limit=BATCH))


def summaries(bus: Bus, names: Sequence[str] = ()) -> list[QueueSummary]:
    """Return the `summary` of each queue of `bus` in `names` or, with no names, of all."""
    return [summary(bus.queue(name)) for name in names or bus.queue_names()]
