"""Steps, sleeps and signals."""

import asyncio
from dataclasses import dataclass
from datetime import timedelta
from typing import Annotated

import pytest

from echomq import JobFailed, LeaseLost, SignalTimeout, State, TooLarge, current, model
from echomq.model.tuning import MAX_RECORDS, ROW_WEIGHT
from echomq.queue.batching import chunks
from echomq.tasks import codec
from echomq.tasks.codec.hints import classes_in
from tests.support import claims_of


@dataclass
class Charge:
    cents: int


@pytest.fixture
def start(world):
    """Make a function a task, enqueue it, and work."""

    def start(function, **options):
        handle = world.app.task(function, **{"queue": "a", "backoff": 0, **options}).enqueue()
        world.work("a")
        return handle

    return start


@pytest.fixture
def note(world):
    """A step that leaves its mark in `world.ran`."""

    def note(name):
        world.ran.append(name)
        return name

    return note


def test_a_retry_skips_the_steps_that_finished(world, start, note):
    def job():
        done = []
        for name in "abc":
            done.append(current().step(name, note, name=name))
            if len(done) == current().attempt < 3:
                raise RuntimeError
        return done

    assert start(job).result(0) == world.ran == ["a", "b", "c"]
    world.assert_no_leftovers()


def test_async_steps_may_run_side_by_side_and_take_plain_functions(world, start, note):
    async def slowly(name):
        await asyncio.sleep(0)
        return note(name)

    async def job():
        steps = current().astep("a", slowly, "a"), current().astep("b", note, "b")
        return await asyncio.gather(*steps), 1 / (current().attempt - 1)

    assert start(job).result(0) == (["a", "b"], 1)
    assert sorted(world.ran) == ["a", "b"]


def test_a_step_gives_the_same_typed_value_on_every_attempt(world, start):
    def charge() -> Charge:
        world.ran.append("charged")
        return Charge(5)

    def job():
        world.ran.append((current().step("charge", charge), current().step("none", lambda: None)))
        raise RuntimeError

    start(job, retries=1)
    assert world.ran == ["charged", (Charge(5), None), (Charge(5), None)]


def test_a_replay_skips_finished_steps_too(world, start, note):
    def job():
        return current().step("a", note, "a"), 1 / (len(world.ran) - 1)

    handle = start(job, retries=0)
    world.ran.append("fixed")
    handle.replay()
    world.work("a")
    assert (handle.result(0), world.ran) == (("a", 1), ["a", "fixed"])


def test_an_attempt_that_lost_its_lease_saves_no_step(world, start, note):
    def job():
        current().step("before", note, "before")
        if current().attempt == 1:
            world.lose_lease()
        try:
            return current().step("after", lambda: current().attempt)
        except LeaseLost:
            note("refused")
            raise

    assert start(job).result(0) == 2
    assert world.ran == ["before", "refused"]


def test_a_step_that_raised_or_was_interrupted_may_be_tried_again(start):
    async def job():
        with pytest.raises(ZeroDivisionError):
            await current().astep("call", divmod, 1, 0)
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(current().astep("call", asyncio.sleep, 60), 0.01)
        return await current().astep("call", divmod, 7, 2)

    assert start(job, retries=0).result(0) == (3, 1)


MISUSES = {
    "the step name 'x' is used twice": lambda job: [job.step("x", int, n) for n in "12"],
    "the sleep name 'x' is used twice": lambda job: [job.sleep("x", 0) for _ in "12"],
    "the gather name 'x' is used twice": lambda job: [job.gather("x", []) for _ in "12"],
    "the step 'x' is async": lambda job: job.step("x", asyncio.sleep, 0),
    "the result of the step 'x': a object cannot be sent": lambda job: job.step("x", object),
    "over the limit of 16 MiB": lambda job: job.step("x", bytes, 17 << 20),
    "at most 1,000 steps": lambda job: [job.step(str(n), int) for n in range(MAX_RECORDS + 1)],
}


@pytest.mark.parametrize(("complaint", "misuse"), MISUSES.items(), ids=MISUSES)
def test_a_misuse_fails_the_job_by_name_with_no_retry(start, complaint, misuse):
    handle = start(lambda: misuse(current()), name="job")
    with pytest.raises(JobFailed, match=complaint):
        handle.result(0)
    assert claims_of(handle) == 1


def test_a_batch_has_no_steps_as_its_retry_may_hold_other_items(world):
    @world.app.batch(queue="a")
    def batch(items):
        return current().step("all", list, items)

    handle = batch.enqueue(1)
    world.work("a")
    with pytest.raises(JobFailed, match="runs in batches"):
        handle.result(0)


def test_a_sleep_frees_the_slot_spends_no_retry_and_outlives_its_worker(world, start, note):
    def job():
        for name in ("first", "second"):
            current().step(name, note, name)
            try:
                current().sleep(name, timedelta(days=1))
            except Exception:
                note("caught")
        return current().attempt

    handle = start(job, retries=0)
    world.later(86_399, "a")
    assert (handle.status().state, world.ran) == (State.SCHEDULED, ["first"])
    world.later(1, "a")
    assert handle.status().since == world.clock.now + timedelta(days=1)
    world.later(86_400, "a")
    assert (handle.result(0), world.ran) == (1, ["first", "second"])
    world.assert_no_leftovers()


def test_a_crash_on_the_way_into_a_sleep_does_not_lengthen_it(world, start):
    async def job():
        try:
            await current().asleep("nap", 100)
        finally:
            if current().attempt == 1:
                world.lose_lease()
                world.clock.advance(40)

    began = world.clock.now
    status = start(job).status()
    assert (status.lost, status.since) == (1, began + timedelta(seconds=100))


def test_a_sleeping_job_keeps_its_groups_order_but_not_its_slot(world):
    @world.app.task(queue="a")
    def sleeper():
        current().sleep("nap", 10)

    world.app.queue("a").group("ordered").limit(ordered=True)
    world.app.queue("a").group("narrow").limit(concurrency=1)
    for group in ("ordered", "narrow"):
        sleeper.using(group=group).enqueue()
        world.node(group, group=group).enqueue()
    world.work("a")
    assert world.ran == ["narrow"]
    world.later(10, "a")
    assert world.ran == ["narrow", "ordered"]


def approval(timeout=None):
    def job():
        try:
            return current().wait_for("approval", timeout)
        except SignalTimeout:
            current().sleep("remind", 5)
            return "too late"

    return job


@pytest.mark.parametrize("timeout", [None, 60])
def test_a_job_waits_for_a_signal_to_its_id(world, start, timeout):
    handle = start(approval(timeout), retries=0)
    assert handle.signal("something else")
    world.later(59, "a")
    assert (claims_of(handle), handle.why().code) == (1, "signal")
    assert world.app.handle(handle.id).signal("approval", ("yes", 1))
    assert not handle.signal("approval", "again")
    world.work("a")
    assert handle.result(0) == ("yes", 1)
    assert not handle.signal("late")
    world.assert_no_leftovers()


def test_a_signal_sent_before_the_job_starts_counts(world):
    handle = world.app.task(approval(0), queue="a").enqueue()
    assert asyncio.run(handle.asignal("approval"))
    world.work("a")
    assert (handle.result(0), claims_of(handle)) == (None, 1)


@pytest.mark.parametrize("timeout", [None, 0, 60])
def test_a_signal_sent_just_before_the_wait_counts(world, start, timeout):
    async def job():
        await current().astep("ask", world.app.handle(current().id).asignal, "approval", "quick")
        return await current().await_for("approval", timeout)

    assert start(job).result(0) == "quick"


def test_a_wait_that_timed_out_stays_timed_out(world, start):
    handle = start(approval(60))
    world.later(60, "a")
    assert not handle.signal("approval", "yes")
    world.later(5, "a")
    assert handle.result(0) == "too late"
    world.assert_no_leftovers()


@pytest.mark.parametrize("verb", ["cancel", "remove"])
def test_a_waiting_job_can_be_ended(world, start, verb):
    handle = start(approval(10**6))
    assert getattr(world.app.queue("a"), verb)(handle.id)
    assert not handle.signal("approval")
    world.assert_no_leftovers()


def test_signals_cannot_pile_up_without_bound(world):
    handle = world.node("idle").enqueue()
    assert all(handle.signal(str(n)) for n in range(MAX_RECORDS))
    with pytest.raises(TooLarge, match="limit of 1,000"):
        handle.signal("one more")


@pytest.mark.parametrize("command", [model.Exchange(), model.Purge(State.COMPLETED)])
def test_one_command_deletes_a_bounded_number_of_steps(world, command):
    queue = world.direct.queue("a")
    queue.enqueue_many([b""] * 3, keep=1)
    for job in queue.claim_many(3):
        records = [model.Record(job.id, job.attempts, f"step:{n}", b"") for n in range(500)]
        for some in chunks(records):
            queue.backend.run("a", model.SaveRecords(some))
        queue.complete(job.id, job.attempts)
    world.clock.advance(2)
    queue.backend.run("a", command)
    assert queue.backend.run("a", model.Stats()).kept == ROW_WEIGHT
    world.assert_no_leftovers()


def charge() -> Charge:
    return Charge(5)


def test_the_app_s_hints_are_not_read_again_for_each_step(world, start, monkeypatch):
    reads = []
    monkeypatch.setattr(codec, "classes_in", lambda hints: reads.append(1) or classes_in(hints))

    def pay():
        counts = []
        for n in range(3):

            def nested() -> Annotated[Charge, "hashable"]:
                return Charge(5)

            def unhashable() -> Annotated[Charge, []]:
                return Charge(5)

            before = len(reads)
            assert current().step(f"a{n}", charge) == current().step(f"b{n}", nested) == Charge(5)
            counts.append(len(reads) - before)
            assert current().step(f"c{n}", unhashable) == Charge(5)
        return counts

    first, *later = start(pay).result(0)
    assert first > 0
    assert later == [0, 0]


def save(queue, *records):
    return queue.backend.run("a", model.SaveRecords([model.Record(*each) for each in records]))


def test_each_write_of_a_shared_command_has_its_own_verdict(world):
    queue = world.direct.queue("a")
    queue.enqueue_many([b""] * 3, keep=60)
    first, second, ended = ((job.id, job.attempts) for job in queue.claim_many(3))
    queue.complete(*ended)
    stale, large = (second[0], second[1] + 1), bytes(2000)
    writes = [(*first, "x", large), (*stale, "x", b"stale"), (*ended, "x", b"gone")]
    writes += [(*first, "x", b"again"), (*second, "x", b"2"), (*second, "x", b"3", True)]
    assert save(queue, *writes) == ["ok", "stale", "gone", "taken", "ok", "ok"]
    saved = [queue.backend.run("a", model.Records(id)) for id, _ in (first, second, ended)]
    assert saved == [[("x", large)], [("x", b"3")], []]

    reports = [model.Progress(id, token, value[:9]) for id, token, _, value in writes[:5]]
    verdicts = queue.backend.run("a", model.SaveProgress(reports))
    assert verdicts == ["ok", "stale", "gone", "ok", "ok"]
    assert [queue.get(id).progress for id, _ in (first, second)] == [b"again", b"2"]


def test_a_record_that_is_replaced_keeps_its_place_and_counts_once(world):
    queue = world.direct.queue("a")
    id = queue.enqueue(b"", keep=60).id
    token = queue.claim().attempts
    for record in [("order", b"long" * 500, True), ("step", b"1"), ("order", b"short", True)]:
        assert save(queue, (id, token, *record)) == ["ok"]
    assert save(queue, (id, token + 1, "order", b"", True)) == ["stale"]
    queue.complete(id, token)
    assert [*queue.records(id).items()] == [("order", b"short"), ("step", b"1")]
    assert queue.backend.run("a", model.Stats()).kept == ROW_WEIGHT + 6
    world.assert_no_leftovers()


@pytest.mark.parametrize("timeout", [None, 2 * 86_400], ids=["sleep", "signal"])
def test_a_long_job_outlives_two_rolling_deploys_days_apart(world, timeout):
    def job():
        if timeout is None:
            return current().sleep("nap", 2 * 86_400)
        with pytest.raises(SignalTimeout):
            current().wait_for("go", timeout)

    handle = world.app.task(job, queue="a").enqueue()
    for wait in (0, 2 * 86_400):
        world.later(wait, "a", app=world.another_app())
        assert handle.status().state == State.SCHEDULED
        world.later(1, "a")
    assert handle.result(0) is None
