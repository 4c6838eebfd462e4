"""Letting concurrent enqueues share a round trip, with no timer.

A caller that finds the line clear sends at once. Those that arrive meanwhile go together next.
"""

from __future__ import annotations

import asyncio
import contextvars
import copy
import threading
from collections.abc import Awaitable
from typing import Any

from echomq.backends.port import Backend
from echomq.errors import OutcomeUnknown
from echomq.forks import reset_after_fork
from echomq.model import Admission, Admitted, Enqueue, Options
from echomq.queue.batching import PLAIN_BATCH, next_enqueue
from echomq.styles import ASYNCIO, BLOCKING, Style, ThreadBell

Answer = tuple[str, Admission]

_PATIENCE = 1.0


def _command_for(callers: list[tuple[Options, bytes, Any]]) -> tuple[Enqueue, int]:
    options, payloads, _ = zip(*callers[:PLAIN_BATCH], strict=True)
    return next_enqueue(options, payloads)


def _answers(reply: Admitted) -> list[Answer]:
    return [*zip(reply.ids, reply.admissions, strict=True)]


def _shared(error: BaseException) -> Exception:
    """One caller's own copy of the error that its batch met."""
    if isinstance(error, Exception):
        return copy.copy(error)
    return OutcomeUnknown("the enqueue was interrupted, and may or may not have been written")


class _Ticket(ThreadBell):
    """A waiting thread is rung with its answer or, with none, to send the next batch itself."""

    __slots__ = ("answer", "thread")
    thread: int
    answer: Answer | Exception | None


class Coalescer:
    def __init__(self, backend: Backend, queue: str) -> None:
        self._backend, self._queue = backend, queue
        reset_after_fork(self)

    def reset(self) -> None:
        self._lock = threading.RLock()  # A signal's handler may enqueue.
        self._sender = 0  # The thread that has a batch in flight, if any.
        self._threads: list[tuple[Options, bytes, _Ticket]] = []
        # A loop is listed while it has a batch in flight.
        self._loops: dict[
            asyncio.AbstractEventLoop, list[tuple[Options, bytes, asyncio.Future[Answer]]]
        ] = {}
        self._tasks: set[asyncio.Task[None]] = set()

    def submit(self, style: Style, options: Options, payload: bytes) -> Awaitable[Answer]:
        return (self._from_thread if style.blocking else self._from_task)(options, payload)

    async def _from_thread(self, options: Options, payload: bytes) -> Answer:
        thread, ticket = threading.get_ident(), None
        with self._lock:
            if self._sender in (0, thread):
                self._sender = thread
            else:
                ticket = _Ticket()
                ticket.answer, ticket.thread = None, thread
                self._threads.append((options, payload, ticket))
        if ticket:
            return self._wait(ticket)
        try:
            reply = await self._backend.send(BLOCKING, self._queue, Enqueue([(options, [payload])]))
        finally:
            self._hand_over()
        return reply.ids[0], reply.unusual.get(0, Admission.ENQUEUED)

    def _wait(self, ticket: _Ticket) -> Answer:
        try:
            while ticket.answer is None:
                ticket.block(_PATIENCE)
                if ticket.answer is None:  # Its turn has come, or the sender is slow or gone.
                    self._send_for_threads(ticket)
        except BaseException:
            with self._lock:
                self._threads = [waiting for waiting in self._threads if waiting[2] is not ticket]
                if self._sender == ticket.thread:
                    self._hand_over()
            raise
        if isinstance(ticket.answer, Exception):
            raise ticket.answer
        return ticket.answer

    def _send_for_threads(self, own: _Ticket) -> None:
        with self._lock:
            if not any(waiting[2] is own for waiting in self._threads):
                return  # Another thread is carrying its job.
            self._sender = own.thread
            command, count = _command_for(self._threads)
            batch, self._threads = self._threads[:count], self._threads[count:]
        answers: list[Any] = []
        try:
            answers = _answers(self._backend.run(self._queue, command))
        except BaseException as error:
            answers = [_shared(error) for _ in batch]
            if not isinstance(error, Exception):
                raise
        finally:
            for (_, _, ticket), answer in zip(batch, answers, strict=True):
                ticket.answer = answer
                ticket.ring()
            self._hand_over()

    def _hand_over(self) -> None:
        with self._lock:
            self._sender = self._threads[0][2].thread if self._threads else 0
            if self._threads:
                self._threads[0][2].ring()

    async def _from_task(self, options: Options, payload: bytes) -> Answer:
        loop = asyncio.get_running_loop()
        waiting = self._loops.get(loop)
        if waiting is not None:
            future = loop.create_future()
            waiting.append((options, payload, future))
            return await future  # type: ignore[no-any-return]
        waiting = self._loops[loop] = []
        try:
            reply = await self._backend.send(ASYNCIO, self._queue, Enqueue([(options, [payload])]))
        finally:
            if waiting:
                # A task of its own carries the others, so that no caller's cancellation can.
                task = loop.create_task(self._send_for_tasks(loop), context=contextvars.Context())
                self._tasks.add(task)
                task.add_done_callback(lambda task: self._retire(task, loop, waiting))
            else:
                del self._loops[loop]
        return reply.ids[0], reply.unusual.get(0, Admission.ENQUEUED)

    async def _send_for_tasks(self, loop: asyncio.AbstractEventLoop) -> None:
        waiting = self._loops[loop]
        while True:
            waiting[:] = [caller for caller in waiting if not caller[2].done()]
            if not waiting:
                del self._loops[loop]
                return
            command, count = _command_for(waiting)
            try:
                answers = _answers(await self._backend.send(ASYNCIO, self._queue, command))
            except Exception as error:
                _fail(waiting[:count], error)
            else:
                for (_, _, future), answer in zip(waiting, answers, strict=False):
                    if not future.done():
                        future.set_result(answer)
            del waiting[:count]
            await asyncio.sleep(0)  # Those just answered may have more.

    def _retire(self, task: asyncio.Task[None], loop: Any, waiting: list[Any]) -> None:
        self._tasks.discard(task)
        if self._loops.get(loop) is waiting:  # The task was cancelled.
            del self._loops[loop]
            _fail(waiting, asyncio.CancelledError())


def _fail(
    callers: list[tuple[Options, bytes, asyncio.Future[Answer]]], error: BaseException
) -> None:
    for _, _, future in callers:
        if not future.done():
            future.set_exception(_shared(error))
