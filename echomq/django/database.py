"""Database connections around jobs: one for each job, checked before use and tidied after."""

from __future__ import annotations

import contextlib
import contextvars
import functools
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Executor, Future, ThreadPoolExecutor
from typing import Any

from asgiref.sync import ThreadSensitiveContext
from django import db
from django.core.exceptions import ImproperlyConfigured
from django.db.backends.signals import connection_created

from echomq.backends.base import running
from echomq.django import testcase
from echomq.styles import block, running_loop
from echomq.tasks.app import App
from echomq.tasks.context import Context
from echomq.tasks.retries import Backoff
from echomq.worker.logs import logger
from echomq.worker.middleware import set_variables

WAIT_FOR_DATABASE = 30.0
_RECONNECT = Backoff(base=0.05, cap=1)

_thread = threading.local()
_outages: dict[str, tuple[float, float]] = {}  # By alias: its first and latest refusal.


def manage_connections(app: App) -> None:
    """Manage Django's database connections around each job of `app`, as around a request.

    Call it for an `App` of your own whose tasks use the ORM. A second call changes nothing.
    """
    if _around_job not in app.run_wrappers:
        app.run_wrappers.insert(0, _around_job)  # Outermost, as other middleware may query.
        app.framework = testcase.KitSupport()
        connection_created.connect(_note_opened)


@contextlib.contextmanager
def _around_job(run: Context) -> Iterator[None]:
    is_blocking = not running_loop()
    thread, scope = (is_blocking and vars(_thread).pop("unused", None)) or _new_scope()
    set_variables(scope)
    if is_blocking:
        _prepare_connections()
    try:
        yield
    finally:
        if is_blocking and not (run.root or thread.was_used):  # The job had no async code.
            _thread.unused = thread, scope
        thread.close()
        for connection in _own_connections() if is_blocking else ():
            connection.close_if_unusable_or_obsolete()


def _new_scope() -> tuple[_JobThread, contextvars.Context]:
    """It lasts as long as the job's context. Leaving it would refuse tasks that outlive the job."""
    thread, scope = _JobThread(), contextvars.Context()
    scope.run(block, ThreadSensitiveContext(executor=thread).__aenter__())  # type: ignore[no-untyped-call]
    return thread, scope


class _JobThread(Executor):
    """Where a job's async code uses the ORM. It is started by the first such use.

    On a shared one, jobs would queue behind each other, and closing would cut another's cursor.
    """

    _pool: ThreadPoolExecutor | None = None
    was_used = False

    def submit(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Future[Any]:
        self.was_used = True
        self._pool = self._pool or ThreadPoolExecutor(1, "echomq-orm", _prepare_connections)
        return self._pool.submit(function, *args, **kwargs)

    def close(self) -> None:
        if pool := self._pool:
            self._pool = None
            pool.submit(_close, [*testcase.shared])
            pool.shutdown(wait=False)


def _close(shared: list[Any]) -> None:
    for connection in db.connections.all(initialized_only=True):
        if connection not in shared:
            connection.close()


def _note_opened(connection: Any, **_: Any) -> None:
    """Asking Django for a thread's connections would cost more than a short job."""
    if hasattr(_thread, "connections"):
        _thread.connections[connection.alias] = connection


def _own_connections() -> list[Any]:
    return [c for c in _thread.connections.values() if c not in testcase.shared]


def _prepare_connections() -> None:
    """It sends nothing: a connection is opened or checked when the job first uses it."""
    if not hasattr(_thread, "connections"):
        _thread.connections = {c.alias: c for c in db.connections.all(initialized_only=True)}
        for alias in db.connections:
            with contextlib.suppress(ImproperlyConfigured):  # Only a job that uses it should fail.
                if (own := db.connections[alias]).vendor != "sqlite":
                    own.get_new_connection = functools.partial(_connect, own)
    for connection in testcase.shared:
        db.connections[connection.alias] = connection
    for connection in _own_connections():
        connection.queries_log.clear()
        connection.close_if_unusable_or_obsolete()
        connection.health_check_enabled = True


def _connect(connection: Any, parameters: Any) -> Any:
    """Wait for a database that is restarting. After a longer outage, jobs fail at once."""
    alias, tries = connection.alias, 0
    while True:
        try:
            opened = _working_connection(connection, parameters)
        except connection.Database.OperationalError as error:
            now, run, tries = time.monotonic(), running.get(None), tries + 1
            first, latest = _outages.get(alias, (now, now))
            first = now if now > latest + 2 * WAIT_FOR_DATABASE else first
            _outages[alias] = first, now
            if not isinstance(run, Context) or run.stop or now > first + WAIT_FOR_DATABASE:
                raise
            if first == now:
                logger.warning("jobs are waiting for the database %r: %s", alias, error)
            time.sleep(_RECONNECT(tries))
        else:
            _outages.pop(alias, None)
            return opened


def _working_connection(connection: Any, parameters: Any) -> Any:
    """Django's health check skips a pool, whose idle connections a restart has broken too."""
    pool = getattr(connection, "pool", None) if connection.vendor == "postgresql" else None
    for _ in range(pool.max_size if pool else 0):
        opened = type(connection).get_new_connection(connection, parameters)
        try:
            pool.check_connection(opened)  # type: ignore[union-attr]
            return opened
        except connection.Database.OperationalError:
            pool.putconn(opened)  # type: ignore[union-attr]
    return type(connection).get_new_connection(connection, parameters)
