from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta

import pytest

import echomq
from echomq import Admission, State, ids
from echomq.model.tuning import MAX_FAULTS, MAX_LOST
from tests.contract.moves import (
    ENDINGS,
    LEASE,
    MANY,
    claimable,
    ids_of,
    lose_lease,
    nonzero_counts,
    numbered,
    payloads,
    started,
)


def test_three_enqueues_with_a_repeated_id_leave_two_jobs_and_each_completes_once(queue):
    first, second = queue.enqueue(b"one"), queue.enqueue(b"two")
    assert queue.enqueue(b"again", id=first.id) == (first.id, Admission.DUPLICATE)
    assert first.admission is second.admission is Admission.ENQUEUED
    assert nonzero_counts(queue) == {"pending": 2}

    job = queue.claim()
    assert (job.id, job.state, job.attempts, job.payload) == (first.id, State.ACTIVE, 1, b"one")

    queue.complete(job.id, job.attempts)
    with pytest.raises(echomq.Gone, match=job.id):
        queue.complete(job.id, job.attempts)
    assert nonzero_counts(queue) == {"pending": 1, "completed": 1}


def test_a_queue_that_was_never_written_to_is_empty_and_stays_unregistered(bus, queue):
    absent = ids.mint()
    assert queue.claim() is None
    assert queue.get(absent) is None
    assert (queue.cancel(absent), queue.remove(absent)) == (False, False)
    assert (queue.promote(), queue.reap(), queue.purge(), queue.replay_all()) == (0, 0, 0, 0)
    assert queue.jobs("pending") == queue.errors(absent) == queue.enqueue_many([]) == []
    assert queue.records(absent) == nonzero_counts(queue) == {}
    assert bus.queue_names() == []


def test_a_bulk_enqueue_of_several_commands_is_claimed_in_its_order(queue):
    sent = numbered(1100)
    receipts = queue.enqueue_many(iter(sent))
    jobs = queue.claim_many(1000) + queue.claim_many(1000)
    assert ids_of(jobs) == ids_of(receipts) == sorted(set(ids_of(receipts)))
    assert payloads(jobs) == sent
    assert {receipt.admission for receipt in receipts} == {Admission.ENQUEUED}


def test_a_claim_takes_no_more_than_it_asks_for(queue):
    queue.enqueue_many(numbered(5))
    assert queue.claim_many(0) == []
    assert payloads(queue.claim_many(2)) == [b"0", b"1"]
    assert nonzero_counts(queue) == {"pending": 3, "active": 2}


def test_a_waiting_claim_gets_a_job_that_comes_later_or_nothing_in_the_end(queue):
    assert queue.claim(wait=0.01) is None
    with ThreadPoolExecutor(2) as pool:
        claims = [pool.submit(queue.claim, wait=60) for _ in range(2)]
        receipts = queue.enqueue_many([b"a", b"b"])
        assert sorted(claim.result().id for claim in claims) == ids_of(receipts)


def test_a_failure_with_a_retry_runs_again_after_its_delay(queue, clock):
    job = started(queue)
    queue.fail(job.id, job.attempts, "no route", retry_in=timedelta(seconds=5))
    assert nonzero_counts(queue) == {"scheduled": 1}
    clock.advance(4.999999)
    assert queue.claim() is None
    clock.advance(0.000001)
    again = queue.claim()
    assert (again.attempts, again.failures, again.lost, again.last_error) == (2, 1, 0, "no route")


def test_a_failure_with_no_retry_is_dead_until_someone_acts(queue, clock):
    job = started(queue)
    queue.fail(job.id, job.attempts, "bad input", traceback="line 1")
    clock.advance(timedelta(days=400))
    assert queue.claim() is None
    assert (queue.get(job.id).state, queue.get(job.id).last_error) == (State.DEAD, "bad input")
    [fault] = queue.errors(job.id)
    assert (fault.token, fault.error, fault.traceback) == (1, "bad input", "line 1")


def test_only_the_latest_errors_are_kept(queue):
    id = queue.enqueue(b"").id
    for n in range(MAX_FAULTS + 3):
        queue.fail(id, queue.claim().attempts, str(n), retry_in=0)
    assert [int(fault.error) for fault in queue.errors(id)] == list(range(3, MAX_FAULTS + 3))


def test_a_huge_or_broken_error_text_is_cut_to_valid_text_with_both_ends(queue):
    job = started(queue)
    text = "start \ud800" + "é" * 100_000 + " end"
    queue.fail(job.id, job.attempts, text, traceback=text)
    [fault] = queue.errors(job.id)
    for kept, limit in ((fault.error, 512), (fault.traceback, 8192)):
        assert (kept[:5], kept[-3:]) == ("start", "end")
        assert len(kept.encode()) <= limit


def test_a_release_spends_no_retry_and_keeps_the_place_in_the_queue(queue, clock):
    job = started(queue, b"first")
    queue.enqueue(b"second")
    queue.release(job.id, job.attempts)
    again = queue.claim()
    assert (again.id, again.attempts, again.failures, again.lost) == (job.id, 2, 0, 0)
    queue.release(job.id, again.attempts, delay=5)
    assert claimable(queue) == [b"second"]
    clock.advance(5)
    assert claimable(queue) == [b"first"]


def test_a_lease_is_reaped_when_it_ends_and_no_sooner(queue, clock):
    id = queue.enqueue(b"").id
    queue.claim(lease=10)
    clock.advance(9.999999)
    assert queue.reap() == 0
    clock.advance(0.000001)
    assert queue.reap() == 1
    job = queue.get(id)
    assert (job.state, job.attempts, job.failures, job.lost) == (State.PENDING, 1, 0, 1)
    assert "lease" in queue.errors(id)[0].error


def test_a_lease_holds_until_it_is_reaped(queue, clock):
    job = started(queue)
    clock.advance(10 * LEASE)
    queue.complete(job.id, job.attempts)
    assert nonzero_counts(queue) == {"completed": 1}


def test_extending_counts_the_lease_from_now(queue, clock):
    job = started(queue)
    clock.advance(20)
    assert queue.extend(job.id, job.attempts, 60) is False
    clock.advance(59)
    assert queue.claim() is None
    clock.advance(1)
    assert queue.claim().attempts == 2


def test_a_job_that_keeps_losing_its_lease_ends_dead(queue, clock):
    job = started(queue)
    ENDINGS["lost every lease"](queue, clock, job)
    assert (queue.get(job.id).state, queue.get(job.id).lost) == (State.DEAD, MAX_LOST)


def test_progress_is_any_bytes_and_the_latest_survives_a_lost_lease(queue, clock):
    job = started(queue)
    assert job.progress is None
    for value in (b"10%", b"", bytes(range(256)) * 4):
        queue.progress(job.id, job.attempts, value)
        assert queue.get(job.id).progress == value
    lose_lease(queue, clock)
    assert queue.claim().progress == value


def test_promote_and_reap_move_more_than_one_batch(queue, clock):
    queue.enqueue_many(numbered(MANY), delay=5)
    assert queue.promote() == 0
    clock.advance(5)
    assert queue.promote() == MANY
    assert len(queue.claim_many(MANY)) == MANY
    clock.advance(LEASE)
    assert queue.reap() == MANY
    assert nonzero_counts(queue) == {"pending": MANY}


def test_counts_cover_every_state_and_totals_outlive_the_rows(queue):
    queue.enqueue_many(numbered(10))
    done, dead, *_ = queue.claim_many(5)
    queue.complete(done.id, done.attempts)
    queue.fail(dead.id, dead.attempts)
    later = queue.enqueue_many(numbered(6), delay=5)
    queue.cancel(later[0].id)
    queue.cancel(later[1].id)
    assert queue.counts() == echomq.Counts(
        pending=5, active=3, scheduled=4, blocked=0, dead=1, completed=1, cancelled=2
    )
