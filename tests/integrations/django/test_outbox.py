"""The outbox, on SQLite and PostgreSQL, with a real server."""

import contextlib

import pytest
from asgiref.sync import async_to_sync
from django.apps import apps
from django.core.handlers.base import BaseHandler
from django.db import DatabaseError, connections, transaction
from django.test import override_settings

from echomq.django import enqueue_on_commit
from echomq.django.backend import load
from echomq.django.framework import exceptions
from tools.servers import Server
from tools.waiting import wait_until


@pytest.fixture
def app(configure, alias):
    app = configure(outbox=alias, on_commit=alias)
    yield app
    app.outboxes[0].flush()
    table(alias).delete()


@pytest.fixture
def add(app):
    return app.task(lambda a, b: a + b, name="add")


def table(alias):
    return apps.get_model("echomq_outbox", "Row").objects.using(alias).all()


def pending(app):
    app.outboxes[0].flush(10)
    return app.queue().counts().pending


def crash():
    raise ZeroDivisionError


@contextlib.contextmanager
def crashing_after_commit(alias):
    with pytest.raises(ZeroDivisionError), transaction.atomic(alias):  # noqa: PT012
        transaction.on_commit(crash, alias)
        yield


def test_every_kind_of_enqueue_waits_for_the_commit(shop, app, add, alias, drain, heard):
    def enqueue_all():
        return [shop.echo.enqueue(1), async_to_sync(shop.echo.aenqueue)(2)], [
            add.enqueue(0, 0),
            async_to_sync(add.aenqueue)(0, 1),
            *app.enqueue_many([add.prepare(0, 2), add.prepare(0, 3)]),
            *async_to_sync(app.aenqueue_many)([add.prepare(0, 4)]),
            add.prepare(add.prepare(2, 2).output, 1).enqueue(),
            enqueue_on_commit(add.prepare(0, 6), using=alias),
        ]

    with transaction.atomic(alias):
        with transaction.atomic(alias):
            enqueue_all()
            transaction.set_rollback(True, alias)
        results, handles = enqueue_all()
        results[0].refresh()
        assert (pending(app), table(alias).count(), heard) == (0, 9, [])
    assert [(name, id) for name, id, *_ in heard] == [("enqueued", r.id) for r in results]
    assert (pending(app), table(alias).count()) == (9, 0)
    drain(*results)
    assert [result.return_value[0] for result in results] == [[1], [2]]
    assert [handle.result(0) for handle in handles] == [*range(7)]


def test_a_rollback_makes_no_job_and_outside_a_transaction_there_is_no_row(shop, app, alias):
    with transaction.atomic(alias):
        result = shop.echo.enqueue()
        transaction.set_rollback(True, alias)
    with transaction.atomic(alias):
        savepoint = connections[alias].savepoint()
        shop.echo.enqueue()
        transaction.savepoint_rollback(savepoint, alias)
    assert pending(app) == 0
    with pytest.raises(exceptions.TaskResultDoesNotExist):
        result.refresh()
    shop.echo.enqueue()
    assert (app.queue().counts().pending, table(alias).count()) == (1, 0)


@pytest.mark.parametrize("alias", ["postgresql"], indirect=True)
def test_a_commit_that_fails_makes_no_job(shop, app, alias):
    cursor = connections[alias].cursor()
    cursor.execute("CREATE TABLE once (n int UNIQUE DEFERRABLE INITIALLY DEFERRED)")
    with pytest.raises(DatabaseError), transaction.atomic(alias):  # noqa: PT012
        shop.echo.enqueue()
        cursor.execute("INSERT INTO once VALUES (1), (1)")
    with transaction.atomic(alias):  # Its COMMIT rolls back, and Django does not notice.
        shop.echo.enqueue()
        with pytest.raises(DatabaseError):
            cursor.execute("SELECT 1 / 0")
    assert pending(app) == 0


class Elsewhere:
    def db_for_write(self, model, **_):
        return "nowhere"

    db_for_read = db_for_write


def test_atomic_requests_are_covered_whatever_the_routers_say(shop, app, alias, monkeypatch):
    monkeypatch.setitem(connections[alias].settings_dict, "ATOMIC_REQUESTS", True)
    view = BaseHandler().make_view_atomic(lambda n: (shop.echo.enqueue(), 1 / n))
    with override_settings(DATABASE_ROUTERS=[Elsewhere()]):
        view(1)
        with pytest.raises(ZeroDivisionError):
            view(0)
        assert pending(app) == 1


def test_a_manual_transaction_is_relayed_by_workers(shop, app, alias, drain):
    transaction.set_autocommit(False, alias)
    try:
        shop.echo.enqueue("undone")
        transaction.rollback(alias)
        result = shop.echo.enqueue()
        transaction.commit(alias)
    finally:
        transaction.set_autocommit(True, alias)
    assert (pending(app), table(alias).count()) == (0, 1)
    drain(result)
    assert result.status == "SUCCESSFUL"


def test_a_row_on_its_way_is_ready_and_worker_processes_relay_it(shop, app, alias, manage):
    with crashing_after_commit(alias):
        results = [shop.greet.using(priority=7).enqueue(n) for n in range(20)]
    for found in (
        shop.greet.get_result(results[3].id),
        async_to_sync(shop.greet.aget_result)(results[3].id),
    ):
        assert (found.status, found.args, found.task.priority) == ("READY", [3], 7)
    assert table(alias).count() == 20
    done = manage("--processes", "2", outbox=alias)
    assert done.returncode == 0, done.stderr
    assert [shop.greet.get_result(r.id).return_value for r in results] == [
        f"hello {n}" for n in range(20)
    ]
    assert (app.queue("mail").counts().completed, table(alias).count()) == (20, 0)


def test_a_commit_succeeds_while_the_server_is_down(shop, configure, alias):
    with Server() as server:
        app = configure(outbox=alias, url=f"{server.url}?timeout=0.2")
        server.kill()
        with transaction.atomic(alias):
            result = shop.echo.enqueue()
        assert shop.echo.get_result(result.id).status == "READY"
        server.start()
        wait_until(lambda: not table(alias).exists(), "the row to be sent")
        assert pending(app) == 1


def test_a_job_enqueues_in_a_transaction_of_its_own(shop, app, alias, drain):
    drain(result := shop.restock.enqueue(alias))
    assert shop.count.get_result(result.return_value).return_value == 1
    assert load().queue().counts().completed == 2


@pytest.mark.parametrize("alias", ["postgresql"], indirect=True)
def test_the_row_of_a_process_job_that_crashed_is_relayed(shop, app, alias, manage):
    shop.restock_and_crash.enqueue(alias)
    manage(outbox=alias, tasks={"shop.tasks.restock_and_crash": {"executor": "process"}})
    id = shop.NewJob.objects.using(alias).get().item
    assert shop.count.get_result(id).return_value == 1
