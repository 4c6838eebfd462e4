"""The testing kit, through its fixture."""

import asyncio
import time
from datetime import UTC, datetime, timedelta
from uuid import UUID

import pytest

from echomq import InvalidArguments, JobFailed, Snooze, current
from echomq.testing import Kit
from echomq.worker import timeouts


def test_it_shows_what_was_enqueued_and_runs_it_only_when_drained(app, echomq_kit):
    kit, greet = echomq_kit(app), app.task(lambda id, name: f"hello {name}", name="greet")
    other = app.task(lambda: None, queue="other")
    handle, _ = greet.enqueue(UUID(int=1), name="Ada"), other.enqueue()
    [seen] = kit.enqueued(greet)
    assert seen[:4] == ("greet", (UUID(int=1),), {"name": "Ada"}, "default")
    assert (seen.job.id, len(kit.enqueued())) == (handle.id, 2)
    assert kit.drain() == 2
    assert (handle.result(0), kit.enqueued()) == ("hello Ada", [])


def test_the_app_goes_back_to_its_own_store_untouched(app):
    task = app.task(lambda: None)
    task.enqueue()
    with Kit(app) as kit:
        assert kit.enqueued() == []
        task.enqueue()
    assert app.queue().counts().pending == 1


def test_time_moves_only_when_told(app, echomq_kit):
    start = datetime(2030, 1, 1, tzinfo=UTC)
    kit = echomq_kit(app, start=start)
    app.task(lambda: None).using(delay=timedelta(days=1)).enqueue()
    kit.advance(86_399)
    assert kit.drain() == 0
    kit.advance(1)
    assert kit.drain() == 1
    assert kit.clock.now == start + timedelta(days=1)


def test_a_drain_raises_the_handlers_own_exception(app, echomq_kit):
    kit, error = echomq_kit(app), KeyError("mine")

    @app.task(executor="process")
    def fail():
        raise error

    handle = fail.enqueue()
    with pytest.raises(KeyError) as raised:
        kit.drain()
    assert raised.value is error
    assert handle.status().state == "scheduled"
    assert kit.drain(raises=False, skip_waits=True) == 5
    assert kit.errors == [error] * 6
    with pytest.raises(JobFailed):
        handle.result(0)


def test_skipping_waits_follows_snoozes_but_not_a_schedules_endless_ticks(app, echomq_kit):
    ticks = []
    app.every(3600)(lambda: ticks.append(current().tick))

    @app.task
    def wait_for_tick():
        if not ticks:
            raise Snooze(1000)

    kit = echomq_kit(app, start=datetime(2030, 1, 1, tzinfo=UTC))
    handle = wait_for_tick.enqueue()
    kit.drain(skip_waits=True)
    assert handle.status().state == "completed"
    assert ticks == [datetime(2030, 1, 1, 1, tzinfo=UTC)]


def test_a_drain_follows_jobs_into_queues_that_no_task_declares(app, echomq_kit):
    kit, leaf = echomq_kit(app), app.task(lambda: "leaf", name="leaf")
    handle = app.task(lambda: leaf.using(queue="elsewhere").enqueue().id).enqueue()
    assert asyncio.run(kit.adrain()) == 2
    assert app.handle(handle.result(0)).result(0) == "leaf"


def test_a_drain_counts_only_the_attempts_that_ran(app, echomq_kit):
    kit, nap = echomq_kit(app), app.task(lambda seconds: seconds and time.sleep(seconds))
    app.enqueue_many(nap.prepare(0.15 if n == 100 else 0) for n in range(200))
    assert kit.drain() == 200


def test_a_drain_gets_past_a_handler_that_never_ends(app, echomq_kit, gate, echo, monkeypatch):
    monkeypatch.setattr(timeouts, "ALL_STUCK_FOR", 0)
    kit, stick = echomq_kit(app), app.task(lambda: gate.wait(), timeout=0.01, retries=0)
    stuck, after = stick.enqueue(), echo.enqueue(1)
    assert kit.drain(raises=False) == 2
    assert (stuck.status().state, after.result(0)) == ("dead", (1,))


def test_it_uses_the_codec_hooks_and_middleware_of_production(app, echomq_kit):
    kit, events, value = echomq_kit(app), [], [1]
    app.on_startup(lambda: events.append("startup"))

    @app.around_run
    def trace(job):
        events.append("middleware")
        yield

    task = app.task(lambda value: events.append(value))
    with pytest.raises(InvalidArguments):
        task.enqueue(object())
    task.enqueue(value)
    value.append(2)
    kit.drain()
    assert events == ["startup", "middleware", [1]]
