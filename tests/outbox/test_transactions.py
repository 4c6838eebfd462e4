"""A commit makes one job for each call, and nothing else makes any."""

import asyncio
import contextlib

import pytest
import sqlalchemy as sa
from sqlalchemy.ext.asyncio import (
    AsyncSession,
    async_scoped_session,
    async_sessionmaker,
    create_async_engine,
)
from sqlalchemy.orm import Session, scoped_session, sessionmaker

from echomq import Admission, InvalidInput, Misconfigured, ResultExpired, ids
from echomq.sqlalchemy import Outbox
from tests.outbox.support import ONLY_POSTGRES, ONLY_SQLITE, rows_in, taken


@pytest.fixture
def warm(app, outbox, echo):
    """An outbox that has sent before, and so sends from memory when it can."""
    with Session(outbox.engine) as session, session.begin():
        outbox.enqueue(session, echo.prepare("warm"))
    assert sent(outbox) == ["warm"]
    return outbox


def sent(outbox):
    outbox.flush(10)
    return taken(outbox.app)


def async_engine(database):
    url = database.replace("sqlite:", "sqlite+aiosqlite:")
    return create_async_engine(url.replace("postgresql:", "postgresql+asyncpg:"))


@pytest.mark.parametrize("kind", ["session", "scoped", "connection"])
def test_a_commit_sends_its_jobs_in_order_and_leaves_no_row(outbox, engine, echo, kind):
    makers = {
        "session": lambda: Session(engine),
        "scoped": lambda: scoped_session(sessionmaker(engine)),
        "connection": engine.connect,
    }
    with contextlib.closing(makers[kind]()) as session:
        for n in range(0, 30, 3):
            outbox.enqueue(session, echo.prepare(n))
            outbox.enqueue_many(session, [echo.prepare(n + 1), echo.prepare(n + 2)])
            session.commit()
        outbox.enqueue(session, echo.prepare("undone"))
        session.rollback()
        session.commit()
    assert sent(outbox) == [*range(30)]
    assert rows_in(outbox) == 0


def test_a_rollback_on_the_drivers_own_connection_makes_no_job(warm, echo):
    with Session(warm.engine) as session, session.begin():
        warm.enqueue(session, echo.prepare("undone"))
        driver = session.connection().connection.driver_connection
        driver.rollback()
        driver.execute("DELETE FROM echomq_outbox WHERE number < 0")
        handle = warm.enqueue(session, echo.prepare("kept"))
    assert sent(warm) == ["kept"]
    assert handle.status().state == "active"
    assert handle.admission is Admission.ENQUEUED


@pytest.mark.parametrize("raw", [False, True])
def test_a_savepoint_that_is_rolled_back_makes_no_job(warm, echo, raw):
    with Session(warm.engine) as session, session.begin():
        warm.enqueue(session, echo.prepare("before"))
        outer = session.execute(sa.text("SAVEPOINT a")) if raw else session.begin_nested()
        with session.begin_nested():
            undone = warm.enqueue(session, echo.prepare("undone"))
        session.execute(sa.text("ROLLBACK TO a")) if raw else outer.rollback()
        with session.begin_nested():
            warm.enqueue(session, echo.prepare("after"))
        assert sent(warm) == []
    assert sent(warm) == ["before", "after"]
    if warm.engine.name == "postgresql":  # SQLite gives its number to the next row.
        with pytest.raises(ResultExpired):
            undone.result()


@pytest.mark.parametrize("mode", ["rollback_only", "create_savepoint"])
@pytest.mark.parametrize("ending", ["rollback", "commit"])
def test_a_session_that_joined_a_transaction_follows_it(warm, echo, mode, ending):
    with warm.engine.connect() as connection:
        connection.execute(warm.table.delete())  # Only a write makes sqlite3 begin.
        with Session(connection, join_transaction_mode=mode) as session:
            warm.enqueue(session, echo.prepare(1))
            session.commit()
        assert sent(warm) == []
        getattr(connection, ending)()
    assert sent(warm) == ([1] if ending == "commit" else [])


@pytest.mark.parametrize(**ONLY_POSTGRES)
@pytest.mark.parametrize("opener", [Session, sa.Engine.connect])
def test_a_commit_that_fails_makes_no_job(warm, echo, opener):
    with opener(warm.engine) as session:
        session.execute(sa.text("CREATE TABLE t (n int UNIQUE DEFERRABLE INITIALLY DEFERRED)"))
        session.execute(sa.text("INSERT INTO t VALUES (1), (1)"))
        handle = warm.enqueue(session, echo.prepare(1))
        with pytest.raises(sa.exc.IntegrityError):
            session.commit()
        session.rollback()
        session.commit()
    with pytest.raises(ResultExpired):
        handle.result()
    assert sent(warm) == []


@pytest.mark.parametrize(**ONLY_POSTGRES)
def test_a_commit_after_an_error_is_a_rollback(warm, echo):
    with Session(warm.engine) as session, session.begin():
        warm.enqueue(session, echo.prepare(1))
        with pytest.raises(sa.exc.DataError):
            session.execute(sa.text("SELECT 1 / 0"))
    assert sent(warm) == []


def test_a_rollback_behind_the_sessions_back_makes_no_job(warm, echo):
    with Session(warm.engine) as session, session.begin():
        warm.enqueue(session, echo.prepare("undone"))
        session.connection().connection.rollback()
        warm.enqueue(session, echo.prepare("kept"))
    assert sent(warm) == ["kept"]


def test_an_enqueue_from_the_sessions_own_listener(warm, echo):
    with Session(warm.engine) as session, session.begin():
        sa.event.listen(session, "before_commit", lambda s: warm.enqueue(s, echo.prepare(1)))
    assert sent(warm) == [1]


@pytest.mark.parametrize(**ONLY_SQLITE)
def test_an_id_of_the_callers_own(warm, echo):
    id = ids.mint()
    with Session(warm.engine) as session, session.begin():
        handle = warm.enqueue(session, echo.using(id=id).prepare(1))
    assert (handle.id, handle.status().id, handle.id) == (id, id, id)


def test_autocommit_sends_at_once(warm, echo):
    with warm.engine.connect().execution_options(isolation_level="AUTOCOMMIT") as connection:
        warm.enqueue(connection, echo.prepare(1))
        assert sent(warm) == [1]


def test_asyncio_on_two_loops_in_turn(app, database, echo, work):
    engine = async_engine(database)
    outbox = Outbox(app, engine)
    work()

    async def use(make):
        await outbox.acreate_table()
        session = await make()
        undone = await outbox.aenqueue(session, echo.prepare(0))
        await session.rollback()
        with pytest.raises(ResultExpired):
            await undone.aresult()
        first = await outbox.aenqueue(session, echo.prepare(1))
        [second] = await outbox.aenqueue_many(session, [echo.prepare(2)])
        await session.commit()
        assert [await first.aresult(10), await second.aresult(10)] == [(1,), (2,)]
        await session.close()
        await engine.dispose()

    async def plain():
        return AsyncSession(engine)

    async def scoped():
        return async_scoped_session(async_sessionmaker(engine), asyncio.current_task)

    for make in (plain, scoped, engine.connect):
        asyncio.run(use(make))


@pytest.mark.parametrize(**ONLY_POSTGRES)
@pytest.mark.parametrize("driver", ["asyncpg", "psycopg"])
def test_asyncio_commit_after_an_error_is_a_rollback(app, database, echo, driver):
    engine = create_async_engine(database.replace("postgresql:", f"postgresql+{driver}:"))
    outbox = Outbox(app, engine)
    outbox.create_table()

    async def use():
        for n in range(3):
            async with AsyncSession(engine) as session, session.begin():
                await outbox.aenqueue(session, echo.prepare(n))
                with contextlib.suppress(sa.exc.DBAPIError):
                    await session.execute(sa.text(f"SELECT 1 / ({n} - 1)"))
            await asyncio.to_thread(outbox.flush, 10)
        await engine.dispose()

    asyncio.run(use())
    assert taken(app) == [0, 2]


def test_a_missing_table_is_named(app, engine, echo):
    outbox = Outbox(app, engine)
    with Session(engine) as session, pytest.raises(Misconfigured, match="create_table"):
        outbox.enqueue(session, echo.prepare(1))
    with pytest.raises(Misconfigured, match="echomq_outbox is missing"):
        outbox.relay()


@pytest.mark.parametrize(**ONLY_SQLITE)
def test_bad_input_is_named(outbox, echo, tmp_path):
    other = sa.create_engine(f"sqlite:///{tmp_path}/other.db")
    with pytest.raises(InvalidInput, match=r"session is on .*other.db, but the outbox is on"):
        outbox.enqueue(Session(other), echo.prepare(1))
    with pytest.raises(InvalidInput, match="aenqueue"):
        outbox.enqueue(AsyncSession(), echo.prepare(1))
    with pytest.raises(InvalidInput, match="not Engine"):
        outbox.enqueue(other, echo.prepare(1))
    with Session(outbox.engine) as session, pytest.raises(InvalidInput, match=r"task\.prepare"):
        outbox.enqueue(session, echo)
    with pytest.raises(InvalidInput, match="engine, not str"):
        Outbox(outbox.app, "sqlite://")


@pytest.mark.parametrize(**ONLY_POSTGRES)
def test_a_table_in_the_apps_metadata_and_schema(app, engine, echo):
    metadata = sa.MetaData()
    outbox = Outbox(app, engine, metadata=metadata, name="jobs", schema="ops")
    with engine.begin() as connection:
        connection.execute(sa.schema.CreateSchema("ops"))
        metadata.create_all(connection)
    with Session(binds={}) as session, session.begin():
        outbox.enqueue(session, echo.prepare(1))
    assert (outbox.table.fullname, sent(outbox)) == ("ops.jobs", [1])


@pytest.mark.parametrize(**ONLY_SQLITE)
def test_middleware_options_and_flows(app, outbox, echo, drain):
    seen = []

    @app.around_enqueue
    def label(outgoing):
        outgoing.headers["tenant"] = "acme"
        yield
        seen.append(len(outgoing.handles))

    @app.task(queue="other")
    def tenant():
        from echomq import current

        return current().headers["tenant"]

    told = []
    app.on_outcome("completed", tasks=[tenant], name="told")(lambda outcome: told.append(1))
    with Session(outbox.engine) as session, session.begin():
        flow = outbox.enqueue(session, echo.prepare(tenant.prepare().output))
        later = outbox.enqueue(session, echo.using(delay=60).prepare(1))
        first, second = outbox.enqueue_many(session, [echo.using(unique="k").prepare(1)] * 2)
    second.status()
    assert (second.id, second.admission) == (first.id, Admission.DUPLICATE)
    drain()
    assert (flow.result(0), later.status().state) == (("acme",), "scheduled")
    assert (seen, told) == ([2, 1, 2], [1])


def test_a_handle_does_not_say_too_late_before_the_commit(outbox, echo):
    with Session(outbox.engine) as session, session.begin():
        handle = outbox.enqueue(session, echo.prepare(1))
        for use in (handle.cancel, handle.why, handle.status, lambda: handle.signal("go")):
            with pytest.raises(ResultExpired, match="transaction has not committed"):
                use()
    assert handle.cancel()
