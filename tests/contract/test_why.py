from datetime import timedelta

import pytest

from echomq import ids, model
from tests.contract.moves import started


def test_why_follows_a_job_through_its_states(queue, clock):
    assert queue.why(ids.mint()).code == "absent"
    id = queue.enqueue(b"", delay=5, keep=60).id
    reason = queue.why(id)
    assert (reason.code, reason.until) == ("scheduled", clock.now + timedelta(seconds=5))
    assert str(reason) == "it is due at 2030-01-01 00:00:05 UTC"
    clock.advance(5)
    assert queue.why(id).code == "no-worker"
    queue.claim()
    assert queue.why(id).code == "active"
    queue.fail(id, 1, retry_in=1)
    assert "it failed; it runs again at" in queue.why(id).text
    clock.advance(1)
    queue.fail(id, queue.claim().attempts, "disk full")
    assert queue.why(id)[:2] == ("dead", "it is dead: disk full")
    queue.cancel(id)
    assert queue.why(id).code == "cancelled"


def test_why_tells_a_busy_worker_from_none(bus, queue, clock):
    id = queue.enqueue(b"").id
    bus.backend.run(queue.name, model.Heartbeat("worker", 10_000_000))
    assert queue.why(id).code == "waiting"
    clock.advance(10)
    assert queue.why(id).code == "no-worker"


@pytest.mark.parametrize("scope", ["queue", "group"])
def test_why_names_the_limit_in_the_way_and_when_it_lifts(queue, clock, scope):
    limiter = queue if scope == "queue" else queue.group("g")
    limiter.limit(concurrency=1, rate="1/min")
    started(queue, group="g")
    id = queue.enqueue(b"", group="g").id
    limiter.hold(5)
    limiter.pause()

    def reason():
        code, _, until, _ = queue.why(id)
        return code, until and (until - clock.now).total_seconds()

    assert reason() == (f"{scope}-paused", None)
    limiter.resume()
    limiter.hold(5)
    assert reason() == (f"{scope}-held", 5)
    clock.advance(5)
    assert reason() == (f"{scope}-concurrency", None)
    limiter.limit(concurrency=None)
    assert reason() == (f"{scope}-rate", 55)
    assert "1/min" in queue.why(id).text
    clock.advance(55)
    assert reason() == ("no-worker", None)


def test_why_names_the_job_that_holds_an_ordered_group(queue):
    queue.limit_groups(ordered=True)
    holder = started(queue, group="g")
    id = queue.enqueue(b"", group="g").id
    queue.fail(holder.id, holder.attempts, retry_in=60)
    reason = queue.why(id)
    assert (reason.code, reason.behind) == ("behind", holder.id)
