"""The far side of `processes`: a child that runs the jobs it is sent."""

from __future__ import annotations

import asyncio
import contextvars
import importlib
import inspect
import math
import os
import pickle
import signal
import socket
import threading
import time
from collections.abc import Callable, Coroutine, Sequence
from multiprocessing.connection import Connection
from typing import Any

from echomq.errors import InvalidInput
from echomq.forks import keep_from_children
from echomq.model import Channel, Job
from echomq.queue import Bus, headroom
from echomq.queue.watching import Key
from echomq.styles import ASYNCIO, BLOCKING, Style, ThreadEvent, block
from echomq.tasks import hooks
from echomq.tasks.app import App
from echomq.worker import logs, signals
from echomq.worker.backpressure import JobWait
from echomq.worker.environment import Environment
from echomq.worker.execution import perform, run_hooks
from echomq.worker.executors.proxy import ProxyBackend
from echomq.worker.executors.series import FarSide
from echomq.worker.job_logs import watch_records
from echomq.worker.lifecycle import when_parent_dies
from echomq.worker.logs import logger
from echomq.worker.run import Executor, Run, ServedQueue


def serve(
    pipe: Connection[Any, Any],
    side: tuple[Connection[Any, Any], Connection[Any, Any]],
    proxy: tuple[socket.socket, str, bool],
    source: App | Callable[[], App],
    queues: list[str],
    log_settings: tuple[str | None, bool] | None,
    environment: Environment,
) -> None:
    # In a group of its own, it is spared the worker's signals and can be killed with its children.
    os.setpgid(0, 0)
    when_parent_dies(_die)
    for end in (pipe, *side):
        os.set_inheritable(end.fileno(), False)
        keep_from_children(end, end.fileno())
    logs.unbuffer_output(whole_lines=False)
    # A service manager signals every process, but the worker decides when this one ends.
    with signals.handling(lambda *_: None, *signals.STOP_SIGNALS), asyncio.Runner() as runner:
        executor = _InChild(pipe, FarSide(*side), runner)
        try:
            with environment.loading_app():
                app = source if isinstance(source, App) else source()
            if log_settings:
                logs.configure(*log_settings)
            watch_records()
            app.use(Bus(ProxyBackend(*proxy)))
            with logs.left_to_the_app():
                runner.run(run_hooks(hooks.for_queues(app.startup_hooks, queues)))
        except Exception as error:
            logger.exception("a process for jobs could not start")
            return executor.tell("broken", f"{type(error).__name__}: {error}")
        signals.reinstall()
        headroom.only_jobs_write()
        executor.tell("ready")
        while request := executor.receive():
            if not executor.run(app, *request):
                return None
        runner.run(run_hooks(hooks.for_queues(reversed(app.shutdown_hooks), queues)))
        executor.tell("closed")


def _die() -> None:
    """For when the worker has gone. Whatever the job started goes too."""
    os.killpg(0, signal.SIGKILL)


def load(homes: list[tuple[str, str]]) -> App:
    for app in [getattr(importlib.import_module(name), attr, None) for name, attr in homes]:
        if isinstance(app, App):
            return app
    raise InvalidInput(f"importing {homes[0][0]} does not make the app; make it at the top level")


class _InChild(Executor):
    """Runs one job at a time on the main thread, and leaves slots to the worker."""

    job_wait = JobWait

    def __init__(self, pipe: Connection[Any, Any], side: FarSide, runner: asyncio.Runner) -> None:
        self._pipe, self._side, self._runner = pipe, side, runner
        self._sources: dict[str, ServedQueue] = {}
        self._sending = threading.RLock()  # A job's own threads may wait for results, emit or log.
        self._has_told = False  # Since the last request. Under `_sending`.

    def tell(self, *message: object) -> None:
        with self._sending:
            self._has_told = True
            try:
                self._pipe.send_bytes(pickle.dumps(message))
            except ConnectionError:
                _die()

    def receive(self) -> Any:
        try:
            return self._pipe.recv()
        except (EOFError, OSError) as error:
            # The end of the pipe in mid-message is a bare `OSError`.
            if type(error) in (EOFError, ConnectionResetError, OSError):
                _die()
            raise

    def run(
        self, app: App, queue: str, names: list[str], jobs: list[Job], granted_at: list[int]
    ) -> bool:
        """A job, a series with a name for each job, or a batch. False if a task is not declared."""
        if not (source := self._sources.get(queue)):
            source = self._sources[queue] = ServedQueue(app.queue(queue), ThreadEvent())
        self._has_told, task, is_async = False, None, False
        for number, name in enumerate(names, 1):
            if task is None or task.name != name:
                if (task := app.tasks.get(name)) is None:
                    self.tell("broken", f"importing the app does not declare {name}")
                    return False
                is_async = inspect.iscoroutinefunction(task.function)
            began = time.monotonic()
            if task.batch:
                run = Run.of_batch([Run(job, task, source, self, began) for job in jobs], 0)
            else:
                run = Run(jobs[number - 1], task, source, self, began)
                run.granted_at = granted_at[number - 1]
            if is_async:
                self._runner.run(perform(run, ASYNCIO), context=contextvars.Context())
            else:
                contextvars.Context().run(block, perform(run, BLOCKING))
            with self._sending:
                run.ended, is_last = True, self._has_told or number == len(names)
            logs.flush_output()
            took = time.monotonic() - began
            if is_last or not self._side.move_on(took, run):
                break
        outcomes = ((each.result, each.nack, each.records_used) for each in run.members or (run,))
        self.tell("done", took, *outcomes)
        return True

    def wake(self) -> None:
        """It has no inbox."""

    def run_coroutine(self, run: Run, coroutine: Coroutine[Any, Any, Any]) -> Any:
        return self._runner.run(coroutine, context=contextvars.copy_context())

    def wait_on_loop(self, coroutine: Coroutine[Any, Any, Any]) -> Any:
        return self._runner.run(coroutine)

    async def lend_slot(self, run: Run, style: Style, keys: Sequence[Key]) -> bool:
        with self._sending:
            if run.ended:  # The answer would never come.
                return False
            self.tell("lend", keys)
            return bool(self.receive())

    async def reclaim_slot(self, run: Run, style: Style) -> None:
        self.tell("reclaim")

    def extend_timeout(self, run: Run, seconds: float) -> None:
        self.tell("extend", seconds, run.stalled_at < math.inf)

    def append(self, run: Run, channel: Channel, entry: bytes) -> bool:
        """The worker has the buffers, so entries outlive this process. A full pipe holds it up."""
        with self._sending:
            run.lease()  # Or the entry could be taken for the next job's.
            self.tell("append", channel.value, entry)
        return False

    async def flush(self, run: Run, style: Style, down_to: int = 0) -> None:
        with self._sending:
            run.lease()
            self.tell("flush", run.is_closing)
            if error := self.receive():
                raise error
