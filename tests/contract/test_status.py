"""Late and lost workers, and finding groups."""

import pytest

from echomq import inspection, model
from echomq.model import NameKind, Scope
from echomq.model.job import SECOND
from echomq.model.tuning import MAX_LOST_WORKERS


@pytest.fixture
def run(world):
    return lambda command: world.tap.run("jobs", command)


def test_a_worker_is_late_then_lost_then_forgotten_unless_it_signs_off(run, clock):
    for id in ("killed", "stopped", "clean"):
        run(model.Heartbeat(id, 12 * SECOND))
    run(model.Heartbeat("clean", 0))
    seen = []
    for seconds in (7, 1, 4):
        clock.advance(seconds)
        seen.append(run(model.Status())[:3])
    assert seen == [(2, 0, 0), (0, 2, 0), (0, 0, 2)]
    run(model.Exchange(promote=True))
    assert [w.id for w in run(model.Presences())[1]] == ["killed", "stopped"]
    assert run(model.Workers()) == []
    run(model.Heartbeat("stopped", 12 * SECOND))
    assert run(model.Status())[:3] == (1, 0, 1)
    run(model.Heartbeat("stopped", 0))
    clock.advance(3600)
    assert run(model.Presences())[1] == []


def test_only_the_latest_lost_workers_are_kept(run, clock):
    for n in range(MAX_LOST_WORKERS + 5):
        run(model.Heartbeat(f"w{n}", SECOND + n))
    clock.advance(2)
    for _ in range(2):
        assert {w.id for w in run(model.Presences())[1]} == {f"w{n}" for n in range(5, 105)}
        assert run(model.Status()).lost_workers == MAX_LOST_WORKERS
        run(model.Exchange(promote=True))


def fill(run, names):
    for start in range(0, len(names), 250):
        run(model.Enqueue([(model.Options(group=g), [b""]) for g in names[start : start + 250]]))


@pytest.mark.parametrize("others", [0, 300])
@pytest.mark.parametrize("has_worker", [False, True])
def test_stopped_and_limited_groups_are_listed(world, run, clock, others, has_worker):
    queue = world.app.queue("jobs")
    fill(run, [f"g{n}" for n in range(others)])
    if has_worker:
        run(model.Heartbeat("w", SECOND))
    for name in ("paused", "resumed"):
        queue.group(name).pause()
    queue.group("resumed").resume()
    queue.group("held").hold(60), queue.group("was held").hold(1)
    queue.group("unordered").limit(ordered=False)
    for value in (3, None):
        run(model.Limit(Scope.GROUP, {"concurrency": value}, "lifted"))
    clock.advance(2)
    assert run(model.Status())[3:6] == (1, 1, 1)
    stopped = inspection.find_names(queue, NameKind.STOPPED_GROUPS)
    assert (sorted(stopped.names), stopped.count) == (["held", "paused"], 2)
    assert inspection.find_names(queue, NameKind.LIMITED_GROUPS).names == ["unordered"]


def test_part_of_a_name_is_taken_literally_in_any_case(world, run):
    names = ["Acme", "acme-eu", "a*", "a?[x]", "back\\slash", "né", "b^-c"]
    fill(run, names)
    for text in ["ACM", "*", "?[", "]", "\\", "é", "^-", "nope", "a"]:
        found = inspection.find_names(world.app.queue("jobs"), NameKind.GROUPS, text).names
        assert sorted(found) == sorted(name for name in names if text.lower() in name.lower())


def test_a_search_that_is_cut_short_says_how_far_it_got_and_goes_on(world, run):
    queue, names = world.app.queue("jobs"), [f"g{n}" for n in range(2500)]
    fill(run, names)
    first = inspection.find_names(queue, NameKind.GROUPS, "99", steps=1)
    rest = inspection.find_names(queue, NameKind.GROUPS, "99", start=first.resume)
    assert (first.searched, first.total, rest.resume) == (2000, 2500, None)
    assert {*first.names, *rest.names} == {name for name in names if "99" in name}
