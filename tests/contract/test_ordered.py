import pytest

from tests.contract.moves import MANY, RETURNS, claimable, numbered, payloads, started

EARLIER_ID = "JOB00000000001"


@pytest.fixture(autouse=True)
def ordered(queue):
    queue.limit_groups(ordered=True)


def run_one_at_a_time(queue):
    order = []
    while jobs := queue.claim_many(10):
        [job] = jobs
        order.append(job.payload)
        queue.complete(job.id, job.attempts)
    return order


def test_a_group_runs_one_job_at_a_time_by_id_whatever_the_priorities(queue):
    queue.group("g").limit(concurrency=5)
    for n, priority in enumerate([-1, 0, 9, 0, 3]):
        queue.enqueue(b"%d" % n, group="g", priority=priority)
    assert run_one_at_a_time(queue) == numbered(5)


def test_groups_run_side_by_side_and_one_can_opt_out(queue):
    queue.group("loose").limit(ordered=False)
    for group in ("a", "b", "loose", None):
        queue.enqueue_many([str(group).encode()] * 2, group=group)
    assert sorted(claimable(queue)) == [b"None", b"None", b"a", b"b", b"loose", b"loose"]


def test_a_delayed_job_joins_the_order_only_when_it_is_due(queue, clock):
    queue.enqueue(b"delayed", group="g", delay=5)
    job = started(queue, group="g")
    queue.enqueue(b"later id", group="g")
    clock.advance(5)
    assert queue.claim() is None
    queue.complete(job.id, job.attempts)
    assert run_one_at_a_time(queue) == [b"delayed", b"later id"]


@pytest.mark.parametrize("come_back", RETURNS.values(), ids=RETURNS)
def test_a_started_job_holds_the_order_even_against_a_lower_id(queue, clock, come_back):
    job = started(queue, b"holder", group="g")
    queue.enqueue(b"lower", group="g", id=EARLIER_ID, priority=5)
    come_back(queue, clock, job)
    assert run_one_at_a_time(queue) == [b"holder", b"lower"]


def test_nothing_passes_a_job_that_waits_for_its_retry(queue, clock):
    job = started(queue, group="g")
    queue.enqueue(b"next", group="g")
    queue.fail(job.id, job.attempts, retry_in=60)
    clock.advance(59)
    assert queue.claim() is None


def test_a_replayed_job_waits_for_the_holder_and_then_goes_by_its_id(queue):
    dead = started(queue, b"replayed", group="g")
    queue.fail(dead.id, dead.attempts)
    holder = started(queue, group="g")
    queue.enqueue(b"last", group="g")
    queue.replay(dead.id)
    assert queue.claim() is None
    queue.complete(holder.id, holder.attempts)
    assert run_one_at_a_time(queue) == [b"replayed", b"last"]


def test_ending_the_order_lets_the_rest_pass_a_waiting_holder(queue):
    job = started(queue, group="g")
    queue.enqueue_many(numbered(2), group="g")
    queue.release(job.id, job.attempts, delay=60)
    queue.limit_groups(ordered=None)
    assert claimable(queue) == numbered(2)


def test_more_groups_than_one_batch_keep_their_order_through_lost_leases(queue, clock):
    for n in range(MANY):
        queue.enqueue_many(numbered(2), group=str(n))
    for _ in range(2):
        assert payloads(queue.claim_many(2 * MANY, lease=1)) == [b"0"] * MANY
        clock.advance(1)
