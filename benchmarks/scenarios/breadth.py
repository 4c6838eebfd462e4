"""Enqueuing and draining on inputs that nothing was tuned for, each small and ten times larger."""

import asyncio
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from datetime import UTC, datetime
from decimal import Decimal
from typing import Any

import pydantic

import echomq
from benchmarks.child.settings import PAYLOAD
from benchmarks.figures import Figure
from benchmarks.scenarios import scenario
from benchmarks.scenarios.support import expect, timed, using
from tools.proxy import Proxy
from tools.servers import Server

app = echomq.App()
NOW = datetime.now(UTC)


@dataclass
class Order:
    id: int
    total: Decimal
    placed: datetime
    lines: list[str]


class Customer(pydantic.BaseModel):
    id: int
    name: str
    tags: list[str]


@app.task(keep=0)
async def plain(payload: str) -> None: ...


@app.task(keep=0)
async def typed(value: Order | Customer) -> None: ...


@app.batch(size=100, keep=0)
async def batched(payloads: list[str]) -> None: ...


KINDS: dict[str, Callable[[int], echomq.Call[Any]]] = {
    "plain": lambda n: plain.prepare(PAYLOAD),
    "dataclass": lambda n: typed.prepare(Order(n, Decimal("9.99"), NOW, ["a", "b"])),
    "pydantic": lambda n: typed.prepare(Customer(id=n, name="customer", tags=["a", "b"])),
    "delayed": lambda n: plain.using(delay=0.001).prepare(PAYLOAD),
    "unique": lambda n: plain.using(unique=str(n)).prepare(PAYLOAD),
    "10 groups": lambda n: plain.using(group=str(n % 10)).prepare(PAYLOAD),
    "limited": lambda n: plain.using(queue="limited").prepare(PAYLOAD),
    "100 queues": lambda n: plain.using(queue=f"q{n % 100}").prepare(PAYLOAD),
    "batch handler": lambda n: batched.prepare(PAYLOAD),
}


def _fill_and_drain(kind: str, jobs: int, label: str) -> Iterator[Figure]:
    seconds = timed(lambda: app.enqueue_many(map(KINDS[kind], range(jobs))))
    yield Figure(f"{label}, enqueue", jobs / seconds, "jobs/s")
    names = app.bus.queue_names()
    worker = echomq.Worker(app, names, concurrency=100)
    seconds = timed(lambda: worker.run(burst=True))
    expect("the count of jobs", sum(app.queue(name).counts().completed for name in names), jobs)
    yield Figure(f"{label}, drain", jobs / seconds, "jobs/s")


@scenario
def kinds_of_job(server: Server) -> Iterator[Figure]:
    """The worker is in this process, and its start is counted."""
    with using(app, server.url):
        for kind in KINDS:
            for jobs in (5_000, 50_000):
                server.call("FLUSHALL", "SYNC")
                if kind == "limited":
                    app.queue("limited").limit(concurrency=100, rate="1000000/s")
                yield from _fill_and_drain(kind, jobs, f"{kind} x {jobs:,}")


@scenario
def producer_threads(server: Server) -> Iterator[Figure]:
    with using(app, server.url), ThreadPoolExecutor(16) as pool:
        seconds = timed(lambda: [*pool.map(_enqueue_in_turn, [2000] * 16)])
        expect("the count of jobs", app.queue().counts().pending, 32_000)
    yield Figure("16 threads", 32_000 / seconds, "jobs/s")


def _enqueue_in_turn(jobs: int) -> None:
    for _ in range(jobs):
        plain.enqueue(PAYLOAD)


@scenario
def network_delay(server: Server) -> Iterator[Figure]:
    """A proxy in this process adds the delay, and takes its share of the CPU."""

    async def call(jobs: int) -> None:
        for _ in range(jobs):
            await plain.aenqueue(PAYLOAD)

    async def call_at_once() -> None:
        await asyncio.gather(*(call(200) for _ in range(100)))

    with Proxy(server, delay=0.001) as proxy, using(app, proxy.url):
        yield from _fill_and_drain("plain", 50_000, "1 ms")
        seconds = timed(lambda: asyncio.run(call_at_once()))
        expect("the count of jobs", app.queue().counts().pending, 20_000)
    yield Figure("1 ms, 100 callers", 20_000 / seconds, "jobs/s")


@scenario
def raw_queue(server: Server) -> Iterator[Figure]:
    with echomq.connect(server.url) as bus:
        queue, payloads = bus.queue(), [PAYLOAD.encode()] * 100_000
        yield Figure(
            "enqueue_many", 100_000 / timed(lambda: queue.enqueue_many(payloads)), "jobs/s"
        )
        jobs: list[echomq.Job] = []
        seconds = timed(lambda: jobs.extend(queue.claim_many(100_000, lease=600)))
        expect("the count of jobs", len(jobs), 100_000)
        yield Figure("claim_many", 100_000 / seconds, "jobs/s")
        seconds = timed(lambda: [queue.complete(job.id, job.attempts) for job in jobs[:5000]])
        expect("the count of jobs", queue.counts().completed, 5000)
        yield Figure("complete, one at a time", 5000 / seconds, "jobs/s")


@scenario
def in_memory(server: Server) -> Iterator[Figure]:
    for jobs in (100_000, 1_000_000):
        app.use("memory://")
        yield from _fill_and_drain("plain", jobs, f"memory:// x {jobs:,}")
    app.use(None)
