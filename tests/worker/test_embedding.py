import asyncio
import os
import signal
import subprocess
import sys
import threading

import msgpack
import pytest

from echomq import App, InvalidInput, Worker, model
from tests.support import PATIENCE, claims_of
from tools.waiting import wait_until


@pytest.fixture
def waiter(app):
    """A task that waits for `app.state.go`, once it has set `app.state.started`."""
    app.state.started, app.state.go = asyncio.Event(), asyncio.Event()

    @app.task
    async def waiter():
        app.state.started.set()
        await app.state.go.wait()
        return "finished"

    return waiter


@pytest.mark.parametrize("in_memory", [False, True])
def test_a_worker_runs_on_its_hosts_loop_and_leaves_signals_alone(app, in_memory):
    if in_memory:
        app.use("memory://")

    @app.task
    async def loop_id():
        return id(asyncio.get_running_loop())

    async def host():
        handlers = [signal.getsignal(number) for number in (signal.SIGTERM, signal.SIGINT)]
        async with Worker(app):
            handle = await loop_id.aenqueue()
            assert await handle.aresult(PATIENCE) == id(asyncio.get_running_loop())
            assert [signal.getsignal(n) for n in (signal.SIGTERM, signal.SIGINT)] == handlers
        assert asyncio.all_tasks() == {asyncio.current_task()}

    asyncio.run(host())


def test_cancelling_it_lets_running_jobs_finish(app, waiter):
    async def host():
        worker = Worker(app)
        running, handle = asyncio.create_task(worker.arun()), await waiter.aenqueue()
        await app.state.started.wait()
        running.cancel()
        while not worker.is_stopping:
            await asyncio.sleep(0)
        app.state.go.set()
        with pytest.raises(asyncio.CancelledError):
            await running
        assert await handle.aresult(0) == "finished"

    asyncio.run(host())


def test_tearing_the_loop_down_gives_jobs_back_with_no_retry_spent(app, waiter):
    async def host():
        app.state.worker = asyncio.create_task(Worker(app).arun())
        await app.state.started.wait()

    handle = waiter.enqueue()
    asyncio.run(host())
    status = handle.status()
    assert (status.state, status.failures, status.lost) == ("pending", 0, 0)


def test_a_worker_that_has_stopped_waiting_on_its_queues_claims_nothing(app):
    task, before = app.task(lambda: None), set(threading.enumerate())

    def threads():
        return [t for t in set(threading.enumerate()) - before if t.name == "echomq-waiter"]

    async def host():
        async with Worker(app, ["default", "other"]):
            await asyncio.to_thread(wait_until, threads, "the worker to wait for work")

    asyncio.run(host())
    handle = task.enqueue()
    wait_until(lambda: not threads(), "its last wait to end")
    assert (handle.status().state, claims_of(handle)) == ("pending", 0)


def test_a_worker_runs_again_but_not_twice_at_once(app):
    task, worker = app.task(lambda n: n), Worker(app)

    async def host(n):
        async with worker:
            with pytest.raises(InvalidInput, match="already running"):
                await worker.arun()
            return await (await task.aenqueue(n)).aresult(PATIENCE)

    assert [asyncio.run(host(n)) for n in range(2)] == [0, 1]


def test_a_worker_is_listed_while_it_runs(app, work):
    def listed():
        return app.bus.backend.run("default", model.Workers())

    app.task(lambda: None)
    worker = work(concurrency=3)
    [presence] = wait_until(listed, "a heartbeat")
    info = msgpack.unpackb(presence.info)
    assert (presence.id, info["pid"], info["concurrency"]) == (worker.id, os.getpid(), 3)
    wait_until(lambda: listed()[0].until > presence.until, "the next heartbeat")
    worker.stop()
    wait_until(lambda: not listed(), "it to sign off", timeout=8)  # Before the listing lapses.


@pytest.mark.filterwarnings("ignore:.*multi-threaded.*fork:DeprecationWarning")
def test_a_task_that_no_import_declares_still_runs_in_a_process(app, drain):
    @app.task(executor="process")
    def pid():
        return os.getpid()

    handle = pid.enqueue()
    drain()
    assert handle.result(0) != os.getpid()


SCRIPT = """
import base, echomq

if __name__ == "__main__":
    import extra

    handle = extra.answer.enqueue()
    echomq.Worker(base.app).run(burst=True)
    print(handle.result(0))
"""


def test_a_scripts_child_process_finds_the_app_and_the_tasks_module(tmp_path):
    (tmp_path / "base.py").write_text("import echomq\napp = echomq.App('memory://')")
    (tmp_path / "extra.py").write_text(
        "import base\n@base.app.task(executor='process')\ndef answer(): return 42"
    )
    (tmp_path / "script.py").write_text(SCRIPT)
    assert subprocess.check_output([sys.executable, "script.py"], cwd=tmp_path) == b"42\n"


@pytest.mark.parametrize(
    ("options", "error"),
    [
        ({"queues": "default"}, "a list of names"),
        ({"concurrency": 0}, "concurrency must be"),
        ({"grace": -1}, "grace must be"),
        ({}, "the app has no tasks"),
    ],
)
def test_bad_settings_are_refused_by_name(options, error):
    with pytest.raises(InvalidInput, match=error):
        Worker(App("memory://"), **options).run(burst=True)
