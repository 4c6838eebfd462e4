"""What lets the testing kit work inside a `TestCase`, whose transaction never commits."""

from __future__ import annotations

import contextlib
import contextvars
from collections.abc import AsyncIterator, Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

from asgiref.sync import sync_to_async
from django import db

T = TypeVar("T")

_seen: dict[str, Any] = {}  # By alias, the last connection that was in a test's transaction.
shared: list[Any] = []  # Those that jobs use, while a kit is being drained.


def is_test_block(block: Any) -> bool:
    """Django marks the blocks of a `TestCase` for `atomic(durable=True)`, which ignores them."""
    return bool(getattr(block, "_from_testcase", False))


def in_transaction(connection: Any) -> bool:
    """Whether the program itself has one open. It sends nothing to the database."""
    if connection.in_atomic_block:
        return not all(map(is_test_block, connection.atomic_blocks))
    is_open = connection.connection is not None
    return not (connection.autocommit if is_open else connection.settings_dict["AUTOCOMMIT"])


def _is_in_test(connection: Any) -> bool:
    return any(map(is_test_block, connection.atomic_blocks))


def note(connection: Any) -> None:
    """Remember it if it is a test's, as the kit may be called from another thread."""
    if _is_in_test(connection):
        _seen[connection.alias] = connection


def open_connections() -> list[Any]:
    return [*filter(_is_in_test, [*_seen.values()])]


def call_on_thread(work: Callable[[], T], connections: list[Any]) -> T:
    """On a new thread, with no event loop. It uses these connections, and closes any others."""

    def run() -> T:
        for connection in connections:
            db.connections[connection.alias] = connection
            connection.inc_thread_sharing()
        try:
            return work()
        finally:
            for connection in db.connections.all(initialized_only=True):
                if connection in connections:
                    connection.dec_thread_sharing()
                else:
                    connection.close()

    with ThreadPoolExecutor(1, "echomq-django") as thread:
        return thread.submit(contextvars.copy_context().run, run).result()


class OnCommit:
    """A callback of ours. It runs once, whether the kit or the test's own capture comes first."""

    def __init__(self, connection: Any, action: Callable[[], object], result: Any = None) -> None:
        self._action, self.result, self.has_run = action, result, False
        note(connection)
        connection.on_commit(self)

    def __call__(self) -> None:
        if not self.has_run:
            self.has_run = True
            self._action()

    @classmethod
    def waiting(cls, connection: Any) -> list[OnCommit]:
        callbacks = (callback for _, callback, _ in connection.run_on_commit)
        return [each for each in callbacks if isinstance(each, cls) and not each.has_run]


class KitSupport:
    """The kit calls `before_drain` on the test's thread, and runs its worker in `draining`."""

    def before_drain(self) -> None:
        for connection in db.connections.all(initialized_only=True):
            note(connection)

    @contextlib.asynccontextmanager
    async def draining(self) -> AsyncIterator[None]:
        await sync_to_async(self.before_drain)()  # An async test's connections are there.
        before, shared[:] = [*shared], open_connections()
        for connection in shared:
            connection.inc_thread_sharing()
        try:
            yield
        finally:
            for connection in shared:
                connection.dec_thread_sharing()
            shared[:] = before

    def release(self) -> int:
        """Enqueue what waits only for the test's own transaction, and give how much that was."""
        connections = open_connections()
        due = [each for c in connections if not in_transaction(c) for each in OnCommit.waiting(c)]
        for callback in due:
            call_on_thread(callback, connections)
        return len(due)
