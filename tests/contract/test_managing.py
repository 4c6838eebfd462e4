import pytest

import echomq
from echomq import State, model
from echomq.model import Verdict
from tests.contract.moves import (
    MANY,
    MIB,
    claimable,
    ids_of,
    nonzero_counts,
    numbered,
    payloads,
    started,
)


@pytest.fixture
def one_of_each(queue):
    """The id of a job in each state that the raw queue can reach."""
    found = {}
    for state in ("completed", "dead", "active"):
        found[state] = started(queue, keep=60).id
    queue.complete(found["completed"], 1)
    queue.fail(found["dead"], 1)
    found["scheduled"] = queue.enqueue(b"", delay=5, keep=60).id
    found["pending"] = queue.enqueue(b"", keep=60).id
    found["cancelled"] = queue.enqueue(b"", keep=60).id
    queue.cancel(found["cancelled"])
    return found


def test_each_job_is_listed_under_its_own_state(queue, one_of_each):
    for state, id in one_of_each.items():
        assert queue.jobs(state) == [queue.get(id)]
        assert queue.get(id).state == state


def test_cancelling_ends_what_waits_marks_what_runs_and_is_too_late_for_the_rest(
    queue, one_of_each
):
    outcomes = {was: (queue.cancel(id), queue.get(id).state) for was, id in one_of_each.items()}
    assert outcomes == {
        "scheduled": (True, State.CANCELLED),
        "pending": (True, State.CANCELLED),
        "dead": (True, State.CANCELLED),
        "active": (True, State.ACTIVE),
        "completed": (False, State.COMPLETED),
        "cancelled": (False, State.CANCELLED),
    }


@pytest.mark.parametrize("kind", [model.Cancel, model.Remove])
def test_a_change_for_some_states_leaves_jobs_in_the_others_alone(queue, one_of_each, kind):
    before = {was: queue.get(id) for was, id in one_of_each.items()}
    command = kind([*one_of_each.values(), echomq.ids.mint()], [State.PENDING, State.SCHEDULED])
    *verdicts, absent = queue.backend.run(queue.name, command).verdicts
    assert absent is Verdict.GONE
    for (was, id), verdict in zip(one_of_each.items(), verdicts, strict=True):
        is_meant = was in ("pending", "scheduled")
        assert verdict is (Verdict.OK if is_meant else Verdict.STALE)
        assert (queue.get(id) != before[was]) == is_meant


def test_a_replay_under_a_token_is_not_repeated_once_the_job_has_died_again(queue):
    job = started(queue)
    queue.fail(job.id, 1)
    replay = model.Replay([job.id], token=1)
    assert queue.backend.run(queue.name, replay).verdicts == [Verdict.OK]
    queue.fail(job.id, queue.claim().attempts)
    assert queue.backend.run(queue.name, replay).verdicts == [Verdict.STALE]
    assert queue.get(job.id).state is State.DEAD


def test_a_cancelled_holder_is_told_and_its_result_is_dropped(queue):
    job = started(queue, keep=60)
    queue.cancel(job.id)
    assert queue.extend(job.id, job.attempts) is True
    queue.complete(job.id, job.attempts, b"too late")
    assert (queue.get(job.id).state, queue.get(job.id).result) == (State.CANCELLED, b"")
    assert nonzero_counts(queue) == {"cancelled": 1}


def test_a_job_can_be_removed_in_any_state(queue, one_of_each, stored):
    for id in one_of_each.values():
        assert queue.remove(id) is True
        assert queue.get(id) is None
        assert queue.remove(id) is False
    assert stored() == set()


def test_only_a_dead_job_can_be_replayed(queue, one_of_each):
    queue.replay(one_of_each["dead"])
    for id in one_of_each.values():
        with pytest.raises(echomq.ReplayRefused, match="not dead"):
            queue.replay(id)
    with pytest.raises(echomq.ReplayRefused, match="no such job"):
        queue.replay(echomq.ids.mint())


def test_a_replay_refills_the_retries_but_never_lowers_the_token(queue):
    job = started(queue)
    queue.fail(job.id, job.attempts)
    queue.replay(job.id)
    again = queue.claim()
    assert (again.id, again.attempts, again.failures, again.lost) == (job.id, 2, 0, 0)


def test_replay_all_goes_through_more_than_one_batch_and_can_choose(queue):
    queue.enqueue_many(numbered(MANY))
    for job in queue.claim_many(MANY):
        queue.fail(job.id, job.attempts)
    assert queue.replay_all(lambda job: job.payload in (b"0", b"299")) == 2
    assert claimable(queue) == [b"0", b"299"]
    assert queue.replay_all() == MANY - 2
    assert nonzero_counts(queue) == {"pending": MANY - 2, "active": 2}


def test_purge_removes_only_the_states_that_it_is_given(queue, one_of_each, stored):
    assert queue.purge("dead", State.SCHEDULED) == 2
    left = {state for state, id in one_of_each.items() if queue.get(id)}
    assert left == {"pending", "active", "completed", "cancelled"}
    assert queue.purge() == 4
    assert stored() == set()


def test_purge_goes_through_more_than_one_batch(queue, stored):
    queue.enqueue_many(numbered(MANY))
    queue.enqueue_many(numbered(MANY), group="g")
    assert queue.purge("pending") == 2 * MANY
    assert stored() == set()


def test_pages_of_pending_jobs_give_the_ungrouped_and_then_each_group(queue):
    grouped = ids_of(queue.enqueue_many(numbered(5), group="g"))
    plain = ids_of(queue.enqueue_many(numbered(MANY)))
    order = [queue.enqueue(b"", priority=1).id, *plain, *grouped]
    pages = [queue.jobs("pending", offset=offset, limit=101) for offset in range(0, 505, 101)]
    assert [len(page) for page in pages] == [101, 101, 101, 3, 0]
    assert [job.id for page in pages for job in page] == order
    assert ids_of(queue.jobs("pending", limit=10**12)) == order
    assert ids_of(queue.jobs("pending")) == order[:100]
    assert queue.jobs("pending", limit=0) == queue.jobs("pending", offset=10**12) == []


def test_scheduled_jobs_are_listed_by_when_they_fall_due(queue):
    for delay in (3, 1, 2):
        queue.enqueue(b"%d" % delay, delay=delay)
    assert payloads(queue.jobs("scheduled", offset=1)) == [b"2", b"3"]


def test_a_page_is_whole_though_its_bodies_take_several_replies(queue):
    sent = [bytes([n]) * (MIB // 2) for n in range(5)]
    queue.enqueue_many(sent)
    assert payloads(queue.jobs("pending")) == sent


def test_outcomes_that_have_lapsed_take_no_room_on_a_page(queue, clock):
    for keep in (1, 1, 60, 60):
        job = started(queue, b"%d" % keep, keep=keep)
        queue.complete(job.id, job.attempts)
    clock.advance(1)
    assert payloads(queue.jobs("completed", limit=2)) == [b"60", b"60"]
    assert queue.jobs("completed", offset=2) == []
