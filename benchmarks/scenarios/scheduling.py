"""Fairness, what groups and limits cost, punctuality, and many schedules."""

import statistics
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from datetime import UTC, datetime
from functools import partial

import echomq
from benchmarks.child.settings import PAYLOAD
from benchmarks.figures import Figure
from benchmarks.scenarios import scenario
from benchmarks.scenarios.support import (
    busiest_second,
    drain,
    expect,
    interleaved,
    slow_log,
    timed,
    using,
    worker,
)
from echomq.testing import FakeClock
from tools.servers import Server

BACKLOG = 100_000
GROUPS = 100_000
DRAINED = 50_000
DELAYED = 600
PACED = 600  # Whole seconds of work, since jobs start a hundred at a time.
SCHEDULES = 100_000

app = echomq.App()
started: list[str] = []


@app.task(keep=0, group=lambda tenant: tenant)
async def tenant_job(tenant: str) -> None:
    started.append(tenant)
    if len(started) == BACKLOG // 2:
        tenant_job.enqueue("newcomer")  # It blocks the loop, so nothing starts meanwhile.


@app.task(keep=0)
async def nothing(payload: str) -> None: ...


@app.task
async def start_time() -> float:
    return time.time()


@scenario
def fair_start(server: Server) -> Iterator[Figure]:
    """One small group is there when the worker starts. Another comes halfway through."""
    started.clear()
    with using(app, server.url):
        app.enqueue_many(tenant_job.prepare("big") for _ in range(BACKLOG))
        tenant_job.enqueue("small")
        drain(app, BACKLOG + 2)
    yield Figure("jobs started before a small group's first", started.index("small"), "jobs")
    ahead = started.index("newcomer") - BACKLOG // 2
    yield Figure("the same in mid-drain, with those already prefetched", ahead, "jobs")


@scenario
def claim_among_groups(server: Server) -> Iterator[Figure]:
    """Each group runs one job at a time. Of the many, nine in ten are at that limit."""
    claims, rounds = GROUPS // 1000, 5
    with echomq.connect(server.url) as bus:
        few, many = bus.queue("few"), bus.queue("many")
        sizes = (few, 10, claims * rounds), (many, GROUPS, 2)
        for queue, groups, jobs in sizes:
            queue.limit_groups(concurrency=1)
            calls = (nothing.using(queue=queue.name, group=str(n)) for n in range(groups))
            with using(app, server.url):
                app.enqueue_many(c for call in calls for c in [call.prepare(PAYLOAD)] * jobs)
        held = GROUPS * 9 // 10
        expect("the count of groups at their limit", len(many.claim_many(held, lease=3600)), held)
        rivals = {queue.name: partial(_claim_cost, queue, claims) for queue in (few, many)}
        costs = interleaved(rivals, rounds)
    yield Figure("10 groups", costs["few"], "µs a job")
    yield Figure(f"{GROUPS:,} groups", costs["many"], "µs a job")
    yield Figure("many against few", costs["many"] / costs["few"], "x")


def _claim_cost(queue: echomq.Queue, claims: int) -> float:
    seconds = 0.0
    for _ in range(claims):
        began = time.perf_counter()
        jobs = queue.claim_many(10)
        seconds += time.perf_counter() - began
        expect("the size of a claim", len(jobs), 10)
        for job in jobs:
            queue.complete(job.id, job.attempts)
    return seconds / (claims * 10) * 1e6


@scenario
def drain_groups(server: Server) -> Iterator[Figure]:
    """Also ungrouped jobs on a queue that has paused groups, unique keys and schedules."""

    def rate(queue: str, group: Callable[[int], str | None]) -> float:
        calls = [nothing.using(queue=queue, group=group(n)).prepare(PAYLOAD) for n in range(1000)]
        app.enqueue_many(calls * (DRAINED // 1000))
        return DRAINED / drain(app, DRAINED, queue)

    with using(app, server.url):
        _use_every_feature("beside")
        rates = interleaved(
            {
                "ungrouped": partial(rate, "plain", lambda n: None),
                "1,000 groups": partial(rate, "grouped", str),
                "ungrouped, beside groups and schedules": partial(rate, "beside", lambda n: None),
            }
        )
    for label, value in rates.items():
        yield Figure(label, value, "jobs/s")
        if label != "ungrouped":
            yield Figure(f"{label}, against ungrouped", value / rates["ungrouped"], "x")


def _use_every_feature(queue: str) -> None:
    app.queue(queue).limit_groups(concurrency=1, rate="10/s")
    for name in map(str, range(1000)):
        app.queue(queue).group(name).pause()
        call = nothing.using(queue=queue, group=name, unique=name).prepare(PAYLOAD)
        call.enqueue()
        app.schedule(echomq.Recurring(name, call, every=86_400))
    drain(app, 0, queue)


@scenario
def punctuality(server: Server) -> Iterator[Figure]:
    """How late delayed jobs start on an idle worker. Below zero would be early."""
    with using(app, server.url), worker(__name__, server.url):
        first = time.time() + 0.5
        times = [datetime.fromtimestamp(first + n * 0.0073, UTC) for n in range(DELAYED)]
        handles = app.enqueue_many(start_time.using(at=at).prepare() for at in times)
        time.sleep(times[-1].timestamp() - time.time())  # Watching them would take CPU.
        starts = echomq.gather(handles, 30)
    late = [(start - at.timestamp()) * 1e3 for start, at in zip(starts, times, strict=True)]
    yield Figure("least", min(late), "ms")
    yield Figure("p50", statistics.median(late), "ms")
    yield Figure("p99", statistics.quantiles(late, n=100, method="inclusive")[-1], "ms")


@scenario
def rate_limit(server: Server) -> Iterator[Figure]:
    """Four workers under 100/s, by the times at which handlers start."""
    with using(app, server.url), ExitStack() as stack:
        app.queue().limit(rate="100/s")
        for _ in range(4):
            stack.enter_context(worker(__name__, server.url))
        starts = sorted(echomq.gather(app.enqueue_many([start_time.prepare()] * PACED), 60))
    yield Figure("most in any second", busiest_second(starts), "jobs")
    # The first hundred go at once, and counting them would flatter the pace.
    yield Figure("pace", (PACED - 100) / (starts[-1] - starts[99]), "jobs/s")


@scenario
def tenant_schedules(server: Server) -> Iterator[Figure]:
    """A nightly schedule for each tenant, all due at once."""
    clock = FakeClock(datetime(2030, 1, 1, tzinfo=UTC))

    def nightly(tenant: str) -> echomq.Recurring:
        call = nothing.prepare(tenant)
        return echomq.Recurring(tenant, call, cron="0 2 * * *", tz="Europe/Berlin")

    with using(app, server.url, clock=clock), slow_log(server) as longest:
        empty = server.info("memory")["used_memory"]
        seconds = timed(lambda: app.schedule(*(nightly(f"t{n}") for n in range(SCHEDULES))))
        yield Figure("saving", SCHEDULES / seconds, "schedules/s")
        yield Figure("working out first ticks", SCHEDULES / drain(app, 0), "schedules/s")
        scripts = longest()
        used = server.info("memory")["used_memory"] - empty
        yield Figure("memory", used / SCHEDULES, "bytes each")
        clock.advance(3600)
        yield Figure("firing and running", SCHEDULES / drain(app, SCHEDULES), "ticks/s")
        yield Figure("longest script", max(scripts, longest()), "ms")
