"""The app, and `python -m tools.chaos.outbox.with_sqlalchemy PRODUCER SEED` to produce for it."""

import asyncio
import contextlib
import os
import sys
import time
from collections.abc import Callable

import asyncpg
from sqlalchemy import Connection, create_engine, make_url, text
from sqlalchemy.exc import DBAPIError
from sqlalchemy.ext.asyncio import AsyncSession, create_async_engine
from sqlalchemy.orm import Session

from echomq import App
from echomq.sqlalchemy import Outbox
from tools.chaos.outbox.records import DATABASE_VARIABLE
from tools.chaos.outbox.tasks import declare
from tools.chaos.outbox.workload import INSERT, NEXT_ROW, PAUSE, RollBack, Workload

url = make_url(os.environ[DATABASE_VARIABLE])
app = App()
tasks = declare(app)
if os.environ.get("ECHOMQ_CHAOS_ASYNCIO"):
    engine = create_async_engine(url.set(drivername="postgresql+asyncpg"))
else:
    engine = create_engine(url.set(drivername="postgresql+psycopg"))
outbox = Outbox(app, engine, name="sqlalchemy_outbox")


def produce(name: str, workload: Workload, connect: Callable[[], Session | Connection]) -> None:
    while True:
        try:
            with connect() as session, contextlib.suppress(RollBack), session.begin():
                row = session.scalar(text(NEXT_ROW), {"producer": name})
                if not (transaction := workload.transaction(row)):
                    time.sleep(PAUSE)
                    continue
                for step in transaction.steps:
                    scope = session.begin_nested if step.in_savepoint else contextlib.nullcontext
                    with contextlib.suppress(RollBack), scope():
                        handles = outbox.enqueue_many(session, step.calls)
                        session.execute(text(INSERT), step.stored(handles))
                        if step.is_undone:
                            raise RollBack
                if transaction.is_undone:
                    raise RollBack
        except DBAPIError:
            time.sleep(PAUSE)


async def aproduce(name: str, workload: Workload) -> None:
    while True:
        try:
            async with AsyncSession(engine) as session, session.begin():
                row = await session.scalar(text(NEXT_ROW), {"producer": name})
                if not (transaction := workload.transaction(row)):
                    await asyncio.sleep(PAUSE)
                    continue
                for step in transaction.steps:
                    scope = session.begin_nested if step.in_savepoint else contextlib.nullcontext
                    with contextlib.suppress(RollBack):
                        async with scope():
                            handles = await outbox.aenqueue_many(session, step.calls)
                            await session.execute(text(INSERT), step.stored(handles))
                            if step.is_undone:
                                raise RollBack
                if transaction.is_undone:
                    raise RollBack
        except RollBack:
            pass
        # SQLAlchemy does not wrap what asyncpg raises as it connects.
        except (DBAPIError, OSError, asyncpg.PostgresError):
            await asyncio.sleep(PAUSE)


if __name__ == "__main__":
    name, seed = sys.argv[1:]
    workload = Workload(tasks, name, seed)
    if name == "asyncio":
        asyncio.run(aproduce(name, workload))
    else:
        produce(name, workload, engine.connect if name == "connection" else lambda: Session(engine))
