"""Cancelling or removing a parent cancels the children that only it needs."""

import pytest

from echomq import JobCancelled, State, current, inspection, model
from echomq.model import NackKind
from echomq.styles import BLOCKING, block
from echomq.tasks.bulk import Action, Match, change
from tests.contract.moves import MANY
from tests.flows.world import QUEUES

ENDS = pytest.mark.parametrize("end", ["cancel", "remove"])


def parent_of(world, calls, name="parent", queue="a", allow_failures=False):
    @world.app.task(queue=queue, name=name, retries=0)
    def parent(*inputs):
        current().gather("children", calls, allow_failures=allow_failures)
        world.ran.append(name)

    return parent


def later(world, name, *parents, **options):
    return world.node(name, *parents, delay=100, **options)


def assert_nothing_is_left_to_run(world, cancelled):
    before = [*world.ran]
    assert len(world.jobs(State.CANCELLED)) == cancelled
    world.later(101)
    assert world.ran == before
    world.assert_no_leftovers()


@ENDS
def test_children_on_every_queue_go_with_their_parent(world, end):
    children = [later(world, n, queue=QUEUES[n % 3]) for n in range(MANY)]
    handle = parent_of(world, [world.node("done"), *children]).enqueue()
    world.work()
    getattr(world.app.queue("a"), end)(handle.id)
    assert len(world.jobs(State.COMPLETED)) == 1
    with pytest.raises(JobCancelled, match=f"{handle.id}, which needed it, was {end}"):
        world.app.handle(world.jobs(State.CANCELLED)[-1].id).result(0)
    assert_nothing_is_left_to_run(world, MANY + (end == "cancel"))


@ENDS
def test_so_do_their_children_and_the_flows_that_they_end(world, end):
    shared = later(world, "shared", queue="c")
    sides = [world.node(side, shared, queue=side, allow_failures=True) for side in "ab"]
    inner = parent_of(world, [world.node("last", *sides), shared], "inner", "b")
    handle = parent_of(world, [inner.prepare()]).enqueue()
    world.work()
    getattr(world.app.queue("a"), end)(handle.id)
    assert_nothing_is_left_to_run(world, 5 + (end == "cancel"))


def test_a_running_child_is_asked_to_stop(world):
    handle = parent_of(world, [world.node("child", queue="b")]).enqueue()
    world.work("a")
    queue = world.direct.queue("b")
    child = queue.claim()
    handle.cancel()
    assert queue.get(child.id).cancelling
    queue.complete(child.id, child.attempts)
    assert_nothing_is_left_to_run(world, 2)


def test_a_running_parent_s_children_go_when_it_stops(world):
    handle = parent_of(world, [later(world, "child", queue="b")]).enqueue()
    seen = []

    def cancel_before_it_waits(queue, command, sent):
        if sent and type(command) is model.Commit:
            world.direct.queue("a").cancel(handle.id)
            seen.append(world.direct.queue("a").get(handle.id).state)

    with world.hooked(cancel_before_it_waits):
        world.work("a")
    assert seen == [State.ACTIVE]
    assert_nothing_is_left_to_run(world, 2)


@pytest.mark.parametrize(("end", "cancelled"), [("cancel", 1), ("remove", 0)])
def test_children_that_are_being_written_never_start(world, end, cancelled):
    handle = parent_of(world, [world.node(queue, queue=queue) for queue in QUEUES]).enqueue()

    def end_it(queue, command, sent):
        if type(command) is model.Stage:
            getattr(world.direct.queue("a"), end)(handle.id)

    with world.hooked(end_it):
        world.work()
    assert world.ran == []
    assert all(job.faults == 0 for job in world.jobs(State.CANCELLED))
    assert_nothing_is_left_to_run(world, cancelled)


def test_a_dead_parent_s_children_go_on_until_it_is_cancelled(world):
    world.failing = {"bad"}
    inner = parent_of(world, [world.node("bad"), later(world, "slow", queue="c")], "inner", "b")
    handle = parent_of(world, [inner.prepare()]).enqueue()
    world.work()
    assert (len(world.jobs(State.DEAD)), len(world.jobs(State.SCHEDULED))) == (3, 1)
    handle.cancel()
    assert world.only(State.DEAD).status().last_error == "RuntimeError: bad broke"
    assert_nothing_is_left_to_run(world, 3)


def test_what_a_parent_was_enqueued_with_is_not_its_child(world):
    world.failing = {"bad"}
    given = world.node("given", world.node("bad"), later(world, "slow", queue="c"))
    parent = parent_of(world, [later(world, "child", queue="b")])
    handle = parent.using(allow_failures=True).enqueue(given.output)
    world.work()
    handle.cancel()
    assert len(world.jobs(State.CANCELLED)) == 2
    world.later(101)
    assert world.ran == ["bad", "slow"]


def test_a_job_that_the_parent_only_enqueued_goes_on(world):
    @world.app.task(queue="a")
    def parent():
        current().step("send", lambda: later(world, "free", queue="b").enqueue().id)
        current().gather("children", [later(world, "child", queue="b")])

    handle = parent.enqueue()
    world.work()
    handle.cancel()
    world.later(101)
    assert world.ran == ["free"]


@pytest.mark.parametrize("kind", [None, NackKind.DIE])
def test_a_parent_that_completes_or_dies_leaves_its_children(world, kind):
    handle = parent_of(world, [later(world, "child", queue="b")]).enqueue()
    queue = world.direct.queue("a")

    def end_it(_, command, sent):
        if sent and type(command) is model.Commit:
            (queue.fail if kind else queue.complete)(handle.id, queue.get(handle.id).attempts)

    with world.hooked(end_it):
        world.work("a")
    world.later(101)
    assert world.ran == ["child"]


def test_cancelling_a_child_leaves_its_siblings(world):
    children = [later(world, "first", queue="b"), later(world, "second", queue="c")]
    parent_of(world, children, allow_failures=True).enqueue()
    world.work()
    assert world.app.handle(world.jobs(State.SCHEDULED)[0].id).cancel()
    world.later(101)
    assert world.ran == ["second", "parent"]


def unfinished(queue):
    return [*queue.jobs(State.BLOCKED), *queue.jobs(State.SCHEDULED)]


def test_the_warning_counts_the_children(world):
    handle = parent_of(world, [world.node("done"), later(world, 1), later(world, 2)]).enqueue()
    world.work()
    text = inspection.cancel_job(world.app.queue("a"), handle.id).text
    assert text == "is cancelled; its 2 unfinished child jobs will be cancelled too"


@ENDS
def test_a_bulk_change_counts_the_children_that_went_with_their_parent(world, end):
    parent_of(world, [later(world, queue, queue=queue) for queue in QUEUES]).enqueue()
    world.work()
    found = [Match(job.id, q, job.state) for q in QUEUES for job in unfinished(world.app.queue(q))]

    async def count():
        steps = change(BLOCKING, world.app.bus, Action(end), found)
        return [(report.changed, report.notes()) async for report in steps]

    assert block(count()) == [(1, [])] * 4
    assert_nothing_is_left_to_run(world, 4 if end == "cancel" else 0)
