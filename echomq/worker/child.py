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
import socket
from collections.abc import Callable, Coroutine
from multiprocessing.connection import Connection
from typing import Any

from echomq.errors import InvalidInput
from echomq.forks import keep_from_children
from echomq.model import Job
from echomq.queue import Bus
from echomq.styles import ASYNCIO, BLOCKING, block
from echomq.tasks.app import App
from echomq.worker import logs, output, signals
from echomq.worker.environment import Environment
from echomq.worker.execution import perform, run_hooks
from echomq.worker.orphans import when_parent_dies
from echomq.worker.relay import Relayed
from echomq.worker.run import Line, Run

logger = logging.getLogger("echomq.worker")


def serve(
    pipe: Connection[Any, Any],
    relay: socket.socket,
    source: App | Callable[[], App],
    log_settings: tuple[str | None, bool] | None,
    environment: Environment,
) -> None:
    # In a group of its own, it is spared the worker's signals and can be killed with its children.
    os.setpgid(0, 0)
    when_parent_dies(lambda: os.killpg(0, signal.SIGKILL))
    os.set_inheritable(pipe.fileno(), False)
    keep_from_children(pipe, pipe.fileno())
    output.unbuffer(whole_lines=False)
    # A service manager signals every process, but the worker decides when this one ends.
    with signals.handling(lambda *_: None, *signals.STOP_SIGNALS), asyncio.Runner() as runner:
        request = pipe.recv()
        try:
            with environment.loading_app():
                app = source if isinstance(source, App) else source()
            if log_settings:
                logs.configure(*log_settings)
            app.use(Bus(Relayed(relay)))
            with logs.left_to_the_app():
                runner.run(run_hooks(app.startup_hooks))
        except Exception as error:
            logger.exception("a process for jobs could not start")
            return pipe.send(("broken", f"{type(error).__name__}: {error}"))
        signals.reinstall()
        pipe.send(("ready",))
        while request:
            if request[0] not in app.tasks:
                return pipe.send(("broken", f"importing the app does not declare {request[0]}"))
            outcomes = _run(app, runner, *request)
            output.flush()
            pipe.send_bytes(pickle.dumps(("done", *outcomes)))
            request = pipe.recv()
        runner.run(run_hooks(reversed(app.shutdown_hooks)))


def load(homes: list[tuple[str, str]]) -> App:
    for app in [getattr(importlib.import_module(name), attr, None) for name, attr in homes]:
        if isinstance(app, App):
            return app
    raise InvalidInput(f"importing {homes[0][0]} does not make the app; make it at the top level")


def _run(app: App, runner: asyncio.Runner, name: str, queue: str, jobs: list[Job]) -> list[Any]:
    def on_loop(_: Run, coroutine: Coroutine[Any, Any, Any]) -> Any:
        return runner.run(coroutine, context=contextvars.copy_context())

    task, line = app.tasks[name], Line(app.queue(queue), on_loop)
    members = [Run(job, task, line, 0) for job in jobs]
    run = members[0]
    if task.batch:
        run = Run(jobs[0], task, line, 0)
        run.members = members
    if inspect.iscoroutinefunction(task.function):
        runner.run(perform(run, ASYNCIO), context=contextvars.Context())
    else:
        contextvars.Context().run(block, perform(run, BLOCKING))
    return [(member.result, member.nack) for member in members]
