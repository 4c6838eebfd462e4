"""A handler that runs past its timeout keeps its place under every limit, until it ends."""

import threading
import time

import pytest

from echomq import JobFailed, Stop, Worker, WornOut, current, gather
from echomq.worker import timeouts
from tests.support import PATIENCE, reaches
from tools.waiting import wait_until


@pytest.fixture(autouse=True)
def little_grace(monkeypatch):
    monkeypatch.setattr(timeouts, "THREAD_GRACE", 0.02)


def by_slots(app):
    return {"concurrency": 1}, {}


def by_the_queues_limit(app):
    app.queue().limit(concurrency=1)
    return {}, {}


def by_a_groups_limit(app):
    app.queue().group("g").limit(concurrency=1)
    return {}, {"group": "g"}


def by_order(app):
    app.queue().group("g").limit(ordered=True)
    return {}, {"group": "g"}


@pytest.mark.parametrize("limit", [by_slots, by_the_queues_limit, by_a_groups_limit, by_order])
def test_handlers_that_overrun_still_run_one_at_a_time(app, work, caplog, limit):
    running, most = set(), []

    @app.task(timeout=0.02, retries=0)
    def overrun():
        running.add(id := current().id)
        wait_until(lambda: f"{id} did not stop" in caplog.text, "it to count as stuck")
        time.sleep(0.1)  # Time for another to start, were it allowed to.
        most.append(len(running))
        running.remove(id)

    worker_options, job_options = limit(app)
    handles = [overrun.using(**job_options).enqueue() for _ in range(3)]
    work(**worker_options)
    for failure in gather(handles, PATIENCE, return_exceptions=True):
        assert failure.error.startswith("JobTimeout")
    wait_until(lambda: len(most) == 3, "the last handler to end")
    assert most == [1, 1, 1]


def test_a_stuck_job_keeps_its_unique_key(app, work, gate, caplog):
    stick = app.task(lambda: gate.wait(), name="stick", timeout=0.02, retries=0).using(unique="k")
    handle = stick.enqueue()
    work()
    wait_until(lambda: "did not stop" in caplog.text, "it to count as stuck")
    assert stick.enqueue().id == handle.id
    gate.set()
    reaches(handle, "dead")


def test_with_no_limit_a_stuck_job_fails_at_once_and_the_other_slots_go_on(app, work, gate, echo):
    stuck = app.task(lambda: gate.wait(), name="stick", timeout=0.02, retries=0).enqueue()
    work(concurrency=2)
    with pytest.raises(JobFailed, match="JobTimeout"):
        stuck.result(PATIENCE)
    assert echo.enqueue(1).result(PATIENCE) == (1,)
    gate.set()


def test_a_stuck_job_is_fenced_and_retried_only_when_its_thread_ends(app, work, gate):
    seen = []

    @app.task(timeout=0.05, backoff=0)
    def stick_once():
        job = current()
        if job.attempt == 1:
            gate.wait()
            seen.append(job.stop)
            with pytest.raises(Exception, match=job.id) as refusal:
                job.progress("too late")
            seen.append(type(refusal.value).__name__)
        return job.attempt

    handle = stick_once.enqueue()
    work()
    reaches(handle, "scheduled")
    assert handle.status().since.timestamp() > time.time() + 30
    gate.set()
    assert handle.result(PATIENCE) == 2
    assert seen == [Stop.TIMEOUT, "Stale"]


def test_a_handler_that_ends_as_it_is_given_up_on_waits_only_its_own_backoff(app, work, gate):
    threads = []

    def backoff(failures):
        threads.append(threading.current_thread().name)
        gate.set()
        wait_until(lambda: ended, "the handler to end")
        return 0

    @app.task(timeout=0.02, backoff=backoff)
    def just_too_late():
        if current().attempt == 1:
            gate.wait()
            ended.append(True)
        return current().attempt

    ended, handle = [], just_too_late.enqueue()
    work()
    assert handle.result(PATIENCE) == 2
    assert threads == ["echomq-stuck"]


def test_a_backoff_that_hangs_delays_no_other_timeout(app, work, gate):
    def hang(*_):
        gate.wait()
        return 0

    app.task(hang, name="first", timeout=0.02, backoff=hang).enqueue()
    second = app.task(hang, name="second", timeout=0.2, retries=0).enqueue()
    work()
    reaches(second, "dead")
    gate.set()


@pytest.mark.parametrize(
    ("limit", "patience"), [(by_slots, "ALL_STUCK_FOR"), (by_order, "STUCK_FOR")]
)
def test_a_worker_that_stuck_handlers_hold_up_is_worn_out(app, gate, monkeypatch, limit, patience):
    monkeypatch.setattr(timeouts, patience, 0.1)
    worker_options, job_options = limit(app)
    stick = app.task(lambda: gate.wait(), name="stick", timeout=0.02, retries=0)
    first, second = (stick.using(**job_options).enqueue() for _ in range(2))
    with pytest.raises(WornOut, match="1 of its handlers are stuck"):
        Worker(app, **worker_options).run()
    assert (first.status().state, second.status().state) == ("dead", "pending")
