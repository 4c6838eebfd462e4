"""The executors that run jobs in reusable child processes, which can be killed."""

from __future__ import annotations

import contextlib
import functools
import math
import multiprocessing
import os
import pickle
import random
import select
import signal
import sys
import threading
import time
from collections.abc import Callable
from typing import Any

import psutil

from echomq.errors import EchoMQError
from echomq.forks import keep_from_children
from echomq.model import Channel, Ending, NackKind
from echomq.model.job import SECOND
from echomq.styles import BLOCKING, ThreadEvent, block
from echomq.tasks.app import App
from echomq.tasks.context import Stop
from echomq.tasks.retries import Fail
from echomq.worker import logs
from echomq.worker.appends import BUFFER_BYTES
from echomq.worker.environment import Environment, require_unix
from echomq.worker.execution import close_buffers
from echomq.worker.executors import child
from echomq.worker.executors.coroutines import Coroutines
from echomq.worker.executors.proxy import Proxy
from echomq.worker.executors.threads import Threads
from echomq.worker.lifecycle import CANNOT_START, Lifecycle
from echomq.worker.logs import logger
from echomq.worker.retries import SUSPECT, classify
from echomq.worker.run import Run

START_LIMIT = 30.0  # For a child to be ready, not counting the time for which it computes.
MOST_ISOLATED = 4

_EXIT_TIMEOUT = 2.0
_HOOKS_TIMEOUT = 10.0  # For the shutdown hooks of a child that is being replaced.
_LOOK_EVERY = 0.25
_MOST_LOST_HERE = 5  # With no child to run it in, a job is dead once it has lost this many leases.

# Starting a process also reaps any that have ended, and then a `join` beside it gets no exit code.
_starting = threading.Lock()


class ProcessDied(EchoMQError):
    """The process that was running the job ended, or could not start."""


def _importable(app: App) -> list[tuple[str, str]]:
    """The modules that hold the app, with its name in each, and then those that hold its tasks."""
    modules = {
        name: dict(vars(module))
        for name, module in dict(sys.modules).items()
        if getattr(module, "__dict__", {}).get("__file__")
    }
    homes = [(name, key) for name in modules for key, item in modules[name].items() if item is app]
    tasks = [task.function for task in app.tasks.values()]
    declaring = {task.__module__ for task in tasks if not _is_local(task)} & modules.keys()
    return homes and homes + [(name, "") for name in sorted(declaring)]


def _is_local(function: object) -> bool:
    return "<locals>" in getattr(function, "__qualname__", "")


class _Child:
    def __init__(self, process: Any, pipe: Any, start_limit: float) -> None:
        self.process, self._pipe, self._start_limit = process, pipe, start_limit
        self.is_ready = False  # It has imported the app and run its hooks.
        self.idle_since = self._waited = 0.0
        self.jobs = 0  # How many it has run.
        # The pipe's own `poll` and `send` make a selector and a pickler for every call.
        self._poller = select.poll()
        self._poller.register(pipe, select.POLLIN)

    def send(self, message: Any) -> None:
        self._pipe.send_bytes(pickle.dumps(message))

    def receive(self) -> Any:
        """A grandchild may hold the pipe open, so the process is watched too."""
        while not self._poller.poll(_LOOK_EVERY * 1000):
            if not self.process.is_alive():
                raise EOFError
            if not self.is_ready and self._is_late():
                return "broken", f"it was not ready after {self._waited:.0f} s; a hook may hang"
        return self._pipe.recv()

    def _is_late(self) -> bool:
        """Many children that import at once are slow, so computing counts for a tenth."""
        with contextlib.suppress(psutil.Error):
            is_asleep = psutil.Process(self.process.pid).status() == psutil.STATUS_SLEEPING
            self._waited += _LOOK_EVERY * (1 if is_asleep else 0.1)
        return self._waited >= self._start_limit

    def run_shutdown_hooks(self, timeout: float) -> bool:
        """False if they have not ended in time."""
        with contextlib.suppress(OSError):
            self.send(None)
        return bool(self._poller.poll(timeout * 1000))

    def kill(self) -> None:
        """With whatever its job started."""
        with contextlib.suppress(OSError):
            os.killpg(self.process.pid, signal.SIGKILL)
        self.process.kill()

    def reap(self, timeout: float = 0) -> str:
        """Gives how it ended."""
        self.process.join(timeout)
        self.kill()
        with _starting:
            self.process.join()
        self._pipe.close()
        code = self.process.exitcode or 0  # None if the application has reaped it.
        if code < 0:
            return f"was killed by signal {-code} ({signal.strsignal(-code)})"
        return f"exited with code {code}"


class Launcher:
    """Starts a worker's children. Its state is under `_starting`."""

    def __init__(
        self,
        app: App,
        load: Callable[[], App] | None,
        queues: list[str],
        hook_time: float,
        lifecycle: Lifecycle,
    ) -> None:
        self._app, self._load, self._queues, self._lifecycle = app, load, queues, lifecycle
        self._start_limit = START_LIMIT + 3 * hook_time
        self._environment = Environment.capture()  # Before any job can change it.
        self._proxy: Proxy | None = None
        self._children: list[_Child] = []

    def start(self, is_local: bool) -> _Child:
        require_unix("a job in a child process")
        with _starting:
            load, environment = self._load, self._environment
            if not (load or is_local) and (homes := _importable(self._app)):
                load = functools.partial(child.load, homes)
            self._proxy = self._proxy or Proxy(self._app.bus.backend, self._lifecycle)
            # Only a fork can take along an app that no import would make again.
            context: Any = multiprocessing.get_context("spawn" if load else "fork")
            pipe, far_end = context.Pipe()
            keep_from_children(pipe, pipe.fileno())
            backend = self._app.bus.backend
            proxy = self._proxy.address, backend.address, backend.is_private
            given = far_end, proxy, load or self._app, self._queues
            settings = logs.configured, environment
            process = context.Process(target=child.serve, args=(*given, *settings))
            with far_end, environment.starting_child():
                process.start()
            alive = [each for each in self._children if each.process.exitcode is None]
            self._children = [*alive, _Child(process, pipe, self._start_limit)]
            return self._children[-1]

    def memory(self) -> int:
        """The children's resident bytes."""
        total = 0
        for each in self._children:
            with contextlib.suppress(psutil.Error):
                total += psutil.Process(each.process.pid).memory_info().rss
        return total

    def close(self) -> None:
        if self._proxy:
            self._proxy.close()


class Processes(Threads):
    """Each running job has a thread here, which waits on its child."""

    idle_for = 300.0
    most_lent = 16

    def __init__(
        self, coroutines: Coroutines, launcher: Launcher, max_jobs_per_child: int | None = None
    ) -> None:
        super().__init__(coroutines)
        self._launcher, self._max_jobs = launcher, max_jobs_per_child or math.inf
        # By whether they were forked. Whoever pops a child owns it.
        self._idle: dict[bool, list[_Child]] = {True: [], False: []}
        # Each is set when a child has been replaced. Whoever pops one waits for that.
        self._replacing: dict[bool, list[threading.Event]] = {True: [], False: []}
        self._spent: set[_Child] = set()  # Those that are running their shutdown hooks.

    def execute(self, run: Run) -> None:
        self._fail(run, self._run_in_child(run)[0])

    def _fail(self, run: Run, error: Exception | None) -> None:
        if error and not run.stop:
            for member in run.members or (run,):
                member.nack = classify(member, error)

    def _run_in_child(self, run: Run) -> tuple[Exception | None, bool]:
        """Gives what went wrong with the child, if anything, and whether it had been ready."""
        is_local = _is_local(run.task.function)
        run.started = math.inf  # Starting a child is not the job's time.
        try:
            process = self._take(is_local)
        except (OSError, EchoMQError, *CANNOT_START) as error:
            run.started = time.monotonic()
            return ProcessDied(f"its process could not start: {error}"), False
        run.interrupt = process.kill
        failure = self._send_and_wait(run, process)
        run.started, run.interrupt = min(run.started, time.monotonic()), None
        process.jobs += len(run.members) or 1
        if not failure and (run.stop or self.is_closed):
            process.reap()
        elif not failure and process.jobs >= self._max_jobs:
            self._recycle(process, is_local)
        elif not failure:
            process.idle_since = time.monotonic()
            self._idle[is_local].append(process)
        if run.buffers:
            block(close_buffers(run, BLOCKING))
        return failure, process.is_ready

    def _take(self, is_local: bool) -> _Child:
        while True:
            with contextlib.suppress(IndexError):
                while not (idle := self._idle[is_local].pop()).process.is_alive():
                    idle.reap()
                return idle
            with contextlib.suppress(IndexError):
                self._replacing[is_local].pop(0).wait()
                continue
            if not self._idle[is_local]:  # Else one has just been replaced.
                return self._launcher.start(is_local)

    def _recycle(self, spent: _Child, is_local: bool) -> None:
        """On another thread, so that the outcome of its last job does not wait."""
        self._spent.add(spent)
        self._replacing[is_local].append(replaced := threading.Event())
        with contextlib.suppress(*CANNOT_START):
            self.lifecycle.start_thread("recycle", self._replace, spent, is_local, replaced)
            return
        self._replace(spent, is_local, replaced)  # Not in an `except`, which a fork would inherit.

    def _replace(self, spent: _Child, is_local: bool, replaced: threading.Event) -> None:
        """The new child starts once the old one has gone, as it may need its memory or its port."""
        try:
            if not (has_closed := spent.run_shutdown_hooks(_HOOKS_TIMEOUT)):
                text = "a job process is killed, as its shutdown hooks have taken %g s"
                logger.warning(text, _HOOKS_TIMEOUT)
            spent.reap(_EXIT_TIMEOUT * has_closed)
            if not self.lifecycle.is_stopping:
                # If it cannot start, the next job tries again and reports why.
                with contextlib.suppress(OSError, EchoMQError, *CANNOT_START):
                    fresh = self._launcher.start(is_local)
                    fresh.idle_since = time.monotonic()
                    self._idle[is_local].append(fresh)
        finally:
            self._spent.discard(spent)
            with contextlib.suppress(ValueError):
                self._replacing[is_local].remove(replaced)
            replaced.set()

    def _send_and_wait(self, run: Run, process: _Child) -> Exception | None:
        members = [member for member in run.members if not member.stop] or [run]
        request = run.task.name, run.queue.name, [member.job for member in members]
        with contextlib.suppress(EOFError, OSError):
            if process.is_ready and not run.stop:
                run.started = time.monotonic()
                process.send(request)
            while not run.stop:
                kind, *body = process.receive()
                if kind == "ready":
                    run.started, process.is_ready = time.monotonic(), True
                    process.send(request)
                elif kind == "lend":
                    process.send(block(self.lend_slot(run, BLOCKING, *body)))
                elif kind == "reclaim":
                    self.slots.reclaim(run, ThreadEvent())
                elif kind == "extend":
                    seconds, is_server_full = body
                    self.extend_timeout(run, seconds)
                    # With no slot free, nothing might make room.
                    if is_server_full and run not in self.slots.lent:
                        run.stop = Stop.SHUTDOWN
                elif kind == "append":
                    self._append_for_child(run, Channel(body[0]), body[1])
                elif kind == "flush":
                    run.is_closing |= body[0]
                    process.send(self._flush_for_child(run))
                elif kind == "broken":
                    process.is_ready = False
                    process.reap(_EXIT_TIMEOUT)
                    return ProcessDied(f"its process could not start: {body[0]}")
                else:
                    for member, outcome in zip(members, body, strict=True):
                        member.result, member.nack = outcome
                    return None
        ending = process.reap(0 if run.stop else 1)
        if not process.is_ready and process.process.exitcode in (-signal.SIGTERM, -signal.SIGINT):
            run.stop = run.stop or Stop.SHUTDOWN  # It was still in the worker's process group.
        if process.is_ready and run.job.lost >= SUSPECT:
            return Fail(f"it lost {run.job.lost} workers, and then its own process {ending}")
        return ProcessDied(f"its process {ending}")

    def _append_for_child(self, run: Run, channel: Channel, entry: bytes) -> None:
        with contextlib.suppress(EchoMQError):  # The buffer keeps it, for the next flush.
            if self.append(run, channel, entry):
                block(self.flush(run, BLOCKING, BUFFER_BYTES))

    def _flush_for_child(self, run: Run) -> EchoMQError | None:
        try:
            block(self.flush(run, BLOCKING))
        except EchoMQError as error:
            return error
        return None

    def on_idle(self) -> None:
        self._end_children(time.monotonic() - self.idle_for)

    def _end_children(self, idle_before: float) -> None:
        """Each is given a moment for its shutdown hooks."""
        leaving = []
        for idle in self._idle.values():
            for process in [each for each in idle if each.idle_since <= idle_before]:
                with contextlib.suppress(ValueError, OSError):  # A job has just taken it.
                    idle.remove(process)
                    leaving.append(process)
                    process.send(None)
        deadline = time.monotonic() + _EXIT_TIMEOUT
        for process in leaving:
            process.reap(max(deadline - time.monotonic(), 0))

    def close(self) -> None:
        super().close()
        deadline = time.monotonic() + _EXIT_TIMEOUT
        while self._spent and time.monotonic() < deadline:
            time.sleep(0.005)
        for spent in self._spent.copy():
            spent.kill()
        self._end_children(math.inf)


class Isolation(Processes):
    """For jobs whose workers keep dying. Most only shared a worker with the one that kills it.

    A few run at a time, each in a child. If children cannot start, as when a start-up hook binds a
    port, the jobs run in the worker itself: one at a time, so that a death is that job's alone.
    """

    idle_for = 5.0

    def __init__(self, coroutines: Coroutines, launcher: Launcher) -> None:
        super().__init__(coroutines, launcher)
        self._children = threading.Semaphore(MOST_ISOLATED)
        self._here = threading.Lock()  # Held by the job that runs in the worker.
        self._cannot_start = False

    def execute(self, run: Run) -> None:
        run.started = math.inf
        if not self._cannot_start and self._children.acquire(timeout=1):
            try:
                error, was_ready = self._run_in_child(run)
            finally:
                self._children.release()
            if was_ready or run.stop:
                return self._fail(run, error)
            self._cannot_start = True
            text = "%s %s has lost %d workers, and will run in this one, because %s"
            logger.warning(text, run.task.name, run.id, run.job.lost, error)
        if self._cannot_start and self._here.acquire(blocking=False):
            try:
                return self._run_here(run)
            finally:
                self._here.release()
        run.started, delay = time.monotonic(), random.uniform(0.1, 1)
        run.source.due_back_at = run.started + 1.1
        for member in run.members or (run,):
            member.nack = member.nack_as(NackKind.RELEASE, round(delay * SECOND), Ending.DEFERRED)

    def _run_here(self, run: Run) -> None:
        mine, deadline = {run, *run.members}, time.monotonic() + _EXIT_TIMEOUT
        while time.monotonic() < deadline and any(  # Until the others have been given back.
            other.executor is self for queue in self.slots.queues for other in queue.held - mine
        ):
            time.sleep(0.005)
        run.started = time.monotonic()
        if run.job.lost < _MOST_LOST_HERE:
            return Threads.execute(self, run)
        self._fail(run, Fail(f"it lost {run.job.lost} workers, and no child process can start"))
