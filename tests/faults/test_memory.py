import contextlib

import pytest

import echomq
from tests.support import PATIENCE, both_styles, connected, working
from tools.servers import Server
from tools.waiting import wait_until


def test_a_full_server_refuses_whole_enqueues_and_a_worker_drains_it(own_server):
    app, ran = echomq.App(own_server.url), []

    @app.task(keep=0)
    async def note(number, ballast):
        ran.append(number)

    with app:
        acknowledged = len(app.enqueue_many(note.prepare(n, bytes(2000)) for n in range(1000)))
        used = own_server.info("memory")["used_memory"]
        own_server.call("CONFIG", "SET", "maxmemory", used + 300_000)
        with contextlib.suppress(echomq.StoreFull):
            while acknowledged < 10_000:
                note.enqueue(acknowledged, bytes(2000))
                acknowledged += 1
        assert 1000 < acknowledged < 10_000
        own_server.call("CONFIG", "SET", "maxmemory", used)  # Well past it, as after a burst.
        own_server.call("SCRIPT", "FLUSH")
        for call in (
            note.prepare(-1, b""),
            note.using(group="g", unique="u", delay=5).prepare(-1, b""),
            note.prepare(-1, note.prepare(-1, b"").output),
        ):
            with pytest.raises(echomq.StoreFull, match="maxmemory"):
                call.enqueue()
        with pytest.raises(echomq.PartialEnqueue) as caught:
            app.enqueue_many(note.prepare(-1, b"") for _ in range(10))
        assert isinstance(caught.value.__cause__, echomq.StoreFull)
        assert not caught.value.receipts
        assert not caught.value.unknown
        assert own_server.call("HLEN", "echomq:{default}:rows") == acknowledged

        with working(app):
            wait_until(lambda: app.queue().counts().completed == acknowledged, "the drain")
            assert sorted(ran) == list(range(acknowledged))
            assert note.using(keep=60).enqueue(0, b"").result(PATIENCE) is None


@both_styles
@pytest.mark.parametrize("policy", ["allkeys-lru", "allkeys-lfu", "allkeys-random"])
def test_a_server_that_could_evict_a_queue_is_refused_by_name(policy, style):
    with Server("--maxmemory", "64mb", "--maxmemory-policy", policy) as server:
        with (
            connected(server.url, style) as bus,
            pytest.raises(echomq.Misconfigured, match=f"maxmemory-policy {policy}.*noeviction"),
        ):
            bus.queue().enqueue(b"at risk")
        assert server.call("DBSIZE") == 0


def test_a_worker_does_not_start_on_such_a_server():
    with (
        Server("--maxmemory", "64mb", "--maxmemory-policy", "allkeys-lru") as server,
        echomq.App(server.url) as app,
        pytest.raises(echomq.Misconfigured, match="maxmemory-policy"),
    ):
        echomq.Worker(app, ["default"]).run()


@pytest.mark.parametrize(("limit", "policy"), [("0", "allkeys-lru"), ("64mb", "volatile-lru")])
def test_a_policy_that_cannot_reach_a_queue_is_accepted(limit, policy):
    options = "--maxmemory", limit, "--maxmemory-policy", policy
    with Server(*options) as server, connected(server.url) as bus:
        assert bus.queue().get(bus.queue().enqueue(b"safe").id).payload == b"safe"
