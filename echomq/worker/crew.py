"""A worker's parts, wired together and run on their threads."""

from __future__ import annotations

import functools
import logging
import threading
import time
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from echomq.errors import Misconfigured
from echomq.model import Exchanged
from echomq.styles import ThreadEvent
from echomq.worker import watchdog
from echomq.worker.burst import Burst
from echomq.worker.claimer import Claimer
from echomq.worker.coroutines import Coroutines
from echomq.worker.courier import Courier
from echomq.worker.heartbeat import Heartbeat
from echomq.worker.intake import Intake
from echomq.worker.keeper import Keeper
from echomq.worker.presence import Reporter, resident_memory
from echomq.worker.processes import Processes
from echomq.worker.run import Line
from echomq.worker.sentry import Sentry
from echomq.worker.shutdown import shut_down
from echomq.worker.slots import Executor, Slots
from echomq.worker.threads import Threads
from echomq.worker.waiters import Waiters

if TYPE_CHECKING:
    from echomq.worker.worker import Worker

logger = logging.getLogger("echomq.worker")


class Crew:
    """Made on the event loop. `conduct` then runs on a thread, so a blocked loop cannot hang it."""

    def __init__(self, worker: Worker, queues: list[str], burst: bool) -> None:
        app, self._worker = worker.app, worker
        self.failure: BaseException | None = None
        self._over = threading.Event()
        self._leaving = False
        self._watchdog_bell, self._dozing = ThreadEvent(), False

        slots = self.slots = Slots(worker.concurrency)
        self.coroutines, threads = Coroutines(slots), Threads(slots)
        on_loop = self.coroutines.run_for_thread
        lines = self.lines = [Line(app.queue(name), on_loop) for name in queues]
        self.executors: dict[str, Executor] = {
            "async": self.coroutines,
            "thread": threads,
            "process": Processes(slots, app, worker.load) if worker.use_processes else threads,
        }
        self.intake = Intake(app, slots, self.executors, self._is_stopping)
        claimer = self.claimer = Claimer(lines, slots, self.intake, worker.lease, worker.strict)
        self.watchdog = watchdog.Watchdog(slots, self.coroutines, claimer.appetite)
        self.courier = Courier(app.bus.backend, slots.claimer_bell.set)
        self._burst = Burst(lines, slots, self.intake, self.courier) if burst else None

        slots.observers, slots.on_unstuck = worker.observers, self.watchdog.on_unstuck
        claimer.quota = worker.max_jobs or float("inf")
        claimer.is_stalled = lambda: self.coroutines.stalled or self._is_stopping()
        claimer.timed = bool(app.run_wrappers)
        claimer.on_reply = self._on_reply
        self.watchdog.on_stuck = self._count_stuck

        # Lines that may be on different servers share no thread that waits on one.
        self._keepers: list[Keeper] = []
        self._heartbeats: list[Heartbeat] = []
        self._waiters: dict[Line, Waiters] = {}
        backend, describe = app.bus.backend, Reporter(worker, self).describe
        claim = backend.blocking_fetch(queues[0]) if len(lines) == 1 and not burst else None
        self.sentry = Sentry(claimer, claim) if claim else None
        stand = functools.partial(self._guard, self.sentry.stand) if self.sentry else None
        on_marker = functools.partial(self._guard, claimer.on_marker)
        for names in backend.wait_groups(queues):
            group = [line for line in lines if line.queue.name in names]
            self._keepers.append(Keeper(group, slots, worker.lease))
            self._heartbeats.append(Heartbeat(app, group, worker.id, describe, self._on_beat))
            self._waiters |= dict.fromkeys(group, Waiters(backend, group, on_marker, stand))

    def _is_stopping(self) -> bool:
        return self._worker.is_stopping or self._over.is_set()

    def conduct(self) -> None:
        try:
            self._guard(self._conduct)
        finally:
            self._over.set()
            for waiters in self._waiters.values():
                waiters.close()
            for event in (self.slots.claimer_bell, self._watchdog_bell, self.courier.event):
                event.set()

    def _conduct(self) -> None:
        if not self._announce():
            return
        for duty in (self._claim, self._watch, self._run_errands):
            self._repeat(duty)
        for keeper, heartbeat in zip(self._keepers, self._heartbeats, strict=True):
            self._repeat(self._renew, keeper)
            self._repeat(self._beat, heartbeat)
        while not self._worker.is_stopping:
            self._worker.event.block()
        shut_down(self._worker, self)

    def _announce(self) -> bool:
        """Wait for the store, unless it is a burst or waiting cannot help."""
        began, warned = time.monotonic(), False
        while not self._worker.is_stopping:
            error = None
            for heartbeat in self._heartbeats:
                error = heartbeat.beat() or error
            if error is None or (not self._burst and any(line.is_up for line in self.lines)):
                return True
            if isinstance(error, Misconfigured) or (self._burst and time.monotonic() > began + 2):
                raise error
            if not warned:
                warned = True
                logger.warning("waiting for the server: %s", error)
            self._worker.event.block(0.25)
        return False

    def _repeat(self, duty: Callable[..., None], *args: Any) -> None:
        def serve() -> None:
            while not self._over.is_set():
                duty(*args)

        name = f"echomq{duty.__name__.replace('_', '-')}"
        threading.Thread(target=self._guard, args=[serve], name=name, daemon=True).start()

    def _guard(self, work: Callable[..., object], *args: Any) -> object:
        """A worker with a part missing would lose jobs quietly, so it stops instead."""
        try:
            return work(*args)
        except BaseException as error:
            if not self._over.is_set():
                self.failure = self.failure or error
                self._worker.stop(hurry=True)
            return None

    def _claim(self) -> None:
        claimer = self.claimer
        with claimer.lock:
            back_at = claimer.sleeps_until = claimer.turn()
            if claimer.quota <= 0:
                self.intake.flush(time.monotonic(), everything=True)
                # Were every life shorter than the wait before reaping, none would ever reap.
                if not any(line.held or line.lapsed for line in self.lines):
                    self._retire(f"it has run {self._worker.max_jobs:,} jobs")
            elif self._burst and not self._is_stopping() and self._burst.is_over():
                self._worker.stop()
        if (wait := back_at - time.monotonic()) > 0:
            self.slots.claimer_bell.block(wait)

    def _on_reply(self, line: Line, reply: Exchanged, settled: bool) -> None:
        if reply.jobs and self._dozing:
            self._watchdog_bell.set()
        has_errand = self.courier.note(line, reply, settled)
        if self._burst:
            self._burst.note(line, bool(reply.jobs) or has_errand)
        elif not line.more:
            self._waiters[line].cover(line)

    def _on_beat(self, peers: list[str]) -> None:
        self.courier.check_on(peers)
        self.slots.claimer_bell.set()

    def _watch(self) -> None:
        for _ in range(50):
            if self._over.wait(watchdog.TICK):
                return
            self.watchdog.look()
        self._dozing = True
        if not any(line.held for line in self.lines):
            self._watchdog_bell.block()
        self._dozing = False

    def _renew(self, keeper: Keeper) -> None:
        if not self._over.wait(keeper.tick):
            keeper.renew()

    def _beat(self, heartbeat: Heartbeat) -> None:
        if self._over.wait(0.2) or self._leaving:
            return
        heartbeat.beat()
        limit = self._worker.max_memory
        if limit and self.slots.finished and (used := resident_memory()) > limit:
            self._retire(f"it uses {used >> 20:,} MiB of memory")

    def _run_errands(self) -> None:
        self.courier.event.block()
        if not self._over.is_set():
            self.courier.run_errands()

    def _count_stuck(self) -> None:
        if (stuck := len(self.watchdog.stuck)) >= max(32, 2 * self._worker.concurrency):
            self._retire(f"{stuck} of its handlers are stuck")

    def _retire(self, reason: str) -> None:
        if not self._is_stopping():
            self._worker.retire(reason)

    def sign_off(self) -> None:
        self._leaving = True
        for heartbeat in self._heartbeats:
            heartbeat.sign_off()
