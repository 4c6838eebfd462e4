import os
import signal

from echomq import gather
from tests.support import PATIENCE, reaches
from tests.worker import jobs
from tests.worker.site import wait_for_end


def test_a_killed_child_is_replaced(site):
    worker = site.start("--processes", 2, "--concurrency", 1).ready(2)
    victim, survivor = (event.pid for event in site.events("startup"))
    os.kill(victim, signal.SIGKILL)
    worker.ready(3)
    handles = [jobs.hold["thread"].enqueue() for _ in range(2)]
    pids = {site.started(handle).pid for handle in handles}
    assert pids == {survivor, site.events("startup")[2].pid}
    assert f"worker process {victim} ended with code -9; replacing it" in worker.log()


def test_a_killed_supervisor_leaves_no_orphans_and_its_jobs_go_back(site):
    worker, handle = site.start("--processes", 1), jobs.hold["process"].enqueue()
    site.started(handle)
    processes = [process.pid for process in worker.descendants()]
    worker.kill()
    wait_for_end(*processes)
    reaches(handle, "pending")


def test_a_killed_worker_takes_its_jobs_processes_with_it(site):
    worker, handle = site.start(), jobs.hold["process"].enqueue()
    child = site.started(handle).pid
    worker.kill()
    wait_for_end(child)


def test_a_child_that_cannot_start_ends_the_supervisor_with_an_error(site):
    worker = site.start("--processes", 2, FAIL_AT_STARTUP="the database is missing")
    assert worker.wait() == 1
    assert "the database is missing" in worker.log()


def test_a_supervised_burst_ends_when_the_queue_is_empty(site):
    handles = jobs.app.enqueue_many(jobs.pid.prepare() for _ in range(50))
    worker = site.start("--processes", 2, "--burst")
    assert worker.wait() == 0
    assert worker.pid not in gather(handles, PATIENCE)
    assert len(site.events("start")) == 50
