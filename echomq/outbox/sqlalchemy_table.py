"""The outbox's table on a SQLAlchemy engine. Only `echomq.sqlalchemy` imports it."""

from __future__ import annotations

import asyncio
import os
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, TypeVar

import sqlalchemy as sa
from sqlalchemy.dialects import mysql, postgresql
from sqlalchemy.ext.asyncio import AsyncEngine

from echomq.errors import EchoMQError, Misconfigured, Unavailable
from echomq.forks import ProcessLocal
from echomq.outbox.table import MAX_DESTINATION, Stored, Table, Where

T = TypeVar("T")

_LOOPBACK = (None, "", "127.0.0.1", "::1")
_PLAN_FOR = 5.0
_MISSING = ("no such table", "undefinedtable", "doesn't exist")


def define_table(metadata: sa.MetaData, name: str, schema: str | None) -> sa.Table:
    """Outboxes that are given the same metadata and name share one table."""
    schema = schema or metadata.schema
    known = metadata.tables.get(f"{schema}.{name}" if schema else name)
    if known is not None:
        return known
    number = sa.BigInteger().with_variant(sa.Integer(), "sqlite")
    body = sa.LargeBinary().with_variant(mysql.LONGBLOB(), "mysql", "mariadb")
    failing = {f"{dialect}_where": sa.text("failures > 0") for dialect in ("postgresql", "sqlite")}
    return sa.Table(
        name,
        metadata,
        sa.Column("number", number, primary_key=True, autoincrement=True),
        sa.Column("key", sa.String(22), nullable=False),
        sa.Column("created", sa.BigInteger, nullable=False),
        sa.Column("queue", sa.Text, nullable=False),
        sa.Column("task", sa.Text, nullable=False),
        sa.Column("body", body, nullable=False),
        sa.Column("destination", sa.String(MAX_DESTINATION), nullable=False),
        sa.Column("ordered", sa.Boolean, nullable=False),
        sa.Column("due", sa.BigInteger, nullable=False),
        sa.Column("sent", sa.Boolean, nullable=False),
        sa.Column("failures", sa.Integer, nullable=False),
        sa.Column("error", sa.Text, nullable=False),
        sa.Index(f"{name}_due", "destination", "due", "number"),
        sa.Index(f"{name}_failing", "destination", "number", **failing),  # type: ignore[arg-type]
        schema=schema,
        sqlite_autoincrement=True,
    )


def _inline(value: Any, kind: Any) -> Any:
    """PostgreSQL would keep the plan made for an empty table, and scan a backlog with it."""
    return sa.literal(value, kind, literal_execute=True)


def _is_in_memory(engine: sa.Engine) -> bool:
    url = engine.url
    is_file = url.database and ":memory:" not in url.database and url.query.get("mode") != "memory"
    return url.get_backend_name() == "sqlite" and not is_file


def database_of(engine: sa.Engine) -> str:
    """The same for two engines on one database, whatever their drivers and users."""
    url, kind = engine.url, engine.url.get_backend_name()
    if _is_in_memory(engine):
        return f"sqlite in memory ({id(engine.pool):x})"
    if kind == "sqlite":
        return f"sqlite:///{os.path.realpath(url.database or '')}"
    host = url.host or url.query.get("host")
    port = f":{url.port}" if url.port and url.port != 5432 else ""
    return f"{kind}://{'localhost' if host in _LOOPBACK else host}{port}/{url.database or ''}"


class _Inline(ThreadPoolExecutor):
    """Looks up host names on the loop's own thread. Python shuts real pools before `atexit`."""

    def submit(self, function: Callable[..., T], /, *args: Any, **kwargs: Any) -> Future[T]:
        done: Future[T] = Future()
        done.set_result(function(*args, **kwargs))
        return done


class _Connections:
    """One process's pool, apart from the app's, which may be full or belong to another loop."""

    def __init__(self, engine: sa.Engine, is_shared: bool) -> None:
        self.engine = engine
        if is_shared:
            own = sa.Engine(
                engine.pool.recreate(), engine.dialect, engine.url, hide_parameters=True
            )
            options = {**engine.get_execution_options(), "isolation_level": "AUTOCOMMIT"}
            self.engine = own.execution_options(**options)
        self._loop: asyncio.AbstractEventLoop | None = None
        self._lock = threading.Lock()

    def run(self, work: Callable[[sa.Connection], T]) -> T:
        if not self.engine.dialect.is_async:
            with self.engine.begin() as connection:
                return work(connection)
        with self._lock:
            if self._loop is None:
                loop = asyncio.new_event_loop()
                loop.set_default_executor(_Inline())
                threading.Thread(target=loop.run_forever, name="echomq-sql", daemon=True).start()
                self._loop = loop
        return asyncio.run_coroutine_threadsafe(self._arun(work), self._loop).result()

    async def _arun(self, work: Callable[[sa.Connection], T]) -> T:
        async with AsyncEngine(self.engine).begin() as connection:
            return await connection.run_sync(work)

    def close(self) -> None:
        if self._loop:
            disposal = AsyncEngine(self.engine).dispose()
            asyncio.run_coroutine_threadsafe(disposal, self._loop)
        elif not self.engine.dialect.is_async:
            self.engine.dispose()


class EngineTable(Table):
    def __init__(self, engine: sa.Engine, table: sa.Table) -> None:
        self._engine, self._table = engine, table
        self.database = database_of(engine)
        self.name = table.fullname
        self.identity = f"{os.path.basename(engine.url.database or '')}/{table.fullname}"
        self.is_shared = not _is_in_memory(engine)
        self._connections = ProcessLocal(lambda: _Connections(engine, self.is_shared))
        self._writer: Any = None  # The one connection that a database in memory has.
        self._by_number: tuple[int, Any] = -1, None
        self.insertion = table.insert()
        self._insert_many = self.insertion.returning(table.c.key, table.c.number)
        # A session that maps schemas for a tenant must not move the outbox too.
        self._options = {
            "schema_translate_map": engine.get_execution_options().get("schema_translate_map")
        }
        if self.is_shared:
            sa.event.listen(engine, "engine_disposed", lambda _: self._connections.get().close())

    def create(self) -> None:
        try:
            self._run(lambda connection: self._table.create(connection, checkfirst=True))
        except EchoMQError:  # Another process may be creating it at the same moment.
            self._run(lambda connection: self._table.create(connection, checkfirst=True))

    async def acreate(self) -> None:
        if self.is_shared or self._engine.dialect.is_async:
            await asyncio.to_thread(self.create)
        else:
            self.create()

    def insert(self, connection: sa.Connection, values: list[dict[str, Any]]) -> list[int]:
        """In the app's transaction. An error is SQLAlchemy's own, unless the table is missing."""
        if not self.is_shared:
            self._writer = connection.connection.driver_connection
        try:
            if len(values) > 1 and connection.dialect.insert_executemany_returning:
                result = connection.execute(
                    self._insert_many, values, execution_options=self._options
                )
                numbers = {key: number for key, number in result}  # noqa: C416
                return [numbers[each["key"]] for each in values]
            results: list[Any] = [
                connection.execute(self.insertion, each, execution_options=self._options)
                for each in values
            ]
            return [result.inserted_primary_key[0] for result in results]
        except sa.exc.DBAPIError as error:
            if isinstance(explained := self._explain(error), Misconfigured):
                raise explained from None
            raise

    def _explain(self, error: Exception) -> EchoMQError:
        cause = getattr(error, "orig", None) or error
        text = f"{type(cause).__name__}: {cause}"
        state = getattr(cause, "sqlstate", None)
        if state == "42P01" or any(words in text.lower() for words in _MISSING):
            return Misconfigured(
                f"the table {self.name} is missing from {self.database}: call "
                "outbox.create_table(), or add outbox.table to your migrations"
            )
        return Unavailable(f"cannot use {self.name} on {self.database}: {text.splitlines()[0]}")

    def _run(self, work: Callable[[sa.Connection], T]) -> T:
        try:
            try:
                return self._connections.get().run(work)
            except sa.exc.DBAPIError as error:
                if not error.connection_invalidated:
                    raise
            return self._connections.get().run(work)  # The database had restarted.
        except Exception as error:  # Drivers raise errors of their own while they connect.
            raise self._explain(error) from None

    def _conditions(self, where: Where) -> list[Any]:
        c = self._table.c
        found: list[Any] = []
        if where.destination is not None:
            found.append(c.destination == where.destination)
        if where.numbers is not None and self._engine.dialect.name == "postgresql":
            listed = _inline(f"{{{','.join(map(str, where.numbers))}}}", sa.Text)
            numbers = sa.cast(listed, postgresql.ARRAY(sa.BigInteger))
            found.append(c.number == sa.any_(numbers))
        elif where.numbers is not None:
            found.append(c.number.in_(where.numbers))
        if where.due_by is not None:
            found.append(c.due <= _inline(where.due_by, sa.BigInteger))
        if where.created_by is not None:
            found.append(c.created <= where.created_by)
        if where.sent is not None:
            found.append(c.sent if where.sent else ~c.sent)
        if where.failing:  # A parameter would keep the partial index from being used.
            found.append(c.failures > sa.literal_column("0"))
        if where.after:
            due, number = where.after
            found += c.due >= due, (c.due > due) | (c.number > number)
        if where.except_queues:
            found.append(c.queue.not_in(where.except_queues))
        if (other := where.except_destination) is not None:  # An index cannot serve `!=`.
            found.append((c.destination < other) | (c.destination > other))
        return found

    def select(
        self,
        where: Where,
        order: Sequence[str],
        limit: int,
        offset: int = 0,
        bodies: bool = True,
        largest: int | None = None,
    ) -> list[Stored]:
        if self._writer and self._writer.in_transaction:  # Its rows are not committed.
            return []
        if bodies and where.numbers and where == Where(numbers=where.numbers[:1]):
            return self._read_one(where.numbers[0])
        c, empty = self._table.c, sa.literal(b"", sa.LargeBinary)
        body: Any = c.body if bodies else empty
        if largest is not None:
            body = sa.case((sa.func.length(c.body) <= largest, body), else_=empty)
        columns = [body if name == "body" else c[name] for name in Stored._fields]
        most: Any = limit
        if order and self._engine.dialect.name == "postgresql":
            # With a limit that it cannot see, it follows the index even on stale statistics.
            most = sa.select(_inline(limit, sa.Integer)).scalar_subquery()
        query = sa.select(*columns).where(*self._conditions(where)).limit(most)
        query = query.order_by(*(c[n[1:]].desc() if n[0] == "-" else c[n] for n in order))
        query = query.offset(offset or None)
        return self._run(lambda connection: [*map(Stored._make, connection.execute(query).all())])

    def _read_one(self, number: int) -> list[Stored]:
        """What each commit waits for, so it is a prepared statement."""
        period = int(time.monotonic() // _PLAN_FOR)
        if self._by_number[0] != period:  # New text gets a new plan, as the table may have grown.
            query = sa.select(*(self._table.c[name] for name in Stored._fields))
            query = query.where(self._table.c.number == sa.bindparam("number"))
            self._by_number = period, query.suffix_with(f"/* {period} */")
        query, values = self._by_number[1], {"number": number}
        return self._run(lambda connection: [*map(Stored._make, connection.execute(query, values))])

    def update(self, where: Where, values: Mapping[str, Any]) -> int:
        statement = self._table.update().where(*self._conditions(where)).values(**values)
        return self._run(lambda connection: connection.execute(statement).rowcount)

    def delete(self, where: Where) -> None:
        statement = self._table.delete().where(*self._conditions(where))
        self._run(lambda connection: connection.execute(statement).close())

    def count(self, where: Where, limit: int) -> int:
        rows = sa.select(self._table.c.number).where(*self._conditions(where)).limit(limit)
        query = sa.select(sa.func.count()).select_from(rows.subquery())
        return int(self._run(lambda connection: connection.execute(query).scalar_one()))
