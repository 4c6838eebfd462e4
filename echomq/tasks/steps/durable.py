"""`step`, `sleep`, `wait_for` and `gather`, as a handler calls them."""

from __future__ import annotations

import asyncio
import contextlib
import inspect
import os
import sys
import threading
from collections.abc import Awaitable, Callable, Coroutine, Iterable, Iterator
from functools import partial
from types import CoroutineType
from typing import Any, ParamSpec, TypeVar, overload

import msgpack

from echomq import model
from echomq.backends.base import running
from echomq.errors import OUTAGES, EchoMQError, InvalidInput, SignalTimeout, StoreError
from echomq.model import Ending, Job, NackKind, State, Verdict
from echomq.model.job import FINISHED, FOREVER, SECOND
from echomq.queue import validation
from echomq.queue.budget import is_out_of_memory
from echomq.queue.headroom import was_full_lately
from echomq.queue.validation import Duration
from echomq.queue.watching import Key
from echomq.styles import ASYNCIO, BLOCKING, Style, block, twin_of, twins
from echomq.tasks.call import Call
from echomq.tasks.codec import PLAIN, Codec
from echomq.tasks.enqueue import handles_in, wrapped
from echomq.tasks.flow_graph import Jobs, read_jobs
from echomq.tasks.flows import FlowWriter, closure, pages_of
from echomq.tasks.handle import encoded
from echomq.tasks.retries import Fail
from echomq.tasks.steps.branches import Branches, Operation, logger
from echomq.tasks.steps.children import match_children, outcomes, pack_children, unpack_children
from echomq.tasks.steps.records import Attempt, Records, Suspend, Wait, suspension_for
from echomq.tasks.streams import Emitter, running_step

P = ParamSpec("P")
T = TypeVar("T")

_NO_SIGNAL = b""  # Saved in a signal's place once the wait for it has timed out.
_CLASSLESS = PLAIN - {list, dict}  # Any codec will do for these.
_MAX_CHILDREN = 500_000  # Their ids are one record.


class _Cancelling(Fail):
    """The store ends the job as cancelled, however its attempt ends."""


class Durable(Attempt):
    journal: Journal | None = None  # From its first step or wait until its handler ends.
    emitter: Emitter | None = None  # From its first chunk.
    records_used: int

    @property
    def has_unsaved_work(self) -> bool:
        return self.has_enqueued or bool(self.journal and self.journal.records.steps_running)

    def _perform(
        self, style: Style, kind: str, name: str, body: Callable[[Operation], Awaitable[T]]
    ) -> Coroutine[Any, Any, T]:
        record = f"{kind}:{validation.text(f'a {kind} name', name)}"
        self.lease()
        if self.task.batch:  # A retry may be in another batch, and would find the wrong values.
            raise Fail(f"{self.task.name} runs in batches, so it cannot have a durable {kind}")
        # Of several threads that come here at once, all get the same one.
        journal: Journal = self.journal or vars(self).setdefault("journal", Journal(self))
        return journal.perform(style, record, body)

    async def flush_stream(self, style: Style) -> None:
        """Wait until the chunks that it has emitted are stored."""
        raise NotImplementedError

    async def close_journal(self, style: Style) -> None:
        """For when the handler has ended. It raises the suspension, if there is one."""
        if journal := self.journal:
            await journal.close(style)
            self.records_used = len(journal.names_used)
            del self.journal
        if self.suspension:
            raise self.suspension

    async def _step(
        self, style: Style, name: str, function: Any, args: Any, kwargs: Any, operation: Operation
    ) -> tuple[Codec, bytes]:
        """Gives the step's result as it is stored, and the codec for it."""
        app, records, record = self.task.app, operation.records, operation.record
        if (saved := records.saved.get(record)) is not None:
            await operation.end(records.time_of(record) if records.has_branches else 0)
            return app.step_codecs.of(function), saved
        if was_full_lately(self.queue.backend):
            await self.check_room(style)
        await operation.start()
        records.steps_running.add(record)
        outer, pid = running_step.set(record), os.getpid()
        try:
            value = function(*args, **kwargs)
            kind = type(value)
            if kind is CoroutineType and style.blocking:
                value.close()
                raise Fail(f"the step {name!r} is async: use `await current().astep(...)`")
            if kind is CoroutineType or (kind not in PLAIN and inspect.isawaitable(value)):
                value = await value
            if os.getpid() != pid:  # The step forked, and its result is the parent's to save.
                raise SystemExit
            codec = app.codec if type(value) in _CLASSLESS else app.step_codecs.of(function)
            try:
                packed = encoded(codec, f"the result of the step {name!r}", value)
            except InvalidInput as error:  # It would be refused on every retry.
                raise Fail(str(error)) from None
            try:
                if self.emitter:  # Once the step is saved, nothing would emit them again.
                    await self.flush_stream(style)
                saved = await records.save(style, record, packed)
                await operation.end(FOREVER)
            except asyncio.CancelledError:  # Its work is done, and must not be done again.
                with contextlib.suppress(EchoMQError):
                    records.saved[record] = saved or await records.save(style, record, packed)
                raise
            return codec if saved is packed else app.step_codecs.of(function), saved
        finally:
            running_step.reset(outer)
            records.steps_running.discard(record)

    def step(self, name: str, function: Callable[P, T], /, *args: P.args, **kwargs: P.kwargs) -> T:
        """Call a function and save its result, so that later attempts do not call it again.

        After a retry, a crash or a durable wait, the task runs again from the top. Each step that
        was saved then returns its saved result. A step that was interrupted runs again.

        Args:
            name: Identifies the step within the job. Give each step its own name.
            function: The work. Only `astep` accepts an `async def`.
            *args: Positional arguments for the function.
            **kwargs: Keyword arguments for the function.

        Returns:
            The function's result, as it was saved.

        Raises:
            Fail: The result cannot be encoded, or the task is a batch task.

        Example:
            >>> charges = []
            >>> @app.task(backoff=0)
            ... def checkout(order: int) -> None:
            ...     current().step("charge", charges.append, order)
            ...     if current().attempt == 1:
            ...         raise ConnectionError("the mail server is down")
            >>> handle = checkout.enqueue(7)
            >>> Worker(app).run(burst=True)
            >>> handle.status().attempts, charges
            (2, [7])
        """
        body = partial(self._step, BLOCKING, name, function, args, kwargs)
        codec, packed = block(self._perform(BLOCKING, "step", name, body))
        return codec.decode(packed)  # type: ignore[no-any-return]

    @overload
    async def astep(
        self, name: str, function: Callable[P, Awaitable[T]], /, *args: P.args, **kwargs: P.kwargs
    ) -> T: ...
    @overload
    async def astep(
        self, name: str, function: Callable[P, T], /, *args: P.args, **kwargs: P.kwargs
    ) -> T: ...
    async def astep(self, name: str, function: Any, /, *args: Any, **kwargs: Any) -> Any:
        """Call a function, async or not, and save its result. This is `step` for async tasks.

        Later attempts get the result that was saved under `name`, and do not call `function` again.
        `args` and `kwargs` are passed to the function.
        """
        body = partial(self._step, ASYNCIO, name, function, args, kwargs)
        codec, packed = await self._perform(ASYNCIO, "step", name, body)
        return codec.decode(packed)

    async def _sleep(self, style: Style, name: str, duration: Duration) -> None:
        """Pause the job without holding a worker's slot. It spends no retry.

        The task later runs again from the top, on any worker, so put earlier work in a `step`.

        Args:
            name: Identifies this sleep within the job.
            duration: How long to sleep, counted from when the job first came here.
        """
        length = validation.micros("duration", duration)

        async def body(operation: Operation) -> None:
            records = operation.records
            until = await _deadline(style, records, operation.record, length)
            if records.now < until:
                await operation.wait(Wait(lambda: records.now >= until, until))
            await operation.end(until)

        await self._perform(style, "sleep", name, body)

    sleep, asleep = twins(_sleep)

    async def _wait_for(self, style: Style, name: str, timeout: Duration | None = None) -> Any:
        """Wait for `Handle.signal` without holding a worker's slot.

        The task later runs again from the top, so put earlier work in a `step`.

        Args:
            name: The signal's name. A signal that was sent earlier counts.
            timeout: The longest time to wait. By default there is no limit.

        Returns:
            The signal's value.

        Raises:
            SignalTimeout: The signal did not come in time.

        Example:
            >>> @app.task
            ... def publish() -> str:
            ...     return current().wait_for("approval", timeout=86_400)
            >>> handle = publish.enqueue()
            >>> handle.signal("approval", "yes")
            True
            >>> Worker(app).run(burst=True)
            >>> handle.result()
            'yes'
        """
        length = None if timeout is None else validation.micros("timeout", timeout)

        async def body(operation: Operation) -> bytes:
            records, record, until = operation.records, operation.record, 0
            saved = records.saved
            if record not in saved and length is not None:
                until = await _deadline(style, records, f"wait:{name}", length)

            def has_ended() -> bool:
                return record in saved or 0 < until <= records.now

            if not has_ended():
                await operation.wait(Wait(has_ended, until, record))
            if record not in saved:
                saved[record] = await records.save(style, record, _NO_SIGNAL)
            await operation.end(records.time_of(record) if saved[record] else until)
            return saved[record]

        value = await self._perform(style, "signal", name, body)
        if value == _NO_SIGNAL:
            raise SignalTimeout(f"the signal {name!r} did not come in time")
        return self.task.app.codec.decode(value)

    wait_for, await_for = twins(_wait_for)

    async def _gather(
        self, style: Style, name: str, given: Iterable[Call[Any]], allow_failures: bool
    ) -> list[Any]:
        app, calls = self.task.app, list(given)

        async def body(operation: Operation) -> tuple[list[Key], Jobs]:
            if not all(isinstance(call, Call) for call in calls) or len(calls) > _MAX_CHILDREN:
                raise Fail(f"gather takes up to {_MAX_CHILDREN:,} calls made by task.prepare")
            records, record = operation.records, operation.record
            row, jobs, keys = records.row, None, None
            if record not in records.saved:
                await operation.start()
                keys = await self._adopt(style, records, record, calls)
            if not keys:
                stored = unpack_children(records.saved[record])
                keys, jobs = await match_children(style, app.bus, name, calls, stored)
            while wait := _wait_for_children(operation, row, jobs, allow_failures):
                await operation.wait(wait)
                row = records.row
                jobs = await read_jobs(style, app.bus, [*dict.fromkeys(keys)], results=True)
            assert jobs is not None
            await operation.end(max((job.at for job in jobs.values() if job), default=0))
            return keys, jobs

        keys, jobs = await self._perform(style, "gather", name, body)
        return outcomes(app, keys, jobs, allow_failures)

    async def _adopt(
        self, style: Style, records: Records, record: str, children: list[Call[Any]]
    ) -> list[Key] | None:
        """Enqueue the children. None if a call that was cancelled had already enqueued its own."""
        if not children:
            records.saved[record] = await records.save(style, record, pack_children([]))
            return []
        app, holder = self.task.app, (self.queue.name, self.job.id)
        records.adopted.add(record)
        with wrapped(app, children) as outgoing:
            with _no_retry():
                graph, inherited = closure(children), (self.job.tags, self.job.group)
                writer = FlowWriter(app.bus, graph, outgoing.headers, holder, children, *inherited)
            if app.outcome_handlers:
                await app.offer_handlers(style, (call.queue for call in graph))

            def adoption() -> model.Adoption:
                keys = [writer.keys[child] for child in children]
                parents = pages_of([*dict.fromkeys(keys)])
                return model.Adoption(*self.lease(), parents, record, pack_children(keys))

            verdict = await writer.write(style, adoption, self)
            if verdict is Verdict.CANCELLING:
                raise _Cancelling(f"{self.job.id} is cancelled, so it may have no more children")
            if records.is_written(verdict):
                if app.enqueue_wrappers:
                    outgoing.handles = handles_in(app, writer, outgoing.calls)
                return [writer.keys[child] for child in children]
        await records.read_new(style)
        return None

    def gather(
        self, name: str, calls: Iterable[Call[T]], *, allow_failures: bool = False
    ) -> list[T]:
        """Run calls as child jobs, and wait for them without holding a worker's slot.

        The children take this job's group unless they have their own, and are cancelled with this
        job. The task later runs again from the top, so put earlier work in a `step`.

        Args:
            name: Identifies this gather within the job, so that its children are enqueued only
                once.
            calls: Up to 500,000 calls from `Task.prepare`.
            allow_failures: Return an exception in the place of a failed child's result. Without
                this, a child that fails makes this job dead.

        Returns:
            The children's results, in order.

        Example:
            >>> @app.task
            ... def total(count: int) -> int:
            ...     calls = [add.prepare(n, n) for n in range(count)]
            ...     return sum(current().gather("parts", calls))
            >>> handle = total.enqueue(4)
            >>> Worker(app).run(burst=True)
            >>> handle.result()
            12
        """
        return block(self._gather(BLOCKING, name, calls, allow_failures))

    @twin_of(gather)
    async def agather(
        self, name: str, calls: Iterable[Call[T]], *, allow_failures: bool = False
    ) -> list[T]:
        return await self._gather(ASYNCIO, name, calls, allow_failures)


async def _deadline(style: Style, records: Records, record: str, duration: int) -> int:
    """Of a wait that began when the job first came here, by the store's clock."""
    saved = records.saved.get(record)
    if saved is None or msgpack.unpackb(saved) > records.now:
        await records.read_clock(style)
    saved = saved or await records.save(style, record, msgpack.packb(records.now + duration))
    return int(msgpack.unpackb(saved))


def _wait_for_children(
    operation: Operation, row: Job, jobs: Jobs | None, tolerant: bool
) -> Wait | None:
    """None once a gather is over. `row` was read before `jobs`, which are None if just enqueued."""
    records, record = operation.records, operation.record
    wait = Wait(lambda: _counts(records.row) != _counts(row), is_gather=True, tolerant=tolerant)
    if jobs is None:
        return wait
    if not jobs or record in records.order.expected:
        return None
    states = [job.state if job else State.CANCELLED for job in jobs.values()]
    failed = sum(state in FINISHED and state is not State.COMPLETED for state in states)
    may_be_waiting = row.waiting or record in records.adopted
    is_counted = may_be_waiting or row.broken
    if records.has_branches and failed and not tolerant:
        # If the store fails the job, replaying the child revives it. That needs every failure that
        # the store has counted to be one of these.
        return Wait(child_failed=True) if is_counted and row.broken <= failed else None
    if may_be_waiting and not FINISHED.issuperset(states):
        return wait
    # An attempt may adopt children, and then be lost or fail before it can wait. With no branches,
    # the job's counts are those of its newest gather, which the store has yet to act on.
    newest = [name for name in records.saved if name.startswith("gather:")][-1:]
    return wait if is_counted and not records.has_branches and newest == [record] else None


def _counts(row: Job) -> tuple[int, ...]:
    """What changes when a gather is adopted or ends, or when a child fails."""
    return row.records, len(row.gathers), row.broken, not row.waiting


@contextlib.contextmanager
def _no_retry() -> Iterator[None]:
    """What is refused once would be refused on every retry."""
    try:
        yield
    except InvalidInput as error:
        raise Fail(str(error)) from None


class Journal:
    """The steps and waits that one attempt has under way, on its threads and event loops."""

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
        if suspension := self.run.suspension:
            await self._refuse(style, suspension)
        operation = self._open(style, record)
        try:
            if record in self.names_used:
                kind, _, name = record.partition(":")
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
            if is_out_of_memory(error):  # It is no failure, so the handler is not to see one.
                await operation.wait(Wait(error=Suspend(NackKind.FULL)))
            elif not record.startswith("step:"):
                # A handler that caught it would go on as if the wait had ended.
                await operation.wait(Wait(error=self._ending_for(error, record)))
            raise
        finally:
            operation.close()

    def _ending_for(self, error: Exception, record: str) -> BaseException:
        """How an attempt ends when a wait cannot be set up. An outage is not the job's failure."""
        if isinstance(error, _Cancelling):
            return Suspend(NackKind.JOIN)
        if not any(isinstance(each, OUTAGES) for each in (error, error.__cause__)):
            return error
        text = "%s %s is put off at %s, with no retry spent: %s"
        logger.warning(text, self.run.task.name, self.run.job.id, record, error)
        return Suspend(NackKind.RELEASE, SECOND, Ending.INTERRUPTED)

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

    async def _refuse(self, style: Style, suspension: BaseException) -> None:
        """What comes after a wait must not run yet: in a `finally`, or because it was caught.

        The handler's other threads go on until they too reach a wait.
        """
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


class BlockingOperation(Operation):
    """In a blocking handler nothing races it, and a wait unwinds the handler at once."""

    def __init__(self, journal: Journal, record: str) -> None:
        super().__init__(journal.records, record)
        self._journal = journal

    async def wait(self, wait: Wait) -> None:
        raise self._journal.unwind(wait)

    def close(self) -> None:
        self._journal.blocking_operations.discard(self)
