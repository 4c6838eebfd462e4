"""Hooks for some queues, and replacing job processes."""

import os
import threading
import time
from collections import Counter

import pytest

from echomq import InvalidInput, Worker, gather
from echomq.worker.executors import processes
from tests.support import PATIENCE
from tests.worker import jobs
from tests.worker.site import wait_for_end
from tools.waiting import wait_until

# These tasks are local, so their children are forks of a process with threads.
pytestmark = pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")


@pytest.fixture
def pid(app):
    return app.task(lambda: os.getpid(), name="pid", executor="process")


@pytest.mark.parametrize(("queues", "count"), [(["mail"], 0), (["mail", "gpu"], 2), ([], 2)])
def test_a_hook_runs_only_where_its_queue_is_served(app, drain, pid, tmp_path, queues, count):
    app.task(lambda: None, name="infer", queue="gpu")
    app.task(lambda: None, name="send", queue="mail")
    app.on_startup(queues=["gpu"])(lambda: (tmp_path / f"up {os.getpid()}").touch())
    app.on_shutdown(lambda: (tmp_path / f"down {os.getpid()}").touch(), queues=["gpu"])
    handle = pid.using(queue="mail").enqueue()
    drain(*queues)
    assert handle.result(0) != os.getpid()
    assert [len([*tmp_path.glob(f"{what} *")]) for what in ("up", "down")] == [count, count]


def test_a_misspelt_queue_is_pointed_out(app, drain, caplog):
    app.task(lambda: None, name="infer", queue="models")
    app.on_startup(queues=["modles", "models", "served"])(print)
    drain("served")
    [warning] = [record.getMessage() for record in caplog.records if record.levelname == "WARNING"]
    assert "print is for the queue 'modles'" in warning
    assert "did you mean models?" in warning
    for queues in ("gpu", [], ["a b"]):
        with pytest.raises(InvalidInput, match="queue"):
            app.on_shutdown(queues=queues)
    with pytest.raises(InvalidInput, match="a hook is a function"):
        app.on_startup(["gpu"])


def test_a_child_is_replaced_after_its_jobs_and_gone_before_the_next_starts(site):
    handles = jobs.app.enqueue_many(jobs.leak_in_child.prepare(0) for _ in range(5))
    worker = site.start("-c", 1, "--max-jobs-per-child", 2, "--burst")
    assert worker.wait() == 0
    children = Counter(gather(handles, PATIENCE))
    assert [*children.values()] == [2, 2, 1]
    assert {handle.status().attempts for handle in handles} == {1}
    events = sorted(site.events("startup") + site.events("shutdown"), key=lambda event: event.at)
    assert [(event.pid, event.what) for event in events if event.pid != worker.pid] == [
        (pid, what) for pid in children for what in ("startup", "shutdown")
    ]


def test_an_outcome_does_not_wait_for_hooks_and_the_next_child_is_ready(app, work, pid, tmp_path):
    here, gate = os.getpid(), tmp_path / "gate"
    app.on_startup(lambda: (tmp_path / f"up {os.getpid()}").touch())
    app.on_shutdown(lambda: os.getpid() == here or wait_until(gate.exists, "the gate"))
    work(max_jobs_per_child=1)
    first = pid.enqueue().result(5)
    gate.touch()
    wait_for_end(first)
    wait_until(lambda: len([*tmp_path.glob("up *")]) == 3, "a child to start with no job")
    ready = {int(file.name.split()[1]) for file in tmp_path.glob("up *")}
    assert ready == {here, first, pid.enqueue().result(PATIENCE)}


def test_a_child_is_replaced_though_no_thread_can_start_for_that(app, drain, pid, monkeypatch):
    def start(thread, start=threading.Thread.start):
        if thread.name == "echomq-recycle":
            raise RuntimeError("can't start new thread")
        start(thread)

    monkeypatch.setattr(threading.Thread, "start", start)
    handles = app.enqueue_many(pid.prepare() for _ in range(3))
    drain(concurrency=1, max_jobs_per_child=1)
    assert len(set(gather(handles, 0))) == 3


def test_a_hook_that_hangs_or_a_thread_that_stays_loses_no_job(app, drain, monkeypatch, caplog):
    here = os.getpid()
    monkeypatch.setattr(processes, "_HOOKS_TIMEOUT", 0.1)
    monkeypatch.setattr(processes, "_EXIT_TIMEOUT", 0.2)
    app.on_shutdown(lambda: os.getpid() == here or time.sleep(60))

    @app.task(executor="process", retries=0)
    def leak():
        threading.Thread(target=time.sleep, args=[60], daemon=False).start()
        return os.getpid()

    handles = app.enqueue_many(leak.prepare() for _ in range(6))
    drain(concurrency=2, max_jobs_per_child=1)
    pids = set(gather(handles, 0))
    assert len(pids) == 6
    wait_for_end(*pids)
    assert "its shutdown hooks have taken 0.1 s" in caplog.text
    with pytest.raises(InvalidInput, match="max_jobs_per_child"):
        Worker(app, max_jobs_per_child=0)
