"""The executor for async handlers.

A task for each job would cost more than the rest of a short job's handling. So a runner task steps
one job after another, each in a context of its own, until one has to wait. That job then keeps the
task to its end, and no later job inherits what libraries have tied to it.
"""

from __future__ import annotations

import asyncio
import contextlib
import contextvars
import functools
import time
import types
from collections.abc import Coroutine, Generator
from concurrent.futures import Future
from typing import Any

from echomq.styles import ASYNCIO
from echomq.tasks.context import Stop
from echomq.worker.execution import perform
from echomq.worker.forking import refuse_to_await
from echomq.worker.run import Run
from echomq.worker.slots import Executor, Slots

_TURN = 0.003  # How long jobs that never wait may keep the loop from everything else.


class Coroutines(Executor):
    def __init__(self, slots: Slots) -> None:
        super().__init__(slots)
        self._loop = asyncio.get_running_loop()
        self._owner = asyncio.current_task()
        self._context = contextvars.copy_context()
        self._runners: set[asyncio.Task[None]] = set()
        self._parked: list[asyncio.Future[None]] = []
        self._rising = 0  # Runners that have been woken and have not run yet.
        self._called = False
        self._closed = False
        self.stepping: Run | None = None  # The run whose code has the loop.
        self.stalled = False
        self.has_started = False  # Any job, since the watchdog last looked.

    def wake(self) -> None:
        if not self._called:
            self._called = True
            self._on_loop(self._answer)

    def stall(self) -> None:
        """Note that the loop is not getting to its jobs, until it shows that it is."""
        self.stalled = True
        self._on_loop(self._unstall)

    def _unstall(self) -> None:
        self.stalled = False
        self.slots.claimer_bell.set()

    def _on_loop(self, callback: Any, *args: Any) -> None:
        with contextlib.suppress(RuntimeError):  # The loop has closed.
            self._loop.call_soon_threadsafe(callback, *args)

    def _answer(self) -> None:
        self._called = False
        self._rouse(1)

    def _rouse(self, wanted: int) -> None:
        while self._rising < wanted:
            if not self._parked:
                self._runners.add(self._loop.create_task(self._serve(), context=self._context))
            elif (future := self._parked.pop()).done():
                continue
            else:
                future.set_result(None)
            self._rising += 1

    async def _serve(self) -> None:
        inbox, slots, runner = self.inbox, self.slots, asyncio.current_task()
        assert runner
        while not self._closed:
            self._rising -= 1
            yield_at = time.monotonic() + _TURN
            if inbox:
                self.has_started = True
            while inbox:
                try:
                    run = self.stepping = inbox.popleft()
                except IndexError:
                    break
                slots.start(run)
                coroutine, context = perform(run, ASYNCIO), self._context.copy()
                try:
                    awaited = context.run(coroutine.send, None)
                except StopIteration:
                    self.stepping, retired = None, bool(runner.cancelling())
                else:
                    await self._resume(run, runner, coroutine, context, awaited)
                    retired = True
                    if self._owner and self._owner.cancelling() and runner.cancelling():
                        run.stop = run.stop or Stop.SHUTDOWN  # The whole loop is being torn down.
                out_of_time = run.started > yield_at
                slots.finish(run, self)
                del run, coroutine, context  # A parked runner must not keep a payload alive.
                if retired:
                    self._runners.discard(runner)
                    return self._rouse(len(inbox))
                if out_of_time:
                    self._loop.call_soon(self._rouse, 1)
                    break
            self._parked.append(self._loop.create_future())
            await self._parked[-1]

    @types.coroutine
    def _resume(
        self,
        run: Run,
        runner: asyncio.Task[None],
        coroutine: Coroutine[Any, Any, None],
        context: contextvars.Context,
        awaited: Any,
    ) -> Generator[Any, Any, None]:
        """Go on with a job that has had to wait, in that job's context."""
        run.interrupt = functools.partial(self._on_loop, _cancel, run, runner)
        run.root = runner, coroutine
        if run.stop:
            runner.cancel()
        if len(self.inbox) > self._rising:
            self._rouse(len(self.inbox))
        try:
            while True:
                if run.is_forked:
                    refuse_to_await()
                self.stepping = None
                try:
                    step, value = coroutine.send, (yield awaited)
                except BaseException as error:
                    step, value = coroutine.throw, error
                self.stepping = run
                awaited = context.run(step, value)
        except StopIteration:
            pass
        finally:
            self.stepping = run.interrupt = run.root = None

    def run_for_thread(self, run: Run, coroutine: Coroutine[Any, Any, Any]) -> Any:
        """From a job's thread: run its coroutine on the loop, where it can be cancelled."""
        outcome: Future[Any] = Future()

        async def main() -> None:
            runner = asyncio.current_task()
            assert runner
            self._runners.add(runner)
            run.interrupt = functools.partial(self._on_loop, _cancel, run, runner)
            if run.stop:
                runner.cancel()
            try:
                outcome.set_result(await coroutine)
            except BaseException as error:  # Even SystemExit, which would stop the loop.
                outcome.set_exception(error)
            finally:
                run.interrupt = None
                self._runners.discard(runner)

        asyncio.run_coroutine_threadsafe(main(), self._loop)
        return outcome.result()

    def close(self) -> None:
        self._closed = True
        for runner in self._runners:
            runner.cancel()

    async def wait_closed(self) -> None:
        if self._runners:
            await asyncio.wait(self._runners, timeout=0.1)


def _cancel(run: Run, runner: asyncio.Task[None]) -> None:
    if run.interrupt:  # Else the runner has moved on to another job.
        runner.cancel()
