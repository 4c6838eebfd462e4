"""Running a handler inside the app's middleware, which may be async whether or not the task is."""

from __future__ import annotations

import asyncio
import contextlib
import contextvars
from collections.abc import Awaitable, Callable
from typing import Any

from echomq.styles import Style
from echomq.worker.run import Run

_OVERTIME = 10.0  # Middleware has seen the handler end in time, so it is not timed out at once.


async def run_in_middleware(run: Run, style: Style, body: Callable[[], Awaitable[None]]) -> None:
    """Its yields return only if the attempt will be recorded as a success."""
    if not await _run_inside(run, style, body, 0) and run.suspension:  # Middleware has caught it.
        raise run.suspension


async def _run_inside(
    run: Run, style: Style, body: Callable[[], Awaitable[None]], first: int
) -> bool:
    """Inside the wrappers from the `first` on. False if one of them caught an error."""
    wrappers = run.task.app.run_wrappers
    if first == len(wrappers):
        try:
            await body()
        finally:
            run.overtime = _OVERTIME
        run.raise_if_cancelled()
        return True
    manager: Any = wrappers[first](run)
    if (is_sync := hasattr(manager, "__enter__")) or style.blocking:
        with manager if is_sync else _OnLoop(run, manager):
            return await _run_inside(run, style, body, first + 1)
    else:
        async with manager:
            return await _run_inside(run, style, body, first + 1)
    return False


def set_variables(context: contextvars.Context) -> None:
    """Give the current context the values that another has."""
    for variable, value in context.items():
        variable.set(value)


class _OnLoop:
    """Async middleware around a blocking handler.

    It runs on the loop of the start-up hooks, so it can use what they opened. Both of its halves
    are one task with one context, as a lock, a cancel scope or a variable's token requires.
    """

    def __init__(self, run: Run, manager: contextlib.AbstractAsyncContextManager[Any]) -> None:
        self._wait_for, self._manager = run.executor.wait_on_loop, manager

    def __enter__(self) -> None:
        outcome = self._wait_for(self._enter(contextvars.copy_context()))
        if isinstance(outcome, BaseException):
            raise outcome
        set_variables(outcome)

    def __exit__(self, _: object, error: BaseException | None, __: object) -> bool:
        if (raised := self._wait_for(self._exit(error))) is not None:
            raise raised
        return True

    async def _enter(self, context: contextvars.Context) -> contextvars.Context | BaseException:
        loop = asyncio.get_running_loop()
        self._entered: asyncio.Future[contextvars.Context | BaseException] = loop.create_future()
        self._ended: asyncio.Future[BaseException | None] = loop.create_future()
        self._task = loop.create_task(self._hold(), context=context)
        return await self._entered

    async def _exit(self, error: BaseException | None) -> BaseException | None:
        if not self._ended.done():  # Else the middleware has cancelled its own wait.
            self._ended.set_result(error)
        return await self._task

    async def _hold(self) -> BaseException | None:
        """An error is returned: if it were raised, a SystemExit would stop the loop."""
        try:
            async with self._manager:
                self._entered.set_result(contextvars.copy_context())
                if (error := await self._ended) is not None:
                    raise error
        except BaseException as raised:
            if not self._entered.done():
                self._entered.set_result(raised)
            return raised
        return None
