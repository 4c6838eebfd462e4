"""A server at its `maxmemory`: producers are refused, and accepted jobs finish."""

import asyncio
import contextlib
import contextvars
import socket
import time

import pytest

import echomq
from echomq import StoreFull, current, model
from echomq.backends.base import Headroom
from echomq.styles import ASYNCIO
from echomq.worker import run
from tests.faults import full_jobs as jobs
from tests.lua.planting import planted
from tests.support import PATIENCE, working
from tools.endpoint import HOST
from tools.proxy import Proxy
from tools.servers import Server
from tools.topologies import Cluster, ReplicaSet
from tools.waiting import wait_until

MIB = 1 << 20
HEADROOM = 3 * MIB  # That of any small server.
BALLAST = bytes(8000)
STEADY = "--latency-tracking", "no"  # Else the first use of each command takes 24 KB.


@contextlib.contextmanager
def using(url):
    jobs.runs.clear()
    with echomq.connect(url) as bus:
        jobs.app.use(bus)
        yield jobs.app


@pytest.fixture
def own_server():
    with Server(*STEADY) as server:
        yield server


@pytest.fixture
def app(own_server):
    with using(own_server.url) as app:
        yield app


def used(server):
    return server.info("memory")["used_memory"]


def limit(server, room):
    """Set `maxmemory` so far from what is in use, and give it."""
    server.call("CONFIG", "SET", "maxmemory", maxmemory := used(server) + room)
    return maxmemory


def past_the_limit(server, by):
    for _ in range(64):  # In parts, or the connection's buffer would count too.
        server.call("RPUSH", "other data", bytes(by // 64))
    return limit(server, -by)


def fill(task):
    handles = []
    with contextlib.suppress(StoreFull):
        while len(handles) < 10_000:
            handles.append(task.enqueue(len(handles), BALLAST))
    assert 30 < len(handles) < 10_000
    return handles


def drains(app, queue="default"):
    def is_empty():
        return not any(app.queue(queue).counts()[:4])

    wait_until(is_empty, "the drain", timeout=2 * PATIENCE)
    assert not app.bus.backend.run(queue, model.Stats()).totals.failed
    return app.queue(queue).counts()


@pytest.mark.parametrize(
    ("task", "each"), [(jobs.parent, 2), (jobs.tree, 7), (jobs.chain, 7), (jobs.limited, 2)]
)
def test_a_server_full_of_jobs_that_make_more_drains(app, own_server, task, each):
    maxmemory = limit(own_server, MIB * 3 // 4)
    count = len(fill(task))
    with working(app, "default"):
        assert drains(app).completed == count * each
    assert own_server.info("memory")["used_memory_peak"] < maxmemory + HEADROOM * 1.1


def test_it_drains_though_each_write_adds_to_a_replication_backlog():
    """The server counts that backlog as used memory, and never frees it."""
    with ReplicaSet(*STEADY, "--repl-backlog-size", "10mb") as pair, using(pair.url) as app:
        limit(pair.primary, 6 * MIB)
        count = len(fill(jobs.parent))
        with working(app, "default"):
            assert drains(app).completed == count * 2


def test_jobs_that_sleep_between_steps_drain_and_no_step_runs_twice(app, own_server):
    maxmemory = limit(own_server, MIB)
    count = len(fill(jobs.sleeper))
    with working(app, "default"):
        assert drains(app).completed == count
    assert (len(jobs.runs), set(jobs.runs.values())) == (3 * count, {1})
    assert own_server.info("memory")["used_memory_peak"] < maxmemory + HEADROOM * 1.1


def test_jobs_that_cannot_all_fit_finish_one_at_a_time(app, own_server):
    for n in range(8):
        jobs.hoarder.enqueue(n, 30, 16_000)
    past_the_limit(own_server, 200_000)
    with working(app, "default"):
        assert drains(app).completed == 8
    assert set(jobs.runs.values()) == {1}


def test_the_buffers_of_many_connections_take_none_of_the_headroom(app, own_server):
    app.queue().enqueue(b"first")
    maxmemory = past_the_limit(own_server, 100_000)
    with contextlib.ExitStack() as stack:
        for _ in range(20):  # Each is halfway through a request, so its buffer cannot shrink.
            client = stack.enter_context(socket.create_connection((HOST, own_server.port)))
            client.sendall(b"*2\r\n$4\r\nECHO\r\n$100001\r\n" + bytes(100_000))
        wait_until(lambda: used(own_server) > maxmemory + HEADROOM * 0.6, "the buffers to fill")
        write = Headroom(0.4, model.Enqueue([(model.Options(), [b"second"])]))

        def is_written():  # The server counts its buffers some moments later.
            with contextlib.suppress(StoreFull):
                return app.bus.backend.run("default", write)

        wait_until(is_written, "room for a job that has done nothing yet", timeout=10)
    assert app.queue().counts().pending == 2


def test_a_gather_that_needs_the_reserve_is_written(app, own_server):
    for n in range(2):
        jobs.wide.enqueue(n, 300)
    past_the_limit(own_server, 200_000)
    with working(app, "default"):
        assert drains(app).completed == 602


def test_a_server_full_of_jobs_that_wait_takes_their_signals(app, own_server):
    limit(own_server, MIB)
    handles = fill(jobs.waiter)
    with working(app, "default"):
        wait_until(lambda: app.queue().counts().blocked == len(handles), "the jobs to wait")
        limit(own_server, -100_000)
        assert all(handle.signal("go") for handle in handles)
        assert drains(app).completed == len(handles)


@pytest.mark.parametrize(
    ("task", "policy"), [(jobs.on_a_thread, "volatile-lru"), (jobs.in_a_process, "noeviction")]
)
def test_a_job_can_write_all_that_a_producer_cannot(app, own_server, task, policy):
    task.enqueue("new")
    own_server.call("CONFIG", "SET", "maxmemory-policy", policy)
    past_the_limit(own_server, 100_000)
    own_server.call("SCRIPT", "FLUSH")
    with working(app, "default", "later"):
        drains(app)
        assert drains(app, "later").completed == 5
        assert app.queue("new").counts().pending == 3
        with pytest.raises(StoreFull):
            jobs.leaf.enqueue(0)
    assert app.queue("new").jobs("pending")[-1].payload == bytes(40_000)


def test_a_thread_that_a_job_starts_has_headroom_in_a_process_for_jobs(app, own_server):
    jobs.from_its_own_thread.enqueue()
    past_the_limit(own_server, 100_000)
    with working(app, "default"):
        wait_until(lambda: app.queue("later").counts().pending, "its follow-up job")


def test_a_write_that_fills_the_server_and_loses_its_reply_is_not_refused(own_server):
    with Proxy(own_server) as proxy, echomq.connect(proxy.url) as bus:
        queue = bus.queue()
        queue.enqueue_many([b""])
        dropped = proxy.drop_reply(b"EVALSHA")
        limit(own_server, 100_000)
        assert len(queue.enqueue_many([b""] * 1000)) == 1000
        assert dropped.is_set()
        with pytest.raises(StoreFull):
            queue.enqueue(b"")
        assert queue.counts().pending == 1001


def test_a_job_has_headroom_on_each_node_of_a_cluster():
    with Cluster() as cluster, using(cluster.url) as app:
        jobs.on_a_thread.enqueue("new")
        for node in cluster.nodes:
            node.call("CONFIG", "SET", "latency-tracking", "no")
            limit(node, -100_000)
        with working(app, "default", "later"):
            drains(app)
            assert drains(app, "later").completed == 5


def test_jobs_and_producers_that_share_a_request_keep_their_own_rights(own_server):
    app = echomq.App(own_server.url)
    raw, outcomes = app.queue("raw"), {}

    async def enqueue(who):
        try:
            await raw.aenqueue(who)
            outcomes[who] = "written"
        except StoreFull:
            outcomes[who] = "refused"

    @app.task(retries=0)
    async def mixed():
        names = [b"producer 1", b"job 1", b"producer 2", b"job 2"]
        outside = {b"p": contextvars.Context, b"j": contextvars.copy_context}
        await asyncio.wait(
            [asyncio.create_task(enqueue(n), context=outside[n[:1]]()) for n in names]
        )

    with app:
        handle = mixed.enqueue()
        past_the_limit(own_server, 100_000)
        with working(app, "default"):
            handle.result(PATIENCE)
        assert sorted(job.payload for job in raw.jobs("pending")) == [b"job 1", b"job 2"]
    assert (outcomes[b"producer 1"], outcomes[b"producer 2"]) == ("refused", "refused")


@pytest.mark.parametrize(
    "task", [jobs.fan_out_on_the_loop, jobs.fan_out_on_a_thread, jobs.fan_out_in_a_process]
)
def test_a_job_that_meets_the_bound_in_mid_run_waits_and_repeats_nothing(
    app, own_server, task, caplog
):
    handle = task.enqueue(200)
    maxmemory = past_the_limit(own_server, 100_000)
    with working(app, "default", concurrency=1):
        wait_until(lambda: app.queue().why(handle.id).code == "server-full", "it to wait")
        assert app.queue().get(handle.id).state == "active"
        time.sleep(1.3)  # It has now waited for longer than its timeout.
        assert used(own_server) < maxmemory + HEADROOM * 0.6
        with working(app, "later"):
            drains(app)
            drains(app, "later")
    assert jobs.runs == {("later", n): 1 for n in range(200)}
    assert task is jobs.fan_out_in_a_process or "waits for room, with no retry" in caplog.text


def test_a_job_that_waits_in_the_way_of_others_is_put_off(app, own_server, monkeypatch):
    monkeypatch.setattr(run, "IN_THE_WAY_FOR", 0)
    app.queue().limit(concurrency=1)
    handle = jobs.fan_out_on_the_loop.enqueue(200)
    behind = jobs.leaf.using(keep=60).enqueue(7)
    past_the_limit(own_server, 100_000)
    with working(app, "default"):
        wait_until(lambda: app.queue().counts().completed, "the job behind it")
        assert behind.id not in [job.id for job in app.queue().jobs("pending")]
        assert app.queue().get(handle.id).failures == 0


def test_past_the_bound_a_job_is_put_off_with_no_retry_spent(own_server, caplog):
    app, attempts = echomq.App(own_server.url), []

    @app.task(retries=0)
    def stepping():
        try:
            return current().gather("child", [follower.prepare()])
        except Exception:
            return "it saw a failure"

    @app.task(retries=0)
    def follower():
        attempts.append(current().attempt)
        app.queue("raw").enqueue_many([b"next"])

    with app:
        handles = [stepping.enqueue(), follower.enqueue()]
        past_the_limit(own_server, HEADROOM + 100_000)
        with working(app, "default"):
            for handle in handles:
                wait_until(lambda id=handle.id: app.queue().get(id).full > 1, "its second wait")
                wait_until(lambda id=handle.id: app.queue().why(id).code == "server-full", "why")
            assert attempts == [1]  # It is not started again until there is room.
            own_server.call("DEL", "other data")
            own_server.call("CONFIG", "SET", "maxmemory", 0)
            assert echomq.gather(handles, timeout=PATIENCE) == [[None], None]
        assert attempts == [1, 1, 1]
    assert caplog.text.count("with no retry spent: the server is full") == 1


def test_the_script_holds_the_bound_against_writers_that_looked_together(own_server):
    async def write_together(backend):
        command = Headroom(0.5, model.Enqueue([(model.Options(), [bytes(10_000)] * 20)]))
        sends = [backend.send(ASYNCIO, "jobs", command) for _ in range(20)]
        await asyncio.gather(*(backend.send(ASYNCIO, "jobs", model.Stats()) for _ in sends))
        limit(own_server, -1000)
        return await asyncio.gather(*sends, return_exceptions=True)

    with echomq.connect(own_server.url) as bus:
        for _ in range(2):
            bus.backend.run("jobs", Headroom(1, model.Enqueue([(model.Options(), [b""])])))
        replies = asyncio.run(write_together(bus.backend))
    assert {type(reply) for reply in replies} <= {model.Admitted, StoreFull}
    assert sum(type(reply) is model.Admitted for reply in replies) <= 8


def test_a_server_that_keeps_info_from_scripts_still_has_bounded_headroom(
    app, own_server, tmp_path
):
    with planted(tmp_path, "redis.pcall('INFO'", "redis.pcall('NO SUCH COMMAND'"):
        handle = jobs.fan_out_on_the_loop.enqueue(200)
        maxmemory = past_the_limit(own_server, 100_000)
        with working(app, "default"):
            wait_until(lambda: app.queue().why(handle.id).code == "server-full", "it to wait")
            assert app.queue("later").counts().pending > 10
            assert used(own_server) < maxmemory + HEADROOM * 0.6


def test_a_schedule_waits_for_room_and_says_so_once(own_server, caplog):
    app, ticks = echomq.App(own_server.url), []

    @app.every(0.1, keep=0)
    def tick():
        ticks.append(1)

    with app, working(app, "default"):
        wait_until(lambda: ticks, "a tick")
        past_the_limit(own_server, 500_000)
        wait_until(lambda: "schedules of default are waiting" in caplog.text, "the warning")
        ticks.clear()
        own_server.call("CONFIG", "SET", "maxmemory", 0)
        wait_until(lambda: len(ticks) > 1, "more ticks")
    assert caplog.text.count("are waiting") == 1


def test_limiters_are_declared_taken_and_changed_past_the_headroom(app, own_server):
    jobs.limited.enqueue(0)
    app.queue().enqueue(b'["tests.faults.full_jobs.limited", [1]]')  # The worker adds its needs.
    past_the_limit(own_server, HEADROOM + MIB)
    with pytest.raises(StoreFull):
        jobs.limited.enqueue(2)
    jobs.api.limit(concurrency=1)
    with working(app, "default"):
        with jobs.api.acquire(PATIENCE):
            assert jobs.api.status().active == 1
        assert drains(app).completed == 2
