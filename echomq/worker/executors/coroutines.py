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
from echomq.worker.executors.base import START_WITHIN, TICK, LocalExecutor
from echomq.worker.forking import refuse_to_await
from echomq.worker.lifecycle import Lifecycle
from echomq.worker.logs import logger
from echomq.worker.run import Run
from echomq.worker.slots import Slots

_TURN = 0.0005  # How long jobs that never wait keep the loop, and the GIL, from everything else.
_BLOCKED = 1.0
_PING_EVERY = 0.25


class Coroutines(LocalExecutor):
    def __init__(self, slots: Slots, lifecycle: Lifecycle) -> None:
        super().__init__(slots, lifecycle)
        self._loop = asyncio.get_running_loop()
        self._owner = asyncio.current_task()
        self._context = contextvars.copy_context()
        self._is_called = False  # Until the loop answers a `wake`.

        # The loop's.
        self._runners: set[asyncio.Task[None]] = set()
        self._parked: list[asyncio.Future[None]] = []
        self._waking = 0  # Runners that have been woken and have not run yet.
        self._stepping: Run | None = None  # The run whose code has the loop.
        self._turns = 0  # How often it has begun to start jobs.
        self._answered = 0.0  # The time of the last ping that it has reached.

        # The timeouts thread's.
        self._pinged = self._stalled_at = 0.0
        self._turns_seen, self._start_limit = 0, START_WITHIN + TICK
        self._warned: dict[str, float] = {}

    def wake(self) -> None:
        if not self._is_called:
            self._is_called = True
            self._on_loop(self._answer)

    @property
    def is_stalled(self) -> bool:
        """Whether the loop did not get to its jobs in time, and has done nothing since."""
        return self._stalled_at > self._answered

    def is_blocked(self, now: float) -> bool:
        return self._answered < self._pinged < now - _BLOCKED

    def check(self, now: float) -> bool:
        if self._answered >= self._pinged and now > self._pinged + _PING_EVERY:
            self._pinged = now
            self._on_loop(self._pong, now)
        elif self.is_blocked(now) and (run := self._stepping):
            self._warn_of_blocking(run, now)
        if self._turns != self._turns_seen:
            self._turns_seen, self._start_limit = self._turns, START_WITHIN + TICK
        try:
            if self.inbox[0].claimed >= now - self._start_limit:
                return False
        except IndexError:
            return False
        if not self.is_stalled:
            self._stalled_at = now
            self._on_loop(self._pong, now)
        if not self.slots.release(self.inbox, now - self._start_limit):
            return False
        self._start_limit *= 2  # On a loop that is always this slow, jobs must still start.
        return True

    def _pong(self, pinged: float) -> None:
        was_stalled, self._answered = self.is_stalled, pinged
        for queue in self.slots.queues if was_stalled else ():
            queue.event.set()

    def _warn_of_blocking(self, run: Run, now: float) -> None:
        if now > self._warned.get(run.task.name, 0):
            self._warned[run.task.name] = now + 60
            logger.warning(
                "%s %s has blocked the event loop for over a second; "
                "make it a plain def, or await what it waits for",
                run.task.name,
                run.id,
            )

    def _on_loop(self, callback: Any, *args: Any) -> None:
        with contextlib.suppress(RuntimeError):  # The loop has closed.
            self._loop.call_soon_threadsafe(callback, *args)

    def _answer(self) -> None:
        self._is_called = False
        self._wake_runners(1)

    def _wake_runners(self, wanted: int) -> None:
        while self._waking < wanted:
            if not self._parked:
                runner = self._loop.create_task(self._serve(), context=self._context)
                runner.add_done_callback(self._note_end)
                self._runners.add(runner)
            elif (future := self._parked.pop()).done():
                continue
            else:
                future.set_result(None)
            self._waking += 1

    def _note_end(self, runner: asyncio.Task[None]) -> None:
        if not runner.cancelled() and (error := runner.exception()):
            self.lifecycle.fail(error)

    async def _serve(self) -> None:
        inbox, slots, runner = self.inbox, self.slots, asyncio.current_task()
        assert runner
        while not self.is_closed:
            self._waking -= 1
            yield_at = time.monotonic() + _TURN
            if inbox:
                self._turns += 1
            while inbox:
                try:
                    run = self._stepping = inbox.popleft()
                except IndexError:
                    break
                run.started = time.monotonic()
                slots.running.add(run)
                coroutine, context = perform(run, ASYNCIO), self._context.copy()
                # `next` gives the run if it has ended, which is cheaper than an exception.
                if (awaited := context.run(next, coroutine.__await__(), run)) is run:
                    self._stepping, retired = None, bool(runner.cancelling())
                else:
                    await self._resume(run, runner, coroutine, context, awaited)
                    retired = True
                    if self._owner and self._owner.cancelling() and runner.cancelling():
                        run.stop = run.stop or Stop.SHUTDOWN  # The whole loop is being torn down.
                out_of_time = run.started > yield_at
                slots.finish(run)
                del run, coroutine, context, awaited  # A parked runner must keep no payload.
                if retired:
                    self._runners.discard(runner)
                    return self._wake_runners(len(inbox))
                if out_of_time:
                    self._loop.call_soon(self._wake_runners, 1)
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
        if len(self.inbox) > self._waking:
            self._wake_runners(len(self.inbox))
        try:
            while True:
                if run.is_forked:
                    refuse_to_await()
                self._stepping = None
                try:
                    step, value = coroutine.send, (yield awaited)
                except BaseException as error:
                    step, value = coroutine.throw, error
                self._stepping = run
                awaited = context.run(step, value)
        except StopIteration:
            pass
        finally:
            self._stepping = run.interrupt = run.root = None

    def run_coroutine(self, run: Run, coroutine: Coroutine[Any, Any, Any]) -> Any:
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

    def wait_on_loop(self, coroutine: Coroutine[Any, Any, Any]) -> Any:
        return asyncio.run_coroutine_threadsafe(coroutine, self._loop).result()

    async def close(self) -> None:
        self.is_closed = True
        for runner in self._runners:
            runner.cancel()
        if self._runners:
            await asyncio.wait(self._runners, timeout=0.1)


def _cancel(run: Run, runner: asyncio.Task[None]) -> None:
    if run.interrupt:  # Else the runner has moved on to another job.
        runner.cancel()
