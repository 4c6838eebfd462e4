"""Queues: their counts and rates."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from datetime import datetime
from itertools import pairwise

from echomq import model
from echomq.inspection.limits import DeadLimit, Limits
from echomq.model import Sample, State, Summary
from echomq.model.job import SECOND, moment
from echomq.model.tuning import MAX_SAMPLES, SAMPLE_EVERY
from echomq.queue import Bus, Queue, validation

__all__ = [
    "QueueSummary",
    "Rates",
    "history",
    "summaries",
    "summary",
]

_RECENT = 60 * SECOND


@dataclass(frozen=True)
class Rates:
    """Over the `seconds` that end `at`, from totals that heartbeats sample every ten seconds."""

    at: datetime
    seconds: float
    pending: int  # At the end.
    completed: float  # This and the next two: a second.
    failed: float  # Attempts, whether retried or not.
    cancelled: float
    wait: float | None  # The mean seconds that the jobs claimed had been pending.

    @classmethod
    def between(cls, before: Sample, after: Sample) -> Rates:
        seconds = (after.at - before.at) / SECOND
        gain = model.Totals(*(b - a for a, b in zip(before.totals, after.totals, strict=True)))
        return cls(
            at=moment(after.at),
            seconds=seconds,
            pending=after.pending,
            completed=gain.completed / seconds,
            failed=gain.failed / seconds,
            cancelled=gain.cancelled / seconds,
            wait=gain.waited / 1000 / gain.claimed if gain.claimed else None,
        )


def _samples(queue: Queue, summary: Summary, span: int) -> list[Sample]:
    """Those of the last `span`, and one of this moment if it is far enough from the rest."""
    command = model.History(min(span // SAMPLE_EVERY + 1, MAX_SAMPLES))
    samples = [s for s in queue.backend.run(queue.name, command) if s.at >= summary.now - span]
    if samples and samples[-1].at + SECOND <= summary.now:
        samples.append(Sample(summary.now, summary.sizes[model.State.PENDING], summary.totals))
    return samples


def history(queue: Queue, seconds: float = 3600, points: int = 120) -> list[Rates]:
    """Up to `points` intervals of the last `seconds`, oldest first. Six hours are kept."""
    summary = queue.backend.run(queue.name, model.Stats())
    samples = _samples(queue, summary, validation.micros("seconds", seconds, positive=True))
    step = max(-(-(len(samples) - 1) // validation.whole("points", points, 1)), 1)
    return [Rates.between(*pair) for pair in pairwise(samples[::-step][::-1])]


@dataclass(frozen=True)
class QueueSummary:
    name: str
    counts: dict[State, int]  # Stored now. Completed and cancelled jobs expire; see the totals.
    completed_total: int
    cancelled_total: int
    failed_total: int  # Attempts, whether retried or not.
    claimed_total: int
    waited_total: float  # Seconds that the claimed jobs had been pending.
    oldest_age: float | None  # The longest wait among the jobs that are next to run.
    recent: Rates | None  # Over the last minute. None if no worker was there to sample it.
    limits: Limits
    group_limits: Limits  # The default for each group.
    dead_limit: DeadLimit
    groups: int  # With pending jobs.
    schedules: int
    workers: int
    kept_bytes: int
    kept_cap: int
    now: datetime


def summary(queue: Queue) -> QueueSummary:
    stats = queue.backend.run(queue.name, model.Stats())
    totals, now, samples = stats.totals, stats.now, _samples(queue, stats, _RECENT)
    dead_count, dead_age = stats.dead_limit
    return QueueSummary(
        name=queue.name,
        counts={state: stats.sizes[state] for state in State},
        completed_total=totals.completed,
        cancelled_total=totals.cancelled,
        failed_total=totals.failed,
        claimed_total=totals.claimed,
        waited_total=totals.waited / 1000,
        oldest_age=max(now - stats.oldest, 0) / SECOND if stats.oldest else None,
        recent=Rates.between(samples[0], samples[-1]) if len(samples) > 1 else None,
        limits=Limits.of(stats.own, stats.own, now),
        group_limits=Limits.of(stats.defaults, stats.defaults, now),
        dead_limit=DeadLimit(dead_count, dead_age and dead_age / SECOND),
        groups=stats.groups,
        schedules=stats.schedules,
        workers=len(queue.backend.run(queue.name, model.Workers())),
        kept_bytes=stats.kept,
        kept_cap=stats.cap,
        now=moment(now),
    )


def summaries(bus: Bus, names: Sequence[str] = ()) -> list[QueueSummary]:
    """Of the named queues, or of all."""
    return [summary(bus.queue(name)) for name in names or bus.queue_names()]
