"""Outcomes: how long they stay, the cap on them, and that nothing else stays."""

import pytest

from echomq import State
from echomq.model.tuning import ROW_WEIGHT
from tests.contract.moves import ENDINGS, MANY, nonzero_counts, numbered, started


def completed(queue, result=b"", **options):
    job = started(queue, b"", **options)
    queue.complete(job.id, job.attempts, result)
    return job.id


def test_by_default_a_completed_job_is_deleted_at_once(queue, stored):
    assert queue.get(completed(queue, b"x" * 1000)) is None
    assert stored() == set()


def test_an_outcome_is_kept_from_when_the_job_ends_and_then_trimmed(queue, clock, stored):
    job = started(queue, keep=10)
    clock.advance(20)
    queue.complete(job.id, job.attempts, b"answer")
    clock.advance(9.999999)
    queue.claim()
    assert (queue.get(job.id).state, queue.get(job.id).result) == (State.COMPLETED, b"answer")
    assert stored() == {"rows", "completed"}
    clock.advance(0.000001)
    assert queue.get(job.id) is None
    queue.claim()
    assert stored() == set()
    assert nonzero_counts(queue) == {"completed": 1}


def test_past_the_cap_the_outcomes_nearest_their_end_go_first(queue):
    queue.keep_at_most(2 * (ROW_WEIGHT + 1000))
    ids = [completed(queue, bytes(1000), keep=keep) for keep in (300, 100, 200)]
    assert [queue.get(id) is not None for id in ids] == [True, False, True]


def test_the_cap_never_takes_a_dead_or_waiting_job_and_none_restores_it(queue):
    queue.keep_at_most(0)
    dead = started(queue, keep=60)
    queue.fail(dead.id, dead.attempts)
    later = queue.enqueue(b"", delay=5, keep=60)
    assert queue.get(completed(queue, keep=60)) is None
    assert (queue.get(dead.id).state, queue.get(later.id).state) == (State.DEAD, State.SCHEDULED)
    queue.keep_at_most(None)
    assert queue.get(completed(queue, keep=60)).state is State.COMPLETED


def test_a_lowered_cap_trims_more_than_one_batch(queue):
    queue.enqueue_many([b""] * MANY, keep=60)
    for job in queue.claim_many(MANY):
        queue.complete(job.id, job.attempts)
    queue.keep_at_most(3 * ROW_WEIGHT)
    queue.claim()
    assert len(queue.jobs("completed")) == 3


@pytest.mark.parametrize("end", ENDINGS.values(), ids=ENDINGS)
def test_a_job_with_every_feature_leaves_nothing_behind(queue, clock, stored, end):
    queue.limit_groups(ordered=True, rate="100/s")
    options = {"group": "g", "unique": "k", "priority": 3, "expires": 500, "keep": 5}
    job = started(queue, bytes(1000), **options)
    queue.progress(job.id, job.attempts, b"half")
    queue.fail(job.id, job.attempts, "once", retry_in=0)
    end(queue, clock, queue.claim())
    queue.purge("dead")
    clock.advance(5)
    assert queue.claim() is None
    assert stored() == set()


def test_many_groups_and_keys_leave_nothing_behind(queue, clock, stored):
    queue.limit_groups(rate="5/min")
    for name in map(bytes.decode, numbered(MANY)):
        queue.enqueue(b"", group=name, unique=name, throttle=30, keep=10)
    for job in queue.claim_many(MANY):
        queue.complete(job.id, job.attempts, bytes(600))
    assert stored() >= {"groups", "uniques", "timers", "rows"}
    clock.advance(60)
    assert queue.claim() is None
    assert stored() == set()


def test_a_group_whose_limits_are_cleared_leaves_nothing_behind(queue, stored):
    group = queue.group("g")
    group.limit(concurrency=1, rate="1/s", ordered=False)
    group.pause()
    group.hold(60)
    group.limit(concurrency=None, rate=None, ordered=None)
    assert "groups" in stored()
    group.resume()
    assert stored() == set()
