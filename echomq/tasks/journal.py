"""What one attempt knows of its job's records, and the steps and waits that it has under way."""

from __future__ import annotations

import asyncio
import contextlib
import sys
import threading
import time
from collections.abc import Awaitable, Callable
from typing import TYPE_CHECKING, TypeVar

import msgpack

from echomq import model
from echomq.errors import StoreError
from echomq.model import Verdict
from echomq.model.job import FOREVER, SECOND
from echomq.model.tuning import MAX_RECORDS
from echomq.queue.queue import require_lease
from echomq.styles import ASYNCIO, Style
from echomq.tasks.branches import Branches, Operation, Order, Wait, suspension_for
from echomq.tasks.control import Fail
from echomq.tasks.introspection import running

if TYPE_CHECKING:
    from echomq.tasks.durable import Durable

T = TypeVar("T")

ORDER = "order:results"  # The record of the order in which parallel branches had their results.


class Journal:
    def __init__(self, run: Durable) -> None:
        self.run = run
        self.saved: dict[str, bytes] = {}  # By record name, oldest first.
        self.names_used: set[str] = set()
        self.adopted: set[str] = set()  # The gathers whose children this attempt has enqueued.
        self.order = Order()
        self.has_branches = False
        self.blocking_operations: set[Operation] = set()
        # The job's row and the store's time, as they were last read.
        self.row, self.now = run.job, run.job.at
        self._refreshed_at = time.monotonic()
        self._records_read = 0
        self._is_loaded = not run.job.records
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
                if not self._is_loaded:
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
                self._branches[loop] = Branches(self)
            return self._branches[loop].add(record)
        if running.get(None) is not self.run:  # It is on a thread that the handler started.
            self.note_branches()
        self.blocking_operations.add(operation := Operation(self, record))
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
            self.run.suspension = suspension_for(waits, self.now, self.has_branches)
            return self.run.suspension

    async def close(self, style: Style) -> None:
        """The handler has ended. Let its steps in flight finish and be saved."""
        if not style.blocking and (branches := self._branches.get(asyncio.get_running_loop())):
            await branches.close(will_run_again=sys.exception() is not None)
        while self.blocking_operations and not self.run.stop:
            await style.sleep(0.005)
        self._branches.clear()

    def note_branches(self) -> None:
        if not self.has_branches:
            self.has_branches = True
            self.order.changes += 1  # Later attempts learn it from there being an order.

    async def _load(self, style: Style) -> None:
        loop = None if style.blocking else asyncio.get_running_loop()
        async with self._branches[loop].lock if loop else contextlib.nullcontext():
            if self._is_loaded:
                return
            await self.read_records(style)
            if ORDER in self.saved:
                # What was inside a step that has been saved will not be asked for again.
                order = msgpack.unpackb(self.saved[ORDER]).items()
                self.order = Order(each for each in order if self.saved.keys().isdisjoint(each[1]))
                self.has_branches = True
            self._is_loaded = True

    async def read_records(self, style: Style) -> None:
        """Those that were added since the last read."""
        run, offset = self.run, self._records_read
        while page := await run.queue.send(style, model.Records(run.job.id, offset)):
            self.saved.update(page)
            offset = self._records_read = offset + len(page)

    def time_of(self, record: str) -> int:
        """When a signal came, since the last suspension. Older records get their place in order."""
        number, times = [*self.saved].index(record), self.row.signalled
        return dict(zip(times[::2], times[1::2], strict=True)).get(number, number)

    async def read_clock(self, style: Style) -> None:
        self.now = (await self.run.queue.send(style, model.Stats())).now

    async def refresh(self, waits: list[Wait], unless_within: float) -> None:
        """Read what could have ended the waits, unless that was done just now and none is due."""
        due_in = (min(wait.until or FOREVER for wait in waits) - self.now) / SECOND
        if time.monotonic() - self._refreshed_at < min(unless_within, due_in):
            return
        self._refreshed_at = time.monotonic()
        await self.read_clock(ASYNCIO)
        if any(wait.signal or wait.is_gather for wait in waits):
            [row] = await self.run.queue.send(ASYNCIO, model.Get([self.row.id], False, False))
            self.row = row or self.row
            if self.row.records > self._records_read and any(wait.signal for wait in waits):
                await self.read_records(ASYNCIO)

    async def save(self, style: Style, record: str, value: bytes, replace: bool = False) -> bytes:
        """Gives the value that stands, which is another's if that was saved first."""
        command = model.Record(*self.run.lease(), record, value, replace)
        if self.is_written(await self.run.queue.send(style, command)):
            return value
        await self.read_records(style)
        return self.saved[record]

    async def save_order(self) -> None:
        order = self.order.given | self.order.expected
        await self.save(ASYNCIO, ORDER, msgpack.packb(order), replace=True)

    def is_written(self, verdict: Verdict) -> bool:
        """False if the record was there already. Any other refusal is raised."""
        if verdict is Verdict.FULL:
            raise Fail(f"a job may have at most {MAX_RECORDS:,} steps, sleeps and signals")
        require_lease(verdict, *self.run.lease())
        return verdict is not Verdict.TAKEN
