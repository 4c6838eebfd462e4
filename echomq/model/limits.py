"""Changing the limits of a queue, of its groups by default, or of one group."""

from __future__ import annotations

from collections.abc import Mapping
from enum import StrEnum
from typing import Any, NamedTuple

from echomq.model import limiters
from echomq.model.state import Draft, LimiterState


class Scope(StrEnum):
    QUEUE = "queue"
    GROUPS = "groups"
    GROUP = "group"


class Limit(NamedTuple):
    """Set the `Lane` fields in `changes`; None clears one. `hold` only ever lengthens a hold."""

    scope: Scope
    changes: Mapping[str, Any]
    group: str = ""
    hold: int = 0

    def apply(self, q: Draft) -> None:
        if self.scope is Scope.QUEUE:
            q.own = self._changed(q, q.own)
        elif self.scope is Scope.GROUP:
            limiter = self._changed(q, q.groups.get(self.group, limiters.IDLE))
            limiters.put_limiter(q, self.group, limiter._replace(rest=0))
        else:
            q.defaults = self._changed(q, q.defaults)
            q.sweep = b""
            limiters.sweep(q)
        q.wake = True

    def _changed(self, q: Draft, limiter: LimiterState) -> LimiterState:
        limiter = limiter._replace(**self.changes)
        return limiter._replace(held=max(limiter.held, q.now + self.hold)) if self.hold else limiter


class Cap(NamedTuple):
    """Set how many bytes of outcomes the queue keeps; None is the default."""

    size: int | None

    def apply(self, q: Draft) -> None:
        q.cap = self.size
