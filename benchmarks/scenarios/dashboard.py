"""Every page of the dashboard over HTTP, with a million jobs or ECHOMQ_BENCH_JOBS."""

import html
import http.client
import os
import random
import re
import statistics
import time
from collections.abc import Iterator
from contextlib import closing
from urllib.parse import urlsplit

import msgpack

import echomq
from benchmarks.errors import BenchmarkError
from benchmarks.figures import Figure
from benchmarks.scenarios import scenario
from benchmarks.scenarios.support import expect
from echomq import model
from echomq.model.job import SECOND
from echomq.model.tuning import BATCH
from echomq.web import Site
from echomq.web.pages import PAGES
from tools.servers import Server

_JOBS = int(os.environ.get("ECHOMQ_BENCH_JOBS", 1_000_000))
_QUEUES = 20
_LOADS = 5
_MIXES = {
    "mixed": {"completed": 0.4, "dead": 0.15, "grouped": 0.25, "pending": 0.1, "scheduled": 0.1},
    "all dead": {"dead": 1.0},
}
_KEEPS = (86_400, 86_400, 86_400, 3600, 604_800)
_ERRORS = (
    "HTTPError: 503 Server Error: Service Unavailable for url: https://example.com/orders/{}",
    "HTTPError: 404 Client Error: Not Found for url: https://example.com/orders/{}",
    "LookupError: no customer 'user{}@example.com'",
    "KeyError: 'email'",
)
_NARROWED = (
    "/jobs?state=completed",
    "/jobs?state=dead",
    "/jobs?state=scheduled",
    "/jobs?state=all",
    "/jobs?state=completed&queue=queue0",
    "/jobs?state=completed&since=1h&until=2s",
    "/jobs?state=pending&since=1h&until=2s",
    "/jobs?state=dead&since=1h&until=2s",
    "/jobs?state=completed&task=nothing",
    "/jobs?state=pending&group=tenant7",
    "/jobs?state=dead&error=nothing",
    "/jobs?state=dead&kind=nothing",
    "/jobs?task=shop.task3",
    "/jobs?q=plan%3Dtrial",
    "/jobs?q=nothing",
)


def fill(bus: echomq.Bus, mix: dict[str, float], jobs: int = _JOBS) -> None:
    """Queue n has a share of 1 / (n + 1). There is one group for each ten jobs."""
    rng, weights = random.Random(0), [1 / (n + 1) for n in range(_QUEUES)]
    run, made = bus.backend.run, 0
    for state, share in mix.items():
        for _ in range(round(jobs * share / BATCH)):
            [queue] = rng.choices([f"queue{n}" for n in range(_QUEUES)], weights)
            numbers, made, task = range(made, made + BATCH), made + BATCH, rng.randrange(12)
            payloads = [
                msgpack.packb([f"shop.task{task}", [n, f"user{n}@example.com"], {}])
                for n in numbers
            ]
            options = model.Options(rng.choice(_KEEPS), tags=(("plan", "trial"),) * (task == 0))
            runs = [(options._replace(delay=3600 * SECOND * (state == "scheduled")), payloads)]
            if state == "grouped":
                runs = [
                    (options._replace(group=f"tenant{rng.randrange(jobs // 10)}"), [payload])
                    for payload in payloads
                ]
            run(queue, model.Enqueue(runs))
            if state in ("completed", "dead"):
                _end(bus, queue, state, f"shop.task{task}", numbers)


def _end(bus: echomq.Bus, queue: str, state: str, task: str, numbers: range) -> None:
    claimed = bus.backend.run(queue, model.Exchange(want=BATCH, lease=60 * SECOND)).jobs
    expect("the count of claimed jobs", len(claimed), BATCH)
    done = [(job.id, job.attempts, b"") for job in claimed if state == "completed"]
    errors = (_ERRORS[n % len(_ERRORS)].format(n) for n in numbers)
    nacks = [
        model.Nack(job.id, job.attempts, model.NackKind.DIE, 0, error)
        for job, error in zip(claimed, errors, strict=True)
        if state == "dead"
    ]
    bus.backend.run(queue, model.Exchange(done, nacks, tasks=[task] * BATCH))


class _Client:
    def __init__(self, url: str) -> None:
        self.connection = http.client.HTTPConnection(urlsplit(url).netloc, timeout=60)

    def load(self, path: str) -> tuple[str, float]:
        """The page, and the milliseconds that it took."""
        began = time.perf_counter()
        self.connection.request("GET", path)
        response = self.connection.getresponse()
        text = response.read().decode()
        if response.status == 303:
            text = self.load(response.headers["Location"])[0]
        else:
            expect(f"the status of {path}", response.status, 200)
        return text, (time.perf_counter() - began) * 1e3

    def time(self, name: str, path: str) -> Iterator[Figure]:
        first, *later = (self.load(path)[1] for _ in range(1 + _LOADS))
        yield Figure(f"{name}, first load", first, "ms")
        yield Figure(f"{name}, later loads", statistics.median(later), "ms")

    def follow(self, path: str, cursor: str, until: str) -> Iterator[float]:
        """The time of each step, as a page's script takes them."""
        more = ""
        for _ in range(_JOBS):
            text, took = self.load(path + more)
            yield took
            if re.search(until, text):
                return
            if not (found := re.search(cursor, text)):
                break
            more = f"&more={html.unescape(found[1])}"
        raise BenchmarkError(f"{path} never showed {until}")


@scenario
def dashboard(server: Server) -> Iterator[Figure]:
    for name, mix in _MIXES.items():
        server.call("FLUSHALL")
        with echomq.App(server.url) as app:
            fill(bus := app.bus, mix)
            report = app.task(lambda: None, name="shop.report", queue="queue0").prepare()
            app.schedule(*(echomq.Recurring(f"report{n}", report, every=3600) for n in range(200)))
            with Site(bus) as site, closing((client := _Client(site.url)).connection):
                for figure in _pages(client, bus.queue("queue0").jobs("dead")[0].id):
                    yield Figure(f"{name}: {figure.label}", figure.value, figure.unit)


def _pages(client: _Client, id: str) -> Iterator[Figure]:
    needs = {
        "/search": f"?q={id}",
        "/bulk": "?do=replay&state=dead",
        "/limits": "?queue=queue0",
        "/schedule": "?queue=queue0&name=report0",
    }
    for page in PAGES:
        yield from client.time(page, page.format(id=id) + needs.get(page, ""))
    for path in _NARROWED:
        yield from client.time(path, path)
    for state in ("pending", "completed", "dead"):
        text, _ = client.load(f"/jobs?state={state}")
        if found := re.search(r'rel="next" href="([^"]+)"', text):
            yield from client.time(f"the second page of {state} jobs", html.unescape(found[1]))
    steps = [*client.follow("/dead?", r"Counted (\d)", r"kinds of error")]
    yield Figure("the rest of the first count of dead jobs", sum(steps) / 1e3, "s")
    yield from client.time("/dead, once counted", "/dead")
    searches = {
        "a text search's first result": ("example.com", r"user\d+@example"),
        "a text search of every job": ("nothing", "search is complete"),
    }
    for name, (text, until) in searches.items():
        yield Figure(name, sum(client.follow(f"/jobs?q={text}", r'data-more="(.+?)"', until)), "ms")
