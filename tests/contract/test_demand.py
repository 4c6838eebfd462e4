"""How many jobs could start now, against what a claim with unlimited slots really starts."""

import random

import pytest

import echomq
from echomq import model
from echomq.inspection import Demand, demand
from echomq.model import NackKind, Options, Scope
from echomq.model.job import FOREVER, SECOND
from echomq.model.tuning import BATCH, COST_READS, SAMPLED
from tests.contract.moves import LEASE, claimable, started

IDLE = Demand(slots=0, startable=0, running=0, needs_worker=False, is_estimate=False)
ONE_WORKER = Demand(slots=1, startable=0, running=0, needs_worker=True, is_estimate=False)


@pytest.fixture
def queue(backend_url, clock):
    with echomq.connect(backend_url, clock=clock) as bus:
        yield bus.queue("jobs")


def run(queue, command):
    return queue.backend.run(queue.name, command)


def start_all(queue, lease=LEASE * SECOND):
    """Do all the upkeep, and then claim until nothing more starts."""
    for _ in range(20):
        run(queue, model.Exchange(promote=True, reap=FOREVER))
        if not run(queue, model.Candidates()).due:
            break
    jobs, claim = [], model.Exchange(promote=True, want=BATCH, lease=lease)
    while (reply := run(queue, claim)).jobs or reply.more:
        jobs += reply.jobs
    return jobs


def test_a_queue_that_was_never_used_needs_nothing(queue):
    assert demand(queue) == IDLE


def test_a_slow_rate_needs_a_worker_only_shortly_before_it_lets_a_job_start(queue, clock):
    queue.limit(rate="1/h")
    queue.enqueue_many([b""] * 51)
    assert demand(queue).slots == 1
    job = queue.claim()
    assert (demand(queue).startable, demand(queue).slots) == (0, 1)
    queue.complete(job.id, job.attempts)
    assert (queue.counts().pending, demand(queue)) == (50, IDLE)
    clock.advance(3570)
    assert demand(queue) == ONE_WORKER
    clock.advance(31)
    assert demand(queue).startable == 1


def test_a_groups_timer_counts_though_no_worker_has_fired_it(queue, clock):
    queue.group("g").limit(rate="3/h")
    queue.enqueue_many([b""] * 10, group="g")
    for job in queue.claim_many(10):
        queue.complete(job.id, job.attempts)
    assert demand(queue) == IDLE
    clock.advance(3570)
    assert demand(queue) == ONE_WORKER
    clock.advance(31)
    assert demand(queue).startable == len(claimable(queue)) == 3


def test_running_jobs_keep_their_slots_while_the_queue_is_paused(queue):
    started(queue)
    queue.enqueue(b"")
    queue.enqueue(b"", delay=5)
    assert demand(queue).slots == 2
    queue.pause()
    assert demand(queue) == Demand(1, 0, 1, needs_worker=False, is_estimate=False)


def test_a_delayed_job_needs_a_worker_from_a_minute_before_it_is_due(queue, clock):
    queue.enqueue_many([b""] * 3, delay=100)
    assert demand(queue) == IDLE
    clock.advance(50)
    assert demand(queue) == ONE_WORKER
    clock.advance(50)
    assert demand(queue).startable == 3


def test_an_expired_lease_is_not_running_and_frees_its_place(queue, clock):
    queue.limit(concurrency=1)
    started(queue, group="g")
    clock.advance(LEASE)
    assert demand(queue) == Demand(1, 1, 0, needs_worker=True, is_estimate=False)


def test_a_wait_for_a_signal_counts_once_it_has_timed_out(queue, clock):
    job = started(queue)
    nack = model.Nack(job.id, job.attempts, NackKind.AWAIT, 100 * SECOND, "approval")
    run(queue, model.Exchange(nacks=[nack]))
    assert demand(queue) == IDLE
    clock.advance(50)
    assert demand(queue) == ONE_WORKER
    clock.advance(50)
    assert demand(queue).startable == 1


def test_a_schedule_needs_a_worker_for_its_tick(queue, clock):
    run(queue, model.SaveSchedules([model.Schedule("s", "1", b"")]))
    assert demand(queue) == ONE_WORKER
    now, [schedule] = run(queue, model.Schedules())
    run(queue, model.Fire([model.Tick("s", "1", schedule.due, now + 3600 * SECOND, None)]))
    assert demand(queue) == IDLE
    clock.advance(3550)
    assert demand(queue) == ONE_WORKER


def test_a_message_for_another_queue_needs_a_worker(queue):
    handler = model.Handler("h", (model.State.COMPLETED,), "other")
    run(queue, model.Cap(None))
    run(queue, model.OfferHandlers(model.Handlers((handler,))))
    job = started(queue)
    assert run(queue, model.Exchange([(job.id, job.attempts, b"")])).has_messages
    assert demand(queue) == ONE_WORKER


def test_a_job_that_must_expire_or_die_needs_a_worker(queue, clock):
    queue.pause()
    run(queue, model.Enqueue([(Options(expires_in=SECOND), [b""])]))
    clock.advance(1)
    assert demand(queue).slots == 1
    start_all(queue)
    queue.enqueue(b"", cost=5)
    queue.limit(rate="2/s")
    assert demand(queue) == IDLE
    queue.resume()
    assert (demand(queue).startable, demand(queue).slots) == (0, 1)
    assert (start_all(queue), demand(queue)) == ([], IDLE)


def test_timers_that_only_tidy_up_need_no_worker(queue, clock):
    run(queue, model.Heartbeat("w", SECOND))
    queue.group("g").limit(rate="1/s")
    run(queue, model.Enqueue([(Options(group="g", unique="k", throttle=SECOND), [b""])]))
    job = queue.claim()
    queue.complete(job.id, job.attempts)
    assert demand(queue) == IDLE
    clock.advance(5)
    assert demand(queue) == IDLE


def test_a_few_groups_that_can_start_are_counted_exactly_among_many_that_cannot(queue):
    run(queue, model.Limit(Scope.GROUPS, {"concurrency": 1}))
    run(queue, model.Enqueue([(Options(group=f"g{n}"), [b""] * 2) for n in range(3 * SAMPLED)]))
    for job in start_all(queue)[:3]:
        queue.complete(job.id, job.attempts)
    assert (demand(queue).startable, demand(queue).is_estimate) == (3, False)


@pytest.mark.parametrize("delay", [0, SECOND])
@pytest.mark.parametrize("limits", [{}, {"concurrency": 2}, {"rate": (3, 100 * SECOND)}])
def test_many_groups_of_very_different_sizes_are_estimated_closely(queue, clock, limits, delay):
    run(queue, model.Limit(Scope.GROUPS, limits))
    for n in range(0, 500, 100):
        runs = [(Options(group=f"g{n + m}", delay=delay), [b""]) for m in range(100)]
        run(queue, model.Enqueue(runs))
    run(queue, model.Enqueue([(Options(group="large", delay=delay), [b""] * 250)]))
    clock.advance(1)
    found, read = demand(queue), run(queue, model.Candidates())
    assert found.is_estimate
    assert found.startable == pytest.approx(len(start_all(queue)), rel=0.05)
    assert len(read.groups) <= 4 * SAMPLED
    assert sum(len(group.first) for group in read.groups) <= COST_READS


def test_costs_past_those_that_are_read_are_taken_to_be_the_same(queue):
    queue.limit(rate="900/min")
    queue.enqueue_many([b""] * 400, cost=3)
    assert (demand(queue).startable, demand(queue).is_estimate) == (300, True)
    assert len(start_all(queue)) == 300


def change_at_random(queue, clock, draw, held):
    group = draw.choice([None, "a", "b", "c"])
    match draw.choice(["enqueue"] * 4 + ["limit", "limit", "stop", "settle", "settle", "wait"]):
        case "enqueue":
            cost, delay = draw.choice([1, 1, 1, 2, 4]), draw.choice([0, 0, SECOND, 90 * SECOND])
            expires_in = draw.choice([0] * 20 + [2 * SECOND])
            options = Options(0, draw.choice([0, 0, 1]), group, cost, delay=delay)
            options = options._replace(expires_in=expires_in)
            run(queue, model.Enqueue([(options, [b""] * draw.randint(1, 4))]))
        case "limit":
            scope = Scope.GROUP if group else draw.choice([Scope.QUEUE, Scope.GROUPS])
            changes = {
                "concurrency": draw.choice([None, None, 1, 3, 6]),
                "rate": draw.choice([None, None, (3, 2 * SECOND), (7, 100 * SECOND)]),
                "ordered": None if scope is Scope.QUEUE else draw.choice([None, False, True]),
            }
            run(queue, model.Limit(scope, changes, group or ""))
        case "stop":
            changes, hold = {"paused": draw.random() < 0.2}, draw.choice([0, 2 * SECOND])
            scope = Scope.GROUP if group else Scope.QUEUE
            run(queue, model.Limit(scope, changes, group or "", hold))
        case "settle":
            for job in (held.pop(draw.randrange(len(held))) for _ in range(len(held) // 2)):
                kind = draw.choice([NackKind.DIE, NackKind.DIE, NackKind.RETRY, NackKind.AWAIT])
                nack = model.Nack(job.id, job.attempts, kind, SECOND, "text")
                run(queue, model.Exchange(nacks=[nack]))
        case "wait":
            clock.advance(draw.choice([0.5, 1, 3, 100]))


def compare_with_claims(backend_url, clock, seeds):
    """Gives how often the count was exact, and not zero."""
    exact = 0
    with echomq.connect(backend_url, clock=clock) as bus:
        for seed in seeds:
            queue, draw, held = bus.queue(f"q{seed}"), random.Random(seed), []
            for _ in range(12):
                for _ in range(6):
                    change_at_random(queue, clock, draw, held)
                found = demand(queue)
                jobs = start_all(queue, lease=draw.choice([2, 200]) * SECOND)
                held += jobs
                assert found.slots or not jobs, seed
                if not found.is_estimate:
                    assert found.startable == len(jobs), seed
                    assert found.running + len(jobs) == queue.counts().active, seed
                    exact += bool(jobs)
                assert demand(queue).startable == 0, seed
    return exact


def test_it_is_what_a_claim_with_unlimited_slots_starts(backend_url, clock):
    assert compare_with_claims(backend_url, clock, range(40)) > 120
