"""Every reader of pending jobs also sees those that wait for named limiters."""

from datetime import UTC, datetime
from itertools import pairwise

import pytest

from echomq import inspection
from echomq.inspection import Filter
from echomq.model import State
from echomq.model.tuning import OLDEST_READS
from echomq.tasks import bulk
from echomq.tasks.filters import ANY
from tests.inspection.support import limited


@pytest.fixture
def ids(queue):
    """Of jobs with and without a group, a limiter, a key and a priority."""
    found = []
    for group in (None, "g"):
        found.append(queue.enqueue(b"job", group=group).id)
        for key in (None, "k", 'é "\t'):
            found += limited(queue, "api", key, 2, group=group)
            found += limited(queue, "api", key, group=group, priority=3, tags=(("t", "v"),))
    return found


def listed(queue, where=ANY, **options):
    return inspection.jobs(queue, "pending", where, **options)


def test_they_are_counted_with_their_queue_and_their_group(queue, ids):
    found, [group] = inspection.summary(queue), inspection.groups(queue)
    assert found.counts[State.PENDING] == queue.counts().pending == len(ids) == 20
    assert (found.groups, group.name, group.pending) == (1, "g", 10)


def test_pages_go_through_them_both_ways(queue, ids):
    pages = [listed(queue, limit=3)]
    while pages[-1].cursor:
        pages.append(listed(queue, limit=3, cursor=pages[-1].cursor))
    assert sorted(job.id for page in pages for job in page.jobs) == sorted(ids)
    for before, page in pairwise(pages):
        assert listed(queue, limit=3, cursor=page.previous).jobs == before.jobs
    assert sorted(job.id for job in queue.jobs("pending", limit=50)) == sorted(ids)


def test_filters_find_them(queue, ids, clock):
    assert {job.id for job in listed(queue, Filter(group="g")).jobs} == {*ids[10:]}
    assert len(listed(queue, Filter(tags=(("t", "v"),))).jobs) == 6
    clock.advance(10)
    since = datetime.fromtimestamp(clock(), UTC)
    clock.advance(10)
    later = [*limited(queue, "api", "k", 20), *limited(queue, "api", group="g")]
    assert {job.id for job in listed(queue, Filter(since=since)).jobs} == {*later}
    assert {job.id for job in listed(queue, Filter(until=since)).jobs} == {*ids}


def test_find_sees_them(app):
    task = app.task(lambda word: word, name="ask", limits=[app.limiter("api", rate="1/s")])
    wanted = {task.using(group=group).enqueue("needle").id for group in (None, "g")}
    task.enqueue("hay")
    assert {match.id for match in app.find(text="needle", state="pending")} == wanted


@pytest.mark.parametrize("action", ["cancel", "remove", "purge"])
def test_a_change_to_all_pending_jobs_leaves_none(app, queue, ids, action):
    if action == "purge":
        assert queue.purge("pending") == len(ids)
    else:
        matches = [m for part in inspection.select([queue], [State.PENDING]) for m in part.matches]
        assert len(matches) == len(ids)
        list(inspection.change(app.bus, bulk.Action(action), matches))
    found = inspection.summary(queue)
    assert (found.counts[State.PENDING], found.groups, found.limiters) == (0, 0, [])


@pytest.mark.parametrize("by", ["key", "group"])
@pytest.mark.parametrize(("others", "backlog"), [(3, 1), (150, 1), (OLDEST_READS + 50, 100)])
def test_the_oldest_is_found_among_many_keys_or_groups(queue, clock, by, others, backlog):
    names = [f"n{n:03}" for n in range(others)]
    first = [id for name in names for id in limited(queue, "api", **{by: name})]
    clock.advance(10)
    limited(queue, "api", count=backlog, **{by: f"n{others - 2:03}x"})
    clock.advance(100)
    for name in names:
        limited(queue, "api", count=2, **{by: name})
    limited(queue, "api", count=OLDEST_READS)
    for id in first:
        queue.remove(id)
    assert inspection.summary(queue).oldest_age == 100
