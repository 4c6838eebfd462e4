"""`Worker`: its settings, and the ways to run and stop it."""

from __future__ import annotations

import asyncio
import contextlib
import importlib.util
import os
import secrets
import signal
import socket
import threading
import time
from collections.abc import Sequence
from typing import Any, Self

from echomq.errors import EchoMQError, InvalidInput
from echomq.forks import is_importing_main
from echomq.queue import validation
from echomq.queue.validation import Duration
from echomq.styles import LoopEvent, running_loop
from echomq.tasks import hooks
from echomq.tasks.app import App
from echomq.worker import logs, signals
from echomq.worker.execution import run_hooks
from echomq.worker.lifecycle import Lifecycle
from echomq.worker.logs import logger
from echomq.worker.runtime import Host, Runtime, Settings


class WornOut(EchoMQError):
    """The worker reached a limit and stopped cleanly, so that a new process can replace it."""


class Worker:
    """Runs an app's jobs in this process. The command `echomq worker` starts one for you.

    Call `run`, or use `async with` to work in the background of a running event loop.

    Args:
        app: The app whose tasks it runs.
        queues: The names of the queues to serve. The default is every queue that the app's tasks
            and schedules declare.
        concurrency: The most jobs that run at once.
        lease: How soon the jobs of a dead worker run elsewhere. A live worker renews its leases, so
            this does not limit how long a job may take.
        grace: How long running jobs get to finish when the worker stops.
        strict: Serve the queues in the order given. By default they share the worker fairly.
        max_jobs: Stop and raise `WornOut` after this many jobs.
        max_memory: Stop and raise `WornOut` when the worker and its child processes use more than
            this many bytes.
        max_jobs_per_child: Replace a child process of the "process" executor after this many jobs.
        host: For EchoMQ's own use.

    Attributes:
        id: The worker's name in logs and on the dashboard.

    Example:
        >>> handle = add.enqueue(1, 2)
        >>> Worker(app, ["default"], concurrency=4).run(burst=True)
        >>> handle.result()
        3
    """

    def __init__(
        self,
        app: App,
        queues: Sequence[str] | None = None,
        *,
        concurrency: int = 16,
        lease: Duration = 15,
        grace: Duration = 25,
        strict: bool = False,
        max_jobs: int | None = None,
        max_memory: int | None = None,
        max_jobs_per_child: int | None = None,
        host: Host | None = None,
    ) -> None:
        if not isinstance(app, App):
            raise InvalidInput(f"a worker takes an echomq.App, not {validation.shown(app)}")
        if isinstance(queues, str):
            raise InvalidInput(f"queues is a list of names, as in [{queues!r}]")
        self.app = app
        self.queues = list(dict.fromkeys(map(validation.queue_name, queues or ())))
        self.concurrency = validation.whole("concurrency", concurrency, 1, 100_000)
        self.lease = validation.seconds("lease", lease, positive=True)
        self.grace = validation.seconds("grace", grace)
        self.strict = strict
        self.max_jobs = max_jobs if max_jobs is None else validation.whole("max_jobs", max_jobs, 1)
        self.max_memory = max_memory and validation.whole("max_memory", max_memory, 1, 2**60)
        self.max_jobs_per_child = max_jobs_per_child
        if max_jobs_per_child is not None:
            validation.whole("max_jobs_per_child", max_jobs_per_child, 1)
        self.id = f"{socket.gethostname()}:{os.getpid()}:{secrets.token_hex(3)}"
        self._host = host or Host()
        self.lifecycle = Lifecycle()  # Of this run or, between runs, of the next.
        self._running = threading.Lock()

    @property
    def is_stopping(self) -> bool:
        """Whether the worker has been told to stop and has not finished stopping."""
        return self.lifecycle.is_stopping

    def stop(self, *, hurry: bool = False) -> None:
        """Tell the worker to take no more jobs and to stop. Any thread may call this.

        It returns at once. `run` returns when the worker has stopped.

        Args:
            hurry: Do not give running jobs the `grace` period to finish.
        """
        self.lifecycle.stop(hurry=hurry)

    def run(self, *, burst: bool = False) -> None:
        """Run jobs until SIGTERM, SIGINT or `stop`.

        Args:
            burst: Return as soon as nothing is left to run now. Delayed jobs and retries that are
                not due stay in their queues.

        Raises:
            InvalidInput: The app has no tasks, or an event loop is running here. Use `arun` there.
            WornOut: The worker reached `max_jobs` or `max_memory`.
        """
        if is_importing_main():
            raise InvalidInput("start the worker under `if __name__ == '__main__':`")
        if running_loop():
            raise InvalidInput("an event loop is running here: use `await worker.arun()`")
        with self._stopped_by_signals(), asyncio.Runner(loop_factory=_fastest_loop) as runner:
            runner.run(self.arun(burst=burst))

    def _stopped_by_signals(self) -> contextlib.AbstractContextManager[None]:
        received: list[int] = []

        def handle(number: int, _: object) -> None:
            self.stop(hurry=bool(received) and self._host.second_signal_hurries)
            received.append(number)

        return signals.handling(handle, *signals.STOP_SIGNALS)

    async def arun(self, *, burst: bool = False) -> None:
        """Run jobs on the running event loop, like `run` but with no signal handlers.

        Cancelling it stops the worker as `stop` does.

        Args:
            burst: Return as soon as nothing is left to run now.
        """
        queues = self.queues or self.app.declared_queues()
        if not queues:
            if self.app.remotes.by_queue:
                raise InvalidInput("the app has only remote tasks, which other services run")
            raise InvalidInput("the app has no tasks: import the modules that declare them")
        if not self._running.acquire(blocking=False):
            raise InvalidInput("this worker is already running")
        lifecycle, began = self.lifecycle, time.monotonic()
        try:
            self.app.bus  # noqa: B018 - a bad URL is refused before any hook runs.
            self._warn_of_unknown_queues(queues)
            with logs.left_to_the_app():
                await run_hooks(hooks.for_queues(self.app.startup_hooks, queues))
            options = self.concurrency, self.lease, self.grace, self.strict
            limits = self.max_jobs, self.max_memory, self.max_jobs_per_child
            settings = Settings(self.id, queues, *options, *limits, burst, time.monotonic() - began)
            try:
                with signals.hidden_from_forks():
                    await self._work(settings, lifecycle)
            finally:
                await run_hooks(hooks.for_queues(reversed(self.app.shutdown_hooks), queues))
            if lifecycle.worn_out:
                raise WornOut(f"the worker has retired: {lifecycle.worn_out}")
        finally:
            self.lifecycle = Lifecycle()
            self._running.release()

    def _warn_of_unknown_queues(self, served: list[str]) -> None:
        """It is no error, as other workers may serve a queue that only `using` names."""
        every = [*self.app.startup_hooks, *self.app.shutdown_hooks]
        for warning in hooks.unknown_queues(every, {*served, *self.app.declared_queues()}):
            logger.warning("%s", warning)

    async def _work(self, settings: Settings, lifecycle: Lifecycle) -> None:
        runtime = Runtime(self.app, settings, self._host, lifecycle)
        names, backend = ", ".join(settings.queues), self.app.bus.backend
        text = "worker %s serves %s on %r, %d at a time"
        logger.info(text, self.id, names, backend, self.concurrency)
        done, cancelled = LoopEvent(), None
        lifecycle.start_thread("runtime", runtime.serve, done)
        while not lifecycle.over.is_set():
            for number in signals.reinstall():
                name = signal.Signals(number).name
                logger.warning("the app replaced the worker's %s handler; putting it back", name)
            try:
                await done.wait(0.5)  # Python runs a signal's handler only when this thread wakes.
            except asyncio.CancelledError as error:
                self.stop(hurry=cancelled is not None)
                cancelled = error
        await runtime.coroutines.close()
        if failure := lifecycle.failure or cancelled:
            raise failure
        logger.info("worker %s has stopped; jobs run: %d", self.id, runtime.slots.finished)

    async def __aenter__(self) -> Self:
        """Work in the background of this loop until the block ends."""
        self._task = asyncio.create_task(self.arun(), name="echomq-worker")
        self._task.add_done_callback(_log_failure)
        await asyncio.sleep(0)
        if self._task.done():
            await self._task
        return self

    async def __aexit__(self, *_: Any) -> None:
        if not self._task.done():
            self.stop()
        await self._task


def _log_failure(task: asyncio.Task[None]) -> None:
    if not task.cancelled() and task.exception():
        logger.error("the embedded worker has stopped: %s", task.exception())


def _fastest_loop() -> asyncio.AbstractEventLoop:
    module = importlib.import_module("uvloop" if importlib.util.find_spec("uvloop") else "asyncio")
    loop: asyncio.AbstractEventLoop = module.new_event_loop()
    return loop
