"""Waiting with no timeout under the test kit, where only a drain can end a job."""

import asyncio
from concurrent.futures import ThreadPoolExecutor

import pytest

from echomq import App, ResultTimeout, gather, testing

app = App()


@app.task
def double(n):
    return n * 2


@pytest.fixture
def kit(monkeypatch):
    monkeypatch.setattr(testing, "_DRAIN_GRACE", 0)
    with testing.Kit(app) as kit:
        yield kit


@pytest.mark.parametrize(
    "wait",
    [
        lambda handle: handle.result(),
        lambda handle: list(handle.stream()),
        lambda handle: list(handle.updates()),
        lambda handle: gather([handle]),
    ],
    ids=["result", "stream", "updates", "gather"],
)
def test_waiting_for_a_job_that_was_not_drained_is_an_error(kit, wait):
    kit.drain()
    handle = double.enqueue(2)
    with pytest.raises(ResultTimeout, match=rf"{handle.id} has not ended.*kit\.drain"):
        wait(handle)
    kit.drain()
    assert handle.result() == 4


def test_a_coroutine_may_wait_for_a_later_drain(kit):
    async def wait_and_drain():
        return await asyncio.gather(double.enqueue(2).aresult(), kit.adrain())

    assert asyncio.run(wait_and_drain()) == [4, 1]


def test_another_thread_may_wait_for_a_later_drain(kit):
    updates = double.enqueue(2).updates()
    with ThreadPoolExecutor(1) as pool:
        assert pool.submit(next, updates).result().state == "pending"
        rest = pool.submit(list, updates)
        kit.drain()
        assert rest.result()[-1].state == "completed"


def test_the_test_may_wait_for_a_drain_on_another_thread(kit, monkeypatch):
    monkeypatch.setattr(testing, "_DRAIN_GRACE", 60)
    handle = double.enqueue(2)
    with ThreadPoolExecutor(1) as pool:
        drained = pool.submit(kit.drain)
        assert handle.result() == 4
        assert drained.result() == 1
