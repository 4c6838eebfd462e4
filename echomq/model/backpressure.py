"""Caps on pending jobs: which new jobs a queue or a group has no room for.

Only new work is refused. A job that was accepted becomes pending whatever the cap, as on a retry.
"""

from collections.abc import Sequence
from enum import StrEnum
from typing import NamedTuple

from echomq.model.limits import IDLE
from echomq.model.state import Draft, LimiterState

__all__ = ["Full", "Room", "WhenFull"]

Needs = Sequence[tuple[str | None, int]]  # Groups, or None for the queue, and places in each.


class WhenFull(StrEnum):
    """What an enqueue does with a job that has no room."""

    SKIP = "skip"  # Refuse it, and go on to the next.
    STOP = "stop"  # Refuse it, and all that follow.
    ADMIT = "admit"


class Full(NamedTuple):
    """A cap that has no room for `amount` more jobs. With no group, it is the queue's."""

    group: str | None
    cap: int
    pending: int
    amount: int = 1


def cap_of(group: LimiterState, defaults: LimiterState) -> int | None:
    return group.max_pending or defaults.max_pending


def lack_of_room(q: Draft, group: str | None, amount: int) -> Full | None:
    """Jobs that come whole and are more than the cap could never fit, so they need one place."""
    if group is None:
        cap, pending = q.own.max_pending, q.pending_count
    else:
        limiter = q.groups.get(group, IDLE)
        cap, pending = cap_of(limiter, q.defaults), limiter.pending
    if cap and pending + (amount if amount <= cap else 1) > cap:
        return Full(group, cap, pending, amount)
    return None


def refusal_of_job(q: Draft, group: str | None) -> Full | None:
    return lack_of_room(q, None, 1) or (lack_of_room(q, group, 1) if group else None)


def refusal_of_flow(q: Draft, needs: Needs) -> Full | None:
    return next(filter(None, (lack_of_room(q, *need) for need in needs)), None)


class Room(NamedTuple):
    """Ask one cap about `amount` more jobs. Replies None if they fit."""

    group: str | None = None
    amount: int = 1

    def apply(self, q: Draft) -> Full | None:
        return lack_of_room(q, self.group, self.amount)
