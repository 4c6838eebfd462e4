from collections import Counter

import pytest

from echomq import Worker, WornOut, gather, model
from tests.support import PATIENCE
from tests.worker import jobs
from tools.waiting import wait_until


def test_a_supervised_child_is_replaced_after_max_jobs(site):
    handles = jobs.app.enqueue_many(jobs.pid.prepare() for _ in range(5))
    assert site.start("--processes", 1, "--max-jobs", 3, "--burst").wait() == 0
    assert sorted(Counter(gather(handles, PATIENCE)).values()) == [2, 3]


def test_a_lone_worker_starts_afresh_under_its_pid_past_max_memory(site):
    worker = site.start("--max-memory", 150)
    assert jobs.leak.enqueue(150).result(PATIENCE) == worker.pid
    worker.ready(2)
    assert "MiB of memory" in worker.log()
    assert jobs.pid.enqueue().result(PATIENCE) == worker.pid
    assert (len(site.events("startup")), len(site.events("shutdown"))) == (2, 1)


def test_a_stuck_handler_in_every_slot_recycles_the_process(site):
    jobs.app.enqueue_many(jobs.stick.prepare() for _ in range(4))
    worker = site.start("-c", 4, IMPATIENT="1").ready(2)
    assert "4 of its handlers are stuck" in worker.log()
    assert site.queue.counts().dead == 4
    assert jobs.pid.enqueue().result(PATIENCE) == worker.pid


def test_max_memory_counts_the_children(site):
    worker = site.start("--max-memory", 200)
    assert jobs.leak_in_child.enqueue(200).result(PATIENCE) != worker.pid
    worker.ready(2)
    assert "MiB of memory" in worker.log()


def test_a_worker_starts_afresh_though_its_loop_will_not_close(site):
    jobs.outstay_the_loop.enqueue()
    worker = site.start("--max-jobs", 1, "--grace", 0).ready(2)
    assert jobs.pid.enqueue().result(PATIENCE) == worker.pid


def test_sigterm_during_a_retirement_ends_the_worker(site):
    worker, handle = site.start("--max-memory", 1), jobs.hold["thread"].enqueue()
    site.started(handle)
    jobs.pid.enqueue()
    worker.wait_for_log("stopping")
    worker.signal()
    site.release(handle)
    wait_until(lambda: not worker.alive() or len(site.events("startup")) > 1, "its next move")
    assert len(site.events("startup")) == 1
    assert worker.wait() == 0


def test_an_embedded_worker_says_when_it_is_worn_out(app, drain):
    task = app.task(lambda: None)
    app.enqueue_many(task.prepare() for _ in range(10))
    with pytest.raises(WornOut, match="it has run 4 jobs"):
        drain(max_jobs=4)
    assert app.queue().counts()[:2] == (6, 0)


def test_a_worker_reaps_before_it_retires_however_short_its_life(app):
    @app.task
    def job(): ...

    lost, _ = job.enqueue(), job.enqueue()
    app.queue().claim(lease=0.001)
    wait_until(
        lambda: app.bus.backend.run("default", model.Exchange()).reap_due, "the lease to end"
    )
    with pytest.raises(WornOut):
        Worker(app, max_jobs=1).run()
    assert lost.status().lost == 1
