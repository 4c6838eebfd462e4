"""Handlers that fail awkwardly, will not stop, or are unknown."""

import asyncio
import functools
import threading
from dataclasses import dataclass, make_dataclass
from enum import Enum
from unittest import mock

import pytest

from echomq import App, JobFailed, Worker, current, gather


class Unprintable(Exception):
    def __str__(self):
        raise RuntimeError("no text")


class KeyedAttributes(Exception):
    def __getattr__(self, name):
        return {}[name]


AWKWARD = [
    SystemExit(1),
    KeyboardInterrupt(),
    GeneratorExit(),
    asyncio.CancelledError(),
    ValueError("x" * 5_000_000),
    ValueError("\udcff", threading.Lock()),
    Unprintable(),
    KeyedAttributes(),
    SyntaxError("odd", ("file", 1, "column", 5)),
    ExceptionGroup("several", [ValueError(), KeyError()]),
]


@pytest.mark.parametrize("executor", ["async", "thread"])
def test_an_awkward_exception_fails_its_job_with_bounded_text(app, work, executor):
    @app.task(executor=executor, retries=0)
    async def fail(n):
        raise AWKWARD[n]

    work(concurrency=1)
    handles = app.enqueue_many(fail.prepare(n) for n in range(len(AWKWARD)))
    for error, failure in zip(AWKWARD, gather(handles, 10, return_exceptions=True), strict=True):
        assert failure.error.startswith(type(error).__name__)
        assert len(failure.error) <= 512
        assert 0 < len(failure.traceback) <= 8192


@pytest.mark.parametrize(
    ("make", "error"),
    [(threading.Lock, "its result: a lock cannot be sent"), (lambda: bytes(17 << 20), "16 MiB")],
)
def test_a_result_that_cannot_be_stored_fails_the_job_for_good(app, drain, make, error):
    handle = app.task(lambda: make()).enqueue()
    drain()
    with pytest.raises(JobFailed, match=error):
        handle.result(0)
    assert handle.status().failures == 1


def test_a_coroutine_that_swallows_its_timeout_still_fails_and_spares_the_next_job(app, drain):
    @app.task(timeout=0.05, retries=0)
    async def stubborn():
        try:
            await asyncio.Event().wait()
        except asyncio.CancelledError:
            return "cut short"

    @app.task(retries=0)
    async def polite():
        with pytest.raises(TimeoutError):
            async with asyncio.timeout(0):
                await asyncio.Event().wait()
        return asyncio.current_task().cancelling()

    handles = [stubborn.enqueue(), polite.enqueue(), polite.enqueue()]
    drain(concurrency=1)
    failure, *others = gather(handles, 0, return_exceptions=True)
    assert failure.error.startswith("JobTimeout")
    assert others == [0, 0]


class TestARollingDeploy:
    @pytest.fixture
    def app(self, url, clock):
        with App(url, clock=clock) as old:
            yield old

    @pytest.fixture
    def handle(self, app, drain):
        handle = App(app.bus).task(lambda: None, name="new").enqueue()
        drain("default")
        return handle

    def test_an_unknown_task_waits_for_a_worker_that_knows_it(self, app, clock, handle, drain):
        status = handle.status()
        assert (status.state, status.failures) == ("scheduled", 0)
        assert "does not know the task 'new'" in status.last_error
        app.task(lambda: current().attempt, name="new")
        clock.advance(1)
        drain()
        assert handle.result(0) == 1

    def test_an_unknown_task_is_dead_only_after_a_day(self, clock, handle, drain):
        for hours, state in ((23, "scheduled"), (2, "dead")):
            clock.advance(hours * 3600)
            drain("default")
            assert handle.status().state == state

    @pytest.mark.parametrize("decorated", [False, True], ids=["plain", "decorated"])
    @pytest.mark.parametrize(
        "change", ["keyword", "positional", "fewer", "class", "enum member", "JSON keyword"]
    )
    def test_a_call_for_another_version_waits_for_a_worker_of_that_version(
        self, app, clock, drain, change, decorated
    ):
        def editing(function):
            @functools.wraps(function)
            def wrapper(*args, **kwargs):
                kwargs.pop("trace", None)
                return function(*args, **kwargs)

            return wrapper

        OldSize, NewSize = Enum("Size", "SMALL"), Enum("Size", "SMALL LARGE")
        Style = make_dataclass("Style", [])

        def old(order: int, size: OldSize): ...

        def new(order: int, size: NewSize = None, style: Style = None):
            return current().attempt

        app.task(editing(old) if decorated and change != "fewer" else old, name="ship", retries=0)
        ship = App(app.bus).task(new, name="ship")
        if change == "JSON keyword":
            payload = b'["ship", [1, 1], {"style": {}}]'
            handle = ship.app.handle(app.queue().enqueue(payload, keep=60).id)
        else:
            handle = {
                "keyword": ship.prepare(1, None, style=None),
                "positional": ship.prepare(1, None, None),
                "fewer": ship.prepare(1),
                "class": ship.prepare(1, None, style=Style()),
                "enum member": ship.prepare(1, NewSize.LARGE),
            }[change].enqueue()
        drain()
        status = handle.status()
        assert (status.state, status.failures) == ("scheduled", 0)
        assert "cannot take its arguments" in status.last_error
        clock.advance(1)
        Worker(ship.app).run(burst=True)
        assert handle.result(0) == 1

    def test_a_saved_step_of_a_class_that_this_version_lacks_is_put_off(self, app, clock, drain):
        @dataclass
        class Style: ...

        def new_style() -> Style:
            return Style()

        def job(choose):
            current().step("choose", choose)
            current().sleep("wait", 1)
            return current().attempt

        newer = App(app.bus)
        app.task(lambda: job(lambda: None), name="ship", retries=0)
        handle = newer.task(lambda: job(new_style), name="ship", retries=0).enqueue()
        Worker(newer).run(burst=True)
        clock.advance(1)
        drain()
        status = handle.status()
        assert (status.state, status.failures) == ("scheduled", 0)
        assert "cannot read a value that was saved" in status.last_error
        clock.advance(1)
        Worker(newer).run(burst=True)
        assert handle.result(0) == 1

    def test_a_type_error_of_the_handlers_own_is_a_failure(self, app, drain):
        handle = app.task(mock.patch("os.getlogin")(lambda _: old(size=1)), retries=0).enqueue()
        drain()
        assert handle.status().state == "dead"


def old(): ...
