import pytest

from echomq import Recurring, State, inspection
from echomq.inspection.overview import Overviews
from tests.inspection.support import beat, complete_next, kill_next


def test_a_summary_has_depths_limits_and_the_oldest_wait(app, queue, clock):
    queue.enqueue_many([b"a"] * 4)
    queue.enqueue(b"later", delay=500)
    kill_next(queue, "boom")
    complete_next(queue)
    clock.advance(42)
    queue.limit(concurrency=8, rate="600/min")
    queue.limit_groups(ordered=True)
    queue.pause()
    beat(queue)
    [found] = inspection.summaries(app.bus)
    stored = {state: count for state, count in found.counts.items() if count}
    assert stored == {State.PENDING: 2, State.SCHEDULED: 1, State.DEAD: 1}
    assert (found.completed_total, found.failed_total, found.workers) == (1, 1, 1)
    assert found.oldest_age == 42
    assert (str(found.limits), str(found.group_limits)) == ("paused, 8 at once, 600/min", "ordered")


def test_looking_at_a_queue_does_not_create_it(app, queue):
    found = inspection.summary(queue)
    assert (found.oldest_age, found.recent, inspection.history(queue)) == (None, None, [])
    assert inspection.jobs(queue, "dead").jobs == inspection.groups(queue) == []
    assert app.bus.queue_names() == []


def test_history_gives_rates_and_merges_samples_to_fit(queue, clock):
    clock.advance(-clock() % 20)
    beat(queue)
    for count in (10, 30, 0, 20):
        queue.enqueue_many([b"x"] * count)
        clock.advance(4)
        complete_next(queue, count or 1)
        clock.advance(6)
        beat(queue)
    rates = inspection.history(queue, 40)
    assert [(r.completed, r.wait) for r in rates] == [(1, 4), (3, 4), (0, None), (2, 4)]
    assert [r.completed for r in inspection.history(queue, 40, points=2)] == [2, 1]
    assert [r.completed for r in inspection.history(queue, seconds=20)] == [0, 2]
    assert inspection.summary(queue).recent.completed == 60 / 50


def test_an_overview_measures_between_its_own_looks(app, queue, clock):
    queue.enqueue_many([b"x"] * 12)
    overviews = Overviews(app.bus)
    assert overviews.take().queues[0].recent is None
    complete_next(queue, 10)
    kill_next(queue, "boom 7")
    running = queue.claim(lease=30)
    clock.advance(2)
    overview = overviews.take()
    assert (overview.queues[0].recent.completed, overview.queues[0].recent.failed) == (5, 0.5)
    assert [job.id for job in overview.running] == [running.id]
    assert [group.kind for group in overview.deaths] == ["boom <n>"]


def test_groups_come_by_backlog_with_the_limits_in_force(queue):
    for name, count in {"small": 1, "large": 5, "medium": 3}.items():
        queue.enqueue_many([b"x"] * count, group=name)
    queue.limit_groups(concurrency=2)
    queue.group("medium").limit(concurrency=7)
    found = [(g.name, g.pending, g.limits.concurrency) for g in inspection.groups(queue)]
    assert found == [("large", 5, 2), ("medium", 3, 7), ("small", 1, 2)]
    assert [g.name for g in inspection.groups(queue, offset=1, limit=1)] == ["medium"]


def test_a_worker_of_two_queues_is_listed_once_until_it_falls_silent(app, clock):
    for name in ("a", "b"):
        beat(app.queue(name), host="box", pid=7, a_later_field=1)
    [worker] = inspection.workers(app.bus)
    assert (worker.host, worker.pid, worker.queues) == ("box", 7, ["a", "b"])
    clock.advance(61)
    assert inspection.workers(app.bus) == []


def test_schedules_give_their_next_tick(app, queue, echo, clock):
    app.schedule(Recurring("often", echo.prepare(), every=90))
    [found] = inspection.schedules(queue)
    assert (found.name, found.task) == ("often", "shop.echo")
    assert (found.next - clock.now).total_seconds() == pytest.approx(90)
