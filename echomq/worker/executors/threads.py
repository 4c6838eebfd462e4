"""The executor for blocking handlers."""

from __future__ import annotations

import asyncio
import contextvars
import dataclasses
import time
from collections.abc import Coroutine
from typing import Any

from echomq.errors import EchoMQError
from echomq.styles import BLOCKING, NEEDS_A_LOOP, ThreadEvent
from echomq.tasks.signatures import wraps_async
from echomq.worker.execution import perform
from echomq.worker.executors.base import START_WITHIN, LocalExecutor
from echomq.worker.executors.coroutines import Coroutines
from echomq.worker.lifecycle import CANNOT_START
from echomq.worker.run import Run

NO_THREAD_FOR = 3.0  # If no thread can be started for this long, the worker stops.


class Threads(LocalExecutor):
    """Threads wake each other one at a time, so that one thread drains a batch of short jobs.

    A thread that takes a job and leaves others behind wakes the next. That one gets the GIL only if
    the job blocks or is slow, which is just when it is needed.
    """

    idle_for: float | None = None  # A thread that has had no job for this long calls `on_idle`.

    def __init__(self, coroutines: Coroutines) -> None:
        super().__init__(coroutines.slots, coroutines.lifecycle)
        self._coroutines = coroutines
        self._parked: list[ThreadEvent] = []
        self._is_waking = False  # Until the thread that was woken has reached the inbox.
        self._refused_at = 0.0  # Since when every wish for a thread has been refused.

    def wake(self) -> None:
        if self._is_waking:
            return
        self._is_waking = True
        try:
            try:
                self._parked.pop().set()
            except IndexError:
                self.lifecycle.start_thread("job", self._serve)
            self._refused_at = 0.0
        except CANNOT_START as error:
            now = time.monotonic()
            since = self._refused_at = self._refused_at or now
            self._is_waking = False
            if now > since + NO_THREAD_FOR:
                text = f"no thread could be started for a job: {error!r}; lower the concurrency"
                self.lifecycle.fail(EchoMQError(text), hurry=False)

    def check(self, now: float) -> bool:
        if self.inbox:
            self.wake()
        return bool(self._refused_at and self.slots.release(self.inbox, now - START_WITHIN))

    def execute(self, run: Run) -> Run | None:
        """Gives the run that has its slot at the end, if that may be another."""
        # As `block` would, but `next` spares each job a caught exception.
        if contextvars.Context().run(next, perform(run, BLOCKING).__await__(), run) is not run:
            raise RuntimeError(NEEDS_A_LOOP)
        return None

    def on_idle(self) -> None:
        """Threads have nothing to let go of."""

    def run_coroutine(self, run: Run, coroutine: Coroutine[Any, Any, Any]) -> Any:
        task = run.task
        if task.policy.is_pinned:
            return asyncio.run(coroutine)
        if task.policy.executor == "thread" and wraps_async(task.function):
            # Its decorator only passes the call on, so later jobs can skip the thread.
            task.policy = dataclasses.replace(task.policy, executor="async")
        return self._coroutines.run_coroutine(run, coroutine)

    def wait_on_loop(self, coroutine: Coroutine[Any, Any, Any]) -> Any:
        return self._coroutines.wait_on_loop(coroutine)

    def _serve(self) -> None:
        event, inbox, slots = ThreadEvent(), self.inbox, self.slots
        start, execute, finish = slots.running.add, self.execute, slots.finish
        while True:
            self._is_waking = False
            while True:
                try:
                    run = inbox.popleft()
                except IndexError:
                    break
                run.started = time.monotonic()
                start(run)
                if inbox and not self._is_waking:
                    self.wake()
                finish(execute(run) or run)
                del run  # A parked thread must not keep a payload alive.
            if len(self._parked) > slots.concurrency:
                return
            self._parked.append(event)
            if self.is_closed:
                return
            while not event.block(self.idle_for):
                self.on_idle()

    def close(self) -> None:
        self.is_closed = True
        for event in self._parked.copy():
            event.set()
