"""What holds in each executor, with one worker process for them all."""

import os
import re
import secrets
import signal
from decimal import Decimal

import pytest

from echomq import JobCancelled, JobFailed, gather, inspection
from tests.support import PATIENCE, reaches
from tests.worker import jobs
from tests.worker.site import Site, wait_for_end
from tools.waiting import wait_until

EXECUTORS = pytest.mark.parametrize("executor", jobs.hold)


@pytest.fixture(scope="module")
def site(server, tmp_path_factory):
    url = f"{server.url}?prefix={secrets.token_hex(6)}"
    with Site(url, tmp_path_factory.mktemp("site")) as site:
        site.worker = site.start()
        yield site


@EXECUTORS
def test_jobs_run_side_by_side(site, executor):
    handles = [jobs.hold[executor].enqueue() for _ in range(2)]
    pids = {site.started(handle).pid for handle in handles}
    for handle in handles:
        site.release(handle)
    assert gather(handles, PATIENCE) == [1, 1]
    assert len(pids - {site.worker.pid}) == (2 if executor == "process" else 0)


@EXECUTORS
def test_a_timeout_stops_the_handler_and_spends_a_retry(site, executor):
    handle = jobs.hold_briefly[executor].enqueue()
    with pytest.raises(JobFailed, match=r"JobTimeout: it ran for more than 0\.2 s"):
        handle.result(PATIENCE)
    assert handle.status().failures == 2
    if executor == "process":
        wait_for_end(*(start.pid for start in site.events("start", handle)))
    else:
        wait_until(lambda: len(site.events("end", handle)) == 2, "both attempts to end")


@EXECUTORS
def test_cancelling_a_running_job_stops_its_handler(site, executor):
    handle = jobs.hold[executor].enqueue()
    start = site.started(handle)
    assert handle.cancel()
    with pytest.raises(JobCancelled):
        handle.result(PATIENCE)
    assert handle.status().failures == 0
    if executor == "process":
        wait_for_end(start.pid)
    else:
        assert site.events("end", handle)


def test_a_child_has_its_job_its_hooks_and_the_workers_store(site):
    value = (Decimal("1.5"), {1: b"x" * 1_000_000})
    handle = jobs.describe_child.using(group="acme").enqueue(value)
    pid, opened_by, id, group, echoed, enqueued = handle.result(PATIENCE)
    assert opened_by == pid != site.worker.pid
    assert (id, group, echoed) == (handle.id, "acme", value)
    assert handle.status().progress == "halfway"
    assert jobs.app.handle(enqueued).result(PATIENCE) == site.worker.pid
    assert re.search(rf"INFO    \[{pid}] \[.* attempt 1] hello from a child", site.worker.log())


def test_a_child_is_reused_and_replaced_if_it_dies_idle(site):
    first, second = (jobs.describe_child.enqueue(n).result(PATIENCE)[0] for n in range(2))
    assert first == second
    os.kill(first, signal.SIGKILL)
    wait_for_end(first)
    assert jobs.describe_child.enqueue(0).result(PATIENCE)[0] != first


@pytest.mark.parametrize(
    ("how", "error"),
    [
        ("raise", "KeyError: 'raise'"),
        ("exit", "its process exited with code 3"),
        ("signal", "its process was killed"),
    ],
)
def test_a_child_that_fails_or_dies_fails_only_its_job(site, how, error):
    with pytest.raises(JobFailed, match=error):
        jobs.misbehave_in_child.enqueue(how).result(PATIENCE)
    assert jobs.pid.enqueue().result(PATIENCE) == site.worker.pid


def test_a_child_can_snooze(site):
    handle = jobs.misbehave_in_child.enqueue("snooze")
    reaches(handle, "scheduled")
    assert handle.status().failures == 0


def test_killing_a_child_kills_the_programs_that_it_started(site):
    handle = jobs.run_a_program.enqueue()
    program = wait_until(lambda: handle.status().progress, "the program to start")
    handle.cancel()
    wait_for_end(program)
    reaches(handle, "cancelled")


def test_a_batch_runs_in_a_child(site):
    handles = jobs.app.enqueue_many(jobs.invert.prepare(n) for n in (2, 0, 4))
    half, failure, quarter = gather(handles, PATIENCE, return_exceptions=True)
    assert (half, failure.error, quarter) == (0.5, "ValueError: zero", 0.25)


@EXECUTORS
def test_a_heartbeat_reports_how_long_jobs_ran(site, executor):
    task = jobs.hold[executor]
    site.started(handle := task.enqueue())
    site.release(handle)
    handle.result(PATIENCE)

    def is_timed():
        found = inspection.tasks([task.app.queue("default")], name=task.name)
        return found and found[0].recent.run_p50

    wait_until(is_timed, "the timings")
