"""Which job goes next: priorities, and groups in turn."""

import pytest

from echomq import model
from tests.contract.moves import LEASE, MANY, RETURNS, claimable, numbered, payloads, started


def test_a_higher_priority_goes_first_and_then_the_lower_id(queue):
    for n, priority in enumerate([0, -(10**9), 5, 0, 10**9, 5, -1]):
        queue.enqueue(b"%d" % n, priority=priority)
    assert b"".join(claimable(queue)) == b"4250361"


def test_priority_comes_before_turns_and_also_orders_a_group(queue):
    queue.enqueue(b"a0", group="a")
    queue.enqueue(b"plain1", priority=1)
    queue.enqueue(b"b-1", group="b", priority=-1)
    queue.enqueue_many([b"b2", b"b2"], group="b", priority=2)
    assert claimable(queue) == [b"b2", b"b2", b"plain1", b"a0", b"b-1"]


@pytest.mark.parametrize("group", [None, "g"])
def test_prioritizing_raises_only_pending_jobs_and_lowers_none(bus, queue, group):
    active = started(queue)
    later = queue.enqueue(b"later", delay=60)
    _, raised, high = (queue.enqueue(b"%d" % n, group=group, priority=n * n) for n in (1, 0, 2))
    ids = [active.id, later.id, raised.id, high.id]
    gone = queue.enqueue(b"gone").id
    queue.remove(gone)
    bus.backend.run("jobs", model.Prioritize([*ids, gone], 2))
    assert [queue.get(id).priority for id in ids] == [0, 0, 2, 4]
    assert claimable(queue) == [b"2", b"0", b"1"]


@pytest.mark.parametrize("at_once", [1, 2, 100])
def test_groups_take_turns_and_the_ungrouped_count_as_one(queue, at_once):
    queue.enqueue_many([b"-"] * 4)
    queue.enqueue_many([b"a"] * 4, group="a")
    queue.enqueue_many([b"b"] * 2, group="b")
    order = b""
    while jobs := queue.claim_many(at_once):
        order += b"".join(payloads(jobs))
    assert order == b"-ab-ab-a-a"


def test_turns_go_round_more_groups_than_one_batch(queue):
    names = [str(n) for n in range(MANY)]
    for name in names:
        queue.enqueue_many([b"", b""], group=name)
    assert [job.group for job in queue.claim_many(2 * MANY)] == names * 2


def test_a_small_tenant_starts_within_a_round_of_a_large_one(queue):
    for n in range(100):
        queue.group(f"empty{n}").limit(concurrency=5)
    queue.enqueue_many([b"large"] * 10_000, group="large")
    queue.claim_many(10)
    queue.enqueue(b"small", group="small")
    assert b"small" in payloads(queue.claim_many(2))


def test_a_group_that_keeps_refilling_does_not_jump_its_turn(queue):
    queue.enqueue_many([b"steady"] * 5, group="steady")
    order = []
    for _ in range(6):
        queue.enqueue(b"eager", group="eager")
        order.append(queue.claim().payload)
    assert order == [b"steady", b"eager"] * 3


@pytest.mark.parametrize("come_back", RETURNS.values(), ids=RETURNS)
def test_an_urgent_job_is_next_however_it_returns(queue, clock, come_back):
    queue.enqueue_many(numbered(1000))
    urgent = started(queue, priority=1)
    come_back(queue, clock, urgent)
    assert queue.claim().id == urgent.id


def test_an_urgent_job_is_next_though_many_others_fell_due_before_it(queue, clock):
    queue.enqueue_many(numbered(1000), delay=1)
    urgent = queue.enqueue(b"urgent", delay=2, priority=1)
    clock.advance(2)
    assert queue.claim().id == urgent.id


def test_an_urgent_job_is_next_though_many_other_leases_ended_before_its_own(queue, clock):
    queue.enqueue_many(numbered(MANY))
    queue.claim_many(MANY, lease=1)
    urgent = started(queue, priority=1)
    clock.advance(LEASE)
    assert queue.claim().id == urgent.id
