"""Enqueuing inside a transaction: through the outbox, or held in memory until the commit."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeVar

import msgspec
from asgiref.sync import sync_to_async
from django import db
from django.db import transaction

from echomq import model
from echomq.django.outbox.table import ModelTable
from echomq.django.testcase import OnCommit, in_transaction
from echomq.errors import InvalidInput, NotWritten, QueueFull
from echomq.outbox.core import BaseOutbox
from echomq.outbox.handle import OutboxHandle
from echomq.outbox.rows import StoredJob, jobs_of
from echomq.queue import Queue
from echomq.queue.backpressure import PAST_CAP
from echomq.queue.validation import Duration
from echomq.styles import BLOCKING, Style, block
from echomq.tasks.app import App
from echomq.tasks.call import Call, Wiring
from echomq.tasks.handle import Handle

R = TypeVar("R")
T = TypeVar("T")


async def with_connections(style: Style, work: Callable[[], T]) -> T:
    """Only the database's thread can see whether a transaction is open."""
    return work() if style.blocking else await sync_to_async(work)()


class Outbox(BaseOutbox):
    """The outbox in one of the project's databases."""

    def __init__(self, app: App, alias: str, destination: str | None) -> None:
        self.alias, self._table = alias, ModelTable(app, alias)
        super().__init__(app, self._table, destination)

    def enqueue_many(self, calls: Iterable[Call[R]]) -> list[Handle[R]]:
        """Write rows in the open transaction."""
        written, connection = self.write(calls, self._table.insert), db.connections[self.alias]
        handles = written.handles
        if connection.in_atomic_block:  # Django does not tell of other commits: workers relay.
            OnCommit(connection, lambda: self.committed(written))
        return handles


class _Lookup(OutboxHandle[Any]):
    def unsent(self, outbox: Outbox) -> StoredJob | None:
        rows = (stored.row for stored in self._search(outbox.current_relay) if not stored.sent)
        return next((jobs_of(row)[-1] for row in rows if not row.is_flow), None)


class OutboxApp(App):
    """An app whose enqueues join the transaction that is open. Others pay nothing for that."""

    def open_outbox(self, aliases: Sequence[str] | None = None) -> Outbox | None:
        """The first whose database has a transaction open on this thread."""
        own = (each for each in self.outboxes if isinstance(each, Outbox))
        wanted = (each for each in own if aliases is None or each.alias in aliases)
        return next((each for each in wanted if in_transaction(db.connections[each.alias])), None)

    def unsent_job(self, id: str) -> StoredJob | None:
        """The job of a committed row that has not been sent yet."""
        own = (each for each in self.outboxes if isinstance(each, Outbox) and each.may_have_rows)
        return next(filter(None, map(_Lookup(self, None, id).unsent, own)), None)

    def _write(self, calls: Iterable[Call[R]]) -> list[Handle[R]] | None:
        return outbox.enqueue_many(calls) if (outbox := self.open_outbox()) else None

    async def submit_one(self, style: Style, call: Call[R]) -> Handle[R]:
        handles = await with_connections(style, lambda: self._write([call]))
        return handles[0] if handles else await super().submit_one(style, call)

    def enqueue_many(
        self, calls: Iterable[Call[R]], *, wait_for_room: Duration | None = None
    ) -> list[Handle[R]]:
        if (handles := self._write(calls)) is not None:
            return handles
        return super().enqueue_many(calls, wait_for_room=wait_for_room)

    async def aenqueue_many(
        self, calls: Iterable[Call[R]], *, wait_for_room: Duration | None = None
    ) -> list[Handle[R]]:
        if (handles := await sync_to_async(self._write)(calls)) is not None:
            return handles
        return await super().aenqueue_many(calls, wait_for_room=wait_for_room)


class HeldHandle(Handle[R]):
    """For a call that waits for a commit. Reading its `id` before then asks the server for one."""

    __slots__ = ("_call", "_id")
    _id: str

    def __init__(self, call: Call[R]) -> None:
        super().__init__(call.task.app, call.queue, call.options.id or "", None)
        self._call = call

    @property
    def id(self) -> str:
        call = self._call
        if not self._id:
            if call.parents:
                raise InvalidInput("without the outbox, a flow gets its ids only at the commit")
            [self._id] = block(self.app.queue(call.queue).send(BLOCKING, model.Mint(1)))
            self._call = msgspec.structs.replace(call, options=call.options._replace(id=self._id))
        return self._id

    @id.setter
    def id(self, id: str) -> None:
        self._id = id

    def enqueue(self) -> None:
        self._submit(self._call)

    def enqueue_committed(self) -> None:
        """It passes a cap, as a refusal would lose the job of rows that are already committed."""
        try:
            self.enqueue()
        except QueueFull:
            wiring = (self._call.wiring or Wiring())._replace(wait_for_room=PAST_CAP)
            self._submit(msgspec.structs.replace(self._call, wiring=wiring))

    def _submit(self, call: Call[R]) -> None:
        app = call.task.app  # Not through an outbox: its own transaction has committed.
        handle = block(App.submit_one(app, BLOCKING, call))
        self._id, self.admission = handle.id, handle.admission

    async def locate(self, style: Style, deadline: float = math.inf) -> Queue:
        if self.admission is None:
            raise NotWritten(f"{self._call!r} is not enqueued: its transaction has not committed")
        return await super().locate(style, deadline)

    def __repr__(self) -> str:
        return super().__repr__() if self._id else f"<Handle for {self._call!r}>"


def enqueue_on_commit(call: Call[R], *, using: str | None = None) -> Handle[R]:
    """Enqueue a call when Django's open transaction commits, and never if it rolls back.

    Outside a transaction, it enqueues at once. It uses the outbox if the database has one.

    Args:
        call: A call from `Task.prepare`.
        using: The alias of the database.

    Returns:
        The job's `Handle`.
    """
    if not isinstance(call, Call):
        raise InvalidInput("enqueue_on_commit takes a call made by task.prepare")
    app, connection = call.task.app, transaction.get_connection(using)
    if isinstance(app, OutboxApp) and (outbox := app.open_outbox([connection.alias])):
        return outbox.enqueue_many([call])[0]
    handle = HeldHandle(call)
    if connection.in_atomic_block or in_transaction(connection):
        OnCommit(connection, handle.enqueue_committed)
    else:
        handle.enqueue()
    return handle
