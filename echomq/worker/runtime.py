"""One run of a worker: building its parts, starting their threads, and shutting down in stages."""

from __future__ import annotations

import os
import socket
import threading
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import psutil

from echomq.errors import Misconfigured, Unavailable
from echomq.model import worker_key
from echomq.model.job import SECOND
from echomq.styles import Event, ThreadEvent
from echomq.tasks.app import App
from echomq.tasks.context import Stop
from echomq.worker import remote_schedules
from echomq.worker.dispatcher import Dispatcher
from echomq.worker.executors.coroutines import Coroutines
from echomq.worker.executors.launcher import Launcher
from echomq.worker.executors.processes import Isolation, Processes
from echomq.worker.executors.threads import Threads
from echomq.worker.fetcher import Fetcher, Shared
from echomq.worker.heartbeat import Heartbeat, claim_health, longest_running, silence
from echomq.worker.job_logs import watch_records
from echomq.worker.leases import renew_leases
from echomq.worker.lifecycle import Lifecycle
from echomq.worker.logs import logger
from echomq.worker.outbox import OutboxRelay
from echomq.worker.permits import Permits
from echomq.worker.prefetch import Prefetch
from echomq.worker.probes import TOUCH_EVERY, touch_files
from echomq.worker.run import Run, ServedQueue
from echomq.worker.scheduler import Backlog, Relay
from echomq.worker.slots import Slots
from echomq.worker.timeouts import Timeouts

_FIRST_CONTACT = 2.0  # A burst does not wait longer for a server.
_WAITING_FOR = 0.2
_CLEAN_UP = 1.0
LAST_SETTLING = 2.0


class Host(NamedTuple):
    """What the `echomq worker` command and the testing kit need of a worker."""

    load: Callable[[], App] | None = None  # How a child process makes the app again.
    use_processes: bool = True
    second_signal_hurries: bool = True
    observer: Callable[[Run], None] | None = None  # It is shown each outcome.
    on_stopped: Callable[[Lifecycle], None] | None = None  # Before the shutdown hooks.
    health_dir: Path | None = None  # For the files that probes read.


class Settings(NamedTuple):
    id: str
    queues: list[str]
    concurrency: int
    lease: float
    grace: float
    strict: bool
    max_jobs: int | None
    max_memory: int | None
    max_jobs_per_child: int | None
    burst: bool
    hook_time: float  # How long the start-up hooks took.


class Runtime:
    """Made on the event loop. `serve` then runs on a thread, so a blocked loop cannot hang it."""

    def __init__(self, app: App, settings: Settings, host: Host, lifecycle: Lifecycle) -> None:
        self._settings, self._host, self._lifecycle = settings, host, lifecycle
        self._app = app
        watch_records()
        backend = app.bus.backend
        self._began, self._lease = time.monotonic(), round(settings.lease * SECOND)
        self._servers = []
        for names in backend.wait_groups(settings.queues):
            event = ThreadEvent()
            self._servers.append([ServedQueue(app.queue(name), event) for name in names])
        queues = self._queues = [queue for server in self._servers for queue in server]

        slots = self.slots = Slots(settings.concurrency, queues, host.observer)
        coroutines = self.coroutines = Coroutines(slots, lifecycle)
        self._launcher = Launcher(app, host.load, settings.queues, settings.hook_time, lifecycle)
        threads = processes = isolated = Threads(coroutines)
        if host.use_processes:
            processes = Processes(coroutines, self._launcher, settings.max_jobs_per_child)
            isolated = Isolation(coroutines, self._launcher)
        self._on_threads = {threads, processes, isolated}
        executors = {"async": coroutines, "thread": threads, "process": processes}
        executors["isolated"] = isolated
        self._dispatcher = Dispatcher(app, slots, executors, lifecycle)
        prefetch = self._prefetch = Prefetch(
            slots,
            self._dispatcher,
            lambda: coroutines.is_stalled or lifecycle.is_stopping,
            settings.strict,
            settings.max_jobs,
        )
        self._timeouts = Timeouts(slots, executors.values(), prefetch, lifecycle)
        self._key = worker_key(settings.id)
        options = self._key, self._lease, settings.burst
        callbacks = self._timeouts.wake, self._stop_if_done
        self._permits = {q: Permits(app, q, slots, self._lease, lifecycle) for q in queues}
        shared = Shared(lifecycle, prefetch, self._dispatcher, self._permits, *options, *callbacks)
        self._fetchers = [Fetcher(server, shared) for server in self._servers]

        # A linked queue with no worker of its own may be sitting on messages for this worker's.
        peers = Relay(backend, lifecycle, queues[0].event)
        self._backlogs: list[Backlog[Any] | Permits] = [peers, *self._permits.values()]
        self._backlogs += (backlog for fetcher in self._fetchers for backlog in fetcher.backlogs)
        self._outboxes = [
            OutboxRelay(outbox, lifecycle, settings.burst, queues[0].event)
            for outbox in app.outboxes
            if outbox.storage.is_shared
        ]
        self._heartbeats = [
            Heartbeat(app, server, settings.id, self._report, peers) for server in self._servers
        ]
        self._heartbeat_threads: list[threading.Thread] = []
        self._started = time.time()
        self._is_spent = False  # It has claimed its `max_jobs`.

    def serve(self, done: Event) -> None:
        try:
            self._start_threads()
            self._wait_for_a_server()
            self._wait_for_a_stop()
        except BaseException as error:
            self._lifecycle.fail(error)
        try:
            self._shut_down()
            if self._host.on_stopped:
                self._host.on_stopped(self._lifecycle)
        except BaseException as error:
            self._lifecycle.fail(error)
        self._lifecycle.over.set()
        self._timeouts.wake()
        for heartbeat in self._heartbeats:
            heartbeat.leaving.set()
        events = [queue.event for queue in self._queues] + [each.event for each in self._backlogs]
        events += [appender.event for appender in list(self.slots.appenders.values())]
        events += [outbox.event for outbox in self._outboxes]
        for event in (*events, done):
            event.set()

    def _start_threads(self) -> None:
        start = self._lifecycle.start_thread
        start("timeouts", self._timeouts.serve)
        for server, fetcher in zip(self._servers, self._fetchers, strict=True):
            lease = self._lease, self._key
            start("leases", renew_leases, server, self.slots, *lease, self._lifecycle)
            start("fetcher", fetcher.serve)
        if self._app.limiters:  # To declare them, though only other apps' jobs may need them.
            self._permits[self._queues[0]].start()
        for outbox in self._outboxes:
            start("outbox", outbox.serve)
        if queues := remote_schedules.unserved_queues(self._app, self._settings.queues):
            given = self._app, queues, self._settings.id, self._lifecycle
            self._heartbeat_threads.append(start("declare", remote_schedules.declare_all, *given))
        for heartbeat in self._heartbeats:  # Last, as no job is claimed before its first beat.
            self._heartbeat_threads.append(start("heartbeat", heartbeat.serve))

    def _wait_for_a_server(self) -> None:
        """Unless waiting cannot help."""
        has_warned = False
        while not (self._lifecycle.is_stopping or any(queue.was_listed for queue in self._queues)):
            errors = [error for queue in self._queues if (error := queue.listing_error)]
            if len(errors) == len(self._queues):
                if all(isinstance(error, Misconfigured) for error in errors):
                    raise errors[0]
                if not has_warned:
                    logger.warning("waiting for the server: %s", errors[0])
                has_warned = True
            self._touch_health_files()
            self._lifecycle.changed.block(0.02)

    def _wait_for_a_stop(self) -> None:
        limit = self._settings.max_memory
        every = 0.2 if limit else TOUCH_EVERY if self._host.health_dir else None
        while not self._lifecycle.is_stopping:
            self._touch_health_files()
            self._lifecycle.changed.block(every)
            if limit and self.slots.finished and (used := self._memory()) > limit:
                self._lifecycle.retire(f"it uses {used >> 20:,} MiB of memory")

    def _touch_health_files(self) -> None:
        now, slots = time.monotonic(), self.slots
        is_stuck = self.coroutines.is_blocked(now) or len(slots.stuck) >= slots.concurrency
        if self._host.health_dir and not is_stuck:
            touch_files(
                self._host.health_dir, self._queues, silence(self._queues, now, self._began)
            )

    def _stop_if_done(self) -> None:
        """On a fetcher's thread, after each turn."""
        if self._prefetch.quota <= 0 or self._is_spent:
            self._dispatcher.flush(now := time.monotonic(), everything=True)
            self._is_spent = True
            is_quiet = all(now > queue.busy_at + _WAITING_FOR for queue in self._queues)
            if is_quiet and 0 < len(self.slots.lent) >= sum(len(q.held) for q in self._queues):
                self._prefetch.allow_one()  # Its last jobs may be waiting for one that is pending.
            # Were every life shorter than the wait before reaping, none would ever reap.
            if not any(queue.held or queue.reap_due for queue in self._queues):
                self._lifecycle.retire(f"it has run {self._settings.max_jobs:,} jobs")
        elif self._settings.burst and not self._lifecycle.is_stopping and self._is_drained():
            if error := next((q.listing_error for q in self._queues if not q.was_listed), None):
                self._lifecycle.fail(error, hurry=False)
            self._lifecycle.stop()

    def _is_drained(self) -> bool:
        """Each queue must be found empty after the last job or message, which may make more."""
        now = time.monotonic()
        is_early = now < self._began + _FIRST_CONTACT
        queues = [
            queue
            for queue in self._queues
            if queue.was_listed
            or not queue.listing_error
            or (is_early and isinstance(queue.listing_error, Unavailable))
        ]
        if any(queue.more for queue in queues):
            return False
        self._dispatcher.flush(now, everything=True)
        if any(q.held or q.reap_due for q in queues) or any(b.is_busy for b in self._backlogs):
            return False
        times = [max(queue.busy_at, queue.due_back_at) for queue in queues]
        busy_at = max(*times, *(backlog.delivered_at for backlog in self._backlogs))
        if not all(outbox.is_drained(busy_at) for outbox in self._outboxes):
            return False
        busy_at = max([busy_at, *(outbox.drained_at for outbox in self._outboxes)])
        unchecked = [queue for queue in queues if queue.empty_at <= busy_at]
        for queue in unchecked if now > busy_at else ():
            queue.recheck()
        return not unchecked

    def _memory(self) -> int:
        return int(psutil.Process().memory_info().rss) + self._launcher.memory()

    def _report(self) -> dict[str, object]:
        """What `inspection.WorkerInfo` reads."""
        now, slots = time.monotonic(), self.slots
        running = slots.running.copy()
        started = max((min(run.started, now) for run in running), default=now)
        return {
            "host": socket.gethostname(),
            "pid": os.getpid(),
            "started": self._started,
            "concurrency": slots.concurrency,
            "running": len(running),
            "finished": slots.finished,
            "stuck": len(slots.stuck),
            "memory": self._memory(),
            "loop_blocked": self.coroutines.is_blocked(now),
            "full_for": 0 if slots.free else now - started,
            "jobs": longest_running(running, now),
            "outboxes": [report for each in self._outboxes if (report := each.report())],
            **claim_health(self._queues, now, self._began),
        }

    def _shut_down(self) -> None:
        """Claiming has stopped already.

        1. Unstarted jobs go back at once, as other workers can run them now.
        2. Running jobs get the grace.
        3. The rest are told to stop, get a moment to clean up, and go back with no retry spent.
        4. The last outcomes are settled, if the server answers.
        """
        slots, lifecycle, grace = self.slots, self._lifecycle, self._settings.grace
        for fetcher in self._fetchers:
            fetcher.stop_waiting()
        if count := len(slots.running):
            logger.info("stopping; the running jobs (%d) have %g s to finish", count, grace)
        _wait(grace, lambda: self._is_quiet() or lifecycle.is_hurried)
        for run in slots.running.copy():
            slots.tell_to_stop(run, Stop.SHUTDOWN)
        _wait(0.2 if lifecycle.is_hurried else _CLEAN_UP, self._is_quiet)
        for run in slots.running.copy():
            run.stop = run.stop or Stop.SHUTDOWN
            self._timeouts.give_up_on(run)
        self._timeouts.close()
        _wait(LAST_SETTLING, lambda: self._is_quiet() and self._is_settled())
        if unsettled := sum(len(queue.held) for queue in self._queues):
            for fetcher in self._fetchers:
                fetcher.leave_outcomes()
            text = "%d jobs are unsettled, and may run again when their leases end"
            logger.warning(text, unsettled)
        for heartbeat in self._heartbeats:
            heartbeat.leaving.set()
        for executor in self._on_threads:
            executor.close()
        self._launcher.close()
        # A silent server must not hold up the exit.
        _wait(0 if unsettled else 1, lambda: not any(t.is_alive() for t in self._heartbeat_threads))

    def _is_quiet(self) -> bool:
        """Also gives back whatever has not started."""
        slots = self.slots
        self._dispatcher.release()
        for executor in (self.coroutines, *self._on_threads):
            slots.release(executor.inbox)
        is_idle = len(slots.free) + len(slots.stuck) >= slots.concurrency
        return is_idle and not (slots.running or slots.ready)

    def _is_settled(self) -> bool:
        parts: list[Any] = [*self._fetchers, *self._backlogs]
        return not any(part.is_busy for part in parts) and not any(q.held for q in self._queues)


def _wait(seconds: float, is_done: Callable[[], bool]) -> None:
    deadline = time.monotonic() + seconds
    while not is_done() and time.monotonic() < deadline:
        time.sleep(0.002)
