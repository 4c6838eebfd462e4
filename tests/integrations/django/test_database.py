import pytest
from asgiref.sync import async_to_sync, sync_to_async
from django.conf import settings
from django.db import connection, transaction

from echomq import App, InvalidInput, NotWritten, QueueFull, Worker
from echomq.django import enqueue_on_commit, get_app, manage_connections
from echomq.tasks.context import Context
from echomq.testing import Kit
from tools.waiting import wait_until


def pending(app):
    return app.queue().counts().pending


@pytest.mark.parametrize("fail", [False, True])
def test_a_connection_is_closed_after_its_job(shop, drain, fail):
    drain(shop.query.enqueue(fail))
    assert [used.connection for used in shop.used_connections] == [None]


def test_a_persistent_connection_stays_open(shop, drain, monkeypatch):
    monkeypatch.setitem(settings.DATABASES["default"], "CONN_MAX_AGE", None)
    drain(shop.query.enqueue())
    assert shop.used_connections[0].connection is not None


def test_a_connection_that_aged_between_jobs_is_closed_before_the_next(shop):
    shop.use_database()
    connection.close_at = 0
    [around_run] = get_app().run_wrappers  # Which thread a job gets is not for a test to choose.
    with around_run(Context()):
        assert connection.connection is None


def test_the_testing_kit_runs_django_tasks_that_query(shop):
    with Kit(get_app()) as kit:
        result = shop.query.enqueue()
        assert kit.drain() == 1
        assert shop.query.get_result(result.id).status == "SUCCESSFUL"


def test_async_jobs_query_side_by_side_and_close_their_connections(shop, drain):
    results = [shop.meet.enqueue(), shop.meet.enqueue()]
    drain(*results, concurrency=2)
    assert [result.status for result in results] == ["SUCCESSFUL"] * 2
    first, second = shop.used_connections
    assert first is not second
    wait_until(lambda: first.connection is second.connection is None, "both to be closed")


def test_a_native_app_gets_the_same_tidying(shop):
    app = App("memory://")
    manage_connections(app)
    app.task(shop.use_database).enqueue()
    Worker(app).run(burst=True)
    assert [used.connection for used in shop.used_connections] == [None]


def test_by_default_a_task_is_enqueued_at_once(shop):
    with transaction.atomic():
        shop.echo.enqueue()
        assert pending(get_app()) == 1


@pytest.mark.parametrize("on_a_loop", [False, True])
def test_on_commit_gives_an_id_now_and_enqueues_at_the_commit(
    shop, configure, drain, heard, on_a_loop
):
    app = configure(on_commit=True)
    with transaction.atomic():
        result = async_to_sync(shop.echo.aenqueue)(1) if on_a_loop else shop.echo.enqueue(1)
        id = result.id
        assert (pending(app), heard, result.enqueued_at) == (0, [], None)
    assert heard == [("enqueued", id, "READY", None)]
    drain()
    assert shop.echo.get_result(id).return_value == [[1], {}]


def test_on_commit_drops_a_rolled_back_task_and_waits_for_no_absent_transaction(shop, configure):
    app = configure(on_commit=True)
    with transaction.atomic():
        shop.echo.enqueue()
        transaction.set_rollback(True)
    assert pending(app) == 0
    shop.echo.enqueue()
    assert pending(app) == 1


@pytest.mark.parametrize(("rollback", "jobs"), [(False, 1), (True, 0)])
def test_a_native_call_is_enqueued_only_by_a_commit(shop, rollback, jobs):
    task = (app := App("memory://")).task(shop.use_database)
    with transaction.atomic():
        enqueue_on_commit(task.prepare())
        assert pending(app) == 0
        transaction.set_rollback(rollback)
    assert pending(app) == jobs
    with pytest.raises(InvalidInput, match="prepare"):
        enqueue_on_commit(task)


def test_a_held_call_has_a_handle(shop):
    app = App("memory://")
    add = app.task(lambda a, b: a + b, name="add")
    first = add.using(unique="key").enqueue(0, 0)
    with transaction.atomic():
        call = add.prepare(1, 2)
        early, late = enqueue_on_commit(call), enqueue_on_commit(call)
        flow = enqueue_on_commit(add.prepare(add.prepare(1, 1).output, 2))
        duplicate = enqueue_on_commit(add.using(unique="key").prepare(9, 9))
        id = early.id
        with pytest.raises(NotWritten, match="has not committed"):
            early.result()
        with pytest.raises(InvalidInput, match="only at the commit"):
            flow.id  # noqa: B018
    Worker(app).run(burst=True)
    assert (early.id, duplicate.id) == (id, first.id)
    assert late.id != id
    assert [handle.result(0) for handle in (early, late, flow)] == [3, 3, 4]


def test_a_full_queue_loses_no_job_of_a_committed_transaction(shop):
    app = App("memory://")
    add = app.task(lambda a, b: a + b, name="add")
    app.queue().limit(max_pending=1)
    add.enqueue(0, 0)
    with pytest.raises(QueueFull):
        enqueue_on_commit(add.prepare(1, 1))
    with transaction.atomic():
        plain = enqueue_on_commit(add.prepare(1, 2))
        flow = enqueue_on_commit(add.prepare(add.prepare(1, 1).output, 2))
    assert pending(app) == 3
    Worker(app).run(burst=True)
    assert (plain.result(0), flow.result(0)) == (3, 4)


def test_async_middleware_can_use_the_orm_around_any_task(shop):
    app = App("memory://")

    @app.around_run
    async def record(job):
        await sync_to_async(shop.use_database)()
        yield
        await shop.NewJob.objects.acreate(item=job.task.name)

    manage_connections(app)
    app.task(shop.count.func, name="def").enqueue("default")
    app.task(shop.count_later.func, name="async").enqueue("default")
    Worker(app).run(burst=True)
    assert {row.item for row in shop.NewJob.objects.all()} == {"def", "async"}
    wait_until(lambda: not any(c.connection for c in shop.used_connections), "both to be closed")
