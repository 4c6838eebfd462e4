"""An idle worker, with its regular look at the queue turned off, still starts what comes free."""

import asyncio
import threading

import pytest

from echomq import App, Recurring, Worker
from echomq.worker import fetcher


@pytest.fixture
def app(backend_url, monkeypatch):
    monkeypatch.setattr(fetcher, "POLL_EVERY", 3600)
    with App(backend_url) as app:
        yield app


def runs_beside_an_idle_worker(app, obstruct, clear=None):
    """`obstruct(task)` leaves a job that cannot start. It must once time passes, or on `clear`."""
    ran = threading.Event()
    task = app.task(ran.set, name="job")

    async def scenario():
        obstacle = obstruct(task) if clear else None
        async with Worker(app):
            if clear:
                assert not await asyncio.to_thread(ran.wait, 0.2)
                clear(obstacle)
            else:
                await asyncio.sleep(0.1)
                obstruct(task)
            assert await asyncio.to_thread(ran.wait, 30)

    asyncio.run(scenario())


@pytest.mark.parametrize("scope", ["queue", "group"])
@pytest.mark.parametrize("verb", ["complete", "remove", "raise the limit"])
def test_it_wakes_for_a_slot_that_another_process_frees(app, scope, verb):
    queue = app.queue()
    limited = queue if scope == "queue" else queue.group("g")

    def fill_the_slot(task):
        limited.limit(concurrency=1)
        app.enqueue_many([task.using(group="g").prepare() for _ in range(2)])
        return queue.claim(lease=600)

    clear = {
        "complete": lambda job: queue.complete(job.id, job.attempts),
        "remove": lambda job: queue.remove(job.id),
        "raise the limit": lambda job: limited.limit(concurrency=2),
    }
    runs_beside_an_idle_worker(app, fill_the_slot, clear[verb])


def test_it_wakes_when_a_group_is_resumed(app):
    group = app.queue().group("g")
    group.pause()
    runs_beside_an_idle_worker(
        app, lambda task: task.using(group="g").enqueue(), lambda _: group.resume()
    )


@pytest.mark.parametrize("wait", ["delay", "hold", "rate", "tick"])
def test_it_wakes_at_a_deadline_that_is_earlier_than_the_one_it_knew(app, wait):
    queue = app.queue()
    queue.enqueue(b"far off", delay=3000)

    def obstruct(task):
        if wait == "tick":
            return app.schedule(Recurring("soon", task.prepare(), every=0.2))
        if wait == "hold":
            queue.group("g").hold(0.2)
        elif wait == "rate":
            queue.group("g").limit(rate="1/200ms")
            queue.enqueue(b"uses up the rate", group="g")
        return task.using(group="g", delay=0.2 * (wait == "delay")).enqueue()

    runs_beside_an_idle_worker(app, obstruct)
