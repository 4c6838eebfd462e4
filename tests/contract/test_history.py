"""Samples of the totals, the oldest pending job, and tasks' periods."""

import random

import pytest

import echomq
from echomq import inspection, model
from echomq.model import Nack, NackKind, Timing
from echomq.model.job import SECOND
from echomq.model.task_counts import bin_of
from tests.inspection.support import complete_next


@pytest.fixture
def queue(backend_url, clock):
    with echomq.connect(backend_url, clock=clock) as bus:
        yield bus.queue("jobs")


def run(queue, command):
    return queue.backend.run(queue.name, command)


def claim(queue, want):
    return run(queue, model.Exchange((), (), True, 0, want, 0, 9000 * SECOND, timed=True)).jobs


def oldest(queue):
    return inspection.summary(queue).oldest_age


@pytest.mark.parametrize(("seconds", "points"), [(300, 30), (3600, 60), (21_600, 72)])
def test_every_interval_is_what_ran_in_it_and_never_changes(queue, clock, seconds, points):
    draw, step, done, seen = random.Random(points), seconds // points, {}, {}
    for _ in range(60):
        clock.advance(draw.choice([1, 3, 7, 10, 25, step, 3 * step]))
        queue.enqueue_many([b"x"] * (count := draw.randint(1, 3)))
        complete_next(queue, count)
        end = clock() // step * step + step
        done[end] = done.get(end, 0) + count
        for rates in inspection.history(queue, seconds, points):
            assert rates.completed == done.get(rates.at.timestamp(), 0) / step
            assert seen.setdefault(rates.at, rates.wait) == rates.wait
    assert len(seen) > points


def test_a_job_that_is_given_back_starts_once_and_goes_on_waiting(queue, clock):
    queue.enqueue(b"x")
    clock.advance(30)
    [job] = claim(queue, 1)
    run(queue, model.Exchange(nacks=[Nack(job.id, 1, NackKind.RELEASE, waited=job.waited)]))
    clock.advance(10)
    assert oldest(queue) == 40
    complete_next(queue)
    clock.advance(10)
    assert [(r.started, r.wait) for r in inspection.history(queue, 20)] == [(0, None), (1, 40)]
    found = inspection.summary(queue)
    assert (found.claimed_total, found.started_total, found.started_waited_total) == (2, 1, 40)


def test_a_step_back_of_the_clock_keeps_the_shape_of_the_history(backend_url, clock):
    offset = [0]
    with echomq.connect(backend_url, clock=lambda: clock() - offset[0]) as bus:
        queue = bus.queue("jobs")
        for count in (10, 20, 30, 40):
            clock.advance(10)
            queue.enqueue_many([b"x"] * count)
            complete_next(queue, count)
        offset[0] = 3600
        queue.claim()
        clock.advance(10)
        assert [rates.completed for rates in inspection.history(queue, 50)] == [0, 1, 2, 3, 4]


def fill(queue, groups=100, each=4, **options):
    for n in range(groups):
        queue.enqueue_many([b"x"] * each, group=f"g{n}", **options)


@pytest.mark.parametrize("priority", [0, 5])
def test_the_oldest_job_is_found_in_a_small_paused_group(queue, clock, priority):
    fill(queue, priority=priority)
    clock.advance(5)
    queue.group("small").pause()
    queue.enqueue(b"old", group="small")
    clock.advance(30)
    fill(queue, priority=priority)
    clock.advance(4)
    assert oldest(queue) == 39
    assert len(claim(queue, 200) + claim(queue, 200)) == 400  # No group runs dry.
    assert oldest(queue) == 34


@pytest.mark.parametrize("group", [None, "g"])
def test_the_oldest_job_is_found_at_any_priority(queue, clock, group):
    queue.enqueue(b"old", priority=2, group=group)
    clock.advance(30)
    for priority in range(5):
        queue.enqueue_many([b"x"] * 100, priority=priority, group=group)
    clock.advance(4)
    assert oldest(queue) == 34


@pytest.mark.parametrize(("group", "retries"), [(None, 3), (None, 1000), ("g", 20)])
def test_the_oldest_job_is_found_behind_retries(queue, clock, group, retries):
    queue.enqueue_many([b"x"] * retries, group=group)
    clock.advance(5)
    jobs = [job for _ in range(4) for job in claim(queue, 250)]
    queue.enqueue(b"old", group=group)
    clock.advance(30)
    queue.enqueue_many([b"x"] * 300, group=group)
    for first in range(0, retries, 250):
        nacks = [Nack(job.id, 1, NackKind.RETRY) for job in jobs[first : first + 250]]
        run(queue, model.Exchange(nacks=nacks))
    clock.advance(4)
    assert oldest(queue) == 34


def test_a_delayed_job_has_been_pending_since_it_fell_due(queue, clock):
    queue.enqueue(b"old", group="g50", delay=10)
    clock.advance(40)
    fill(queue)
    queue.promote()
    clock.advance(4)
    assert oldest(queue) == 34


def test_a_tasks_periods_have_its_counts_and_timings_and_lapse(queue, clock):
    for count, took in ((3, 0.1), (1, 4.0)):
        queue.enqueue_many([b"x"] * count)
        done = [(job.id, 1, b"") for job in claim(queue, count)]
        run(queue, model.Exchange(done, tasks=["a"] * count))
        timing = Timing("a", {bin_of(took * SECOND): count}, {bin_of(0): count})
        run(queue, model.Heartbeat("w", SECOND, timings=[timing]))
        clock.advance(20)
    [task] = inspection.tasks([queue])
    assert [rates.completed for rates in task.history[-3:]] == [0, 3, 1]
    assert task.recent.completed == 4
    assert (task.recent.run_p50, task.recent.run_p95) == pytest.approx((0.1, 4), rel=0.091)
    clock.advance(320)  # The short ring comes round to the same slot.
    run(queue, model.Heartbeat("w", 0, timings=[Timing("a", {40: 1}, {40: 1})]))
    short, long = (inspection.tasks([queue], span)[0].recent for span in ("5m", "1h"))
    assert (short.completed, long.completed) == (0, 4)
    assert short.run_p95 < 0.002 < long.run_p50


def test_a_heartbeat_mends_the_bounds_that_release_0_1_0_does_not_keep(
    deployment, primary, prefix, clock
):
    with echomq.connect(f"{deployment.url}?prefix={prefix}", clock=clock) as bus:
        queue, key = bus.queue("jobs"), f"{prefix}:{{jobs}}:waiting"
        queue.enqueue_many([b"old"] * 4, group="g0 in the middle")
        clock.advance(30)
        fill(queue)
        primary.call("DEL", key)
        primary.call("ZADD", key, 1, "emptied")
        run(queue, model.Heartbeat("w", SECOND))
        assert oldest(queue) == 30
        assert primary.call("ZCARD", key) == 101
