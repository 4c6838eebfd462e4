"""Limits and slow loops, against a worker that prefetches and gives back what has not started."""

import asyncio
import threading
import time

import pytest

from echomq import App, Worker, model
from tests.flows.world import Tap
from tools.waiting import wait_until


def test_a_full_worker_that_had_been_claiming_ahead_leaves_a_limited_queue_in_peace(url):
    tap, sent, release = Tap(App(url).bus.backend), [], threading.Event()
    app = App(tap)

    @app.task
    def job(wait):
        assert not wait or release.wait(30)

    app.queue().limit(concurrency=100)
    app.enqueue_many(job.prepare(n >= 40) for n in range(60))
    worker = threading.Thread(target=Worker(app, concurrency=4).run, kwargs={"burst": True})
    worker.start()
    try:
        wait_until(lambda: app.queue().counts()[:2] == (16, 4), "the slots to fill")
        tap.hook = lambda queue, command, done: sent.append(type(command))
        wait_until(lambda: sent.count(model.Extend) >= 4, "two renewals")
        tap.hook = None
    finally:
        release.set()
        worker.join()
    assert sent.count(model.Exchange) < 40


@pytest.mark.parametrize(
    ("others", "seconds"),
    [(7, 0.03), (1, 0.3)],
    ids=["spends none on jobs that have no slot", "keeps it if its wait ends with no slot free"],
)
def test_a_forming_batch_wastes_no_rate(app, drain, others, seconds):
    @app.batch(size=100, wait=0.05)
    def batched(items): ...

    @app.task
    def slow():
        time.sleep(seconds)

    app.queue().limit(rate=f"{others + 1}/h")
    app.enqueue_many([batched.prepare(0), *(slow.prepare() for _ in range(others))])
    drain(concurrency=1)
    assert app.queue().counts().completed == others + 1


@pytest.mark.parametrize("rate", [None, "5/h"])
def test_jobs_start_on_a_loop_that_is_always_busy(app, rate):
    @app.task
    async def job(): ...

    async def hog():
        deadline = time.monotonic() + 30
        async with Worker(app):
            while app.queue().counts().completed < 5:
                assert time.monotonic() < deadline
                time.sleep(0.1)
                await asyncio.sleep(0)

    app.queue().limit(rate=rate)
    app.enqueue_many(job.prepare() for _ in range(5))
    asyncio.run(hog())
