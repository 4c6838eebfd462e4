"""Procrastinate, deferring on the caller's own psycopg connection, with no ORM."""

import time
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager

import psycopg
import uvloop
from procrastinate import App, PsycopgConnector, SyncPsycopgConnector
from psycopg_pool import AsyncConnectionPool

from benchmarks.child import handlers
from benchmarks.child.clients import chunks
from benchmarks.child.handlers import settings

_CONCURRENCY = 3  # It fetches one job at a time, so more is slower.
_ORDER = "INSERT INTO orders (note) VALUES (%s)"
_UNFINISHED = "SELECT count(*) FROM procrastinate_jobs"

app = App(connector=PsycopgConnector(conninfo=settings.database_url))
task = app.task(name="job")(handlers.job)


async def _configure(connection: psycopg.AsyncConnection) -> None:
    """A worker need not wait for the disk: a lost claim or outcome only makes a job run again."""
    await connection.set_autocommit(True)
    await connection.execute("SET synchronous_commit = off")


async def _work() -> None:
    # The pool that it would make checks a connection before each query.
    size = _CONCURRENCY + 1
    async with (
        AsyncConnectionPool(
            settings.database_url, min_size=size, kwargs={}, configure=_configure
        ) as pool,
        app.open_async(pool),
    ):
        await app.run_worker_async(concurrency=_CONCURRENCY, delete_jobs="successful")


def work() -> None:
    uvloop.run(_work())


def _create_tables() -> None:
    with App(connector=SyncPsycopgConnector(conninfo=settings.database_url)).open() as blocking:
        blocking.schema_manager.apply_schema()


class Blocking:
    def __init__(self) -> None:
        _create_tables()
        self._connection = psycopg.connect(settings.database_url)
        self._task = task.configure(connection=self._connection)

    def commit(self, payload: str, with_job: bool) -> float:
        self._connection.execute(_ORDER, [payload])
        if with_job:
            self._task.defer(payload=payload)
        began = time.monotonic()
        self._connection.commit()
        return began

    def enqueue_many(self, payloads: Sequence[str]) -> None:
        for chunk in chunks(payloads):
            self._task.batch_defer(*({"payload": payload} for payload in chunk))
            self._connection.commit()

    def unfinished(self) -> int:
        with self._connection.transaction():
            return self._connection.execute(_UNFINISHED).fetchone()[0]


class Async:
    def __init__(self, connection: psycopg.AsyncConnection) -> None:
        self._connection = connection
        self._task = task.configure(connection=connection)

    async def commit(self, payload: str, with_job: bool) -> float:
        await self._connection.execute(_ORDER, [payload])
        if with_job:
            await self._task.defer_async(payload=payload)
        began = time.monotonic()
        await self._connection.commit()
        return began

    async def unfinished(self) -> int:
        async with self._connection.transaction():
            return (await (await self._connection.execute(_UNFINISHED)).fetchone())[0]


@asynccontextmanager
async def connect() -> AsyncIterator[Async]:
    _create_tables()
    async with await psycopg.AsyncConnection.connect(settings.database_url) as connection:
        yield Async(connection)
