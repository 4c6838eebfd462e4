"""Whatever can be called can be enqueued, and only a call that is sure to fail is refused."""

import asyncio
import dataclasses
import enum
import functools
from unittest import mock

import pytest
import wrapt

from echomq import App, InvalidArguments, InvalidInput, JobFailed, gather
from echomq.tasks import envelope


class Level(enum.IntEnum):
    HIGH = 2


def passes_on(function):
    @functools.wraps(function)
    def wrapper(*args, **kwargs):
        print(f"{function.__name__} {kwargs}", args)
        return function(*args, **kwargs)

    return wrapper


def supplies_first(function):
    @functools.wraps(function)
    def wrapper(*args, **kwargs):
        return function("session", *args, **kwargs)

    return wrapper


def supplies_keyword(function):
    @functools.wraps(function)
    def wrapper(*args, **kwargs):
        return function(*args, session="session", **kwargs)

    return wrapper


def injects(function):
    @functools.wraps(function)
    def wrapper(*args, **kwargs):
        kwargs.setdefault("session", "session")
        kwargs.pop("trace", None)
        return function(*args, **kwargs)

    return wrapper


def adds(function):
    @functools.wraps(function)
    def wrapper(*args, trace=False, **kwargs):
        return function("session", *args, **kwargs)

    return wrapper


def spells_out(function):
    @functools.wraps(function)
    def wrapper(level):
        return function("session", level)

    return wrapper


@wrapt.decorator
def proxies(function, instance, args, kwargs):
    return function("session", *args, **kwargs)


def first(session, level: Level):
    return repr(level)


def last(level: Level, session):
    return repr(level)


class Archive:
    def __call__(self, level: Level):
        return repr(level)

    @classmethod
    @supplies_keyword
    def by_class(cls, level: Level, session):
        return repr(level)


CERTAIN = {
    "first": supplies_first(first),
    "keyword": supplies_keyword(last),
    "stacked": passes_on(supplies_first(passes_on(first))),
    "adds": adds(first),
    "spelt out": spells_out(first),
    "partial": functools.partial(passes_on(first), "session"),
    "partial keyword": functools.partial(last, session=object()),
    "cached": functools.cache(supplies_first(first)),
    "object": Archive(),
    "method": Archive().__call__,
    "class method": Archive.by_class,
}
HIDDEN = {
    "injector": injects(last),
    "wrapt": proxies(first),
    "under a plain one": passes_on(proxies(first)),
}
SHAPES = CERTAIN | HIDDEN


@pytest.mark.parametrize("shape", SHAPES)
def test_a_decorated_task_takes_what_a_plain_call_takes(app, drain, shape):
    task = app.task(SHAPES[shape], name="t", group=lambda level: level.name, unique=True)
    handles = [task.enqueue(Level.HIGH), task.enqueue(level=Level.HIGH)]
    assert task.enqueue(Level.HIGH) == handles[0]
    assert handles[0] == handles[1] or shape in HIDDEN
    assert app.queue().get(handles[0].id).group == "HIGH"
    handles.append(app.handle(app.queue().enqueue(b'["t", [], {"level": 2}]', keep=60).id))
    drain()
    assert gather(handles, 0) == [repr(Level.HIGH)] * 3


@pytest.mark.parametrize("shape", CERTAIN)
def test_a_call_that_is_sure_to_fail_is_still_refused(shape):
    task = App("memory://").task(CERTAIN[shape], name="t")
    for args, kwargs in (((), {}), ((1, 2), {}), ((1,), {"other": 1})):
        with pytest.raises(InvalidArguments):
            task.prepare(*args, **kwargs)


def test_a_decorator_may_take_arguments_of_its_own(app, drain):
    added = app.task(adds(first), group=lambda trace: trace)
    popped = app.task(injects(last), unique=True)
    patched = app.task(mock.patch("os.getlogin")(last), name="patched")
    handles = [added.enqueue(1, trace=True), popped.enqueue(1, trace=True), patched.enqueue(1)]
    drain()
    assert gather(handles, 0) == ["1"] * 3


def test_json_is_converted_by_position_only_where_the_parameter_is_known(app, drain):
    def send(function):
        task = app.task(function, name=str(len(app.tasks)))
        return app.handle(app.queue().enqueue(envelope.as_json(task.name, [2], {}), keep=60).id)

    known, hidden = send(supplies_first(first)), send(proxies(first))
    drain()
    assert known.result(0) == repr(Level.HIGH)
    with pytest.raises(JobFailed, match="pass them by keyword"):
        hidden.result(0)


def test_an_option_is_never_derived_from_the_wrong_argument(app):
    task = app.task(proxies(lambda session, tenant, order: None), group=lambda tenant: tenant)
    with pytest.raises(InvalidArguments, match="pass them by keyword"):
        task.enqueue("acme", 7)
    assert task.prepare(tenant="acme", order=7).options.group == "acme"


@pytest.mark.parametrize("decorator", [supplies_first, proxies])
def test_a_batch_handler_may_be_decorated(app, drain, decorator):
    @app.batch(wait=0)
    @decorator
    def send(session, levels: list[Level]):
        return [*map(repr, levels)]

    raw = app.queue().enqueue(envelope.as_json(send.name, [2], {}), keep=60)
    handles = [send.enqueue(Level.HIGH), app.handle(raw.id)]
    drain()
    assert gather(handles, 0) == [repr(Level.HIGH)] * 2


def test_a_built_in_function_needs_no_signature(app, drain):
    handle = app.task(max).enqueue(1, 2)
    drain()
    assert handle.result(0) == 2


def test_async_callables_are_seen_as_async(app, drain):
    async def wait(seconds):
        return await asyncio.sleep(seconds, "done")

    class Waiter:
        async def __call__(self, seconds):
            return await wait(seconds)

    seen = [functools.partial(wait), Waiter(), functools.partial(Waiter())]
    tasks = [app.task(function, name=str(n)) for n, function in enumerate(seen)]
    tasks.append(app.task(passes_on(wait), executor="async"))
    assert {task.policy.executor for task in tasks} == {"async"}
    handles = [task.enqueue(0) for task in tasks]
    drain()
    assert gather(handles, 0) == ["done"] * 4


def test_a_method_needs_an_instance_or_says_what_to_write(app, drain):
    @app.register
    @dataclasses.dataclass
    class Mailer:
        sender: str

        @app.task
        def send(self, to="nobody"):
            return f"{self.sender} to {to}"

    handle = Mailer.send.enqueue(Mailer("ada"))
    for args in ([], ["bob"]):
        with pytest.raises(InvalidArguments, match=r"is a method.*app.task\(Mailer\(...\).send\)"):
            Mailer("ada").send.enqueue(*args)
    with pytest.raises(InvalidInput, match="is a method"):
        app.task(vars(Archive)["by_class"])
    drain()
    assert handle.result(0) == "ada to nobody"
