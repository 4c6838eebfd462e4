from datetime import timedelta

import pytest

import echomq
from echomq import Admission, ids
from tests.contract.moves import claimable, ids_of, nonzero_counts, numbered, started


def test_an_id_holds_the_time_of_the_store_and_finds_its_queue(bus, clock):
    clock.advance(0.123)
    minted = {name: bus.queue(name).enqueue(b"").id for name in ("b", "a", "c")}
    assert bus.queue_names() == ["a", "b", "c"]
    for name, id in minted.items():
        assert ids.time_of(id) == clock.now
        assert bus.queue_of(id).name == name
    assert bus.queue_of("JOB0Nc1aZxKq9P") is None


def test_more_ids_than_fit_a_millisecond_borrow_from_the_next(queue, clock):
    minted = ids_of(queue.enqueue_many(numbered(4100)))
    began = clock.now
    clock.advance(0.001)
    minted.append(queue.enqueue(b"").id)
    parts = [(id.time - began, id.node, id.sequence) for id in map(ids.parse, minted)]
    assert parts == [(timedelta(milliseconds=n // 4096), 1, n % 4096) for n in range(4101)]


def test_ids_keep_rising_when_the_clock_steps_back(backend_url):
    times = [1_900_000_000.0]
    with echomq.connect(backend_url, clock=lambda: times[-1]) as bus:
        queue, minted = bus.queue(), []
        for step in (0, -0.001, -3600, 1, 7200):
            times.append(times[-1] + step)
            minted += ids_of([queue.enqueue(b"", priority=0), queue.enqueue(b"", keep=1, cost=2)])
        assert minted == sorted(set(minted)) == ids_of(queue.claim_many(20))


def test_a_callers_id_takes_its_place_in_the_queue_by_its_value(queue):
    queue.enqueue(b"minted")
    queue.enqueue(b"largest", id="JOBAzL8n0Y58m7")
    queue.enqueue(b"smallest", id="JOB00000000000")
    queue.enqueue(b"minted next")
    assert claimable(queue) == [b"smallest", b"minted", b"minted next", b"largest"]


@pytest.mark.parametrize("options", [{}, {"group": "g"}], ids=["plain", "grouped"])
def test_minting_skips_an_id_that_a_caller_brought(queue, options):
    first = ids.snowflake_of(queue.enqueue(b"").id)
    queue.enqueue(b"brought", id=ids.encode(first + 2))
    minted = ids_of(queue.enqueue_many([b"", b""], **options))
    assert minted == [ids.encode(first + 1), ids.encode(first + 3)]
    assert queue.get(ids.encode(first + 2)).payload == b"brought"


def test_an_id_is_a_duplicate_for_as_long_as_its_job_can_be_read(queue, clock):
    job = started(queue, b"first", id=ids.mint(), keep=5)
    assert queue.enqueue(b"second", id=job.id).admission is Admission.DUPLICATE
    queue.complete(job.id, job.attempts)
    assert queue.enqueue(b"second", id=job.id).admission is Admission.DUPLICATE
    assert queue.get(job.id).payload == b"first"
    clock.advance(5)
    assert queue.get(job.id) is None
    assert queue.enqueue(b"third", id=job.id).admission is Admission.ENQUEUED
    assert claimable(queue) == [b"third"]


def test_queues_share_nothing(bus, queue):
    other = bus.queue("other")
    receipt = queue.enqueue(b"mine", unique="k")
    queue.pause()
    assert other.enqueue(b"theirs", id=receipt.id, unique="k").admission is Admission.ENQUEUED
    assert claimable(other) == [b"theirs"]
    assert nonzero_counts(queue) == {"pending": 1}


def test_the_queue_after_the_last_number_is_refused_and_pointed_to_groups(backend_url):
    with echomq.connect(backend_url) as bus:
        nodes = [ids.node_of(bus.queue(f"q{n}").enqueue(b"").id) for n in range(1023)]
        assert nodes == list(range(1, 1024))
        with pytest.raises(echomq.StoreFull, match=r"'extra'.*1,023 queues.*groups"):
            bus.queue("extra").enqueue(b"")
        assert "extra" not in bus.queue_names()
        assert bus.queue("extra").claim() is None
        assert bus.queue("q0").enqueue(b"").admission is Admission.ENQUEUED
