"""Steps and waits in the parallel branches of an async handler.

A wait stays pending, like any other future. Once every branch is waiting, the job is suspended:
its tasks are cancelled, and the store wakes it for whichever wait ends first. Until then the waits
are watched from here, and may end with no suspension at all.

A race must have the same winner each time that the handler starts again. So results go to the
branches one at a time, their order is saved, and later attempts repeat that order.
"""

from __future__ import annotations

import asyncio
import contextlib
import contextvars
import logging
import math
import time
from collections.abc import Iterable

from echomq.errors import EchoMQError
from echomq.tasks.introspection import (
    Future,
    Task,
    awaited_by,
    blocked_on,
    shortest_timeout,
    tasks_of,
)
from echomq.tasks.steps.records import Records, Wait, suspension_for

logger = logging.getLogger("echomq.worker")

# The steps that this code is inside.
_steps: contextvars.ContextVar[tuple[str, ...]] = contextvars.ContextVar("echomq_steps", default=())

_SETTLING = 8  # Turns of the loop in which a result travels up through nested joins.
_POLL = 0.25  # How often a job that cannot be suspended yet looks at the store.
_FRESH = 0.01  # For how long a reading of the store's clock will do to time a suspension.
_GRACE = 2.0  # For tasks that no branch awaits, and for cancelled branches to clean up.
_LONG_WAIT = 30.0  # With a branch that may yet ask for the result that is next in order.


class Operation:
    """One call of a step or a wait."""

    def __init__(self, records: Records, record: str) -> None:
        self.records, self.record = records, record

    async def start(self) -> None:
        """Comes before a step's function is called, or children are enqueued."""

    async def wait(self, wait: Wait) -> None:
        """Returns when the wait may have ended."""
        raise NotImplementedError

    async def end(self, at: int) -> None:
        """Comes before the handler is given the result, which there has been since `at`."""

    def close(self) -> None:
        raise NotImplementedError


class AsyncOperation(Operation):
    """It is reading from the store, unless it is running its step or is parked on `future`."""

    is_running = False
    future: Future | None = None
    waits_for: Wait | None = None  # While it is parked on a wait.
    parked_at = 0.0
    check_at = 0.0  # When to look for a deadlock next, if it is a gather.
    is_deadlocked = False  # Its children need the slot that the job has in its group.
    ended_at: int | None = None  # While it is parked with a result.

    def __init__(self, records: Records, record: str, branches: Branches) -> None:
        super().__init__(records, record)
        self._branches = branches
        self.outer_steps = _steps.get()
        self.task: Task = asyncio.current_task()  # type: ignore[assignment]

    async def start(self) -> None:
        # The results that are still to be repeated may lead to this step's being cancelled.
        if self.records.order.expected or self._branches.is_closed:
            await self._branches.park(self)
        await self._branches.save_order()
        self.is_running = True
        _steps.set((*self.outer_steps, self.record))

    async def wait(self, wait: Wait) -> None:
        self.waits_for, self.is_running = wait, False
        try:
            await self._branches.park(self)
        finally:
            self.records.note_branches()  # With no suspension, something else went on beside it.

    async def end(self, at: int) -> None:
        self.is_running = False
        if self._branches.is_alone(self) and self.records.order.is_next(self.record):
            self.records.order.add(self.record, self.outer_steps, in_parallel=False)
        else:
            self.ended_at = at
            await self._branches.park(self)

    def close(self) -> None:
        _steps.set(self.outer_steps)
        self._branches.remove(self)


class Branches:
    """The operations of one attempt on one event loop, and a task that looks after parked ones."""

    def __init__(self, records: Records) -> None:
        self._records, self._run = records, records.run
        self._loop = asyncio.get_running_loop()
        self._operations: dict[AsyncOperation, None] = {}
        self._driver: Task | None = None
        self._paused: Future | None = None
        self._cancelled: set[Task] = set()
        self._changes = 0  # How often an operation has begun, parked or ended.
        self._changed_at = time.monotonic()
        self._has_warned = False
        self.lock = asyncio.Lock()  # So that branches share one read or write of the records.
        self.is_closed = False

    def add(self, record: str) -> AsyncOperation:
        operation = AsyncOperation(self._records, record, self)
        self._operations[operation] = None
        self._changes += 1
        if not self.is_alone(operation):
            self._records.note_branches()
        return operation

    def remove(self, operation: AsyncOperation) -> None:
        del self._operations[operation]
        self._note_change()

    def _root(self) -> Task | None:
        root = self._run.root
        return root[0] if root and root[0].get_loop() is self._loop else None

    def is_alone(self, operation: AsyncOperation) -> bool:
        """Whether nothing can be racing it."""
        root = self._root()
        is_root = operation.task is root if root else not self._records.has_branches
        return is_root and len(self._operations) == 1

    @property
    def waits(self) -> list[Wait]:
        return [operation.waits_for for operation in self._parked() if operation.waits_for]

    def _parked(self) -> list[AsyncOperation]:
        return [each for each in [*self._operations] if each.future and not each.future.done()]

    async def park(self, operation: AsyncOperation) -> None:
        if self.is_closed:
            raise asyncio.CancelledError
        operation.future, operation.parked_at = self._loop.create_future(), time.monotonic()
        operation.check_at = operation.parked_at + _POLL
        if self._driver is None or self._driver.done():
            self._driver = self._loop.create_task(self._drive(), context=contextvars.Context())
        self._note_change()
        try:
            await operation.future
        finally:
            operation.future = operation.waits_for = operation.ended_at = None
            operation.is_deadlocked = False

    async def save_order(self) -> None:
        """Before anything is done that may depend on who won a race."""
        order = self._records.order
        if (needed := order.changes) > order.changes_saved:
            async with self.lock:
                if needed > order.changes_saved:
                    changes = order.changes
                    await self._records.save_order()
                    order.changes_saved = changes

    def _note_change(self) -> None:
        self._changes += 1
        self._changed_at = time.monotonic()
        self._end_pause()

    def _end_pause(self) -> None:
        if self._paused and not self._paused.done():
            self._paused.set_result(None)

    async def _pause(self, seen: int) -> None:
        """Until the next change. Other tasks give no notice, so it also ends by itself."""
        if seen != self._changes:
            return
        self._paused = self._loop.create_future()
        seconds = min(max((time.monotonic() - self._changed_at) / 4, 0.001), _POLL / 5)
        timer = self._loop.call_later(seconds, self._end_pause)
        try:
            await self._paused
        finally:
            timer.cancel()

    async def _drive(self) -> None:
        try:
            while not self.is_closed and (parked := self._parked()):
                if not all(operation.waits_for for operation in parked):
                    await _settle()
                seen = self._changes
                if self._resume_ended_waits() or self._resume_next():
                    continue
                if await self._is_order_lost():
                    self._resume_out_of_order()
                elif (tasks := await self._blocked()) is None:
                    await self._poll_store(_POLL)
                    await self._check_deadlock()
                    await self._pause(seen)
                elif not self._resume_out_of_order():
                    await self._suspend(tasks)
        except Exception as error:  # Or the job would wait for ever.
            await self._unwind(error, {operation.task for operation in self._operations})

    def _resume_ended_waits(self) -> bool:
        ended = [each for each in self._parked() if each.waits_for and each.waits_for.has_ended()]
        return self._resume(ended)

    def _is_reading(self) -> bool:
        """Whether an operation may be about to have a result that is older than the others."""
        return any(
            not each.is_running and (each.future is None or each.future.done())
            for each in self._operations
        )

    def _resume_next(self) -> bool:
        """Give the next result, or start the steps that waited for the last one to be repeated."""
        order, ready = self._records.order, [each for each in self._parked() if not each.waits_for]
        if not order.expected:
            return self._resume_new(ready)
        return self._resume([each for each in ready if order.is_next(each.record)])

    async def _is_order_lost(self) -> bool:
        """Whether a result is held for one that cannot come first, or would come too late."""
        held = [each.parked_at for each in self._parked() if not each.waits_for]
        if not (held and self._records.order.expected) or self._is_reading():
            return False
        run, seen = self._run, self._changes
        tasks = [*await tasks_of(run), *filter(None, [self._root()])]
        parked = {each.future for each in self._parked() if each.future}
        timeout = min(shortest_timeout(tasks, run.root), run.task.policy.timeout or math.inf)
        if time.monotonic() > min(held) + min(_LONG_WAIT, timeout / 2):
            self._records.order.expected.clear()
            return True
        is_blocked = blocked_on(parked, tasks, run.root, tasks, or_locks=True) is not None
        return is_blocked and seen == self._changes

    def _resume_out_of_order(self) -> bool:
        """No branch asks for the next result, as when the code has changed."""
        ready = {each.record: each for each in self._parked() if not each.waits_for}
        known = [ready[record] for record in self._records.order.expected if record in ready]
        return self._resume(known[:1]) or self._resume_new([*ready.values()])

    def _resume_new(self, ready: list[AsyncOperation]) -> bool:
        if steps := [each for each in ready if each.ended_at is None]:
            return self._resume(steps)
        if not ready or self._is_reading():
            return False
        return self._resume([min(ready, key=lambda each: each.ended_at or 0)])

    def _resume(self, operations: list[AsyncOperation]) -> bool:
        for operation in operations:
            if operation.ended_at is not None:
                self._records.order.add(operation.record, operation.outer_steps, in_parallel=True)
            assert operation.future
            operation.future.set_result(None)
        return bool(operations)

    async def _blocked(self) -> set[Task] | None:
        """The tasks of all the branches, if none of them can do anything until it is resumed."""
        if self._is_reading():
            return None
        run, root, seen = self._run, self._root(), self._changes
        parked = {each.future for each in self._parked() if each.future}
        steps = [each.task for each in self._operations if each.is_running]
        tasks = await tasks_of(run)
        if seen != self._changes:
            return None
        branches = {each.task for each in self._operations}.union([root] if root else tasks)
        if any(wait.error or wait.child_failed for wait in self.waits):
            return None if blocked_on(parked, steps, run.root, tasks) is None else branches
        if any(each.is_deadlocked for each in self._parked()):
            has_work = blocked_on(parked, steps, run.root, tasks) is None
            return None if has_work else awaited_by(branches, run.root, tasks)
        blocked = blocked_on(parked, branches, run.root, tasks)
        idle_for = time.monotonic() - self._changed_at
        if blocked is None:
            self._warn_if_held(idle_for)
        elif idle_for < min(_GRACE, (run.task.policy.timeout or _GRACE * 2) / 2):
            # A task that nothing awaits yet may be a branch, or a library's that never ends.
            return blocked_on(parked, blocked.union(tasks), run.root, tasks)
        return blocked

    def _warn_if_held(self, idle_for: float) -> None:
        is_idle = not any(operation.is_running for operation in self._operations)
        if is_idle and idle_for > _LONG_WAIT and not self._has_warned:
            self._has_warned = True
            logger.warning(
                "%s %s keeps its slot while it waits, because it also awaits something that is "
                "not durable, such as an asyncio timeout or sleep",
                self._run.task.name,
                self._run.job.id,
            )

    async def _poll_store(self, unless_within: float) -> None:
        if waits := self.waits:
            with contextlib.suppress(EchoMQError):  # The next poll may do better.
                await self._records.refresh(waits, unless_within)

    async def _check_deadlock(self) -> None:
        """A gather beside something that is not durable keeps the job's slot in its group."""
        now = time.monotonic()
        gathers = [each for each in self._parked() if each.waits_for and each.waits_for.is_gather]
        if gathers and now > gathers[0].check_at:
            gathers[0].check_at = now + _GRACE
            with contextlib.suppress(EchoMQError):
                gathers[0].is_deadlocked = await self._records.is_group_deadlocked()

    async def _suspend(self, tasks: set[Task] | None) -> None:
        records, seen = self._records, self._changes
        if any(wait.until for wait in self.waits):
            await self._poll_store(_FRESH)
        if records.has_branches:
            with contextlib.suppress(EchoMQError):  # No step has depended on it yet.
                await self.save_order()
            await _settle()  # A branch that has just ended may not have woken its parent yet.
            tasks = await self._blocked()
        waits = self.waits
        if tasks and waits and seen == self._changes and not any(w.has_ended() for w in waits):
            await self._unwind(suspension_for(waits, records.now, records.has_branches), tasks)

    async def _unwind(self, suspension: BaseException, tasks: set[Task]) -> None:
        """From the root down, as a second cancellation would cut short a branch's clean-up."""
        self._run.suspension, self.is_closed, self._cancelled = suspension, True, tasks
        if root := self._root():
            root.cancel()
            await asyncio.sleep(_GRACE)  # Unless the handler ends first, as it should.
        self._cancel(tasks - {root})

    def _cancel(self, tasks: Iterable[Task]) -> None:
        for task in tasks:
            if not task.cancelling():
                task.cancel()
        for operation in self._parked():  # Its task may have caught an earlier cancellation.
            operation.task.cancel()

    async def close(self, will_run_again: bool) -> None:
        """The handler has ended. Steps in flight are finished and saved; the rest is cancelled."""
        self.is_closed = True
        if self._driver:
            self._driver.cancel()
        waiting = self._cancelled.union(each.task for each in self._parked()) - {self._root()}
        tasks = waiting.union(operation.task for operation in self._operations)
        self._cancel(waiting)
        try:
            if will_run_again and not self._run.suspension:
                with contextlib.suppress(EchoMQError):
                    await self.save_order()
            while self._operations and not self._run.stop:
                await self._pause(self._changes)
        finally:
            self._cancel(tasks if self._operations else ())
        if tasks := {task for task in tasks if not task.done()}:
            await asyncio.wait(tasks, timeout=_GRACE)


async def _settle() -> None:
    for _ in range(_SETTLING):
        await asyncio.sleep(0)
