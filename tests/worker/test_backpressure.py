"""Producers and jobs that meet a full queue."""

import asyncio
import contextlib
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import pytest

import echomq
from echomq import QueueFull, current, gather, inspection, model
from echomq.queue import backpressure as waits
from echomq.queue import headroom
from echomq.testing import Kit
from echomq.worker import backpressure, retries
from echomq.worker.executors.base import LocalExecutor
from tests.support import PATIENCE
from tests.worker import jobs
from tools.waiting import wait_until


@pytest.fixture(autouse=True)
def _quickly(monkeypatch):
    monkeypatch.setattr(backpressure, "_NOTE_AFTER", 0.02)
    monkeypatch.setattr(backpressure, "_FIRST_LOOK", 0.05)
    monkeypatch.setattr(retries, "_FOR_ROOM", echomq.Backoff(0.02, 0.05))


def take(queue, count):
    return [queue.claim(wait=PATIENCE).payload for _ in range(count)]


@pytest.mark.parametrize("style", ["threads", "tasks"])
def test_concurrent_producers_fill_caps_exactly_and_fail_only_their_own_jobs(app, style):
    queue = app.queue()
    queue.limit(max_pending=150)
    queue.limit_groups(max_pending=7)

    def enqueue(group):
        with contextlib.suppress(QueueFull):
            return queue.enqueue(b"x", group=group).id

    async def enqueue_all(groups):
        calls = (queue.aenqueue(b"x", group=group) for group in groups)
        found = await asyncio.gather(*calls, return_exceptions=True)
        return [None if type(each) is QueueFull else each.id for each in found]

    def admitted(groups):
        with ThreadPoolExecutor(16) as pool:
            ids = (
                pool.map(enqueue, groups)
                if style == "threads"
                else asyncio.run(enqueue_all(groups))
            )
            return Counter(queue.get(id).group for id in ids if id)

    assert admitted(["a", None] * 100) == {"a": 7, None: 100}
    assert admitted([None] * 100) == {None: 43}
    assert queue.counts().pending == 150


def test_a_list_that_is_longer_than_the_cap_goes_in_order_as_room_appears(app):
    queue, payloads = app.queue(), [b"%d" % n for n in range(30)]
    queue.limit(max_pending=4)
    with ThreadPoolExecutor(1) as pool:
        receipts = pool.submit(queue.enqueue_many, payloads, wait_for_room=PATIENCE)
        assert take(queue, 30) == payloads
        assert len(receipts.result()) == 30


def test_of_many_callers_that_wait_only_one_polls(app, echo, monkeypatch):
    monkeypatch.setattr(waits, "_OVERDUE", PATIENCE)
    queue, pollers, send = app.queue(), [], app.bus.backend.send
    queue.limit(max_pending=1)
    echo.enqueue()

    def note_and_send(style, name, command, *rest):
        if type(command) is model.Room:
            pollers.append(asyncio.current_task())
        return send(style, name, command, *rest)

    monkeypatch.setattr(app.bus.backend, "send", note_and_send)

    async def main():
        patient = echo.using(wait_for_room=PATIENCE)
        handles = asyncio.gather(*(patient.aenqueue() for _ in range(50)))
        await asyncio.to_thread(wait_until, lambda: len(pollers) > 4, "some polls")
        assert len({*pollers}) == 1
        await queue.alimit(max_pending=None)
        return await handles

    assert len({*asyncio.run(main())}) == 50


def test_a_list_of_several_queues_tells_which_jobs_were_written(app, echo):
    app.queue("full").limit(max_pending=2)
    with pytest.raises(echomq.PartialEnqueue) as caught:
        app.enqueue_many(echo.using(queue=queue).prepare() for queue in ["free", "full"] * 4)
    error = caught.value
    assert [handle.status().queue for handle in error.receipts] == ["free", "full"] * 2 + ["free"]
    assert {n: handle.status().queue for n, handle in error.later.items()} == {6: "free"}
    assert error.unknown == range(5, 8)


def test_a_flow_waits_if_any_of_its_calls_asks_to(app, echo):
    queue, first = app.queue("first"), echo.using(queue="first", wait_for_room=PATIENCE).prepare()
    queue.limit(max_pending=1)
    queue.enqueue(b"x")
    with ThreadPoolExecutor(1) as pool:
        handle = pool.submit(echo.enqueue, first.output)
        wait_until(lambda: waits._lines.get() or handle.done(), "the flow to wait")
        take(queue, 1)
        assert handle.result().status().state == "blocked"


def test_a_blocking_enqueue_does_not_stop_the_event_loop_that_would_make_room(app, work):
    app.queue().limit(max_pending=1)

    @app.task(retries=0)
    async def fan_out(count):
        return len([fan_out.enqueue(0) for _ in range(count)])

    handle = fan_out.enqueue(50)
    work(concurrency=1)
    try:
        assert handle.result(PATIENCE) == 50
    finally:
        app.queue().limit(max_pending=None)


def test_a_handler_whose_own_threads_meet_a_cap_gets_to_its_end(app, work, echo, monkeypatch):
    monkeypatch.setattr(headroom, "_default", headroom.Writer())  # As in `echomq worker`.
    mail, starts = app.queue("mail"), []
    mail.limit(max_pending=1)

    @app.task(retries=0)
    def fan_out():
        starts.append(current().attempt)
        with ThreadPoolExecutor(1) as pool:
            return len([*pool.map(echo.using(queue="mail").enqueue, range(3))])

    handle = fan_out.enqueue()
    work()
    wait_until(lambda: app.queue().get(handle.id).full, "it to be put off")
    take(mail, 1)
    assert (handle.result(PATIENCE), starts, mail.counts().pending) == (3, [1, 1], 3)
    with pytest.raises(QueueFull):
        echo.using(queue="mail").enqueue()


def test_a_job_waits_where_it_is_and_says_so(app, work, echo):
    mail, starts = app.queue("mail"), []
    mail.limit(max_pending=2)

    @app.task(retries=0, timeout=PATIENCE)
    def fan_out():
        starts.append(current().attempt)
        for n in range(5):
            echo.using(queue="mail").enqueue(n)

    handle = fan_out.enqueue()
    work(concurrency=1)
    wait_until(lambda: handle.why().code == "queue-full", "the job to wait")
    assert echo.enqueue(1).result(PATIENCE)  # In the slot that it has lent.
    assert mail.counts().pending == 2
    take(mail, 3)
    handle.result(PATIENCE)
    assert (starts, mail.counts().pending) == ([1], 2)


def test_a_job_that_lets_the_error_out_is_put_off_until_there_is_room(app, work, echo):
    mail, starts = app.queue("mail"), []
    mail.limit(max_pending=1)
    mail.enqueue(b"x")

    @app.task(retries=0)
    def send():
        starts.append(current().attempt)
        echo.using(queue="mail", wait_for_room=0).enqueue()

    handle = send.enqueue()
    work()
    wait_until(lambda: app.queue().get(handle.id).full > 2, "it to be put off again")
    take(mail, 1)
    handle.result(PATIENCE)
    assert starts == [1, 1]
    runs = inspection.timeline.runs_of(app.queue(), app.queue().get(handle.id), [])
    assert {run.outcome_text for run in runs} == {"put off: queue full", "completed"}


def test_a_fan_out_onto_its_own_queue_keeps_to_the_cap(app, work):
    queue, seen = app.queue(), []
    queue.limit(max_pending=3)
    child = app.task(lambda: seen.append(queue.counts().pending), name="child")

    @app.task(retries=0)
    def parent():
        return len(app.enqueue_many(child.prepare() for _ in range(30)))

    work(concurrency=1)
    assert parent.enqueue().result(PATIENCE) == 30
    wait_until(lambda: len(seen) == 30, "the children")
    assert max(seen) <= 3


@pytest.mark.parametrize("queues", [["a"], ["a", "b"]], ids=["own", "cycle"])
@pytest.mark.parametrize("scarce", ["slots", "concurrency", "order"])
def test_jobs_that_feed_themselves_run_once_each(app, work, monkeypatch, scarce, queues):
    monkeypatch.setattr(LocalExecutor, "most_lent", 1)
    ran = []

    @app.task(retries=0, group="g")
    def crawl(path):
        ran.append(path)
        for n in "abc" if len(path) < 3 else "":
            crawl.using(queue=queues[(len(path) + 1) % len(queues)]).enqueue(path + n)

    for name in queues:
        app.limit(name, max_pending=2, concurrency=1 if scarce == "concurrency" else None)
        app.limit_groups(name, ordered=scarce == "order")
    crawl.using(queue="a").enqueue("")
    work(*queues, concurrency=1)
    wait_until(lambda: len({*ran}) == 40, "the whole tree")
    assert app.queue("a").counts().dead == 0
    assert len(ran) == 40 or (scarce, len(queues)) == ("slots", 2)  # Some are put off.


@pytest.mark.parametrize("group", [None, "a"])
def test_a_job_does_not_wait_for_jobs_that_need_its_place_in_a_limiter(app, work, group):
    limits = [app.limiter("api", concurrency=1)]
    (app.limit_groups if group else app.limit)("mail", max_pending=1)
    child = app.task(lambda: 1, name="child", queue="mail", group=group, limits=limits)

    @app.task(retries=0, limits=limits)
    def parent():
        return len([child.enqueue() for _ in range(4)])

    work()
    wait_until(lambda: inspection.summary(app.queue("mail")).workers, "the cap to be declared")
    assert parent.enqueue().result(PATIENCE) == 4


def test_gathers_that_are_wider_than_the_cap_end(app, work, echo):
    app.limit(max_pending=3)

    @app.task(retries=0)
    def parent():
        return len(current().gather("parts", [echo.prepare(n) for n in range(10)]))

    handles = app.enqueue_many(parent.prepare() for _ in range(6))
    work(concurrency=2)
    assert gather(handles, PATIENCE) == [10] * 6


def test_a_process_job_waits_for_room(site):
    mail = jobs.app.queue("mail")
    mail.limit(max_pending=1)
    handle = jobs.send_mail.enqueue(3)
    site.start("-q", "default")
    wait_until(lambda: handle.why().code == "queue-full", "the job to wait")
    take(mail, 2)
    assert handle.result(PATIENCE) == ["mail", 1]
    assert (handle.status().attempts, mail.counts().pending) == (1, 1)


def test_a_kit_does_not_hang_on_a_queue_that_only_time_would_empty(app, echo):
    send = app.task(name="send")(lambda: [echo.using(queue="mail").enqueue().id for _ in "abcd"])
    with Kit(app) as kit:
        app.queue("mail").limit(max_pending=1, rate="1/h")
        send.enqueue()
        kit.drain()
        assert len(kit.enqueued(echo)) == 3
