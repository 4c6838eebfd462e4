"""An `async def` under a decorator that is a plain function."""

import asyncio
import functools
import threading
from contextvars import ContextVar

import pytest

from echomq import JobFailed, current, gather

tenant = ContextVar("tenant", default=None)


def passing(function):
    @functools.wraps(function)
    def wrapper(*args, **kwargs):
        tenant.set("acme")
        return function(*args, **kwargs)

    return wrapper


def unmarked(function):
    return lambda *args: tenant.set("acme") and function(*args)


def running(function):
    @functools.wraps(function)
    def wrapper(*args):
        return asyncio.run(function(*args))

    return wrapper


DECORATORS = pytest.mark.parametrize("decorate", [passing, unmarked])


@DECORATORS
@pytest.mark.parametrize("executor", [None, "process"])
@pytest.mark.filterwarnings("ignore:.*multi-threaded.*fork:DeprecationWarning")
def test_it_runs_on_the_loop_of_the_hooks_in_its_jobs_context(app, drain, decorate, executor):
    @app.on_startup
    async def note_loop():
        app.state.loop = asyncio.get_running_loop()

    @app.task(executor=executor)
    @decorate
    async def job():
        await current().asleep("nap", 0)
        return asyncio.get_running_loop() is app.state.loop, tenant.get(), current().id

    handles = app.enqueue_many(job.prepare() for _ in range(5))
    drain(concurrency=1)
    assert gather(handles, 0) == [(True, "acme", handle.id) for handle in handles]


@DECORATORS
def test_it_is_cancelled_at_its_timeout(app, drain, decorate):
    ended = []

    @app.task(timeout=0.05, retries=1, backoff=0)
    @decorate
    async def job():
        try:
            await asyncio.Event().wait()
        finally:
            ended.append(current().attempt)

    handle = job.enqueue()
    drain()
    with pytest.raises(JobFailed, match="JobTimeout"):
        handle.result(0)
    assert ended == [1, 2]


@pytest.mark.parametrize(("decorate", "executor"), [(running, None), (passing, "thread")])
def test_it_stays_on_a_thread_if_the_decorator_runs_it_or_the_task_says_so(
    app, drain, decorate, executor
):
    @app.task(executor=executor)
    @decorate
    async def job():
        return threading.current_thread() is threading.main_thread()

    handles = app.enqueue_many(job.prepare() for _ in range(3))
    drain(concurrency=1)
    assert gather(handles, 0) == [False] * 3


def test_any_awaitable_that_a_handler_gives_is_awaited(app, drain):
    class Query:
        def __await__(self):
            return asyncio.sleep(0, "rows").__await__()

    handle = app.task(lambda: Query()).enqueue()
    drain()
    assert handle.result(0) == "rows"
