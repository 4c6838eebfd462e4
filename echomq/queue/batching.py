"""Cutting work into short commands, and letting concurrent enqueues share one, with no timer.

A caller that finds nothing in flight sends at once. Those that arrive meanwhile go together next.

A signal handler may raise, or enqueue, between any two steps of a thread. So threads take no lock:
each change is one atomic operation on a dict, and clean-up is safe to do twice.
"""

from __future__ import annotations

import asyncio
import contextvars
import copy
import threading
import time
from bisect import bisect_left
from collections.abc import Awaitable, Callable, Iterable, Iterator, Sequence
from functools import partial
from itertools import accumulate, groupby
from operator import itemgetter
from typing import Any, TypeVar

from echomq.backends.base import Backend, Request
from echomq.errors import (
    EchoMQError,
    NotWritten,
    OutcomeUnknown,
    PartialEnqueue,
    QueueFull,
    StoreError,
    StoreFull,
    Unavailable,
)
from echomq.forks import ProcessLocal
from echomq.interrupts import is_interrupt
from echomq.model import Admission, Admitted, Enqueue, Options, WhenFull
from echomq.model.tuning import BATCH, BYTES
from echomq.queue import headroom
from echomq.queue.backpressure import Write
from echomq.queue.budget import giving_way, is_out_of_memory, write_or_give_way
from echomq.queue.headroom import current_writer
from echomq.styles import ASYNCIO, BLOCKING, Style, ThreadEvent, block

T = TypeVar("T")
Answer = tuple[str, Admission]
# A job, when it was given, the future for its answer or its error, and any job that gave it.
Caller = tuple[Options, bytes, float, Any, headroom.Writer | None]

PLAIN_BATCH = 1000  # For jobs with no options but `keep`.
_ENQUEUED = Admission.ENQUEUED  # Looking it up in the enum is slow.
_MAX_WAIT = 1.0  # After this long, a thread stops waiting for the request ahead of its own.
_SOON = 0.02  # Callers whose deadlines are this close fail together.
_LATE = 0.5  # How long past its deadline a thread waits to be told what became of its job.
_KEY = 0  # The only key of a dict that stands for a lock, and is taken with `setdefault`.


def chunks(items: Iterable[T], size_of: Callable[[T], int] | None = None) -> Iterator[list[T]]:
    chunk: list[T] = []
    size = 0
    for item in items:
        chunk.append(item)
        size += size_of(item) if size_of else 0
        if len(chunk) == BATCH or size >= BYTES:
            yield chunk
            chunk, size = [], 0
    if chunk:
        yield chunk


def next_enqueue(
    options: Sequence[Options], payloads: Sequence[bytes], start: int = 0, limit: int = PLAIN_BATCH
) -> tuple[Enqueue, int]:
    """The command for the jobs from `start` on, and how many of them it holds."""
    kinds = options[start : start + limit]
    is_uniform = kinds.count(kinds[0]) == len(kinds)
    most = PLAIN_BATCH if is_uniform and kinds[0].is_plain else BATCH
    window = payloads[start : start + min(most, limit)]
    if sum(map(len, window)) > BYTES:
        window = window[: bisect_left([*accumulate(map(len, window))], BYTES) + 1]
    if is_uniform:
        return Enqueue([(kinds[0], window)]), len(window)
    runs = groupby(zip(kinds, window, strict=False), itemgetter(0))
    return Enqueue([(kind, [payload for _, payload in run]) for kind, run in runs]), len(window)


def partial_enqueue(
    receipts: list[T], in_flight: int, error: StoreError, later: dict[int, T] | None = None
) -> PartialEnqueue:
    done, in_doubt = len(receipts), later or not isinstance(error, NotWritten)
    unknown = range(done, done + in_flight if in_doubt else done)
    doubt = f" and {len(unknown):,} more may have been" if unknown else ""
    message = f"{done:,} jobs were enqueued{doubt}: {error}"
    return PartialEnqueue(message, receipts, unknown, later)


class _Batch:
    """Jobs that go in one request. It outlives a caller that is interrupted or out of time."""

    def __init__(self, callers: list[Caller]) -> None:
        self._command, count = _command_for(callers)
        self.callers = self._sent = callers[:count]
        self.owner: dict[int, object] = {}  # The thread that is sending it.
        self.is_over = False
        self._request = Request()

    def unanswered(self) -> list[Caller]:
        return [caller for caller in self.callers if not caller[3].done()]

    async def send(self, style: Style, backend: Backend, queue: str) -> Exception | None:
        """Answer everyone or, at the first deadline, those out of time. Gives the error, if any."""
        request, callers = self._request, self.unanswered()
        if callers and request.reply is None:
            if len(callers) < len(self._sent) and not request.in_doubt:
                self._command, self._sent = _command_for(callers)[0], callers
            request.began = min(map(itemgetter(2), callers))
            request.deadline = request.began + backend.timeout
            if backend.unconfirmed_at > request.began:
                request.deadline = min(backend.deadline_of(c[2], c[4]) for c in callers)
            write = partial(backend.send_request, style, queue, self._command, request)
            try:
                # No headroom, as jobs may share the batch with producers.
                request.reply = await write_or_give_way(style, backend, queue, write)
            except EchoMQError as error:
                if is_interrupt(error):
                    raise
                may_go_on = request.in_doubt or isinstance(error, Unavailable)
                if may_go_on and time.monotonic() >= request.deadline:
                    callers = _out_of_time(callers, backend)
                _fail(callers, error)
                return copy.copy(error)
        if reply := request.reply:
            answers: list[Answer | Exception] = [*zip(reply.ids, reply.admissions, strict=True)]
            for position, full in reply.refused.items():
                answers[position] = QueueFull(queue, *full)
            for caller, answer in zip(self._sent, answers, strict=True):
                if not caller[3].done():
                    caller[3].set_result(answer)
        self.is_over = True
        return None


def _only_answer(queue: str, reply: Admitted) -> Answer:
    if reply.refused:
        raise QueueFull(queue, *reply.refused[0])
    return reply.ids[0], reply.unusual.get(0, _ENQUEUED)


def _patiently(
    style: Style, run: headroom.Writer | None, write: Write[Answer], past_cap: bool
) -> Awaitable[Answer]:
    return headroom.patiently(style, run, partial(write, past_cap), enqueues=True)


def _may_give_way(error: BaseException) -> bool:
    """For a caller that sent alone. A job has its headroom to try first."""
    return is_out_of_memory(error) and not current_writer()


def _command_for(callers: list[Caller]) -> tuple[Enqueue, int]:
    options, payloads, *_ = zip(*callers[:PLAIN_BATCH], strict=True)
    return next_enqueue(options, payloads)


def _out_of_time(callers: list[Caller], backend: Backend) -> list[Caller]:
    soon = time.monotonic() + _SOON
    return [caller for caller in callers if backend.deadline_of(caller[2], caller[4]) <= soon]


def _fail(callers: list[Caller], error: Exception) -> None:
    """Each raises a copy: an error that its own traceback refers to is never freed at once."""
    bare = copy.copy(error)
    for _, _, _, future, _ in callers:
        if not future.done():
            future.set_result(bare)


class _ThreadFuture(ThreadEvent):
    """A waiting thread's future. It is set with its answer or, with none, to send a batch."""

    __slots__ = ("answer", "batch")

    def __init__(self) -> None:
        super().__init__()
        self.answer: Answer | Exception | None = None
        self.batch: dict[int, _Batch | None] = {}  # The one that took its job; None once it left.

    def done(self) -> bool:
        return self.answer is not None

    def set_result(self, answer: Answer | Exception) -> None:
        self.answer = answer
        self.set()


class _State:
    def __init__(self) -> None:
        self.lock: dict[int, tuple[int]] = {}  # The call that is in flight, as its thread's id.
        self.threads: dict[_ThreadFuture, Caller] = {}  # Those that are in no batch yet.
        self.loops: dict[asyncio.AbstractEventLoop, list[Caller]] = {}  # With a request in flight.
        self.tasks: set[asyncio.Task[None]] = set()


class Coalescer:
    def __init__(self, backend: Backend, queue: str) -> None:
        self._backend, self._queue = backend, queue
        self._state = ProcessLocal(_State)

    def submit(
        self, style: Style, options: Options, payload: bytes, wait: float | None = None
    ) -> Awaitable[Answer]:
        """`wait` is for how long to wait for room in a full queue."""
        if (run := current_writer()) or wait:
            once = partial(self._write, style, run, options, payload)
            write = partial(_patiently, style, run, once)
            return headroom.with_room(style, self._backend, run, write, wait)
        return (self._from_thread if style.blocking else self._from_task)(options, payload)

    async def _write(
        self,
        style: Style,
        run: headroom.Writer | None,
        options: Options,
        payload: bytes,
        past_cap: bool,
    ) -> Answer:
        """On a full server a job's write goes alone, since the headroom is its own."""
        if not (past_cap or (run and headroom.was_full_lately(self._backend))):
            try:
                shared = self._from_thread if style.blocking else self._from_task
                return await shared(options, payload, run)
            except StoreFull as error:
                if not (run and is_out_of_memory(error)):
                    raise
        command = Enqueue([(options, [payload])], WhenFull.ADMIT if past_cap else WhenFull.SKIP)
        reply = await headroom.send(style, self._backend, self._queue, command, run)
        return _only_answer(self._queue, reply)

    async def _give_way(self, style: Style, options: Options, payload: bytes) -> Answer:
        write = partial(self._backend.send, style, self._queue, Enqueue([(options, [payload])]))
        reply = await giving_way(style, self._backend, self._queue, write)
        return _only_answer(self._queue, reply)

    async def _from_thread(
        self, options: Options, payload: bytes, run: headroom.Writer | None = None
    ) -> Answer:
        state, call, future = self._state.get(), (threading.get_ident(),), None
        try:
            lock = state.lock
            owner = lock.get(_KEY) if state.threads else lock.setdefault(_KEY, call)
            if owner == call:  # This call or, if a signal's handler is enqueuing, one beneath it.
                command = Enqueue([(options, [payload])])
                reply = await self._backend.send(BLOCKING, self._queue, command)
                answer = _only_answer(self._queue, reply)
            else:
                future = _ThreadFuture()
                answer = self._wait(state, call, (options, payload, time.monotonic(), future, run))
            _leave(state, call, future)
        except BaseException as error:
            _leave(state, call, future)
            if future or not _may_give_way(error):
                raise
            return await self._give_way(BLOCKING, options, payload)
        return answer

    def _wait(self, state: _State, call: tuple[int], caller: Caller) -> Answer:
        _, _, began, future, run = caller
        max_wait = min(_MAX_WAIT, self._backend.timeout / 2)
        state.threads[future] = caller
        while future.answer is None:
            waited = time.monotonic() - began
            if not (batch := future.batch.get(_KEY)):
                if waited >= max_wait or state.lock.setdefault(_KEY, call) is call:
                    state.lock[_KEY] = call
                    _start_batch(state, call, caller)
                else:
                    future.block(max_wait - waited)
            elif batch.owner.setdefault(_KEY, call) is call:
                batch.callers = [c for c in batch.callers if c[3].batch.get(_KEY) is batch]
                block(batch.send(BLOCKING, self._backend, self._queue))
            elif (left := self._backend.deadline_of(began, run) + _LATE - time.monotonic()) > 0:
                _unlock(state, call)
                future.block(min(_MAX_WAIT, left))
            else:
                raise OutcomeUnknown(f"{self._backend} has not answered, and may have the job")
        if isinstance(future.answer, Exception):
            raise copy.copy(future.answer)
        return future.answer  # type: ignore[no-any-return]

    async def _from_task(
        self, options: Options, payload: bytes, run: headroom.Writer | None = None
    ) -> Answer:
        state, loop = self._state.get(), asyncio.get_running_loop()
        if (waiting := state.loops.get(loop)) is not None:
            future: asyncio.Future[Answer | Exception] = loop.create_future()
            waiting.append((options, payload, time.monotonic(), future, run))
            if isinstance(answer := await future, Exception):
                raise copy.copy(answer)
            return answer
        waiting = []
        try:
            state.loops[loop] = waiting
            reply = await self._backend.send(ASYNCIO, self._queue, Enqueue([(options, [payload])]))
            self._hand_over(state, loop, waiting)
        except BaseException as error:
            self._hand_over(state, loop, waiting)
            if not _may_give_way(error):
                raise
            return await self._give_way(ASYNCIO, options, payload)
        return _only_answer(self._queue, reply)

    def _hand_over(self, state: _State, loop: Any, waiting: list[Caller]) -> None:
        if not waiting:
            state.loops.pop(loop, None)
            return
        # A task of its own sends the others, so that no caller's cancellation can.
        sending = self._send_for_tasks(state, loop, waiting)
        task = loop.create_task(sending, context=contextvars.Context())
        state.tasks.add(task)
        task.add_done_callback(lambda task: _finish(state, task, loop, waiting))

    async def _send_for_tasks(self, state: _State, loop: Any, waiting: list[Caller]) -> None:
        if state.loops.get(loop) is not waiting:
            return  # An interrupt made the caller hand over twice.
        try:
            waiting = state.loops[loop] = waiting.copy()
            while waiting:
                batch = _Batch(waiting)
                while error := await batch.send(ASYNCIO, self._backend, self._queue):
                    late = _out_of_time(waiting[len(batch.callers) :], self._backend)
                    text = f"{self._backend} has not answered the commands before this one"
                    _fail(late, error if isinstance(error, Unavailable) else Unavailable(text))
                await asyncio.sleep(0)  # Those just answered may have more.
                del waiting[: len(batch.callers)]
        except Exception as error:
            _fail(waiting, error)
        finally:
            _finish(state, None, loop, waiting)


def _finish(state: _State, task: Any, loop: Any, waiting: list[Caller]) -> None:
    """Callers are left only if their task was cancelled, perhaps before it began."""
    state.tasks.discard(task)
    if state.loops.get(loop) is waiting:
        del state.loops[loop]
        if waiting:
            text = "the enqueue was interrupted, and may or may not have been written"
            _fail(waiting, OutcomeUnknown(text))


def _start_batch(state: _State, call: tuple[int], caller: Caller) -> None:
    """Take the waiting jobs. Another thread may be taking them too, and each goes to one batch."""
    batch = _Batch([caller, *(c for c in list(state.threads.values()) if c is not caller)])
    batch.owner[_KEY] = call
    for _, _, _, future, _ in batch.callers:
        if future.batch.setdefault(_KEY, batch) is not batch and future is caller[3]:
            return
        state.threads.pop(future, None)


def _leave(state: _State, call: tuple[int], future: _ThreadFuture | None) -> None:
    """Give up all that a call holds, and wake those that can go on."""
    if future:
        state.threads.pop(future, None)
        batch = future.batch.setdefault(_KEY, None)
        if batch and batch.owner.get(_KEY) is call:
            batch.owner.clear()
        if batch and not batch.owner and not batch.is_over:
            for caller in batch.callers:
                caller[3].set()
        future.batch[_KEY] = None
    _unlock(state, call)


def _unlock(state: _State, call: tuple[int]) -> None:
    if state.lock.get(_KEY) is call:
        state.lock.clear()
    if state.threads and not state.lock:
        for future in [*state.threads][:1]:
            future.set()
