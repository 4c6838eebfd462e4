"""Bad input is refused by name with nothing written, and odd input that is allowed works."""

from datetime import UTC, datetime, timedelta

import pytest

import echomq
from echomq import Admission, InvalidId, InvalidInput, TooLarge
from tests.contract.moves import MIB, claimable, ids_of, payloads, started

ID = "JOB0Nc1aZxKq9P"
BAD_IDS = {
    "JOB123": "length 6",
    "USR0Nc1aZxKq9P": "namespace 'USR'",
    "JOB0Nc1aZxKq9-": "Base62",
    "JOBzzzzzzzzzzz": "out of range",
    ID.encode(): "type str",
    7: "type str",
}
BAD_DURATIONS = [-1, timedelta(seconds=-1), float("nan"), float("inf"), 10**10, "5", True]
BAD_TEXTS = ["", b"bytes", 7, "\ud800", "x" * 257, "é" * 129]
BAD_OPTIONS = [
    ({"priority": 1.5}, "priority"),
    ({"priority": 10**9 + 1}, "priority"),
    ({"priority": True}, "priority"),
    ({"cost": 0}, "cost"),
    ({"at": datetime(2031, 1, 1)}, "naive"),
    ({"expires": datetime(2031, 1, 1)}, "naive"),
    ({"at": 1_900_000_000}, "datetime"),
    ({"at": datetime.max.replace(tzinfo=UTC)}, "year"),
    ({"expires": 0}, "expires"),
    ({"delay": 1, "at": datetime(2031, 1, 1, tzinfo=UTC)}, "delay or at"),
    ({"throttle": 1}, "unique"),
    ({"debounce": 1}, "unique"),
    ({"unique": "k", "throttle": 1, "debounce": 1}, "throttle or debounce"),
    ({"unique": "k", "debounce": 1, "delay": 1}, "debounce or delay"),
    ({"unique": "k", "max_wait": 1}, "debounce"),
    ({"dealy": 1}, "'dealy' is not an option"),
    *(({name: text}, name) for name in ("group", "unique") for text in BAD_TEXTS),
    *(
        ({"unique": "k", name: duration}, name)
        for name in ("delay", "keep", "expires", "throttle", "debounce")
        for duration in BAD_DURATIONS
    ),
]
ODD_TEXTS = [
    *("a", "a:b", "a:", "{x}", "}{", "*", "?[", " ", "a b", "\0", "a\0", "\r\n", "'\"\\"),
    *("%s%d", "0", "-", "+", "(a", "очередь", "队列", "\U0010ffff", "é" * 128, "x" * 256, ID),
]


@pytest.fixture
def refused(bus):
    """Check that a call is refused for a cause, and leaves the store untouched."""

    def check(error, cause, call, *args, **kwargs):
        with pytest.raises(error, match=cause) as caught:
            call(*args, **kwargs)
        assert len(str(caught.value)) < 300

    yield check
    assert bus.queue_names() == []


def test_a_bad_id_is_refused_by_every_verb(bus, queue, refused):
    looks = (queue.get, queue.errors, queue.records, queue.why, bus.queue_of)
    for id, cause in BAD_IDS.items():
        refused(InvalidId, cause, queue.enqueue, b"", id=id)
        refused(InvalidId, cause, queue.progress, id, 1, b"")
        for verb in (*looks, queue.cancel, queue.remove, queue.replay):
            refused(InvalidId, cause, verb, id)
        for verb in (queue.complete, queue.fail, queue.release, queue.extend):
            refused(InvalidId, cause, verb, id, 1)


def test_a_bad_option_is_refused(queue, refused):
    for options, cause in BAD_OPTIONS:
        refused(InvalidInput, cause, queue.enqueue, b"", **options)
        refused(InvalidInput, cause, queue.enqueue_many, [b""], **options)
    refused(InvalidInput, "one job", queue.enqueue_many, [b""], id=ID)


def test_a_bad_name_is_refused(bus, queue, refused):
    for name in (*BAD_TEXTS, None, [], "{x}", "*", "a b", "a\n", "#", "a,b", "a\xa0b"):
        refused(InvalidInput, "queue's name", bus.queue, name)
    for name in BAD_TEXTS:
        refused(InvalidInput, "group", queue.group, name)


def test_a_bad_duration_is_refused(queue, refused):
    for duration in BAD_DURATIONS:
        refused(InvalidInput, "lease", queue.claim, lease=duration)
        refused(InvalidInput, "wait", queue.claim, wait=duration)
        refused(InvalidInput, "lease", queue.extend, ID, 1, duration)
        refused(InvalidInput, "retry_in", queue.fail, ID, 1, retry_in=duration)
        refused(InvalidInput, "delay", queue.release, ID, 1, delay=duration)
        refused(InvalidInput, "hold", queue.hold, duration)
    refused(InvalidInput, "more than 0", queue.claim, lease=0)


def test_a_bad_limit_is_refused_with_the_good_ones_beside_it(queue, refused):
    for limit in (queue.limit, queue.limit_groups, queue.group("g").limit):
        for concurrency in (0, -1, 1.5, "2", True):
            refused(InvalidInput, "concurrency", limit, concurrency=concurrency, rate="1/s")
        for rate in ("", "100", 100, "0/s", "-1/s", "1.5/s", "1/0s", "1/week", "_/s", "1/s/s"):
            refused(InvalidInput, "rate", limit, concurrency=1, rate=rate)
    refused(InvalidInput, "ordered", queue.limit_groups, ordered="yes")


def test_a_bad_number_or_state_is_refused(queue, refused):
    for number in (-1, 1.0, "1", None, 10**13):
        refused(InvalidInput, "count", queue.claim_many, number)
        refused(InvalidInput, "token", queue.complete, ID, number)
        refused(InvalidInput, "offset", queue.jobs, "dead", offset=number)
        refused(InvalidInput, "limit", queue.jobs, "dead", limit=number)
    refused(InvalidInput, "size", queue.keep_at_most, -1)
    refused(InvalidInput, "one of .*pending", queue.jobs, "waiting")
    refused(InvalidInput, "one of .*pending", queue.purge, "dead", None)


def test_one_bad_payload_refuses_its_whole_bulk(queue, refused):
    cases = [(TooLarge, "16 MiB", bytes(16 * MIB + 1)), (InvalidInput, "bytes, not str", "text")]
    for error, cause, payload in cases:
        refused(error, cause, queue.enqueue, payload)
        refused(error, cause, queue.enqueue_many, [b"good"] * 2000 + [payload])


def test_an_oversized_result_or_progress_leaves_the_job_with_its_holder(queue):
    job = started(queue)
    with pytest.raises(TooLarge, match=r"result.*16 MiB"):
        queue.complete(job.id, job.attempts, bytes(16 * MIB + 1))
    with pytest.raises(TooLarge, match=r"progress.*1,024 bytes"):
        queue.progress(job.id, job.attempts, bytes(1025))
    assert queue.get(job.id) == job


def test_odd_queue_names_are_separate_queues(bus):
    names = ["a", "A", "a:b", "a:b:meta", ":", ".", "-", "_", "0", "queues", "x" * 256]
    for name in names:
        bus.queue(name).enqueue(name.encode())
    assert bus.queue_names() == sorted(names)
    for name in names:
        assert claimable(bus.queue(name)) == [name.encode()]


def test_odd_groups_and_keys_are_all_distinct_and_come_back_as_given(queue, stored):
    queue.limit_groups(ordered=True)
    for text in ODD_TEXTS:
        assert queue.enqueue(b"1", group=text, unique=text).admission is Admission.ENQUEUED
        assert queue.enqueue(b"", unique=text).admission is Admission.DUPLICATE
        queue.enqueue(b"2", group=text, priority=-1)
    firsts = queue.claim_many(100)
    assert [(job.group, job.unique) for job in firsts] == [(text, text) for text in ODD_TEXTS]
    for job in firsts:
        queue.complete(job.id, job.attempts)
    assert [job.group for job in queue.claim_many(100)] == ODD_TEXTS
    queue.purge()
    assert stored() == set()


@pytest.mark.parametrize("options", [{}, {"group": "g"}], ids=["plain", "grouped"])
def test_bodies_of_any_bytes_come_back_whole_on_either_side_of_each_size_step(queue, options):
    sent = [(bytes(range(255, -1, -1)) * 300)[:size] for size in (0, 1, 32, 512, 513, 65_536)]
    queue.enqueue_many(sent, keep=60, **options)
    jobs = queue.claim_many(10)
    assert payloads(jobs) == sent
    for job, result in zip(jobs, reversed(sent), strict=True):
        queue.complete(job.id, job.attempts, result)
        assert (queue.get(job.id).payload, queue.get(job.id).result) == (job.payload, result)


def test_the_largest_payload_and_result_survive_a_retry_beside_small_jobs(queue):
    payload, result = b"p" * 16 * MIB, b"r" * 16 * MIB
    receipts = queue.enqueue_many([b"small", payload, b"small"], keep=60)
    jobs = queue.claim_many(3)
    assert ids_of(jobs) == ids_of(receipts)
    queue.fail(jobs[1].id, 1, retry_in=0)
    queue.complete(jobs[1].id, queue.claim().attempts, result)
    done = queue.get(jobs[1].id)
    assert (done.payload == payload, done.result == result) == (True, True)


def test_a_mutable_payload_is_copied_when_it_is_enqueued(queue):
    buffer = bytearray(b"abcd")
    queue.enqueue_many([buffer, memoryview(buffer)[::2]])
    buffer[0] = 0
    assert claimable(queue) == [b"abcd", b"ac"]


def test_the_extremes_of_each_option_are_stored_exactly(queue, clock):
    century = timedelta(days=36_500)
    job = started(queue, priority=-(10**9), cost=10**12, keep=century, expires=century)
    assert (job.priority, job.cost, job.keep) == (-(10**9), 10**12, century.total_seconds())
    queue.fail(job.id, job.attempts, retry_in=century)
    assert queue.get(job.id).since == clock.now + century
    assert queue.get(job.id).state is echomq.State.SCHEDULED
