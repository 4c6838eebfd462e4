"""A little of everything that EchoMQ asks of a server."""

import asyncio

import pytest

import echomq
from echomq import current
from tests.support import PATIENCE, working
from tools.waiting import wait_until

QUEUES = ["a", "b", "c"]  # One in each third of a cluster's slots.


def exercise(url, **options):
    app = echomq.App(url, **options)
    app.limit("b", concurrency=4, rate="1000/s")
    app.limit_groups("b", ordered=True)

    @app.task(queue="a")
    async def add(*numbers):
        return sum(numbers)

    @app.task(queue="b", retries=1, backoff=0.01)
    def fail():
        raise RuntimeError("as planned")

    api, tenant = app.limiter("api", concurrency=1, rate="1000/h"), app.limiter("t", rate="5/h")

    @app.task(queue="a", limits=[api.using(cost=10), tenant.using(key=lambda n: n % 2)])
    def call(n):
        current().spend(api, 3)
        return n

    def share_limiters():
        with api.acquire(PATIENCE):
            calls = [call.using(queue=name).enqueue(n) for n, name in enumerate("abab")]
            wait_until(lambda: api.status().waiting == ("a", "b"), "both queues to be refused")
            assert "'api'" in str(calls[0].why())
            api.limit(concurrency=2)
        assert echomq.gather(calls, timeout=PATIENCE) == [0, 1, 2, 3]
        wait_until(lambda: api.status().used == {"1000/h": 1 + 4 * 3}, "the true costs")

    @app.task(queue="c")
    def durable():
        current().progress("begun")
        size = len(current().step("load", bytes, 2000))
        [child] = current().gather("children", [add.prepare(size, 1)])
        return child + current().wait_for("more", timeout=PATIENCE)

    @app.every(0.05, queue="c", overlap="skip")
    def tick():
        pass

    async def awaited():
        handles = await asyncio.gather(*(add.aenqueue(n, 1) for n in range(5)))
        return [await handle.aresult(PATIENCE) for handle in handles]

    with app:
        with working(app):
            calls = [
                add.using(queue="b", group=f"g{n % 2}", priority=n).prepare(n) for n in range(6)
            ]
            flow = add.using(queue="c").prepare(*(each.output for each in calls)).enqueue()
            waiting, failing = durable.enqueue(), fail.enqueue()
            assert app.handle(flow.id).result(PATIENCE) == 15
            assert len(flow.flow().jobs) == 7
            assert asyncio.run(awaited()) == [1, 2, 3, 4, 5]
            assert waiting.signal("more", 9)
            assert waiting.result(PATIENCE) == 2010
            with pytest.raises(echomq.JobFailed, match="as planned"):
                failing.result(PATIENCE)
            share_limiters()
            long_payload = range(10_000)
            assert add.enqueue(*long_payload).result(PATIENCE) == sum(long_payload)
            late = add.using(delay=3600, unique="late", tags={"is": "late"}).enqueue()
            assert add.using(unique="late").enqueue().id == late.id
            assert late.why()
            assert [*app.find(state="dead")] == [*app.find(task=fail)] == [failing]
            assert [*app.find(tags={"is": "late"})] == [late]
            assert late.cancel()
            wait_until(lambda: app.queue("c").counts().completed > 2, "a tick")
        failing.replay()
        assert [schedule.name for schedule in app.schedules("c")] == [tick.name]
        assert app.bus.queue_names() == QUEUES
        assert all(app.queue(name).purge() for name in QUEUES)
