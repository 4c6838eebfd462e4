"""`current().gather`: a running job fans out, and goes on with its children's results."""

import asyncio
from itertools import count

import pytest

from echomq import JobFailed, State, current, model
from echomq.tasks.context import running
from tests.flows.world import QUEUES, Died
from tests.support import claims_of


def parent_of(world, calls, *, allow_failures=False, **options):
    @world.app.task(queue="a", backoff=0, **options)
    def parent():
        results = current().gather("children", calls, allow_failures=allow_failures)
        return [type(r).__name__ if isinstance(r, Exception) else r for r in results]

    return parent


def test_a_parent_holds_no_slot_and_spends_no_retry_while_its_children_run(world):
    children = [world.node(queue, queue=queue, keep=0) for queue in reversed(QUEUES)]
    handle = parent_of(world, children, retries=0).enqueue()
    world.work("a", concurrency=1)
    assert (handle.status().state, world.ran) == (State.BLOCKED, ["a"])
    assert len(handle.flow().jobs) == 4
    world.work()
    assert handle.result(0) == [["c"], ["b"], ["a"]]
    world.assert_no_leftovers()


def test_many_children_keep_their_order_in_a_small_record(world):
    handle = parent_of(world, [world.node(n, queue=QUEUES[n % 2]) for n in range(500)]).enqueue()
    world.work()
    assert handle.result(0) == [[n] for n in range(500)]
    assert len(world.app.queue("a").records(handle.id)["gather:children"]) < 4096


def test_children_may_be_flows_and_one_listed_twice_runs_once(world):
    first = world.node("first", queue="b")
    second = world.node("second", first, world.node("hidden"), queue="c")
    handle = parent_of(world, [second, first, first]).enqueue()
    world.work()
    assert handle.result(0) == [["second", ["first"], ["hidden"]], ["first"], ["first"]]
    assert sorted(world.ran) == ["first", "hidden", "second"]
    world.assert_no_leftovers()


def test_children_may_have_children_on_one_slot(world):
    @world.app.task(queue="a", keep=0)
    async def fibonacci(n):
        smaller = [fibonacci.using(queue=QUEUES[k % 3]).prepare(k) for k in (n - 1, n - 2)]
        return sum(await current().agather("smaller", smaller if n > 1 else [])) or n

    handle = fibonacci.using(keep=60).enqueue(6)
    world.work(concurrency=1)
    assert handle.result(0) == 8
    world.assert_no_leftovers()


def test_a_job_in_a_flow_keeps_its_inputs_through_its_gathers(world):
    @world.app.task(queue="a")
    def middle(given):
        [one] = current().gather("one", [world.node("one")])
        return given, current().gather("two", [world.node(one[0] + " more", queue="b")])

    call = middle.prepare(world.node("input", keep=0).output)
    handle = world.node("last", call, queue="c").enqueue()
    world.work()
    assert handle.result(0) == ["last", (["input"], [["one more"]])]
    assert world.ran == ["input", "one", "one more", "last"]
    world.assert_no_leftovers()


def test_gathers_may_run_side_by_side(world):
    @world.app.task(queue="a")
    async def parent():
        async with asyncio.TaskGroup() as group:
            calls = {name: [world.node(name, queue=name)] for name in "bc"}
            parts = [group.create_task(current().agather(*item)) for item in calls.items()]
        return [part.result() for part in parts]

    handle = parent.enqueue()
    world.work()
    assert handle.result(0) == [[["b"]], [["c"]]]
    assert sorted(world.ran) == ["b", "c"]


def test_a_dead_child_fails_its_parent_until_it_is_replayed(world):
    world.failing = {"bad"}
    handle = parent_of(world, [world.node("good", keep=0), world.node("bad", queue="b")]).enqueue()
    world.work()
    with pytest.raises(JobFailed, match=r"dependency JOB\w+ failed: RuntimeError: bad broke"):
        handle.result(0)
    world.failing = set()
    world.app.queue("b").replay_all()
    world.work()
    assert handle.result(0) == [["good"], ["bad"]]
    assert world.ran.count("good") == 1


def test_a_parent_that_allows_failures_is_given_the_errors(world):
    world.failing = {"bad"}
    children = [world.node("bad", queue="b"), world.node("good")]
    handle = parent_of(world, children, allow_failures=True).enqueue()
    world.work()
    assert handle.result(0) == ["JobFailed", ["good"]]
    world.assert_no_leftovers()


def test_cancelling_the_flow_of_a_parent_cancels_its_children(world):
    handle = parent_of(world, [world.node("child", queue="b")]).enqueue()
    world.work("a")
    handle.cancel(flow=True)
    world.work()
    assert (handle.flow().counts[State.CANCELLED], world.ran) == (2, [])
    world.assert_no_leftovers()


def test_a_parent_gives_up_its_groups_order_so_that_its_children_can_have_it(world):
    world.app.limit_groups("a", ordered=True)
    handle = parent_of(world, [world.node("child", group="g")], group="g").enqueue()
    world.work()
    assert handle.result(0) == [["child"]]


@pytest.mark.parametrize(
    ("child", "complaint"),
    [(lambda w: w.node("x", unique="k"), "no unique key"), (lambda w: 5, "made by task.prepare")],
    ids=["unique", "no call"],
)
def test_children_that_cannot_be_admitted_fail_the_parent_with_no_retry(world, child, complaint):
    handle = parent_of(world, [child(world)]).enqueue()
    world.work()
    with pytest.raises(JobFailed, match=complaint):
        handle.result(0)
    assert claims_of(handle) == 1


def test_a_crash_at_any_step_of_a_gather_runs_each_child_once(world):
    children = [world.node(queue, queue=queue, keep=0) for queue in "ab"]
    died = []

    @world.app.task(queue="a", retries=0)
    def parent(step):
        steps, run = iter(range(step)), current()

        def die_once(*_):
            mine = running.get(None) is run  # The worker's other threads go on.
            if mine and run.attempt == 1 and next(steps, None) is None:
                died.append(step)
                world.lose_lease()
                raise Died

        world.tap.hook = die_once
        return current().gather("children", children)

    for step in count():
        handle = parent.enqueue(step)
        world.work()
        assert (handle.result(0), sorted(world.ran)) == ([["a"], ["b"]], ["a", "b"])
        world.ran.clear()
        if step not in died:
            break
    assert len(died) > 12
    world.assert_no_leftovers()


def test_a_parent_that_lost_its_lease_cannot_add_children(world):
    def freeze_once(queue, command, sent):
        if type(command) is model.Commit and not sent and current().attempt == 1:
            world.lose_lease()

    handle = parent_of(world, [world.node("child", queue="b")]).enqueue()
    with world.hooked(freeze_once):
        world.work()
    assert (handle.result(0), world.ran) == ([["child"]], ["child"])
    world.assert_no_leftovers()


@pytest.mark.parametrize("allowed", [True, False], ids=["allowed second", "allowed first"])
def test_each_gather_keeps_its_own_policy_through_a_crash(world, allowed):
    world.failing = {"second"} if allowed else {"first", "second"}

    @world.app.task(queue="a", backoff=5)
    def parent():
        job = current()
        job.gather("first", [world.node("first", queue="c")], allow_failures=not allowed)
        try:
            job.gather("second", [world.node("second", queue="b")], allow_failures=allowed)
        finally:
            if job.attempt == 1:  # The children are admitted, but it never gets to wait for them.
                world.lose_lease()
        return "done"

    handle = parent.enqueue()
    world.work()
    world.later(5)
    if not allowed:
        world.failing = set()
        assert handle.status().state is State.DEAD
        world.app.queue("b").replay_all()
        world.work()
    assert handle.result(0) == "done"


def test_a_child_that_was_tolerated_cannot_fail_its_parent_when_it_is_replayed(world):
    world.failing.add("first")

    @world.app.task(queue="a", retries=0)
    def parent():
        current().gather("one", [world.node("first", queue="b")], allow_failures=True)
        return current().gather("two", [world.node("second", delay=60)])

    handle = parent.enqueue()
    world.work()
    assert world.app.queue("b").replay_all() == 1
    world.work()
    assert handle.status().state == State.BLOCKED
    world.later(60)
    assert handle.result(0) == [["second"]]


def test_a_job_admitted_under_a_used_id_ignores_the_old_jobs_children(world):
    @world.app.task(queue="a", retries=0)
    def parent(delay):
        return current().gather("children", [world.node("child", delay=delay)])

    again = parent.using(id="JOB0NbAb1xcFCy")
    again.enqueue(10)
    world.work()
    world.clock.advance(10)
    queue = world.app.queue("a")
    child = queue.claim()
    assert queue.remove("JOB0NbAb1xcFCy")
    handle = again.enqueue(60)
    world.work()
    queue.complete(child.id, child.attempts)
    assert (handle.status().state, queue.get(child.id).state) == (State.BLOCKED, State.CANCELLED)
    world.later(60)
    assert handle.result(0) == [["child"]]


@pytest.mark.parametrize("key_is_taken", [False, True])
def test_a_parent_comes_back_to_life_only_with_its_unique_key(world, key_is_taken):
    world.failing.add("child")
    parent = parent_of(world, [world.node("child", queue="b")], unique="k")
    first = parent.enqueue()
    world.work()
    assert first.status().state == State.DEAD
    holder = parent.enqueue() if key_is_taken else first
    world.app.queue("b").replay_all()
    assert first.status().state == (State.DEAD if key_is_taken else State.BLOCKED)
    assert parent.enqueue().id == holder.id
