"""When the store's clock steps back, whatever was waiting keeps the time that it had left."""

from datetime import UTC, datetime, timedelta

import pytest

from echomq import Recurring, current, model
from echomq.model.job import SECOND
from tests.contract.moves import LEASE, MANY, claimable, numbered, started

HOUR = 3600
steps = pytest.mark.parametrize("step", [20, HOUR])


@pytest.fixture
def step_back(clock):
    def step_back(seconds):
        clock._micros -= seconds * SECOND

    return step_back


@steps
def test_a_lease_ends_when_it_would_have(queue, clock, step_back, step):
    job = started(queue)
    clock.advance(10)
    assert queue.claim() is None
    step_back(step)
    assert queue.claim() is None
    clock.advance(LEASE - 11)
    assert queue.claim() is None
    clock.advance(1)
    assert queue.claim().id == job.id


@steps
def test_a_renewal_that_is_first_to_meet_the_step_is_not_cut_short(queue, clock, step_back, step):
    job = started(queue)
    step_back(step)
    queue.extend(job.id, job.attempts, 100)
    clock.advance(99)
    assert queue.claim() is None
    clock.advance(1)
    assert queue.claim().id == job.id


@steps
@pytest.mark.parametrize("group", [None, "g"])
def test_a_rate_opens_when_it_would_have(queue, clock, step_back, step, group):
    (queue.group(group) if group else queue).limit(rate="2/min")
    queue.enqueue_many(numbered(8), group=group)
    assert len(claimable(queue)) == 2
    for _ in range(2):  # Steps add up.
        clock.advance(30)
        assert not claimable(queue)
        step_back(step)
        assert not claimable(queue)
        clock.advance(29)
        assert not claimable(queue)
        clock.advance(1)
        assert len(claimable(queue)) == 2


@steps
def test_a_group_that_had_no_job_during_the_step_keeps_its_rate(queue, clock, step_back, step):
    queue.limit_groups(rate="1/min")
    job = started(queue, group="g")
    queue.complete(job.id, job.attempts)
    step_back(step)
    assert not claimable(queue)
    clock.advance(59)
    waiting = queue.enqueue(b"next", group="g")
    assert not claimable(queue)
    assert queue.why(waiting.id).until == clock.now + timedelta(seconds=1)
    clock.advance(1)
    assert claimable(queue) == [b"next"]


def test_more_groups_than_one_command_visits_all_go_on(queue, clock, step_back):
    queue.limit_groups(rate="1/min")
    for n in range(MANY):
        queue.enqueue_many(numbered(2), group=f"g{n}")
    assert len(claimable(queue)) == MANY
    step_back(HOUR)
    assert not claimable(queue)
    clock.advance(60)
    assert len(claimable(queue)) == MANY


@steps
@pytest.mark.parametrize("group", [None, "g"])
@pytest.mark.parametrize("held", ["before", "after"])
def test_a_hold_lasts_as_long_as_was_asked(queue, clock, step_back, step, group, held):
    limited = queue.group(group) if group else queue
    started(queue)
    queue.enqueue(b"held", group=group)
    if held == "before":
        limited.hold(10)
    step_back(step)
    if held == "after":
        limited.hold(10)
    assert not claimable(queue)
    clock.advance(9)
    assert not claimable(queue)
    clock.advance(1)
    assert claimable(queue) == [b"held"]


def test_a_job_that_is_to_run_at_a_time_waits_for_the_clock_to_show_it(queue, clock, step_back):
    assert queue.claim() is None
    queue.enqueue(b"timed", at=clock.now + timedelta(seconds=5))
    step_back(20)
    clock.advance(24)
    assert not claimable(queue)
    clock.advance(1)
    assert claimable(queue) == [b"timed"]


def test_samples_are_taken_again_at_once(queue, clock, step_back):
    def beat():
        queue.backend.run("jobs", model.Heartbeat("w", SECOND))
        queue.claim()
        return [sample.at for sample in queue.backend.run("jobs", model.History(9))]

    [first] = beat()
    clock.advance(HOUR)
    assert len(beat()) == 2
    step_back(HOUR - 10)
    queue.claim()
    assert beat() == [first + (10 - HOUR) * SECOND, first + 10 * SECOND]
    clock.advance(10)
    assert beat()[2:] == [first + 20 * SECOND]


@pytest.fixture
def beat(world):
    def beat():
        world.ran.append((current().tick - datetime(2030, 1, 1, tzinfo=UTC)).total_seconds())

    return world.app.task(beat, queue="a")


@steps
def test_an_interval_keeps_its_pace(world, beat, step_back, step):
    world.app.every(60)(beat)
    world.work()
    world.later(60)
    step_back(step)
    world.work()
    world.later(59)
    assert world.ran == [60]
    world.later(1)
    world.later(60)
    assert world.ran == [60, 120 - step, 180 - step]


def test_a_frequent_cron_schedule_goes_on_by_the_new_clock(world, beat, step_back):
    world.app.cron("* * * * *")(beat)
    world.work()
    world.later(60)
    step_back(HOUR + 20)
    world.work()
    assert world.app.schedules("a")[0].next.second == 0
    for seconds in (60, 20, 60):
        world.later(seconds)
    assert world.ran == [60, 120 - HOUR, 180 - HOUR]


@steps
def test_a_daily_schedule_that_has_just_run_does_not_run_again(world, beat, step_back, step):
    world.app.cron("0 3 * * *")(beat)
    world.work()
    world.later(3 * HOUR)
    step_back(step)
    world.work()
    for seconds in (step, 24 * HOUR - step, step - 1):
        world.later(seconds)
    assert world.ran == [3 * HOUR]
    world.later(1)
    assert world.ran == [3 * HOUR, 27 * HOUR]


def test_more_schedules_than_one_command_moves_each_move_once(world, beat, step_back):
    schedules = [Recurring(f"s{n}", beat.prepare(), every=60) for n in range(MANY * 2)]
    world.app.schedule(*schedules)
    world.work()
    step_back(20)
    world.work()
    world.later(59)
    assert world.ran == []
    world.later(1)
    assert world.ran == [40] * len(schedules)


def test_a_silent_worker_is_not_listed_for_the_length_of_a_step(queue, step_back):
    queue.backend.run("jobs", model.Heartbeat("silent", 12 * SECOND))
    step_back(HOUR)
    queue.backend.run("jobs", model.Heartbeat("alive", 12 * SECOND))
    assert [worker.id for worker in queue.backend.run("jobs", model.Workers())] == ["alive"]
