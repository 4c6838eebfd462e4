"""Running `MODULE:APP` as a worker process, alone or supervised."""

from __future__ import annotations

import functools
import gc
import importlib
import logging
import os
import signal
import sys
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NoReturn

import psutil

from echomq.backends.broker import Broker
from echomq.errors import EchoMQError, InvalidInput
from echomq.tasks.app import App
from echomq.wording import suggest
from echomq.worker import logs, supervisor
from echomq.worker.orphans import when_parent_dies
from echomq.worker.worker import Worker, WornOut

logger = logging.getLogger("echomq.worker")

_EXIT_WITHIN = 3.0  # After the last job: for shutdown hooks, and a loop that is still blocked.


def load_app(path: str) -> App:
    name, _, attribute = path.partition(":")
    if not all(part.isidentifier() for part in name.split(".")) or name.endswith(".py"):
        raise InvalidInput(f"{path!r} is not MODULE:APP; for `app` in tasks.py, give tasks:app")
    if os.getcwd() not in sys.path:
        sys.path.insert(0, os.getcwd())
    try:
        module = importlib.import_module(name)
    except ModuleNotFoundError as error:
        if not f"{name}.".startswith(f"{error.name}."):
            raise  # The module is there, and one of its own imports failed.
        raise InvalidInput(f"there is no module {name!r} in this folder or on the path") from None
    app = getattr(module, attribute or "app", None)
    if not isinstance(app, App):
        apps = [f"{name}:{key}" for key, value in vars(module).items() if isinstance(value, App)]
        hint = suggest(apps) or "; it defines none"
        raise InvalidInput(f"{name}:{attribute or 'app'} is not an echomq.App{hint}")
    return app


@dataclass(frozen=True)
class Launch:
    """`load` gives the app, and must pickle if there are several processes."""

    load: Callable[[], App]
    options: dict[str, Any] = field(default_factory=dict)  # For `Worker`.
    url: str | None = field(default=None, repr=False)
    processes: int | None = None
    burst: bool = False
    log_level: str = "info"
    log_json: bool = False

    def run(self) -> int:
        """Gives the exit code."""
        worker = self._worker()
        if self.processes:
            target = functools.partial(Launch._run_supervised, self)
            return supervisor.Supervisor(target, self.processes, worker.grace, self.burst).run()
        try:
            self._work(worker)
        except WornOut as reason:
            logger.info("%s", reason)
            if not worker.is_stopping:  # Else a signal came just as it ended.
                _start_afresh()
        return 0

    def _worker(self) -> Worker:
        app = self.load()
        logs.configure(self.log_level, self.log_json)
        if self.url:
            app.use(self.url)
        if isinstance(app.bus.backend, Broker):
            raise InvalidInput(
                "memory:// lives inside one process, so this worker would never see a job: "
                "use a server's URL, or run Worker(app) in the program that enqueues"
            )
        worker = Worker(app, **self.options)
        worker.load = self.load
        return worker

    def _work(self, worker: Worker) -> None:
        def give_up(worn_out: bool) -> None:
            logger.error("a handler or a shutdown hook is still running; going on without it")
            _flush()
            if worn_out and not self.processes and (worker.worn_out or not worker.is_stopping):
                _start_afresh()
            os._exit(1)

        def exit_soon() -> None:
            left = 0 if worker.is_hurried else worker.stopped_at + worker.grace - time.monotonic()
            timer = threading.Timer(max(left, _EXIT_WITHIN), give_up, [bool(worker.worn_out)])
            timer.daemon = True
            timer.start()

        worker.on_stopped = exit_soon
        gc.freeze()  # What has been imported lives for good, so collections need not visit it.
        # By default, a young collection comes so soon that it finds every running job alive.
        gc.set_threshold(max(gc.get_threshold()[0], 20_000))
        worker.run(burst=self.burst)

    def _run_supervised(self) -> None:
        code = supervisor.FATAL
        try:
            signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGINT])
            worker = self._worker()
            worker.second_signal_hurries = False
            signal.signal(supervisor.HURRY, lambda *_: worker.stop(hurry=True))
            when_parent_dies(functools.partial(worker.stop, hurry=True))
            self._work(worker)
            code = 0
        except WornOut as reason:
            logger.info("%s", reason)
            code = supervisor.RETIRED
        except KeyboardInterrupt:  # Before the worker had its own handler.
            code = 0
        except Exception as error:
            logger.error("%s", error, exc_info=not isinstance(error, EchoMQError))
        sys.exit(code)


def _flush() -> None:
    sys.stdout.flush()
    sys.stderr.flush()


def _start_afresh() -> NoReturn:
    """The pid stays, so a service manager sees no exit."""
    _flush()
    psutil.wait_procs(psutil.Process().children(), timeout=0)  # What earlier lives left behind.
    os.execv(sys.executable, [sys.executable, *sys.orig_argv[1:]])
