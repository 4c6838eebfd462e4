"""What a queue notes of jobs that meet the bound on a full server's headroom.

The bound is the server's, and no part of a queue's state: see `echomq.queue.headroom`.
"""

from typing import NamedTuple

from echomq.model.job import FINISHED, SECOND, Verdict
from echomq.model.leases import amend
from echomq.model.lifecycle import fence
from echomq.model.state import Draft
from echomq.model.tuning import LEAD_FOR

__all__ = ["Lead", "Stall"]


class Lead(NamedTuple):
    """Ask to be the queue's one job that may use the reserve. Replies whether it now is.

    A job leads until it ends, stops asking, or is overtaken by one that is further along.
    """

    id: str
    token: int
    progress: int

    def apply(self, q: Draft) -> bool:
        may_lead = fence(q, self.id, self.token) is Verdict.OK and self._is_next(q)
        if may_lead:
            q.leader = self.id, self.progress, q.now
        return may_lead

    def _is_next(self, q: Draft) -> bool:
        id, progress, at = q.leader or (self.id, 0, 0)
        leader, age = q.rows.get(id), abs(q.now - at)
        if id == self.id:
            return True
        if leader and leader.state not in FINISHED and age < LEAD_FOR:
            return self.progress > progress
        return self.progress > 0 or age >= SECOND  # Jobs that have begun are given time to ask.


class Stall(NamedTuple):
    """Note that a running job waits for room, or no longer does."""

    id: str
    token: int
    is_waiting: bool
    full_queue: str | None = None  # As in `Job`. With none, it is the server that is full.

    def apply(self, q: Draft) -> Verdict:
        stalled = self.token * self.is_waiting
        return amend(q, self.id, self.token, stalled=stalled, full_queue=self.full_queue)
