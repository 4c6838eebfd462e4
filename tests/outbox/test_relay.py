"""What a producer left becomes exactly one job, whoever dies, stalls or is away."""

import asyncio
import os
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import sqlalchemy as sa
from sqlalchemy.ext.asyncio import AsyncSession, create_async_engine
from sqlalchemy.orm import Session

from echomq import App, Misconfigured, NotWritten, StoreFull, Worker, gather
from echomq.outbox import relay, sender
from echomq.outbox.table import Where
from echomq.sqlalchemy import Outbox
from echomq.testing import Kit
from echomq.worker import outbox as in_worker
from tests.outbox.support import ONLY_POSTGRES, ONLY_SQLITE, leave, rows_in, taken
from tests.support import PATIENCE, working
from tools.postgres import Postgres
from tools.waiting import wait_until

STEPS = ["select", "send", "update", "forget", "delete"]


@pytest.fixture(autouse=True)
def _quickly(monkeypatch):
    monkeypatch.setattr(in_worker, "POLL_EVERY", 0.02)
    monkeypatch.setattr(in_worker, "IDLE_POLL_EVERY", 0.02)


def another(outbox, url):
    """The same outbox, as another process has it."""
    return Outbox(App(url), outbox.engine)


def commit(outbox, *calls):
    with Session(outbox.engine) as session, session.begin():
        return outbox.enqueue_many(session, calls)


@pytest.mark.parametrize("step", STEPS)
@pytest.mark.parametrize("fate", ["dies", "stalls"])
def test_a_relay_stops_after_each_step(app, url, outbox, drain, step, fate):
    ran = []
    note = app.task(lambda n, *_: ran.append(n), name="note", keep=0)
    other = another(outbox, url)
    leave(outbox, [note.prepare(0)])
    other.relay()  # So that it has marks, and its first try is a real one.
    leave(outbox, [note.prepare(1), note.prepare(3, note.prepare(2).output)])
    owner = other.current_relay.delivery if step in ("send", "forget") else other.storage
    real = getattr(owner, step)

    def stop(*args, **kwargs):
        setattr(owner, step, real)
        result = real(*args, **kwargs)
        drain()  # Another relay does all the rest, and the jobs run and are gone.
        if fate == "dies":
            raise SystemExit
        return result

    setattr(owner, step, stop)
    if fate == "dies":
        with pytest.raises(SystemExit):
            other.relay()
    else:
        other.relay()
    drain()
    assert (sorted(ran), rows_in(outbox)) == ([0, 1, 2, 3], 0)


def test_a_producer_that_stalls_after_its_commit_makes_no_second_job(app, url, outbox, echo):
    commit(outbox, echo.prepare(0))
    outbox.flush()
    with outbox.engine.begin() as connection:
        written = outbox.write([echo.prepare(1)], lambda v: outbox.storage.insert(connection, v))
    another(outbox, url).relay()
    outbox.committed(written)
    outbox.flush()
    assert taken(app) == [0, 1]


def test_cleaning_up_spares_the_rows_of_a_table_that_was_made_anew(app, outbox, echo):
    leave(outbox, [echo.prepare(0)])
    [old] = outbox.storage.select(Where(), (), 1)
    outbox.table.drop(outbox.engine)
    outbox.create_table()
    leave(outbox, [echo.prepare(1)])
    outbox.current_relay.finish([old.row])
    assert (outbox.relay(), taken(app)) == (1, [1])


@pytest.mark.parametrize(**ONLY_SQLITE)
def test_a_queue_that_cannot_forget_blocks_no_other(app, outbox, echo, monkeypatch):
    forget = outbox.current_relay.delivery.forget

    def refuse(rows):
        if any(row.queue == "bad" for row in rows):
            raise Misconfigured("no")
        forget(rows)

    monkeypatch.setattr(outbox.current_relay.delivery, "forget", refuse)
    leave(outbox, [echo.using(queue="bad").prepare(0), *map(echo.prepare, range(200))])
    with pytest.raises(Misconfigured):
        outbox.relay()
    assert (taken(app), rows_in(outbox)) == ([*range(200)], 1)


def test_large_rows_are_read_a_few_at_a_time_and_in_order(app, outbox, echo, monkeypatch):
    sizes, send = [], outbox.current_relay.send

    def measured(rows, *rest):
        sizes.append(sum(len(row.body) for row in rows))
        return send(rows, *rest)

    monkeypatch.setattr(outbox.current_relay, "send", measured)
    leave(outbox, [echo.prepare(n, "x" * (n % 2) * 100_000) for n in range(40)])
    assert (outbox.relay(), taken(app)) == (40, [*range(40)])
    assert max(sizes) < 900_000


@pytest.mark.parametrize("group", [None, "g"])
def test_a_relay_skips_a_stalled_ones_batch_unless_it_has_a_group(
    app, url, outbox, echo, monkeypatch, group
):
    monkeypatch.setattr(relay, "BATCH", 50)
    monkeypatch.setattr(relay, "_LEASE", 1000 * relay.HEAD_START)
    leave(outbox, [echo.prepare(0)])
    outbox.relay()
    send, counts = outbox.current_relay.send, []

    def stall(*args):
        counts.append(another(outbox, url).relay())
        return send(*args)

    monkeypatch.setattr(outbox.current_relay, "send", stall)
    for first in (1, 201):  # It takes no lease until it has met another relay.
        leave(outbox, [echo.using(group=group).prepare(n) for n in range(first, first + 200)])
        outbox.relay()
    found = taken(app)
    assert counts == [200, 200 if group else 150]
    assert (found if group else sorted(found)) == [*range(401)]


def test_several_relays_at_once_make_each_job_once(app, url, outbox, echo, monkeypatch):
    monkeypatch.setattr(relay, "BATCH", 50)
    leave(outbox, [echo.prepare(n) for n in range(1000)])
    with ThreadPoolExecutor() as pool:
        [*pool.map(Outbox.relay, [another(outbox, url) for _ in range(3)])]
    assert (sorted(taken(app)), rows_in(outbox)) == ([*range(1000)], 0)


@pytest.mark.parametrize(**ONLY_SQLITE)
def test_a_commit_outlasts_an_outage_in_order_and_spends_no_attempt(own_server, engine):
    with App(own_server.url, timeout=0.1) as app:
        echo, outbox = app.task(lambda n: n, name="echo"), Outbox(app, engine)
        outbox.create_table()
        own_server.kill()
        for n in range(5):
            commit(outbox, echo.prepare(n))
        with pytest.raises(NotWritten):
            outbox.relay()
        assert [row.failures for row in outbox.waiting()] == [0] * 5
        own_server.start()
        commit(outbox, echo.prepare(5))
        wait_until(lambda: not rows_in(outbox), "the producer to catch up")
        assert taken(app) == [*range(6)]


@pytest.mark.parametrize(**ONLY_SQLITE)
def test_rows_past_the_senders_memory_keep_their_order(app, outbox, echo, monkeypatch):
    monkeypatch.setattr(sender, "_MOST_BYTES", 3000)
    for n in range(0, 60, 12):
        commit(outbox, *(echo.prepare(n + k) for k in range(11)))
        commit(outbox, echo.prepare(n + 11))
    outbox.flush(10)
    assert taken(app) == [*range(60)]


def test_a_worker_rides_out_a_restart_of_the_database(app, echo):
    with Postgres() as postgres:
        url = postgres.create_database().replace("postgresql:", "postgresql+psycopg:")
        outbox = Outbox(app, sa.create_engine(url, poolclass=sa.QueuePool, pool_pre_ping=True))
        outbox.create_table()
        with working(app):
            postgres.restart()
            leave(outbox, [echo.prepare(1)])
            wait_until(lambda: not rows_in(outbox), "the row to be relayed")
        outbox.engine.dispose()


def test_a_damaged_row_blocks_no_other_and_can_be_retried_or_discarded(app, outbox, echo):
    [first, *_] = leave(outbox, [echo.prepare(n) for n in range(3)])
    table = outbox.table
    with outbox.engine.begin() as connection:
        body = connection.scalar(sa.select(table.c.body).where(table.c.number == 2))
        connection.execute(table.update().where(table.c.number < 3).values(body=b"?"))
    assert (outbox.relay(), outbox.relay(), taken(app)) == (1, 0, [2])
    assert [(row.number, row.failures) for row in outbox.waiting(failing=True)] == [(1, 1), (2, 1)]
    with pytest.raises(NotWritten, match="cannot be read"):
        app.handle(first).status()
    with outbox.engine.begin() as connection:
        connection.execute(table.update().where(table.c.number == 2).values(body=body))
    assert (outbox.retry(2), outbox.discard(1, 99), outbox.relay()) == (1, 1, 1)
    assert (taken(app), rows_in(outbox)) == ([1], 0)


@pytest.mark.parametrize(**ONLY_SQLITE)
@pytest.mark.parametrize("error", [Misconfigured, StoreFull])
def test_a_queue_that_refuses_blocks_no_other(app, outbox, echo, monkeypatch, error):
    backend, real = app.bus.backend, app.bus.backend.send

    def send(style, queue, *args, **kwargs):
        if queue == "bad":
            raise error("no")
        return real(style, queue, *args, **kwargs)

    monkeypatch.setattr(backend, "send", send)
    leave(outbox, [*(echo.using(queue="bad").prepare(n) for n in range(120)), echo.prepare(1)])
    with working(app, "elsewhere"):
        wait_until(lambda: rows_in(outbox) == 120, "the good row to be relayed")
    assert outbox.waiting(failing=True)[0].error == f"{error.__name__}: no"
    monkeypatch.setattr(backend, "send", real)
    outbox.retry()
    outbox.relay()
    assert (taken(app), sorted(taken(app, "bad"))) == ([1], [*range(120)])


@pytest.mark.parametrize(**ONLY_SQLITE)
def test_an_app_takes_only_its_own_rows(app, url, outbox, echo):
    other = another(outbox, url + "x")
    leave(outbox, [echo.prepare(1)])
    assert other.relay() == 0
    assert (other.adopt(outbox.destination), other.relay(), taken(other.app)) == (1, 1, [1])
    assert another(outbox, url.replace("127.0.0.1", "localhost") + "&timeout=3").destination == (
        outbox.destination
    )


def test_workers_take_what_a_producer_left_that_knows_their_server_by_another_address(
    app, url, outbox, echo, drain
):
    same_server, other_server = another(outbox, url), another(outbox, url + "x")
    same_server = Outbox(same_server.app, outbox.engine, destination="a-proxy:6379/0/echomq")
    left = []
    for producer in (same_server, other_server):
        commit(producer, echo.prepare(0))
        producer.flush()
        left += leave(producer, [echo.prepare(1)])
    drain()
    assert app.handle(left[0]).result(0) == (1,)
    assert [row.id for row in other_server.waiting()] == left[1:]


def test_a_handle_elsewhere_finds_a_job_that_is_on_its_way(app, url, outbox, echo):
    first = echo.using(queue="other").prepare(1)
    grouped = [echo.using(group="g", queue="g").prepare(n) for n in range(3)]
    ids = leave(outbox, [echo.prepare(0), first, echo.prepare(first.output), *grouped], 2**60)
    with outbox.engine.begin() as connection:
        connection.execute(outbox.table.update().values(due=0))
    elsewhere = another(outbox, url).app
    assert elsewhere.handle(ids[0]).cancel()
    assert elsewhere.handle(ids[1]).status().queue == "other"
    assert elsewhere.handle(ids[2], "default").status().state == "blocked"
    assert elsewhere.handle(ids[-1]).status().state == "pending"
    assert taken(app, "g") == [0, 1, 2]


@pytest.mark.parametrize(**ONLY_SQLITE)
def test_a_burst_runs_what_its_jobs_enqueue(app, outbox, drain):
    ran = []

    @app.task
    def count_down(n):
        ran.append(n)
        if n:
            commit(outbox, count_down.prepare(n - 1))

    leave(outbox, [count_down.prepare(20)], due=relay.now() + relay.HEAD_START)
    drain()
    assert ran == [*range(20, -1, -1)]


@pytest.mark.parametrize(**ONLY_SQLITE)
def test_a_burst_fails_if_it_cannot_read_the_table(app, engine, echo, monkeypatch):
    monkeypatch.setattr(in_worker, "_BURST_PATIENCE", 0.05)
    Outbox(app, engine)
    with pytest.raises(Misconfigured, match="missing"):
        Worker(app).run(burst=True)


@pytest.mark.parametrize("place", ["file", "memory", "static"])
def test_the_kit_sees_committed_rows(tmp_path, place):
    app = App("memory://")
    options = {"poolclass": sa.StaticPool, "connect_args": {"check_same_thread": False}}
    url = f"sqlite:///{tmp_path}/db" if place == "file" else "sqlite://"
    outbox = Outbox(app, sa.create_engine(url, **(options if place == "static" else {})))
    double = app.task(lambda n: 2 * n, name="double")
    with Kit(app) as kit:
        assert kit.drain() == 0  # With no row written, it needs no table.
        outbox.create_table()
        with outbox.engine.begin() as connection:
            handles = [outbox.enqueue(connection, double.prepare(1))]
            assert kit.enqueued() == []
        handles += commit(outbox, double.using(delay=60).prepare(2))
        assert len(kit.enqueued(double)) == 2
        assert kit.drain() == 1
        kit.advance(60)
        assert (kit.drain(), gather(handles)) == (1, [2, 4])
    outbox.engine.dispose()


def test_the_kit_on_an_asyncio_database_in_memory():
    app, engine = App("memory://"), create_async_engine("sqlite+aiosqlite://")
    outbox, double = Outbox(app, engine), app.task(lambda n: 2 * n, name="double")

    async def use():
        await outbox.acreate_table()
        with Kit(app) as kit:
            async with AsyncSession(engine) as session, session.begin():
                handle = await outbox.aenqueue(session, double.prepare(2))
            assert (await kit.adrain(), await handle.aresult()) == (1, 4)
        await engine.dispose()

    asyncio.run(use())


@pytest.mark.parametrize(**ONLY_SQLITE)
def test_a_slow_server_does_not_hold_up_a_commit(app, outbox, echo, monkeypatch):
    gate, send = threading.Event(), outbox.current_relay.send
    monkeypatch.setattr(outbox.current_relay, "send", lambda *a: gate.wait(PATIENCE) and send(*a))
    handles = commit(outbox, echo.prepare(1)) + commit(outbox, echo.prepare(2))
    assert taken(app) == []
    gate.set()
    assert [handle.status().state for handle in handles] == ["pending"] * 2


SCRIPT = """
import os, sys, sqlalchemy as sa
from echomq import App
from echomq.sqlalchemy import Outbox

app = App()
echo, outbox = app.task(lambda n: n, name="echo"), Outbox(app, sa.create_engine(sys.argv[1]))

def commit(n):
    with outbox.engine.begin() as connection:
        return outbox.enqueue(connection, echo.prepare(n))

commit(0).status()
if os.fork():
    os.wait()
    commit(2)
else:
    outbox.engine.dispose(close=False)
    commit(1)
"""


@pytest.mark.parametrize(**ONLY_POSTGRES)
def test_a_script_and_its_fork_send_their_rows_before_they_exit(app, url, outbox):
    command = [sys.executable, "-c", SCRIPT, outbox.engine.url.render_as_string(False)]
    subprocess.run(command, env={**os.environ, "ECHOMQ_URL": url}, check=True, timeout=PATIENCE)
    assert (taken(app), rows_in(outbox)) == ([0, 1, 2], 0)
