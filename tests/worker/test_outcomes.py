"""Outcome handlers and middleware, with real workers."""

import asyncio
import os
import signal
import threading
import time
from dataclasses import dataclass

import pytest
from pydantic import SecretStr

import echomq
from echomq import App, Fail, InvalidInput, Outcome, State, Worker, inspection
from echomq.model import TaskTotals
from echomq.tasks.envelope import as_json
from tools.servers import Server
from tools.topologies import Cluster


@dataclass
class Order:
    number: int
    note: bytes = b""


def listen(app, *states, **options):
    heard = []
    states = states or ("completed", "dead", "cancelled")
    app.on_outcome(*states, **{"name": "alert", **options})(lambda outcome: heard.append(outcome))
    return heard


def declare_charge(app, **options):
    @app.task(name="charge", **{"keep": 0, "retries": 0, **options})
    def charge(order: Order, *, fails: bool = False) -> Order:
        if fails:
            raise ValueError(f"no card for {order.number}")
        return order

    return charge


@pytest.mark.parametrize("size", [0, 20_000, 3 << 20])
@pytest.mark.parametrize("options", [{}, {"queue": "alerts"}], ids=["same", "other"])
def test_a_handler_gets_the_arguments_and_result_of_jobs_that_are_not_kept(
    app, drain, size, options
):
    heard = listen(app, tags={"kind": "alert"}, **options)
    charge = declare_charge(app, queue="billing", group="acme", tags={"b": 1, "a": "é"})
    order = Order(7, bytes(size))
    done, dead = charge.enqueue(order), charge.enqueue(order, fails=True)
    app.queue("billing").limit_dead(count=0)
    drain()
    first, second = sorted(heard, key=lambda outcome: outcome.id)
    assert first == Outcome(
        done.id,
        "charge",
        "billing",
        "completed",
        (order,),
        {},
        order,
        tags={"a": "é", "b": "1"},
        group="acme",
    )
    assert (second.id, second.state, second.kwargs) == (dead.id, State.DEAD, {"fails": True})
    assert second.error == "ValueError: no card for 7"
    assert 'raise ValueError(f"no card for {order.number}")' in second.traceback
    assert [h.status().state for h in app.find(tags={"kind": "alert"})] == ["completed"] * 2
    assert inspection.task_totals(app.queue("billing"))["charge"] == TaskTotals(1, 0, 1, 1)


def test_a_job_that_is_cancelled_before_any_worker_has_run_is_told(app, url, drain):
    heard, charge = listen(app, "cancelled", queue="alerts"), declare_charge(app)
    [handle] = app.enqueue_many([charge.prepare(Order(1))])
    with echomq.connect(url) as operator:
        assert operator.queue("default").cancel(handle.id)
    drain("alerts")
    assert [(outcome.id, outcome.args, outcome.error) for outcome in heard] == [
        (handle.id, (Order(1),), None)
    ]


def test_a_failed_dependency_and_each_item_of_a_batch_are_told(app, drain):
    heard, charge = listen(app, "dead"), declare_charge(app)

    @app.batch(name="index", queue="search", retries=0)
    def index(items: list[object]):
        return [Fail("odd") if item == 1 else None for item in items]

    app.enqueue_many(index.prepare(n) for n in range(3))
    index.enqueue(charge.prepare(Order(1), fails=True).output)
    drain()
    found = sorted((outcome.task, outcome.error.split()[0]) for outcome in heard)
    assert found == [("charge", "ValueError:"), ("index", "Fail:"), ("index", "dependency")]


def test_narrowing_makes_no_job_for_other_tasks_and_knows_every_name_of_its_own(app, echo, drain):
    @app.task
    def charge(order: Order) -> None: ...

    heard = listen(app, "completed", "cancelled", tasks=[charge])
    echo.enqueue().cancel()
    echo.enqueue()
    app.queue().cancel(app.queue().enqueue(as_json(charge.names.short, [{"number": 3}], {})).id)
    drain()
    assert [(outcome.task, outcome.args) for outcome in heard] == [(charge.name, (Order(3),))]
    assert app.queue().counts().completed == 2


def test_narrowing_knows_a_name_that_json_escapes(app, drain):
    heard = listen(app, "cancelled", tasks=["größe"])
    drain("default")
    app.queue().cancel(app.queue().enqueue(as_json("größe", [], {})).id)
    drain("default")
    assert [outcome.task for outcome in heard] == ["größe"]


def test_a_handler_that_dies_is_told_to_another_with_its_outcome(app, drain):
    heard, charge = listen(app, "dead"), declare_charge(app)
    app.on_outcome("completed", name="broken", retries=0)(lambda outcome: 1 / 0)
    handle = charge.enqueue(Order(1))
    drain()
    assert [(outcome.task, outcome.args[0].id) for outcome in heard] == [("broken", handle.id)]


def test_a_notice_shows_no_secret_and_is_not_found_by_text(app, drain):
    listen(app, "dead")
    app.on_outcome("completed", name="broken", retries=0)(lambda outcome: 1 / 0)

    @app.task(name="login")
    def login(user: str, password: SecretStr) -> SecretStr:
        return password

    handle = login.enqueue("ada@example.com", SecretStr("hunter2"))
    drain()
    shown = [inspection.job_detail(app.queue(), each.id).arguments for each in app.find()]
    assert [("ada@" in each.text, "hunter2" in each.text) for each in shown] == [(True, False)] * 3
    assert all("ada@" in str(each.data) for each in shown)
    assert (list(app.find(text="ada@")), list(app.find(text="hunter2"))) == ([handle], [])


def test_concurrent_first_enqueues_keep_their_order_and_offer_once(app, echo, monkeypatch):
    listen(app)
    offers, declared = [], app.declared_handlers
    monkeypatch.setattr(app, "declared_handlers", lambda q: offers.append(1) or declared(q))

    async def enqueue():
        return await asyncio.gather(*(echo.aenqueue(n) for n in range(50)))

    ids = [handle.id for handle in asyncio.run(enqueue())]
    assert (ids, len(offers)) == (sorted(ids), 1)


def test_a_job_whose_arguments_cannot_be_read_is_told(app, drain):
    heard, _ = listen(app, "dead"), declare_charge(app)
    app.queue().enqueue_many([as_json("charge", ["text"], {}), b"\xc1"])
    drain()
    assert sorted((outcome.task, outcome.args) for outcome in heard) == [
        ("", ()),
        ("charge", ("text",)),
    ]


def test_a_result_that_only_a_handler_would_read_does_not_fail_its_job(app, drain):
    heard = listen(app)
    app.task(lambda: object(), name="opaque", keep=0).enqueue()
    drain()
    assert [(outcome.state, outcome.result) for outcome in heard] == [("completed", None)]


def test_a_killed_process_is_told(app, drain):
    heard = listen(app)

    @app.task(executor="process", retries=0)
    def crash() -> None:
        os.kill(os.getpid(), signal.SIGKILL)

    crash.enqueue()
    drain()
    errors = [outcome.error for outcome in heard]
    assert errors == ["ProcessDied: its process was killed by signal 9 (Killed)"]


def test_a_deploy_that_removes_a_handler_stops_its_jobs(app, url):
    with App(url) as older, App(url) as newer:
        listen(older), declare_charge(older)
        Worker(older).run(burst=True)
        declare_charge(newer).enqueue(Order(1))
        Worker(newer).run(burst=True)
    counts = app.queue().counts()
    assert (counts.completed, counts.pending, counts.scheduled) == (1, 0, 0)


def test_handlers_on_another_node_of_a_cluster():
    with Cluster() as cluster, App(cluster.url) as app:
        home = cluster.owner(cluster.slot_of("default"))
        queue = next(q for q in "abcdefgh" if cluster.owner(cluster.slot_of(q)) is not home)
        heard, charge = listen(app, queue=queue), declare_charge(app)
        handles = app.enqueue_many(charge.prepare(Order(n), fails=n % 2) for n in range(300))
        Worker(app).run(burst=True)
    assert sorted(outcome.id for outcome in heard) == [handle.id for handle in handles]


def test_a_full_server_loses_no_notice():
    with Server() as server, App(server.url) as app:
        here, there = listen(app, keep=0), listen(app, name="other", queue="alerts", keep=0)
        charge = declare_charge(app)
        handles = app.enqueue_many(charge.prepare(Order(n), fails=n == 1) for n in range(9))
        server.call("CONFIG", "SET", "maxmemory", 1)
        with pytest.raises(echomq.StoreFull):
            charge.enqueue(Order(0))
        handles[0].cancel()
        Worker(app).run(burst=True)
    for heard in (here, there):
        assert sorted(outcome.id for outcome in heard) == [handle.id for handle in handles]


def test_the_kit_shows_and_runs_notices(echomq_kit):
    app = App()
    heard, charge = listen(app), declare_charge(app)
    kit = echomq_kit(app)
    charge.using(expires=5).enqueue(Order(1))
    charge.enqueue(Order(2)).cancel()
    [notice] = kit.enqueued(app.tasks["alert"])
    kit.advance(6)
    kit.drain()
    assert notice.args == (heard[0],)
    assert heard[1].error == "it expired before it started"


@pytest.mark.parametrize(
    ("states", "options", "cause"),
    [
        ((), {}, "one or more of"),
        (("failed",), {}, "one or more of"),
        ((["dead"],), {}, "one or more of"),
        ((print,), {}, "takes states"),
        (("dead",), {"tasks": "charge"}, "tasks is a list"),
        (("dead",), {"tasks": []}, "tasks is a list"),
        (("dead",), {"unique": True}, "has no unique"),
        (("dead",), {"group": str}, "not a function"),
    ],
)
def test_bad_declarations_are_refused(states, options, cause):
    with pytest.raises(InvalidInput, match=cause):
        App().on_outcome(*states, **options)(lambda outcome: None)


@pytest.fixture
def seen(app):
    """What `around_run` saw at its yield."""
    seen = []

    @app.around_run
    def watch(job):
        try:
            yield
        except Exception as error:
            seen.append(type(error).__name__)
            raise
        seen.append("success")

    return seen


def test_middleware_sees_the_timeout_of_a_thread_that_returns_late(app, drain, seen):
    @app.task(timeout=0.01, retries=0)
    def slow() -> None:
        while not echomq.current().cancelled:
            time.sleep(0.005)

    handle = slow.enqueue()
    drain()
    assert (seen, handle.status().state) == (["JobTimeout"], "dead")


def test_a_job_that_middleware_saw_succeed_does_not_time_out_in_it(app, drain):
    @app.around_run
    def slow(job):
        yield
        threading.Event().wait(0.4)

    handle = app.task(lambda: 1, name="quick", timeout=0.2, retries=0).enqueue()
    drain()
    assert handle.result(timeout=0) == 1


def test_middleware_sees_a_result_that_cannot_be_encoded(app, drain, seen):
    app.task(lambda: object(), name="opaque").enqueue()
    drain()
    assert seen == ["Fail"]


@pytest.mark.parametrize(
    ("returned", "error", "states"),
    [
        ([1, 2], "success", ["completed", "completed"]),
        ([1, KeyError()], "KeyError", ["completed", "dead"]),
        ([object(), 2], "Fail", ["dead", "completed"]),
        ([1], "Fail", ["dead", "dead"]),
    ],
)
def test_middleware_sees_the_failures_of_a_batch(app, drain, seen, returned, error, states):
    index = app.batch(size=2, name="index", retries=0)(lambda items: returned)
    handles = app.enqueue_many(map(index.prepare, "ab"))
    drain()
    assert (seen, [handle.status().state for handle in handles]) == ([error], states)


@pytest.mark.parametrize("how", ["enqueue", "enqueue_many", "gather"])
def test_enqueue_middleware_sees_every_call_of_a_flow(app, echo, drain, how):
    charge, seen = declare_charge(app, queue="billing", keep=60), []
    first = charge.prepare(Order(1), fails=False)
    last = echo.prepare("receipt", first.output)
    if how == "gather":
        app.task(lambda: echomq.current().gather("all", [last]), name="parent").enqueue()

    @app.around_enqueue
    def watch(outgoing):
        yield
        seen.extend(zip(outgoing.calls, outgoing.handles, strict=True))

    {"enqueue": last.enqueue, "enqueue_many": lambda: app.enqueue_many([last])}.get(how, drain)()
    drain()
    assert [call for call, _ in seen] == [last, first]
    assert (first.args, first.kwargs) == ((Order(1),), {"fails": False})
    assert (last.args[0], last.args[1].call) == ("receipt", first)
    assert seen[1][1].result(timeout=0) == Order(1)
