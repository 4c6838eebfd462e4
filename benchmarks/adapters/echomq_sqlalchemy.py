"""EchoMQ's outbox, through SQLAlchemy's sessions: on psycopg, or with asyncio on asyncpg."""

import multiprocessing
import socket
import time
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager

from sqlalchemy import create_engine, func, make_url, select, text
from sqlalchemy.ext.asyncio import AsyncSession, create_async_engine
from sqlalchemy.orm import Session

import echomq
from benchmarks.adapters import echomq as plain
from benchmarks.adapters.echomq import app, task
from benchmarks.child.clients import chunks
from benchmarks.child.handlers import settings
from echomq.sqlalchemy import Outbox

_ORDER = text("INSERT INTO orders (note) VALUES (:note)")

url = make_url(settings.database_url)
engine = create_engine(url.set(drivername="postgresql+psycopg"))
async_engine = create_async_engine(url.set(drivername="postgresql+asyncpg"))
outbox = Outbox(app, engine if settings.caller == "blocking" else async_engine, destination="bench")
_ROWS = select(func.count()).select_from(outbox.table)


def work() -> None:
    plain.work(f"{__name__}:app")


def _write_while_the_server_is_down(payloads: Sequence[str]) -> None:
    engine.dispose(close=False)
    with socket.socket() as refusing:
        refusing.bind(("127.0.0.1", 0))
        app.use(echomq.connect(f"valkey://127.0.0.1:{refusing.getsockname()[1]}"))
        with Session(engine) as session, session.begin():
            for chunk in chunks(payloads):
                outbox.enqueue_many(session, map(task.prepare, chunk))


class Blocking:
    def __init__(self) -> None:
        outbox.create_table()

    def commit(self, payload: str, with_job: bool) -> float:
        with Session(engine) as session, session.begin():
            session.execute(_ORDER, {"note": payload})
            if with_job:
                outbox.enqueue(session, task.prepare(payload))
            return time.monotonic()

    def enqueue_many(self, payloads: Sequence[str]) -> None:
        """By a producer that then ends, so that the worker must relay every row."""
        context = multiprocessing.get_context("fork")
        producer = context.Process(target=_write_while_the_server_is_down, args=[payloads])
        producer.start()
        producer.join()

    def unfinished(self) -> int:
        with engine.connect() as connection:
            return connection.scalar(_ROWS) + plain.Blocking().unfinished()


class Async:
    async def commit(self, payload: str, with_job: bool) -> float:
        async with AsyncSession(async_engine) as session, session.begin():
            await session.execute(_ORDER, {"note": payload})
            if with_job:
                await outbox.aenqueue(session, task.prepare(payload))
            return time.monotonic()

    async def unfinished(self) -> int:
        async with async_engine.connect() as connection:
            return await connection.scalar(_ROWS) + await plain.Async().unfinished()


@asynccontextmanager
async def connect() -> AsyncIterator[Async]:
    await outbox.acreate_table()
    yield Async()
