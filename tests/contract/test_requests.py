"""What the scripts do about resends, other formats and workers of 0.1.0. The model has none."""

import msgpack
import pytest
import redis

import echomq
from echomq import model
from echomq.backends.valkey import scripts
from echomq.model.job import SECOND

pytestmark = pytest.mark.parametrize("backend_url", ["wire"], indirect=True)


@pytest.fixture
def call(primary, prefix, queue, clock):
    """Calls a script as a producer in another language does."""
    queue.limit(concurrency=100)  # Registers the queue.

    def call(name, request, *arguments):
        source, _, names = scripts.script(name)
        keys = [f"{prefix}:{{jobs}}:{key}" for key in names]
        now = round(clock() * SECOND)
        return primary.call("EVAL", source, len(keys), *keys, request, 60_000, now, *arguments)

    return call


@pytest.mark.parametrize(("first", "second"), [(1, 2), ("0" * 16 + "a" * 16, "a" * 16 + "b" * 16)])
def test_a_resend_gets_the_same_reply_until_the_next_request(call, queue, first, second):
    id = call("push", first, 0, "x")
    assert call("push", first, 0, "x") == id
    assert call("push", second, 0, "x") != id
    with pytest.raises(redis.ResponseError, match="ECHOMQ_SUPERSEDED"):
        call("push", first, 0, "x")
    assert queue.counts().pending == 2


def test_a_resent_claim_gets_only_the_jobs_that_it_still_holds(call, queue):
    ids = [queue.enqueue(b"x").id for _ in range(3)]
    fields = [[], [], [], [], False, 0, 2, 0, 60 * SECOND, 0, False]

    def claim():
        packed, *_ = call("exchange", 1, msgpack.packb(["events", 0, *fields]))
        return msgpack.unpackb(packed)[1].split()

    assert claim() == ids[:2]
    queue.complete(ids[0], 1)
    assert claim() == ids[1:2]
    assert queue.counts().pending == 1


@pytest.mark.parametrize(
    "arguments", [("soon", "x"), (-1, "x"), (0.5, "x"), (0,), (0, *"x" * 1001)]
)
def test_push_refuses_bad_arguments(call, queue, arguments):
    with pytest.raises(redis.ResponseError, match="ECHOMQ_ARGUMENTS"):
        call("push", 1, *arguments)
    assert queue.counts().pending == 0


def test_nothing_is_written_to_a_queue_in_an_unknown_format(primary, prefix, queue, stored):
    queue.limit(concurrency=1)
    primary.call("HSET", f"{prefix}:{{jobs}}:meta", "format", 99)
    with pytest.raises(echomq.Misconfigured, match="format version 99"):
        queue.enqueue(b"x")
    assert stored() == set()


def test_an_app_takes_back_a_schedule_that_a_worker_of_0_1_0_wrote_over(primary, prefix, bus):
    def run(command):
        return bus.backend.run("jobs", command)

    def heartbeat():
        ours = [model.Schedule("nightly", "ours", b"")]
        run(model.Heartbeat("new", 60 * SECOND, version="v1", schedules=ours, app="billing"))
        return [schedule.digest for schedule in run(model.Schedules(0, 9))[1]]

    assert heartbeat() == ["ours"]
    # What the heartbeat of 0.1.0 leaves behind, once its worker has gone.
    run(model.SaveSchedules([model.Schedule("nightly", "theirs", b"")]))
    declared = msgpack.packb({"editions": ["old"], "names": ["nightly"], "limits": [[], []]})
    primary.call("HSET", f"{prefix}:{{jobs}}:meta", "edition", "old", "declared", declared)
    assert run(model.Apps()).apps[0].declared.schedules == (("nightly", "theirs"),)
    assert heartbeat() == ["ours"]
