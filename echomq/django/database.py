"""Database connections around jobs, and enqueuing once a transaction commits."""

from __future__ import annotations

import weakref
from collections.abc import Iterator
from typing import Any

from asgiref.sync import SyncToAsync, ThreadSensitiveContext
from django import db
from django.db import transaction

from echomq.errors import InvalidInput
from echomq.tasks.app import App
from echomq.tasks.call import Call
from echomq.tasks.context import Context

_managed: weakref.WeakSet[App] = weakref.WeakSet()


def manage_connections(app: App) -> None:
    """Treat each of the app's jobs as Django treats a request. A second call changes nothing."""
    if app not in _managed:
        _managed.add(app)
        app.around_run(_close_connections)


def _close_connections(_: Context) -> Iterator[None]:
    # The async ORM works on a thread. As under ASGI, each job that uses it gets its own: on a
    # shared one, jobs would queue behind each other, and closing would cut another job's cursor.
    # Middleware cannot await, so this does what `async with ThreadSensitiveContext()` does.
    scope = ThreadSensitiveContext()
    token = SyncToAsync.thread_sensitive_context.set(scope)
    db.reset_queries()
    db.close_old_connections()
    try:
        yield
    finally:
        SyncToAsync.thread_sensitive_context.reset(token)
        if thread := SyncToAsync.context_to_thread_executor.pop(scope, None):
            thread.submit(db.connections.close_all)
            thread.shutdown(wait=False)
        db.close_old_connections()


def enqueue_on_commit(call: Call[Any], *, using: str | None = None) -> None:
    """Enqueue when the open transaction commits, never if it rolls back, and now outside one."""
    if not isinstance(call, Call):
        raise InvalidInput("enqueue_on_commit takes a call made by task.prepare")
    transaction.on_commit(call.enqueue, using=using)
