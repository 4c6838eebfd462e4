"""Starting, hearing from and ending the child processes that run jobs."""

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
from collections.abc import Callable
from typing import Any

import psutil

from echomq.forks import keep_from_children
from echomq.tasks.app import App
from echomq.worker import logs
from echomq.worker.environment import Environment, require_unix
from echomq.worker.executors import child
from echomq.worker.executors.proxy import Proxy
from echomq.worker.executors.series import SideChannel
from echomq.worker.lifecycle import Lifecycle

START_LIMIT = 30.0  # For a child to be ready, not counting the time for which it computes.
_LOOK_EVERY = 0.25

# Starting a process also reaps any that have ended, and then a `join` beside it gets no exit code.
_starting = threading.Lock()


def _importable(app: App) -> list[tuple[str, str]]:
    """The modules that hold the app, with its name in each, and then those that hold its tasks."""
    modules = {
        name: dict(vars(module))
        for name, module in dict(sys.modules).items()
        if getattr(module, "__dict__", {}).get("__file__")
    }
    homes = [(name, key) for name in modules for key, item in modules[name].items() if item is app]
    tasks = [task.function for task in app.tasks.values()]
    declaring = {task.__module__ for task in tasks if not is_local_function(task)} & modules.keys()
    return homes and homes + [(name, "") for name in sorted(declaring)]


def is_local_function(function: object) -> bool:
    """Whether no import would make it again."""
    return "<locals>" in getattr(function, "__qualname__", "")


class Child:
    """One job process. Only the thread that has taken it may do more than `kill` it."""

    def __init__(self, process: Any, pipe: Any, side: SideChannel, start_limit: float) -> None:
        self.side = side
        self.process, self._pipe, self._start_limit = process, pipe, start_limit
        self.is_ready = False  # It has imported the app and run its hooks.
        self.is_reaped = False
        self.idle_since = self._waited = 0.0
        self.jobs = 0  # How many it has run.
        # The pipe's own `poll` and `send` make a selector and a pickler for every call.
        self._poller = select.poll()
        self._poller.register(pipe, select.POLLIN)

    def send(self, message: Any) -> None:
        self._pipe.send_bytes(pickle.dumps(message))

    def poll(self, timeout: float) -> bool:
        """Wait for a message, or for the end of the pipe."""
        return bool(self._poller.poll(timeout * 1000))

    def receive(self) -> Any:
        """A grandchild may hold the pipe open, so the process is watched too."""
        while not self.poll(_LOOK_EVERY):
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
        return self.poll(timeout)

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
        self.side.close()
        self.is_reaped = True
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
        self._children: list[Child] = []

    def start(self, is_local: bool) -> Child:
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
            side = SideChannel()
            given = far_end, side.far_ends, proxy, load or self._app, self._queues
            settings = logs.configured, environment
            process = context.Process(target=child.serve, args=(*given, *settings))
            with far_end, environment.starting_child():
                process.start()
            side.note_started()
            alive = [each for each in self._children if each.process.exitcode is None]
            self._children = [*alive, Child(process, pipe, side, self._start_limit)]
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
