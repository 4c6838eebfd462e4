"""Two apps on one server: `app` calls the tasks of `gpu`."""

from dataclasses import dataclass, make_dataclass
from decimal import Decimal
from unittest.mock import Mock

import pytest

from echomq import App, InvalidArguments, InvalidInput, JobFailed, Recurring, Worker, current, model
from echomq.tasks.ownership import Identity
from tests.support import PATIENCE, claims_of, reaches, working
from tools.waiting import wait_until


@dataclass
class Prompt:
    text: str


@dataclass
class Answer:
    cost: Decimal


# The other service's own classes: one with another name, and one with the same.
Request = make_dataclass("Request", [("text", str)])
TheirAnswer = make_dataclass("Answer", [("cost", Decimal)])
Request.__module__ = TheirAnswer.__module__ = "gpu"


@pytest.fixture
def gpu(url):
    with App(url, name="gpu") as gpu:

        @gpu.task(name="gpu.infer", queue="gpu")
        def infer(request: Request) -> TheirAnswer:
            assert type(request) is Request
            return TheirAnswer(Decimal(len(request.text)))

        gpu.task(lambda n=1: 2 * n, name="gpu.double", queue="gpu")
        yield gpu


@pytest.fixture
def infer(app):
    @app.remote("gpu.infer", queue="gpu", classes={Prompt: "Request"})
    def infer(request: Prompt) -> Answer:
        raise AssertionError("a stub never runs")

    return infer


@pytest.fixture
def double(app):
    return app.remote("gpu.double", queue="gpu")


def test_values_arrive_as_each_services_own_classes(app, gpu, infer, double):
    mine = make_dataclass("Answer", [("unrelated", int)])

    @app.task
    def local(answer: mine): ...

    handle, other = infer.enqueue(Prompt("four")), double.using(priority=1).enqueue(n=4)
    Worker(gpu).run(burst=True)
    assert handle.result(0) == app.handle(handle.id).result(0) == Answer(Decimal(4))
    assert other.result(0) == 8
    assert [found.id for found in app.find(task=double)] == [other.id]


def test_a_result_may_have_another_name_too(app, gpu):
    Cost = make_dataclass("Cost", [("cost", Decimal)])
    infer = app.remote("gpu.infer", queue="gpu", classes={Prompt: "gpu.Request", Cost: "Answer"})
    handle = infer.enqueue(Prompt("a"))
    Worker(gpu).run(burst=True)
    assert handle.result(0) == Cost(Decimal(1))


def test_flows_and_gathers_cross_the_services(app, gpu, infer, double):
    @app.task
    def price(answer: Answer) -> int:
        assert type(answer) is Answer
        return int(answer.cost)

    @app.task
    async def both():
        calls = [infer.prepare(Prompt("ab")), double.prepare(5)]
        answer, number = await current().agather("both", calls)
        return type(answer) is Answer and answer.cost + number

    with working(app), working(gpu):
        flow = double.enqueue(price.prepare(infer.prepare(Prompt("abc")).output).output)
        assert (flow.result(PATIENCE), both.enqueue().result(PATIENCE)) == (6, 12)


def test_it_is_no_part_of_what_the_app_is_or_serves(app, echo, drain):
    app.on_outcome("cancelled", name="alert")(lambda outcome: None)
    before = Identity.of(app), app.version("default"), app.declared_queues(), app.hints()
    double = app.remote("gpu.double", queue="gpu")
    app.every(60)(double)
    assert (Identity.of(app), app.version("default"), app.declared_queues(), app.hints()) == before
    handle = double.enqueue()
    double.enqueue().cancel()
    drain()
    double.enqueue().cancel()
    assert claims_of(handle) == 0
    assert app.queue("gpu").counts().pending == 1  # And no job of the handler.
    assert app.bus.backend.run("gpu", model.Apps()).apps[0].is_live is False


def test_the_other_services_handlers_hear_of_its_jobs(app, gpu, double):
    heard = []
    gpu.on_outcome("cancelled", name="theirs")(lambda outcome: heard.append(outcome.id))
    app.on_outcome("cancelled", name="mine")(lambda outcome: None)
    gpu.tasks["gpu.double"].enqueue()  # Which offers its handlers, ahead of any worker.
    (handle := double.enqueue()).cancel()
    Worker(gpu).run(burst=True)
    assert heard == [handle.id]


def test_on_a_shared_queue_the_job_is_left_however_long_it_takes(url, clock, caplog):
    with App(url, clock=clock) as app, App(url, clock=clock, name="gpu") as gpu:
        # The name is also one by which the app's own task may be called.
        own = app.task(cleanup)
        name = own.names.short
        assert name != own.name
        handle = app.remote(name).enqueue()
        for _ in range(3):
            Worker(app).run(burst=True)
            clock.advance(86_400)
        Worker(app).run(burst=True)
        status = handle.status()
        assert (status.state, status.attempts, status.failures) == ("scheduled", 0, 0)
        assert "put off" not in caplog.text
        clock.advance(5)
        gpu.task(lambda: "theirs", name=name, retries=0)
        Worker(gpu).run(burst=True)
        assert handle.result(0) == "theirs"


def cleanup():
    return "mine"


def test_a_namesake_on_another_queue_is_told_apart(app, gpu, drain):
    own = app.task(lambda: "mine", name="gpu.double")
    theirs = app.remote("gpu.double", queue="gpu")
    handles = own.enqueue(), theirs.enqueue()
    drain("default", "gpu")
    with working(gpu):
        assert [handle.result(PATIENCE) for handle in handles] == ["mine", 2]
    for clash in (
        lambda: theirs.using(queue="default"),
        lambda: app.remote("gpu.double"),
        lambda: app.task(lambda: 0, name="gpu.double", queue="gpu"),
    ):
        with pytest.raises(InvalidInput, match="both a remote task and one of this app's"):
            clash()


def test_a_declared_schedule_ticks_there_and_stops_when_it_leaves_the_code(url, gpu):
    def deploy(is_scheduled):
        with App(url, name="shop") as shop:
            shop.task(lambda: None, name="own")
            double = shop.remote("gpu.double", queue="gpu")
            if is_scheduled:
                shop.declare(Recurring("often", double.prepare(21), every=0.05))
            with working(shop):
                wait_until(lambda: len(shop.schedules("gpu")) == is_scheduled, "the declaration")

    deploy(True)
    with working(gpu):
        wait_until(lambda: [*gpu.find(state="completed")], "a tick")
    assert next(iter(gpu.find(state="completed"))).result(0) == 42
    deploy(False)


def test_mistakes_are_explained(app, infer, double):
    for call in (lambda: infer(Prompt("a")), lambda: double(2), double):
        with pytest.raises(InvalidInput, match=r"is a remote task.*\.enqueue"):
            call()
    with pytest.raises(InvalidArguments, match="request"):
        infer.enqueue()
    for option in ("retries", "timeout", "executor"):
        with pytest.raises(InvalidInput, match=f"{option} belongs to the real task"):
            app.remote("gpu.other", **{option: 1})
    with pytest.raises(InvalidInput, match="not an option of a remote task"):
        app.remote("gpu.other", qeue="gpu")
    with pytest.raises(InvalidInput, match="classes maps"):
        app.remote("gpu.other", classes={"Request": Prompt})
    with pytest.raises(InvalidInput, match="name must be a string"):
        app.remote(cleanup)
    with pytest.raises(InvalidInput, match="only the service that runs it"):
        app.on_outcome("dead", tasks=[infer])(lambda outcome: None)
    with pytest.raises(InvalidInput, match="only remote tasks"):
        Worker(app).run(burst=True)


def test_the_kit_shows_its_jobs_and_leaves_them_until_they_are_faked(app, infer, echo, echomq_kit):
    kit = echomq_kit(app)
    flow = echo.using(delay=86_400).enqueue(), infer.enqueue(Prompt("a"))
    assert kit.drain(skip_waits=True) == 1
    assert [job.args for job in kit.enqueued(infer)] == [(Prompt("a"),)]
    reaches(flow[1], "pending")
    kit.fake(infer, fake := Mock(return_value=Answer(Decimal(7))))
    assert kit.drain() == 1
    assert flow[1].result(0) == Answer(Decimal(7))
    fake.assert_called_once_with(Prompt("a"))


def test_a_fake_is_a_value_or_may_fail_and_ends_with_its_kit(app, double, echo, echomq_kit):
    heard = []
    app.on_outcome("completed", "dead", name="hear")(lambda outcome: heard.append(outcome.task))
    with echomq_kit(app) as kit:
        kit.fake(double, 5)
        handle = echo.enqueue(double.prepare(1).output)
        kit.drain()
        assert (handle.result(0), heard) == ((5,), [echo.name])
        kit.fake(double, lambda n: 1 / n)
        handle = double.enqueue(0)
        kit.drain(raises=False)
        with pytest.raises(JobFailed, match="ZeroDivisionError"):
            handle.result(0)
        with pytest.raises(InvalidInput, match="remote tasks"):
            kit.fake(echo, 1)
    kit = echomq_kit(app)
    double.enqueue(1)
    assert kit.drain() == 0
