"""A job that waits for other jobs lends out its slot."""

import asyncio

import pytest

from echomq import ResultTimeout, Worker, WornOut, gather
from echomq.worker import fetcher
from echomq.worker.executors.base import LocalExecutor
from tests.support import PATIENCE
from tests.worker import jobs


@pytest.mark.parametrize(
    ("executor", "slots", "parents"), [("async", 16, 16), ("thread", 16, 16), ("process", 1, 2)]
)
def test_jobs_in_every_slot_can_wait_for_jobs_that_wait(site, executor, slots, parents):
    handles = jobs.app.enqueue_many(jobs.countdowns[executor].prepare(2) for _ in range(parents))
    site.start("-c", slots)
    assert gather(handles, PATIENCE) == [2] * parents


def test_a_lent_slot_goes_to_the_awaited_job_and_not_to_the_backlog(app, work, echo):
    waiting, most = set(), []

    @app.task
    def parent(n):
        waiting.add(n)
        most.append(len(waiting))
        try:
            return echo.enqueue(n).result(PATIENCE)[0]
        finally:
            waiting.remove(n)

    handles = app.enqueue_many(parent.prepare(n) for n in range(300))
    work(concurrency=2)
    assert gather(handles, PATIENCE) == [*range(300)]
    assert max(most) < 100


def test_the_slot_comes_back_whether_the_wait_ends_well_or_badly(app, drain, echo):
    running, most = set(), []

    @app.task
    async def waits():
        never = await echo.using(queue="unserved").aenqueue()
        with pytest.raises(ResultTimeout):
            await never.aresult(0.01)
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(never.aresult(), 0.01)
        await asyncio.gather(*[(await echo.aenqueue()).aresult() for _ in range(3)])
        return await app.aenqueue_many(counted.prepare(n) for n in range(6)) and "done"

    @app.task
    async def counted(n):
        running.add(n)
        await asyncio.sleep(0.02)
        most.append(len(running))
        running.remove(n)

    handle = waits.enqueue()
    drain("default", concurrency=2)
    assert handle.result(0) == "done"
    assert (len(most), max(most)) == (6, 2)


def test_a_worker_at_max_jobs_still_runs_what_its_last_jobs_wait_for(app, echo):
    parent = app.task(lambda: echo.enqueue(1).result(PATIENCE), name="parent", retries=0)
    first, *_ = app.enqueue_many(parent.prepare() for _ in range(50))
    with pytest.raises(WornOut):
        Worker(app, max_jobs=1).run()
    assert first.result(0) == (1,)
    assert app.queue().counts().pending == 49


def test_a_burst_runs_an_awaited_job_without_waiting_for_a_poll(app, drain, echo, monkeypatch):
    monkeypatch.setattr(fetcher, "POLL_EVERY", 1000)
    handle = app.task(lambda: echo.enqueue(1).result(PATIENCE), retries=0).enqueue()
    drain(concurrency=1)
    assert handle.result(0) == (1,)


def test_a_job_that_may_lend_no_more_slots_says_so(app, drain, monkeypatch, caplog):
    monkeypatch.setattr(LocalExecutor, "most_lent", 0)

    @app.task(retries=0)
    def nest(depth):
        return nest.enqueue(depth - 1).result(PATIENCE if depth > 1 else 0.2) if depth else 0

    nest.enqueue(5)
    drain(concurrency=1)
    assert "keeps its slot while it waits, as 4 are lent already" in caplog.text
