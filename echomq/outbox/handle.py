"""Handles for jobs whose rows may still be in the table."""

from __future__ import annotations

import contextlib
import math
import time
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from typing import TypeVar

from echomq import ids, model
from echomq.errors import (
    EchoMQError,
    InvalidInput,
    NotWritten,
    QueueFull,
    ResultExpired,
    ResultTimeout,
)
from echomq.forks import start_background_thread
from echomq.outbox.delivery import Sent
from echomq.outbox.relay import Relay, keeps_its_place
from echomq.outbox.rows import Row, jobs_of
from echomq.outbox.sender import Written
from echomq.outbox.table import Stored, Where
from echomq.queue import Queue
from echomq.queue.headroom import with_room
from echomq.styles import Style
from echomq.tasks.handle import Client, Handle

R = TypeVar("R")

_SENDERS_TURN = 1.0  # After so many seconds, a handle sends its row itself.
_MOST_WRAPS = 500  # An id has only the low bits of its row's number.


class OutboxHandle(Handle[R]):
    """Its first use sees to it that the job is in the store, if its row was committed.

    Until then `admission` is None. If a unique key made it a duplicate, `id` then changes too.
    """

    __slots__ = ("_first_id", "_has_arrived", "_relays", "_row", "_written")

    def __init__(
        self, app: Client, queue: str | None, id: str, relays: Sequence[Relay] = ()
    ) -> None:
        super().__init__(app, queue, id, None)
        self._first_id, self._relays = id, relays
        self._has_arrived = False
        self._written: Written | None = None

    def set_row(self, written: Written, row: Row) -> None:
        """For the process that wrote the row, which need not search for it."""
        self._written, self._row = written, row._replace(body=b"")
        self._relays = (written.relay,)

    def __hash__(self) -> int:
        return hash(self._first_id)

    async def locate(self, style: Style, deadline: float = math.inf) -> Queue:
        if not self._has_arrived:
            await self._arrive(style, deadline)
        return await super().locate(style, deadline)

    async def wait_until_stored(self, style: Style, deadline: float) -> Queue:
        """Its row may be waiting for room in a full queue."""
        backend, left = self.app.bus.backend, max(deadline - time.monotonic(), 0)
        try:
            return await with_room(
                style, backend, None, lambda _: self.locate(style, deadline), left
            )
        except QueueFull as error:
            raise ResultTimeout(f"{self.id} is still in its outbox: {error}") from error

    async def _arrive(self, style: Style, deadline: float) -> None:
        written, pause = self._written, 0.0002
        patience = min(deadline, time.monotonic() + _SENDERS_TURN)
        while written and written.is_queued and time.monotonic() < patience:
            await style.sleep(pause := min(pause * 1.5, 0.02))
        if written and self._row.key in written.results:
            self._take(written.results[self._row.key])
        elif await self._is_stored(style, deadline):
            self._has_arrived = True
        else:
            # A row is deleted only after its job is stored, so the caller's next read is sound.
            for relay in self._relays:
                await self._on_a_thread(style, relay, self._send_row, deadline)
            is_pending = written and not (written.has_commit or self._has_arrived)
            if is_pending and not await self._is_stored(style, deadline):
                raise ResultExpired(
                    f"{self.id} is not stored: its transaction has not committed or was rolled "
                    "back, or its outcome is no longer kept"
                )

    def _take(self, sent: Sent) -> None:
        self._has_arrived, self.admission = True, sent.admission
        if not self._row.is_flow:
            self.id = sent.id

    async def _is_stored(self, style: Style, deadline: float) -> bool:
        bus = self.app.bus
        if self._queue is None:
            queue = await bus.find_queue(style, self.id, deadline)
            self._queue = queue.name if queue else None
            return queue is not None
        command = model.Get([self.id], payloads=False, results=False)
        return (await bus.watcher.read(style, self._queue, command, deadline))[0] is not None

    async def _on_a_thread(
        self, style: Style, relay: Relay, work: Callable[[Relay], None], deadline: float
    ) -> None:
        """The caller's own thread may be in the very transaction that has not committed yet."""
        done: Future[None] = Future()
        event = style.event()

        def run() -> None:
            try:
                work(relay)
                done.set_result(None)
            except BaseException as error:
                done.set_exception(error)
            event.set()
            relay.table.release()

        if not (relay.table.is_shared and start_background_thread(run)):
            return work(relay)
        await event.wait(None if deadline == math.inf else max(deadline - time.monotonic(), 0.5))
        if not done.done():
            raise ResultTimeout(f"{self.id} could not be looked up in {relay.table.name} in time")
        done.result()

    def _send_row(self, relay: Relay) -> None:
        if self._written:
            found = relay.table.select(Where(numbers=[self._row.number]), (), 1, bodies=False)
            found = [stored for stored in found if stored.key == self._row.key]
        else:
            found = self._search(relay)
        for stored in found:
            self._row = stored.row._replace(body=b"")
            while stored.ordered and not stored.sent and _is_behind_others(relay, stored):
                done = relay.run_once(early=True)
                if not (done.sent or done.has_more):
                    break
            for _, result in relay.read_and_send({stored.number: stored.key}):
                if isinstance(result, Sent):
                    self._take(result)
                elif isinstance(result, EchoMQError) and keeps_its_place(result):
                    raise result
                elif result:
                    raise NotWritten(f"{self.id} is waiting in {relay.table.name}: {result}")

    def _search(self, relay: Relay) -> list[Stored]:
        bits, step = ids.number_bits(self.id), ids.OUTBOX_NUMBERS
        for last in relay.table.select(Where(), ("-number",), 1, bodies=False):
            numbers = [*range(last.number - (last.number - bits) % step, 0, -step)[:_MOST_WRAPS]]
            found = relay.table.select(Where(relay.destination, numbers), (), _MOST_WRAPS)
            return [stored for stored in found if self._is_in(stored)]
        return []

    def _is_in(self, stored: Stored) -> bool:
        queues = [stored.queue]
        with contextlib.suppress(InvalidInput):
            queues = [job.queue for job in reversed(jobs_of(stored.row))]
        for from_last, queue in enumerate(queues):
            if stored.row.id_at(from_last) == self.id:
                self._queue = queue
                return True
        return False


def _is_behind_others(relay: Relay, stored: Stored) -> bool:
    where = Where(relay.destination, due_by=stored.due, sent=False)
    first = relay.table.select(where, ("due", "number"), 1, bodies=False)
    return bool(first) and first[0].number != stored.number
