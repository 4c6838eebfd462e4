import random

import pytest

import echomq
from echomq import State
from tests.contract.moves import (
    ENDINGS,
    MANY,
    RETURNS,
    claimable,
    nonzero_counts,
    numbered,
    payloads,
    started,
)

SCOPES = {
    "queue": lambda queue: queue.limit,
    "each group": lambda queue: queue.limit_groups,
    "one group": lambda queue: queue.group("g").limit,
}


@pytest.fixture(params=SCOPES)
def limit(request, queue):
    """Each of the three ways to limit the jobs of the group "g"."""
    return SCOPES[request.param](queue)


@pytest.fixture(params=["queue", "group"])
def stoppable(request, queue):
    return queue if request.param == "queue" else queue.group("g")


def test_a_concurrency_limit_frees_one_slot_for_each_job_that_ends(queue, limit):
    limit(concurrency=2)
    queue.enqueue_many(numbered(5), group="g")
    first, _ = queue.claim_many(5)
    assert queue.claim() is None
    queue.complete(first.id, first.attempts)
    assert claimable(queue) == [b"2"]
    assert nonzero_counts(queue) == {"pending": 2, "active": 2, "completed": 1}


def test_a_limit_changes_at_run_time_an_omitted_one_stays_and_none_clears_it(queue, limit):
    queue.enqueue_many(numbered(9), group="g")
    queue.claim_many(2)
    limit(concurrency=1)
    assert claimable(queue) == []
    limit(concurrency=3)
    limit(rate="3/h")
    assert claimable(queue) == [b"2"]
    limit(concurrency=None)
    assert claimable(queue) == [b"3", b"4"]
    limit(rate=None)
    assert len(claimable(queue)) == 4


def test_a_groups_own_limit_stands_in_for_the_default_and_the_queues_binds_all(queue):
    queue.limit_groups(concurrency=1)
    queue.group("wide").limit(concurrency=3)
    for group in ("narrow", "wide", None):
        queue.enqueue_many([str(group).encode()] * 5, group=group)
    assert sorted(claimable(queue)) == [b"None"] * 5 + [b"narrow"] + [b"wide"] * 3
    queue.limit(concurrency=10)
    queue.limit_groups(concurrency=None)
    assert claimable(queue) == [b"narrow"]


@pytest.mark.parametrize("end", ENDINGS.values(), ids=ENDINGS)
@pytest.mark.parametrize(
    "rule", [{"concurrency": 1}, {"ordered": True}], ids=lambda r: next(iter(r))
)
def test_however_a_job_ends_exactly_one_more_of_its_group_starts(queue, clock, end, rule):
    queue.limit_groups(**rule)
    job = started(queue, group="g")
    queue.enqueue_many(numbered(3), group="g")
    assert queue.claim() is None
    end(queue, clock, job)
    assert claimable(queue) == [b"0"]


@pytest.mark.parametrize("come_back", RETURNS.values(), ids=RETURNS)
def test_a_job_that_returns_takes_one_slot_and_its_stale_complete_frees_none(
    queue, clock, come_back
):
    queue.limit_groups(concurrency=1)
    job = started(queue, b"back", group="g")
    queue.enqueue(b"next", group="g")
    come_back(queue, clock, job)
    assert claimable(queue) == [b"back"]
    with pytest.raises(echomq.Stale):
        queue.complete(job.id, job.attempts)
    assert claimable(queue) == []


def test_a_job_that_was_asked_to_stop_keeps_its_slot_until_it_does(queue, limit):
    limit(concurrency=1)
    job = started(queue, group="g")
    queue.enqueue(b"next", group="g")
    queue.cancel(job.id)
    assert claimable(queue) == []
    queue.release(job.id, job.attempts)
    assert claimable(queue) == [b"next"]


def test_a_rate_frees_each_start_one_window_after_it(queue, clock, limit):
    limit(rate="3/10s")
    queue.enqueue_many(numbered(9), group="g")
    queue.claim_many(2)
    clock.advance(6)
    assert claimable(queue) == [b"2"]
    clock.advance(3.999999)
    assert claimable(queue) == []
    clock.advance(0.000001)
    assert claimable(queue) == [b"3", b"4"]
    clock.advance(6)
    assert claimable(queue) == [b"5"]


def test_no_window_sees_more_cost_than_the_rate_and_the_pace_holds(queue, clock, limit):
    limit(rate="20/s")
    chance = random.Random(1)
    for _ in range(60):
        queue.enqueue(b"", group="g", cost=chance.randint(1, 4))
    starts, now = [], 0
    while len(starts) < 60:
        starts += [(now, job.cost) for job in queue.claim_many(chance.randint(1, 9))]
        step = chance.choice([1, 7, 40, 130])
        clock.advance(step / 1000)
        now += step
    in_window = [sum(cost for at, cost in starts if t <= at < t + 1000) for t, _ in starts]
    assert max(in_window) == 20
    # A window can fall short by less than the dearest job, and a claim be late by the longest step.
    assert starts[-1][0] <= sum(cost for _, cost in starts) / 17 * 1130


def test_a_dear_job_waits_for_room_and_cheap_ones_do_not_pass_it(queue, clock, limit):
    limit(rate="10/s")
    for cost in (6, 5, 1):
        queue.enqueue(b"%d" % cost, group="g", cost=cost)
    assert claimable(queue) == [b"6"]
    clock.advance(1)
    assert claimable(queue) == [b"5", b"1"]


def test_cancelling_a_dear_job_that_waits_for_room_lets_a_cheap_one_start(queue, limit):
    limit(rate="10/h")
    started(queue, group="g", cost=6)
    dear = queue.enqueue(b"dear", group="g", cost=5)
    queue.enqueue(b"cheap", group="g")
    assert claimable(queue) == []
    queue.cancel(dear.id)
    assert claimable(queue) == [b"cheap"]


def test_an_urgent_job_that_fits_the_rate_passes_a_dear_one_that_waits(queue, limit):
    limit(rate="10/h")
    started(queue, group="g", cost=6)
    queue.enqueue(b"dear", group="g", cost=5)
    assert claimable(queue) == []
    queue.enqueue(b"urgent", group="g", priority=1)
    assert claimable(queue) == [b"urgent"]


def test_a_cost_that_can_never_fit_is_dead_and_blocks_nothing(queue, limit):
    limit(rate="10/s")
    too_dear = queue.enqueue_many(numbered(20), group="g", cost=11)
    queue.enqueue(b"fits", group="g", cost=10)
    assert queue.claim().payload == b"fits"
    job = queue.get(too_dear[-1].id)
    assert job.state is State.DEAD
    assert "cost of 11" in job.last_error


def test_a_limited_group_keeps_its_pace_with_retries_beside_a_far_job_and_a_free_group(
    queue, clock
):
    queue.group("slow").limit(rate="2/s")
    queue.enqueue(b"far", group="slow", delay=3600)
    queue.enqueue_many([b"slow"] * 10, group="slow")
    for _ in range(4):
        queue.enqueue_many([b"free"] * 5, group="free")
        jobs = queue.claim_many(100)
        assert sorted(payloads(jobs)) == [b"free"] * 5 + [b"slow"] * 2
        retried = next(job for job in jobs if job.group == "slow")
        queue.fail(retried.id, retried.attempts, retry_in=0)
        assert queue.claim() is None
        clock.advance(1)


def test_a_group_that_empties_still_owes_its_rate(queue, clock):
    queue.limit_groups(rate="1/min")
    job = started(queue, group="g")
    queue.complete(job.id, job.attempts)
    clock.advance(59)
    queue.enqueue(b"next", group="g")
    assert claimable(queue) == []
    clock.advance(1)
    assert claimable(queue) == [b"next"]


def test_a_longer_default_window_counts_what_an_idle_group_has_spent(queue, clock):
    queue.limit_groups(rate="1/s")
    job = started(queue, group="g")
    queue.complete(job.id, job.attempts)
    queue.limit_groups(rate="1/min")
    clock.advance(30)
    queue.enqueue(b"next", group="g")
    assert claimable(queue) == []


def test_each_way_to_write_a_rate_sets_its_window(queue, clock):
    windows = {"1/500ms": 0.5, "1 / S": 1, "1/1.5s": 1.5, "1/min": 60, "1/2h": 7200, "1/day": 86400}
    for rate, window in windows.items():
        queue.group(rate).limit(rate=rate)
        started(queue, group=rate)
        waiting = queue.enqueue(b"", group=rate)
        assert (queue.why(waiting.id).until - clock.now).total_seconds() == window


def test_a_pause_stops_starts_but_not_enqueues_or_running_jobs(queue, clock, stoppable):
    job = started(queue, group="g")
    stoppable.pause()
    queue.enqueue(b"next", group="g")
    queue.complete(job.id, job.attempts)
    clock.advance(3600)
    assert claimable(queue) == []
    stoppable.resume()
    assert claimable(queue) == [b"next"]


def test_a_hold_ends_by_itself_is_never_shortened_and_yields_to_resume(queue, clock, stoppable):
    queue.enqueue_many(numbered(2), group="g")
    stoppable.hold(10)
    stoppable.hold(1)
    clock.advance(9.999999)
    assert queue.claim() is None
    clock.advance(0.000001)
    assert queue.claim().payload == b"0"
    stoppable.hold(10)
    assert queue.claim() is None
    stoppable.resume()
    assert queue.claim().payload == b"1"


def test_a_stopped_group_stops_no_other_whatever_its_priority(queue):
    queue.group("paused").pause()
    queue.group("held").hold(60)
    for group in ("paused", "held"):
        queue.enqueue(b"stopped", group=group, priority=9)
    queue.enqueue(b"free", group="free")
    assert claimable(queue) == [b"free"]


def test_new_defaults_reach_more_groups_than_one_batch(queue):
    for n in range(MANY):
        queue.enqueue_many(numbered(2), group=str(n))
    assert payloads(queue.claim_many(MANY)) == [b"0"] * MANY
    queue.limit_groups(concurrency=1)
    queue.enqueue(b"free", group="the last group")
    assert queue.claim().payload == b"free"
    assert queue.claim() is None
    queue.limit_groups(concurrency=2)
    assert claimable(queue) == [b"1"] * MANY


def test_more_groups_than_one_batch_come_off_their_rate_at_once(queue, clock):
    queue.limit_groups(rate="1/s")
    for n in range(MANY):
        queue.enqueue_many(numbered(2), group=str(n))
    assert claimable(queue) == [b"0"] * MANY
    clock.advance(1)
    assert claimable(queue) == [b"1"] * MANY
