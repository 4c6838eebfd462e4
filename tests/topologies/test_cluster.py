import time
from concurrent.futures import ThreadPoolExecutor

import pytest

import echomq
from tests.faults.held_jobs import Holds, assert_ran_once
from tests.support import PATIENCE, both_styles, connected, working
from tests.topologies.workload import exercise
from tools.topologies import Cluster, frozen
from tools.waiting import wait_until


@pytest.fixture(scope="module")
def cluster():
    with Cluster("--appendonly", "yes", "--cluster-require-full-coverage", "no") as cluster:
        yield cluster


@pytest.fixture
def url(cluster, prefix):
    return f"{cluster.url}?prefix={prefix}"


def queue_on(cluster, node):
    names = (f"queue{n}" for n in range(1000))
    return next(name for name in names if cluster.owner(cluster.slot_of(name)) is node)


def test_queues_spread_over_the_nodes_and_one_worker_serves_them_all(cluster, url, prefix):
    exercise(url)
    metas = f"{prefix}:{{[abc]}}:meta"
    assert [len(node.call("KEYS", metas)) for node in cluster.nodes] == [1, 1, 1]


@both_styles
def test_a_plain_url_says_what_to_type(cluster, style):
    node = cluster.nodes[0]
    with connected(node.url, style) as bus, pytest.raises(echomq.Misconfigured) as caught:
        bus.queue().enqueue(b"job")
    assert f"use valkey+cluster://{node.address}" in str(caught.value)


def test_a_cluster_url_for_a_single_server_says_what_to_type(server):
    with (
        connected(f"valkey+cluster://{server.address}") as bus,
        pytest.raises(echomq.Misconfigured, match="not a cluster: use valkey://"),
    ):
        bus.queue().enqueue(b"job")


@both_styles
def test_an_enqueue_waits_for_its_queue_to_move_and_is_written_once(cluster, url, style):
    with connected(url, style, timeout=PATIENCE) as bus, ThreadPoolExecutor(1) as pool:
        queue = bus.queue(f"moving-{style}")
        queue.enqueue(b"before")
        migration = cluster.begin_migration(cluster.slot_of(queue.name))
        migration.move(2)
        sending = pool.submit(queue.enqueue, b"during")
        with pytest.raises(TimeoutError):
            sending.result(0.3)
        migration.finish()
        sending.result(PATIENCE)
        assert [job.payload for job in queue.claim_many(5)] == [b"before", b"during"]


def test_a_move_that_outlasts_the_timeout_writes_nothing(cluster, url):
    with connected(url, timeout=1) as bus:
        queue = bus.queue("stuck")
        queue.enqueue(b"before")
        migration = cluster.begin_migration(cluster.slot_of(queue.name))
        migration.move(1)
        with pytest.raises(echomq.Unavailable):
            queue.enqueue(b"during")
        migration.finish()
        assert queue.counts().pending == 1


def test_a_worker_follows_its_queue_to_another_node(cluster, url):
    holds = Holds(url)
    with holds.app, working(holds.app, "followed"):
        busy = holds.start("busy", "followed")
        cluster.migrate(cluster.slot_of("followed"))
        holds.run("new", "followed")
        holds.end("busy")
        assert_ran_once(busy)


def test_a_node_that_is_down_stops_only_its_own_queues(cluster, url, prefix):
    down = cluster.nodes[0]
    unlucky, lucky = queue_on(cluster, down), queue_on(cluster, cluster.nodes[1])
    holds = Holds(f"valkey+cluster://{down.address}", prefix=prefix)  # Its only seed, too.
    with holds.app, working(holds.app, unlucky, lucky):
        busy = holds.start("busy", unlucky)
        holds.run("before", lucky)
        down.stop()
        try:
            with connected(url, timeout=1) as newcomer:
                with pytest.raises(echomq.Unavailable):
                    newcomer.queue(unlucky).enqueue(b"job")
                assert newcomer.queue(lucky).counts().completed == 1
            holds.run("during", lucky)
            holds.end("busy")
        finally:
            down.start()
            cluster.wait_until_ok()
        assert_ran_once(busy)


def test_calls_to_a_frozen_node_take_no_connection_from_the_others(cluster, url):
    with connected(url, max_connections=1, timeout=PATIENCE) as bus, ThreadPoolExecutor() as pool:
        unlucky, lucky = (bus.queue(queue_on(cluster, node)) for node in cluster.nodes[:2])
        for queue in (unlucky, lucky) * 2:
            queue.counts()
        with frozen(cluster.nodes[0]):
            stuck = [pool.submit(unlucky.counts) for _ in range(3)]
            for _ in range(50):
                assert lucky.counts().pending == 0
            assert not any(call.done() for call in stuck)


def test_a_frozen_node_costs_no_lease_on_the_others(cluster, url, prefix):
    silent, healthy = cluster.nodes[:2]
    unlucky, lucky = queue_on(cluster, silent), queue_on(cluster, healthy)
    holds = Holds(url)
    with holds.app, working(holds.app, unlucky, lucky, lease=2):
        holds.start("unlucky", unlucky)
        handle = holds.start("lucky", lucky)

        def deadline():
            return float(healthy.call("ZSCORE", f"{prefix}:{{{lucky}}}:active", handle.id)) / 1e6

        with frozen(silent):
            later = deadline() + 1
            wait_until(lambda: not time.time() < deadline() < later, "a renewal or the lease's end")
            assert deadline() >= later
        holds.end("unlucky")
        holds.end("lucky")
        assert_ran_once(handle)
