"""Jobs that kill their workers, and jobs that cannot be read."""

import signal
import time

import msgpack
import pytest

import echomq
from echomq import JobFailed, gather
from echomq.model import Exchange
from echomq.model.job import FOREVER
from echomq.worker.executors.processes import MOST_ISOLATED
from tests.support import PATIENCE
from tests.worker import jobs
from tests.worker.site import wait_for_end
from tools.endpoint import free_port


def lose_leases(site):
    """Skipping the clock past each lease stands in for the wait of a restarted worker."""
    with echomq.connect(site.url, clock=lambda: time.time() + 60) as later:
        later.backend.run("default", Exchange(reap=FOREVER))


def make_suspects(site):
    for _ in range(2):
        site.queue.claim_many(100)
        lose_leases(site)


def test_a_job_that_kills_its_worker_ends_dead_and_its_neighbours_do_not(site):
    neighbours = [jobs.hold[executor].enqueue() for executor in ("async", "thread")]
    poison = jobs.poison.enqueue()
    for _ in range(2):
        assert site.start().wait() == -signal.SIGKILL
        lose_leases(site)
    for handle in neighbours:
        site.release(handle)
    assert site.start("--burst").wait() == 0
    assert gather(neighbours, PATIENCE) == [3, 3]
    with pytest.raises(JobFailed, match="it lost 2 workers, and then its own process was killed"):
        poison.result(PATIENCE)


def test_a_supervised_worker_gets_past_a_poison_job_unaided(site):
    poison = jobs.poison.enqueue()
    good = jobs.app.enqueue_many(jobs.pid.prepare() for _ in range(2))
    worker = site.start("--processes", 3, "--lease", 1)
    with pytest.raises(JobFailed, match="its own process was killed"):
        poison.result(2 * PATIENCE)
    assert all(gather(good, PATIENCE))
    assert worker.alive()
    assert len(site.events("start", poison)) == 3


def test_suspects_run_in_a_few_children_which_end_when_idle(site):
    handles = jobs.app.enqueue_many(jobs.pid.prepare() for _ in range(40))
    make_suspects(site)
    worker = site.start("-c", 40, IDLE_FOR="2")
    pids = set(gather(handles, PATIENCE))
    assert worker.pid not in pids
    assert len(pids) <= MOST_ISOLATED
    wait_for_end(*pids)


def test_where_no_child_can_start_bystanders_complete_and_the_poison_still_dies(site):
    handles = jobs.app.enqueue_many(jobs.pid.prepare() for _ in range(3))
    poison = jobs.poison.enqueue()
    make_suspects(site)
    port, deaths = str(free_port()), 0
    while (worker := site.start("--burst", BIND_AT_STARTUP=port)).wait() == -signal.SIGKILL:
        deaths += 1
        lose_leases(site)
    assert (deaths, worker.wait()) == (3, 0)
    assert all(gather(handles, PATIENCE))
    with pytest.raises(JobFailed, match="it lost 5 workers, and no child process can start"):
        poison.result(PATIENCE)


def test_a_hook_that_hangs_in_a_child_fails_the_job_and_says_so(site):
    handle = jobs.misbehave_in_child.enqueue("exit")
    worker = site.start(HANG_IN_CHILDREN="1", IMPATIENT="1")
    with pytest.raises(JobFailed, match=r"not ready after \d s; a hook may hang"):
        handle.result(PATIENCE)
    worker.wait_for_log("a hook may hang")


def test_with_defaults_a_killed_workers_job_is_free_after_fifteen_seconds(site):
    handle, worker = jobs.hold["thread"].enqueue(), site.start()
    start = site.started(handle)
    worker.kill()
    with echomq.connect(site.url, clock=lambda: start.at + 5) as soon:
        assert soon.queue().claim() is None
    with echomq.connect(site.url, clock=lambda: time.time() + 15) as later:
        assert later.queue().claim().id == handle.id


def nested_tuples(levels):
    packed = b"\x90"
    for _ in range(levels):
        packed = msgpack.packb([msgpack.ExtType(1, packed)])
    return packed


def test_payloads_that_cannot_be_read_end_dead_among_good_jobs(site):
    head = b"\x93" + msgpack.packb("jobs.fail")
    payloads = [b"", b"\xc1", b"plain text", head, head + nested_tuples(2000) + b"\x80"]
    payloads.append(head + msgpack.packb([msgpack.ExtType(99, b"\xc0")]) + b"\x80")
    before = jobs.pid.enqueue()
    bad = site.queue.enqueue_many(payloads)
    after = jobs.pid.enqueue()
    worker = site.start("--burst")
    assert worker.wait() == 0
    assert gather([before, after], PATIENCE) == [worker.pid] * 2
    for receipt in bad:
        job = site.queue.get(receipt.id)
        assert (job.state, job.failures) == ("dead", 1)
        assert "cannot be read" in job.last_error
