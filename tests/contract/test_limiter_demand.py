"""How many jobs could start now when they need named limiters, against what workers start."""

import random

import pytest

from echomq import model
from echomq.inspection import demand, summary
from echomq.model import Scope
from echomq.model.job import SECOND
from echomq.model.tuning import COST_READS, SAMPLED
from echomq.queue.needs import Need, write_needs
from tests.contract.test_demand import IDLE, ONE_WORKER
from tests.contract.test_limiters import site as site


@pytest.fixture
def queue(site):
    return site.bus.queue("jobs")


def waits(queue):
    return {w.limiter: (w.pending, w.waiting, w.reason) for w in summary(queue).limiters}


def add_many(site, needs_and_groups, count=1):
    runs = []
    for need, group in needs_and_groups:
        needs, costs = write_needs([need])
        runs.append((model.Options(group=group, needs=needs, costs=costs), [b"j"] * count))
    for n in range(0, len(runs), 50):
        site.both("jobs", model.Enqueue(runs[n : n + 50]))


@pytest.mark.parametrize("group", [None, "g"])
def test_jobs_count_as_far_as_their_limiter_has_room(site, queue, clock, group):
    site.limit("api", rate="3/h")
    site.add("a", "api", count=10, group=group)
    site.add("b", count=2, group=group)
    assert (demand(queue).startable, demand(queue).is_estimate) == (5, False)
    assert waits(queue) == {"api": (10, 7, "full")}
    assert len(site.worker().run()) == 5
    assert demand(queue) == IDLE
    clock.advance(3570)
    assert demand(queue) == ONE_WORKER
    clock.advance(31)
    assert demand(queue).startable == 3


def test_a_long_groups_jobs_are_not_counted_twice(site, queue):
    site.limit("api", concurrency=4)
    for _ in range(2):
        site.add("a", "api", count=200, group="g")
        site.add("b", count=200, group="g")
    assert demand(queue).startable == 404


def test_a_queue_keeps_a_worker_to_wait_for_a_place_that_another_queue_holds(site, queue):
    site.limit("api", concurrency=1)
    site.add("o", "api", queue="other")
    assert site.worker("other").claim() == "o"
    site.add("a", "api")
    assert demand(queue) == ONE_WORKER
    queue.pause()
    assert demand(queue) == IDLE


def test_a_limiter_with_no_limits_needs_a_worker_to_declare_it(site, queue):
    site.add("a", "api", count=3)
    assert (demand(queue), waits(queue)) == (ONE_WORKER, {"api": (3, 3, "undefined")})


@pytest.mark.parametrize("key", [None, "k"])
def test_a_pause_needs_no_worker_and_a_hold_needs_one_before_it_ends(site, queue, clock, key):
    limiter, prefix = site.limit("api", concurrency=5).using(key=key), "key-" * bool(key)
    site.add("a", Need("api", "k"), count=2)
    limiter.pause()
    assert (demand(queue), waits(queue)) == (IDLE, {"api": (2, 2, prefix + "paused")})
    limiter.resume()
    limiter.hold(100)
    assert (demand(queue), waits(queue)) == (IDLE, {"api": (2, 2, prefix + "held")})
    clock.advance(50)
    assert demand(queue) == ONE_WORKER
    clock.advance(50)
    assert (demand(queue).startable, waits(queue)) == (2, {"api": (2, 0, None)})


def test_jobs_wait_only_for_their_tightest_limiter_and_each_for_its_own_reason(site, queue):
    site.limit("loose", concurrency=4)
    site.limit("tight", concurrency=1).using(key="a").pause()
    site.add("a", "loose", Need("tight", "a"), count=6)
    site.add("b", "loose", Need("tight", "b"), count=9)
    loose, tight = summary(queue).limiters
    assert (loose.pending, loose.waiting, tight.waiting) == (15, 0, 14)
    assert str(tight) == "6 jobs wait for the limiter 'tight', which has a paused key"


def test_a_paused_group_leaves_the_room_to_the_others(site, queue):
    site.limit("api", concurrency=3)
    queue.group("a").pause()
    site.add("a", "api", count=5, group="a")
    assert demand(queue) == IDLE
    site.add("b", "api", count=5, group="b")
    assert demand(queue).startable == 3


def test_delayed_jobs_and_those_of_an_ordered_group_wait_for_their_limiter_too(site, queue, clock):
    limiter = site.limit("api", concurrency=3)
    queue.group("g").limit(ordered=True)
    site.add("a", "api", count=4, group="g")
    site.add("b", "api", delay=SECOND)
    clock.advance(1)
    assert demand(queue).startable == 2
    limiter.pause()
    assert demand(queue) == IDLE
    assert (site.worker().run(), demand(queue)) == ("", IDLE)
    limiter.resume()
    clock.advance(1)
    assert demand(queue).startable == len(site.worker().claim()) == 2


def test_a_job_that_costs_more_than_the_rate_needs_a_worker_to_end_it(site, queue):
    site.limit("api", rate="3/h")
    site.add("a", Need("api", cost=2))
    site.worker().run()
    site.add("b", Need("api", cost=4))
    assert (demand(queue).startable, demand(queue).slots) == (0, 1)


@pytest.mark.parametrize("limits", [{"concurrency": 2}, {"concurrency": 900}, {"rate": "2/h"}])
def test_many_keys_of_very_different_sizes_are_estimated_closely(site, queue, limits):
    site.limit("api", **limits)
    add_many(site, [(Need("api", f"k{n}"), None) for n in range(400)], count=3)
    site.add("j", Need("api", "large"), count=250)
    expected = 400 * 3 + 250 if limits == {"concurrency": 900} else 401 * 2
    assert demand(queue).is_estimate
    assert demand(queue).startable == pytest.approx(expected, rel=0.03)
    read = site.both("jobs", model.Candidates()).subqueues
    assert len(read) <= SAMPLED + 2
    assert sum(len(each.first) for each in read) <= COST_READS


@pytest.mark.parametrize("key", [None, "k"])
def test_many_groups_share_the_room_of_one_limiter(site, queue, key):
    site.limit("api", concurrency=20)
    add_many(site, [(Need("api", key), f"g{n}") for n in range(400)])
    assert demand(queue).startable == 20


def test_a_rare_limiter_is_found_among_many_subqueues(site, queue):
    site.limit("api", rate="1/h")
    add_many(site, [(Need("api", f"k{n}"), None) for n in range(300)], count=2)
    worker = site.worker()
    while worker.run():
        pass
    site.add("a", "typo")
    site.add("a", "a-name-that-is-longer-than-the-keys")
    found = waits(queue)
    assert found["typo"] == found["a-name-that-is-longer-than-the-keys"] == (1, 1, "undefined")
    assert found["api"][0] == pytest.approx(300, rel=0.05)


def test_a_sample_keeps_a_worker_unless_the_whole_limiter_is_stopped(site, queue):
    limiter = site.limit("api", rate="1/h")
    add_many(site, [(Need("api", f"k{n}"), None) for n in range(150)], count=2)
    worker = site.worker()
    while worker.run():
        pass
    assert (demand(queue).startable, demand(queue).slots) == (0, 1)
    limiter.pause()
    assert demand(queue).slots == 0


def change_at_random(site, queue, draw):
    pick, name = draw.choice, queue.name
    group, key = pick([None, None, "a", "b"]), pick("kl")
    keys = {"p": None, "q": key}
    match pick(["enqueue"] * 3 + ["group", "limiter"]):
        case "enqueue":
            names = pick(["p", "p", "q", "pq", ""])
            needs = [Need(name + n, keys[n], pick([1, 1, 1, 2])) for n in names]
            options = {"group": pick([group] * 5 + ["ordered"]), "priority": pick([0, 0, 1])}
            site.add("j", *needs, count=draw.randint(1, 4), queue=name, **options)
        case "group":
            changes = {"concurrency": pick([None, None, 2]), "paused": draw.random() < 0.1}
            changes["rate"] = pick([None, None, (4, 100 * SECOND)])
            site.both(
                name, model.Limit(Scope.GROUP if group else Scope.QUEUE, changes, group or "")
            )
        case "limiter":
            limiter = site.bus.limiter(name + (n := pick("pq"))).using(key=pick([None, keys[n]]))
            limiter.limit(concurrency=pick([None, 2, 5]), rate=pick([None, "3/min", "9/min"]))


def test_it_is_what_a_worker_with_unlimited_slots_starts(site, clock):
    exact = 0
    for seed in range(25):
        queue, draw = site.bus.queue(f"q{seed}"), random.Random(seed)
        worker = site.worker(queue.name)
        queue.group("ordered").limit(ordered=True)
        for name in "pq":
            site.limit(queue.name + name, concurrency=4)
        for _ in range(6):
            for _ in range(3):
                change_at_random(site, queue, draw)
            clock.advance(draw.choice([31, 100]))
            found, started = demand(queue), len(worker.claim())
            worker.end()
            assert found.slots or not started, seed
            if not found.is_estimate:
                assert found.startable == started, seed
                exact += bool(started)
    assert exact > 40


def test_a_reading_counts_a_limiters_own_keys_and_tells_its_rules_apart(site):
    site.take(model.Take("", 0, 0, declarations=[model.Declaration("api", 5)]))
    site.limit("api", concurrency=3)
    for name, key in [("api", "é"), ("api", "a b"), ("api-2", "k"), ("ap", "k"), ("api", "!")]:
        site.bus.limiter(name).using(key=key).limit(rate="1/s")
    ids = ["api", "api a b", "api-2", "a"]
    whole, key, *others = site.both(model.LIMITERS, model.ReadLimiters(ids))
    assert [use.keys for use in (whole, key, *others)] == [3, 0, 1, 0]
    assert (whole.own, whole.declared) == ((3, None), (5, None))
    assert (key.concurrency, key.own) == (3, (None, ((1, SECOND),)))
