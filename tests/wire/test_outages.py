"""With the server down or silent, calls end by their own deadlines and leave no garbage."""

import asyncio
import contextlib
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

import echomq
from tests.contract.moves import payloads
from tests.wire.programs import run_python

TIMEOUT = 0.6
ALLOWED = TIMEOUT + 1.2  # Room for a busy machine, yet less than three timeouts and a bit.


@pytest.fixture(params=["down", "silent"])
def break_server(request, proxy):
    def break_server():
        if request.param == "silent":
            return proxy.stall()
        proxy.refuse()
        proxy.cut()
        time.sleep(0.05)  # For the client's kernel to hear of it.

    break_server.errors = {echomq.Unavailable}
    if request.param == "silent":
        break_server.errors.add(echomq.OutcomeUnknown)
    return break_server


@contextlib.contextmanager
def noting(outcomes):
    began = time.monotonic()
    try:
        yield
    except echomq.EchoMQError as error:
        outcomes.append((type(error), time.monotonic() - began))


@pytest.mark.parametrize("callers", ["enqueuing tasks", "reading tasks", "threads"])
def test_each_of_many_calls_fails_within_its_own_timeout(proxy, prefix, break_server, callers):
    outcomes, count = [], {"enqueuing tasks": 2000, "reading tasks": 200, "threads": 40}[callers]

    async def from_a_task(n):
        await asyncio.sleep(n % 4 * 0.1)
        with noting(outcomes):
            await (queue.acounts() if "reading" in callers else queue.aenqueue(b"", group=f"{n}"))

    def from_a_thread(n):
        time.sleep(n % 4 * 0.1)
        with noting(outcomes):
            queue.enqueue(bytes(600_000))

    async def main():
        await queue.acounts()
        await asyncio.to_thread(break_server)
        await asyncio.gather(*map(from_a_task, range(count)))

    with echomq.connect(proxy.url, prefix=prefix, timeout=TIMEOUT) as bus:
        queue = bus.queue()
        queue.counts()
        if callers == "threads":
            break_server()
            with ThreadPoolExecutor(count) as pool:
                list(pool.map(from_a_thread, range(count)))
        else:
            asyncio.run(main())
    kinds, waits = zip(*outcomes, strict=True)
    assert len(kinds) == count
    assert set(kinds) <= break_server.errors
    assert TIMEOUT - 0.1 < min(waits) <= max(waits) < ALLOWED


def test_a_caller_with_time_left_outlasts_the_one_whose_request_it_shared(proxy, prefix, queue):
    async def main():
        await shared.aenqueue(b"first")
        proxy.refuse()
        dropped = proxy.drop_reply(b"late")
        ahead = asyncio.create_task(shared.aenqueue(b"ahead"))
        early = asyncio.create_task(shared.aenqueue(b"early"))
        await asyncio.sleep(0)
        time.sleep(1.2)  # The loop is blocked, so the next caller joins the same batch.
        late = asyncio.create_task(shared.aenqueue(b"late"))
        await ahead
        with pytest.raises(echomq.OutcomeUnknown):
            await early
        assert dropped.is_set()
        proxy.accept()
        return await late

    with echomq.connect(proxy.url, prefix=prefix, timeout=1.5) as bus:
        shared = bus.queue()
        receipt = asyncio.run(main())
    assert payloads(queue.jobs("pending")) == [b"first", b"ahead", b"early", b"late"]
    assert queue.get(receipt.id).payload == b"late"


@pytest.mark.parametrize("queue_name", ["default", None])
def test_a_wait_for_a_result_ends_at_its_own_timeout(proxy, prefix, break_server, queue_name):
    outcomes = []
    with echomq.App(proxy.url, prefix=prefix, timeout=60) as app:
        handle = app.handle(app.queue().enqueue(b"").id, queue_name)
        break_server()
        with noting(outcomes):
            handle.result(timeout=TIMEOUT)
    [(kind, wait)] = outcomes
    assert kind is echomq.ResultTimeout
    assert wait < ALLOWED


@pytest.mark.parametrize("scheme", ["valkey", "valkey+cluster", "valkey+sentinel"])
def test_failed_calls_leave_nothing_for_the_collector(proxy, scheme):
    code = """
        import asyncio, contextlib, gc, os, echomq
        queue = echomq.connect(os.environ["ECHOMQ_URL"], timeout=0.03).queue()
        async def fail():
            with contextlib.suppress(echomq.Unavailable):
                await queue.aenqueue(b"")
        async def main():
            for _ in range(2):
                gc.collect()
                with contextlib.suppress(echomq.Unavailable):
                    queue.enqueue(b"")
                await asyncio.gather(fail(), fail(), fail())
            print(gc.collect())
        gc.disable()
        asyncio.run(main())
    """
    proxy.refuse()
    path = "/service" if "sentinel" in scheme else ""
    assert run_python(code, f"{scheme}://{proxy.address}{path}") == "0\n"


def test_a_worker_that_is_cut_off_leaves_nothing_for_the_collector():
    code = """
        import gc, logging, echomq
        from tests.support import falls_idle, working
        from tools.servers import Server
        from tools.waiting import wait_until
        logging.disable()
        with Server() as server, echomq.App(server.url) as app, working(app, "default"):
            falls_idle(server)
            failures, topology = [], app.bus.backend._state.get().topology
            topology.forget = lambda: failures.append(1)  # Each failed attempt calls it.
            gc.disable()
            gc.collect()
            server.kill()
            wait_until(lambda: len(failures) > 5, "the worker to notice")
            gc.collect()
            wait_until(lambda: len(failures) > 20, "more attempts")
            print(gc.collect())
    """
    assert run_python(code, "") == "0\n"
