"""Wide flows, long flows and steps. The `fan-in` workload has Celery's chord beside ours."""

import statistics
import time
from collections.abc import Iterator
from functools import partial

import echomq
from benchmarks.child.settings import PAYLOAD
from benchmarks.figures import Figure
from benchmarks.scenarios import scenario
from benchmarks.scenarios.support import drain, expect, interleaved, slow_log, timed, using, worker
from tools.servers import Server

WIDTHS = (10_000, 100_000)
LINKS = 1000
STEPS = 500

app = echomq.App()
last_part_at = 0.0


@app.task(keep=0)
async def part(payload: str) -> int:
    global last_part_at
    last_part_at = time.perf_counter()
    return 1


@app.task(keep=1)
async def total(parts: list[int], wanted: int) -> None:
    expect("the sum of the parts", sum(parts), wanted)


@app.task(keep=1)
async def spread(width: int) -> None:
    parts = await echomq.current().agather("parts", (part.prepare(PAYLOAD) for _ in range(width)))
    await total(parts, width)


@app.task
async def increment(value: int) -> int:
    return value + 1


@app.task(keep=0)
async def stepping(steps: int) -> None:
    for n in range(steps):
        await echomq.current().astep(str(n), abs, n)


def _rate_of_parts(width: int, others: int) -> float:
    began = time.perf_counter()
    drain(app, width + others)
    return width / (last_part_at - began)


def _enqueue_fan_in(width: int) -> None:
    total.enqueue([part.prepare(PAYLOAD).output for _ in range(width)], width)


def _fan_in(server: Server, width: int) -> Iterator[Figure]:
    def plain() -> float:
        app.enqueue_many(part.prepare(PAYLOAD) for _ in range(width))
        return _rate_of_parts(width, 0)

    def linked() -> float:
        _enqueue_fan_in(width)
        return _rate_of_parts(width, 1)

    rates = interleaved({"plain": plain, "linked": linked})
    yield Figure(f"{width:,}, plain drain", rates["plain"], "jobs/s")
    yield Figure(f"{width:,}, drain of the children", rates["linked"], "jobs/s")
    yield Figure(f"{width:,}, children against plain", rates["linked"] / rates["plain"], "x")
    ways = {"flow": _enqueue_fan_in, "gather": spread.enqueue}
    for way, enqueue in ways.items():
        with slow_log(server) as longest:
            seconds = timed(enqueue, width) + drain(app, width + 1)
            yield Figure(f"{width:,} as a {way}, enqueue to clean-up", seconds, "s")
            yield Figure(f"{width:,} as a {way}, longest script", longest(), "ms")


@scenario
def wide_flows(server: Server) -> Iterator[Figure]:
    with using(app, server.url):
        for width in WIDTHS:
            yield from _fan_in(server, width)


def _per_link(*queues: str) -> float:
    app.queue(queues[0]).pause()
    call = increment.using(queue=queues[0]).prepare(0)
    for n in range(1, LINKS):
        call = increment.using(queue=queues[n % len(queues)]).prepare(call.output)
    handle = call.enqueue()
    began = time.perf_counter()
    app.queue(queues[0]).resume()
    expect("the end of the chain", handle.result(60), LINKS)
    return (time.perf_counter() - began) / LINKS * 1e3


@scenario
def chain(server: Server) -> Iterator[Figure]:
    """Each link takes the result of the one before."""
    rivals = {"one queue": partial(_per_link, "a"), "two queues": partial(_per_link, "a", "b")}
    with using(app, server.url), worker(__name__, server.url, "--queue=a", "--queue=b"):
        for label, milliseconds in interleaved(rivals).items():
            yield Figure(label, milliseconds, "ms a link")


def _step_rate() -> float:
    stepping.enqueue(STEPS)
    return STEPS / drain(app, 1)


@scenario
def one_job_steps(server: Server) -> Iterator[Figure]:
    """Each step waits for the one before. The `steps` workload has many jobs at once."""
    with using(app, server.url):
        yield Figure(
            "steps of one job", statistics.median(_step_rate() for _ in range(3)), "steps/s"
        )
