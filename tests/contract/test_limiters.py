"""Named limiters, and the jobs that wait for them. Each step of a worker is made by hand."""

from collections import Counter, defaultdict
from itertools import pairwise

import pytest

import echomq
from echomq import model
from echomq.model import LIMITERS, Ask, Holding, Options
from echomq.model.job import SECOND
from echomq.model.tuning import BATCH, MAX_WAITERS, WOKEN_AT_ONCE
from echomq.queue.needs import Need, write_needs
from tests.contract.limiter_machine import LEASE, Worker


class Site:
    def __init__(self, bus, clock):
        self.bus, self.clock, self.terms = bus, clock, ((), 0)
        self.started, self.elapsed = defaultdict(list), 0

    def both(self, queue, command):
        return self.bus.backend.run(queue, command)

    def take(self, command):
        taken = self.both(LIMITERS, command)
        for queue, blocker in taken.wakes.waiters:
            self.both(queue, model.Reopen([blocker], taken.wakes.stamp))
        return taken

    def limit(self, name, **limits):
        self.bus.limiter(name).limit(**limits)
        return self.bus.limiter(name)

    def add(self, payload, *needs, count=1, queue="jobs", **options):
        needs = write_needs(Need(need) if isinstance(need, str) else need for need in needs)
        options = Options(60, **options, needs=needs[0], costs=needs[1])
        return self.both(queue, model.Enqueue([(options, [payload.encode()] * count)])).ids

    def worker(self, queue="jobs", name="w"):
        return Hand(self, queue, f"{name} {queue}")


class Hand(Worker):
    def claim(self, want=100):
        """Start what it can, and give the payloads."""
        jobs = []
        for _ in range(200):
            reply = self.exchange(want - len(jobs))
            jobs += reply.jobs
            if self.answer == model.Answer() and (len(jobs) == want or not reply.more):
                self.start()
                self.report()
                return "".join(job.payload.decode() for job in jobs)
        raise AssertionError("it would claim for ever")

    def end(self, count=10_000):
        done, self.running = self.running[:count], self.running[count:]
        self.exchange(0, completions=[(job.id, job.attempts, b"") for job in done])

    def run(self, want=100):
        payloads = self.claim(want)
        self.end()
        return payloads

    def one_by_one(self, count):
        return "".join(self.run(1) for _ in range(count))


@pytest.fixture
def site(backend_url, clock):
    with echomq.connect(backend_url, clock=clock) as bus:
        yield Site(bus, clock)


def test_queues_share_one_rate_in_each_of_its_windows(site, clock):
    site.limit("api", rate=["5/min", "3/s"])
    site.add("a", "api", count=2, queue="a")
    site.add("b", "api", count=9, queue="b")
    a, b = site.worker("a"), site.worker("b")
    assert (a.run(), b.run()) == ("aa", "b")
    clock.advance(0.999)
    assert b.run() == ""
    clock.advance(0.001)
    assert b.run() == "bb"
    clock.advance(58.9)
    assert b.run() == ""
    clock.advance(0.1)
    assert b.run() == "bbb"


def test_cost_counts_until_a_window_after_its_start_is_reported(site, clock):
    limiter = site.limit("api", rate="1/s")
    site.add("a", "api", count=2)
    slow = site.worker()
    slow.exchange(1)
    assert len(slow.exchange(1).jobs) == 1
    clock.advance(3)
    assert site.worker(name="other").run() == ""
    slow.start()
    slow.report()
    clock.advance(0.999)
    assert (slow.run(), limiter.status().used) == ("", {"1/s": 1})
    clock.advance(0.001)
    assert slow.run() == "a"


def test_a_permit_that_is_not_used_costs_nothing(site):
    limiter = site.limit("api", rate="1/h", concurrency=1)
    [id] = site.add("a", "api")
    worker = site.worker()
    worker.exchange(1)
    assert (limiter.status().used, limiter.status().active) == ({"1/h": 1}, 1)
    site.bus.queue("jobs").cancel(id)
    assert not worker.exchange(1).jobs
    assert (limiter.status().used, limiter.status().active) == ({"1/h": 0}, 0)


def test_a_freed_place_wakes_the_queue_that_waited_and_is_kept_for_it(site):
    site.limit("api", concurrency=1)
    for queue in "ab":
        site.add(queue, "api", count=9, queue=queue)
    a, b = site.worker("a"), site.worker("b")
    assert (a.claim(1), b.claim()) == ("a", "")
    order = ""
    for _ in range(3):
        a.end()
        order += a.claim() + b.claim()
        b.end()
        order += b.claim() + a.claim()
    assert order == "bababa"


def test_a_queue_with_many_workers_gets_no_more_than_one_with_few(site, clock):
    site.limit("api", rate="10/s")
    for queue in "ab":
        site.add(queue, "api", count=200, queue=queue)
    workers = [site.worker("a", str(n)) for n in range(5)] + [site.worker("b")]
    order = ""
    for _ in range(11):
        order += "".join(worker.run() for worker in workers)
        clock.advance(1)
    assert Counter(order[10:]) == {"a": 50, "b": 50}


def starts_of(site, clock, queues, seconds):
    """For each queue, the hundredths of a second at which its jobs start."""
    workers, starts = [site.worker(queue) for queue in queues], defaultdict(list)
    for tick in range(0, seconds * 100, 5):
        for worker in workers:
            starts[worker.queue] += [tick] * len(worker.run())
        clock.advance(0.05)
    return starts


def test_a_paced_rate_gives_each_queue_a_turn_well_within_a_window_and_loses_nothing(site, clock):
    site.limit("api", rate="10/s")
    site.terms = (), 0, 0, True
    for queue in "abc":
        site.add(queue, "api", count=50, queue=queue)
    starts = starts_of(site, clock, "abc", 6)
    assert Counter(tick // 100 for each in starts.values() for tick in each) == dict.fromkeys(
        range(6), 10
    )
    for each in starts.values():
        assert max(b - a for a, b in pairwise(tick for tick in each if tick >= 200)) <= 75


def test_a_large_rate_is_not_paced(site, clock):
    site.limit("api", rate="101/s")
    site.terms = (), 0, 0, True
    site.add("a", "api", count=300)
    worker = site.worker()
    assert len(worker.run(200)) == 101
    clock.advance(1)
    assert len(worker.run(200)) == 101


def test_a_job_with_two_paced_limiters_is_not_starved(site, clock):
    site.terms = (), 0, 0, True
    for name in "xy":
        site.limit(name, rate="10/s")
        site.add(name, name, count=200, queue=name)
    starts_of(site, clock, "x", 1)
    for _ in range(10):  # So that their parts are out of step.
        site.worker("x").run()
        clock.advance(0.05)
    starts_of(site, clock, "xy", 2)
    site.add("z", "x", "y", queue="z")
    assert starts_of(site, clock, "xyz", 4)["z"]


@pytest.mark.parametrize("key", [None, "k"])
@pytest.mark.parametrize("stop", ["pause", "hold", "no limits"])
def test_a_stopped_limiter_wakes_its_queues_when_it_goes_on(site, stop, key):
    limiter = site.bus.limiter("api")
    if stop != "no limits":
        limiter.limit(rate="9/h")
        limiter.pause() if stop == "pause" else limiter.hold(60)
    for queue in "ab":
        site.add(queue, Need("api", key), queue=queue)
    a, b = site.worker("a"), site.worker("b")
    assert a.run() + b.run() == ""
    limiter.limit(rate="9/h") if stop == "no limits" else limiter.resume()
    assert a.run() + b.run() == "ab"


def test_queues_keep_their_order_through_a_pause(site):
    limiter = site.limit("api", concurrency=1)
    limiter.pause()
    for queue in "ab":
        site.add(queue, "api", count=9, queue=queue)
    a, b = site.worker("a"), site.worker("b")
    assert a.run() + b.run() == ""
    limiter.resume()
    assert b.run() + a.run(1) + a.run() + b.run(1) == "ab"


def test_queues_that_wait_for_the_same_rate_do_not_keep_each_other_asking(site, clock):
    site.limit("api", rate="1/h")
    for queue in "ab":
        site.add(queue, "api", count=2, queue=queue)
    a, b = site.worker("a"), site.worker("b")
    assert a.run() + b.run() == "a"
    for _ in range(90):
        clock.advance(0.1)
        assert a.exchange(1).wanted == b.exchange(1).wanted == ()


def test_room_is_not_kept_for_long_for_a_queue_whose_worker_has_gone(site, clock):
    site.limit("api", concurrency=1)
    site.add("a", "api", count=2, queue="a")
    site.add("b", "api", queue="b")
    a = site.worker("a")
    assert (a.claim(1), site.worker("b").claim()) == ("a", "")
    a.end()
    assert a.claim() == ""
    clock.advance(0.25)
    assert a.claim() == "a"


def test_a_costly_job_is_not_starved_by_another_queues_cheap_ones(site, clock):
    site.limit("api", rate="10/s")
    site.add("a", "api", count=200, queue="a")
    site.add("B", Need("api", cost=10), queue="b")
    a, b, order = site.worker("a"), site.worker("b"), ""
    for _ in range(30):
        order += a.run(1) + b.run()
        clock.advance(0.1)
    assert "B" in order
    assert order.endswith("a")


def test_jobs_with_different_costs_start_in_order_while_they_fit(site, clock):
    site.limit("api", rate="10/s")
    for cost in (3, 1, 5, 2, 1, 9):
        site.add(str(cost), Need("api", cost=cost))
    worker, order = site.worker(), []
    for _ in range(3):
        order.append(worker.run())
        clock.advance(1)
    assert order == ["315", "21", "9"]


def test_an_ask_stops_at_a_job_that_costs_more_than_the_rate(site):
    site.limit("api", rate="10/s")
    asks = [Ask(["api"], [costs], 3, 0, "api", "api") for costs in ([2, 11, 1], [11, 1, 1], [11])]
    taken = site.take(model.Take("w", 1, LEASE, "jobs", asks=asks))
    assert taken[:3] == ([1, 0, 0], [], [(1, "api", 10), (2, "api", 10)])


def test_a_job_takes_all_its_limiters_or_none(site):
    free, full = site.limit("free", rate="5/h", concurrency=5), site.limit("full", concurrency=1)
    site.add("a", "full", queue="other")
    site.add("b", "free", "full")
    holder, worker = site.worker("other"), site.worker()
    assert (holder.claim(), worker.claim()) == ("a", "")
    assert (free.status().used, free.status().active, full.status().active) == ({"5/h": 0}, 0, 1)
    holder.end()
    assert worker.claim() == "b"


def test_a_job_with_two_limiters_is_not_starved_by_jobs_with_one_each(site):
    for name in "pq":
        site.limit(name, concurrency=1)
        site.add(name, name, count=50, queue=name)
    site.add("B", "p", "q")
    p, q, both = site.worker("p"), site.worker("q"), site.worker()
    order = p.claim(1) + q.claim(1)
    for rival in [p, q] * 3:
        order += both.claim()
        rival.end()
        order += rival.claim(1)
    assert "B" in order


def test_each_key_has_its_own_budget_and_one_that_is_full_holds_up_no_other(site, clock):
    site.limit("each", rate="2/min").using(key="gold").limit(rate="4/min")
    site.limit("all", rate="9/min")
    for key in ("a", "gold", 'é "\n\t\0'):
        site.add(key[0], "all", Need("each", key), count=6)
    worker = site.worker()
    assert Counter(worker.run()) == {"a": 2, "g": 4, "é": 2}
    site.add("n", "all", Need("each", "new"), count=2)
    assert worker.run() == "n"
    clock.advance(60)
    assert Counter(worker.run()) == {"a": 2, "g": 2, "é": 2, "n": 1}


def test_waiting_jobs_are_never_claimed_and_cost_no_commands(site, clock):
    site.limit("api", rate="1/min")
    ids = site.add("a", "api", count=BATCH) + site.add("a", "api", count=BATCH)
    site.add("p", count=3, priority=-1)
    worker = site.worker()
    assert sorted(worker.run()) == [*"appp"]
    reply = worker.exchange(100)
    assert (reply.more, reply.wanted, reply.wake - reply.now) == (False, (), 10 * SECOND)
    queue = site.bus.queue("jobs")
    assert {(queue.get(id).state, queue.get(id).attempts) for id in ids[1::50]} == {("pending", 0)}
    assert queue.counts().pending == 2 * BATCH - 1


def test_naming_jobs_wakes_no_other_worker_to_ask_for_the_same(site):
    site.limit("api", rate="1/h")
    site.add("a", "api", count=500)
    waiter = site.bus.backend.waiter()
    assert waiter.wait(["jobs"], 1) == "jobs"
    assert site.worker().exchange(10).wanted
    assert waiter.wait(["jobs"], 0.01) is None
    waiter.cancel()


def test_a_caller_that_cannot_take_permits_is_given_no_such_job(site):
    site.limit("api", concurrency=9)
    site.add("a", "api", priority=1)
    site.add("p")
    assert [job.payload for job in site.bus.queue("jobs").claim_many(5)] == [b"p"]


def test_priorities_hold_across_jobs_with_other_limiters_and_with_none(site):
    for name in "pq":
        site.limit(name, concurrency=100)
    for priority, needs in enumerate(["p", "", "q", "pq", "", "p", "q", ""]):
        site.add(str(priority), *needs, priority=priority, group="gh"[priority % 2], count=2)
    assert site.worker().one_by_one(16) == "7766554433221100"


def test_an_urgent_job_is_next_however_many_wait(site, clock):
    site.limit("api", rate="1/s")
    site.add("a", "api", count=BATCH)
    site.limit("other", concurrency=1)
    worker = site.worker()
    assert worker.run() == "a"
    site.add("U", "api", priority=1)
    site.add("V", "api", "other", priority=1, count=2)
    order = ""
    for _ in range(4):
        order += worker.run() + worker.run()
        clock.advance(1)
    assert sorted(order + worker.run())[:4] == [*"UVVa"]
    assert order[:3].count("a") == 0


@pytest.mark.parametrize("want", [1, 16])
def test_groups_take_turns_by_weight_under_a_limiter_that_binds(site, clock, want):
    site.limit("api", rate="1/s")
    site.bus.queue("jobs").group("g").limit(weight=3)
    for group in ("g", "h", None):
        site.add(group or "-", "api", count=50, group=group)
    worker, order = site.worker(), ""
    for _ in range(40):
        order += worker.run(want)
        clock.advance(1)
    assert Counter(order) == {"g": 24, "h": 8, "-": 8}


def test_a_group_gets_no_more_turns_by_using_more_keys(site):
    site.limit("api", concurrency=100)
    for n in range(20):
        site.add("m", Need("api", str(n)), count=5, group="many")
    site.add("o", Need("api", "one"), count=50, group="one")
    assert 18 <= site.worker().one_by_one(40).count("o") <= 22


def test_jobs_with_a_limiter_and_without_share_a_busy_worker(site):
    site.limit("api", concurrency=100)
    site.add("l", "api", count=50)
    site.add("p", count=50)
    assert Counter(site.worker().one_by_one(20)) == {"l": 10, "p": 10}


def test_a_limited_groups_jobs_go_oldest_first_whether_they_need_a_limiter_or_not(site):
    site.limit("api", concurrency=100)
    site.bus.queue("jobs").limit_groups(concurrency=1)
    for n in range(6):
        site.add(str(n), *["api"] * (n % 3 == 1), group="g")
    worker = site.worker()
    assert [worker.run() for _ in range(6)] == [*"012345"]


def test_an_ordered_group_waits_behind_its_job_that_a_limiter_holds_back(site):
    limiter = site.limit("api", concurrency=100)
    site.bus.queue("jobs").limit_groups(ordered=True)
    for n in range(4):
        site.add(str(n), *["api"] * (n % 2), group="g", priority=n)
    limiter.pause()
    worker = site.worker()
    assert [worker.run(), worker.run()] == ["0", ""]
    limiter.resume()
    site.clock.advance(1)
    assert [worker.run() for _ in range(3)] == [*"123"]


def test_a_paused_group_takes_nothing_and_all_its_keys_go_on_once_it_resumes(site, clock):
    limiter, count = site.limit("api", rate="1/h"), 2 * WOKEN_AT_ONCE + 1
    group = site.bus.queue("jobs").group("g")
    for n in range(count):
        site.add("g", Need("api", str(n)), group="g")
    group.pause()
    worker = site.worker()
    assert (worker.run(), limiter.using(key="0").status().used) == ("", {"1/h": 0})
    group.resume()
    order = ""
    for _ in range(3):
        order += worker.run()
        clock.advance(0.01)
    assert order == "g" * count


def test_a_crashed_holder_frees_its_places_with_its_lease_but_not_its_cost(site, clock):
    limiter = site.limit("api", concurrency=1, rate="5/h")
    site.add("a", "api", queue="other")
    site.add("b", "api")
    site.worker("other").exchange(1)
    worker = site.worker()
    clock.advance(LEASE / SECOND - 0.001)
    assert worker.claim() == ""
    clock.advance(0.001)
    assert (worker.claim(), limiter.status().used) == ("b", {"5/h": 2})


def test_after_a_silence_holders_have_time_to_renew(site, clock):
    site.terms = (), 5 * SECOND
    site.limit("api", concurrency=2)
    for queue in "abc":
        site.add(queue, "api", count=2, queue=queue)
    alive, dead, waiting = map(site.worker, "abc")
    assert alive.claim(1) + dead.claim(1) == "ab"
    clock.advance(600)
    order = ""
    for _ in range(5):
        order += waiting.claim()
        alive.report()
        clock.advance(1)
    assert (order, waiting.claim()) == ("", "c")


@pytest.mark.parametrize("is_alive", [True, False])
def test_a_short_silence_gives_a_short_lease_as_long_again(site, clock, is_alive):
    def take(holder, *holdings, asks=()):
        command = model.Take(holder, 1, SECOND, "jobs", holdings, asks, grace=5 * SECOND)
        return site.take(command)

    site.limit("api", concurrency=1)
    ask = model.Ask(["api"], [[1]], 1, 0, "api", "api")
    for _ in range(6):  # Until the grace after the first call is over.
        take("holder", Holding("api", 1, 0))
        clock.advance(0.9)
    take("holder", Holding("api", 1, 0))
    clock.advance(1.5)
    granted = []
    for _ in range(5):
        granted += take("waiter", asks=[ask]).granted
        if is_alive:
            take("holder", Holding("api", 1, 0))
        clock.advance(0.4)
    assert granted == [0, 0, 0, 0, not is_alive]


def test_a_refund_that_was_held_up_or_spans_a_clock_step_takes_nothing_from_later_starts(
    site, clock
):
    limiter = site.limit("api", rate="10/s")
    start = model.Take("w", 1, LEASE, "jobs", [Holding("api", 0, 0, 10)])
    granted_at = site.take(start).now
    clock.advance(2)
    site.take(start)
    site.both(LIMITERS, model.Spend("api", -10, granted_at))
    assert limiter.status().used == {"10/s": 10}


def test_a_report_that_was_held_up_does_not_undo_a_later_one(site):
    limiter = site.limit("api", concurrency=9)
    for number, places in [(2, 3), (1, 0)]:
        site.take(model.Take("w", number, LEASE, "jobs", [Holding("api", places, 0)]))
    assert limiter.status().active == 3


def test_a_wake_up_that_overtakes_its_refusal_is_not_lost(site, clock):
    site.limit("api", concurrency=1)
    site.add("a", "api", queue="other")
    site.add("b", "api")
    holder, worker = site.worker("other"), site.worker()
    holder.claim()
    worker.exchange(1)
    assert worker.answer.refused
    holder.end()
    worker.exchange(1)
    clock.advance(0.01)
    assert worker.claim() == "b"


def test_a_step_back_of_the_clock_makes_a_window_no_longer(site, clock):
    limiter = site.limit("api", rate="1/min")
    with limiter.acquire():
        clock._micros -= 3600 * SECOND
    with pytest.raises(echomq.LimiterTimeout):
        limiter.acquire(0).__enter__()
    clock.advance(60.02)
    assert limiter.status().used == {"1/min": 0}


@pytest.mark.parametrize("key", [None, "a"])
def test_a_refused_queue_asks_again_after_a_step_back_of_the_clock(site, clock, key):
    site.limit("api", rate="1/s")
    site.add("a", Need("api", key), count=2)
    worker = site.worker()
    assert [worker.run(), worker.run()] == ["a", ""]
    clock._micros -= 3600 * SECOND
    assert worker.run() == ""
    clock.advance(1.1)
    assert worker.run() == "a"


def test_a_hold_stops_one_key_or_all_and_is_never_shortened(site, clock):
    limiter = site.limit("api", concurrency=9)
    for key in "ab":
        site.add(key, Need("api", key), count=2)
    limiter.using(key="a").hold(5)
    limiter.using(key="a").hold(1)
    worker = site.worker()
    assert worker.run(1) == "b"
    limiter.hold(2)
    assert worker.run() == ""
    clock.advance(2)
    assert worker.run() == "b"
    clock.advance(3)
    assert worker.run() == "aa"


def test_raising_a_limit_wakes_its_waiters_and_a_new_window_remembers_the_old(site):
    limiter = site.limit("api", rate="2/h")
    site.add("a", "api", count=9)
    worker = site.worker()
    assert worker.run() == "aa"
    limiter.limit(rate="3/min")
    assert worker.run() == "a"
    limiter.limit(rate=None)
    assert worker.run() == "a" * 6


@pytest.mark.parametrize("is_reported", [True, False])
def test_a_corrected_cost_gives_back_or_takes_more(site, clock, is_reported):
    limiter = site.limit("api", rate="100/min")
    site.add("a", Need("api", cost=80))
    worker, granted_at = site.worker(), site.take(model.Take("", 0, 0)).now
    worker.exchange(1)
    worker.exchange(1)
    worker.start()
    if is_reported:
        worker.report()
    site.both(LIMITERS, model.Spend("api", -50, granted_at))
    worker.report()
    assert limiter.status().used == {"100/min": 30}
    clock.advance(30)
    site.both(LIMITERS, model.Spend("api", 500, granted_at))
    assert limiter.status().used == {"100/min": 530}
    clock.advance(31)
    site.both(LIMITERS, model.Spend("api", -30, granted_at))  # Its own cost has left the window.
    assert limiter.status().used == {"100/min": 500}


def test_jobs_wait_for_a_limiter_that_has_no_limits_yet(site, clock):
    [id] = site.add("a", "api")
    worker = site.worker()
    assert worker.run() == ""
    site.both("jobs", model.Heartbeat("w", 60 * SECOND))
    assert site.bus.queue("jobs").why(id).code == "limiter-undefined"
    site.limit("api", concurrency=None)
    clock.advance(1)
    assert worker.run() == "a"


def test_a_change_at_run_time_lasts_until_the_code_changes_that_limit(site):
    def declare(concurrency, amount):
        declaration = model.Declaration("api", concurrency, ((amount, SECOND),))
        taken = site.take(model.Take("w", 1, LEASE, declarations=[declaration]))
        status = site.bus.limiter("api").status()
        return taken.changed, status.concurrency, [*status.used]

    assert declare(2, 5) == ([], 2, ["5/s"])
    site.limit("api", concurrency=9, rate="1/h")
    assert declare(2, 5) == ([], 9, ["1/h"])
    assert declare(2, 6) == (["api"], 9, ["6/s"])
    assert declare(None, 6) == (["api"], None, ["6/s"])


def test_why_names_the_limiter_and_the_key(site, clock):
    api, each = site.limit("api", concurrency=1), site.limit("each", rate="10/min")
    ids = site.add("a", "api", Need("each", "k", 6), count=2)
    queue, worker = site.bus.queue("jobs"), site.worker()
    worker.claim()
    reason = queue.why(ids[1])
    assert (reason.code, (reason.until - clock.now).total_seconds()) == ("limiter-rate", 60)
    assert reason.text.startswith("the limiter 'each' for the key 'k' is at its rate limit of 10/")
    each.using(key="k").limit(rate="100/min")
    assert queue.why(ids[1])[:2] == (
        "limiter-concurrency",
        "the limiter 'api' is at its concurrency limit of 1",
    )
    worker.end()
    each.hold(5)
    assert queue.why(ids[1]).code == "limiter-held"
    api.pause()
    each.resume()
    assert queue.why(ids[1])[:2] == ("limiter-paused", "the limiter 'api' is paused")


def test_callers_outside_a_job_leave_room_on_the_list_for_queues(site):
    site.limit("api", concurrency=1)
    site.add("a", "api", count=2)
    worker = site.worker()
    worker.claim(1)
    for n in map(str, range(MAX_WAITERS)):
        site.take(model.Take(n, 1, LEASE, asks=[Ask(["api"], [[1]], 1, 0, n, n)]))
    worker.claim()
    [use] = site.both(LIMITERS, model.ReadLimiters(["api"]))
    assert Counter(use.waiting) == {"": MAX_WAITERS // 2, "jobs": 1}


def test_nothing_is_left_of_keys_and_subqueues_once_they_are_out_of_use(site, clock, stored):
    site.limit("api", rate="1/s", concurrency=1)
    for n in range(50):
        site.add("a", Need("api", str(n)), count=2, group=f"g{n % 3}")
    worker = site.worker()
    assert len(worker.run()) == 50
    assert len(site.both(LIMITERS, model.ReadLimiters(keys_of="api"))) == 50
    for state in ("pending", "completed"):
        site.bus.queue("jobs").purge(state)
    clock.advance(60)
    for _ in range(2):
        worker.exchange(1)
    assert site.both(LIMITERS, model.ReadLimiters(keys_of="api")) == []
    assert [use.id for use in site.both(LIMITERS, model.ReadLimiters())] == ["api"]
    assert stored() == set()


@pytest.mark.parametrize("others", [(), (Need("tenant", "acme"),)])
def test_a_job_with_no_key_holds_up_no_job_that_has_one(site, others):
    site.limit("api", rate="1/h")
    site.limit("tenant", rate="9/h")
    worker = site.worker()
    site.add("n", "api", *others, count=2)
    assert worker.run() == "n"
    site.add("k", Need("api", "null"), *others)
    assert worker.run() == "k"


def test_no_room_is_kept_for_a_caller_that_has_given_up(site):
    limiter = site.limit("api", concurrency=1)
    with limiter.acquire(), pytest.raises(echomq.LimiterTimeout):
        limiter.acquire(0).__enter__()
    with limiter.acquire(0):
        assert limiter.status().active == 1


def test_a_job_with_a_key_and_a_shared_limiter_is_not_starved_by_jobs_with_one_each(site, clock):
    site.limit("api", concurrency=1)
    site.limit("tenant", concurrency=1)
    site.add("a", "api", count=9, queue="a")
    site.add("t", Need("tenant", "acme"), count=9, queue="t")
    site.add("!", "api", Need("tenant", "acme"))
    a, t, both = site.worker("a"), site.worker("t"), site.worker()
    started = a.claim() + t.claim() + both.run()
    for worker in (t, a) * 3:  # Their jobs never end together.
        worker.end()
        for _ in range(2):
            started += both.run() + a.claim() + t.claim()
            clock.advance(0.4)
    assert "!" in started
