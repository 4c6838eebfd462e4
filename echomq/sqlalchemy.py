"""Enqueue jobs inside a SQLAlchemy transaction: `Outbox`. It needs `echomq[sqlalchemy]`."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any, TypeVar
from weakref import WeakKeyDictionary

import sqlalchemy as sa
from sqlalchemy import event
from sqlalchemy.ext.asyncio import AsyncConnection, AsyncEngine, AsyncSession, async_scoped_session
from sqlalchemy.orm import Session, scoped_session

from echomq.errors import InvalidInput
from echomq.outbox.core import BaseOutbox
from echomq.outbox.sender import Written
from echomq.outbox.sqlalchemy_table import EngineTable, database_of, define_table
from echomq.queue import validation
from echomq.tasks.app import App
from echomq.tasks.call import Call
from echomq.tasks.handle import Handle

__all__ = ["Outbox"]

R = TypeVar("R")


class Outbox(BaseOutbox):
    """Enqueues jobs in a SQLAlchemy transaction, so that they commit or roll back with it.

    Each job is first a row in a table. This process sends it after the commit, and the app's
    workers send any rows that are left, so create the outbox in a module that workers import.

    Args:
        app: The app whose jobs it enqueues.
        engine: The engine of your database, async or not.
        metadata: Add the table to this `MetaData`, so that your migrations create it.
        name: The table's name.
        schema: The table's schema.
        destination: The label of this outbox's rows. The default is the address and prefix of the
            app's server.

    Attributes:
        table: The SQLAlchemy table.

    Example:
        >>> import sqlalchemy
        >>> from sqlalchemy.orm import Session
        >>> from echomq.sqlalchemy import Outbox
        >>> engine = sqlalchemy.create_engine("sqlite:///shop.db")
        >>> outbox = Outbox(app, engine)
        >>> outbox.create_table()
        >>> with Session(engine) as session, session.begin():
        ...     handle = outbox.enqueue(session, add.prepare(1, 2))
        >>> print(handle.status().state)
        pending
    """

    def __init__(
        self,
        app: App,
        engine: sa.Engine | AsyncEngine,
        *,
        metadata: sa.MetaData | None = None,
        name: str = "echomq_outbox",
        schema: str | None = None,
        destination: str | None = None,
    ) -> None:
        if not isinstance(engine, sa.Engine | AsyncEngine):
            raise InvalidInput(f"an outbox takes a SQLAlchemy engine, not {type(engine).__name__}")
        self.engine = engine
        self.table = define_table(metadata or sa.MetaData(), validation.text("name", name), schema)
        self._engine = engine.sync_engine if isinstance(engine, AsyncEngine) else engine
        self._rows = EngineTable(self._engine, self.table)
        super().__init__(app, self._rows, destination)

    def create_table(self) -> None:
        """Create the table and its indexes, unless they exist."""
        self._rows.create()

    async def acreate_table(self) -> None:
        """`create_table`, without blocking the event loop."""
        await self._rows.acreate()

    def enqueue(
        self, session: Session | scoped_session[Any] | sa.Connection, call: Call[R]
    ) -> Handle[R]:
        """Write a call, and every call that it depends on, in the session's transaction.

        Args:
            session: A session or connection on the outbox's database.
            call: A call from `Task.prepare`.

        Returns:
            The job's `Handle`. The job exists only once the transaction commits.

        Raises:
            InvalidInput: The session is async, or is on another database.
        """
        return self.enqueue_many(session, [call])[0]

    def enqueue_many(
        self, session: Session | scoped_session[Any] | sa.Connection, calls: Iterable[Call[R]]
    ) -> list[Handle[R]]:
        """Write many `calls` in the transaction of `session`, with one statement.

        Returns:
            A `Handle` for each call, in order.
        """
        session = session() if isinstance(session, scoped_session) else session
        if not isinstance(session, Session | sa.Connection):
            hint = "; use `await outbox.aenqueue(...)`" if hasattr(session, "aclose") else ""
            raise InvalidInput(
                f"expected a Session or a Connection, not {type(session).__name__}{hint}"
            )
        connection = self._connection_of(session)
        written = self.write(calls, lambda values: self._rows.insert(connection, values))
        handles = written.handles
        if written.rows:
            _transactions.setdefault(connection, _Transaction()).add(
                self, written, connection, session
            )
        return handles

    async def aenqueue(
        self, session: AsyncSession | async_scoped_session[Any] | AsyncConnection, call: Call[R]
    ) -> Handle[R]:
        """Write a `call` in the transaction of an async `session` or connection, like `enqueue`.

        Returns:
            The job's `Handle`. The job exists only once the transaction commits.
        """
        return (await self.aenqueue_many(session, [call]))[0]

    async def aenqueue_many(
        self,
        session: AsyncSession | async_scoped_session[Any] | AsyncConnection,
        calls: Iterable[Call[R]],
    ) -> list[Handle[R]]:
        """Write many `calls` in the transaction of an async `session`, with one statement.

        Returns:
            A `Handle` for each call, in order.
        """
        session = session() if isinstance(session, async_scoped_session) else session
        if not isinstance(session, AsyncSession | AsyncConnection):
            kind = type(session).__name__
            raise InvalidInput(f"expected an AsyncSession or an AsyncConnection, not {kind}")
        return await session.run_sync(self.enqueue_many, calls)

    def _connection_of(self, session: Session | sa.Connection) -> sa.Connection:
        bind: Any = session
        if isinstance(session, Session):
            try:
                bind = session.get_bind(clause=self._rows.insertion)
            except sa.exc.UnboundExecutionError:  # It has a bind only for each of its models.
                bind = self._engine
        engine = bind.engine
        if engine.pool is not self._engine.pool and database_of(engine) != self._rows.database:
            raise InvalidInput(
                f"the session is on {database_of(engine)}, but the outbox is on "
                f"{self._rows.database}, so no worker would find its rows"
            )
        return session.connection({"bind": bind}) if isinstance(session, Session) else session


class _Transaction:
    """Follows one connection, to learn when to look for its rows."""

    def __init__(self) -> None:
        self._writes: list[tuple[Outbox, Written]] = []
        self._commit: _Commit | None = None

    def add(self, outbox: Outbox, written: Written, connection: sa.Connection, owner: Any) -> None:
        if _has_autocommitted(connection):
            outbox.committed(written)
            return
        self._writes.append((outbox, written))
        if isinstance(owner, Session):
            self._commit = _commits.setdefault(owner, _Commit())

    def on_rollback(self) -> None:
        self._writes, self._commit = [], None

    def on_commit(self) -> None:
        """SQLAlchemy calls it before the COMMIT. Only a session tells when that is over."""
        writes, commit = self._writes, self._commit
        self.on_rollback()
        if commit and commit.is_under_way:
            commit.writes += writes
        else:
            for outbox, written in writes:
                outbox.committed(written, early=True)


class _Commit:
    """Follows one session's commits. One that joined an outer transaction commits no rows."""

    def __init__(self) -> None:
        self.is_under_way = False
        self.writes: list[tuple[Outbox, Written]] = []

    def hand_over(self) -> None:
        writes, self.writes, self.is_under_way = self.writes, [], False
        for outbox, written in writes:
            outbox.committed(written)


_transactions: WeakKeyDictionary[sa.Connection, _Transaction] = WeakKeyDictionary()
_commits: WeakKeyDictionary[Session, _Commit] = WeakKeyDictionary()


# Listening to each connection instead would cost more than the insert.
@event.listens_for(sa.Engine, "commit")
@event.listens_for(sa.Engine, "commit_twophase")
def _on_commit(connection: sa.Connection, *_: Any) -> None:
    if transaction := _transactions.get(connection):
        transaction.on_commit()


@event.listens_for(sa.Engine, "rollback")
@event.listens_for(sa.Engine, "rollback_twophase")
def _on_rollback(connection: sa.Connection, *_: Any) -> None:
    if transaction := _transactions.get(connection):
        transaction.on_rollback()


# These listen on the class, as an enqueue may come from inside one of a session's own listeners.
@event.listens_for(Session, "before_commit")
def _before_commit(session: Session) -> None:
    if commit := _commits.get(session):
        commit.hand_over()
        commit.is_under_way = True


@event.listens_for(Session, "after_commit")
def _after_commit(session: Session) -> None:
    if commit := _commits.get(session):
        commit.hand_over()


@event.listens_for(Session, "after_transaction_end")
def _after_end(session: Session, transaction: Any) -> None:
    if transaction.parent is None and (commit := _commits.get(session)):
        commit.hand_over()  # A COMMIT that raised may still have taken effect.


def _has_autocommitted(connection: sa.Connection) -> bool:
    """If the driver does not tell, the rows wait for SQLAlchemy's commit or for a worker."""
    driver: Any = connection.connection.driver_connection
    name = connection.dialect.driver
    if connection.dialect.name == "sqlite":
        return not driver.in_transaction
    if name in ("psycopg", "psycopg2"):
        return bool(driver.autocommit)
    return name == "asyncpg" and not driver.is_in_transaction()
