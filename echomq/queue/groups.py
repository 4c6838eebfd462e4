"""`Group`: the limits of one group of a queue."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Mapping
from types import EllipsisType
from typing import TYPE_CHECKING, Any

from echomq.model import Limit, Scope
from echomq.queue import validation
from echomq.queue.validation import Duration
from echomq.styles import Style, twins

if TYPE_CHECKING:
    from echomq.queue.queue import Queue


class Pausable(ABC):
    """What a queue and a group have in common."""

    @abstractmethod
    async def _change(self, style: Style, changes: Mapping[str, Any], hold: int = 0) -> None: ...

    async def _pause(self, style: Style) -> None:
        """Start no more jobs until `resume`. Running jobs continue, and enqueues still work."""
        await self._change(style, {"paused": True})

    pause, apause = twins(_pause)

    async def _resume(self, style: Style) -> None:
        """End a pause or a hold."""
        await self._change(style, {"paused": False, "held": 0})

    resume, aresume = twins(_resume)

    async def hold_for(self, style: Style, duration: Duration) -> None:
        """Start no jobs for `duration`. This never shortens an earlier hold."""
        await self._change(style, {}, validation.micros("the hold", duration))

    hold, ahold = twins(hold_for, "hold")


class Group(Pausable):
    """One group of a queue, such as a tenant. `Queue.group` returns it.

    Attributes:
        name: The group's name.
        queue: Its `Queue`.
    """

    def __init__(self, queue: Queue, name: str) -> None:
        self.queue = queue
        self.name = validation.text("group", name)

    async def _change(self, style: Style, changes: Mapping[str, Any], hold: int = 0) -> None:
        await self.queue.send(style, Limit(Scope.GROUP, changes, self.name, hold))

    async def _limit(
        self,
        style: Style,
        *,
        concurrency: int | EllipsisType | None = ...,
        rate: str | EllipsisType | None = ...,
        ordered: bool | EllipsisType | None = ...,
        weight: int | EllipsisType | None = ...,
        max_pending: int | EllipsisType | None = ...,
    ) -> None:
        """Give this group its own limits, in place of those from `limit_groups`.

        A limit that you leave out stays as it is, and None removes one.

        Args:
            concurrency: The most jobs of this group that run at once.
            rate: The most total cost that this group starts in any window, such as "100/s".
            ordered: Run its jobs one at a time, oldest first.
            weight: How many turns it gets for each turn of a group with no weight, from 1 to 1,000.
            max_pending: With this many of its jobs pending, its enqueues raise `QueueFull`.

        Example:
            >>> app.queue("default").group("acme").limit(concurrency=10, weight=3)
        """
        changes = validation.limits(
            concurrency=concurrency,
            rate=rate,
            ordered=ordered,
            weight=weight,
            max_pending=max_pending,
        )
        await self._change(style, changes)

    limit, alimit = twins(_limit)
