"""The steps and progress reports of concurrent jobs share round trips, and nothing else."""

import asyncio
import math
import threading

import pytest

import echomq
from echomq import current, model
from echomq.model.tuning import BATCH, BYTES
from echomq.queue import coalescing
from echomq.styles import ASYNCIO
from tests.support import PATIENCE

JOBS = 30


@pytest.fixture
def sent():
    return []


@pytest.fixture
def app(proxy, prefix, sent, monkeypatch):
    """It adds the size of each command of records or reports to `sent`."""
    with echomq.connect(proxy.url, prefix=prefix, timeout=60) as bus:

        def noting(send):
            def noted(style, queue, command, *rest):
                if isinstance(command, model.SaveRecords | model.SaveProgress):
                    sent.append(len(command[0]))
                return send(style, queue, command, *rest)

            return noted

        for name in ("send", "send_request"):
            monkeypatch.setattr(bus.backend, name, noting(getattr(bus.backend, name)))
        app = echomq.App()
        app.use(bus)
        yield app


def records_of(queue, id):
    return dict(queue.backend.run(queue.name, model.Records(id)))


@pytest.mark.parametrize("kind", ["async", "def"])
def test_jobs_share_commands_and_each_goes_on_only_once_its_write_is_stored(app, proxy, sent, kind):
    queue, threads, tasks = app.queue(), threading.Barrier(JOBS), asyncio.Barrier(JOBS)

    def stored():
        saved = records_of(queue, current().id)["step:save"], queue.get(current().id).progress
        return [*map(app.codec.decode, saved)]

    def blocking(n):
        threads.wait(PATIENCE)
        current().step("save", lambda: n)
        current().progress(-n)
        return stored()

    async def awaiting(n):
        await tasks.wait()
        await current().astep("save", lambda: n)
        await current().aprogress(-n)
        return await asyncio.to_thread(stored)

    task = app.task(awaiting if kind == "async" else blocking, name="job", retries=0)
    handles = app.enqueue_many(task.prepare(n) for n in range(JOBS))
    proxy.delay = 0.05
    echomq.Worker(app, concurrency=JOBS).run(burst=True)
    proxy.delay = 0
    assert [handle.result(PATIENCE) for handle in handles] == [[n, -n] for n in range(JOBS)]
    assert sum(sent) == 2 * JOBS
    assert len(sent) < JOBS


def save_at_once(queue, records):
    async def main():
        submit = queue.record_coalescer.submit
        return await asyncio.gather(*(submit(ASYNCIO, each, None) for each in records))

    return asyncio.run(main())


@pytest.mark.parametrize(
    ("size", "count", "most"), [(1, 3 * BATCH, BATCH), (BYTES // 32, 99, 32), (BYTES // 2, 4, 1)]
)
def test_a_shared_command_is_bounded(app, sent, size, count, most):
    queue = app.queue()
    queue.enqueue(b"")
    job = queue.claim()
    records = [model.Record(job.id, job.attempts, str(n), bytes(size)) for n in range(count)]
    assert save_at_once(queue, records) == ["ok"] * count
    assert (sum(sent), max(sent)) == (count, most)


@pytest.mark.parametrize(("near", "sizes"), [(0, [100] * 3), (math.inf, [50] * 6)])
def test_near_a_server_half_of_the_jobs_run_while_the_others_wait(
    app, sent, monkeypatch, near, sizes
):
    monkeypatch.setattr(coalescing, "_NEAR", near)
    queue = app.queue()
    queue.enqueue(b"")
    job = queue.claim()

    async def report(times):
        for _ in range(times):
            await queue.aprogress(job.id, job.attempts, b"")

    async def main():
        await asyncio.gather(report(1), *(report(4) for _ in range(100)))

    asyncio.run(main())
    assert sent == [1, 100, *sizes]


def test_a_shared_command_whose_reply_is_lost_runs_once_and_fences_each_write(app, proxy):
    queue = app.queue()
    queue.enqueue(b"")
    job = queue.claim()
    tokens = {"first": job.attempts, "lost": job.attempts, "stale": 99, "last": job.attempts}
    dropped = proxy.drop_reply(b"lost")
    records = [model.Record(job.id, token, name, b"") for name, token in tokens.items()]
    assert save_at_once(queue, records) == ["ok", "ok", "stale", "ok"]
    assert dropped.is_set()
    assert [*records_of(queue, job.id)] == ["first", "lost", "last"]
