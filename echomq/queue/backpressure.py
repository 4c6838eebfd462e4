"""Waiting for room in a queue or a group that is at its `max_pending`.

A process's callers that wait for the same cap form a line. Only the first polls, with a small read,
and it wakes the next when it leaves.
"""

from __future__ import annotations

import math
import random
import time
from collections.abc import Awaitable, Callable
from typing import TypeVar

from echomq import model
from echomq.backends.base import Backend
from echomq.errors import QueueFull
from echomq.forks import ProcessLocal
from echomq.queue import validation
from echomq.styles import Event, Style

R = TypeVar("R")
Write = Callable[[bool], Awaitable[R]]  # It is told whether to go past the cap.

PAST_CAP = -1.0  # In place of a time to wait, for a job that must not be refused.
_SOONEST, _LATEST = 0.005, 0.25  # Between one line's polls.
_POLLS = 100  # The most in a second, for a process that has many lines.
_OVERDUE = 1.0  # Then another caller polls: the first one's event loop may be blocked.


def timeout_of(value: object) -> float | None:
    """Check a `wait_for_room` option."""
    if value is None:
        return None
    return math.inf if value == math.inf else validation.seconds("wait_for_room", value)


class _Line:
    """Each change is one atomic operation. A race can only cost a poll."""

    def __init__(self) -> None:
        self.waiters: dict[Event, None] = {}
        self.moved_at = self.poll_at = time.monotonic()


_lines: ProcessLocal[dict[tuple[Backend, str, str | None], _Line]] = ProcessLocal(dict)


class RoomWait:
    """One caller's wait. A job's subclass also sees that waiting does no harm."""

    check_every = _OVERDUE

    def __init__(self, style: Style, backend: Backend, timeout: float) -> None:
        self.style, self.backend = style, backend
        self.began = time.monotonic()
        self._deadline = self.began + timeout
        self._event, self._lines = style.event(), _lines.get()

    async def must_pass(self, full: QueueFull) -> bool:
        """Whether to write past the cap. It may raise `full` to give up."""
        return False

    async def write(self, full: QueueFull, write: Write[R]) -> R:
        """Try a write that was refused with `full` until it is taken, or the time is up."""
        while time.monotonic() < self._deadline:
            key = self.backend, full.queue, full.group
            line = self._lines.setdefault(key, _Line())
            try:
                line.waiters[self._event] = None
                while (self.backend, full.queue, full.group) == key:
                    must_pass = await self._until_room(line, full)
                    try:
                        reply = await write(must_pass)
                    except QueueFull as error:
                        full = error
                        if time.monotonic() >= self._deadline:
                            break
                    else:
                        line.moved_at = line.poll_at = time.monotonic()
                        return reply
            finally:
                line.waiters.pop(self._event, None)
                for event in [*line.waiters][:1]:
                    event.set()
                if not line.waiters and self._lines.get(key) is line:
                    self._lines.pop(key, None)
        raise full

    async def _until_room(self, line: _Line, full: QueueFull) -> bool:
        """Or until the time is up. Says whether to write past the cap."""
        while not await self.must_pass(full):
            now = time.monotonic()
            is_first = [*line.waiters][:1] == [self._event]
            poll_at = line.poll_at if is_first else line.poll_at + _OVERDUE
            if now >= self._deadline:
                return False
            if now < poll_at:
                await self._event.wait(min(poll_at - now, self._deadline - now, self.check_every))
                continue
            pause = min(max((now - line.moved_at) / 2, _SOONEST), _LATEST)
            line.poll_at = now + max(pause, len(self._lines) / _POLLS) * random.uniform(1, 1.25)
            room = model.Room(full.group, full.amount)
            if not await self.backend.send(self.style, full.queue, room):
                return False
        return True
