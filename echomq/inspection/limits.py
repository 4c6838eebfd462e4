"""The limits of queues, groups and dead jobs."""

from __future__ import annotations

from dataclasses import dataclass
from datetime import datetime

from echomq.model import LimiterState
from echomq.model.job import moment
from echomq.queue.reasons import rate_text
from echomq.wording import exact_duration

__all__ = ["DeadLimit", "Limits"]


@dataclass(frozen=True)
class Limits:
    concurrency: int | None
    rate: str | None
    ordered: bool
    paused: bool
    held_until: datetime | None
    max_pending: int | None
    weight: int | None = None  # Only one group has one.

    @classmethod
    def of(cls, limiter: LimiterState, rules: LimiterState, now: int) -> Limits:
        rate = rate_text(rules.rate) if rules.rate else None
        held = moment(limiter.held) if limiter.held > now else None
        return cls(
            rules.concurrency,
            rate,
            bool(rules.ordered),
            limiter.paused,
            held,
            rules.max_pending,
            rules.weight,
        )

    def is_full(self, pending: int) -> bool:
        """Whether enqueues are refused with so many jobs pending."""
        return self.max_pending is not None and pending >= self.max_pending

    def __str__(self) -> str:
        """Empty if there are none."""
        parts = (
            self.paused and "paused",
            self.held_until and f"held until {self.held_until:%H:%M:%S} UTC",
            "ordered" if self.ordered else self.concurrency and f"{self.concurrency:,} at once",
            self.rate,
            self.max_pending and f"at most {self.max_pending:,} pending",
            self.weight and f"weight {self.weight:,}",
        )
        return ", ".join(part for part in parts if part)


@dataclass(frozen=True)
class DeadLimit:
    """How many dead jobs are kept, and for how many seconds."""

    count: int | None
    age: float | None

    def __str__(self) -> str:
        """Empty if there is none."""
        parts = [] if self.count is None else [f"at most {self.count:,}"]
        if self.age:
            parts.append(f"kept for {exact_duration(self.age)}")
        return ", ".join(parts)
