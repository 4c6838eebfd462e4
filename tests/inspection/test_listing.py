import pytest

from echomq import inspection
from echomq.inspection import Filter, walk
from tests.inspection.support import kill_next


def pages(queue, state, *where, **options):
    found = [inspection.jobs(queue, state, *where, **options)]
    while found[-1].cursor is not None:
        found.append(inspection.jobs(queue, state, *where, cursor=found[-1].cursor, **options))
    return found


def ids_in(found):
    return [job.id for page in found for job in page.jobs]


@pytest.mark.parametrize("limit", [7, 256, 300])
def test_cursors_visit_every_job_once(queue, limit):
    ids = [receipt.id for receipt in queue.enqueue_many([b"x"] * 300)]
    found = pages(queue, "pending", limit=limit)
    assert ids_in(found) == ids
    assert len(found) == -(-300 // limit)


def test_dead_jobs_come_newest_first_though_more_die_between_pages(queue, clock):
    queue.enqueue_many([b"x"] * 6)
    dead = [clock.advance(1) or kill_next(queue, "boom") for _ in range(5)]
    first = inspection.jobs(queue, "dead", limit=2)
    clock.advance(1)
    kill_next(queue, "boom")
    assert ids_in([first, inspection.jobs(queue, "dead", cursor=first.cursor)]) == dead[::-1]


def test_a_scan_stops_at_its_budget_and_goes_on_from_its_cursor(queue, echo):
    queue.enqueue_many([b"raw"] * 250)
    needle = echo.enqueue(1, key="v")
    found = pages(queue, "pending", Filter(task="echo"), scan=100)
    assert [(page.scanned, len(page.jobs)) for page in found] == [(100, 0), (100, 0), (51, 1)]
    [row] = found[-1].jobs
    assert (row.id, row.task, row.arguments) == (needle.id, "shop.echo", "1, key='v'")


def test_large_payloads_end_a_scan_early_and_lose_no_job(queue, monkeypatch):
    monkeypatch.setattr(walk, "SCAN_BYTES", 1 << 20)
    ids = [receipt.id for receipt in queue.enqueue_many([b"x" * 400_000] * 7)]
    found = pages(queue, "pending")
    assert [len(page.jobs) for page in found] == [3, 3, 1]
    assert ids_in(found) == ids
    assert len(found[0].jobs[0].arguments) < 300


def test_every_part_of_a_filter_must_fit(queue, echo):
    def die(group, error):
        echo.using(group=group).enqueue()
        return kill_next(queue, error)

    def chosen(**parts):
        return {job.id for job in inspection.jobs(queue, "dead", Filter(**parts)).jobs}

    a, b, c = die("acme", "Timeout 30"), die("zeta", "Timeout 31"), die("acme", "Refused")
    assert chosen(group="acme") == {a, c}
    assert chosen(error="timeout") == chosen(error="out <n>") == {a, b}
    assert chosen(error="timeout", group="acme", task="shop.echo") == {a}
    assert chosen(kind="Timeout <n>") == {a, b}
    assert chosen(task="cho") == chosen(kind="Timeout") == set()


def test_dead_jobs_are_grouped_by_kind_and_replayed_by_it(queue, echo, clock):
    for error in ("no user 1", "disk full", "no user 22", "no user 333"):
        newest = echo.enqueue().id
        clock.advance(10)
        kill_next(queue, error)
    users, disk = inspection.dead_by_error(queue).groups
    assert (users.kind, users.count, users.tasks) == ("no user <n>", 3, {"shop.echo": 3})
    assert (users.example, users.error, disk.count) == (newest, "no user 333", 1)
    assert (users.last - users.first).total_seconds() == 30
    partial = inspection.dead_by_error(queue, scan=2)
    assert (partial.scanned, partial.total) == (2, 4)
    assert inspection.replay(queue, Filter(kind=users.kind)) == 3
    assert [job.last_error for job in queue.jobs("dead")] == ["disk full"]
