"""What one script does: a fixed number of calls for a plain batch, and never too many jobs."""

import pytest

import echomq
from echomq import model
from echomq.model.job import FOREVER, SECOND
from echomq.model.tuning import BATCH, BYTES
from tests.contract.moves import LEASE, nonzero_counts, numbered
from tests.support import calls_of

LARGE = 8200  # Lua's `unpack` fails at 8,000.


@pytest.fixture
def queue(own_server, clock):
    with echomq.connect(own_server.url, clock=clock) as bus:
        yield bus.queue("jobs")


def exchange(queue, **fields):
    return queue.backend.run(queue.name, model.Exchange(**fields))


def complete_all(queue):
    while jobs := queue.claim_many(BATCH):
        exchange(queue, completions=[(job.id, job.attempts, b"result") for job in jobs])


@pytest.mark.parametrize("keep", [0, 60])
def test_a_plain_batch_costs_the_same_server_calls_whatever_its_size(queue, own_server, keep):
    def calls(action):
        own_server.call("CONFIG", "RESETSTAT")
        action()
        ignored = ("config", "info", "hello", "client")  # The counting, and connections' checks.
        return {name: n for name, n in calls_of(own_server).items() if not name.startswith(ignored)}

    def costs(size):
        jobs = []
        return [
            calls(lambda: queue.enqueue_many(numbered(size), keep=keep)),
            calls(lambda: jobs.extend(queue.claim_many(size))),
            calls(lambda: exchange(queue, completions=[(job.id, 1, b"r") for job in jobs])),
        ]

    costs(1)  # Loads the scripts.
    small, large = costs(2), costs(BATCH)
    assert small == large
    assert [cost["evalsha"] for cost in large] == [1, 1, 1]
    assert nonzero_counts(queue) == {"completed": BATCH + 3}


def assert_moves_in_batches(queue, left):
    """Each exchange brings `left()` down by a batch at most, and says to come back for more."""
    before = left()
    assert before == LARGE
    while before:
        reply, after = exchange(queue, promote=True, reap=FOREVER), left()
        assert 0 < before - after <= BATCH
        assert reply.more or not after
        before = after


def test_jobs_that_fall_due_and_leases_that_end_together_move_a_batch_at_a_time(queue, clock):
    queue.enqueue_many(numbered(LARGE), delay=5)
    clock.advance(5)
    assert_moves_in_batches(queue, lambda: queue.counts().scheduled)
    queue.claim_many(LARGE)
    clock.advance(LEASE)
    assert_moves_in_batches(queue, lambda: queue.counts().active)
    assert nonzero_counts(queue) == {"pending": LARGE}


def test_jobs_that_expire_together_move_a_batch_at_a_time(queue, clock):
    queue.enqueue_many(numbered(LARGE), expires=5, group="g")
    clock.advance(5)
    assert_moves_in_batches(queue, lambda: queue.counts().pending)
    assert nonzero_counts(queue) == {"cancelled": LARGE}


def test_outcomes_that_lapse_together_are_trimmed_a_batch_at_a_time(queue, clock, own_server):
    queue.enqueue_many(numbered(LARGE), keep=5)
    complete_all(queue)
    clock.advance(5)
    assert_moves_in_batches(queue, lambda: own_server.call("HLEN", "echomq:{jobs}:rows"))


def test_a_large_purge_takes_a_script_for_each_batch(queue, own_server):
    queue.enqueue_many(numbered(LARGE))
    own_server.call("CONFIG", "RESETSTAT")
    assert queue.purge("pending") == LARGE
    assert calls_of(own_server)["evalsha"] > LARGE / BATCH


def test_one_claim_is_bounded_in_jobs_and_in_bytes(queue):
    queue.enqueue_many([bytes(BYTES // 4)] * 6 + numbered(2 * BATCH))
    sizes = [len(exchange(queue, want=LARGE, lease=SECOND).jobs) for _ in range(2)]
    assert sizes == [4, BATCH]


def test_ten_thousand_groups_and_keys_leave_only_the_queues_own_small_keys(
    queue, clock, own_server
):
    queue.limit_groups(ordered=True, rate="5/s")
    runs = [(model.Options(keep=1, group=f"g{n}", unique=f"k{n}"), [b""]) for n in range(10_000)]
    for start in range(0, len(runs), BATCH):
        queue.backend.run(queue.name, model.Enqueue(runs[start : start + BATCH]))
    complete_all(queue)
    clock.advance(1)
    assert (queue.claim(), nonzero_counts(queue)) == (None, {"completed": 10_000})
    keys = own_server.call("KEYS", "*")
    small = {b"queues", b"meta", b"marker", b"sender", b"history"}
    assert {key.split(b":")[2] for key in keys} <= small
    assert all(own_server.call("TTL", key) > 0 for key in keys if b"sender" in key)
