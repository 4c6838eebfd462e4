"""Graphs of calls: their shapes, their results, and how they are inspected and cancelled."""

import asyncio
import re
from dataclasses import dataclass
from decimal import Decimal
from itertools import cycle

import pytest

import echomq
from echomq import InvalidInput, JobCancelled, State, model
from tests.flows.world import QUEUES

SHAPES = {  # Each node and its parents; the last is the one to enqueue.
    "chain": {"p": "", "q": "p", "r": "q", "s": "r"},
    "fan-in": {"p": "", "q": "", "r": "", "s": "", "t": "srqp"},
    "diamond": {"p": "", "q": "p", "r": "p", "s": "qr"},
    "shortcut": {"p": "", "q": "p", "r": "q", "s": "pr"},
    "one call twice": {"p": "", "q": "pp"},
    "lattice": {"p": "", "q": "", "r": "pq", "s": "qp", "t": "rs", "u": "sr", "v": "tup"},
}


@dataclass
class Invoice:
    total: Decimal


@pytest.mark.parametrize("queues", ["a", "abc"])
@pytest.mark.parametrize("shape", SHAPES.values(), ids=SHAPES)
def test_each_call_runs_once_with_the_results_of_its_parents(world, shape, queues):
    calls, values = {}, {}
    for (name, parents), queue in zip(shape.items(), cycle(queues)):
        calls[name] = world.node(name, *map(calls.get, parents), queue=queue)
        values[name] = [name, *map(values.get, parents)]
    handle = calls[name].enqueue()
    world.work()
    assert handle.result(0) == values[name]
    assert sorted(world.ran) == sorted(shape)
    world.assert_no_leftovers()


def test_calls_enqueued_together_share_a_parent(world):
    source, alone = world.node("source"), world.node("alone", queue="c")
    fanned = [world.node(queue, source, queue=queue) for queue in QUEUES]
    handles = world.app.enqueue_many([*fanned, alone, source])
    world.work()
    expected = [*([queue, ["source"]] for queue in QUEUES), ["alone"], ["source"]]
    assert echomq.gather(handles, 10) == expected
    assert world.ran.count("source") == 1


def test_a_flow_wider_than_a_page_or_a_batch_keeps_its_order(world):
    source = world.node("source")
    parts = [world.node(n, source, queue=QUEUES[n % 4 == 0]) for n in range(420)]
    handle = world.node("all", *parts, queue="c").enqueue()
    world.work()
    assert handle.result(0) == ["all", *([n, ["source"]] for n in range(420))]
    assert len(handle.flow().jobs) == 422
    world.assert_no_leftovers()


def test_a_chain_may_be_longer_than_the_recursion_limit(world):
    call = world.node(0)
    for n in range(1, 1100):
        call = world.node(n, after=call)
    call.enqueue()
    assert world.app.queue("a").counts()[:4] == (1, 0, 0, 1099)


def test_an_output_is_replaced_wherever_it_is_and_keeps_its_type(world):
    @world.app.task(queue="a")
    def bill(amount: Decimal) -> Invoice:
        return Invoice(amount)

    @world.app.task(queue="b")
    def price() -> Decimal:
        return Decimal("1.10")

    @world.app.task(queue="c")
    async def echo(*args: Invoice, **kwargs):
        return args, kwargs

    def arguments(amount, invoice):
        return [(amount,), {"deep": [{amount}]}, Invoice(amount)], {"key": {amount: invoice}}

    amount = price.prepare().output
    args, kwargs = arguments(amount, bill.prepare(amount).output)
    handle = asyncio.run(echo.aenqueue(*args, **kwargs))
    world.work()
    args, kwargs = arguments(Decimal("1.10"), Invoice(Decimal("1.10")))
    assert handle.result(0) == (tuple(args), kwargs)


def test_after_orders_without_passing_data(world):
    first, second = world.node("first", queue="b"), world.node("second", queue="b")
    handle = world.node("last", second, after=[first, second, world.node("third")]).enqueue()
    world.work("a")
    assert world.ran == ["third"]
    assert str(handle.why()) == "it waits for 2 other jobs"
    world.work()
    assert handle.result(0) == ["last", ["second"]]


def test_a_delay_in_a_flow_counts_from_the_enqueue(world):
    handle = world.node("late", world.node("early", delay=10), delay=60, queue="b").enqueue()
    world.later(10)
    assert (world.ran, handle.status().state) == (["early"], State.SCHEDULED)
    world.later(50)
    assert world.ran == ["early", "late"]


def test_a_dependant_waits_through_its_parents_retries(world):
    @world.app.task(queue="b", retries=1, backoff=5)
    def flaky():
        return 1 / (echomq.current().attempt - 1)

    handle = world.node("next", flaky.prepare()).enqueue()
    world.work()
    assert handle.status().state is State.BLOCKED
    world.later(5)
    assert handle.result(0) == ["next", 1.0]


def test_a_flow_passes_through_an_ordered_group(world):
    world.app.limit_groups("a", ordered=True)
    elsewhere = world.node("elsewhere", queue="b")
    world.node("blocked", elsewhere, group="g").enqueue()
    world.node("free", group="g").enqueue()
    world.work("a")
    world.work()
    assert world.ran == ["free", "elsewhere", "blocked"]


@pytest.mark.parametrize("option", [{"unique": "key"}, {"id": "JOB0Nc1aZxKq9P"}], ids=str)
def test_a_flow_with_a_unique_key_or_an_id_is_refused_whole(world, option):
    for flow in (
        world.node("child", world.node("parent", **option)),
        world.node("child", world.node("parent"), **option),
    ):
        with pytest.raises(InvalidInput, match="in a flow, so it takes no unique key or id"):
            world.app.enqueue_many([world.node("plain"), flow])
    assert world.leftovers() == {}


def test_an_output_has_no_value_before_its_job_runs(world):
    output = world.node("early").output
    for use in (bool, str, "{}".format):
        with pytest.raises(TypeError, match="has no value yet"):
            use(output)


def test_after_takes_only_calls(world):
    for wrong in (world.node("enqueued").enqueue(), [1], world.node("call").output):
        with pytest.raises(InvalidInput, match="after takes calls"):
            world.node("late", after=wrong)


@pytest.mark.parametrize("keep", [0, 1])
def test_a_result_lasts_until_its_last_dependant_completes(world, keep):
    source = world.node("source", keep=keep)
    calls = [source, world.node("b", source, queue="b"), world.node("c", source, queue="c")]
    parent, _, last = world.app.enqueue_many(calls)
    world.app.queue("a").keep_at_most(0)
    world.work("a", "b")
    world.later(86_400, "a", "b")
    assert parent.result(0) == ["source"]
    world.work()
    assert last.result(0) == ["c", ["source"]]
    assert world.app.queue("a").get(parent.id) is None


@pytest.mark.parametrize("verb", ["cancel", "remove"])
def test_a_dead_dependant_keeps_its_inputs_until_it_is_cancelled_or_removed(world, verb):
    world.failing = {"child"}
    source = world.node("source", keep=0)
    parent, child = world.app.enqueue_many([source, world.node("child", source, queue="b")])
    world.work()
    world.later(86_400)
    assert parent.result(0) == ["source"]
    assert getattr(world.app.queue("b"), verb)(child.id)
    assert world.app.queue("a").get(parent.id) is None
    world.assert_no_leftovers()


def test_inputs_are_fetched_in_pages_and_never_enter_the_payload(world):
    @world.app.task(queue="a")
    def blob():
        return bytes(600_000)

    @world.app.task(queue="b")
    def measure(blobs):
        return sum(map(len, blobs)), len(echomq.current().job.payload)

    handle = measure.enqueue([blob.prepare().output for _ in range(6)])
    world.work("a")
    reads = []
    with world.hooked(lambda _, command, sent: sent and reads.append(type(command))):
        world.work("b")
    total, payload = handle.result(0)
    assert total == 3_600_000
    assert payload < 500
    assert reads.count(model.Get) >= 3


def test_a_flow_is_inspected_from_its_last_job(world):
    world.failing = {"bad"}
    good, bad = world.node("good"), world.node("bad")
    calls = [good, bad, world.node("idle", good, queue="b"), world.node("late", good, delay=9)]
    *parts, last = world.app.enqueue_many([*calls, world.node("last", *calls, allow_failures=True)])
    world.work("a")
    flow = world.app.handle(last.id).flow()
    assert flow.counts == {**dict.fromkeys(State, 1), State.ACTIVE: 0, State.CANCELLED: 0}
    assert {id for _, id in flow.parents["a", last.id]} == {part.id for part in parts}
    assert flow.parents["b", parts[2].id] == [("a", parts[0].id)]
    assert asyncio.run(last.aflow()) == flow


def test_cancelling_a_flow_ends_what_has_not_finished(world):
    done = world.node("done")
    handle = world.node("last", world.node("next", done, queue="b"), queue="c").enqueue()
    world.work("a")
    assert handle.cancel(flow=True)
    assert not handle.cancel(flow=True)
    world.work()
    counts = handle.flow().counts
    assert (counts[State.COMPLETED], counts[State.CANCELLED], world.ran) == (1, 2, ["done"])
    with pytest.raises(JobCancelled, match=re.escape(handle.id)):
        handle.result(0)
    world.assert_no_leftovers()


def test_cancelling_a_flow_starts_none_of_its_callbacks(world):
    first = world.node("first", delay=60)
    callback = world.node("callback", first, queue="b", allow_failures=True)
    handle = world.node("last", first, callback).enqueue()
    claimed = []
    with world.hooked(lambda *_: claimed.extend(world.direct.queue("b").claim_many(1))):
        assert handle.cancel(flow=True)
    assert claimed == []
    assert handle.flow().counts[State.CANCELLED] == 3


def test_cancelling_only_the_last_job_lets_its_parents_run(world):
    handle = world.node("last", world.node("first", keep=0), queue="b").enqueue()
    assert handle.cancel()
    world.work()
    assert world.ran == ["first"]
    world.assert_no_leftovers()
