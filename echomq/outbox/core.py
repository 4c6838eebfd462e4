"""`BaseOutbox`: all of an outbox that does not depend on the ORM."""

from __future__ import annotations

import hashlib
import math
import time
from collections.abc import Callable, Iterable, Sequence
from datetime import datetime
from typing import Any, NamedTuple

from echomq.errors import InvalidInput
from echomq.forks import ProcessLocal
from echomq.model.job import SECOND, moment
from echomq.outbox.handle import OutboxHandle
from echomq.outbox.relay import BATCH, HEAD_START, Relay, logger, now
from echomq.outbox.rows import Batch
from echomq.outbox.sender import Sender, Written
from echomq.outbox.table import MAX_DESTINATION, Table, Where
from echomq.queue import Bus, validation
from echomq.queue.validation import Duration
from echomq.tasks.app import App
from echomq.tasks.call import Call
from echomq.tasks.enqueue import wrapped
from echomq.tasks.handle import Handle

# Given each row's columns but `number`, it inserts them in order and gives their numbers.
Insert = Callable[[list[dict[str, Any]]], Sequence[int]]

_LOOK_FOR = 1.0


class WaitingRow(NamedTuple):
    """A row that has not been sent. Read its fields by name."""

    number: int
    """The row's number, for `retry` and `discard`."""
    id: str
    """The id of its job, or of the last job of its flow."""
    queue: str
    """The name of the job's queue."""
    task: str
    """The name of the job's task."""
    created: datetime
    """When the row was written."""
    failures: int
    """How many times sending it has failed."""
    error: str
    """Why it last failed."""


class BaseOutbox:
    """An ORM's outbox calls `write` in the caller's transaction, and `committed` after it.

    Making one adds it to `app.outboxes`, so that the app's workers relay its rows.
    """

    def __init__(self, app: App, storage: Table, destination: str | None = None) -> None:
        if not isinstance(app, App):
            raise InvalidInput(f"an outbox takes an echomq.App, not {validation.shown(app)}")
        self.app, self.storage = app, storage
        self._name = None if destination is None else validation.text("destination", destination)
        self._senders: ProcessLocal[dict[Bus, tuple[Relay, Sender]]] = ProcessLocal(dict)
        self._written_to: Bus | None = None
        app.outboxes.append(self)

    def _parts(self, bus: Bus) -> tuple[Relay, Sender]:
        known = self._senders.get()
        if parts := known.get(bus):
            return parts
        for other in [*known][:-3]:  # Each test of an app may bring a bus of its own.
            known.pop(other, None)
        backend = bus.backend
        name = backend.address if backend.is_private else self._name or backend.address
        if len(name) > MAX_DESTINATION:
            name = f"{name[:150]}...{hashlib.sha256(name.encode()).hexdigest()[:32]}"
        relay = Relay(self.app, bus, self.storage, name)
        return known.setdefault(bus, (relay, Sender(relay)))

    @property
    def current_relay(self) -> Relay:
        """The relay for the bus that the app uses now."""
        return self._parts(self.app.bus)[0]

    @property
    def destination(self) -> str:
        """What this outbox's rows are labelled with. It relays only rows with this label."""
        return self.current_relay.destination

    @property
    def may_have_rows(self) -> bool:
        """False if the jobs stay in this process's memory, and it has written no row for them."""
        return not self.app.bus.backend.is_private or self._written_to is self.app.bus

    def write(self, calls: Iterable[Call[Any]], insert: Insert) -> Written:
        """Write rows for calls, inside the enqueue middleware. The result has their `handles`."""
        given, relay = [*calls], self.current_relay
        if not all(type(call) is Call for call in given):
            raise InvalidInput("an outbox takes calls made by task.prepare")
        self._written_to = relay.bus
        with wrapped(self.app, given) as outgoing:
            batch = Batch(given, outgoing.headers, round(relay.bus.backend.clock() * SECOND))
            shared = {
                "destination": relay.destination,
                "ordered": any(call.options.group for call in given),
                "due": now() + HEAD_START,
                "sent": False,
                "failures": 0,
                "error": "",
            }
            values = [
                {"key": key, "created": at, "queue": queue, "task": task, "body": body, **shared}
                for _, key, at, queue, task, body in batch.rows
            ]
            rows, found = batch.numbered(insert(values) if values else ())
            written = Written(relay, rows)
            others = outgoing.calls[len(given) :]
            job_ids = [*batch.ids_given(rows, found), *(found[call] for call in others)]
            handles: list[Handle[Any]] = []
            flow = next((row for row in rows if row.is_flow), None)
            plain = (row for row in rows if not row.is_flow)
            for call, id in zip(outgoing.calls, job_ids, strict=True):
                handle: OutboxHandle[Any] = OutboxHandle(self.app, call.queue, id)
                handle.set_row(written, flow if flow and call in batch.flow else next(plain))
                handles.append(handle)
            outgoing.handles, written.handles = handles, handles[: len(given)]
        return written

    def committed(self, written: Written, *, early: bool = False) -> None:
        """Have rows sent, without waiting. It never raises.

        They are read back first: only the database knows what was committed, as the app can roll
        back behind its ORM's back. With `early`, the commit is still under way, and they are looked
        for until they appear.
        """
        written.handles = []  # They refer to it.
        written.has_commit = True
        if not self.storage.is_shared:
            try:
                if not early:
                    written.relay.run_all()
            except Exception as error:
                logger.warning("jobs are waiting in %s: %s", self.storage.name, error)
        elif written.rows:
            written.look_until = time.monotonic() + _LOOK_FOR if early else -math.inf
            self._parts(written.relay.bus)[1].add(written)

    def handle(self, id: str, queue: str | None) -> Handle[Any]:
        """What `app.handle` gives for an id that a row of any of the app's outboxes may have."""
        relays = [each.current_relay for each in self.app.outboxes if each.may_have_rows]
        return OutboxHandle(self.app, queue, id, relays)

    def flush(self, timeout: Duration = 2) -> None:
        """Wait until this process has sent the jobs that it committed.

        Call it before a serverless function is frozen. It does not wait for a server that is down.

        Args:
            timeout: The longest time to wait.
        """
        self._parts(self.app.bus)[1].flush(validation.seconds("timeout", timeout))

    def relay(self) -> int:
        """Send every waiting row now, on this thread, and return how many there were."""
        return self.current_relay.run_all() if self.may_have_rows else 0

    def waiting(self, *, failing: bool = False, limit: int = 100) -> list[WaitingRow]:
        """Return the oldest rows that have not been sent.

        Args:
            failing: Return only the rows that the server refused.
            limit: The most rows to return.
        """
        where = Where(self.destination, sent=False, failing=failing)
        limit = validation.whole("limit", limit, 1)
        return [
            WaitingRow(
                s.number, s.row.id_at(), s.queue, s.task, moment(s.created), s.failures, s.error
            )
            for s in self.storage.select(where, ("number",), limit, bodies=False)
        ]

    def retry(self, *numbers: int) -> int:
        """Make failing rows due now, and return how many there were.

        Args:
            *numbers: The rows' numbers. With none, it retries every failing row.
        """
        where = Where(self.destination, sent=False, failing=True)
        parts = [where._replace(numbers=part) for part in _batches(numbers)] or [where]
        return sum(self.storage.update(part, {"due": now()}) for part in parts)

    def discard(self, *numbers: int) -> int:
        """Delete the rows with these `numbers`, so that they make no jobs.

        Returns:
            How many of them were still waiting.
        """
        count = 0
        for part in _batches(numbers):
            found = self.storage.select(Where(self.destination, part, sent=False), (), BATCH)
            count += self.storage.update(Where(self.destination, part, sent=False), {"sent": True})
            self.current_relay.discard([stored.row for stored in found])
        return count

    def adopt(self, destination: str) -> int:
        """Take over the rows of another `destination`, such as the server's old address.

        Returns:
            How many rows were taken over.
        """
        where = Where(validation.text("destination", destination))
        return self.storage.update(where, {"destination": self.destination})


def _batches(numbers: Sequence[int]) -> list[list[int]]:
    checked = [validation.whole("a row's number", number, 1, 2**63 - 1) for number in numbers]
    return [checked[start : start + BATCH] for start in range(0, len(checked), BATCH)]
