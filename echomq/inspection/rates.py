"""Queues' rates over time, from the samples of their totals."""

from __future__ import annotations

from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import datetime
from itertools import pairwise
from operator import sub

from echomq import model
from echomq.model import Sample, State, Summary, Totals
from echomq.model.job import SECOND, moment
from echomq.model.tuning import MAX_SAMPLES, SAMPLE_EVERY
from echomq.queue import Queue, validation

__all__ = ["Rates", "history", "total_history"]

_RECENT = 60 * SECOND
_KEPT = 6 * 3600 * SECOND


@dataclass(frozen=True)
class Rates:
    """Over the `seconds` that end `at`."""

    at: datetime
    seconds: float
    pending: int  # When it was next sampled.
    completed: float  # This and the next two: a second.
    failed: float  # Attempts, whether retried or not.
    cancelled: float
    wait: float | None  # The mean seconds that the jobs which started had been pending.
    started: int  # How many those were.

    @classmethod
    def between(cls, before: Sample, after: Sample) -> Rates:
        seconds = (after.at - before.at) / SECOND
        # A job may be claimed in one interval and given back in the next.
        gain = Totals(*(max(n, 0) for n in map(sub, after.totals, before.totals)))
        return cls(
            at=moment(after.at),
            seconds=seconds,
            pending=after.pending,
            completed=gain.completed / seconds,
            failed=gain.failed / seconds,
            cancelled=gain.cancelled / seconds,
            wait=gain.waited / 1000 / gain.claimed if gain.claimed else None,
            started=gain.claimed,
        )

    @classmethod
    def total(cls, queues: Sequence[Rates]) -> Rates:
        """Of one or more queues together, over the same time. Each job counts once in the wait."""
        started = sum(rates.started for rates in queues)
        waited = sum((rates.wait or 0) * rates.started for rates in queues)
        return cls(
            at=queues[0].at,
            seconds=queues[0].seconds,
            pending=sum(rates.pending for rates in queues),
            completed=sum(rates.completed for rates in queues),
            failed=sum(rates.failed for rates in queues),
            cancelled=sum(rates.cancelled for rates in queues),
            wait=waited / started if started else None,
            started=started,
        )


def net_totals(totals: Totals, returned: Totals) -> Totals:
    """Without the claims whose jobs were given back unstarted."""
    return Totals(*map(sub, totals, returned))


def _at(time: int, samples: Sequence[Sample], current: Sample) -> Sample:
    """The totals at the start of a period."""
    n = bisect_left(samples, (time,))
    after = samples[n] if n < len(samples) else current
    if 0 < n < len(samples) and after.at % SAMPLE_EVERY:
        # Release 0.1.0 samples at any moment, at every few heartbeats. Longer means an outage.
        before = samples[n - 1]
        if after.at - before.at < 2 * SAMPLE_EVERY:
            share = (time - before.at) / (after.at - before.at)
            pairs = zip(before.totals, after.totals, strict=True)
            return Sample(
                time, after.pending, Totals(*(a + int((b - a) * share) for a, b in pairs))
            )
    return Sample(time, after.pending, after.totals)


def _samples_at(queue: Queue, stats: Summary, times: range) -> list[Sample]:
    """Empty if the queue has never been sampled. `stats` must have been read first."""
    limit = min((stats.now - times.start) // SAMPLE_EVERY + 3, MAX_SAMPLES)

    def read(totals: Totals, returned: bool) -> list[Sample]:
        samples = queue.backend.run(queue.name, model.History(limit, times.step, returned))
        current = Sample(stats.now, stats.sizes[State.PENDING], totals)
        return [_at(time, samples, current) for time in times] if samples else []

    samples = read(stats.totals, False)
    if stats.returned.claimed and (returns := read(stats.returned, True)):
        pairs = zip(samples, returns, strict=False)
        return [Sample(at, n, net_totals(totals, r.totals)) for (at, n, totals), r in pairs]
    return samples


def last_minute(queue: Queue, stats: Summary) -> Rates | None:
    """From the first period that began in the last minute, up to this moment."""
    start = stats.now - stats.now % SAMPLE_EVERY + SAMPLE_EVERY - _RECENT
    samples = _samples_at(queue, stats, range(start, start + 1, SAMPLE_EVERY))
    now = Sample(stats.now, stats.sizes[State.PENDING], net_totals(stats.totals, stats.returned))
    return Rates.between(samples[0], now) if samples else None


def history(queue: Queue, seconds: float = 3600, points: int = 120) -> list[Rates]:
    """Up to `points` intervals of the last `seconds`, oldest first. Six hours are kept.

    Intervals are multiples of ten seconds, and fixed to the clock. The unfinished one is left out,
    so none ever changes. There are none if no worker has ever served the queue.
    """
    return total_history([queue], seconds, points)


def total_history(queues: Sequence[Queue], seconds: float = 3600, points: int = 120) -> list[Rates]:
    """The `history` of some queues together."""
    span = min(validation.micros("seconds", seconds, positive=True), _KEPT)
    step = -(-span // (validation.whole("points", points, 1) * SAMPLE_EVERY)) * SAMPLE_EVERY
    stats = [queue.backend.run(queue.name, model.Stats()) for queue in queues]
    end = min((each.now for each in stats), default=0) // step * step
    times = range(end - -(-span // step) * step, end + 1, step)
    found = [_samples_at(queue, each, times) for queue, each in zip(queues, stats, strict=True)]
    sums = [
        Sample(
            column[0].at,
            sum(sample.pending for sample in column),
            Totals(*map(sum, zip(*(sample.totals for sample in column), strict=True))),
        )
        for column in zip(*filter(None, found), strict=True)
    ]
    return [Rates.between(*pair) for pair in pairwise(sums)]
