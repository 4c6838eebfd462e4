"""Rates, from the totals that workers' heartbeats sample every ten seconds."""

from __future__ import annotations

from dataclasses import dataclass
from datetime import datetime
from itertools import pairwise

from echomq import model
from echomq.model import Sample, Summary
from echomq.model.job import SECOND, moment
from echomq.model.tuning import MAX_SAMPLES, SAMPLE_EVERY
from echomq.queue import Queue, validation

_RECENT = 60 * SECOND


@dataclass(frozen=True)
class Rates:
    """Over the `seconds` that end `at`."""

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
    """Up to `points` stretches of the last `seconds`, oldest first. Six hours are kept."""
    summary = queue.backend.run(queue.name, model.Stats())
    samples = _samples(queue, summary, validation.micros("seconds", seconds, positive=True))
    step = max(-(-(len(samples) - 1) // validation.whole("points", points, 1)), 1)
    return [Rates.between(*pair) for pair in pairwise(samples[::-step][::-1])]


def recent(queue: Queue, summary: Summary) -> Rates | None:
    samples = _samples(queue, summary, _RECENT)
    return Rates.between(samples[0], samples[-1]) if len(samples) > 1 else None
