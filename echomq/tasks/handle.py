"""Handles: a job's result, status and cancellation from any process, and waiting on many jobs."""

from __future__ import annotations

import contextlib
import math
import time
from collections.abc import AsyncGenerator, AsyncIterator, Awaitable, Iterable, Iterator
from datetime import datetime
from typing import Any, Generic, NamedTuple, Protocol, TypeVar, cast

from echomq import ids, model
from echomq.backends.base import running
from echomq.errors import (
    EchoMQError,
    InvalidArguments,
    InvalidInput,
    JobCancelled,
    JobFailed,
    ResultExpired,
    ResultTimeout,
    StoreError,
    TooLarge,
)
from echomq.model import Admission, Job, State, Verdict
from echomq.model.job import FINISHED, moment
from echomq.model.tuning import MAX_RECORDS
from echomq.queue import Bus, Queue, Reason, validation
from echomq.queue.validation import Duration
from echomq.queue.watching import Key
from echomq.styles import ASYNCIO, BLOCKING, Style, block, iterate, twin_of, twins
from echomq.tasks.codec import Codec
from echomq.tasks.codec.values import Unencodable
from echomq.tasks.flow_graph import Flow, cancel_flow, read_flow
from echomq.tasks.streams import Chunk, LogEntry, follow, read_log

R = TypeVar("R", covariant=True)


class Client(Protocol):
    """What a handle needs of its app."""

    @property
    def bus(self) -> Bus: ...
    def queue(self, name: str) -> Queue: ...
    def codec_for(self, queue: str | None) -> Codec: ...


class Status(NamedTuple):
    """A job's state at one moment. Read its fields by name: a later release may add more."""

    id: str
    """The job's id."""
    queue: str
    """The name of its queue."""
    state: State
    """Its `State`, which is equal to a string such as "pending"."""
    since: datetime
    """When it entered that state or, while it is scheduled, when it is due."""
    attempts: int
    """How many times it has run. Continuing after a durable wait does not count."""
    failures: int
    """How many attempts have failed since it was enqueued or replayed."""
    lost: int
    """How many times its lease ran out, as when its worker was killed."""
    progress: Any
    """The last value that it gave to `Context.progress`, or None."""
    last_error: str | None
    """The text of its last error."""
    lease_expired: bool
    """True if it is active, but its worker has stopped renewing its lease."""
    tags: dict[str, str]
    """Its tags."""
    enqueued: datetime
    """When it was enqueued, from the time in its id."""
    started: datetime | None
    """When its current or latest attempt started."""
    ended: datetime | None
    """When it completed, died or was cancelled."""
    worker: str | None
    """The id of the worker of its current or latest attempt, if that is known."""


def encoded(codec: Codec, what: str, value: Any, limit: int = validation.MAX_BODY) -> bytes:
    try:
        return validation.body(what, codec.encode(value), limit)
    except Unencodable as error:
        raise InvalidArguments(f"{what}: {error}") from None


def outcome_of(codec: Codec, id: str, job: Job | None) -> Any:
    """An ended job's result, or the error that stands for it."""
    if job is None:
        return ResultExpired(f"{id} was removed, or its outcome is no longer kept")
    if job.state is State.COMPLETED:
        return codec.decode(job.result) if job.result else None
    if job.state is State.CANCELLED:
        why = f": {job.last_error}" if job.last_error and not job.faults else ""
        return JobCancelled(f"{id} was cancelled{why}")
    if job.state is not State.DEAD:
        return JobFailed(id, f"it was replayed, and is now {job.state}")
    return JobFailed(id, job.last_error or "")


def _seconds(timeout: Duration | None) -> float:
    return math.inf if timeout is None else validation.seconds("timeout", timeout)


class Handle(Generic[R]):
    """A reference to one job, to get its result, follow it or cancel it.

    `Task.enqueue` returns one. To use it in another process, pass its `id` to `App.handle`.

    Attributes:
        id: The job's id.
        admission: The `Admission`, which says whether the enqueue added a new job. It is None for a
            handle from `App.handle`.
    """

    __slots__ = ("_completed", "_queue", "admission", "app", "id")

    def __init__(
        self, app: Client, queue: str | None, id: str, admission: Admission | None
    ) -> None:
        self.app = app
        self._queue = queue
        self.id = id
        self.admission = admission

    async def locate(self, style: Style, deadline: float = math.inf) -> Queue:
        if self._queue is None:
            queue = await self.app.bus.find_queue(style, self.id, deadline)
            if queue is None:
                raise ResultExpired(
                    f"no queue has or minted {self.id}; if the id is your own, name its queue"
                )
            self._queue = queue.name
        return self.app.queue(self._queue)

    def wait_until_stored(self, style: Style, deadline: float) -> Awaitable[Queue]:
        """`locate`, for a caller that is going to wait for the job."""
        return self.locate(style, deadline)

    @property
    def _codec(self) -> Codec:
        """Once it is located."""
        return self.app.codec_for(self._queue)

    def remember(self, job: Job | None) -> None:
        if job and job.state is State.COMPLETED:
            self._completed = job

    async def _watch(
        self, style: Style, timeout: Duration | None, only_latest: bool = True
    ) -> AsyncGenerator[Job | None]:
        seconds = _seconds(timeout)
        deadline = time.monotonic() + seconds
        key = ((await self.wait_until_stored(style, deadline)).name, self.id)
        changes = _changes(style, self.app.bus, [key], deadline, only_latest)
        async with contextlib.aclosing(changes):
            async for _, job in changes:
                yield job
                if job is None or job.state in FINISHED:
                    return
        raise ResultTimeout(f"{self.id} did not finish in {seconds:g} s; handle.why() says why not")

    async def _result(self, style: Style, timeout: Duration | None) -> R:
        job = getattr(self, "_completed", None)
        if job is None:
            async with contextlib.aclosing(self._watch(style, timeout)) as changes:
                async for job in changes:
                    if keeps_no_result(job):
                        break
        return await self.value_of(style, job)

    async def value_of(self, style: Style, job: Job | None) -> R:
        """The result of a job that has ended or that keeps none; else the error that says why."""
        if job is None:
            raise await self._expired(style)
        if keeps_no_result(job):
            raise ResultExpired(f"{self.id} has keep=0, so its result is never stored")
        if job.stranded:
            job = await (await self.locate(style)).with_cause(style, job)
        outcome = outcome_of(self._codec, self.id, job)
        if job.state is State.COMPLETED:
            return cast(R, outcome)
        if job.state is State.DEAD and not job.stranded:
            for fault in (await (await self.locate(style)).send(style, model.Faults(self.id)))[-1:]:
                outcome.traceback = fault.traceback
                outcome.add_note(fault.traceback)
        raise outcome

    async def _expired(self, style: Style) -> EchoMQError:
        queue = await self.locate(style)
        cap = (await queue.send(style, model.Stats())).cap
        size = f"{cap / (1 << 20):,.4g} MiB" if cap >= 1 << 20 else f"{cap:,} bytes"
        return ResultExpired(
            f"{self.id} is not stored. It never was, it was removed, its keep has passed, or it "
            f"was trimmed to fit its queue's cap of {size} of outcomes (see keep_at_most) or "
            "to make room on a full server"
        )

    def result(self, timeout: Duration | None = None) -> R:
        """Wait for the job to end, and return its result.

        Args:
            timeout: The longest time to wait. By default there is no limit.

        Raises:
            JobFailed: The job is dead. The error has its last error and traceback as text.
            JobCancelled: The job was cancelled, or expired before it started.
            ResultExpired: The result is not stored. For example, its `keep` is 0 or has passed.
            ResultTimeout: The timeout passed. The job is not affected.

        Example:
            >>> handle = add.enqueue(1, 2)
            >>> Worker(app).run(burst=True)
            >>> handle.result(timeout=10)
            3
        """
        return block(self._result(BLOCKING, timeout))

    @twin_of(result)
    async def aresult(self, timeout: Duration | None = None) -> R:
        return await self._result(ASYNCIO, timeout)

    async def _status_of(self, style: Style, job: Job | None) -> Status:
        if job is None:
            raise await self._expired(style)
        progress = self._codec.decode(job.progress) if job.progress else None
        queue, run = await self.locate(style), job.last_run
        return Status(
            id=self.id,
            queue=queue.name,
            state=job.state,
            since=job.since,
            attempts=job.times_run,
            failures=job.failures,
            lost=job.lost,
            progress=progress,
            last_error=(await queue.with_cause(style, job)).last_error,
            lease_expired=job.lease_expired,
            tags=dict(job.tags),
            enqueued=ids.time_of(self.id),
            started=moment(run.started) if run else None,
            ended=job.since if job.state in FINISHED else None,
            worker=await queue.worker_name(style, run),
        )

    async def _status(self, style: Style) -> Status:
        """Return the job's `Status` now, without waiting for it to end.

        Raises:
            ResultExpired: The job is no longer stored.
        """
        queue = await self.locate(style)
        [job] = await queue.send(style, model.Get([self.id], payloads=False, results=False))
        return await self._status_of(style, job)

    status, astatus = twins(_status)

    async def _updates(self, style: Style, timeout: Duration | None) -> AsyncGenerator[Status]:
        last = None
        async with contextlib.aclosing(self._watch(style, timeout, False)) as changes:
            async for job in changes:
                if job is None and last:  # It ended with nothing kept.
                    return
                status = await self._status_of(style, job)
                # A renewal names the worker, which is no news of the job.
                if last is None or status != last._replace(worker=status.worker):
                    yield (last := status)

    def updates(self, timeout: Duration | None = None) -> Iterator[Status]:
        """Yield the job's `Status` now, at each report of progress, and when it ends.

        Args:
            timeout: The longest time to follow the job, in total. By default there is no limit.

        Raises:
            ResultTimeout: The job did not end in time.
            ResultExpired: The job is not stored.
        """
        return iterate(self._updates(BLOCKING, timeout))

    @twin_of(updates)
    def aupdates(self, timeout: Duration | None = None) -> AsyncIterator[Status]:
        return self._updates(ASYNCIO, timeout)

    async def _stream(
        self, style: Style, after: int | None, timeout: Duration | None
    ) -> AsyncGenerator[Chunk]:
        after = 0 if after is None else validation.whole("after", after, 0)
        queue = await self.wait_until_stored(style, time.monotonic() + _seconds(timeout))
        changes = self._watch(style, timeout)
        async with contextlib.aclosing(
            follow(style, queue, changes, after, self._codec.decode)
        ) as items:
            async for item in items:
                if isinstance(item, list):
                    for chunk in item:
                        yield chunk
                elif item is None or item.state is not State.COMPLETED:
                    await self.value_of(style, item)  # It raises.

    def stream(self, after: int | None = None, timeout: Duration | None = None) -> Iterator[Chunk]:
        """Yield each `Chunk` that the job emits, until the job completes.

        If the job ends in another way, this yields its chunks and then raises as `result` does.

        Args:
            after: The `position` of the last chunk that you have. By default it starts at the
                first.
            timeout: The longest time to follow the job, in total. By default there is no limit.

        Example:
            >>> @app.task
            ... def spell(word: str) -> None:
            ...     for letter in word:
            ...         current().emit(letter)
            >>> handle = spell.enqueue("hi")
            >>> Worker(app).run(burst=True)
            >>> [chunk.value for chunk in handle.stream()]
            ['h', 'i']
        """
        return iterate(self._stream(BLOCKING, after, timeout))

    @twin_of(stream)
    def astream(
        self, after: int | None = None, timeout: Duration | None = None
    ) -> AsyncIterator[Chunk]:
        return self._stream(ASYNCIO, after, timeout)

    async def _logs(self, style: Style) -> list[LogEntry]:
        """Return what the job has logged so far. Its task needs the option `logs=True`.

        Raises:
            ResultExpired: The job is no longer stored.
        """
        queue = await self.locate(style)
        [job] = await queue.send(style, model.Get([self.id], payloads=False, results=False))
        if job is None:
            raise await self._expired(style)
        return await read_log(style, queue, job)

    logs, alogs = twins(_logs)

    async def _cancel(self, style: Style, *, flow: bool = False) -> bool:
        """Cancel the job, and the children that it started with `Context.gather`.

        A waiting job is cancelled at once. A running job is told to stop: a coroutine is cancelled,
        a process is killed, and a thread sees `Context.cancelled`.

        Args:
            flow: Also cancel every job that this one depends on.

        Returns:
            False if it was too late, because the job had completed or was already cancelled.

        Example:
            >>> add.enqueue(1, 2).cancel()
            True
        """
        queue = await self.locate(style)
        if flow:
            return await cancel_flow(style, self.app.bus, queue.name, self.id) > 0
        return await queue.cancel_job(style, self.id)

    cancel, acancel = twins(_cancel)

    async def _signal(self, style: Style, name: str, value: Any = None) -> bool:
        """Send a signal to the job, which receives it with `Context.wait_for`.

        The signal is stored, so it may be sent before the job waits for it.

        Args:
            name: The signal's name.
            value: What `wait_for` returns.

        Returns:
            False if it is too late, or if the job already has a signal with this name.

        Raises:
            TooLarge: The value is over 16 MiB, or the job has too many steps and signals.
        """
        name = f"signal:{validation.text('a signal name', name)}"
        queue = await self.locate(style)
        body = encoded(self._codec, "the signal's value", value)
        verdict = await queue.write(style, model.Signal(self.id, name, body))
        if verdict is Verdict.FULL:
            raise TooLarge(f"{self.id} already has the limit of {MAX_RECORDS:,} steps and signals")
        return verdict is Verdict.OK

    signal, asignal = twins(_signal)

    async def _flow(self, style: Style) -> Flow:
        """Return the `Flow` of this job: the job and every job that it depends on."""
        return await read_flow(style, self.app.bus, (await self.locate(style)).name, self.id)

    flow, aflow = twins(_flow)

    def why(self) -> Reason:
        """Return the `Reason` why the job is not running, such as a delay or a rate limit.

        Example:
            >>> add.enqueue(1, 2).why().code
            'no-worker'
        """
        return block(self.locate(BLOCKING)).why(self.id)

    @twin_of(why)
    async def awhy(self) -> Reason:
        return await (await self.locate(ASYNCIO)).awhy(self.id)

    def replay(self) -> None:
        """Run a dead job again, with all its retries available.

        Raises:
            ReplayRefused: The job is not dead, another job has its unique key, or a job that it
                depends on did not complete.
        """
        block(self.locate(BLOCKING)).replay(self.id)

    @twin_of(replay)
    async def areplay(self) -> None:
        await (await self.locate(ASYNCIO)).areplay(self.id)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Handle) and (self.app, self.id) == (other.app, other.id)

    def __hash__(self) -> int:
        return hash(self.id)

    def __repr__(self) -> str:
        return f"<Handle {self.id}>"


async def _changes(
    style: Style, bus: Bus, keys: Iterable[Key], deadline: float, only_latest: bool = False
) -> AsyncGenerator[tuple[Key, Job | None]]:
    """A job that waits for others lends out its slot meanwhile, as they may need it."""
    run: Any = running.get(None)
    has_lent = False

    async def lend(unfinished: list[Key]) -> None:
        nonlocal has_lent
        if run and not (run.is_forked or run.ended):
            has_lent = await run.executor.lend_slot(run, style, unfinished)

    changes = bus.watcher.changes(style, keys, deadline, lend, only_latest)
    try:
        async with contextlib.aclosing(changes):
            async for change in changes:
                yield change
    finally:
        if has_lent:
            await run.executor.reclaim_slot(run, style)


def keeps_no_result(job: Job | None) -> bool:
    """Whether waiting for the job's result would be in vain."""
    if job is None or job.keep:
        return False
    is_kept_for_its_stream = job.state is State.COMPLETED and job.stream.length and not job.result
    return job.state not in FINISHED or bool(is_kept_for_its_stream)


async def _finished(
    style: Style, handles: list[Handle[R]], timeout: Duration | None
) -> AsyncGenerator[tuple[int, Job | None]]:
    """Each handle's position, and its job once waiting longer would add nothing."""
    if not handles:
        return
    bus, deadline = handles[0].app.bus, time.monotonic() + _seconds(timeout)
    positions: dict[tuple[str, str], list[int]] = {}
    for position, handle in enumerate(handles):
        if handle.app is not handles[0].app:
            raise InvalidInput("the handles belong to different apps")
        queue = await handle.wait_until_stored(style, deadline)
        positions.setdefault((queue.name, handle.id), []).append(position)
    changes = _changes(style, bus, positions, deadline)
    async with contextlib.aclosing(changes):
        async for key, job in changes:
            if job is None or job.state in FINISHED or keeps_no_result(job):
                for position in positions.pop(key, ()):
                    yield position, job
                if not positions:
                    return
    raise ResultTimeout(f"{len(positions):,} of {len(handles):,} jobs did not finish in time")


async def _as_completed(
    style: Style, handles: list[Handle[R]], timeout: Duration | None
) -> AsyncGenerator[Handle[R]]:
    async with contextlib.aclosing(_finished(style, handles, timeout)) as finished:
        async for position, job in finished:
            handles[position].remember(job)
            yield handles[position]


def as_completed(
    handles: Iterable[Handle[R]], timeout: Duration | None = None
) -> Iterator[Handle[R]]:
    """Yield each handle as soon as its job ends, whether or not it succeeded.

    Args:
        handles: Handles from one app.
        timeout: The longest time to wait for all of them. By default there is no limit.

    Raises:
        ResultTimeout: Some jobs did not end in time.
    """
    return iterate(_as_completed(BLOCKING, list(handles), timeout))


@twin_of(as_completed)
def aas_completed(
    handles: Iterable[Handle[R]], timeout: Duration | None = None
) -> AsyncIterator[Handle[R]]:
    return _as_completed(ASYNCIO, list(handles), timeout)


async def _gather(
    style: Style, handles: list[Handle[R]], timeout: Duration | None, return_exceptions: bool
) -> list[Any]:
    results: list[Any] = [None] * len(handles)
    async with contextlib.aclosing(_finished(style, handles, timeout)) as finished:
        async for position, job in finished:
            try:
                results[position] = await handles[position].value_of(style, job)
            except EchoMQError as error:
                if not return_exceptions or isinstance(error, StoreError):
                    raise
                results[position] = error
    return results


def gather(
    handles: Iterable[Handle[R]],
    timeout: Duration | None = None,
    *,
    return_exceptions: bool = False,
) -> list[R]:
    """Wait for many jobs, and return their results in the order of the handles.

    Inside a task, prefer `Context.gather`, which survives a restart of the worker.

    Args:
        handles: Handles from one app.
        timeout: The longest time to wait for all of them. By default there is no limit.
        return_exceptions: Put a job's error in the place of its result, instead of raising it.

    Raises:
        JobFailed: A job is dead. The other errors of `Handle.result` are raised too.
        ResultTimeout: Some jobs did not end in time.

    Example:
        >>> handles = [add.enqueue(n, n) for n in range(3)]
        >>> Worker(app).run(burst=True)
        >>> gather(handles, timeout=10)
        [0, 2, 4]
    """
    return block(_gather(BLOCKING, list(handles), timeout, return_exceptions))


@twin_of(gather)
async def agather(
    handles: Iterable[Handle[R]],
    timeout: Duration | None = None,
    *,
    return_exceptions: bool = False,
) -> list[R]:
    return await _gather(ASYNCIO, list(handles), timeout, return_exceptions)
