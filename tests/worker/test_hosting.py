"""The worker as a host: tasks that fork, print, and change their process."""

import contextlib
import multiprocessing
import os
import secrets
import signal
import subprocess
import sys

import psutil
import pytest

from echomq import JobFailed, Worker, gather
from tests.support import PATIENCE
from tests.worker import hosted
from tests.worker.site import ROOT, wait_for_end
from tools.waiting import wait_until
from tools.workers import WorkerProcess

APP = "tests.worker.hosted:app"
COMMAND = ["-m", "echomq", "worker", APP]
HOSTS = {
    "command": COMMAND,
    "supervised": [*COMMAND, "--processes", "1"],
    "run": ["-m", "tests.worker.hosted", "run"],
    "embedded": ["-m", "tests.worker.hosted", "embed"],
}

each_executor = pytest.mark.parametrize("executor", hosted.EXECUTORS)
pytestmark = pytest.mark.filterwarnings("ignore:.*multi-threaded.*fork:DeprecationWarning")


@contextlib.contextmanager
def sending_to(url):
    previous = hosted.app.use(url)
    with hosted.app:
        yield
    hosted.app.use(previous)


@contextlib.contextmanager
def hosting(arguments, url, output):
    variables = {**os.environ, "ECHOMQ_URL": url, "PYTHONUNBUFFERED": ""}
    streams = {"stdin": subprocess.DEVNULL, "stdout": output, "stderr": output}
    with subprocess.Popen([sys.executable, *arguments], cwd=ROOT, env=variables, **streams) as host:
        try:
            yield host
        finally:
            for process in psutil.Process(host.pid).children(recursive=True):
                with contextlib.suppress(psutil.NoSuchProcess):
                    process.kill()
            host.kill()


@pytest.fixture(scope="module", params=HOSTS)
def shared_host(request, server, tmp_path_factory):
    url, log = f"{server.url}?prefix={secrets.token_hex(6)}", tmp_path_factory.mktemp("out") / "log"
    with log.open("w") as output, hosting(HOSTS[request.param], url, output) as host:
        host.url, host.log = url, log
        yield host


@pytest.fixture
def host(shared_host):
    """A worker in each kind of program. Whatever a test does, that worker must go on."""
    with sending_to(shared_host.url):
        yield shared_host
        assert run(hosted.echo, 1) == 1
    assert "has stopped" not in shared_host.log.read_text()


@pytest.fixture
def start(url):
    with sending_to(url), contextlib.ExitStack() as stack:
        yield lambda *args, **env: stack.enter_context(
            WorkerProcess(APP, *args, url=url, cwd=ROOT, env=env)
        )


def run(task, *args):
    return task.enqueue(*args).result(PATIENCE)


@each_executor
def test_a_pool_of_forks_works_and_ends(host, executor):
    assert run(hosted.use_pools[executor], "fork") == [1, 2]


def test_pools_work_with_the_other_start_methods(start):
    start("--processes", 1)
    calls = [hosted.use_pools["thread"].prepare("forkserver")]
    calls += [hosted.use_pools["process"].prepare("spawn")]
    assert gather(hosted.app.enqueue_many(calls), PATIENCE) == [[1, 2]] * 2


@each_executor
def test_a_fork_has_a_plain_programs_signals_from_its_first_instant(host, executor):
    handlers = ["SIG_DFL", "default_int_handler", "SIG_DFL"]
    assert run(hosted.describe_fork[executor]) == (handlers, [], -1)
    assert run(hosted.signal_new_children[executor]) == sorted([signal.SIGTERM, signal.SIGUSR1])


@each_executor
def test_the_default_start_method_is_pythons(host, executor):
    assert run(hosted.start_method[executor]) == multiprocessing.get_all_start_methods()[0]


@each_executor
def test_a_fork_ends_where_its_handler_does(host, executor):
    codes = [run(hosted.fork_and[executor], how) for how in ("return", "exit", "raise")]
    assert codes == [0, 7, 1]
    assert "KeyError: 'raise'" in host.log.read_text()


def test_a_fork_does_not_save_the_step_that_made_it(host):
    assert run(hosted.fork_in_a_step) == 0


@each_executor
def test_a_forked_process_waits_for_its_threads(host, executor):
    assert run(hosted.fork_a_thread[executor]) == 9


def test_a_fork_cannot_run_the_workers_loop_but_a_subprocess_can_be_awaited(host):
    assert run(hosted.fork_and_await) == 1
    assert "a forked child cannot await" in host.log.read_text()
    assert run(hosted.run_a_program) == -signal.SIGTERM


@pytest.mark.parametrize("executor", ["thread", "process"])
def test_calls_from_forks_and_their_threads_get_their_own_results(host, executor):
    assert run(hosted.call_from_forks[executor]) == [*range(24)]


def test_in_memory_the_forks_of_a_process_job_reach_the_queue_and_others_are_told_why_not():
    with sending_to("memory://"):
        # In turn: a local function's process is forked, and would copy the other's import lock.
        relayed = hosted.call_from_forks["process"].enqueue()
        Worker(hosted.app).run(burst=True)
        assert relayed.result(0) == [*range(24)]
        copied = hosted.call_from_forks["thread"].enqueue()
        Worker(hosted.app).run(burst=True)
        with pytest.raises(JobFailed, match="memory:// lives in the process that this one was"):
            copied.result(0)


def test_a_fork_that_outlives_its_job_and_an_alarm_mix_up_no_replies(start, tmp_path):
    start()
    verdict = tmp_path / "verdict"
    run(hosted.leave_a_child, str(verdict))
    assert run(hosted.call_under_alarms) == [0, 1, 2]
    verdict.touch()
    assert wait_until(verdict.read_text, "the child's verdict") == "right"


@each_executor
def test_what_a_job_prints_is_out_when_it_ends(host, executor):
    run(hosted.say[executor], text := f"said-{secrets.token_hex(4)}")
    assert (host.log.read_text().count(text), host.log.read_text().count(text.upper())) == (1, 1)


def test_what_a_killed_child_printed_is_out(host):
    with pytest.raises(JobFailed, match="was killed"):
        run(hosted.say_and_die, "last words")
    assert "last words" in host.log.read_text()


def test_broken_or_closed_output_fails_no_job(url):
    with sending_to(url), hosting(COMMAND, url, subprocess.PIPE) as host:
        host.stdout.close()
        host.stderr.close()
        for tasks in (hosted.say_much, hosted.close_streams, hosted.say_much):
            assert [run(task) for task in tasks.values()] == [None] * 3


@pytest.mark.parametrize("executor", ["thread", "process"])
def test_a_fresh_process_starts_as_the_worker_did_whatever_jobs_changed(start, executor):
    options = ["--max-jobs", "1"] if executor == "thread" else []
    worker = start(*options, FLAVOUR="plain", SAY_GOODBYE="1")
    run(hosted.disturb)
    assert run(hosted.started_with[executor]) == (str(ROOT), "plain", ["worker", APP, *options])
    assert ("goodbye" in worker.log()) is bool(options)


def test_a_task_cannot_take_sigterm_from_the_worker(start):
    worker = start()
    run(hosted.take_sigterm)
    worker.wait_for_log("replaced the worker's SIGTERM handler")
    worker.signal()
    assert worker.wait() == 0


def test_a_thread_that_a_task_leaves_does_not_spoil_the_exit(start):
    hosted.leave_a_thread.enqueue()
    worker = start("--burst", "--grace", 0)
    assert worker.wait() == 0
    assert "exiting without the app's threads: endless" in worker.log()


def test_a_thread_that_the_import_starts_does_not_keep_a_supervisor_alive(url, tmp_path):
    (tmp_path / "tasks.py").write_text(
        "import echomq, multiprocessing, threading\n"
        "multiprocessing.set_start_method('fork')\n"
        "threading.Thread(target=threading.Event().wait).start()\n"
        "app = echomq.App()\n"
        "app.task(lambda: None, name='job')\n"
    )
    options = "--processes", 1, "--burst", "--grace", 0
    with WorkerProcess("tasks:app", *options, url=url, cwd=tmp_path) as worker:
        assert worker.wait() == 0


def test_a_killed_workers_job_process_ends_though_a_fork_of_the_worker_lives(start):
    worker = start()
    child = run(hosted.own_pid)
    fork = psutil.Process(run(hosted.leave_a_sleeper))
    worker.kill()
    try:
        wait_for_end(child)
    finally:
        fork.kill()
