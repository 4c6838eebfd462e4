"""Each call of a worker that can fail does so in turn. Its jobs finish, there or elsewhere."""

import asyncio
import contextlib
import functools
import logging
import multiprocessing.process
import os
import random
import sys
import threading
from collections import Counter, defaultdict
from concurrent.futures import ThreadPoolExecutor

import pytest
import sqlalchemy as sa

from echomq import App, OutcomeUnknown, Unavailable, Worker, current, gather, model
from echomq.backends.valkey.connector import Connector
from echomq.model import NackKind
from echomq.queue import Bus
from echomq.sqlalchemy import Outbox
from echomq.worker import fetcher, runtime, timeouts
from echomq.worker.executors import series, threads
from echomq.worker.runtime import Host
from tests.flows.world import Tap
from tests.outbox.support import leave, rows_in
from tests.support import PATIENCE, working
from tools.waiting import wait_until

SEED = int(os.environ.get("ECHOMQ_TEST_SEED", 13))
LEASE = 0.5
ENDS = "given back", "exited"

THREADS = ["runtime", "timeouts", "leases", "fetcher", "heartbeat", "waiter", "job", "stuck"]
THREADS += ["scheduler", "relay", "proxy", "permits"]
COMMANDS = ["Apps", "Heartbeat", "Exchange", "Extend", "Schedules", "Fire", "Relay", "Deliver"]
COMMANDS += ["Prioritize", "Stats", "Reschedule", "Get", "Links", "Enqueue", "wait"]
COMMANDS += ["Watch", "Queues", "WorkerNames", "Take", "SaveProgress", "SaveRecords"]
CALLBACKS = ["startup", "shutdown", "before a job", "after a job", "backoff", "retry_on", "logging"]

# At least how often the work gets to a site. The seed picks which of those calls fails.
CALLED = {"send Exchange": 10, "reply Exchange": 10, "before a job": 9, "after a job": 7}
CALLED |= {"logging": 3, "thread job": 2, "thread proxy": 2, "send Apps": 2, "reply Apps": 2}
CALLED |= {"send Take": 3, "reply Take": 3}

CASES = [
    *((f"thread {name}", RuntimeError, False) for name in THREADS),
    *((f"thread {name}", RuntimeError, True) for name in ("job", "proxy")),
    *(("process", OSError, lasts) for lasts in (False, True)),
    ("side channel", OSError, False),
    *((f"send {name}", error, False) for name in COMMANDS for error in (Unavailable, MemoryError)),
    *((f"reply {name}", OutcomeUnknown, False) for name in COMMANDS),
    ("send Exchange", MemoryError, True),
    *((name, ValueError, False) for name in CALLBACKS),
    *((name, SystemExit, False) for name in ("before a job", "backoff", "logging")),
]


class Fault:
    """After `skip` calls that work, the next at `site` fails; if it `lasts`, so do the rest."""

    def __init__(self, site=None, error=None, lasts=False, skip=0):
        self.site, self.error, self.lasts, self.skip = site, error, lasts, skip
        self.calls, self._lock = Counter(), threading.Lock()
        self._pid = os.getpid()

    def __call__(self, site):
        if os.getpid() != self._pid:  # A fork may have copied the lock while it was held.
            return
        with self._lock:
            self.calls[site] += 1
            past = self.calls[site] - self.skip
        if site == self.site and (past == 1 or (past > 1 and self.lasts)):
            raise self.error(f"injected at {site}")

    @property
    def has_fired(self):
        return self.calls[self.site] > self.skip


class FaultyConnector(Connector):
    def __init__(self, url, fault, history):
        super().__init__(url)
        self._fault, self._history = fault, history

    async def send(self, style, queue, command, fail_fast=False):
        name = type(command).__name__
        self._fault(f"send {name}")
        reply = await super().send(style, queue, command, fail_fast)
        if isinstance(command, model.Extend):
            for lease, verdict in zip(command.leases, reply, strict=True):
                if verdict is model.Verdict.OK:
                    self._history[tuple(lease)].append("renewed")
        self._fault(f"reply {name}")
        return reply

    async def send_request(self, style, queue, command, request):
        name = type(command).__name__
        self._fault(f"send {name}")
        reply = await super().send_request(style, queue, command, request)
        self._fault(f"reply {name}")
        return reply

    def waiter(self):
        waiter = super().waiter()

        def wait(queues, timeout, wait=waiter.wait):
            self._fault("send wait")
            queue = wait(queues, min(timeout, 0.2))
            self._fault("reply wait")
            return queue

        waiter.wait = wait
        return waiter


def shop(url, fault, history):
    """An app whose jobs take a worker through all of its parts, and a function that sends them."""
    app, patient = App(), {"retries": 1000, "backoff": 0.05}
    task = functools.partial(app.task, **patient)
    app.use(Bus(FaultyConnector(url, fault, history)))
    app.on_startup(lambda: fault("startup"))
    app.on_shutdown(lambda: fault("shutdown"))

    @app.around_run
    def middleware(job):
        fault("before a job")
        yield
        fault("after a job")

    @task(name="double")
    def double(n):
        return 2 * n

    @task(name="add", queue="other", limits=[app.limiter("api", rate="99/s", concurrency=9)])
    async def add(a, b):
        return a + b

    @task(name="linger")
    async def linger():
        while "renewed" not in history[current().lease()]:
            await asyncio.sleep(0.01)
        return "lingered"

    @task(name="in_child", executor="process")
    def in_child():
        current().progress("through the proxy")
        return current().step("saved", lambda: "child")

    @app.batch(name="negate", size=3, wait=0.02, **patient)
    def negate(numbers):
        return [-n for n in numbers]

    @task(
        name="flaky",
        backoff=lambda _: fault("backoff") or 0,
        retry_on=lambda _: not fault("retry_on"),
    )
    def flaky():
        if not current().job.failures:
            raise KeyError
        return "retried"

    @task(name="overrun", timeout=0.02)
    def overrun():
        job = current()
        if not job.job.failures:
            status = app.handle(job.id).status
            wait_until(lambda: job.ended and status().state != "active", "its end", 0.5)
        return "overran"

    @task(name="parent")
    def parent():
        return double.enqueue(4).result(PATIENCE)

    app.every(0.1, name="often", overlap="skip")(lambda: None)

    def send():
        calls = {
            2: double.prepare(1),
            10: add.prepare(double.prepare(2).output, double.prepare(3).output),
            "lingered": linger.prepare(),
            "child": in_child.prepare(),
            "retried": flaky.prepare(),
            "overran": overrun.prepare(),
            8: parent.prepare(),
            **{-n: negate.prepare(n) for n in range(1, 5)},
        }
        return {result: call.enqueue() for result, call in calls.items()}

    return app, send


@pytest.fixture
def inject(monkeypatch):
    """`inject(fault)` makes it reach the standard library, for one worker's life."""
    monkeypatch.setattr(fetcher, "REAP_GRACE", 0)
    monkeypatch.setattr(fetcher, "OUTAGE_GRACE", 0)
    monkeypatch.setattr(fetcher, "POLL_EVERY", 0.1)
    monkeypatch.setattr(threads, "NO_THREAD_FOR", 0.2)
    monkeypatch.setattr(timeouts, "THREAD_GRACE", 0)
    monkeypatch.setattr(timeouts, "STUCK_DELAY", 500_000)
    monkeypatch.setattr(runtime, "LAST_SETTLING", 0.2)
    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)

    @contextlib.contextmanager
    def inject(fault):
        def before(kind, site, method="start"):
            start = getattr(kind, method)

            def fail_or_start(self):
                fault(site(self))
                start(self)

            patch.setattr(kind, method, fail_or_start)

        with monkeypatch.context() as patch:
            before(threading.Thread, lambda thread: thread.name.replace("echomq-", "thread "))
            before(multiprocessing.process.BaseProcess, lambda _: "process")
            before(series.SideChannel, lambda _: "side channel", "__init__")
            logger = logging.getLogger("echomq.worker")
            patch.setattr(logger, "filters", [lambda _: not fault("logging")])
            yield

    yield inject
    sys.setswitchinterval(interval)


def live_through(fault, url, inject):
    history = defaultdict(list)  # What became of each lease.

    def observe(run):
        is_given_back = run.nack and run.nack.kind is NackKind.RELEASE and not run.nack.delay
        history[run.lease()].append("given back" if is_given_back else "ran")

    (app, _), (sound, send) = shop(url, fault, history), shop(url, Fault(), defaultdict(list))
    with app, sound, ThreadPoolExecutor(1) as pool:
        handles = send()

        def are_done():
            return all(handle.status().state == "completed" for handle in handles.values())

        worker = Worker(app, concurrency=1, lease=LEASE, grace=0.2, host=Host(observer=observe))
        with inject(fault):
            running = pool.submit(worker.run)
            try:
                # With no child process ever, one job can only be retried: another worker helps.
                is_hopeless = fault.lasts and fault.site in ("process", "thread proxy")
                wait_until(
                    lambda: running.done() or are_done() or (is_hopeless and fault.has_fired),
                    "the jobs to finish, or the worker to exit",
                )
                has_exited = running.done()
            finally:
                worker.stop()
            error = running.exception(PATIENCE)
        for events in history.values():
            events.append("exited")
        assert error or not has_exited, "it stopped without saying why"
        assert not error or "injected" in str(error)
        with contextlib.nullcontext() if are_done() else working(sound, lease=LEASE):
            assert gather(handles.values(), PATIENCE) == list(handles)
    for lease, events in history.items():
        # One renewal may already have been on its way.
        last = next(n for n, event in enumerate([*events, "exited"]) if event in ENDS)
        assert events[last:].count("renewed") <= 1, (lease, events)


@pytest.mark.parametrize(("site", "error", "lasts"), CASES)
def test_jobs_finish_or_the_worker_exits_and_they_finish_elsewhere(url, inject, site, error, lasts):
    chance = random.Random(f"{SEED} {site} {error}")
    fault = Fault(site, error, lasts, chance.randrange(CALLED.get(site, 1)))
    live_through(fault, url, inject)
    assert fault.has_fired


def test_the_cases_cover_every_thread_and_command_of_a_worker(url, inject):
    live_through(fault := Fault(), url, inject)
    reached = {site for site in fault.calls if not site.startswith("ThreadPool")}
    assert reached == {site for site, *_ in CASES}


@pytest.mark.parametrize(
    ("site", "error"),
    [
        ("thread outbox", RuntimeError),
        *((f"send {n}", e) for n in ("WriteOnce", "Forget") for e in (Unavailable, MemoryError)),
        *((f"reply {name}", OutcomeUnknown) for name in ("WriteOnce", "Forget")),
    ],
)
def test_an_outbox_row_makes_one_job_whatever_fails(url, inject, tmp_path, site, error):
    fault, ran = Fault(site, error, skip="WriteOnce" in site), []  # The first only asks for a mark.
    app = App(Bus(FaultyConnector(url, fault, defaultdict(list))))
    outbox = Outbox(app, sa.create_engine(f"sqlite:///{tmp_path}/db", poolclass=sa.NullPool))
    outbox.create_table()
    leave(outbox, [app.task(lambda n: ran.append(n), name="note", keep=0).prepare(1)])
    with app:
        with inject(fault), contextlib.suppress(RuntimeError):
            Worker(app).run(burst=True)
        assert fault.has_fired
        if site == "thread outbox":
            Worker(app).run(burst=True)
    assert (ran, rows_in(outbox)) == ([1], 0)


def test_a_job_that_cannot_be_given_back_is_not_renewed(app, echo, inject, monkeypatch):
    monkeypatch.setattr(threads, "NO_THREAD_FOR", 1000)

    def refuse_nacks(queue, command, sent):
        if isinstance(command, model.Exchange) and command.nacks:
            raise Unavailable("injected")

    handle, tap = echo.enqueue(), Tap(app.bus.backend)
    tap.hook = refuse_nacks
    app.use(Bus(tap))
    with inject(Fault("thread job", RuntimeError, lasts=True)), working(app, lease=LEASE):
        assert wait_until(lambda: app.queue().reap() or handle.status().lost, "its lease to end")
        tap.hook = None
