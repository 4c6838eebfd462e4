"""Running `MODULE:APP` as a worker process, alone or supervised."""

from __future__ import annotations

import atexit
import functools
import gc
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

from echomq.backends.memory import Broker
from echomq.errors import EchoMQError, InvalidInput
from echomq.tasks.app import App
from echomq.worker import logs, output, signals, supervisor
from echomq.worker.environment import Environment
from echomq.worker.orphans import when_parent_dies
from echomq.worker.worker import Worker, WornOut

logger = logging.getLogger("echomq.worker")

_EXIT_WITHIN = 3.0  # After the last job: for shutdown hooks, and a loop that is still blocked.


@dataclass(frozen=True)
class Launch:
    """`load` gives the app, and must pickle if there are several processes."""

    load: Callable[[], App]
    options: dict[str, Any] = field(default_factory=dict)  # For `Worker`.
    url: str | None = field(default=None, repr=False)
    processes: int | None = None
    burst: bool = False
    log_level: str | None = None
    log_json: bool = False
    environment: Environment = field(default_factory=Environment.capture)

    def run(self) -> int:
        """Gives the exit code."""
        output.unbuffer(whole_lines=True)
        code = 1
        try:
            worker = self._worker()
            code = self._supervise(worker) if self.processes else self._run_alone(worker)
        finally:
            _abandon_threads(code, 0 if code or self.processes else worker.grace)
        return code

    def _supervise(self, worker: Worker) -> int:
        assert self.processes
        target = functools.partial(Launch._run_supervised, self)
        return supervisor.Supervisor(target, self.processes, worker.grace, self.burst).run()

    def _run_alone(self, worker: Worker) -> int:
        try:
            self._work(worker)
        except WornOut as reason:
            logger.info("%s", reason)
            if not worker.is_stopping:  # Else a signal came just as it ended.
                atexit._run_exitfuncs()  # `exec` skips them, and nothing public runs them.
                self._start_afresh()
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
        code: int | None = None  # Set once the worker has returned.

        def give_up(worn_out: bool) -> None:
            if code is None:
                logger.error("a handler or a shutdown hook is still running; going on without it")
            else:
                _warn_of_threads()
            output.flush()
            if worn_out and not self.processes and (worker.worn_out or not worker.is_stopping):
                self._start_afresh()
            os._exit(1 if code is None else code)

        def exit_soon() -> None:
            left = 0 if worker.is_hurried else worker.stopped_at + worker.grace - time.monotonic()
            timer = threading.Timer(max(left, _EXIT_WITHIN), give_up, [bool(worker.worn_out)])
            timer.daemon = True
            timer.start()

        worker.on_stopped = exit_soon
        gc.freeze()  # What has been imported lives for good, so collections need not visit it.
        # By default, a young collection comes so soon that it finds every running job alive.
        gc.set_threshold(max(gc.get_threshold()[0], 20_000))
        try:
            worker.run(burst=self.burst)
            code = 0
        except WornOut:
            code = supervisor.RETIRED if self.processes else 0
            raise

    def _run_supervised(self) -> None:
        code = supervisor.FATAL
        try:
            signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGINT])
            output.unbuffer(whole_lines=True)
            with self.environment.loading_app():
                worker = self._worker()
            worker.second_signal_hurries = False
            when_parent_dies(functools.partial(worker.stop, hurry=True))
            with signals.handling(lambda *_: worker.stop(hurry=True), supervisor.HURRY):
                self._work(worker)
            code = 0
        except WornOut as reason:
            logger.info("%s", reason)
            code = supervisor.RETIRED
        except KeyboardInterrupt:  # Before the worker had its own handler.
            code = 0
        except Exception as error:
            logger.error("%s", error, exc_info=not isinstance(error, EchoMQError))
            _abandon_threads(code, 0)
        sys.exit(code)

    def _start_afresh(self) -> NoReturn:
        """The pid stays, so a service manager sees no exit."""
        output.flush()
        psutil.wait_procs(psutil.Process().children(), timeout=0)  # What earlier lives left behind.
        self.environment.restore()
        os.execve(sys.executable, [sys.executable, *sys.orig_argv[1:]], self.environment.variables)


def _abandon_threads(code: int, patience: float) -> None:
    """Python does not exit while the app has a thread that is not a daemon, so limit that wait."""

    def watch() -> None:
        threading.main_thread().join()
        time.sleep(max(patience, _EXIT_WITHIN))
        if _warn_of_threads():
            output.flush()
            os._exit(code)

    threading.Thread(target=watch, name="echomq-exit", daemon=True).start()


def _warn_of_threads() -> bool:
    main = threading.main_thread()
    names = [it.name for it in threading.enumerate() if not it.daemon and it is not main]
    if names:
        logger.warning("exiting without the app's threads: %s", ", ".join(names))
    return bool(names)
