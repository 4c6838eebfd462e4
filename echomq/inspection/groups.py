"""A queue's groups."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from echomq import model
from echomq.inspection.limits import Limits
from echomq.model.backpressure import cap_of
from echomq.model.limits import rules_of
from echomq.model.tuning import BATCH
from echomq.queue import Queue, validation

__all__ = ["GroupSummary", "groups"]


@dataclass(frozen=True)
class GroupSummary:
    name: str
    queue: str
    pending: int
    active: int
    limits: Limits  # Those in force: its own, else the queue's default.
    holder: str | None  # The job that holds an ordered group's order.
    own_limits: Limits


def groups(
    queue: Queue, names: Sequence[str] = (), *, offset: int = 0, limit: int = 50
) -> list[GroupSummary]:
    """The named groups or, from the longest backlog down, a page of up to 256."""
    command = model.Groups(
        [validation.text("group", name) for name in names[:BATCH]],
        validation.whole("offset", offset, 0),
        validation.whole("limit", limit, 1, BATCH),
    )
    stats = queue.backend.run(queue.name, model.Stats())
    found = []
    for name, limiter in queue.backend.run(queue.name, command):
        cap = cap_of(limiter, stats.defaults)
        rules = rules_of(limiter, stats.defaults)._replace(max_pending=cap)
        limits = Limits.of(limiter, rules, stats.now)
        counts, own = (limiter.pending, limiter.active), Limits.of(limiter, limiter, stats.now)
        found.append(GroupSummary(name, queue.name, *counts, limits, limiter.holder, own))
    return found
