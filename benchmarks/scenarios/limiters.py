"""Named limiters: how closely they hold a rate, and what waiting and taking cost."""

import asyncio
import random
import statistics
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import ExitStack
from functools import partial
from itertools import pairwise
from typing import Any

import psutil

import echomq
from benchmarks.child.settings import PAYLOAD
from benchmarks.figures import Figure
from benchmarks.scenarios import scenario
from benchmarks.scenarios.support import (
    busiest_second,
    cpu_seconds,
    drain,
    expect,
    interleaved,
    timed,
    using,
    worker,
)
from tools.servers import Server
from tools.topologies import Cluster
from tools.waiting import wait_until

RATE = 1000
PACED = 2000  # For each queue.
BACKLOG = 100_000
WATCHED = 10  # Seconds.
URGENT = 20
DRAINED = 20_000
HANDED_OVER = 500  # For each queue.
ACQUIRES = 1000
QUEUES = ("a", "b", "c")  # One on each node of a cluster.

app = echomq.App()
fast = app.limiter("fast", rate=f"{RATE}/s")
slow = app.limiter("slow", rate="10/s")
single = app.limiter("single", concurrency=1)
ample_rate = app.limiter("ample-rate", rate="100000000/s")
ample_places = app.limiter("ample-places", concurrency=100_000)
ample = app.limiter("ample", rate="100000000/s", concurrency=100_000)


@app.task(keep=0)
async def nothing(payload: str) -> None: ...


@app.task
async def span(seconds: float = 0) -> tuple[float, float]:
    began = time.monotonic()
    if seconds:
        await asyncio.sleep(seconds)
    return began, time.monotonic()


def _start_workers(stack: ExitStack, url: str) -> list[psutil.Process]:
    arguments = ["--concurrency", 100, *(f"--queue={queue}" for queue in QUEUES)]
    workers = (stack.enter_context(worker(__name__, url, *arguments)) for _ in range(4))
    return [psutil.Process(each.pid) for each in workers]


def _run_together(
    limiter: echomq.Limiter, queues: tuple[str, ...], jobs: int, seconds: float = 0
) -> list[tuple[float, float, str]]:
    """The start, end and queue of each job, in the order of their starts."""
    limiter.pause()
    calls = [span.using(queue=queue, limits=limiter).prepare(seconds) for queue in queues] * jobs
    handles = app.enqueue_many(calls)
    limiter.resume()

    def is_over() -> bool:
        time.sleep(0.5)  # Watching each job would take CPU.
        return not any(any(app.queue(queue).counts()[:2]) for queue in queues)

    wait_until(is_over, "the queues to drain", 120)
    spans = echomq.gather(handles, 60)
    return sorted((*times, call.queue) for times, call in zip(spans, calls, strict=True))


def _while_all_wait(runs: list[tuple[float, float, str]]) -> list[tuple[float, float, str]]:
    """Those until the first queue ran out of jobs."""
    last_of_each = {queue: place for place, (_, _, queue) in enumerate(runs)}
    return runs[: min(last_of_each.values()) + 1]


@scenario
def limiter_rate(server: Server) -> Iterator[Figure]:
    """Four workers and three queues on a cluster, by the times at which handlers start."""
    with Cluster() as nodes, using(app, nodes.url), ExitStack() as stack:
        owners = {nodes.owner(nodes.slot_of(queue)).port for queue in QUEUES}
        expect("the count of nodes with a queue", len(owners), len(QUEUES))
        _start_workers(stack, nodes.url)
        for label, seconds in (("no-op", 0), ("50 ms", 0.05)):
            runs = _run_together(fast, QUEUES, PACED, seconds)
            starts = [start for start, _, _ in runs]
            yield Figure(f"{label}, most in any second", busiest_second(starts), "jobs")
            # From each start to the one a full budget later, so the first burst flatters nothing.
            gaps = (later - start for start, later in zip(starts, starts[RATE:], strict=False))
            yield Figure(f"{label}, share of the rate", 100 / statistics.mean(gaps), "%")
            turns = Counter(queue for _, _, queue in _while_all_wait(runs))
            for queue in QUEUES:
                share = 100 * turns[queue] / turns.total()
                yield Figure(f"{label}, share of queue {queue}", share, "%")


@scenario
def limiter_backlog(server: Server) -> Iterator[Figure]:
    """Four workers, with the waiting jobs spread over three queues."""
    with using(app, server.url), ExitStack() as stack:
        calls = [nothing.using(queue=queue, limits=slow).prepare(PAYLOAD) for queue in QUEUES]
        app.enqueue_many(calls[n % len(calls)] for n in range(BACKLOG))
        processes = [psutil.Process(server.pid), *_start_workers(stack, server.url)]
        time.sleep(2)
        before = _completed()
        used = cpu_seconds(processes)
        time.sleep(WATCHED)
        share = (cpu_seconds(processes) - used) / WATCHED
        yield Figure("CPU of the server and workers", share * 100, "% of a core")
        yield Figure("pace meanwhile", (_completed() - before) / WATCHED, "jobs/s")

        rng = random.Random(0)
        kinds = {"that needs the limiter": [slow], "that needs none": []}
        sent: dict[str, list[tuple[float, echomq.Handle[Any]]]] = {kind: [] for kind in kinds}
        for _ in range(URGENT):
            for kind, limits in kinds.items():
                time.sleep(rng.uniform(0, 0.5))
                urgent = span.using(queue=rng.choice(QUEUES), priority=10, limits=limits)
                sent[kind].append((time.monotonic(), urgent.enqueue()))
        for kind, each in sent.items():
            waits = [(handle.result(timeout=30)[0] - at) * 1e3 for at, handle in each]
            yield Figure(f"an urgent job {kind}, p50", statistics.median(waits), "ms")
            yield Figure(f"an urgent job {kind}, slowest", max(waits), "ms")


def _completed() -> int:
    return sum(app.queue(queue).counts().completed for queue in QUEUES)


@scenario
def limiter_drain(server: Server) -> Iterator[Figure]:
    """Under limiters that never bind. Each kind has a queue of its own."""
    tenants = [f"tenant {n}" for n in range(200)]
    kinds: dict[str, list[dict[str, Any]]] = {
        "plain": [{}],
        "a rate": [{"limits": ample_rate}],
        "a concurrency": [{"limits": ample_places}],
        "both": [{"limits": ample}],
        "two limiters": [{"limits": [ample_rate, ample_places]}],
        "varied costs": [{"limits": ample_rate.using(cost=n * 37 % 200 + 1)} for n in range(200)],
        "200 groups alone": [{"group": name} for name in tenants],
        "200 keys with groups": [{"group": n, "limits": ample.using(key=n)} for n in tenants],
    }

    def rate(queue: str, options: list[dict[str, Any]]) -> float:
        calls = [nothing.using(queue=queue, **each).prepare(PAYLOAD) for each in options]
        app.enqueue_many(calls * (DRAINED // len(calls)))
        return DRAINED / drain(app, DRAINED, queue)

    with using(app, server.url):
        rates = interleaved(
            {kind: partial(rate, kind.replace(" ", "-"), each) for kind, each in kinds.items()}
        )
    for kind, value in rates.items():
        yield Figure(kind, value, "jobs/s")
        if kind != "plain":
            yield Figure(f"{kind}, against plain", value / rates["plain"], "x")


@scenario
def limiter_latency(server: Server) -> Iterator[Figure]:
    """Two queues, each with a worker of its own, share one place. Then code outside a job."""
    with using(app, server.url):
        with ExitStack() as stack:
            for queue in QUEUES[:2]:
                stack.enter_context(worker(__name__, server.url, "--queue", queue))
            runs = [*pairwise(_while_all_wait(_run_together(single, QUEUES[:2], HANDED_OVER)))]
        expect("the count of overlaps", sum(b[0] < a[1] for a, b in runs), 0)
        gaps = [(b[0] - a[1]) * 1e3 for a, b in runs if a[2] != b[2]]
        yield Figure("hand-overs that go to the other queue", 100 * len(gaps) / len(runs), "%")
        yield Figure("such a hand-over, p50", statistics.median(gaps), "ms")
        p99 = statistics.quantiles(gaps, n=100, method="inclusive")[-1]
        yield Figure("such a hand-over, p99", p99, "ms")
        for label, limiter in (("a rate", ample_rate), ("a place, and its release", ample_places)):
            seconds = statistics.median(timed(_acquire, limiter) for _ in range(ACQUIRES))
            yield Figure(f"a lone acquire of {label}", seconds * 1e6, "µs")


def _acquire(limiter: echomq.Limiter) -> None:
    with limiter.acquire(timeout=5):
        pass
