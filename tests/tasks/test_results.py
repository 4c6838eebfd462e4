import asyncio
import queue
import threading

import pytest

from echomq import (
    App,
    JobCancelled,
    JobFailed,
    ResultExpired,
    ResultTimeout,
    TooLarge,
    Worker,
    aas_completed,
    agather,
    as_completed,
    current,
    gather,
)
from tests.support import PATIENCE, reaches
from tools.servers import Server
from tools.waiting import wait_until


@pytest.fixture
def invert(app):
    return app.task(lambda n: 1 / n, name="invert", retries=0)


@pytest.fixture
def only_pushes(monkeypatch):
    """A waiter no longer looks for itself, as it does now and then in case a message was lost."""
    monkeypatch.setattr("echomq.queue.watching._RECHECK", 3600)


def test_progress_and_the_result_are_pushed_to_a_waiter(app, work, only_pushes):
    steps = queue.Queue()

    @app.task
    def count():
        while step := steps.get(timeout=PATIENCE):
            current().progress({"step": step})
        return "done"

    handle = count.enqueue()
    work()
    reaches(handle, "active")
    updates = handle.updates(PATIENCE)
    assert next(updates).progress is None
    for step in (1, 2, 3):
        steps.put(step)
        assert next(updates).progress == {"step": step}
    steps.put(None)
    assert [status.state for status in updates] == ["completed"]
    assert handle.result(0) == "done"


def test_an_asyncio_waiter_sees_async_progress(app, only_pushes):
    seen = asyncio.Event()

    @app.task
    async def report():
        await current().aprogress(0.5)
        await seen.wait()

    async def watch():
        handle = await report.aenqueue()
        async with Worker(app):
            async for status in handle.aupdates(PATIENCE):
                if status.progress == 0.5:
                    seen.set()
        return status.state

    assert asyncio.run(watch()) == "completed"


def test_progress_is_bounded(app, drain):
    handle = app.task(lambda: current().progress("x" * 2000), retries=0).enqueue()
    drain()
    with pytest.raises(JobFailed, match=f"{TooLarge.__name__}: progress .* 1,024 bytes"):
        handle.result(0)


def test_an_id_is_enough_for_another_process(url, invert, drain):
    id = invert.using(queue="math").enqueue(4).id
    drain("math")
    with App(url) as other:
        assert other.handle(id).result(0) == 0.25


def test_waiting_times_out_and_leaves_the_job_alone(invert, drain):
    handle = invert.enqueue(2)
    with pytest.raises(TimeoutError, match=handle.id):
        handle.result(0.01)
    with pytest.raises(ResultTimeout, match="1 of 1 jobs"):
        gather([handle], 0.01)
    drain()
    assert handle.result(0) == 0.5


def test_gather_raises_the_first_failure_or_returns_it(invert, drain):
    handles = [invert.enqueue(n) for n in (1, 0, 2)]
    handles[2].cancel()
    drain()
    with pytest.raises(JobFailed, match="ZeroDivisionError"):
        gather(handles, 0)
    outcomes = asyncio.run(agather([*handles, handles[0]], 0, return_exceptions=True))
    assert [type(outcome) for outcome in outcomes] == [float, JobFailed, JobCancelled, float]
    assert gather([]) == []


def test_as_completed_gives_handles_in_the_order_that_they_end(app, work, only_pushes):
    gates = [threading.Event() for _ in range(3)]
    hold = app.task(lambda n: gates[n].wait(PATIENCE) and n)
    ending = as_completed([hold.enqueue(n) for n in range(3)], PATIENCE)
    work()
    for n in (2, 0, 1):
        gates[n].set()
        assert next(ending).result(0) == n
    assert list(ending) == []


def test_ten_thousand_handles_take_a_few_connections(only_pushes):
    with Server() as server, App(server.url) as app:
        echo = app.task(lambda n: n)
        handles = app.enqueue_many(echo.prepare(n) for n in range(10_000))

        async def collect():
            return [await handle.aresult() async for handle in aas_completed(handles, PATIENCE)]

        async def wait():
            ways = agather(handles, PATIENCE), collect(), *(h.aresult() for h in handles[-500:])
            waiting = asyncio.gather(*ways)
            async with Worker(app):
                return await waiting

        gathered, collected, *singly = asyncio.run(wait())
        assert gathered == sorted(collected) == [*range(10_000)]
        assert singly == gathered[-500:]
        assert server.info("stats")["total_connections_received"] < 50


def test_a_result_expires_after_its_keep(url, clock):
    with App(url, clock=clock) as app:
        handle = app.task(lambda: "kept", keep=60).enqueue()
        Worker(app).run(burst=True)
        clock.advance(59)
        assert handle.result(0) == "kept"
        clock.advance(2)
        Worker(app).run(burst=True)
        with pytest.raises(ResultExpired, match="its keep has passed"):
            handle.result(0)


def test_a_result_that_was_trimmed_names_the_cap(app, drain):
    app.queue().keep_at_most(5000)
    large = app.task(lambda: bytes(1000))
    first, *_, last = (large.enqueue() for _ in range(10))
    drain(concurrency=1)
    assert last.result(0) == bytes(1000)
    with pytest.raises(ResultExpired, match="cap of 5,000 bytes"):
        first.result(0)


def test_waiting_for_a_result_that_is_never_kept_fails_at_once(invert):
    with pytest.raises(ResultExpired, match="keep=0"):
        invert.using(keep=0).enqueue(1).result()


@pytest.mark.parametrize("state", ["pending", "scheduled", "blocked", "dead"])
def test_a_job_that_is_not_running_is_cancelled_at_once(url, invert, drain, state):
    options = {"scheduled": {"delay": 60}, "blocked": {"after": invert.prepare(1)}}
    handle = invert.using(**options.get(state, {})).enqueue(0)
    if state == "dead":
        drain()
    assert handle.status().state == state
    with App(url) as other:
        assert other.handle(handle.id).cancel()
    assert not handle.cancel()
    drain()
    with pytest.raises(JobCancelled):
        handle.result(0)


def test_a_running_thread_sees_its_cancellation_and_its_result_is_dropped(app, work):
    stops = []

    @app.task
    def watchful():
        job = current()
        job.progress("started")
        wait_until(lambda: job.cancelled, "the cancellation")
        stops.append(job.stop)
        return "half done"

    handle = watchful.enqueue()
    work()
    wait_until(lambda: handle.status().progress, "the job to start")
    assert asyncio.run(handle.acancel())
    with pytest.raises(JobCancelled):
        handle.result(PATIENCE)
    assert stops == ["cancelled"]


def test_it_is_too_late_to_cancel_a_completed_job(invert, drain):
    handle = invert.enqueue(1)
    drain()
    assert not handle.cancel()
    assert handle.result(0) == 1
