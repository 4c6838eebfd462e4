"""The far side of `processes`: a child that runs the jobs it is sent."""

from __future__ import annotations

import asyncio
import contextvars
import importlib
import inspect
import logging
import os
import pickle
import signal
import threading
from collections.abc import Callable, Sequence
from multiprocessing.connection import Connection
from typing import Any, TypeVar

from echomq.backends.port import Backend, Listener
from echomq.errors import InvalidInput
from echomq.model import Command, Job
from echomq.queue import Bus
from echomq.styles import ASYNCIO, BLOCKING, Style, block
from echomq.tasks.app import App
from echomq.worker import logs
from echomq.worker.execution import perform, run_hooks
from echomq.worker.orphans import when_parent_dies
from echomq.worker.run import Line, Run

logger = logging.getLogger("echomq.worker")

R = TypeVar("R")

_POLL = 0.1


class Parent(Backend):
    """Commands go through the worker, so that the child shares its backend, whichever that is."""

    def __init__(self, pipe: Connection[Any, Any]) -> None:
        self._pipe = pipe
        self.lock = threading.Lock()  # Held between jobs, when the worker is not listening.
        self._listeners: list[Listener] = []

    async def send(self, style: Style, queue: str, command: Command[R], hurry: bool = False) -> R:
        with self.lock:
            self._pipe.send(("command", queue, command))
            reply, error = self._pipe.recv()
        if error:
            raise error
        return reply  # type: ignore[no-any-return]

    async def wait(self, style: Style, queues: Sequence[str], timeout: float) -> None:
        await style.sleep(min(timeout, _POLL))

    def listen(self, listener: Listener) -> None:
        """Nothing is pushed down the pipe, so listeners are told to look for themselves."""
        if listener not in self._listeners:
            self._listeners.append(listener)
            threading.Thread(target=self._prod, args=[listener], daemon=True).start()

    def _prod(self, listener: Listener) -> None:
        while True:
            block(BLOCKING.sleep(_POLL))
            listener.on_gap(None)

    async def shut(self, style: Style) -> None:
        """The connections are the worker's."""


def serve(
    pipe: Connection[Any, Any],
    source: App | Callable[[], App],
    log_settings: tuple[str, bool] | None,
) -> None:
    # In a group of its own, it is spared the worker's signals and can be killed with its children.
    os.setpgid(0, 0)
    # A service manager signals every process, but the worker decides when this one ends.
    _on_stop_signals(lambda *_: None)
    os.register_at_fork(after_in_child=lambda: _on_stop_signals(signal.SIG_DFL))
    when_parent_dies(lambda: os.killpg(0, signal.SIGKILL))
    parent, request = Parent(pipe), pipe.recv()
    with asyncio.Runner() as runner:
        try:
            app = source if isinstance(source, App) else source()
            if log_settings:
                logs.configure(*log_settings)
            app.use(Bus(parent))
            runner.run(run_hooks(app.startup_hooks))
        except Exception as error:
            logger.exception("a process for jobs could not start")
            return pipe.send(("broken", f"{type(error).__name__}: {error}"))
        pipe.send(("ready",))
        while request:
            if request[0] not in app.tasks:
                return pipe.send(("broken", f"importing the app does not declare {request[0]}"))
            outcomes = _run(app, runner, *request)
            with parent.lock:
                pipe.send_bytes(pickle.dumps(("done", *outcomes)))
                request = pipe.recv()
        runner.run(run_hooks(reversed(app.shutdown_hooks)))


def _on_stop_signals(handler: Any) -> None:
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, handler)


def load(homes: list[tuple[str, str]]) -> App:
    for app in [getattr(importlib.import_module(name), attr, None) for name, attr in homes]:
        if isinstance(app, App):
            return app
    raise InvalidInput(f"importing {homes[0][0]} does not make the app; make it at the top level")


def _run(app: App, runner: asyncio.Runner, name: str, queue: str, jobs: list[Job]) -> list[Any]:
    task, line = app.tasks[name], Line(app.queue(queue))
    members = [Run(job, task, line, 0) for job in jobs]
    run = members[0]
    if task.batch:
        run = Run(jobs[0], task, line, 0)
        run.members = members
    if inspect.iscoroutinefunction(task.function):
        runner.run(perform(run, ASYNCIO), context=contextvars.Context())
    else:
        contextvars.Context().run(block, perform(run, BLOCKING))
    return [(member.result, member.setback) for member in members]
