"""Lists over several queues: their order, their time ranges, and cursors in both directions."""

import random
from datetime import UTC, datetime

import pytest

from echomq import InvalidInput, inspection, model
from echomq.inspection import Filter, indexes
from echomq.model.job import SECOND
from echomq.model.tuning import MAX_KEEPS
from tests.inspection.support import bury, complete_next
from tests.inspection.test_listing import ids_in, pages


@pytest.fixture
def queues(app):
    return [app.queue("a"), app.queue("b")]


@pytest.fixture(params=["sorted whole", "merged by keep"])
def size(request, monkeypatch):
    monkeypatch.setattr(indexes, "_SORTED_AT_MOST", 3000 if request.param == "sorted whole" else 6)


def now(clock):
    return datetime.fromtimestamp(clock(), UTC)


def completed(queues, clock, keeps):
    ids = []
    for n, keep in enumerate(keeps):
        clock.advance(1)
        ids.append(queues[n % len(queues)].enqueue(b"x", keep=keep).id)
        complete_next(queues[n % len(queues)])
    return ids


def both_ways(queues, state, *where, limit=7):
    forth = pages(queues, state, *where, limit=limit)
    back = [forth[-1]]
    while back[0].previous:
        back.insert(0, inspection.jobs(queues, state, *where, cursor=back[0].previous, limit=limit))
    assert ids_in(back) == ids_in(forth)
    return ids_in(forth)


def test_outcomes_come_newest_first_whatever_their_keeps(queues, clock, size):
    began = now(clock)
    keeps = random.Random(1).choices([100, 110, 3600], k=60)
    keeps[30] = 105  # Rare, and hidden among the others' scores.
    ids = completed(queues, clock, keeps)
    assert both_ways(queues, "completed") == ids[::-1]
    since, until = (datetime.fromtimestamp(began.timestamp() + s, UTC) for s in (11, 41))
    assert both_ways(queues, "completed", Filter(since=since, until=until)) == ids[10:40][::-1]


def test_with_too_many_keeps_each_outcome_still_comes_once(queues, clock, size):
    ids = completed(queues[:1], clock, range(1000, 1000 + 10 * MAX_KEEPS * 3, 10))
    assert sorted(both_ways(queues, "completed")) == ids


@pytest.mark.parametrize("count", [2, 5])
def test_outcomes_that_a_dependant_needs_are_listed(app, queue, echo, clock, size, count):
    echo.enqueue(
        [echo.prepare().output for _ in range(count)], echo.using(delay=99).prepare().output
    )
    complete_next(queue, count)
    pinned = {job.id for job in queue.jobs("completed")}
    newer = completed([queue], clock, [60] * 8)
    found = both_ways([queue, app.queue("b")], "completed")
    assert (found[:8], {*found[8:]}, len(found)) == (newer[::-1], pinned, 8 + count)


def test_keeps_that_were_never_noted_are_found_by_a_sample(queue, clock):
    completed([queue], clock, [30, 3600] * 20 + [5000 + n for n in range(MAX_KEEPS - 1)])
    assert {30 * SECOND, 3600 * SECOND} <= {
        *queue.backend.run(queue.name, model.Keeps(model.State.COMPLETED))
    }


def test_pending_jobs_are_narrowed_by_time_in_every_group_and_priority(queues, clock):
    rounds = []
    for _ in range(3):
        clock.advance(10)
        ids = [
            receipt.id
            for options in ({}, {"priority": 3}, {"group": "g"}, {"group": "h", "priority": -1})
            for queue in queues
            for receipt in queue.enqueue_many([b"x"] * 20, **options)
        ]
        rounds.append((now(clock), ids))
    where = Filter(since=rounds[1][0], until=rounds[2][0])
    assert sorted(both_ways(queues, "pending", where, limit=50)) == sorted(rounds[1][1])


@pytest.mark.parametrize("where", [Filter(), Filter(tags=(("a", "1"),))], ids=["state", "tag"])
def test_a_cursor_neither_skips_nor_repeats_as_jobs_come_and_go(queues, where):
    stay = [id for queue in queues for id in bury(queue, "x", 20, tags={"a": 1})]
    page, seen = inspection.jobs(queues, "dead", where, limit=6), []
    while seen.extend(page.jobs) or page.cursor:
        for row in page.jobs[::2] + page.jobs[-1:]:
            queues[row.queue == "b"].remove(row.id)
        page = inspection.jobs(queues, "dead", where, cursor=page.cursor, limit=6)
    assert sorted(row.id for row in seen) == sorted(stay)


def test_a_search_of_every_state_starts_with_recent_jobs_and_reaches_all(queue, clock):
    old = [receipt.id for receipt in queue.enqueue_many([b"ada"] * 600, group="g")]
    clock.advance(1)
    queue.enqueue(b"ada", priority=9, keep=60)
    done = queue.claim()
    queue.complete(done.id, done.attempts)
    new = queue.enqueue(b"ada").id
    found = pages(queue, None, Filter(search="ADA"), scan=1000)
    assert ids_in(found)[:3] == [new, done.id, old[-1]]
    assert sorted(ids_in(found)) == sorted([*old, done.id, new])


@pytest.mark.parametrize("cursor", ["", "x", "ksKQ", "ksKRkmPA", "é", 5])
def test_a_bad_cursor_is_refused(queue, cursor):
    with pytest.raises(InvalidInput, match="not a cursor"):
        inspection.jobs(queue, "dead", cursor=cursor)
