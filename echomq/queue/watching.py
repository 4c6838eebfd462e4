"""Waiting for jobs to change, by push. All the waiters of a bus share one subscription."""

from __future__ import annotations

import math
import time
from collections import deque
from collections.abc import AsyncGenerator, Awaitable, Callable, Iterable
from typing import TypeVar

from echomq.backends.base import Backend, Request
from echomq.errors import Misconfigured, ResultTimeout, StoreError
from echomq.forks import ProcessLocal
from echomq.interrupts import is_interrupt
from echomq.model import Command, Job, Watch
from echomq.model.job import FINISHED
from echomq.model.tuning import BATCH
from echomq.styles import Event, Style

R = TypeVar("R")
Key = tuple[str, str]  # A queue and an id.

_RECHECK = 5.0  # A message can be lost in a failover, with no sign of it.
_POLL = 0.05  # With no subscription, a waiter looks after this long, and then less and less often.
_SLOWEST_POLL = 0.5
_LAST_TRY = 0.5  # A server has this long to answer, though the waiter's time is up.


def by_queue(pairs: Iterable[tuple[str, R]]) -> dict[str, list[R]]:
    items: dict[str, list[R]] = {}
    for queue, item in pairs:
        items.setdefault(queue, []).append(item)
    return items


class _Waiter:
    def __init__(self, event: Event, backlog: int | None) -> None:
        self.event = event
        self.changes: deque[tuple[Key, Job | None]] = deque(maxlen=backlog)
        self.recheck_at = 0.0
        self.poll = _POLL


class _Waiters:
    """One process's waiters, by job. It has no lock, which an interrupt could leave held."""

    def __init__(self) -> None:
        self.by_key: dict[Key, dict[_Waiter, None]] = {}

    def add(self, waiter: _Waiter, key: Key) -> None:
        while waiter not in self.by_key.get(key, ()):  # Its group may be dropped meanwhile.
            self.by_key.setdefault(key, {})[waiter] = None

    def remove(self, waiter: _Waiter, keys: list[Key]) -> None:
        for key in keys:
            group = self.by_key.get(key, {})
            group.pop(waiter, None)
            if not group:
                # One that has just joined adds itself again when it rechecks.
                _recheck([*self.by_key.pop(key, ())])

    def on_change(self, queue: str, id: str, job: Job | None) -> None:
        for waiter in [*self.by_key.get((queue, id), ())]:
            waiter.changes.append(((queue, id), job))
            waiter.event.set()

    def is_waiting(self) -> bool:
        return bool(self.by_key)

    def on_gap(self) -> None:
        _recheck({waiter for group in [*self.by_key.values()] for waiter in [*group]})


def _recheck(waiters: Iterable[_Waiter]) -> None:
    for waiter in waiters:
        waiter.recheck_at = 0
        waiter.event.set()


class Watcher:
    def __init__(self, backend: Backend) -> None:
        self._backend = backend
        self._waiters = ProcessLocal(_Waiters)
        # The test kit sets this. It says whether a thread that blocks now would never be woken.
        self.is_stalled: Callable[[], bool] = lambda: False

    async def changes(
        self,
        style: Style,
        keys: Iterable[Key],
        deadline: float,
        before_waiting: Callable[[list[Key]], Awaitable[None]] | None = None,
        only_latest: bool = False,
    ) -> AsyncGenerator[tuple[Key, Job | None]]:
        """Each job as it is and as it changes, until all have ended or are gone, or time is up.

        With `only_latest`, which is for one job, changes do not pile up behind a slow caller.
        """
        waiter = _Waiter(style.event(), 1 if only_latest else None)
        all_keys = list(dict.fromkeys(keys))
        unfinished, waiters = dict.fromkeys(all_keys), self._waiters.get()
        try:
            while True:
                async for key, job in self._read_changes(style, waiter, unfinished, deadline):
                    if key in unfinished:
                        if job is None or job.state in FINISHED:
                            del unfinished[key]
                        yield key, job
                now = time.monotonic()
                if not unfinished or now >= deadline:
                    return
                if before_waiting:
                    await before_waiting([*unfinished])
                    before_waiting = None
                elif not waiter.changes:
                    is_endless = style.blocking and deadline == math.inf
                    if is_endless and self.is_stalled() and not waiter.changes:
                        raise ResultTimeout(
                            f"{next(iter(unfinished))[1]} has not ended, and under the test kit "
                            "jobs run only in kit.drain(). Call that first; if the job still "
                            "waits, handle.why() says why"
                        )
                    await waiter.event.wait(min(deadline, waiter.recheck_at) - now)
        finally:
            waiters.remove(waiter, all_keys)

    async def read(self, style: Style, queue: str, command: Command[R], deadline: float) -> R:
        """Send a command for a caller that waits for a job only until `deadline`."""
        now = time.monotonic()
        until = min(max(deadline, now + _LAST_TRY), now + self._backend.timeout)
        try:
            return await self._backend.send_request(style, queue, command, Request(now, until))
        except StoreError as error:
            is_late = time.monotonic() >= deadline
            if not is_late or isinstance(error, Misconfigured) or is_interrupt(error):
                raise
            raise ResultTimeout(f"the job's state could not be read in time: {error}") from error

    async def _read_changes(
        self, style: Style, waiter: _Waiter, unfinished: dict[Key, None], deadline: float
    ) -> AsyncGenerator[tuple[Key, Job | None]]:
        unread: list[Key] = []
        while waiter.changes:
            key, job = waiter.changes.popleft()
            if job:
                yield key, job
            else:
                unread.append(key)
        if time.monotonic() >= waiter.recheck_at:
            unread = list(unfinished)
            self._subscribe(waiter, unread)
        for queue, ids in by_queue(unread).items():
            done = 0
            while done < len(ids):
                for job in await self.read(style, queue, Watch(ids[done : done + BATCH]), deadline):
                    yield (queue, ids[done]), job
                    done += 1

    def _subscribe(self, waiter: _Waiter, keys: list[Key]) -> None:
        """Hear of these jobs from now on, and choose when to read them again regardless."""
        waiters = self._waiters.get()
        self._backend.listen(waiters)
        wait = _RECHECK
        if not self._backend.is_listening():
            wait, waiter.poll = waiter.poll, min(waiter.poll * 2, _SLOWEST_POLL)
        load = max(len(waiters.by_key), len(keys))
        waiter.recheck_at = time.monotonic() + wait + min(load / 500, 60)
        for key in keys:
            waiters.add(waiter, key)
