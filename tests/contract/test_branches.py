"""Steps and waits in parallel branches, joined or raced; and handlers that catch a suspension."""

import asyncio
import contextlib
import inspect
import random
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import anyio
import pytest

from echomq import (
    JobFailed,
    Misconfigured,
    OutcomeUnknown,
    SignalTimeout,
    State,
    Unavailable,
    current,
    model,
)
from echomq.tasks.introspection import shortest_timeout
from echomq.tasks.steps import branches
from tests.support import PATIENCE, claims_of, working


@pytest.fixture
def start(world):
    """Make a function of the running job a task, enqueue it, and work."""

    def start(function, work=True, **options):
        async def handler():
            return await function(current())

        options = {"queue": "a", "retries": 0, "backoff": 0, **options}
        is_async = inspect.iscoroutinefunction(function)
        task = world.app.task(handler if is_async else lambda: function(current()), **options)
        handle = task.enqueue()
        if work:
            world.work("a")
        return handle

    return start


@pytest.fixture
def note(world):
    """A step that takes a while, and leaves its mark in `world.ran` first."""

    async def note(name, seconds=0.02):
        world.ran.append(name)
        await asyncio.sleep(seconds)
        return name

    return note


async def by_gather(*awaitables):
    return await asyncio.gather(*awaitables)


async def by_gather_of_exceptions(*awaitables):
    return await asyncio.gather(*awaitables, return_exceptions=True)


async def by_task_group(*awaitables):
    async with asyncio.TaskGroup() as group:
        tasks = [group.create_task(awaitable) for awaitable in awaitables]
    return [task.result() for task in tasks]


async def by_task_group_and_its_body(*awaitables):
    async with asyncio.TaskGroup() as group:
        tasks = [group.create_task(awaitable) for awaitable in awaitables[:-1]]
        last = await awaitables[-1]
    return [*(task.result() for task in tasks), last]


async def by_wait(*awaitables):
    tasks = [*map(asyncio.ensure_future, awaitables)]
    await asyncio.wait(tasks)
    return [task.result() for task in tasks]


async def by_as_completed(*awaitables):
    tasks = [*map(asyncio.ensure_future, awaitables)]
    for task in asyncio.as_completed(tasks):
        await task
    return [task.result() for task in tasks]


async def by_awaiting_tasks(*awaitables):
    return [await task for task in [*map(asyncio.ensure_future, awaitables)][::-1]][::-1]


async def by_nesting(first, *rest):
    [[head]], tail = await asyncio.gather(asyncio.gather(by_wait(first)), by_task_group(*rest))
    return [head, *tail]


async def by_shielding(*awaitables):
    return await asyncio.gather(*map(asyncio.shield, awaitables))


async def by_a_context_manager(*awaitables):
    @contextlib.asynccontextmanager
    async def task_group():
        async with asyncio.TaskGroup() as group:
            yield group

    async with task_group() as group:
        tasks = [group.create_task(awaitable) for awaitable in awaitables]
    return [task.result() for task in tasks]


async def by_a_generator(*awaitables):
    async def results():
        for result in await by_wait(*awaitables):
            yield result

    return [result async for result in results()]


every_join = pytest.mark.parametrize(
    "join",
    [
        *(by_gather, by_gather_of_exceptions, by_task_group, by_task_group_and_its_body),
        *(by_wait, by_as_completed, by_awaiting_tasks, by_nesting),
        *(by_shielding, by_a_context_manager, by_a_generator),
    ],
)


async def race(**awaitables):
    """The names of those that had ended when the first did. The others are cancelled."""
    tasks = {asyncio.ensure_future(each): name for name, each in awaitables.items()}
    done, pending = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
    for task in pending:
        task.cancel()
    for task in done:
        task.result()
    return " ".join(sorted(tasks[task] for task in done))


@every_join
@pytest.mark.parametrize("executor", ["async", "thread"])
def test_a_step_beside_a_sleep_runs_once(world, start, note, join, executor):
    async def job(job):
        return await join(job.astep("charge", note, "charge"), job.asleep("wait", 60))

    handle = start(job, executor=executor)
    assert (handle.status().state, world.ran) == (State.SCHEDULED, ["charge"])
    world.later(60, "a")
    assert (handle.result(0), world.ran) == (["charge", None], ["charge"])
    assert claims_of(handle) == 2
    world.assert_no_leftovers()


@every_join
@pytest.mark.parametrize("order", [("legal", "finance"), ("finance", "legal")])
def test_a_job_that_waits_for_two_signals_needs_both(world, start, join, order):
    async def job(job):
        return await join(job.await_for("legal"), job.await_for("finance"))

    handle = start(job)
    assert handle.why().text == "it waits for the signals 'finance', 'legal'"
    for name in order:
        world.later(10**6, "a")
        assert (handle.status().state, handle.why().code) == (State.BLOCKED, "signal")
        handle.signal(name, f"{name} agrees")
    world.work("a")
    assert handle.result(0) == ["legal agrees", "finance agrees"]
    world.assert_no_leftovers()


@every_join
def test_a_branch_gets_to_its_step_though_it_first_awaits_something_else(world, start, note, join):
    async def ask(job):
        await asyncio.sleep(0.02)
        await asyncio.to_thread(int)
        return await job.astep("ask", note, "ask")

    async def job(job):
        return await join(ask(job), job.await_for("answer"))

    handle = start(job)
    assert (handle.status().state, world.ran) == (State.BLOCKED, ["ask"])


def test_each_branch_goes_on_when_its_own_wait_ends(world, start, note):
    async def then(wait, name):
        await wait
        await current().astep(name, note, name, 0)

    async def job(job):
        await asyncio.gather(
            then(job.await_for("never"), "never"),
            then(job.await_for("go"), "signal"),
            then(job.asleep("long", 500), "long"),
            then(job.asleep("short", 100), "short"),
            then(job.agather("slow", [world.node("slow child", delay=900)]), "slow"),
            then(job.agather("quick", [world.node("quick child", queue="b")]), "quick"),
        )

    handle = start(job)
    assert world.ran == []
    events = [
        (world.work, ["quick child", "quick"]),
        (lambda: handle.signal("go"), ["signal"]),
        (lambda: world.clock.advance(100), ["short"]),
        (lambda: world.clock.advance(400), ["long"]),
        (lambda: world.clock.advance(400), ["slow child", "slow"]),
        (lambda: handle.signal("never"), ["never"]),
    ]
    for event, expected in events:
        assert handle.status().state == State.BLOCKED
        world.ran.clear()
        event()
        world.work("a")
        assert world.ran == expected
    assert (handle.result(0), claims_of(handle)) == (None, 7)
    world.assert_no_leftovers()


@pytest.mark.parametrize("winner", ["approve", "reject", "timer", "children"])
@pytest.mark.parametrize("worker_is_late", [False, True])
def test_a_race_goes_to_the_first_and_keeps_its_winner(world, start, note, winner, worker_is_late):
    async def job(job):
        first = await race(
            approve=job.await_for("approve"),
            reject=job.await_for("reject"),
            timer=job.asleep("timer", 100),
            children=job.agather("children", [world.node("child", queue="b")]),
        )
        await job.astep(f"after {first}", note, first, 0)
        await job.await_for("last")
        return first

    handle = start(job)
    events = {
        "approve": lambda: handle.signal("approve"),
        "reject": lambda: handle.signal("reject"),
        "children": lambda: world.work("b"),
        "timer": lambda: world.clock.advance(100),
    }
    for name in [winner, *(name for name in events if name != winner)]:
        events[name]()
        world.clock.advance(1)
        if not worker_is_late:
            world.work("a")
    world.work("a")
    handle.signal("last")
    world.work("a")
    assert handle.result(0) == winner
    assert [name for name in world.ran if name != "child"] == [winner]
    world.assert_no_leftovers()


@pytest.mark.parametrize("loser", ["is cancelled", "finishes"])
def test_a_race_of_steps_keeps_its_winner_and_starts_no_loser_again(world, start, note, loser):
    async def job(job):
        slow = asyncio.create_task(job.astep("slow", note, "slow", 0.05))
        quick = asyncio.create_task(job.astep("quick", note, "quick", 0))
        done, _ = await asyncio.wait([slow, quick], return_when=asyncio.FIRST_COMPLETED)
        if loser == "is cancelled":
            slow.cancel()
        await job.asleep("nap", 10)
        return [task.result() for task in done]

    handle = start(job)
    world.later(10, "a")
    assert (handle.result(0), world.ran) == (["quick"], ["slow", "quick"])


def test_a_race_keeps_its_winner_through_a_retry(world, start, note):
    async def job(job):
        slow = asyncio.create_task(job.astep("slow", note, "slow"))
        timer = asyncio.create_task(job.asleep("timer", 0))
        done, _ = await asyncio.wait([slow, timer], return_when=asyncio.FIRST_COMPLETED)
        return done == {timer}, 1 / (job.attempt - 1)

    assert (start(job, retries=1).result(0), world.ran) == ((True, 1), ["slow"])


@pytest.mark.parametrize("hindrance", ["a step inside", "a lock", "a slow branch"])
def test_a_saved_result_does_not_wait_long_for_its_place_in_order(world, start, note, hindrance):
    async def outer(job):
        return await job.astep("inner", note, "inner")

    async def job(job):
        is_again, lock = job.job.attempts > 1, asyncio.Lock()

        async def branch(name, delay):
            await asyncio.sleep(delay)
            async with lock if hindrance == "a lock" else asyncio.timeout(0.3):
                await job.astep(name, *((outer, job) if name == "outer" else (int,)))

        first = "outer" if hindrance == "a step inside" else "first"
        delay = {"a step inside": 0, "a lock": 0.03, "a slow branch": 0.5}[hindrance]
        await asyncio.gather(branch(first, delay * is_again), branch("second", 0.01))
        await job.asleep("nap", 5)

    handle = start(job, timeout=PATIENCE)
    world.later(5, "a")
    assert handle.result(0) is None


def test_a_winner_is_kept_though_it_is_slower_to_ask_the_next_time(world, start):
    async def slow_to_ask(job):
        await asyncio.sleep(0.03)
        await job.await_for("go")

    async def job(job):
        first = await race(signal=slow_to_ask(job), timer=job.asleep("timer", 100))
        await job.asleep("nap", 500)
        return first

    handle = start(job)
    handle.signal("go")
    world.work("a")
    world.later(500, "a")
    assert handle.result(0) == "signal"


def test_a_signal_that_comes_as_the_job_is_suspended_wakes_it(world, start):
    async def job(job):
        return await race(one=job.await_for("one"), two=job.await_for("two"))

    def signal_just_before(queue, command, sent):
        if type(command) is model.Exchange and command.nacks and not sent:
            world.direct.backend.run("a", model.Signal(handle.id, "signal:two", b"\xc0"))

    handle = start(job, work=False)
    with world.hooked(signal_just_before):
        world.work("a")
    assert handle.result(0) == "two"


@pytest.mark.parametrize("kind", ["signal", "sleep", "gather"])
def test_a_wait_ends_in_place_while_another_branch_is_busy(world, start, kind):
    is_busy = threading.Event()

    async def job(job):
        async def busy():
            is_busy.set()
            await asyncio.Event().wait()

        waits = {
            "signal": lambda: job.await_for("go"),
            "sleep": lambda: job.asleep("nap", 5),
            "gather": lambda: job.agather("children", [world.node("child", delay=5)]),
        }
        await job.asleep("start", 0)
        return await race(wait=waits[kind](), step=job.astep("busy", busy))

    handle = start(job, work=False)
    with working(world.app, "a"):
        assert is_busy.wait(PATIENCE)
        handle.signal("go")
        for _ in range(PATIENCE * 10):
            world.clock.advance(1)
            with contextlib.suppress(TimeoutError):
                assert handle.result(0.1) == "wait"
                break
    assert (handle.status().state, claims_of(handle)) == (State.COMPLETED, 1)


@pytest.mark.parametrize("how", ["wait_for", "timeout", "nested", "anyio", "wait", "sleep"])
def test_an_asyncio_timeout_around_a_wait_counts(start, how):
    @contextlib.asynccontextmanager
    async def deadline():
        async with contextlib.AsyncExitStack() as stack:
            await stack.enter_async_context(asyncio.timeout(0.05))
            yield

    async def job(job):
        with contextlib.suppress(TimeoutError):
            if how == "wait_for":
                await asyncio.wait_for(job.await_for("go"), 0.05)
            elif how == "timeout":
                async with asyncio.timeout(0.05):
                    await job.await_for("go")
            elif how == "nested":
                async with deadline():
                    await job.await_for("go")
            elif how == "anyio":
                with anyio.fail_after(0.05):
                    await job.await_for("go")
            elif how == "wait":
                await asyncio.wait([asyncio.create_task(job.await_for("go"))], timeout=0.05)
            else:
                await race(signal=job.await_for("go"), timer=asyncio.sleep(0.05))
        return "gave up"

    assert start(job).result(0) == "gave up"


@pytest.mark.parametrize("limit", [asyncio.timeout, anyio.move_on_after])
def test_a_timeout_counts_while_it_is_due_and_has_not_fired(limit):
    async def wait():
        async with contextlib.AsyncExitStack() as stack:
            if isinstance(manager := limit(0.2), asyncio.Timeout):
                await stack.enter_async_context(manager)
            else:
                stack.enter_context(manager)
            await asyncio.Event().wait()

    async def main():
        task = asyncio.create_task(wait())
        await asyncio.sleep(0)
        time.sleep(0.2)  # The loop is busy.
        assert shortest_timeout([task], None) == 0
        await asyncio.gather(task, return_exceptions=True)

    asyncio.run(main())


def test_a_wait_with_a_timeout_can_be_one_of_several(world, start):
    async def job(job):
        results = await by_gather_of_exceptions(job.await_for("a", 50), job.await_for("b", 100))
        return [type(result) is SignalTimeout or result for result in results]

    handle = start(job)
    world.later(50, "a")
    assert not handle.signal("a", "late")
    assert handle.signal("b", "in time")
    world.work("a")
    assert handle.result(0) == [True, "in time"]


def test_a_task_that_nothing_awaits_delays_a_suspension_but_is_left_alone(start, monkeypatch):
    monkeypatch.setattr(branches, "_GRACE", 0.05)
    cancelled = []

    async def keep_alive():
        while True:
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(asyncio.Event().wait(), 0.005)

    async def job(job):
        library = asyncio.create_task(keep_alive())
        try:
            await asyncio.gather(job.await_for("one"), job.await_for("two"))
        finally:
            await asyncio.sleep(0.01)
            cancelled.append(library.done())
            library.cancel()

    assert (start(job).status().state, cancelled) == (State.BLOCKED, [False])


@every_join
def test_branches_clean_up_when_the_job_is_suspended(world, start, join):
    async def branch(name):
        try:
            await current().await_for(name)
        finally:
            await asyncio.sleep(0.01)
            world.ran.append(name)

    async def job(job):
        await join(branch("one"), branch("two"))
        world.ran.append("went on")

    assert start(job).status().state == State.BLOCKED
    assert sorted(world.ran) == ["one", "two"]


@pytest.mark.parametrize("executor", ["async", "thread"])
def test_a_step_in_flight_is_saved_though_its_sibling_fails(world, start, note, executor):
    async def job(job):
        failing = job.astep("divide", divmod, 1, job.attempt - 1)
        return await asyncio.gather(job.astep("charge", note, "charge"), failing)

    assert start(job, retries=1, executor=executor).result(0) == ["charge", (1, 0)]
    assert world.ran == ["charge"]


def test_a_wait_inside_a_step_suspends_the_job(world, start, note):
    async def outer():
        job = current()
        return await asyncio.gather(job.astep("inner", note, "inner"), job.await_for("go"))

    async def job(job):
        first = await asyncio.gather(job.astep("outer", outer), job.astep("other", int))
        await job.asleep("nap", 5)
        return first

    handle = start(job)
    handle.signal("go", 1)
    world.work("a")
    world.later(5, "a")
    assert (handle.result(0), world.ran) == ([["inner", 1], 0], ["inner"])


def test_a_failed_child_fails_a_job_with_branches_until_it_is_replayed(world, start):
    async def job(job):
        calls = [world.node("bad", queue="b"), world.node("good", queue="b")]
        return await by_gather_of_exceptions(job.agather("children", calls), job.await_for("go"))

    world.failing = {"bad"}
    handle = start(job)
    world.work()
    with pytest.raises(JobFailed, match="bad broke"):
        handle.result(0)
    world.failing = set()
    world.app.queue("b").replay_all()
    handle.signal("go", 1)
    world.work()
    assert handle.result(0) == [[["bad"], ["good"]], 1]


def test_children_that_lost_a_race_neither_hold_up_nor_fail_a_later_gather(world, start):
    async def job(job):
        losers = [world.node("bad", queue="b"), world.node("slow", delay=10**6)]
        await race(children=job.agather("losers", losers), timer=job.asleep("timer", 5))
        return await job.agather("next", [world.node("next", queue="c")])

    world.failing = {"bad"}
    handle = start(job)
    world.later(5, "a")
    world.work("a", "b")
    world.work()
    assert handle.result(0) == [["next"]]


def test_a_job_with_branches_gives_up_its_groups_order_for_its_children(world, start):
    async def job(job):
        children = job.agather("children", [world.node("child", group="g")])
        return await race(children=children, signal=job.await_for("stop"))

    world.app.queue("a").group("g").limit(ordered=True)
    assert start(job, group="g").result(0) == "children"


WAITS = {
    "sleep": lambda job: job.sleep("wait", 60),
    "signal": lambda job: job.wait_for("wait"),
    "async sleep": lambda job: job.asleep("wait", 60),
    "async signal": lambda job: job.await_for("wait"),
}


@pytest.mark.parametrize("then", ["returns", "raises", "takes a step"])
@pytest.mark.parametrize("kind", WAITS)
def test_a_handler_that_catches_its_suspension_does_not_get_past_the_wait(world, start, kind, then):
    def go_on(job, was_caught):
        if was_caught and then == "raises":
            raise RuntimeError
        if then == "takes a step":
            job.step("ship", world.ran.append, "shipped")
        return was_caught

    def blocking(job):
        with contextlib.suppress(BaseException):
            return go_on(job, bool(WAITS[kind](job)))
        return go_on(job, True)

    async def awaiting(job):
        with contextlib.suppress(BaseException):
            return go_on(job, bool(await WAITS[kind](job)))
        return go_on(job, True)

    handle = start(awaiting if "async" in kind else blocking)
    assert (handle.status().state, world.ran) in [(State.SCHEDULED, []), (State.BLOCKED, [])]
    handle.signal("wait")
    world.later(60, "a")
    assert (handle.result(0), world.ran) == (False, ["shipped"] * (then == "takes a step"))


def test_a_step_in_a_finally_block_runs_only_once_the_wait_is_over(world, start, note):
    async def job(job):
        try:
            await job.await_for("go")
        finally:
            await job.astep("release", note, "release")

    handle = start(job)
    assert world.ran == []
    handle.signal("go")
    world.work("a")
    assert (handle.result(0), world.ran) == (None, ["release"])


def test_middleware_that_catches_a_suspension_does_not_complete_the_job(world, start):
    @world.app.around_run
    def catch_all(job):
        with contextlib.suppress(BaseException):
            yield

    assert start(WAITS["signal"]).status().state == State.BLOCKED


@pytest.mark.parametrize("style", ["blocking", "asyncio"])
@pytest.mark.parametrize(
    ("error", "failures"), [(Misconfigured, 1), (Unavailable, 0), (OutcomeUnknown, 0)]
)
def test_a_wait_that_could_not_be_set_up_ends_the_attempt_though_it_is_caught(
    world, start, style, error, failures
):
    def fail_once(queue, command, sent):
        names = [record.name for record in getattr(command, "records", ())]
        if "sleep:nap" in names and current().attempt == 1:
            raise error("cut off")

    def blocking(job):
        with contextlib.suppress(Exception):
            job.sleep("nap", 60)

    async def awaiting(job):
        await by_gather_of_exceptions(job.asleep("nap", 60))

    handle = start(blocking if style == "blocking" else awaiting, work=False, retries=1)
    with world.hooked(fail_once):
        world.work("a")
    status = handle.status()
    assert (status.state, status.failures) == (State.SCHEDULED, failures)
    assert status.last_error == ("Misconfigured: cut off" if failures else None)


@pytest.mark.parametrize("command", [model.Stage, model.Commit])
def test_an_outage_while_children_are_enqueued_spends_no_retry(world, start, command):
    child = world.app.task(lambda: "done", name="child", queue="a")

    def lose_the_reply(queue, sent_command, sent):
        if sent and type(sent_command) is command and current().attempt == 1:
            raise OutcomeUnknown("no replica confirmed it")

    handle = start(lambda job: job.gather("children", [child.prepare()]), work=False, retries=0)
    with world.hooked(lose_the_reply):
        world.work("a")
    assert handle.status().state == State.SCHEDULED
    world.clock.advance(1)
    world.work("a")
    assert handle.result(0) == ["done"]


def test_a_blocking_handler_may_branch_on_threads(world, start):
    has_waited = threading.Event()

    def job(job):
        def wait(name):
            try:
                return job.wait_for(name)
            finally:
                has_waited.set()

        def ask():
            has_waited.wait(PATIENCE)
            return job.step("ask", world.ran.append, "ask")

        with ThreadPoolExecutor(3) as pool:
            futures = [pool.submit(ask), pool.submit(wait, "one"), pool.submit(wait, "two")]
        return [None if future.exception() else future.result() for future in futures]

    handle = start(job)
    for name in ("two", "one"):
        assert (handle.status().state, world.ran) == (State.BLOCKED, ["ask"])
        handle.signal(name, name)
        world.work("a")
    assert handle.result(0) == [None, "one", "two"]


def test_a_blocking_handler_may_branch_on_a_loop_of_its_own(world, start, note):
    def job(job):
        return asyncio.run(by_gather(job.astep("charge", note, "charge"), job.await_for("go")))

    handle = start(job)
    handle.signal("go", 1)
    world.work("a")
    assert (handle.result(0), world.ran) == (["charge", 1], ["charge"])


def gathering(world, start, calls):
    """A job whose gather has run what `calls` held, and that waits for a signal."""

    def job(job):
        results = job.gather("parts", calls)
        job.wait_for("go")
        return results

    handle = start(job)
    handle.signal("go")
    return handle


CHANGES = {
    "an argument": lambda w: [w.node("one"), w.node("three", w.node("input"))],
    "the number": lambda w: [w.node("one")],
    "to none": lambda w: [],
    "the task": lambda w: [w.app.task(lambda name: 0, name="other").prepare("one"), w.node("two")],
    "an input": lambda w: [w.node("one"), w.node("two", w.node("other input"))],
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_gather_whose_calls_have_changed_fails_the_job(world, start, change):
    calls = [world.node("one"), world.node("two", world.node("input"))]
    handle = gathering(world, start, calls)
    calls[:] = CHANGES[change](world)
    world.work("a")
    with pytest.raises(JobFailed, match="the calls given to the gather 'parts' have changed"):
        handle.result(0)


def test_the_same_calls_in_another_order_or_encoding_get_their_own_results(world, start):
    echo = world.app.task(lambda *args: list(args), name="echo", queue="a")
    calls = [echo.prepare(name, {"a": 1, "b": 2}) for name in "abc"]
    handle = gathering(world, start, calls)
    calls[:] = [echo.using(priority=1).prepare(name, {"b": 2, "a": 1}) for name in "cab"]
    world.work("a")
    assert handle.result(0) == [[name, {"a": 1, "b": 2}] for name in "cab"]


@pytest.mark.parametrize("seed", range(12))
def test_random_trees_of_branches_take_one_path_and_run_each_step_once(world, start, seed):
    draw, signals, paths = random.Random(seed), [], []

    def tree(name, depth):
        kinds = ["step", "sleep", "signal", "gather"] if depth > 2 else ["join", "race", "then"]
        kind = draw.choice(kinds)
        signals.extend([name] * (kind == "signal"))
        parts = [tree(f"{name}.{n}", depth + draw.randint(1, 2)) for n in range(3 * (depth < 3))]
        return kind, name, draw.randint(1, 40), draw.choice(every_join.args[1]), parts

    async def run(job, kind, name, number, join, parts):
        if kind == "step":
            await job.astep(name, world.ran.append, name)
        elif kind == "sleep":
            await job.asleep(name, number)
        elif kind == "signal":
            await job.await_for(name)
        elif kind == "gather":
            await job.agather(name, [world.node(name, delay=number)])
        elif kind == "join":
            await join(*(run(job, *part) for part in parts))
        elif kind == "race":
            winner = await race(**{part[1]: run(job, *part) for part in parts})
            paths.append((name, winner))
        else:
            for part in parts:
                await run(job, *part)

    async def job(job):
        await run(job, *root)
        await job.asleep("last", 1000)

    root = tree("root", 0)
    handle = start(job)
    draw.shuffle(signals)
    for _ in range(200):
        if handle.status().state in (State.COMPLETED, State.DEAD):
            break
        if signals and draw.random() < 0.5:
            handle.signal(signals.pop())
        world.later(draw.choice([0, 7, 30]) if signals else 100, "a")
    assert handle.result(0) is None
    assert len(world.ran) == len(set(world.ran))
    assert len(set(paths)) == len(dict(paths))
