"""The children of a gather take their parent's group."""

import asyncio

import pytest

from echomq import State, current

LIMITS = pytest.mark.parametrize("limit", [{"concurrency": 1}, {"ordered": True}], ids=str)


def group_now(*inputs):
    return [current().job.group, *inputs]


def gathered(world, calls, group="acme"):
    @world.app.task(queue="a")
    def parent():
        return current().gather("children", calls)

    handle = parent.using(group=group).enqueue()
    world.work()
    return handle.result(0)


def test_a_child_takes_the_group_unless_it_names_its_own_or_none(world):
    plain = world.app.task(name="plain", queue="b")(group_now)
    fixed = world.app.task(name="fixed", queue="a", group="own")(group_now)
    derived = world.app.task(name="derived", queue="c", group=lambda to: to)(lambda to: group_now())
    calls = {
        plain.prepare(): "acme",
        plain.using(priority=1, tags={"k": "v"}).prepare(): "acme",
        plain.using(group="other").prepare(): "other",
        plain.using(group=None).using(priority=1).prepare(): None,
        fixed.prepare(): "own",
        fixed.using(group=None).prepare(): None,
        derived.prepare("to"): "to",
        derived.prepare(None): "acme",
    }
    assert gathered(world, [*calls]) == [[group] for group in calls.values()]


def test_so_do_the_flows_that_it_is_given_and_nested_gathers(world):
    plain = world.app.task(name="plain", queue="b")(group_now)

    @world.app.task(queue="c")
    def inner():
        return current().gather("children", [plain.prepare()])[0]

    calls = [plain.prepare(plain.prepare().output), inner.prepare()]
    calls.append(inner.using(group="other").prepare())
    assert gathered(world, calls) == [["acme", ["acme"]], ["acme"], ["other"]]


def test_a_fan_out_cannot_escape_its_group_s_rate(world):
    world.app.queue("a").limit_groups(rate="3/min")

    @world.app.task(queue="a", group="acme")
    def parent():
        current().gather("children", [world.node(n) for n in range(5)])

    parent.enqueue()
    world.work()
    assert (len(world.ran), len(world.jobs(State.PENDING))) == (2, 3)


@LIMITS
def test_nested_gathers_end_in_a_group_with_one_slot(world, limit):
    world.app.queue("a").limit_groups(**limit)

    @world.app.task(queue="a")
    def tree(depth):
        return (
            sum(
                current().gather("below", [tree.prepare(depth - 1) for _ in range(2 * bool(depth))])
            )
            + 1
        )

    handles = [tree.using(group="acme").enqueue(2) for _ in range(2)]
    world.work()
    assert [handle.result(0) for handle in handles] == [7, 7]
    world.assert_no_leftovers()


BESIDE = {
    "a gather": lambda world: current().agather("others", [world.node("other")]),
    "a step and a signal": lambda world: asyncio.gather(
        current().astep("step", int), current().await_for("never")
    ),
    "a sleep": lambda world: current().asleep("long", 1000),
    "something that is not durable": lambda world: asyncio.sleep(1000),
}


def racing_parent(world, beside):
    @world.app.task(queue="a", group="acme")
    async def parent():
        other = asyncio.ensure_future(beside(world))
        children = asyncio.ensure_future(current().agather("children", [world.node("child")]))
        while not children.done():
            waits = [each for each in (children, other) if not each.done()]
            await asyncio.wait(waits, return_when=asyncio.FIRST_COMPLETED)
        other.cancel()
        return children.result()

    return parent


@LIMITS
@pytest.mark.parametrize("beside", BESIDE.values(), ids=BESIDE)
def test_a_parallel_branch_does_not_keep_the_slot_from_the_children(world, limit, beside):
    world.app.queue("a").limit_groups(**limit)
    handle = racing_parent(world, beside).enqueue()
    world.work()
    assert handle.result(0) == [["child"]]


def test_the_other_branches_are_then_unwound_as_at_any_suspension(world):
    world.app.queue("a").limit_groups(concurrency=1)

    async def beside(world):
        try:
            await asyncio.sleep(1000)
        finally:
            world.ran.append("unwound")

    racing_parent(world, beside).enqueue()
    world.work()
    assert world.ran[:2] == ["unwound", "child"]


def test_nor_do_several_parents_that_have_all_the_slots(world):
    world.app.queue("a").limit_groups(concurrency=2)

    @world.app.task(queue="a", group="acme")
    async def parent():
        async with asyncio.timeout(1000):
            return await current().agather("children", [world.node("child")])

    handles = [parent.enqueue() for _ in range(2)]
    world.work()
    assert [handle.result(0) for handle in handles] == [[["child"]]] * 2


def test_a_gather_whose_children_were_stored_with_no_group_goes_on(world):
    calls = [world.node("child", queue="b", group=None)]

    @world.app.task(queue="a", group="acme")
    def parent():
        return current().gather("children", calls)

    handle = parent.enqueue()
    world.work("a")
    assert world.jobs(State.PENDING)[0].group is None
    calls[:] = [world.node("child", queue="b")]
    world.work()
    assert handle.result(0) == [["child"]]
