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
        """Start no more jobs. Those that are running go on, and enqueues still work."""
        await self._change(style, {"paused": True})

    pause, apause = twins(_pause)

    async def _resume(self, style: Style) -> None:
        """End a pause or a hold."""
        await self._change(style, {"paused": False, "held": 0})

    resume, aresume = twins(_resume)

    async def hold_for(self, style: Style, duration: Duration) -> None:
        """Start no jobs for `duration`, or for longer if an earlier hold says so."""
        await self._change(style, {}, validation.micros("the hold", duration))

    hold, ahold = twins(hold_for, "hold")


class Group(Pausable):
    """One group of a queue. Its own limits stand in for the queue's `limit_groups`."""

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
        """Limit this group. An omitted limit stays, and None clears one.

        `weight`, from 1 to 1,000, is how many turns it gets to one of a group with no weight.
        At `max_pending`, its enqueues are refused.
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
