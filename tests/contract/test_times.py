"""Delays, running at a time, and expiry."""

from datetime import UTC, datetime, timedelta, timezone

import pytest

from echomq import State, model
from echomq.model import NackKind
from tests.contract.moves import MANY, claimable, lose_lease, nonzero_counts, numbered, started

WAIT = timedelta(seconds=90, microseconds=1)
TOKYO = timezone(timedelta(hours=9))


@pytest.mark.parametrize("option", ["delay", "at"])
def test_a_job_is_due_at_its_time_to_the_microsecond(queue, clock, option):
    due = clock.now + WAIT
    id = queue.enqueue(b"", **{option: WAIT if option == "delay" else due.astimezone(TOKYO)}).id
    assert (queue.get(id).state, queue.get(id).since) == (State.SCHEDULED, due)
    clock.advance(90)
    assert queue.claim() is None
    clock.advance(0.000001)
    assert queue.claim().id == id


def test_a_time_in_the_past_means_now(queue):
    queue.enqueue(b"", at=datetime(1900, 1, 1, tzinfo=UTC))
    queue.enqueue(b"", delay=0)
    assert nonzero_counts(queue) == {"pending": 2}


@pytest.mark.parametrize("kind", ["duration", "datetime"])
def test_a_job_that_has_not_started_by_its_deadline_is_cancelled(queue, clock, kind):
    expires = WAIT if kind == "duration" else clock.now + WAIT
    in_time, late = queue.enqueue_many(numbered(2), expires=expires, keep=60)
    clock.advance(90)
    assert queue.claim().id == in_time.id
    clock.advance(0.000001)
    assert queue.claim() is None
    assert queue.get(late.id).state is State.CANCELLED
    assert "expired" in queue.get(late.id).last_error


def test_a_job_expires_while_it_is_delayed_or_paused_or_when_it_is_already_late(queue, clock):
    queue.enqueue(b"", delay=10, expires=5)
    queue.enqueue(b"", expires=clock.now - WAIT)
    queue.enqueue(b"", group="g", expires=5)
    queue.group("g").pause()
    clock.advance(10)
    assert queue.claim() is None
    assert nonzero_counts(queue) == {"cancelled": 3}


def test_a_job_that_started_in_time_no_longer_expires(queue, clock):
    job = started(queue, expires=5)
    lose_lease(queue, clock)
    assert queue.claim().id == job.id


@pytest.mark.parametrize(
    ("nack", "expires"),
    [
        ({"kind": NackKind.RELEASE, "waited": 0}, True),
        ({"kind": NackKind.RELEASE, "text": "deferred"}, True),
        ({"kind": NackKind.DEFER, "text": "unknown", "delay": 1}, True),
        ({"kind": NackKind.RELEASE, "text": "interrupted"}, False),
        ({"kind": NackKind.RETRY}, False),
    ],
)
def test_a_job_that_is_put_back_unstarted_still_expires(queue, clock, nack, expires):
    job = started(queue, expires=5, keep=60)
    queue.backend.run(queue.name, model.Exchange(nacks=[model.Nack(job.id, job.attempts, **nack)]))
    clock.advance(5)
    assert (queue.claim() is None) == expires
    assert nonzero_counts(queue) == {"cancelled" if expires else "active": 1}


def test_a_job_that_has_run_does_not_expire_when_a_later_claim_is_put_back(queue, clock):
    started(queue, expires=5)
    lose_lease(queue, clock)
    job = queue.claim()
    nack = model.Nack(job.id, job.attempts, NackKind.RELEASE, waited=0)
    queue.backend.run(queue.name, model.Exchange(nacks=[nack]))
    assert queue.claim().id == job.id


def test_none_starts_when_more_than_one_batch_expires_at_once(queue, clock):
    queue.enqueue_many(numbered(2 * MANY), expires=5)
    queue.enqueue(b"lasting")
    clock.advance(5)
    assert claimable(queue) == [b"lasting"]
    assert nonzero_counts(queue) == {"active": 1, "cancelled": 2 * MANY}


def test_promote_reaches_due_jobs_behind_more_than_one_batch_of_expiring_ones(queue, clock):
    queue.enqueue_many(numbered(2 * MANY), delay=6, expires=5)
    queue.enqueue(b"lasting", delay=7)
    clock.advance(7)
    queue.promote()
    assert nonzero_counts(queue) == {"pending": 1, "cancelled": 2 * MANY}
