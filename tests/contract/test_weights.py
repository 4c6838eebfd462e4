"""A group with a weight gets so many turns to another's one."""

import pytest

from echomq import InvalidInput, model
from echomq.model.tuning import MANY_GROUPS, QUANTUM
from tests.contract.moves import LEASE, claimable, payloads


def fill(queue, count, names, **options):
    for name in names:
        queue.enqueue_many([name.encode()] * count, group=None if name == "-" else name, **options)


def run_one(queue):
    """As a worker with one slot does."""
    job = queue.claim()
    queue.complete(job.id, job.attempts)
    return job.payload


def run(queue, count):
    return b"".join(run_one(queue) for _ in range(count))


@pytest.mark.parametrize("at_once", [1, 2, 5, 100])
def test_turns_follow_the_weights_and_the_ungrouped_weigh_one(queue, at_once):
    queue.group("a").limit(weight=3)
    queue.group("b").limit(weight=2)
    fill(queue, 9, "-abc")
    order = b""
    while jobs := queue.claim_many(at_once):
        order += b"".join(payloads(jobs))
    assert order == b"-aaabbc" * 3 + b"-bbc-bc" + b"-c" * 4


@pytest.mark.parametrize("limit", [{"concurrency": 1}, {"ordered": True}, {"rate": "99/s"}])
def test_a_limit_that_does_not_bind_leaves_the_ratio(queue, limit):
    queue.group("a").limit(weight=3, **limit)
    fill(queue, 9, "ab")
    assert run(queue, 12) == b"aaab" * 3


def test_a_group_at_its_limit_holds_up_no_other_and_saves_up_no_turns(queue, clock):
    queue.group("a").limit(weight=3, rate="2/s")
    fill(queue, 20, "ab")
    assert run(queue, 8) == b"aabbbbbb"
    queue.group("a").limit(rate=None)
    assert run(queue, 9) == b"abaaabaaa"


def test_weights_share_a_queue_s_rate(queue, clock):
    queue.limit(rate="1/s")
    queue.group("a").limit(weight=3)
    fill(queue, 9, "ab")
    order = b""
    for _ in range(8):
        order += b"".join(claimable(queue))
        clock.advance(1.1)
    assert order == b"aaab" * 2


def test_a_group_that_keeps_running_empty_gets_its_share_and_no_more(queue):
    queue.group("a").limit(weight=3)
    fill(queue, 9, "bc")
    order = b""
    for _ in range(15):
        if not order or order.endswith(b"a"):
            fill(queue, 1, "a")
        order += run_one(queue)
    assert order == b"bcaaa" * 3


def test_priority_comes_before_weight(queue):
    queue.group("a").limit(weight=3)
    fill(queue, 6, "ab")
    assert run(queue, 1) == b"a"
    fill(queue, 2, "c", priority=1)
    assert run(queue, 9) == b"ccaabaaab"


def test_each_turn_is_a_quantum_among_many_groups(bus, queue):
    queue.group("a").limit(weight=3)
    fill(queue, 5 * QUANTUM, "ab")
    fill(queue, 1, map(str, range(MANY_GROUPS)))
    claim = model.Exchange(want=1, prefetch=5 * QUANTUM - 1, lease=LEASE * 10**6)
    order = b"".join(payloads(bus.backend.run("jobs", claim).jobs))
    assert order.startswith(b"a" * 3 * QUANTUM + b"b" * QUANTUM + b"012")


@pytest.mark.parametrize(
    ("weight", "rest"), [(None, b"bababa"), (2, b"baabaa"), (4, b"aabaaa"), (3, b"abaaab")]
)
def test_a_change_counts_the_turns_already_taken(queue, weight, rest):
    queue.group("a").limit(weight=3)
    fill(queue, 9, "ab")
    assert run(queue, 2) == b"aa"
    queue.group("a").limit(weight=weight)
    assert run(queue, 6) == rest


def test_a_weight_is_kept_by_an_idle_group_until_it_is_cleared(bus, queue):
    def stored():
        [(_, limiter)] = bus.backend.run("jobs", model.Groups(["a"]))
        return limiter

    queue.group("a").limit(weight=3)
    fill(queue, 1, "a")
    run(queue, 1)
    assert stored() == model.LimiterState(weight=3, served=1)
    queue.group("a").limit(weight=None)
    assert stored() == model.LimiterState()


@pytest.mark.parametrize("weight", [0, -1, 1001, 1.5, "3", True])
def test_a_weight_is_a_whole_number_up_to_a_thousand(queue, weight):
    with pytest.raises(InvalidInput, match="weight must be"):
        queue.group("a").limit(weight=weight)


def test_a_group_that_ran_out_takes_its_other_turns_before_ungrouped_jobs_that_ran_since(queue):
    queue.group("a").limit(weight=3)
    fill(queue, 1, "a")
    assert run(queue, 1) == b"a"
    fill(queue, 2, "-")
    assert run(queue, 1) == b"-"
    fill(queue, 3, "a")
    assert run(queue, 4) == b"aa-a"
