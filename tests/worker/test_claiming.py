"""Which jobs a worker takes, and how many."""

import asyncio
import random
import threading
import time
from collections import Counter

import pytest

from echomq import gather
from tests.support import PATIENCE, claims_of
from tools.waiting import wait_until


@pytest.fixture
def order(app):
    """Fills two queues, and gives the list of those that jobs then ran from."""
    ran = []

    @app.task
    def note(queue):
        ran.append(queue)
        time.sleep(0.005)

    for queue, count in (("bulk", 50), ("urgent", 10)):
        app.enqueue_many(note.using(queue=queue).prepare(queue) for _ in range(count))
    return ran


def test_queues_share_the_slots_fairly(order, drain):
    drain("bulk", "urgent", concurrency=1)
    assert Counter(order[:30])["urgent"] == 10
    assert "bulk" in order[:10]


def test_strict_queues_are_served_in_order(order, drain):
    drain("urgent", "bulk", concurrency=1, strict=True)
    assert order == ["urgent"] * 10 + ["bulk"] * 50


def test_a_worker_serves_every_declared_queue_or_just_those_named(app, drain):
    tasks = [app.task(lambda: None, name=queue, queue=queue) for queue in "abc"]
    handles = [task.enqueue() for task in tasks]
    drain("b")
    assert [handle.status().state for handle in handles] == ["pending", "completed", "pending"]
    drain()
    assert gather(handles, 0) == [None] * 3


def test_no_more_jobs_run_at_once_than_there_are_slots(app, drain):
    running, full, peaks = [], asyncio.Event(), []

    @app.task
    async def crowd():
        running.append(None)
        peaks.append(len(running))
        if len(running) == 5:
            full.set()
        await full.wait()
        await asyncio.sleep(0)
        running.pop()

    app.enqueue_many(crowd.prepare() for _ in range(300))
    drain(concurrency=5)
    assert (len(peaks), max(peaks)) == (300, 5)


@pytest.mark.parametrize("executor", ["thread", "async"])
def test_no_job_waits_behind_a_slow_one_while_another_worker_is_free(app, work, gate, executor):
    stuck = threading.Event()

    @app.task(executor=executor)
    async def step(slow):
        if slow:
            stuck.set()
            gate.wait()  # On the loop, this also blocks the jobs that have slots.

    # The quick jobs before the slow one teach the first worker to claim ahead.
    handles = app.enqueue_many(step.prepare(n == 300) for n in range(600))
    slow = handles.pop(300)
    work(concurrency=1 if executor == "thread" else 8)
    assert stuck.wait(PATIENCE)
    work(concurrency=1)
    gather(handles, PATIENCE)
    assert slow.status().state == "active"
    gate.set()


def test_a_busy_worker_leaves_slow_jobs_for_others(app, work, gate):
    hold = app.task(lambda: gate.wait())
    handles = app.enqueue_many(hold.prepare() for _ in range(10))
    work(concurrency=2)
    wait_until(lambda: app.queue().counts().active, "the first claim")
    assert [claims_of(handle) for handle in handles] == [1] * 2 + [0] * 8


def test_a_mixed_load_on_several_workers_runs_each_job_once(app, work):
    ran, draw = [], random.Random(3)

    @app.task
    def blocking(n, pause):
        time.sleep(pause)
        ran.append(n)

    @app.task
    async def awaiting(n, pause):
        await asyncio.sleep(pause)
        ran.append(n)

    @app.batch(size=7, wait=0.005)
    def batched(items):
        ran.extend(items)

    def call(n):
        task = draw.choice([blocking, awaiting, batched])
        args = (n,) if task is batched else (n, draw.choice([0] * 200 + [0.001] * 20 + [0.07]))
        return task.using(queue=draw.choice("ab")).prepare(*args)

    for concurrency in (1, 4, 32):
        work("a", "b", concurrency=concurrency)
    handles = []
    while len(handles) < 3000:
        size = draw.choice([1, 1, 5, 300])
        handles += app.enqueue_many(call(len(handles) + n) for n in range(size))
        handles[-1].result(PATIENCE)
    gather(handles, PATIENCE)
    assert sorted(ran) == [*range(len(handles))]


def test_an_idle_worker_does_not_poll_in_a_loop(app, work, monkeypatch):
    sent, send = [], app.bus.backend.run
    monkeypatch.setattr(app.bus.backend, "run", lambda *a, **k: sent.append(a) or send(*a, **k))
    task = app.task(lambda: None)
    app.queue("paused").pause()
    task.using(queue="paused").enqueue()
    later = task.using(delay=0.5).enqueue()
    work("default", "paused")
    later.result(PATIENCE)
    assert 0 < len(sent) < 50
