"""A worker's errands: schedules' ticks and flows' news."""

from __future__ import annotations

import logging
import time
from collections.abc import Callable

from echomq import model
from echomq.backends.base import Backend
from echomq.errors import StoreError
from echomq.model.job import SECOND
from echomq.queue.batching import chunks
from echomq.queue.outbox import relay
from echomq.styles import BLOCKING, ThreadEvent, block
from echomq.tasks.schedules import tick_of
from echomq.worker.run import Line

logger = logging.getLogger("echomq.worker")


class Courier:
    def __init__(self, backend: Backend, on_done: Callable[[], None]) -> None:
        self._backend, self._on_done = backend, on_done
        self.event = ThreadEvent()
        self._mail: set[str] = set()
        self._ticking: set[Line] = set()
        self._stuck: dict[str, float] = {}
        self._working = False
        self.deliveries = 0  # Of news or ticks: each may have made jobs ready.

    @property
    def is_busy(self) -> bool:
        return bool(self._mail or self._ticking or self._working)

    def check_on(self, peers: list[str]) -> None:
        """A linked queue with no worker of its own may be sitting on news for this worker's."""
        if peers:
            self._mail.update(peers)
            self.event.set()

    def note(self, line: Line, reply: model.Exchanged, settled: bool) -> bool:
        """Says whether there is an errand. Old news that is stuck is tried again each second."""
        has_news = reply.has_messages and (
            settled or time.monotonic() > self._stuck.get(line.queue.name, 0)
        )
        if has_news:
            self._mail.add(line.queue.name)
        if reply.schedule_due:
            self._ticking.add(line)
        if has_news or reply.schedule_due:
            self.event.set()
        return has_news or reply.schedule_due

    def _count_delivery(self) -> None:
        self.deliveries += 1

    def _relay(self, queue: str) -> None:
        error = block(relay(BLOCKING, self._backend, queue, self._count_delivery))
        if error is None:
            self._stuck.pop(queue, None)
            return
        if queue not in self._stuck:
            logger.warning("news of flows on %s is waiting to be delivered: %s", queue, error)
        self._stuck[queue] = time.monotonic() + 1

    def run_errands(self) -> None:
        self._working = True
        while self._ticking or self._mail:
            if self._ticking:
                self._fire(self._ticking.pop())
            if self._mail:
                self._relay(self._mail.pop())
        self._working = False
        self._on_done()

    def _fire(self, line: Line) -> None:
        name = line.queue.name
        try:
            now, due = self._backend.run(name, model.Schedules(only_due=True), fail_fast=True)
            ticks = [self._tick_of(schedule, now) for schedule in due]
            for chunk in chunks(ticks, lambda tick: len(tick.job[1]) if tick.job else 0):
                self._backend.run(name, model.Fire(chunk), fail_fast=True)
                self._count_delivery()
        except StoreError as error:
            logger.warning("the schedules of %s are waiting: %s", name, error)
        else:
            line.look_at = 0  # To learn of the next tick.
            self._on_done()

    def _tick_of(self, schedule: model.Schedule, now: int) -> model.Tick:
        try:
            return tick_of(schedule, now)
        except Exception:  # Such as a zone that this machine lacks. The others must still fire.
            logger.exception("cannot work out the schedule %r; trying in a minute", schedule.name)
            return model.Tick(schedule.name, schedule.digest, schedule.due, now + 60 * SECOND, None)
