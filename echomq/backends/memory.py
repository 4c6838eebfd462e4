"""The in-memory backend: the single writer of some model states."""

from __future__ import annotations

import secrets
import threading
import time
from collections.abc import Callable, Iterable, Sequence
from typing import TypeVar, cast

from echomq import ids, model
from echomq.backends.base import Backend, Listener, Outcomes, Queues, no_number_left
from echomq.backends.valkey.commands import COMMANDS, Entry
from echomq.errors import InvalidInput
from echomq.forks import ProcessLocal
from echomq.model import Command, QueueState
from echomq.model.functions import transact
from echomq.model.job import SECOND
from echomq.styles import Event, Style

R = TypeVar("R")

_WRITE = Entry(script="")  # The traits of a command that only the model has.


class _Threads:
    """What the threads of one process share. A child keeps the queues, and none of this."""

    def __init__(self) -> None:
        self.lock = threading.Lock()
        self.waiters: dict[Event, Sequence[str]] = {}
        self.listeners: dict[Listener, None] = {}


class Broker(Backend):
    """The backend behind `memory://`: queues that live in this process until it exits.

    Pass one to `connect` or `App` to share it, or to start from a prepared state. Commands take
    turns under one lock.

    Args:
        initial: One `model.QueueState` or several to start from.
        clock: A function that returns Unix seconds. The default is the real time.
    """

    def __init__(
        self,
        initial: QueueState | Iterable[QueueState] = (),
        *,
        clock: Callable[[], float] | None = None,
    ) -> None:
        states = [initial] if isinstance(initial, QueueState) else initial
        states = [state for state in states if state.number]  # 0 is a queue that was never used.
        self._states = {state.name: state for state in states}
        if len({state.number for state in self._states.values()}) < len(states):
            raise InvalidInput("each initial state needs a name and a number of its own")
        self.clock, self.has_real_clock = clock or time.time, clock is None
        self.address, self.is_private = f"memory://{secrets.token_hex(8)}", True
        self._markers: set[str] = set()
        self._threads = ProcessLocal(_Threads)

    def snapshot(self, queue: str = "default") -> QueueState:
        """Return the state of `queue`. It takes no lock, and later commands do not change it."""
        return self._states.get(queue) or QueueState(queue, 0)

    async def send(
        self, style: Style, queue: str, command: Command[R], fail_fast: bool = False
    ) -> R:
        kind: type = type(command)
        if kind is Queues:
            return cast(R, {name: s.number for name, s in dict(self._states).items() if s.number})
        if kind is Outcomes:
            return cast(R, cast(Outcomes, command).of(list(self._states.values())))
        entry = COMMANDS.get(kind, _WRITE)
        if entry.reads_only or kind is model.Watch:  # Here every job is watched already.
            return transact(self.snapshot(queue), command, self._now())[1]
        threads = self._threads.get()
        with threads.lock:
            state = self._states.get(queue) or self._blank(queue, entry.creates_queue)
            q, reply = transact(state, command, self._now())
            if state.number or queue == model.LIMITERS:
                self._states[queue] = q.freeze()
            for listener in [*threads.listeners]:
                for id in q.changed:
                    listener.on_change(queue, id, q.rows.get(id))
            if q.wake:
                self._markers.add(queue)
                for event, queues in dict(threads.waiters).items():
                    if queue in queues:
                        event.set()
        return reply

    def _now(self) -> int:
        return round(self.clock() * SECOND)

    def _blank(self, queue: str, registers: bool) -> QueueState:
        if not registers:
            return QueueState(queue, 0)
        number = max((state.number for state in self._states.values()), default=0) + 1
        if number > ids.MAX_NODE:
            raise no_number_left(queue)
        return QueueState(queue, number)

    async def wait(self, style: Style, queues: Sequence[str], timeout: float) -> str | None:
        event, deadline = style.event(), time.monotonic() + timeout
        threads = self._threads.get()
        try:
            while True:
                with threads.lock:
                    for queue in queues:
                        if queue in self._markers:
                            self._markers.remove(queue)
                            return queue
                    threads.waiters[event] = queues
                if (left := deadline - time.monotonic()) <= 0:
                    return None
                await event.wait(left)
        finally:
            threads.waiters.pop(event, None)

    def listen(self, listener: Listener) -> None:
        self._threads.get().listeners[listener] = None

    def is_listening(self) -> bool:
        return True

    def __repr__(self) -> str:
        return "memory://"
