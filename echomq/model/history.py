"""Samples of a queue's totals, from which its rates are worked out.

The first command to change the totals in a period of `SAMPLE_EVERY` saves what they were, under the
time that the period began. So the totals at the start of any period are those of the next sample
or, with none, the current ones. That is exact, with or without a worker.

The claims that were given back unstarted have totals and samples of their own, as 0.1.0 would
refuse a longer sample.
"""

from itertools import groupby
from typing import NamedTuple

from echomq.model.state import Draft, Sample, Totals
from echomq.model.tuning import MAX_SAMPLES, SAMPLE_EVERY

__all__ = ["History"]

Samples = tuple[Sample, ...]


def _sampled(samples: Samples, now: int, pending: int, totals: Totals) -> Samples:
    period = now - now % SAMPLE_EVERY
    if samples and samples[-1].at >= period:
        return samples
    return (*samples, Sample(period, pending, totals))[-MAX_SAMPLES:]


def take_sample(q: Draft, before: Totals) -> None:
    q.history = _sampled(q.history, q.now, q.pending_count, before)


def count_return(q: Draft, waited: int) -> None:
    """For a claim whose job never started, and had been pending for `waited`."""
    q.returns = _sampled(q.returns, q.now, 0, q.returned)
    q.returned = Totals(claimed=q.returned.claimed + 1, waited=q.returned.waited + waited // 1000)


def shift_samples(q: Draft) -> None:
    """After a step back of the clock, the history moves back too, so that it keeps its shape."""
    if q.history and (last := q.history[-1].at) > q.now:
        step = (last // SAMPLE_EVERY - q.now // SAMPLE_EVERY) * SAMPLE_EVERY
        q.history, q.returns = (
            tuple(sample._replace(at=sample.at - step) for sample in samples)
            for samples in (q.history, q.returns)
        )


class History(NamedTuple):
    """Of the newest `limit` samples, the first in each `step`. Oldest first."""

    limit: int
    step: int = SAMPLE_EVERY  # A multiple of that.
    returned: bool = False  # Those of the claims that were given back.

    def apply(self, q: Draft) -> list[Sample]:
        samples = (q.returns if self.returned else q.history)[-self.limit :]
        return [next(each) for _, each in groupby(samples, lambda sample: sample.at // self.step)]
