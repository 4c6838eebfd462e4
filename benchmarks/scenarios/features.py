"""One feature at a time, at two sizes, to show any cost that grows faster than its work."""

import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from decimal import Decimal
from typing import Any

from opentelemetry.sdk.trace import TracerProvider

import echomq
from benchmarks.child.settings import PAYLOAD
from benchmarks.figures import Figure
from benchmarks.scenarios import scenario
from benchmarks.scenarios.support import drain, expect, timed, using, worker
from tools.servers import Server
from tools.waiting import wait_until

SIZES = 2_000, 20_000
BACKLOG = 200_000

app = echomq.App()


@dataclass
class Line:
    sku: str
    price: Decimal


@dataclass
class Invoice:
    number: int
    lines: list[Line]


async def nothing(payload: str) -> None: ...


plain = app.task(nothing, name="plain", keep=0)
tagged = app.task(nothing, name="tagged", tags=lambda payload: {"customer": payload[:3]})


@app.task(keep=0)
async def nested(invoice: Invoice) -> None: ...


@app.task
async def large(size: int) -> bytes:
    return bytes(size)


def _both_sizes(
    server: Server, on: echomq.App, label: str, prepare: Callable[[int], echomq.Call[Any]]
) -> Iterator[Figure]:
    with using(on, server.url):
        on.enqueue_many(map(prepare, range(100)))
        drain(on, 100)  # So that the scripts are loaded.
        for jobs in SIZES:
            server.call("FLUSHALL", "SYNC")
            seconds = timed(on.enqueue_many, map(prepare, range(jobs)))
            yield Figure(f"{label} x {jobs:,}, enqueue", jobs / seconds, "jobs/s")
            yield Figure(f"{label} x {jobs:,}, drain", jobs / drain(on, jobs), "jobs/s")


@scenario
def features(server: Server) -> Iterator[Figure]:
    """The worker is in this process, and its start is counted."""
    from echomq import otel, sentry  # An earlier commit may lack them.

    lines = [Line(f"item-{n}", Decimal(n)) for n in range(20)]
    kinds: dict[str, Callable[[int], echomq.Call[Any]]] = {
        "plain": lambda n: plain.prepare(PAYLOAD),
        "20 nested dataclasses": lambda n: nested.prepare(Invoice(n, lines)),
        "a 10 KB result": lambda n: large.prepare(10_000),
        "a tag": lambda n: tagged.prepare(f"{n % 1000:03}{PAYLOAD}"),
    }
    for label, prepare in kinds.items():
        yield from _both_sizes(server, app, label, prepare)

    traced, reported = echomq.App(), echomq.App()
    otel.instrument(traced, tracer_provider=TracerProvider())  # It records, and exports nothing.
    sentry.instrument(reported)  # No job dies, so it needs no client.
    for label, each in (("OpenTelemetry", traced), ("Sentry", reported)):
        prepare_one = each.task(nothing, keep=0).prepare
        yield from _both_sizes(server, each, label, lambda n, p=prepare_one: p(PAYLOAD))


@scenario
def worker_processes(server: Server) -> Iterator[Figure]:
    """From resuming a paused queue until it is empty. The processes share the server's cores."""
    with using(app, server.url):
        queue = app.queue()
        for count in (1, 2):
            server.call("FLUSHALL", "SYNC")
            queue.pause()
            app.enqueue_many([plain.prepare(PAYLOAD)] * BACKLOG)
            with worker(__name__, server.url, "--processes", count, "--concurrency", 100):
                time.sleep(1)  # For the last of them to be up.
                began = time.perf_counter()
                queue.resume()
                wait_until(lambda: not any(queue.counts()[:2]), "the queue to drain", 60)
                seconds = time.perf_counter() - began
            expect("the count of jobs", queue.counts().completed, BACKLOG)
            yield Figure(f"--processes {count}", BACKLOG / seconds, "jobs/s")
