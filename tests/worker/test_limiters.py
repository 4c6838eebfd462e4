"""Named limiters, with real workers and in each executor."""

import asyncio
import contextlib
import subprocess
import sys
import threading
import time
from collections import Counter
from itertools import pairwise
from unittest import mock

import pytest

from echomq import (
    App,
    InvalidInput,
    JobFailed,
    LimiterTimeout,
    Snooze,
    TooLarge,
    Unavailable,
    current,
    model,
)
from echomq.queue import limiters
from echomq.styles import Style
from echomq.testing import FakeClock, Kit
from echomq.worker import permits, timeouts
from tests.flows.world import Tap
from tests.support import PATIENCE, claims_of, reaches, working
from tests.worker import limited
from tests.worker.site import ROOT
from tools.waiting import wait_until
from tools.workers import WorkerProcess


@pytest.fixture
def start(url):
    """`start(*options)` runs a worker process of `limited.app`, which enqueues to it too."""
    with contextlib.ExitStack() as stack:
        stack.callback(limited.app.use, limited.app.use(url))
        stack.enter_context(limited.app)
        yield lambda *options: stack.enter_context(
            WorkerProcess("tests.worker.limited:app", *options, url=url, cwd=ROOT)
        )


def most_within(times, window):
    times = sorted(times)
    return max(sum(first <= time < first + window for time in times) for first in times)


def is_unused(limiter):
    return wait_until(lambda: not limiter.status().active, f"{limiter} to have no place taken")


def test_two_apps_on_their_own_queues_keep_to_one_rate(url):
    starts, apps = [], [App(url), App(url)]
    apps[0].limiter("api", rate="10/100ms")
    handles = []
    for app, queue in zip(apps, "ab", strict=True):
        call = app.task(
            lambda: starts.append(current().started),  # Its thread may be held up after that.
            name="call",
            queue=queue,
            limits=[app.limiter("api")],
        )
        handles += app.enqueue_many(call.prepare() for _ in range(40))
    with apps[0], apps[1], working(apps[0]), working(apps[1]), working(apps[1]):
        for handle in handles:
            handle.result(PATIENCE)
        assert {handle.status().attempts for handle in handles} == {1}
    assert most_within(starts, 0.1) <= 10


def test_one_place_goes_round_the_queues_and_no_two_jobs_overlap(app):
    spans, one = [], app.limiter("one", concurrency=1)

    @app.task(limits=one)
    async def call():
        began = time.monotonic()
        await asyncio.sleep(0.002)
        spans.append((began, time.monotonic()))

    calls = [call.using(queue=queue).prepare() for queue in "abc" for _ in range(15)]
    handles = app.enqueue_many(calls)
    with working(app, "a", "b"), working(app, "c"):
        for handle in handles:
            handle.result(PATIENCE)
    assert all(first[1] <= second[0] for first, second in pairwise(sorted(spans)))
    assert one.status().active == 0


def test_a_job_that_waits_takes_no_slot_and_is_not_claimed(app, work):
    call = app.task(lambda: 1, name="call", limits=[app.limiter("api", rate="1/h")])
    other = app.task(lambda: 2, name="other")
    first, *waiting = app.enqueue_many(call.prepare() for _ in range(20))
    work(concurrency=1)
    assert (first.result(PATIENCE), other.enqueue().result(PATIENCE)) == (1, 2)
    assert {claims_of(handle) for handle in waiting} == {0}
    assert "the limiter 'api' is at its rate limit of 1/h" in waiting[0].why().text


def test_a_job_from_a_producer_without_the_code_is_given_its_limiters(app, url, drain):
    with App(url) as other:
        remote = other.remote("ask", queue="default")
        ids = [remote.enqueue(tenant, "x" * 6).id for tenant in "aab"]
    tokens, ran = app.limiter("tokens", rate="10/h"), []

    @app.task(name="ask", limits=[tokens.using(key=lambda tenant: tenant, cost=lambda s: len(s))])
    def ask(tenant, s):
        ran.append((tenant, current().attempt))

    drain(concurrency=1)
    assert sorted(ran) == [("a", 1), ("b", 1)]
    assert app.handle(ids[1]).why().code == "limiter-rate"
    assert app.handle(ids[1]).status().attempts == 0


def test_a_call_adds_limiters_and_changes_a_cost_but_drops_none(app, drain):
    first, second = (app.limiter(name, rate="100/h") for name in ("first", "second"))
    call = app.task(lambda: None, name="call", limits=[first.using(cost=2)])
    for limits in ([second], [first.using(cost=10)], [], None):
        call.using(limits=limits).enqueue()
    drain()
    assert (first.status().used, second.status().used) == ({"100/h": 16}, {"100/h": 1})


@pytest.mark.parametrize("executor", ["async", "thread", "process"])
def test_a_job_corrects_its_cost_and_holds_its_own_key(start, executor):
    start()
    handle = limited.spend_tokens[executor].enqueue("acme", 80, [5, 30])
    handle.result(PATIENCE)
    acme = limited.tokens.using(key="acme")
    is_unused(acme)
    assert acme.status().used == {"100/h": 30}
    assert acme.status().held_until
    assert not limited.tokens.status().held_until


def test_a_killed_workers_place_is_freed_with_its_lease(start):
    worker = start("--lease", "1")
    first = limited.hold_a_place.enqueue()
    reaches(first, "active")
    second = limited.hold_a_place.using(priority=1).enqueue()
    start("--lease", "1")
    wait_until(lambda: second.why().code == "limiter-concurrency", "the second to wait")
    worker.kill()
    reaches(second, "active")
    assert limited.one_place.status().active == 1


def test_a_place_is_renewed_past_its_lease_and_given_up_at_a_shutdown(app, gate):
    one = app.limiter("one", concurrency=1)
    call = app.task(lambda: gate.wait(PATIENCE), name="call", limits=[one])
    first, second = call.enqueue(), call.enqueue()
    tap, takes = Tap(app.bus.backend), []
    tap.hook = lambda queue, command, done: done and takes.append(type(command))
    app.use(tap)
    with working(app, lease=1):
        wait_until(lambda: takes.count(model.Take) > 8, "several renewals")
        assert (first.status().state, second.status().state) == ("active", "pending")
    assert one.status().active == 0


def test_a_handler_that_overruns_its_timeout_keeps_its_place(app, work, gate, monkeypatch):
    monkeypatch.setattr(timeouts, "THREAD_GRACE", 0)
    one, gave_up = app.limiter("one", concurrency=1), threading.Event()
    stuck = app.task(lambda: gate.wait(PATIENCE), name="stuck", limits=one, timeout=0.01, retries=0)
    first, second = stuck.enqueue(), stuck.using(priority=-1).enqueue()
    record = timeouts.Timeouts._record
    monkeypatch.setattr(timeouts.Timeouts, "_record", lambda *a: (gave_up.set(), record(*a)))
    work()
    assert gave_up.wait(PATIENCE)
    app.task(lambda: None, name="other").enqueue().result(PATIENCE)
    assert (one.status().active, second.status().state) == (1, "pending")
    gate.set()
    reaches(first, "dead")
    wait_until(lambda: second.status().state != "pending", "the second to start")


def test_each_job_of_a_batch_takes_its_own_permit(app, drain):
    api, sizes = app.limiter("api", rate="7/h"), []

    @app.batch(size=5, wait=60, limits=[api])
    def send(items):
        sizes.append(len(items))

    app.enqueue_many(send.prepare(n) for n in range(20))
    drain()
    assert (sum(sizes), api.status().used, api.status().active) == (7, {"7/h": 7}, 0)


def test_a_job_that_costs_more_than_the_whole_rate_dies_and_says_so(app, drain):
    api = app.limiter("api", rate=["10/s", "100/h"])
    call = app.task(lambda n: n, name="call", limits=[api.using(cost=lambda n: n)])
    dear, cheap = call.enqueue(11), call.enqueue(10)
    drain()
    assert (cheap.result(0), api.status().used["100/h"]) == (10, 10)
    with pytest.raises(JobFailed, match="a cost of 11 is more than the 10 that the limiter 'api'"):
        dear.result(0)


class Unreachable(Tap):
    """Only the limiters are, as when their node of a cluster is down."""

    is_down = False

    async def send(self, style, queue, command, fail_fast=False):
        if self.is_down and queue == model.LIMITERS:
            raise Unavailable("the node is down")
        return await super().send(style, queue, command, fail_fast)


def test_other_jobs_go_on_while_the_limiters_are_out_of_reach(app, work):
    app.use(backend := Unreachable(app.bus.backend))
    call = app.task(lambda: 1, name="call", limits=[app.limiter("api", concurrency=5)])
    other = app.task(lambda: 2, name="other")
    work()
    call.enqueue().result(PATIENCE)
    backend.is_down = True
    waiting = call.using(priority=1).enqueue()
    assert [other.enqueue().result(PATIENCE) for _ in range(3)] == [2] * 3
    assert claims_of(waiting) == 0
    backend.is_down = False
    assert waiting.result(PATIENCE) == 1


def test_a_job_whose_place_cannot_be_renewed_is_stopped_with_no_retry_spent(app, work, monkeypatch):
    monkeypatch.setattr(permits, "_ANSWER_WITHIN", 0.1)
    app.use(backend := Unreachable(app.bus.backend))

    @app.task(limits=[app.limiter("api", concurrency=1)], retries=0)
    async def call():
        if not backend.is_down and not stops:
            backend.is_down = True
            stops.append(None)
            await asyncio.sleep(PATIENCE)

    stops, handle = [], call.enqueue()
    work(lease=1)
    wait_until(lambda: stops and handle.status().state == "pending", "the job to be given back")
    backend.is_down = False
    handle.result(PATIENCE)


def test_a_worker_declares_its_limiters_again_on_a_server_that_lost_its_data(own_server):
    app = App(own_server.url)
    call = app.task(lambda: 1, name="call", limits=[app.limiter("api", rate="5/h")])
    with app, working(app):
        call.enqueue().result(PATIENCE)
        own_server.call("DEL", "echomq:{#limiters}:limiters")
        assert call.enqueue().result(PATIENCE) == 1
        assert [*app.limiter("api").status().used] == ["5/h"]


def test_code_outside_a_job_takes_from_the_same_budget(app, drain):
    api = app.limiter("api", rate="10/h", concurrency=1)
    call = app.task(lambda: None, name="call", limits=[api])
    with api.using(cost=9).acquire() as permit:
        handle = call.enqueue()
        drain()
        assert handle.why().code == "limiter-concurrency"
        with pytest.raises(LimiterTimeout, match=r"the limiter 'api' had no room within 0\.02 s"):
            api.acquire(timeout=0.02).__enter__()
        permit.spend(4)
    drain()
    assert (handle.status().state, api.status().used) == ("completed", {"10/h": 5})


def test_a_burst_runs_a_job_whose_wake_up_overtook_its_refusal(app, drain):
    app.use(backend := Tap(app.bus.backend))
    one = app.limiter("one", concurrency=1)
    handle = app.task(lambda: 1, name="call", limits=[one]).enqueue()

    def free_the_place(queue, command, sent):
        if type(command) is model.Exchange and command.answer and command.answer.refused:
            place.close()

    with contextlib.ExitStack() as place:
        place.enter_context(one.acquire())
        backend.hook = free_the_place
        drain()
    assert handle.status().state == "completed"


def test_a_block_whose_permit_comes_late_asks_again(app):
    api, tap, grants = app.limiter("api", rate="10/h", concurrency=1), Tap(app.bus.backend), []

    def hold_up_the_first(queue, command, done):
        if done and getattr(command, "asks", None):
            grants.append(command)
            time.sleep(2 * limiters.LATE * (len(grants) == 1))

    tap.hook = hold_up_the_first
    app.use(tap)
    with api.using(cost=10).acquire(timeout=0):
        assert len(grants) > 1
        assert (api.status().active, api.status().used) == (1, {"10/h": 10})


def test_a_refund_takes_one_round_trip(app):
    api, tap, sent = app.limiter("api", rate="10/h"), Tap(app.bus.backend), []
    app.use(tap)
    with api.using(cost=10).acquire() as permit:
        tap.hook = lambda queue, command, done: done and sent.append(command)
        permit.spend(4)
    assert [command.change for command in sent] == [-6]
    assert api.status().used == {"10/h": 4}


def test_a_refund_after_a_step_of_the_clock_takes_nothing_from_later_starts():
    app = App()
    api = app.limiter("api", rate="10/h").using(cost=10)
    with Kit(app) as kit, api.acquire() as permit:
        kit.advance(3601)
        with api.acquire(timeout=0):
            permit.spend(0)
        assert api.status().used == {"10/h": 10}


def test_blocks_in_threads_and_tasks_never_hold_more_places_than_there_are(app):
    api, inside, most = app.limiter("api", concurrency=2), Counter(), []

    def blocking():
        with api.acquire(PATIENCE):
            inside[threading.get_ident()] = 1
            most.append(len(inside))
            time.sleep(0.005)
            del inside[threading.get_ident()]

    async def awaiting(n):
        async with api.acquire(PATIENCE):
            inside[n] = 1
            most.append(len(inside))
            await asyncio.sleep(0.005)
            del inside[n]

    async def main():
        threads = (asyncio.to_thread(blocking) for _ in range(4))
        await asyncio.gather(*threads, *map(awaiting, range(4)))
        await app.aclose()

    asyncio.run(main())
    assert (len(most), max(most) <= 2, api.status().active) == (8, True, 0)


def test_a_block_renews_its_place_and_gives_it_up_when_it_is_cancelled(app, monkeypatch):
    monkeypatch.setattr(limiters, "LEASE", 600_000)
    api, tap, takes = app.limiter("api", concurrency=1), Tap(app.bus.backend), []
    tap.hook = lambda queue, command, done: done and takes.append(command)
    app.use(tap)

    async def hold():
        async with api.acquire():
            await asyncio.sleep(PATIENCE)

    async def main():
        task = asyncio.create_task(hold())
        await asyncio.to_thread(wait_until, lambda: len(takes) > 8, "several renewals")
        assert (await api.astatus()).active == 1
        task.cancel()
        await asyncio.wait([task])

    asyncio.run(main())
    assert api.status().active == 0


def test_a_place_is_given_up_although_its_release_is_cancelled(app, monkeypatch):
    monkeypatch.setattr(limiters, "LEASE", 3600_000_000)
    api, tap = app.limiter("api", concurrency=1), Tap(app.bus.backend)
    errors = [asyncio.CancelledError()]
    app.use(tap)

    def cut_short(queue, command, done):
        if errors:
            raise errors.pop()

    with contextlib.suppress(asyncio.CancelledError), api.acquire():
        tap.hook = cut_short
    assert not errors
    is_unused(api)


def test_no_room_is_kept_for_a_caller_that_was_cancelled_as_it_waited(url):
    async def main(api):
        async with api.acquire():
            waiter = asyncio.create_task(api.acquire().__aenter__())
            await asyncio.wait_for(is_asleep.wait(), PATIENCE)
            waiter.cancel()
            await asyncio.wait([waiter])
        async with api.acquire(0):
            assert (await api.astatus()).active == 1
        await app.aclose()

    async def sleep(style, seconds):
        is_asleep.set()
        await asyncio.Event().wait()

    is_asleep = asyncio.Event()
    with App(url, clock=FakeClock()) as app, mock.patch.object(Style, "sleep", sleep):
        asyncio.run(main(app.limiter("api", concurrency=1)))


def test_a_forked_child_that_leaves_the_block_does_not_free_its_parents_place(url):
    script = """
import os, sys, echomq
api = echomq.App(sys.argv[1]).limiter("api", concurrency=1)
with api.acquire():
    if not os.fork():
        sys.exit()
    os.wait()
    print(api.status().active)
"""
    command = [sys.executable, "-c", script, url]
    assert subprocess.check_output(command, text=True, timeout=PATIENCE) == "1\n"


def test_the_kit_skips_the_waits_of_a_limiter():
    app, times = App(), []
    api = app.limiter("api", rate="2/min")

    @app.task(limits=[api])
    def call():
        times.append(kit.clock() - began)
        if len(times) == 3:
            api.hold(86_400)
            raise Snooze

    with Kit(app) as kit:
        began = kit.clock()
        app.enqueue_many(call.prepare() for _ in range(3))
        assert kit.drain() == 2
        kit.drain(skip_waits=True)
        api.pause()
        call.enqueue()
        assert kit.drain(skip_waits=True) == 0
    assert times == [0, 0, 60, 86_460]


@pytest.mark.parametrize(
    ("make", "error"),
    [
        (lambda app: app.limiter("a b", rate="1/s"), "a limiter's name may use only"),
        (lambda app: app.limiter("a", rate=["1/s", "2/1s"]), "have the same window"),
        (lambda app: app.limiter("a", rate=[]), "a rate looks like"),
        (lambda app: app.limiter("a", concurrency=0), "concurrency must be a whole number"),
        (lambda app: app.limiter("api", rate="2/s"), "already declared, with other limits"),
        (lambda app: app.limiter("api").using(cost=0), "cost must be a whole number"),
        (lambda app: app.limiter("api").using(key=""), "key must be a string"),
        (lambda app: app.limiter("api").using(key=len).hold(1), "no job that uses it"),
        (lambda app: app.limiter("api").using(cost=len).acquire(), "needs a number"),
        (lambda app: app.limiter("api").using(cost=2).acquire().__enter__(), "a cost of 2 is"),
        (lambda app: app.task(len, limits=["api"]), "a list of limiters, from app.limiter"),
        (lambda app: app.task(len, limits=[app.limiter("api")] * 2), "names a limiter twice"),
        (
            lambda app: app.task(most_within, limits=[app.limiter("api").using(key=lambda x: x)]),
            "the key of the limiter 'api' must take",
        ),
    ],
)
def test_bad_input_is_refused_by_name(make, error):
    app = App("memory://")
    app.limiter("api", rate="1/s")
    with pytest.raises(InvalidInput, match=error):
        make(app)


def test_a_job_has_only_so_many_limiters():
    app = App("memory://")
    with pytest.raises(TooLarge, match="9 limiters are over the limit of 8"):
        app.task(lambda: None, name="t", limits=[app.limiter(f"l{n}") for n in range(9)])


def test_old_code_that_reads_or_holds_a_limiter_does_not_bring_its_limits_back(url):
    with App(url) as new, App(url) as old:
        assert new.limiter("api", concurrency=3).status().concurrency == 3
        api = old.limiter("api", concurrency=1)
        api.hold(60)
        api.resume()
        assert api.status().concurrency == 3
