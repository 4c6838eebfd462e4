"""A worker is healthy only while it makes progress, and one queue's trouble stays its own."""

import threading

import pytest

from echomq import StoreFull, Unavailable, Worker, ids, inspection, model
from echomq.queue import Bus
from echomq.worker import heartbeat
from tests.flows.world import Tap
from tests.support import PATIENCE
from tools.waiting import wait_until


@pytest.fixture(autouse=True)
def quick_heartbeats(monkeypatch):
    monkeypatch.setattr(heartbeat, "EVERY", 0)


@pytest.fixture
def tap(app):
    app.use(Bus(tap := Tap(app.bus.backend)))
    return tap


def reported(app, test):
    return wait_until(lambda: any(map(test, inspection.workers(app.bus))), "a heartbeat to say so")


def says(app, problem):
    return reported(app, lambda worker: problem in (worker.problem() or "no problem"))


def test_a_blocked_loop_is_a_problem_though_no_other_job_waits(app, work, gate):
    @app.task
    async def block():
        gate.wait()

    block.enqueue()
    work()
    assert says(app, "blocking its event loop")
    gate.set()
    assert says(app, "no problem")


def test_slots_that_all_hang_are_a_warning_until_they_are_past_their_timeouts(app, work, gate):
    @app.task
    def hang():
        gate.wait()

    handle = hang.enqueue()
    work(concurrency=1)
    reported(app, lambda worker: "every slot has been busy" in "".join(worker.warnings(0.1)))
    assert says(app, "no problem")
    gate.set()
    handle.result(PATIENCE)
    gate.clear()
    app.task(hang.function, name="limited", timeout=0.01).enqueue()
    assert says(app, "did not stop when it was told to")
    gate.set()


def test_claims_that_all_fail_are_a_problem_though_heartbeats_get_through(app, work, tap, echo):
    def refuse(queue, command, sent):
        if isinstance(command, model.Exchange):
            raise Unavailable("not today")

    tap.hook = refuse
    work()
    assert says(app, "every claim fails: not today")
    tap.hook = None
    assert echo.enqueue(1).result(PATIENCE) == (1,)
    assert says(app, "no problem")


def test_a_queue_that_cannot_be_added_does_not_stop_the_others(app, work, echo):
    handle = echo.using(queue="q0").enqueue(1)
    for n in range(1, ids.MAX_NODE):
        app.queue(f"q{n}").enqueue(b"")
    with pytest.raises(StoreFull, match="cannot add the queue 'new'"):
        Worker(app, ["new", "q0"]).run(burst=True)
    assert handle.result(0) == (1,)
    work("new", "q0")
    assert echo.using(queue="q0").enqueue(2).result(PATIENCE) == (2,)

    def warnings():
        return [text for w in inspection.workers(app.bus, ["q0"]) for text in w.warnings()]

    assert "it cannot serve new" in wait_until(warnings, "a warning")[0]


def test_a_slow_server_holds_up_only_its_own_queues(app, work, tap, echo, gate):
    tap.wait_groups = lambda queues: [[queue] for queue in queues]
    is_waiting = threading.Event()

    def stall(queue, command, sent):
        if queue == "slow" and isinstance(command, model.Exchange):
            is_waiting.set()
            gate.wait()

    tap.hook = stall
    work("slow", "default", concurrency=2)
    assert is_waiting.wait(PATIENCE)
    for n in range(20):
        assert echo.enqueue(n).result(PATIENCE) == (n,)
    gate.set()
