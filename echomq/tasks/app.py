"""The app: its declarations, and the bus that its jobs go to."""

from __future__ import annotations

import os
import sys
import threading
from collections.abc import Callable, Iterable, Iterator
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any, TypeVar

from echomq import ids, model
from echomq.backends.base import Backend
from echomq.errors import InvalidInput
from echomq.forks import ProcessLocal, is_importing_main
from echomq.queue import Bus, Queue, connect, validation
from echomq.queue.batching import chunks
from echomq.styles import ASYNCIO, BLOCKING, Closing, Style, block, twins
from echomq.tasks.call import Call
from echomq.tasks.declaring import Declarations
from echomq.tasks.handle import Handle
from echomq.tasks.identity import module_name
from echomq.tasks.schedules import Recurring, ScheduleInfo
from echomq.tasks.submitting import Outgoing, submit_many, submit_wrapped

if TYPE_CHECKING:
    from echomq.backends.valkey.urls import Durability

R = TypeVar("R")

DEFAULT_URL = "valkey://localhost:6379"
_connecting = ProcessLocal(lambda: threading.RLock())


def default_url() -> str:
    return os.environ.get("ECHOMQ_URL") or DEFAULT_URL


class App(Declarations, Closing):
    """With no `url` it uses ECHOMQ_URL, else a local server.

    Apps that share a queue each own the schedules and limits that they declare. They are told apart
    by their `name` or, with none, by their tasks. The other options are `connect`'s.
    """

    def __init__(
        self,
        url: str | Backend | Bus | None = None,
        *,
        name: str | None = None,
        prefix: str | None = None,
        durability: Durability | None = None,
        timeout: validation.Duration | None = None,
        clock: Callable[[], float] | None = None,
    ) -> None:
        super().__init__()
        self.name = None if name is None else validation.text("an app's name", name)
        self.module = module_name(sys._getframe(1).f_globals)
        self.state = SimpleNamespace()  # For what start-up hooks open.
        self._options: dict[str, Any] = {
            "prefix": prefix,
            "durability": durability,
            "timeout": timeout,
            "clock": clock,
        }
        self._queue_names: set[str] = set()
        self._bus: Bus | None = None
        self._url = url
        if is_importing_main():
            self.around_enqueue(self._refuse_during_import)

    def _refuse_during_import(self, outgoing: Outgoing) -> Iterator[None]:
        """Each child of a script with no guard would enqueue its jobs again, without end."""
        if is_importing_main():
            raise InvalidInput("enqueue under `if __name__ == '__main__':`")
        yield

    @property
    def bus(self) -> Bus:
        return self._bus or self._connect()

    def _connect(self) -> Bus:
        url = default_url() if self._url is None else self._url
        bus = url if isinstance(url, Bus) else connect(url, **self._options)
        with _connecting.get():
            self._bus = self._bus or bus
            return self._bus

    def use(self, url: str | Backend | Bus | None) -> str | Backend | Bus | None:
        """Send jobs elsewhere from now on. Gives what was in use, still open, to go back to."""
        previous, self._bus, self._url = self._bus or self._url, None, url
        return previous

    def queue(self, name: str = "default") -> Queue:
        return (self._bus or self._connect()).queue(name)

    def checked_queue_name(self, name: Any) -> str:
        if not isinstance(name, str) or name not in self._queue_names:
            self._queue_names.add(name := validation.queue_name(name))
        return str(name)

    def handle(self, id: str, queue: str | None = None) -> Handle[Any]:
        """A handle for any job. Only an id that the caller chose needs its `queue`."""
        return Handle(self, queue and validation.queue_name(queue), ids.validate(id), None)

    async def submit_one(self, style: Style, call: Call[R]) -> Handle[R]:
        if call.wiring or self.enqueue_wrappers:
            return await submit_wrapped(style, self, call)
        coalescer = self.queue(call.queue).coalescer
        id, admission = await coalescer.submit(style, call.options, call.payload)
        return Handle(self, call.queue, id, admission)

    def enqueue_many(self, calls: Iterable[Call[R]]) -> list[Handle[R]]:
        """Enqueue calls in batches. It is not atomic: see `PartialEnqueue`."""
        return block(submit_many(BLOCKING, self, calls))

    async def aenqueue_many(self, calls: Iterable[Call[R]]) -> list[Handle[R]]:
        return await submit_many(ASYNCIO, self, calls)

    async def _schedule(self, style: Style, *schedules: Recurring) -> None:
        """Save schedules at run time. One that has the same name and queue is replaced."""
        if not all(isinstance(schedule, Recurring) for schedule in schedules):
            raise InvalidInput("schedule takes echomq.Recurring(name, call, cron=... or every=...)")
        for queue in dict.fromkeys(schedule.queue for schedule in schedules):
            stored = (schedule.stored for schedule in schedules if schedule.queue == queue)
            for chunk in chunks(stored, lambda schedule: len(schedule.spec)):
                await self.queue(queue).send(style, model.SaveSchedules(put=chunk))

    schedule, aschedule = twins(_schedule)

    async def _unschedule(self, style: Style, name: str, *, queue: str = "default") -> bool:
        """False if the queue had no such schedule."""
        command = model.SaveSchedules(drop=[validation.text("a schedule's name", name)])
        return await self.queue(queue).send(style, command) > 0

    unschedule, aunschedule = twins(_unschedule)

    async def _list_schedules(
        self, style: Style, queue: str = "default", *, offset: int = 0, limit: int = 100
    ) -> list[ScheduleInfo]:
        """A page of a queue's schedules, from the next to tick on."""
        found: list[ScheduleInfo] = []
        validation.whole("offset", offset, 0)
        while len(found) < validation.whole("limit", limit, 0):
            command = model.Schedules(offset + len(found), limit - len(found))
            _, page = await self.queue(queue).send(style, command)
            if not page:
                break
            found += (ScheduleInfo.of(queue, schedule) for schedule in page)
        return found

    schedules, aschedules = twins(_list_schedules)

    async def _close(self, style: Style) -> None:
        if self._bus:
            await self._bus.backend.shut(style)

    def __repr__(self) -> str:
        return f"<App with {len(self.tasks)} tasks>"
