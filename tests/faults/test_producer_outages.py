import time
from concurrent.futures import ThreadPoolExecutor

import pytest

import echomq
from tests.support import PATIENCE, both_styles, connected
from tools.waiting import wait_until

BRIEF = 0.5


def payloads_on(server):
    with connected(server.url) as bus:
        return [job.payload for job in bus.queue().jobs("pending", limit=5000)]


@both_styles
def test_a_producer_rides_out_a_short_outage(own_server, style):
    with connected(own_server.url, style, timeout=PATIENCE) as bus, ThreadPoolExecutor(1) as pool:
        bus.queue().counts()
        own_server.kill()
        sending = pool.submit(bus.queue().enqueue, b"patient")
        with pytest.raises(TimeoutError):
            sending.result(0.2)
        own_server.start()
        assert sending.result(PATIENCE).admission is echomq.Admission.ENQUEUED
    assert payloads_on(own_server) == [b"patient"]


@both_styles
def test_a_long_outage_ends_in_not_written_and_the_client_recovers(own_server, proxy, style):
    with connected(proxy.url, style, timeout=BRIEF) as bus:
        bus.queue().enqueue(b"before")
        proxy.refuse()
        own_server.call("CLIENT", "KILL", "TYPE", "normal")
        wait_until(lambda: not proxy.connections, "the connections to close")
        time.sleep(0.01)  # A connection that has only just been used is written to unchecked.
        with pytest.raises(echomq.Unavailable, match=proxy.address) as caught:
            bus.queue().enqueue(b"during")
        assert isinstance(caught.value, echomq.NotWritten)
        proxy.accept()
        bus.queue().enqueue(b"after")
    assert payloads_on(own_server) == [b"before", b"after"]


@both_styles
def test_after_a_lost_reply_a_refused_connection_is_unknown_not_unwritten(own_server, proxy, style):
    with connected(proxy.url, style, timeout=BRIEF) as bus:
        bus.queue().enqueue(b"before")
        proxy.drop_reply(b"in doubt")
        proxy.refuse()
        with pytest.raises(echomq.OutcomeUnknown, match="may or may not") as caught:
            bus.queue().enqueue(b"in doubt")
    assert not isinstance(caught.value, echomq.NotWritten)
    assert payloads_on(own_server) == [b"before", b"in doubt"]


@both_styles
def test_a_send_that_is_swallowed_ends_in_unknown(proxy, style):
    with connected(proxy.url, style, timeout=BRIEF) as bus:
        bus.queue().enqueue(b"before")
        proxy.stall()
        with pytest.raises(echomq.OutcomeUnknown):
            bus.queue().enqueue(b"swallowed")


def test_a_read_is_never_in_doubt(proxy):
    with connected(proxy.url, timeout=BRIEF) as bus:
        bus.queue().counts()
        proxy.stall()
        with pytest.raises(echomq.Unavailable):
            bus.queue().counts()


def test_a_server_that_refuses_writes_is_not_written_and_says_why(own_server):
    own_server.call("CONFIG", "SET", "min-replicas-to-write", 1)
    with connected(own_server.url, timeout=BRIEF) as bus:
        with pytest.raises(echomq.Unavailable, match="NOREPLICAS"):
            bus.queue().enqueue(b"refused")
        assert bus.queue().counts().pending == 0


@both_styles
def test_a_url_that_names_a_replica_says_so(own_server, style):
    own_server.call("REPLICAOF", "127.0.0.1", own_server.port)
    with (
        connected(own_server.url, style, timeout=BRIEF) as bus,
        pytest.raises(echomq.Unavailable, match="a replica, not a primary"),
    ):
        bus.queue().enqueue(b"refused")
