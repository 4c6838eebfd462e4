"""Release 0.1.0 changes groups and deletes schedules without their indexes."""

import msgpack
import pytest

from echomq import App, Recurring, inspection, model
from echomq.inspection import NameKind
from echomq.inspection.doctor import diagnose
from echomq.model.job import SECOND
from echomq.styles import BLOCKING, block
from tests.inspection.support import beat, kill_next


@pytest.fixture
def app(url, clock):
    with App(url, clock=clock) as app:
        yield app


@pytest.fixture
def write(app):
    def write(command, key, *arguments):
        backend = app.bus.backend
        name = backend.target.key("default", key)
        return block(backend.call(BLOCKING, "default", command, name, *arguments))

    return write


@pytest.mark.parametrize("others", [0, 300])
def test_its_pauses_count_before_and_after_a_worker_indexes_them(app, queue, write, others):
    queue.backend.run(queue.name, model.Cap(None))
    for n in range(others):
        queue.enqueue(b"", group=f"g{n}")
    queue.group("resumed").pause()
    write("HDEL", "groups", "resumed")
    for name in ("old", "older"):
        write("HSET", "groups", name, msgpack.packb({"paused": True, "concurrency": 2}))
    for _ in range(2):
        for kind in (NameKind.STOPPED_GROUPS, NameKind.LIMITED_GROUPS):
            assert inspection.find_names(queue, kind).names == ["old", "older"]
        assert "2 paused groups" in [finding.text for finding in diagnose(app.bus)]
        beat(queue)
    status = inspection.summary(queue).status
    assert (status.paused_groups, status.groups_indexed) == (2, bool(others))


def test_a_failing_schedule_that_it_deleted_stops_counting(app, queue, echo, write):
    app.schedule(Recurring("s", echo.prepare(), every=60))
    app.run_schedule("s")
    kill_next(queue, "boom")
    write("HDEL", "schedules", "s"), write("ZREM", "ticks", "s")
    beat(queue)
    assert inspection.summary(queue).status.failing_schedules == 0


def test_a_paused_schedule_that_it_replaced_is_paused_again(app, queue, echo, write, clock, drain):
    schedule = Recurring("s", echo.prepare(), every=60)
    app.schedule(schedule)
    app.pause_schedule("s")
    now = round(clock() * SECOND)
    record = ["new", now, False, False, schedule.stored.spec]
    write("HSET", "schedules", "s", msgpack.packb(record, use_bin_type=False))
    write("ZADD", "ticks", now, "s")
    drain()
    assert app.schedules()[0].paused
    assert app.schedule_runs("s") == []
