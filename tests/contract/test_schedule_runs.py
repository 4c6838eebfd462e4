"""A schedule's runs, and running, pausing and resuming one."""

from datetime import UTC, datetime, timedelta

import pytest

from echomq import App, InvalidInput, Recurring, current, model
from echomq.model import Admission, NameKind

START = datetime(2030, 1, 1, tzinfo=UTC)


@pytest.fixture
def task(world):
    @world.app.task(name="beat", queue="a", retries=0, keep=0)
    def beat(tenant=""):
        world.ran.append((current().tick - START).total_seconds())
        if tenant == "bad" or world.ran[-1] in world.failing:
            raise RuntimeError("é" * 200 if tenant == "bad" else "a bad tick")

    return beat


def outcomes(world, name="s"):
    runs = world.app.schedule_runs(name, queue="a")
    return [((run.at - START).total_seconds(), run.outcome) for run in runs]


def failing(world):
    return world.tap.run("a", model.ListNames(NameKind.FAILING_SCHEDULES))


def fire(world, seconds):
    """As a worker whose slots are all taken would."""
    world.app.queue("a").pause()
    world.later(seconds)
    world.app.queue("a").resume()


def test_each_schedule_has_its_own_runs_though_their_jobs_are_gone(world, task):
    world.app.schedule(*(Recurring(name, task.prepare(name), every=60) for name in ("ok", "bad")))
    world.later(60)
    world.later(60)
    [dead, _] = world.app.schedule_runs("bad", queue="a")
    assert dead.kept
    assert world.app.handle(dead.job).status().state == "dead"
    world.app.queue("a").purge()
    assert outcomes(world, "ok") == [(120, "completed"), (60, "completed")]
    assert world.app.schedule_runs("bad", queue="a")[0] == dead._replace(kept=False)
    assert dead.error == "RuntimeError: " + "é" * 73
    assert failing(world) == ["bad"]
    world.app.unschedule("bad", queue="a")
    assert failing(world) == []


def test_a_failure_in_the_night_outlasts_later_runs_within_a_bound(world, task):
    world.app.schedule(Recurring("s", task.prepare(), every=1))
    world.failing.update(range(1, 8))
    for _ in range(20):
        world.later(1)
    expected = [(n, "completed") for n in range(20, 10, -1)] + [
        (n, "dead") for n in range(7, 2, -1)
    ]
    assert outcomes(world) == expected
    assert failing(world) == []


def test_a_run_that_later_ticks_pushed_out_still_counts(world, task):
    world.app.schedule(Recurring("s", task.prepare(), every=1, missed="all"))
    fire(world, 12)
    job = world.app.queue("a").claim()
    world.app.queue("a").fail(job.id, job.attempts, "late")
    assert outcomes(world)[-2:] == [(3, "pending"), (1, "dead")]
    assert failing(world) == ["s"]


def test_a_run_follows_its_job_through_replay_cancel_and_removal(world, task):
    world.app.schedule(Recurring("s", task.prepare(), every=60))
    world.failing.update([60, 120])
    world.later(60)
    world.later(60)
    fire(world, 60)
    fire(world, 60)
    removed, cancelled, dead, replayed = (r.job for r in world.app.schedule_runs("s", queue="a"))
    queue = world.app.queue("a")
    queue.remove(removed), queue.cancel(cancelled), queue.cancel(dead), queue.replay(replayed)
    assert outcomes(world) == [(240, "unknown"), (180, "cancelled"), (120, "dead"), (60, "pending")]
    assert failing(world) == ["s"]
    world.failing.clear()
    world.work()
    assert (outcomes(world)[-1], failing(world)) == ((60, "completed"), [])


@pytest.mark.parametrize(
    ("missed", "expected"),
    [("latest", [(1800, "completed"), (600, "missed")]), ("skip", [(600, "missed")])],
)
def test_missed_ticks_are_noted(world, task, missed, expected):
    world.app.schedule(Recurring("s", task.prepare(), every=600, missed=missed))
    world.later(1900)
    assert outcomes(world) == expected


def test_skipped_ticks_share_an_entry_and_a_run_by_hand_obeys_overlap(world, task):
    world.app.schedule(Recurring("s", task.prepare(), every=60, overlap="skip"))
    first = world.app.run_schedule("s", queue="a")
    for _ in range(12):
        fire(world, 60)
    again = world.app.run_schedule("s", queue="a")
    assert (first.admission, again.admission) == (Admission.ENQUEUED, Admission.DUPLICATE)
    skipped, run = world.app.schedule_runs("s", queue="a")
    assert (skipped.outcome, skipped.ticks, skipped.job) == ("skipped", 12, first.id)
    assert (run.outcome, run.manual, run.job) == ("pending", True, again.id)


def test_a_run_by_hand_leaves_the_next_tick(world, task):
    world.app.schedule(Recurring("s", task.prepare(), every=60))
    world.later(20)
    world.app.run_schedule("s", queue="a")
    world.later(40)
    assert sorted(world.ran) == [20, 60]


@pytest.mark.parametrize("timing", [{"every": 600}, {"cron": "*/10 * * * *"}], ids=str)
def test_a_resume_keeps_in_step_and_makes_up_for_nothing(world, task, timing):
    app = world.app
    app.schedule(Recurring("s", task.prepare(), missed="all", **timing))
    assert [app.pause_schedule("s", queue="a") for _ in "12"] == [True, False]
    world.later(1900)
    assert app.schedules("a")[0].paused
    assert [app.resume_schedule("s", queue="a") for _ in "12"] == [True, False]
    world.later(499)
    assert world.ran == []
    world.later(1)
    assert outcomes(world) == [(2400, "completed")]


def test_a_pause_survives_deploys_and_a_step_of_the_clock(world, clock):
    def deploy(seconds):
        app = App(world.app.bus, name="shop")
        app.every(seconds, name="s", queue="a")(lambda: world.ran.append(seconds))
        world.work(app=app)
        return app

    deploy(60).pause_schedule("s", queue="a")
    for seconds in (60, 30):
        world.later(600, app=deploy(seconds))
    world.tap.run("a", model.Exchange())
    clock._micros -= 100 * 10**6
    app = deploy(30)
    assert world.ran == []
    assert world.tap.run("a", model.Status()).paused_schedules == 1
    app.resume_schedule("s", queue="a")
    assert app.schedules("a")[0].next - START <= timedelta(seconds=1130)
    world.later(30, app=app)
    assert world.ran == [30]


@pytest.mark.parametrize("call", ["run_schedule", "pause_schedule", "schedule_runs"])
def test_a_wrong_name_is_refused(world, call):
    with pytest.raises(InvalidInput, match="has no schedule 'nope'"):
        getattr(world.app, call)("nope", queue="a")
