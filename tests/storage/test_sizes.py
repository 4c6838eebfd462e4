"""What failed jobs cost on the server."""

import pytest

from echomq import App, Worker, model
from echomq.testing import FakeClock

JOBS = 300
MESSAGES = {
    "an id in each": lambda id: f"the card of order {id} was declined",
    "a long message": lambda id: f"order {id}: " + "the card was declined; " * 12,
}


def descend(depth, message):
    if not depth:
        raise ValueError(message)
    if depth % 2:  # On two lines, as Python folds frames that repeat.
        return descend(depth - 1, message) or depth
    return descend(depth - 1, message) or depth


def used_memory(server):
    """Of the queue's keys: the server's own figure moves with its clients' buffers."""
    fixed = (b":sender:", b":meta", b":tasks")  # These do not grow with the jobs.
    keys = [key for key in server.call("KEYS", "*{default}*") if not any(p in key for p in fixed)]
    return sum(server.call("MEMORY", "USAGE", key, "SAMPLES", 0) for key in keys)


def cost_of_each(server, message, rounds, succeeds=False):
    """Run jobs that fail, for so many rounds. Gives the bytes of each, and the queue's summary."""
    clock = FakeClock()
    with App(server.url, clock=clock) as app:

        @app.task(keep=10**6, name="charge")
        async def charge(id):
            if not succeeds or attempt < rounds - 1:
                descend(15, message(id))

        handles = app.enqueue_many(charge.prepare(10**6 + id) for id in range(JOBS))
        for attempt in range(rounds):  # noqa: B007
            Worker(app).run(burst=True)
            clock.advance(3600)
        cost, summary = used_memory(server), app.bus.backend.run("default", model.Stats())
        fault = app.queue().errors(handles[-1].id)[0]
    assert len(fault.traceback) > 1500
    assert fault.traceback.endswith(message(10**6 + JOBS - 1) + "\n")
    return cost / JOBS, summary


@pytest.fixture(autouse=True)
def quiet(caplog):
    caplog.set_level("CRITICAL", "echomq")


@pytest.mark.parametrize("message", MESSAGES.values(), ids=MESSAGES)
def test_a_dead_job_costs_under_2_kb(own_server, message):
    cost, summary = cost_of_each(own_server, message, rounds=6)
    assert summary.sizes["dead"] == JOBS
    assert cost < 2000


def test_the_weight_of_an_outcome_that_had_failed_is_near_its_cost(own_server):
    cost, summary = cost_of_each(own_server, MESSAGES["an id in each"], rounds=3, succeeds=True)
    assert summary.sizes["completed"] == JOBS
    assert summary.kept / JOBS == pytest.approx(cost, rel=0.3)
