"""Letting concurrent writes share one command, with no timer.

A caller that finds nothing in flight sends at once. Those that arrive meanwhile go together next.

A signal handler may raise, or write, between any two steps of a thread. So threads take no lock:
each change is one atomic operation on a dict, and clean-up is safe to do twice.
"""

from __future__ import annotations

import asyncio
import contextvars
import copy
import math
import threading
import time
from abc import ABC, abstractmethod
from collections.abc import Sequence
from functools import partial
from operator import itemgetter
from typing import Any, Generic, TypeVar

from echomq.backends.base import Backend, Request
from echomq.errors import EchoMQError, OutcomeUnknown, Unavailable
from echomq.forks import ProcessLocal
from echomq.interrupts import is_interrupt
from echomq.model import Command
from echomq.queue.budget import giving_way, is_out_of_memory, write_or_give_way
from echomq.queue.headroom import Writer, current_writer
from echomq.styles import ASYNCIO, BLOCKING, Style, ThreadEvent, block

W = TypeVar("W")  # A write, but for its body.
A = TypeVar("A")  # Its answer.
# A write, its body, when it was given, the future for its answer or error, and any job behind it.
Caller = tuple[Any, bytes, float, Any, Writer | None]

_MOST = 1000  # No command holds more writes.
_MAX_WAIT = 1.0  # After this long, a thread stops waiting for the request ahead of its own.
_SOON = 0.02  # Callers whose deadlines are this close fail together.
_LATE = 0.5  # How long past its deadline a thread waits to be told what became of its write.
_NEAR = 0.003  # If no batch is answered sooner, the time goes on the network and not on work.
_LEAST_HALF = 16
_KEY = 0  # The only key of a dict that stands for a lock, and is taken with `setdefault`.


class _Batch:
    """Writes that go in one request. It outlives a caller that is interrupted or out of time."""

    def __init__(self, coalescer: Coalescer[Any, Any], callers: list[Caller]) -> None:
        self._coalescer = coalescer
        self._command, count = self._command_for(callers)
        self.callers = self._sent = callers[:count]
        self.owner: dict[int, object] = {}  # The thread that is sending it.
        self.is_over = False
        self._request = Request()

    def _command_for(self, callers: list[Caller]) -> tuple[Command[Any], int]:
        writes, bodies, *_ = zip(*callers[:_MOST], strict=True)
        return self._coalescer.command_for(writes, bodies)

    def unanswered(self) -> list[Caller]:
        return [caller for caller in self.callers if not caller[3].done()]

    async def send(self, style: Style, backend: Backend, queue: str) -> Exception | None:
        """Answer everyone or, at the first deadline, those out of time. Gives the error, if any."""
        request, callers = self._request, self.unanswered()
        if callers and request.reply is None:
            if len(callers) < len(self._sent) and not request.in_doubt:
                self._command, self._sent = self._command_for(callers)[0], callers
            request.began = min(map(itemgetter(2), callers))
            request.deadline = request.began + backend.timeout
            if backend.unconfirmed_at > request.began:
                request.deadline = min(backend.deadline_of(c[2], c[4]) for c in callers)
            write = partial(backend.send_request, style, queue, self._command, request)
            try:
                # No headroom, as jobs may share the batch with producers.
                gives_way = self._coalescer.gives_way
                sent = write_or_give_way(style, backend, queue, write) if gives_way else write()
                request.reply = await sent
            except EchoMQError as error:
                if is_interrupt(error):
                    raise
                may_go_on = request.in_doubt or isinstance(error, Unavailable)
                if may_go_on and time.monotonic() >= request.deadline:
                    callers = _out_of_time(callers, backend)
                _fail(callers, error)
                return copy.copy(error)
        if reply := request.reply:
            for caller, answer in zip(self._sent, self._coalescer.answers_in(reply), strict=True):
                if not caller[3].done():
                    caller[3].set_result(answer)
        self.is_over = True
        return None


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
        self.answer: Any = None
        self.batch: dict[int, _Batch | None] = {}  # The one that took its write; None once left.

    def done(self) -> bool:
        return self.answer is not None

    def set_result(self, answer: object) -> None:
        self.answer = answer
        self.set()


class _State:
    def __init__(self) -> None:
        self.lock: dict[int, tuple[int]] = {}  # The call that is in flight, as its thread's id.
        self.threads: dict[_ThreadFuture, Caller] = {}  # Those that are in no batch yet.
        self.loops: dict[asyncio.AbstractEventLoop, list[Caller]] = {}  # With a request in flight.
        self.tasks: set[asyncio.Task[None]] = set()


class Coalescer(ABC, Generic[W, A]):
    """Sends one kind of write to one queue."""

    gives_way = False  # Whether a full server gives up outcomes before it refuses these writes.
    overlaps = False  # Whether async callers have work of their own to do between writes.

    def __init__(self, backend: Backend, queue: str) -> None:
        self._backend, self._queue = backend, queue
        self._state = ProcessLocal(_State)

    @abstractmethod
    def command_for(self, writes: Sequence[W], bodies: Sequence[bytes]) -> tuple[Command[Any], int]:
        """The command for the first of the writes, and how many of them it holds."""

    @abstractmethod
    def answers_in(self, reply: Any) -> Sequence[A | Exception]:
        """One for each write."""

    @abstractmethod
    def _lone_command(self, write: W, body: bytes) -> Command[Any]: ...

    @abstractmethod
    def _lone_answer(self, reply: Any) -> A: ...

    def _may_give_way(self, error: BaseException) -> bool:
        """For a caller that sent alone. A job has its headroom to try first."""
        return self.gives_way and is_out_of_memory(error) and not current_writer()

    async def _give_way(self, style: Style, write: W, body: bytes) -> A:
        send = partial(self._backend.send, style, self._queue, self._lone_command(write, body))
        return self._lone_answer(await giving_way(style, self._backend, self._queue, send))

    async def _from_thread(self, write: W, body: bytes, run: Writer | None = None) -> A:
        state, call, future = self._state.get(), (threading.get_ident(),), None
        try:
            lock = state.lock
            owner = lock.get(_KEY) if state.threads else lock.setdefault(_KEY, call)
            if owner == call:  # This call or, if a signal's handler is writing, one beneath it.
                command = self._lone_command(write, body)
                reply = await self._backend.send(BLOCKING, self._queue, command)
                answer = self._lone_answer(reply)
            else:
                future = _ThreadFuture()
                answer = self._wait(state, call, (write, body, time.monotonic(), future, run))
            _leave(state, call, future)
        except BaseException as error:
            _leave(state, call, future)
            if future or not self._may_give_way(error):
                raise
            return await self._give_way(BLOCKING, write, body)
        return answer

    def _wait(self, state: _State, call: tuple[int], caller: Caller) -> A:
        _, _, began, future, run = caller
        max_wait = min(_MAX_WAIT, self._backend.timeout / 2)
        state.threads[future] = caller
        while future.answer is None:
            waited = time.monotonic() - began
            if not (batch := future.batch.get(_KEY)):
                if waited >= max_wait or state.lock.setdefault(_KEY, call) is call:
                    state.lock[_KEY] = call
                    _start_batch(self, state, call, caller)
                else:
                    future.block(max_wait - waited)
            elif batch.owner.setdefault(_KEY, call) is call:
                batch.callers = [c for c in batch.callers if c[3].batch.get(_KEY) is batch]
                block(batch.send(BLOCKING, self._backend, self._queue))
            elif (left := self._backend.deadline_of(began, run) + _LATE - time.monotonic()) > 0:
                _unlock(state, call)
                future.block(min(_MAX_WAIT, left))
            else:
                raise OutcomeUnknown(f"{self._backend} has not answered, and may have the write")
        if isinstance(future.answer, Exception):
            raise copy.copy(future.answer)
        return future.answer  # type: ignore[no-any-return]

    async def _from_task(self, write: W, body: bytes, run: Writer | None = None) -> A:
        state, loop = self._state.get(), asyncio.get_running_loop()
        if (waiting := state.loops.get(loop)) is not None:
            future: asyncio.Future[A | Exception] = loop.create_future()
            waiting.append((write, body, time.monotonic(), future, run))
            if isinstance(answer := await future, Exception):
                raise copy.copy(answer)
            return answer
        waiting = []
        try:
            state.loops[loop] = waiting
            reply = await self._backend.send(ASYNCIO, self._queue, self._lone_command(write, body))
            self._hand_over(state, loop, waiting)
        except BaseException as error:
            self._hand_over(state, loop, waiting)
            if not self._may_give_way(error):
                raise
            return await self._give_way(ASYNCIO, write, body)
        return self._lone_answer(reply)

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
            answered, quickest = 0, math.inf
            while waiting:
                # In two halves, one runs while the other is stored. That doubles the round trips.
                half = max((len(waiting) + answered + 1) // 2, _LEAST_HALF)
                overlaps, began = self.overlaps and quickest < _NEAR, time.monotonic()
                batch = _Batch(self, waiting[:half] if overlaps else waiting)
                while error := await batch.send(ASYNCIO, self._backend, self._queue):
                    late = _out_of_time(waiting[len(batch.callers) :], self._backend)
                    text = f"{self._backend} has not answered the commands before this one"
                    _fail(late, error if isinstance(error, Unavailable) else Unavailable(text))
                answered, quickest = len(batch.callers), min(quickest, time.monotonic() - began)
                del waiting[:answered]
                if not overlaps or len(waiting) < _LEAST_HALF:
                    answered = 0
                    await asyncio.sleep(0)  # Those just answered may have more.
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
            text = "the write was interrupted, and may or may not have been stored"
            _fail(waiting, OutcomeUnknown(text))


def _start_batch(
    coalescer: Coalescer[Any, Any], state: _State, call: tuple[int], caller: Caller
) -> None:
    """Take the waiting writes. Another thread may be taking them too; each goes to one batch."""
    others = [c for c in list(state.threads.values()) if c is not caller]
    batch = _Batch(coalescer, [caller, *others])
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
