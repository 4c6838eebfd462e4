"""Running `MODULE:APP` as a worker process, alone or supervised."""

from __future__ import annotations

import atexit
import contextlib
import functools
import gc
import os
import signal
import sys
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NoReturn

import psutil

from echomq.backends.memory import Broker
from echomq.errors import EchoMQError, InvalidInput
from echomq.queue import headroom
from echomq.tasks.app import App
from echomq.worker import logs, probes, signals, supervisor
from echomq.worker.environment import Environment
from echomq.worker.lifecycle import CANNOT_START, Lifecycle, when_parent_dies
from echomq.worker.logs import logger
from echomq.worker.runtime import Host
from echomq.worker.worker import Worker, WornOut

_EXIT_WITHIN = 3.0  # After the last job: for shutdown hooks, and a loop that is still blocked.
_returned = threading.Event()  # The worker has stopped cleanly, shutdown hooks and all.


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
    health_dir: Path | None = None
    environment: Environment = field(default_factory=Environment.capture)

    def run(self) -> int:
        """Gives the exit code."""
        logs.unbuffer_output(whole_lines=True)
        code, grace = 1, 0.0
        try:
            worker = self._worker()
            code = self._supervise(worker) if self.processes else self._run_alone(worker)
            grace = 0 if code or self.processes else worker.grace
        finally:
            _abandon_threads(code, grace)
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
                # `exec` skips them, and nothing public runs them.
                atexit._run_exitfuncs()  # noqa: SLF001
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

        def exit_soon(lifecycle: Lifecycle) -> None:
            with contextlib.suppress(*CANNOT_START):
                lifecycle.start_thread("exit", self._exit_if_held_up, worker, lifecycle)

        host = Host(self.load, second_signal_hurries=not self.processes, on_stopped=exit_soon)
        if self.health_dir:
            probes.prepare_folder(self.health_dir)
        worker = Worker(app, **self.options, host=host._replace(health_dir=self.health_dir))
        return worker

    def _exit_if_held_up(self, worker: Worker, lifecycle: Lifecycle) -> None:
        left = lifecycle.stopped_at + worker.grace - time.monotonic()
        time.sleep(max(0 if lifecycle.is_hurried else left, _EXIT_WITHIN))
        has_returned = _returned.is_set()
        if has_returned:
            _warn_of_threads()
        else:
            logger.error("a handler or a shutdown hook is still running; going on without it")
        logs.flush_output()
        is_worn_out = lifecycle.worn_out and (
            worker.lifecycle is lifecycle or not worker.is_stopping
        )
        if is_worn_out and not self.processes:
            self._start_afresh()
        os._exit(1 if not has_returned else supervisor.RETIRED if is_worn_out else 0)

    def _work(self, worker: Worker) -> None:
        headroom.only_jobs_write()
        gc.freeze()  # What has been imported lives for good, so collections need not visit it.
        # By default, a young collection comes so soon that it finds every running job alive.
        gc.set_threshold(max(gc.get_threshold()[0], 20_000))
        try:
            worker.run(burst=self.burst)
        except WornOut:
            _returned.set()
            raise
        _returned.set()

    def _run_supervised(self) -> None:
        code = supervisor.FATAL
        try:
            signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGINT])
            logs.unbuffer_output(whole_lines=True)
            with self.environment.loading_app():
                worker = self._worker()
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
        logs.flush_output()
        psutil.wait_procs(psutil.Process().children(), timeout=0)  # What earlier lives left behind.
        self.environment.restore()
        os.execve(sys.executable, [sys.executable, *sys.orig_argv[1:]], self.environment.variables)


def _abandon_threads(code: int, timeout: float) -> None:
    """Python does not exit while the app has a thread that is not a daemon, so limit that wait."""

    def watch() -> None:
        threading.main_thread().join()
        time.sleep(max(timeout, _EXIT_WITHIN))
        if _warn_of_threads():
            logs.flush_output()
            os._exit(code)

    with contextlib.suppress(*CANNOT_START):
        Lifecycle().start_thread("exit", watch)


def _warn_of_threads() -> bool:
    main = threading.main_thread()
    names = [it.name for it in threading.enumerate() if not it.daemon and it is not main]
    if names:
        logger.warning("exiting without the app's threads: %s", ", ".join(names))
    return bool(names)
