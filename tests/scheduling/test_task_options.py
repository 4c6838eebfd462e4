"""Groups, costs, unique keys, holds and limits, as tasks declare them."""

from datetime import datetime, timedelta

import pytest

from echomq import Admission, InvalidInput, JobCancelled, JobFailed, Snooze, State, current, model


@pytest.fixture
def declare(world):
    """Makes a task of `send(tenant, text="")` with some options."""

    def send(tenant, text=""):
        world.ran.append(tenant + text)

    return lambda name="send", **options: world.app.task(send, name=name, queue="a", **options)


def test_groups_taken_from_arguments_take_turns(world, declare):
    send = declare(group=lambda tenant: tenant)
    world.app.limit("a", concurrency=1)
    world.app.enqueue_many(send.prepare("big", str(n)) for n in range(3))
    send.enqueue(tenant="small")
    send.using(group="other").enqueue("big", "!")
    world.work()
    assert world.ran == ["big0", "small", "big!", "big1", "big2"]


@pytest.mark.parametrize(
    ("group", "expected"),
    [
        (lambda text: f"default:{text}", "default:"),
        (lambda tenant, text: len(tenant + text), "4"),
        (lambda *args, **kwargs: args[0], "acme"),
        (lambda tenant: None, None),
    ],
    ids=["a default", "all, to a number", "variadic", "none"],
)
def test_a_function_is_given_the_arguments_that_it_names(world, declare, group, expected):
    handle = declare(group=group).enqueue("acme")
    assert world.app.queue("a").get(handle.id).group == expected


def test_a_function_that_does_not_fit_is_refused(world, declare):
    with pytest.raises(InvalidInput, match="must take some of the task's parameters"):
        declare(group=lambda customer: customer)
    with pytest.raises(InvalidInput, match="cost must be a whole number"):
        declare(cost=lambda text: len(text)).enqueue("acme")
    assert world.leftovers() == {}


def test_a_cost_taken_from_arguments_is_spent_against_the_rate(world, declare):
    send = declare(group=lambda tenant: tenant, cost=lambda text: len(text))
    world.app.limit_groups("a", rate="5/min")
    send.enqueue("a", "123")
    too_dear, waiting = send.enqueue("a", "123456"), send.enqueue("a", "abc")
    send.enqueue("b", "12345")
    world.later(0)
    assert (sorted(world.ran), waiting.why().code) == (["a123", "b12345"], "group-rate")
    with pytest.raises(JobFailed, match="its cost of 6 is more than the rate limit ever allows"):
        too_dear.result(0)
    world.later(61)
    assert world.ran[2:] == ["aabc"]


@pytest.mark.parametrize(
    "unique", ["key", True, lambda tenant: tenant], ids=["fixed", "all", "some"]
)
def test_a_duplicate_gets_the_first_handle_until_that_job_ends(world, declare, unique):
    send = declare(unique=unique)
    first, second = send.enqueue("acme"), send.enqueue(text="", tenant="acme")
    assert (second, second.admission) == (first, Admission.DUPLICATE)
    world.work()
    assert send.enqueue("acme").admission is Admission.ENQUEUED
    assert world.ran == ["acme"]


def test_unique_arguments_are_duplicates_only_if_they_are_equal(declare):
    send = declare(unique=True)
    values = [{"a": 1, "b": 2}, {"b": 2, "a": 1}, {"a": 1}, 1, "1", 1.0, [1], (1,)]
    admissions = [send.enqueue(value).admission for value in values]
    assert [n for n, a in enumerate(admissions) if a is Admission.DUPLICATE] == [1, 5]


def test_a_key_belongs_to_its_task(world, declare):
    one, other = declare("one", unique=lambda tenant: tenant), declare("other")
    handles = [one.enqueue("k"), other.using(unique="k").enqueue("k")]
    handles += [one.using(unique=None).enqueue("k"), world.app.queue("a").enqueue(b"", unique="k")]
    assert len({handle.id for handle in handles}) == 4
    assert one.using(unique="k").enqueue("different") == handles[0]


@pytest.mark.parametrize(
    ("key", "expected"), [(None, ["a0", "a2"]), (lambda tenant: tenant, ["a0", "a2", "b0", "b2"])]
)
def test_a_throttle_lets_one_through_a_window_for_each_key(world, declare, key, expected):
    send = declare(throttle=60, unique=key)
    for n in range(3):
        world.app.enqueue_many(send.prepare(tenant, str(n)) for tenant in "ab")
        world.later(30)
    assert sorted(world.ran) == expected
    world.assert_no_leftovers()


def test_a_debounce_runs_the_newest_arguments_after_a_quiet_time(world, declare):
    send = declare(debounce=10, unique=lambda tenant: tenant)
    first = send.enqueue("a", "1")
    world.later(9)
    second = send.enqueue("a", "2")
    assert (second, second.admission) == (first, Admission.REPLACED)
    world.later(9)
    assert world.ran == []
    world.later(1)
    assert world.ran == ["a2"]


def test_a_debounce_waits_no_longer_than_its_longest_wait(world, declare):
    send = declare(debounce=10, max_wait=20)
    for n in range(6):
        send.enqueue(str(n))
        world.later(5)
    assert world.ran == ["3"]


def test_a_debounce_against_a_running_job_makes_a_new_one(world):
    @world.app.task(queue="a", debounce=10)
    def index(version):
        world.ran.append(version)
        return version == 1 and index.enqueue(2).admission

    handle = index.enqueue(1)
    world.later(10)
    world.later(10)
    assert (handle.result(0), world.ran) == ("enqueued", [1, 2])


def test_a_job_runs_at_its_time_unless_it_expires_first(world, declare):
    send, at = declare(), world.clock.now + timedelta(hours=1)
    with pytest.raises(InvalidInput, match="naive datetime"):
        send.using(at=datetime(2031, 1, 1))
    send.using(at=at).enqueue("on time")
    expired = send.using(at=at, expires=at - timedelta(seconds=1)).enqueue("too late")
    world.later(3599)
    assert world.ran == []
    world.later(1)
    assert world.ran == ["on time"]
    with pytest.raises(JobCancelled, match="expired before it started"):
        expired.result(0)


@pytest.mark.parametrize(
    ("group", "whole_queue", "unheld"),
    [("acme", False, ["other"]), ("acme", True, []), (None, False, [])],
    ids=["its group", "its queue", "with no group"],
)
def test_a_handler_that_is_turned_away_holds_those_like_it(world, group, whole_queue, unheld):
    @world.app.task(queue="a", retries=0, group=group)
    def call_api():
        if current().job.attempts == 1:
            current().hold(30, queue=whole_queue)
            raise Snooze

    world.app.limit("a", concurrency=1)
    handle = call_api.using(priority=1).enqueue()
    same = world.node("same", group=group).enqueue()
    world.node("other", group="other").enqueue()
    world.work()
    world.later(29)
    assert (world.ran, same.why().until) == (unheld, world.clock.now + timedelta(seconds=1))
    world.later(1)
    assert (handle.status().state, len(world.ran)) == (State.COMPLETED, 2)


def test_declared_limits_are_in_force_before_the_first_claim(world):
    world.app.limit("a", rate="3/min")
    world.app.limit_groups("a", rate="1/min")
    world.app.enqueue_many(world.node(group, group=group) for group in "ppqqrrss")
    world.work(concurrency=16)
    assert sorted(world.ran) == ["p", "q", "r"]


def deploy(world, **limits):
    """Run a worker whose code declares these limits, and give those that are then in force."""
    app = world.another_app()
    app.limit("a", **limits)
    world.work("a", app=app)
    own = world.tap.run("a", model.Stats()).own
    return own.concurrency, own.rate and own.rate[0]


def test_the_last_change_to_a_limit_wins_be_it_in_code_or_at_run_time(world):
    assert deploy(world, concurrency=2, rate="10/s") == (2, 10)
    world.app.queue("a").limit(concurrency=5)
    assert deploy(world, concurrency=2, rate="10/s") == (5, 10)
    assert deploy(world, concurrency=2, rate="20/s") == (5, 20)
    assert deploy(world, concurrency=3) == (3, None)
    assert deploy(world, concurrency=2, rate="10/s") == (2, 10)


def test_a_bad_limit_fails_at_declaration(world):
    with pytest.raises(InvalidInput, match="a rate looks like"):
        world.app.limit("a", rate="fast")
    with pytest.raises(InvalidInput, match="concurrency must be a whole number"):
        world.app.limit_groups("a", concurrency=0)
