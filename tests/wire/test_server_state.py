"""What the client makes of a server that has forgotten, or that knows more than it does."""

import pytest

import echomq
from echomq.backends.valkey.rows import FORMAT
from tests.contract.moves import claimable, nonzero_counts, numbered, payloads, started


def test_a_flushed_script_cache_goes_unnoticed(open_queue, own_server):
    queue = open_queue(own_server.url)

    def flushed(verb, *args, **kwargs):
        own_server.call("SCRIPT", "FLUSH")
        return verb(*args, **kwargs)

    for _ in range(2):
        flushed(queue.enqueue, b"single", group="g")
        flushed(queue.enqueue_many, numbered(1500))
        first, second = flushed(queue.claim_many, 2)
        flushed(queue.extend, first.id, first.attempts)
        flushed(queue.complete, first.id, first.attempts)
        flushed(queue.fail, second.id, second.attempts)
    assert flushed(nonzero_counts, queue) == {"pending": 2998, "completed": 2, "dead": 2}


def test_a_flush_between_the_batches_of_one_bulk_goes_unnoticed(own_server):
    def flushing_clock():  # It is read just before each command is sent.
        if (written := own_server.call("ZCARD", "echomq:{default}:pending")) not in flushed_at:
            flushed_at.append(written)
            own_server.call("SCRIPT", "FLUSH")
        return 1_900_000_000

    flushed_at = []

    with echomq.connect(own_server.url, clock=flushing_clock) as bus:
        bus.queue().enqueue_many(numbered(2500))
        assert flushed_at == [0, 1000, 2000]
        assert claimable(bus.queue()) == numbered(2500)


def test_a_queue_is_registered_again_on_a_wiped_server_but_not_by_reads(open_queue, own_server):
    queue = open_queue(own_server.url)
    job = started(queue)
    own_server.call("FLUSHALL")
    assert (queue.get(job.id), queue.claim(), nonzero_counts(queue)) == (None, None, {})
    with pytest.raises(echomq.Gone):
        queue.complete(job.id, job.attempts)
    assert own_server.call("DBSIZE") == 0
    assert started(queue, b"afresh").payload == b"afresh"


def test_a_newer_format_is_refused_by_name_and_left_as_it_is(open_queue, server, url, prefix):
    queue, meta = open_queue(url), f"{prefix}:{{jobs}}:meta"
    id = queue.enqueue(b"old").id
    server.call("HSET", meta, "format", FORMAT + 1)
    for call in (
        lambda: queue.enqueue(b"new"),
        lambda: queue.enqueue(b"new", group="g"),
        lambda: queue.get(id),
        lambda: queue.remove(id),
        queue.claim,
        queue.counts,
        queue.pause,
    ):
        with pytest.raises(echomq.Misconfigured, match=f"format version {FORMAT + 1}.*upgrade"):
            call()
    server.call("HSET", meta, "format", FORMAT)
    assert claimable(queue) == [b"old"]


def test_a_newer_format_is_named_even_when_its_records_are_unreadable(server, url, prefix):
    with echomq.connect(url) as bus:
        queue = bus.queue("jobs")
        queue.enqueue(b"")
        unreadable = ("state", b"\xc1", "minted", b"\xc1")
        server.call("HSET", f"{prefix}:{{jobs}}:meta", "format", FORMAT + 1, *unreadable)
        for call in (lambda: queue.enqueue(b""), queue.claim, queue.counts):
            with pytest.raises(echomq.Misconfigured, match="format version"):
                call()


def test_prefixes_and_databases_keep_queues_apart(own_server):
    tails = ["", "?prefix=other", "/1", "/1?prefix=other"]
    for tail in tails:
        with echomq.connect(own_server.url + tail) as bus:
            bus.queue().enqueue(tail.encode())
    for tail in tails:
        with echomq.connect(own_server.url + tail) as bus:
            assert payloads(bus.queue().jobs("pending")) == [tail.encode()]
