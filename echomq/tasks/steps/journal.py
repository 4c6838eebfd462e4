"""The steps and waits that one attempt has under way, on its threads and event loops."""

from __future__ import annotations

import asyncio
import contextlib
import sys
import threading
from collections.abc import Awaitable, Callable
from typing import TypeVar

from echomq.errors import StoreError
from echomq.styles import Style
from echomq.tasks.introspection import running
from echomq.tasks.retries import Fail
from echomq.tasks.steps.branches import Branches, Operation
from echomq.tasks.steps.records import Attempt, Records, Wait, suspension_for

T = TypeVar("T")


class Journal:
    def __init__(self, run: Attempt) -> None:
        self.run, self.records = run, Records(run)
        self.names_used: set[str] = set()
        self.blocking_operations: set[BlockingOperation] = set()
        self._branches: dict[asyncio.AbstractEventLoop, Branches] = {}
        self._unwound: dict[int, Wait] = {}  # By thread.
        self._unwinding = threading.Lock()

    async def perform(
        self, style: Style, record: str, body: Callable[[Operation], Awaitable[T]]
    ) -> T:
        """Run the body of a step or a wait, with the job's records loaded."""
        await self._refuse_if_suspended(style)
        operation, (kind, _, name) = self._open(style, record), record.partition(":")
        try:
            if record in self.names_used:
                raise Fail(f"the {kind} name {name!r} is used twice in one run; give each its own")
            self.names_used.add(record)
            try:
                if not self.records.is_loaded:
                    await self._load(style)
                return await body(operation)
            except BaseException:
                self.names_used.discard(record)  # The handler may catch this and try again.
                raise
        except (StoreError, Fail) as error:
            if kind != "step":  # A handler that caught it would go on as if the wait had ended.
                await operation.wait(Wait(error=error))
            raise
        finally:
            operation.close()

    def _open(self, style: Style, record: str) -> Operation:
        if not style.blocking:
            loop = asyncio.get_running_loop()
            if loop not in self._branches:
                self._branches[loop] = Branches(self.records)
            return self._branches[loop].add(record)
        if running.get(None) is not self.run:  # It is on a thread that the handler started.
            self.records.note_branches()
        self.blocking_operations.add(operation := BlockingOperation(self, record))
        return operation

    async def _refuse_if_suspended(self, style: Style) -> None:
        """What comes after a wait must not run yet: in a `finally`, or because it was caught.

        The handler's other threads go on until they too reach a wait.
        """
        if not (suspension := self.run.suspension):
            return
        is_unwound = running.get(None) is self.run or threading.get_ident() in self._unwound
        if is_unwound or not style.blocking:
            await style.sleep(0.001)  # A handler may ask again, in a loop.
            raise suspension if style.blocking else asyncio.CancelledError

    def unwind(self, wait: Wait) -> BaseException:
        """Suspend the job from a blocking call, and give what that call is to raise."""
        with self._unwinding:
            self._unwound[threading.get_ident()] = wait
            waits = [*self._unwound.values()]
            waits += [wait for branches in [*self._branches.values()] for wait in branches.waits]
            self.run.suspension = suspension_for(waits, self.records.now, self.records.has_branches)
            return self.run.suspension

    async def close(self, style: Style) -> None:
        """The handler has ended. Let its steps in flight finish and be saved."""
        if not style.blocking and (branches := self._branches.get(asyncio.get_running_loop())):
            await branches.close(will_run_again=sys.exception() is not None)
        while self.blocking_operations and not self.run.stop:
            await style.sleep(0.005)
        self._branches.clear()

    async def _load(self, style: Style) -> None:
        loop = None if style.blocking else asyncio.get_running_loop()
        async with self._branches[loop].lock if loop else contextlib.nullcontext():
            await self.records.load(style)


class BlockingOperation:
    """In a blocking handler nothing races it, and a wait unwinds the handler at once."""

    def __init__(self, journal: Journal, record: str) -> None:
        self._journal, self.records, self.record = journal, journal.records, record

    async def start(self) -> None:
        pass

    async def wait(self, wait: Wait) -> None:
        raise self._journal.unwind(wait)

    async def end(self, at: int) -> None:
        pass

    def close(self) -> None:
        self._journal.blocking_operations.discard(self)
