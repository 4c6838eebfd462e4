"""A queue's schedules."""

from __future__ import annotations

from echomq.queue import Queue
from echomq.tasks.app import App
from echomq.tasks.schedules import ScheduleInfo

__all__ = ["ScheduleInfo", "schedules"]


def schedules(queue: Queue, *, offset: int = 0, limit: int = 100) -> list[ScheduleInfo]:
    """From the next to tick on."""
    return App(queue.backend).schedules(queue.name, offset=offset, limit=limit)
