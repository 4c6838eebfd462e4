"""What tests in several folders share. The shared fixtures are in `conftest.py`."""

import contextlib
from concurrent.futures import ThreadPoolExecutor

import pytest

import echomq
from tests.contract.awaited import Awaited, running_loop
from tools.waiting import wait_until

PATIENCE = 30

STYLES = ["blocking", "asyncio"]
both_styles = pytest.mark.parametrize("style", STYLES)


@contextlib.contextmanager
def connected(url, style="blocking", **options):
    with echomq.connect(url, **options) as bus:
        if style == "blocking":
            yield bus
        else:
            with running_loop() as loop:
                yield Awaited(bus, loop)


@contextlib.contextmanager
def on_a_thread(worker):
    """Gives the future of its run. The worker is stopped, in a hurry, when the block ends."""
    with ThreadPoolExecutor(1) as pool:
        running = pool.submit(worker.run)
        try:
            yield running
        finally:
            worker.stop(hurry=True)
        running.result(PATIENCE)


@contextlib.contextmanager
def working(app, *queues, **options):
    """A worker on a thread. It is an error if it stops before the block ends."""
    worker = echomq.Worker(app, queues, **options)
    with on_a_thread(worker) as running:
        yield worker
        assert not running.done(), running.exception()


def reaches(handle, state):
    wait_until(lambda: handle.status().state == state, f"{handle.id} to be {state}")


def falls_idle(server):
    wait_until(lambda: server.info("clients")["blocked_clients"], "a worker to wait for work")


def calls_of(server):
    """How often the server has run each command."""
    stats = server.info("commandstats")
    return {name.removeprefix("cmdstat_"): stat["calls"] for name, stat in stats.items()}


def claims_of(handle):
    """Every claim of a job, whether it then ran, went on after a wait or was given back."""
    return handle.app.queue(handle.status().queue).get(handle.id).attempts
