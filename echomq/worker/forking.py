"""A child that a handler forks: it has a copy of the worker, which must never run."""

from __future__ import annotations

import os
import sys
import threading
import traceback
from typing import NoReturn, TypeVar

from echomq.backends.base import Backend, running
from echomq.backends.memory import Broker
from echomq.errors import Misconfigured
from echomq.model import Command
from echomq.queue import Bus
from echomq.styles import Style, ThreadEvent, running_loop
from echomq.worker import logs
from echomq.worker.run import Run, ServedQueue

R = TypeVar("R")

_forking = threading.local()


def exit_child(error: BaseException | None) -> NoReturn:
    """End the child as a program ends when its last line returns, or raises `error`."""
    code: object = 1
    try:
        if error is None or isinstance(error, SystemExit):
            code = 0 if error is None or error.code is None else error.code
            if not isinstance(code, int):
                print(code, file=sys.stderr)
        else:
            traceback.print_exception(error)
        logs.flush_output()
    finally:
        os._exit(code & 255 if isinstance(code, int) else 1)


def refuse_to_await() -> NoReturn:
    """End a child that has gone back to the event loop, where it would run the parent's jobs."""
    exit_child(RuntimeError("a forked child cannot await on the worker's event loop"))


class _ParentsMemory(Backend):
    """Stands for `memory://` in a child, where writes to its copy would be lost in silence."""

    async def send(
        self, style: Style, queue: str, command: Command[R], fail_fast: bool = False
    ) -> R:
        raise Misconfigured(
            "memory:// lives in the process that this one was forked from: use a server's URL, "
            'or declare the task with executor="process", whose forks can reach it'
        )


def _before() -> None:
    if running.get(None):
        _forking.loop = running_loop()
        logs.flush_output()  # Or both processes would write what is pending.


def _in_child() -> None:
    run = running.get(None)
    if not isinstance(run, Run):
        return
    run.is_forked = True
    # This is now the main thread. As a daemon, it would make daemons of the threads that it starts.
    vars(threading.current_thread())["_daemonic"] = False
    if _forking.loop:  # For a task that the handler made, which does not end in the handler.
        _forking.loop.call_soon(refuse_to_await)
    if isinstance(run.queue.backend, Broker):
        run.task.app.use(Bus(_ParentsMemory()))
        run.source = ServedQueue(run.task.app.queue(run.queue.name), ThreadEvent())


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_before, after_in_child=_in_child)
