import asyncio
import os
import sys
from datetime import UTC, datetime, timedelta
from types import SimpleNamespace

import msgpack
import pytest
from django.core.exceptions import ImproperlyConfigured
from django.db.models import TextChoices
from django.test import override_settings
from django.utils import timezone
from django.utils.safestring import mark_safe
from redis.credentials import UsernamePasswordCredentialProvider

import echomq
from echomq import inspection, model
from echomq.django import get_app
from echomq.django.backend import load
from echomq.django.framework import InvalidTask, exceptions, is_only_logged, signals, tasks
from echomq.django.results import record_at_claim
from echomq.styles import running_loop
from echomq.testing import FakeClock
from echomq.worker import dispatcher


def test_a_result_follows_its_task_from_ready_to_successful(shop, drain):
    result = shop.echo.enqueue(1, ("a", None), size={"cm": 2.5})
    assert (result.status, result.attempts, result.started_at) == ("READY", 0, None)
    assert shop.echo.get_result(result.id) == result
    drain(result)
    assert result.status == "SUCCESSFUL"
    assert result.return_value == [[1, ["a", None]], {"size": {"cm": 2.5}}]
    assert result.enqueued_at <= result.started_at == result.last_attempted_at <= result.finished_at
    assert [worker.rpartition(":")[2] for worker in result.worker_ids] == [str(os.getpid())]


@pytest.fixture
def saves(shop, monkeypatch):
    """The commands that save records. The first fails if `saves.error` is set."""
    queue = get_app().queue()
    backend, saves = queue.backend, SimpleNamespace(commands=[], by_tasks=[], error=None)
    send_request, submit = backend.send_request, queue.record_coalescer.submit

    def submitted(style, record, *args, **kwargs):
        saves.by_tasks.append(record)
        return submit(style, record, *args, **kwargs)

    def noted(style, queue, command, request):
        if type(command) is model.SaveRecords:
            saves.commands.append(command)
            if saves.error and len(saves.commands) == 1:
                raise saves.error
        return send_request(style, queue, command, request)

    monkeypatch.setattr(backend, "send_request", noted)
    monkeypatch.setattr(queue.record_coalescer, "submit", submitted)
    monkeypatch.setattr(dispatcher, "_SAVE_WITHIN", 60)
    return saves


@pytest.mark.parametrize("error", [None, echomq.Unavailable("cut off"), echomq.StoreFull("full")])
def test_the_starts_of_one_claim_are_saved_together_or_else_by_each_task(shop, drain, saves, error):
    saves.error, results = error, [shop.echo.enqueue() for _ in range(8)]
    echomq.Worker(load(), ["default"], concurrency=8).run(burst=True)
    drain(*results)
    assert len(saves.commands[0].records) == 8
    assert bool(saves.by_tasks) == bool(error)
    assert all(result.started_at and all(result.worker_ids) for result in results)


@pytest.mark.parametrize("error", [None, echomq.Unavailable("cut off")])
def test_a_claim_that_is_given_back_is_not_an_attempt(shop, drain, saves, error):
    queue, result = get_app().queue(), shop.echo.enqueue()
    job = queue.claim()
    start = record_at_claim(job)
    start = start._replace(value=msgpack.packb(["elsewhere", msgpack.unpackb(start.value)[1]]))
    assert queue.backend.run(queue.name, model.SaveRecords([start])) == ["ok"]
    queue.release(job.id, job.attempts)
    result.refresh()
    assert (result.status, result.attempts, result.started_at) == ("READY", 0, None)
    saves.error = error
    drain(result)
    assert [worker.rpartition(":")[2] for worker in result.worker_ids] == [str(os.getpid())]


def test_only_a_project_s_own_receivers_of_an_async_task_get_a_thread(shop, drain):
    on_a_loop = []

    def receive(**_):
        on_a_loop.append(bool(running_loop()))

    assert is_only_logged(signals.task_started)
    signals.task_started.connect(receive)
    try:
        drain(shop.greet.enqueue("you"))
    finally:
        signals.task_started.disconnect(receive)
    assert on_a_loop == [False]


def test_each_task_is_counted_and_timed_under_its_own_name(shop, drain):
    drain(shop.echo.enqueue(), shop.look_at_self.enqueue())
    found = inspection.tasks([get_app().queue("default")], sort="name")
    assert [task.name for task in found] == ["shop.tasks.echo", "shop.tasks.look_at_self"]
    assert all(task.recent.completed == 1 and task.recent.run_p50 for task in found)


def test_a_running_task_is_reported_as_running(shop, drain):
    drain(result := shop.look_at_self.enqueue())
    assert result.return_value == ["RUNNING", 1]


def test_an_async_task_is_enqueued_and_read_from_a_loop(shop, drain, heard):
    id = asyncio.run(shop.greet.aenqueue("Åsa")).id
    drain()
    assert asyncio.run(shop.greet.aget_result(id)).return_value == "hello Åsa"
    assert [name for name, *_ in heard] == ["enqueued", "started", "finished"]


def test_djangos_own_kinds_of_text_arrive_as_text(shop, drain):
    size = TextChoices("Size", "SMALL").SMALL
    drain(result := shop.echo.enqueue(size, mark_safe("<b>"), b"bytes"))
    assert result.return_value == [["SMALL", "<b>", "bytes"], {}]


def test_a_higher_priority_runs_first(shop, drain, heard):
    ids = {n: shop.echo.using(priority=n).enqueue().id for n in (0, -100, 100, 7)}
    drain()
    assert [id for name, id, *_ in heard if name == "started"] == [
        ids[n] for n in (100, 7, 0, -100)
    ]


def test_a_deferred_task_waits_for_its_time(shop, drain, url):
    clock = FakeClock()
    get_app().use(echomq.connect(url, clock=clock))
    due = clock.now + timedelta(hours=1)
    result = shop.echo.using(run_after=due).enqueue()
    clock.advance(3599)
    drain(result)
    assert result.status == "READY"
    clock.advance(1)
    drain(result)
    assert (result.status, result.started_at) == ("SUCCESSFUL", due)
    assert shop.echo.get_result(result.id).task.run_after == due


def test_without_time_zones_times_are_naive_and_local(shop):
    with override_settings(USE_TZ=False, TIME_ZONE="Asia/Tokyo"):
        due = datetime(2100, 1, 1, 9)
        result = shop.echo.get_result(shop.echo.using(run_after=due).enqueue().id)
        assert result.task.run_after == due
        assert abs(result.enqueued_at - timezone.now()) < timedelta(minutes=10)
    assert get_app().handle(result.id).status().since == datetime(2100, 1, 1, tzinfo=UTC)


def test_the_context_describes_the_job_as_it_was_enqueued(shop, drain):
    drain(result := shop.sell.using(queue_name="spare", priority=3).enqueue(0))
    assert result.return_value == [1, 0, result.id, "RUNNING", "spare", 3]


def test_a_failure_is_final_and_keeps_its_class_and_traceback(shop, drain, heard):
    drain(result := shop.sell.enqueue(1))
    [error] = result.errors
    assert (result.status, result.attempts, error.exception_class) == ("FAILED", 1, shop.OutOfStock)
    assert "OutOfStock: attempt 1" in error.traceback
    assert heard == [
        ("enqueued", result.id, "READY", None),
        ("started", result.id, "RUNNING", None),
        ("finished", result.id, "FAILED", shop.OutOfStock),
    ]


def test_a_replayed_task_keeps_its_history(shop, drain):
    drain(result := shop.sell.enqueue(1))
    get_app().handle(result.id).replay()
    result.refresh()
    assert (result.status, result.attempts, result.finished_at) == ("READY", 1, None)
    drain(result)
    assert result.return_value[:2] == [2, 1]


def test_a_task_with_retries_finishes_once(shop, configure, drain, heard):
    configure(backoff=0, tasks={"shop.tasks.sell": {"retries": 2}})
    drain(result := shop.sell.enqueue(2))
    assert result.return_value[:2] == [3, 2]
    assert (result.attempts, len(result.errors)) == (3, 2)
    assert result.started_at < result.last_attempted_at
    assert [name for name, *_ in heard] == ["enqueued", *["started"] * 3, "finished"]


def test_a_snooze_is_neither_an_attempt_nor_a_failure(shop, drain, heard):
    drain(result := shop.nap.enqueue())
    assert (result.return_value, result.attempts, result.errors) == (1, 1, [])
    assert [status for name, _, status, _ in heard if name == "finished"] == ["SUCCESSFUL"]


def test_a_timeout_in_a_receiver_of_the_start_also_finishes_the_task(shop, configure, drain, heard):
    async def hang(**_):
        await asyncio.Event().wait()

    configure(timeout=0.05)
    signals.task_started.connect(hang)
    try:
        drain(result := shop.hang.enqueue())
    finally:
        signals.task_started.disconnect(hang)
    assert [error.exception_class for error in result.errors] == [echomq.JobTimeout]
    assert ("finished", result.id, "FAILED") in [each[:3] for each in heard]


def test_a_timeout_fails_the_task(shop, configure, drain, heard):
    configure(timeout=0.05)
    drain(result := shop.hang.enqueue())
    assert [error.exception_class for error in result.errors] == [echomq.JobTimeout]
    assert heard[-1][:3] == ("finished", result.id, "FAILED")


def test_a_cancelled_task_has_failed(shop):
    result = shop.echo.enqueue()
    get_app().handle(result.id).cancel()
    result.refresh()
    assert (result.status, result.errors[0].exception_class) == ("FAILED", echomq.JobCancelled)


def test_a_return_value_that_is_not_json_fails_without_a_retry(shop, configure, drain):
    configure(retries=3, backoff=0)
    drain(result := shop.return_a_set.enqueue())
    assert (result.status, result.attempts) == ("FAILED", 1)
    assert result.errors[0].exception_class is TypeError
    assert "its return value is not JSON" in result.errors[0].traceback


def test_a_receiver_that_raises_does_not_fail_the_task(shop, drain):
    def receive(**_):
        raise RuntimeError

    signals.task_started.connect(receive)
    try:
        drain(result := shop.echo.enqueue())
    finally:
        signals.task_started.disconnect(receive)
    assert result.status == "SUCCESSFUL"


def test_bad_arguments_are_refused_before_anything_is_written(shop):
    with pytest.raises(TypeError, match="Unsupported type"):
        shop.echo.enqueue(object())
    with pytest.raises(TypeError, match="failures"):
        shop.sell.enqueue()
    assert get_app().queue().counts().pending == 0


def test_only_a_stored_django_task_has_a_result(shop, configure, drain):
    configure(keep=0)
    unkept = shop.echo.enqueue().id
    drain()
    raw = get_app().queue().enqueue(b"\xff").id
    for id in ("", "nonsense", "JOB0Nc1aZxKq9P", unkept, raw):
        with pytest.raises(exceptions.TaskResultDoesNotExist):
            tasks.default_task_backend.get_result(id)


def test_a_process_that_has_not_imported_a_task_reads_its_result(shop, configure):
    id = shop.echo.enqueue(1).id
    configure(keep=60)  # New settings know no tasks yet.
    assert tasks.default_task_backend.get_result(id).task.func is shop.echo.func


@pytest.mark.parametrize("name", ["shop.unlisted.hidden", "shop.tasks.use_database"])
def test_a_name_in_a_payload_is_never_imported_or_called(shop, drain, name):
    id = get_app().queue().enqueue(f'["{name}"]'.encode()).id
    drain()
    assert get_app().handle(id).status().state == "scheduled"
    with pytest.raises(exceptions.TaskResultDoesNotExist):
        tasks.default_task_backend.get_result(id)
    assert "shop.unlisted" not in sys.modules
    assert not shop.used_connections


def test_two_functions_of_one_name_are_refused(shop):
    def impostor():
        pass

    impostor.__module__, impostor.__qualname__ = "shop.tasks", "echo"
    load()
    with pytest.raises(InvalidTask, match="two task functions"):
        tasks.task(impostor)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"retry": 1}, "'retry' is not one of"),
        ({"modules": "shop.reports"}, "list of module names"),
        ({"tasks": {"shop.tasks.echo": {"queue": "mail"}}}, "'queue' is not one of"),
        ({"tasks": {"shop.tasks.ehco": {}}}, "ehco', which no module declares"),
        ({"retries": -1}, "retries must be a whole number"),
    ],
)
def test_a_bad_setting_is_named(configure, options, message):
    with pytest.raises((ImproperlyConfigured, InvalidTask), match=message):  # noqa: PT012
        configure(**options)
        load()


@pytest.mark.parametrize("name", ["archive", "archive_later"])
def test_a_decorator_may_supply_an_argument(shop, drain, heard, name):
    drain(result := getattr(shop, name).enqueue(7))
    assert result.return_value == ["north", 7]
    assert [name for name, *_ in heard] == ["enqueued", "started", "finished"]
    with pytest.raises(echomq.InvalidArguments, match="order_id"):
        getattr(shop, name).enqueue()


def test_a_task_can_enqueue_another_on_a_full_server(shop, configure, drain, own_server):
    configure(url=own_server.url)
    own_server.call("CONFIG", "SET", "latency-tracking", "no")
    result = shop.follow_up.enqueue()
    own_server.call("CONFIG", "SET", "maxmemory", own_server.info("memory")["used_memory"] - 50_000)
    drain(result)
    assert (result.status, result.attempts) == ("SUCCESSFUL", 1)
    assert shop.echo.get_result(result.return_value).return_value == [["next"], {}]
    with pytest.raises(echomq.StoreFull):
        shop.echo.enqueue()


def test_the_options_for_connections_reach_the_server(configure, own_server):
    own_server.call("CONFIG", "SET", "requirepass", "token")
    provider = UsernamePasswordCredentialProvider(password="token")
    app = configure(url=own_server.url, credential_provider=provider, max_connections=2)
    assert app.queue().counts().pending == 0
    assert app.bus.backend.target.max_connections == 2


def test_an_outcome_handler_hears_of_djangos_tasks(shop, drain):
    outcomes = []
    declare = get_app().on_outcome("completed", "dead", tasks=[shop.greet, shop.return_a_set])
    declare(lambda outcome: outcomes.append((outcome.task, outcome.state, outcome.result)))
    shop.echo.enqueue(), shop.greet.enqueue("Åsa"), shop.return_a_set.enqueue()
    drain()
    assert sorted(outcomes) == [
        ("shop.tasks.greet", "completed", "hello Åsa"),
        ("shop.tasks.return_a_set", "dead", None),
    ]


def test_a_queues_name_may_have_a_slash(shop, url):
    entry = {"BACKEND": "echomq.django.Backend", "QUEUES": [], "OPTIONS": {"url": url}}
    with override_settings(TASKS={"default": entry}), load() as app:
        result = shop.echo.using(queue_name="mail/eu").enqueue()
        echomq.Worker(app, ["mail/eu"]).run(burst=True)
        found = shop.echo.get_result(result.id)
    assert (found.status, found.task.queue_name) == ("SUCCESSFUL", "mail/eu")
