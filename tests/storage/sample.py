"""An app, and a store that it has left with one of everything.

The committed fixtures name these tasks, classes and values, so those must not change.
"""

import enum
from dataclasses import dataclass
from datetime import UTC, date, datetime, time, timedelta, timezone
from decimal import Decimal
from pathlib import Path, PurePosixPath, PureWindowsPath
from typing import NamedTuple
from uuid import UUID
from zoneinfo import ZoneInfo

import msgpack
import pydantic

import echomq
from echomq import current, model
from echomq.model.job import SECOND
from echomq.testing import FakeClock

WRITTEN_AT = datetime(2030, 1, 1, tzinfo=UTC)
QUEUES = ["main", "leaves", "children", "limited", "calls"]
LARGE = "large " * 200
UPLOADED = "stowed " * 2400  # This text and the jobs' labels are fixed by the fixture.
OWN_ID = "JOB0NbAb1xcFCy"
HOUR = 3600


class Colour(enum.Enum):
    RED = "red"


@dataclass
class Point:
    x: int


class Pair(NamedTuple):
    left: int
    right: str


class User(pydantic.BaseModel):
    name: str


VALUES = [
    *(None, True, -1, 1.5, "é", b"\xff", [1], {1: 2}),
    *((1, 2), {1}, frozenset({1}), 2**70, "\ud800", bytearray(b"a"), Decimal("1.10")),
    *(UUID(int=1), date(2030, 1, 2), time(3, 4), timedelta(1, 2, 3), datetime(2030, 1, 2)),
    datetime(2030, 10, 27, 2, 30, tzinfo=ZoneInfo("Europe/Berlin"), fold=1),
    datetime(2030, 1, 2, tzinfo=timezone(timedelta(hours=2))),
    *(Path("a/b"), PurePosixPath("a/b"), PureWindowsPath("a/b"), 1 + 2j, range(1, 9, 2)),
    *(Colour.RED, Point(1), Pair(1, "a"), User(name="a")),
]


class Sample:
    """`log` has what the handlers did, in order."""

    def __init__(self, url, clock):
        self.app = app = echomq.App(url, clock=clock)
        self.log = log = []
        task = app.task(queue="main", keep=1000 * HOUR)
        for cls in (Colour, Point, Pair, User):
            app.register(cls)
        app.limit("limited", concurrency=3, rate="100/s")
        app.limit_groups("limited", ordered=True)
        self.api = app.limiter("api", concurrency=1, rate=["100/s", "1000/h"])
        self.tenant = app.limiter("tenant", concurrency=1)

        def echo(value):
            log.append(value)
            return value

        def approve():
            return [current().step("draft", echo, "drafted"), current().wait_for("go", 100 * HOUR)]

        def nap():
            current().sleep("nap", HOUR)
            return "rested"

        def parent():
            return current().gather("all", [self.echo.using(queue="children").prepare("child")])

        def headers():
            return dict(current().headers)

        self.echo, self.approve, self.nap, self.parent, self.headers = (
            task(_named(function)) for function in (echo, approve, nap, parent, headers)
        )
        app.declare(echomq.Recurring("nightly", self.echo.prepare("nightly"), cron="0 2 * * *"))

    def work(self, *queues):
        echomq.Worker(self.app, queues or QUEUES, concurrency=1).run(burst=True)


def _named(function):
    function.__module__, function.__qualname__ = "sample", function.__name__
    return function


def populate(url: str) -> dict[str, list[str]]:
    """Gives each job's queue and id, by a label."""
    clock = FakeClock(WRITTEN_AT)
    sample = Sample(url, clock)
    with sample.app:
        _give_back(sample.app.queue("main"))
        handles = _run_by_a_worker(sample) | _ended_by_hand(sample) | _waiting(sample)
        handles |= _limited(sample) | _flows(sample, clock) | _with_named_limiters(sample)
        backend = sample.app.bus.backend
        backend.run("main", model.Watch([handles["typed"].id]))
        version = sample.app.version("main")
        backend.run("main", model.Heartbeat("worker", SECOND, msgpack.packb({}), *version))
        return {label: [handle.status().queue, handle.id] for label, handle in handles.items()}


def _give_back(queue):
    queue.enqueue(b"given back")
    job = queue.claim()
    nack = model.Nack(job.id, job.attempts, model.NackKind.RELEASE, waited=0)
    queue.backend.run(queue.name, model.Exchange(nacks=[nack]))
    queue.backend.run(queue.name, model.Remove([job.id]))


def _run_by_a_worker(sample):
    sample.app.schedule(echomq.Recurring("hourly", sample.echo.prepare("hourly"), every=HOUR))
    handles = {
        "completed": sample.echo.enqueue("completed"),
        "large result": sample.echo.enqueue(LARGE),
        "awaiting": sample.approve.enqueue(),
        "asleep": sample.nap.enqueue(),
        "parent": sample.parent.enqueue(),
    }
    sample.work("main", "limited")
    return handles


def _ended_by_hand(sample):
    """A worker's tracebacks would hold this machine's paths."""
    queue, handles = sample.app.queue("main"), {}
    failed_run = sample.app.run_schedule("hourly", queue="main")
    queue.fail(failed_run.id, queue.claim(lease=60).attempts, "ValueError: bad")
    queue.remove(failed_run.id)
    for label in ("dead", "retrying", "active", "cancelling"):
        handles[label] = sample.echo.enqueue(label)
        assert queue.claim(lease=60).id == handles[label].id
    queue.fail(handles["dead"].id, 1, "ValueError: bad", traceback="its traceback")
    queue.fail(handles["retrying"].id, 1, "OSError: busy", retry_in=60, traceback=LARGE)
    queue.progress(handles["active"].id, 1, sample.app.codec.encode({"done": 3}))
    handles["cancelled"] = sample.echo.enqueue("cancelled")
    handles["cancelled"].cancel()
    handles["cancelling"].cancel()
    return handles


def _waiting(sample):
    options = {
        "urgent": {"priority": 9, "tags": {"customer": "acme"}},
        "delayed": {"delay": 60},
        "expiring": {"delay": 120, "expires": 60},
        "unique": {"unique": "unique"},
        "throttled": {"unique": "throttled", "throttle": 60},
        "debounced": {"unique": "debounced", "debounce": 60},
        "own id": {"id": OWN_ID},
    }
    handles = {label: sample.echo.using(**given).enqueue(label) for label, given in options.items()}
    as_json = sample.app.queue("main").enqueue(b'["sample.echo",["json"],{}]', keep=1000 * HOUR)
    handles |= {
        "json": sample.app.handle(as_json.id),
        "typed": sample.echo.enqueue(VALUES),
        "large payload": sample.echo.enqueue(LARGE),
        "stowed payload": sample.echo.enqueue(UPLOADED),
        "headers": sample.headers.using(headers={"trace": "1"}).enqueue(),
        "signalled": sample.approve.enqueue(),
    }
    handles["signalled"].signal("go", "early")
    return handles


def _limited(sample):
    queue = sample.app.queue("limited")
    queue.group("acme").limit(rate="5/min")
    queue.group("paused").pause()
    queue.group("free").limit(weight=3, max_pending=10)

    def enqueue(label, group, **options):
        return {label: sample.echo.using(queue="limited", group=group, **options).enqueue(label)}

    handles = enqueue("first in line", "acme", cost=2)
    assert queue.claim(lease=60)
    handles |= enqueue("second in line", "acme") | enqueue("third in line", "acme", priority=5)
    return handles | enqueue("paused", "paused") | enqueue("free", "free")


def _with_named_limiters(sample):
    """A worker has died with the places of `api` and of one tenant, so others are refused."""
    app, api, tenant = sample.app, sample.api, sample.tenant
    queue = app.queue("calls")
    queue.limit(max_pending=100)
    queue.limit_groups(max_pending=50)

    def enqueue(label, *limits, **options):
        return {label: sample.echo.using(queue="calls", limits=limits, **options).enqueue(label)}

    handles = enqueue("charged", api.using(cost=5))
    sample.work("calls")
    tenant.using(key="large").limit(concurrency=5)
    tenant.using(key="held").hold(60)
    asks = [model.Ask([id], [[2]], 1, 0, id, id) for id in ("api", "tenant acme")]
    app.bus.backend.run(model.LIMITERS, model.Take("lost", 1, 60 * SECOND, "calls", asks=asks))
    queue.group("held").hold(60)
    handles |= enqueue("in a closed shape", api.using(cost=2))
    handles |= enqueue("asleep for its key", tenant.using(key="acme"))
    handles |= enqueue("asleep for its group", tenant.using(key="large"), group="held")
    sample.work("calls")
    call = sample.echo.using(queue="calls", limits=api).prepare("limited hourly")
    app.schedule(echomq.Recurring("hourly", call, every=HOUR))
    handles |= enqueue("awake", api, tenant.using(key="large"), group="acme")
    return handles | enqueue("needs later", api, delay=60)


def _flows(sample, clock):
    """One with a message that is not yet delivered, and one whose producer died halfway."""
    backend, leaves = sample.app.bus.backend, sample.app.queue("leaves")
    on_leaves = sample.echo.using(queue="leaves")
    brief = on_leaves.using(keep=1)
    brief.prepare(brief.prepare("trimmed").output).enqueue()
    sample.work("leaves")
    done, pending = on_leaves.prepare("done"), on_leaves.prepare("pending")
    root = sample.echo.prepare([done.output, pending.output]).enqueue()
    leaf = leaves.claim()
    clock.advance(2)  # So that this exchange trims the brief flow, which leaves walks to take.
    result = sample.app.codec.encode("done")
    backend.run("leaves", model.Exchange(completions=[(leaf.id, leaf.attempts, result)]))

    write = model.Write("-row", model.Member(root.id, model.Options(), None))
    backend.run("main", model.WriteOnce(0, [write]))
    backend.run("main", model.Forget([write.key]))

    gate, orphan = backend.run("main", model.Mint(2))
    now = backend.run("main", model.Gate(gate, [model.Page("main", (orphan,))], 60 * SECOND))
    call = sample.echo.prepare("never admitted")
    member = model.Member(orphan, call.options, call.payload, (), (), False)
    backend.run("main", model.Stage("main", now + SECOND, [member]))
    return {"flow": root, "half-written": sample.app.handle(orphan)}
