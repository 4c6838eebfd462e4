"""When ticks fall, and which schedules are refused."""

import random
from datetime import UTC, datetime, timedelta
from itertools import pairwise
from zoneinfo import ZoneInfo

import pytest

from echomq import App, InvalidInput, Recurring
from echomq.model.job import SECOND, moment
from echomq.tasks import envelope
from echomq.tasks.schedules import tick_of

CHANGES = [
    ("America/New_York", "2030-03-10"),
    ("America/New_York", "2030-11-03"),
    ("Europe/Berlin", "2030-03-31"),
    ("Europe/Berlin", "2030-10-27"),
    ("Australia/Lord_Howe", "2030-04-07"),
    ("Australia/Lord_Howe", "2030-10-06"),
]
HOUR, DAY = timedelta(hours=1), timedelta(days=1)

task = App().task(lambda value=None: None, name="task")


def stamp(time):
    return round(time.timestamp() * SECOND)


def ticks(start, end, looks_every=None, **timing):
    """The ticks that make jobs, for a worker that is always on time or looks only so often."""
    schedule = Recurring("name", task.prepare(), **timing).stored._replace(due=stamp(start))
    now, found = stamp(start), []
    while True:
        tick = tick_of(schedule, now)
        if tick.job:
            found.append(moment(envelope.headers_of(tick.job[1])[envelope.TICK]))
        schedule = schedule._replace(due=tick.next, fresh=False)
        while now < tick.next:
            now = now + looks_every // timedelta(microseconds=1) if looks_every else tick.next
        if now > stamp(end):
            return found


def around(zone, day):
    midnight = datetime.fromisoformat(day).replace(tzinfo=ZoneInfo(zone))
    assert midnight.utcoffset() != (midnight + DAY).utcoffset()
    return midnight - DAY, midnight + 2 * DAY


@pytest.mark.parametrize(("zone", "day"), CHANGES)
@pytest.mark.parametrize(("hour", "minute"), [(12, 0), (1, 30), (2, 30), (2, 0)])
@pytest.mark.parametrize("looks_every", [None, timedelta(minutes=25)], ids=["prompt", "late"])
def test_a_fixed_time_ticks_once_a_day_as_clocks_change(zone, day, hour, minute, looks_every):
    start, end = around(zone, day)
    found = ticks(start, end, looks_every, cron=f"{minute} {hour} * * *", tz=zone)
    assert len(found) == 3
    for days, tick in enumerate(found):
        wanted = (start + days * DAY).replace(hour=hour, minute=minute)
        if wanted.astimezone(UTC).astimezone(start.tzinfo).time() == wanted.time():
            assert stamp(tick) == stamp(wanted)
        else:  # The time does not exist, so the tick is at the jump.
            before = (tick - timedelta(seconds=1)).astimezone(start.tzinfo)
            assert before.time() < wanted.time() < tick.astimezone(start.tzinfo).time()


@pytest.mark.parametrize(("zone", "day"), CHANGES)
@pytest.mark.parametrize("cron", ["@hourly", "15 * * * *", "45 * * * *"])
def test_an_hourly_schedule_ticks_in_each_real_hour_as_clocks_change(zone, day, cron):
    gaps = [b - a for a, b in pairwise(ticks(*around(zone, day), cron=cron, tz=zone))]
    assert len(gaps) > 68
    assert [gap for gap in gaps if gap != HOUR] == [HOUR / 2] * ("Lord_Howe" in zone)


def test_a_schedule_saved_in_the_repeated_hour_does_not_tick_in_the_past():
    second_time = datetime(2030, 11, 3, 1, 10, fold=1, tzinfo=ZoneInfo("America/New_York"))
    found = ticks(second_time, second_time + DAY + HOUR, cron="30 1 * * *", tz="America/New_York")
    assert found == [datetime(2030, 11, 4, 6, 30, tzinfo=UTC)]


@pytest.mark.parametrize(
    ("cron", "first"),
    [
        ("@hourly", "2030-01-15 11:00"),
        ("@daily", "2030-01-16"),
        (" @Midnight ", "2030-01-16"),
        ("@weekly", "2030-01-20"),
        ("@monthly", "2030-02-01"),
        ("@yearly", "2031-01-01"),
        ("@annually", "2031-01-01"),
        ("0 9 * * MON-FRI", "2030-01-16 09:00"),
        ("0 0 L * *", "2030-01-31"),
        ("0 0 29 2 *", "2032-02-29"),
        ("*/20 * * * * *", "2030-01-15 10:30:20"),
    ],
)
def test_an_expression_means_what_it_does_in_cron(cron, first):
    first = datetime.fromisoformat(first).replace(tzinfo=UTC)
    assert ticks(datetime(2030, 1, 15, 10, 30, tzinfo=UTC), first, cron=cron) == [first]


@pytest.mark.parametrize("cron", ["*/7 9-17 * * 1-5", "0 * * * *", "30 2 * * *"])
@pytest.mark.parametrize(("zone", "day"), CHANGES[::2])
def test_the_latest_missed_tick_is_the_last_that_a_prompt_worker_would_have_fired(cron, zone, day):
    start, rng = around(zone, day)[0].astimezone(UTC) - 3 * DAY, random.Random(4)
    for gap in (timedelta(days=rng.uniform(3, 8)) for _ in range(10)):
        prompt = ticks(start, start + gap, cron=cron, tz=zone)
        assert ticks(start, start + gap, gap, cron=cron, tz=zone) == prompt[-1:]


@pytest.mark.parametrize("timing", [{"every": 1}, {"cron": "* * * * * *"}], ids=str)
def test_millions_of_missed_ticks_are_not_counted_one_by_one(timing):
    start, gap = datetime(2030, 1, 1, tzinfo=UTC), 3650 * DAY
    assert ticks(start, start + gap, gap, **timing) == [start + gap]


@pytest.mark.parametrize(
    ("given", "meant"),
    [
        ("0 9 * * SAT-SUN", "0 9 * * 6,0"),
        ("0 9 * * mon-sun", "0 9 * * *"),
        ("0 9 * * FRI-MON,3", "0 9 * * 0,1,3,5,6"),
        ("0 9 * * 7-2", "0 9 * * 0-2"),
        ("0 9 * * 5-7", "0 9 * * 0,5,6"),
        ("0 22-2 1 * *", "0 0-2,22,23 1 * *"),
        ("0 21-4/3 1 * *", "0 0,3,21 1 * *"),
        ("0 0 30-2 NOV-FEB *", "0 0 1,2,30,31 1,2,11,12 *"),
        ("*/60 */24 1 * *", "0 0 1 * *"),
    ],
)
def test_a_range_may_wrap_around(given, meant):
    year = datetime(2030, 1, 1, tzinfo=UTC), datetime(2031, 1, 1, tzinfo=UTC)
    assert ticks(*year, cron=given) == ticks(*year, cron=meant) != []


def test_a_stored_expression_that_is_now_refused_still_fires():
    schedule = Recurring("name", task.prepare(), cron="*/30 * * * *").stored
    spec = schedule.spec.replace(b"*/30", b"*/90")
    tick = tick_of(schedule._replace(spec=spec, due=3600 * SECOND, fresh=False), 3600 * SECOND)
    assert tick.job
    assert tick.next == 7200 * SECOND


REFUSED = [
    ({"cron": "every day"}, "bad cron expression 'every day': Wrong number of fields"),
    ({"cron": "61 * * * *"}, "Bad minute"),
    ({"cron": "0 0 30 2 *"}, "Bad day-of-month"),
    ({"cron": "0 0 */20 * 1#2"}, "it is never due"),
    ({"cron": "*/90 * * * *"}, r"use every=timedelta\(minutes=90\)"),
    ({"cron": "0 1-23/36 * * *"}, r"use every=timedelta\(hours=36\)"),
    ({"cron": "0 0 * * MON/14"}, r"use every=timedelta\(days=14\)"),
    ({"cron": "0 0 L/2 * *"}, "takes no step"),
    ({"cron": "0 0 * * MONDAY"}, "SUN to SAT"),
    ({"cron": "@reboot"}, "bad cron expression"),
    ({"cron": 5}, "cron must be a string"),
    ({"cron": "@daily", "tz": "Mars/Olympus"}, "unknown time zone 'Mars/Olympus'"),
    ({"cron": "@daily", "tz": "Europe"}, "unknown time zone"),
    ({"cron": "@daily", "tz": ""}, "unknown time zone"),
    ({"every": 0}, "every must be more than 0"),
    ({"every": "1m"}, "every must be seconds or a timedelta"),
    ({"every": 1, "missed": "some"}, "missed is 'latest', 'skip' or 'all'"),
    ({"every": 1, "overlap": "queue"}, "overlap 'allow' or 'skip'"),
]


@pytest.mark.parametrize(("timing", "complaint"), REFUSED, ids=str)
def test_bad_timing_fails_at_declaration_and_declares_nothing(timing, complaint):
    app, options = App(), timing.copy()
    kind = next(iter(options))
    with pytest.raises(InvalidInput, match=complaint):
        getattr(app, kind)(options.pop(kind), **options)(lambda: None)
    assert not app.tasks


@pytest.mark.parametrize(
    ("call", "timing", "complaint"),
    [
        (task.prepare(), {}, "either cron= or every="),
        (task.prepare(), {"every": 1, "cron": "@daily"}, "either cron= or every="),
        (task, {"every": 1}, "a call from task.prepare"),
        (task.prepare(task.prepare().output), {"every": 1}, "no id or dependency"),
        (task.using(id="JOB0Nc1aZxKq9P").prepare(), {"every": 1}, "no id or dependency"),
        (task.using(at=datetime.now(UTC)).prepare(), {"every": 1}, "a fixed time"),
        (task.using(expires=datetime.now(UTC)).prepare(), {"every": 1}, "a fixed time"),
        (task.prepare(bytes(70_000)), {"every": 1}, "limit of 65,536 bytes"),
    ],
)
def test_a_call_that_cannot_recur_is_refused(call, timing, complaint):
    with pytest.raises(InvalidInput, match=complaint):
        Recurring("name", call, **timing)


def test_a_scheduled_function_must_need_no_arguments():
    with pytest.raises(InvalidInput, match="missing a required argument: 'tenant'"):
        App().cron("@daily")(lambda tenant: None)
