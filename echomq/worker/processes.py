"""The executor that runs jobs in reusable child processes, which can be killed."""

from __future__ import annotations

import contextlib
import functools
import multiprocessing
import os
import pickle
import select
import signal
import sys
import threading
import time
from collections.abc import Callable
from typing import Any

from echomq.errors import EchoMQError
from echomq.forks import keep_from_children
from echomq.tasks.app import App
from echomq.tasks.context import Stop
from echomq.tasks.retries import Fail
from echomq.worker import child, logs
from echomq.worker.environment import Environment, require_unix
from echomq.worker.relay import Relay
from echomq.worker.run import Run
from echomq.worker.slots import Slots
from echomq.worker.threads import Threads
from echomq.worker.verdicts import SUSPECT, judge

_EXIT_PATIENCE = 2.0

# Starting a process also reaps any that have ended, and then a `join` beside it gets no exit code.
_starting = threading.Lock()


class ProcessDied(EchoMQError):
    """The process that was running the job ended."""


def _importable(app: App) -> list[tuple[str, str]]:
    """The modules that hold the app, with its name in each, and then those that hold its tasks."""
    modules = {
        name: vars(module).copy()
        for name, module in sys.modules.copy().items()
        if getattr(module, "__dict__", {}).get("__file__")
    }
    homes = [(name, key) for name in modules for key, item in modules[name].items() if item is app]
    tasks = [task.function for task in app.tasks.values()]
    declaring = {task.__module__ for task in tasks if not _is_local(task)} & modules.keys()
    return homes and homes + [(name, "") for name in sorted(declaring)]


def _is_local(function: object) -> bool:
    return "<locals>" in getattr(function, "__qualname__", "")


class _Child:
    def __init__(
        self, app: App, load: Callable[[], App] | None, relay: Relay, environment: Environment
    ) -> None:
        # Only a fork can take along an app that no import would make again.
        context: Any = multiprocessing.get_context("spawn" if load else "fork")
        self.pipe, far_end = context.Pipe()
        keep_from_children(self.pipe, self.pipe.fileno())
        arguments = far_end, relay.address, load or app, logs.configured, environment
        self.process = context.Process(target=child.serve, args=arguments)
        with environment.starting_child():
            self.process.start()
        far_end.close()
        self.is_ready = False  # It has imported the app and run its hooks.
        # The pipe's own `poll` and `send` make a selector and a pickler for every call.
        self._poller = select.poll()
        self._poller.register(self.pipe, select.POLLIN)

    def send(self, message: Any) -> None:
        self.pipe.send_bytes(pickle.dumps(message))

    def kill(self) -> None:
        """With whatever its job started."""
        with contextlib.suppress(OSError):
            os.killpg(self.process.pid, signal.SIGKILL)
        self.process.kill()

    def receive(self) -> Any:
        """A grandchild may hold the pipe open, so the process is watched too."""
        while not self._poller.poll(250):
            if not self.process.is_alive():
                raise EOFError
        return self.pipe.recv()

    def bury(self, patience: float = 0) -> str:
        self.process.join(patience)
        self.kill()
        with _starting:
            self.process.join()
        self.pipe.close()
        code = self.process.exitcode or 0  # None if the application has reaped it.
        return (
            f"was killed by {signal.strsignal(-code)}" if code < 0 else f"exited with code {code}"
        )


class Processes(Threads):
    """Each running job has a thread here, which waits on its child."""

    def __init__(self, slots: Slots, app: App, load: Callable[[], App] | None) -> None:
        super().__init__(slots)
        self._app, self._load = app, load
        self._idle: dict[bool, list[_Child]] = {True: [], False: []}  # By whether it was forked.
        self._environment = Environment.capture()  # Before any job can change it.
        self._relay: Relay | None = None

    def _take(self, local: bool) -> _Child:
        while True:
            try:
                idle = self._idle[local].pop()
            except IndexError:
                break
            if idle.process.is_alive():
                return idle
            idle.bury()
        with _starting:
            load = self._load
            if not (load or local) and (homes := _importable(self._app)):
                load = functools.partial(child.load, homes)
            self._relay = self._relay or Relay(self._app.bus.backend)
            return _Child(self._app, load, self._relay, self._environment)

    def execute(self, run: Run) -> None:
        members, local = run.members or [run], _is_local(run.task.function)
        run.started = float("inf")  # Starting a child is not the job's time.
        try:
            require_unix("a job in a child process")
            process = self._take(local)
            run.interrupt = process.kill
            failure = self._converse(run, process)
        except (OSError, EchoMQError) as error:
            failure = error
        run.started, run.interrupt = min(run.started, time.monotonic()), None
        if failure and not run.stop:
            for member in members:
                member.nack = judge(member, failure)
        elif not failure and (run.stop or self._closed):
            process.bury()
        elif not failure:
            self._idle[local].append(process)

    def _converse(self, run: Run, process: _Child) -> Exception | None:
        members = run.members or [run]
        if process.is_ready:
            run.started = time.monotonic()
        try:
            process.send((run.task.name, run.queue.name, [member.job for member in members]))
            while not run.stop:
                kind, *body = process.receive()
                if kind == "ready":
                    run.started, process.is_ready = time.monotonic(), True
                elif kind == "broken":
                    process.bury(_EXIT_PATIENCE)
                    return ProcessDied(f"its process could not start: {body[0]}")
                else:
                    for member, outcome in zip(members, body, strict=True):
                        member.result, member.nack = outcome
                    return None
        except (EOFError, OSError):
            pass
        ending, started = process.bury(0 if run.stop else 1), process.is_ready
        if not started and process.process.exitcode in (-signal.SIGTERM, -signal.SIGINT):
            run.stop = run.stop or Stop.SHUTDOWN  # It was still in the worker's process group.
        if started and run.job.lost >= SUSPECT:
            return Fail(f"it lost {run.job.lost} workers, and then its own process {ending}")
        return ProcessDied(f"its process {ending}")

    def close(self) -> None:
        """Idle children are given a moment for their shutdown hooks."""
        children = [*self._idle[True], *self._idle[False]]
        self._idle, deadline = {True: [], False: []}, time.monotonic() + _EXIT_PATIENCE
        for process in children:
            with contextlib.suppress(OSError):
                process.send(None)
        for process in children:
            process.bury(max(deadline - time.monotonic(), 0))
        if self._relay:
            self._relay.close()
        super().close()
