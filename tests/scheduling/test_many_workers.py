"""Limits and schedules hold across ten real worker processes."""

from datetime import datetime, timedelta
from itertools import accumulate, pairwise
from pathlib import Path

import pytest

import echomq
from tests.scheduling import crowd_jobs
from tests.scheduling.crowd_jobs import app, claimed_at, visit
from tools.waiting import wait_until
from tools.workers import WorkerProcess

WORKERS = 10


@pytest.fixture(scope="module", autouse=True)
def workers(server):
    url = f"{server.url}?prefix=crowd"
    arguments = [f"--queue={queue}" for queue in ("narrow", "ordered", "paced", "ticks")]
    arguments += ["--processes", WORKERS]
    app.use(url)
    root = Path(__file__).parents[2]
    with app, WorkerProcess(f"{crowd_jobs.__name__}:app", *arguments, url=url, cwd=root) as worker:
        worker.wait_for_log(" serves ", WORKERS, timeout=90)
        yield


def most_at_once(spans):
    changes = sorted(change for began, ended in spans for change in ((began, 1), (ended, -1)))
    return max(accumulate(step for _, step in changes))


def test_concurrency_is_limited_for_the_queue_and_for_each_group():
    groups = ["big"] * 40 + ["one", "two"] * 10
    spans = echomq.gather(app.enqueue_many(map(visit.prepare, groups)), 60)
    assert 1 < most_at_once(spans) <= 3
    assert most_at_once(spans[:40]) <= 2


def test_an_ordered_group_keeps_its_order_through_retries():
    ordered = visit.using(queue="ordered")
    calls = [ordered.using(priority=n).prepare(n % 3, stumble=n % 4 == 0) for n in range(45)]
    spans = echomq.gather(app.enqueue_many(calls), 60)
    for group in range(3):
        assert all(first[1] <= second[0] for first, second in pairwise(spans[group::3]))


def test_no_window_sees_more_than_the_rate():
    times = sorted(echomq.gather(app.enqueue_many(claimed_at.prepare() for _ in range(100)), 60))
    assert min(late - early for early, late in zip(times, times[20:], strict=False)) >= 200_000


def test_each_tick_makes_one_job_though_nothing_is_kept():
    seen, ticks = app.queue("seen"), app.queue("ticks")
    enough = seen.counts().pending + 15
    wait_until(lambda: seen.counts().pending >= enough, "more ticks", 60)
    app.unschedule(crowd_jobs.tick.name, queue="ticks")
    wait_until(lambda: not any(ticks.counts()[:2]), "the last ticks to run", 60)
    jobs = seen.jobs("pending", limit=100_000)
    times = sorted(datetime.fromisoformat(job.payload.decode()) for job in jobs)
    assert {b - a for a, b in pairwise(times)} == {timedelta(seconds=0.1)}
