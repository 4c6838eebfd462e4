"""`around_run` as an async generator, around each kind of task."""

import asyncio
import os
import sys
from contextvars import ContextVar

import pytest

from echomq import App, InvalidInput, JobFailed, Worker

app = App("memory://")
trail = ContextVar("trail", default=())


@app.on_startup
async def note_loop():
    app.state.loop = asyncio.get_running_loop()


@app.around_run
def outermost(job):
    trail.set(("plain",))
    yield


@app.around_run
async def awaiting(job):
    await asyncio.sleep(0)
    task, token = asyncio.current_task(), trail.set((*trail.get(), "async"))
    assert asyncio.get_running_loop() is app.state.loop
    if "refuse" in job.headers:
        sys.exit("refused")
    try:
        yield
    except KeyError:
        pass
    except BaseException as error:
        await asyncio.sleep(0)
        raise RuntimeError(f"saw {type(error).__name__}") from None
    assert asyncio.current_task() is task
    trail.reset(token)


@app.around_run
def innermost(job):
    trail.set((*trail.get(), "inner"))
    yield


def work(error):
    if error:
        raise {"caught": KeyError, "exit": SystemExit}[error]
    return list(trail.get()), os.getpid()


async def awork(error):
    return work(error)


TASKS = [
    app.task(function, name=f"{function.__name__} {executor}", executor=executor, retries=0)
    for function, executor in [
        (work, "thread"),
        (work, "process"),
        (awork, "async"),
        (awork, "process"),
    ]
]


@app.batch(size=2, wait=0)
def together(items):
    return [list(trail.get())] * len(items)


@app.task(timeout=0.05, retries=0)
async def hang():
    await asyncio.Event().wait()


def run():
    Worker(app, concurrency=1).run(burst=True)


@pytest.mark.parametrize("task", TASKS, ids=lambda task: task.name)
def test_it_shares_variables_and_can_catch_replace_or_refuse(task):
    plain, caught, replaced = (task.enqueue(error) for error in (None, "caught", "exit"))
    refused = task.using(headers={"refuse": "yes"}).enqueue(None)
    run()
    seen, pid = plain.result(0)
    assert seen == ["plain", "async", "inner"]
    assert (pid != os.getpid()) == task.name.endswith("process")
    assert caught.result(0) is None
    with pytest.raises(JobFailed, match="saw SystemExit"):
        replaced.result(0)
    with pytest.raises(JobFailed, match="SystemExit: refused"):
        refused.result(0)


def test_it_wraps_a_batch_and_may_await_after_a_timeout(caplog):
    item, late = together.enqueue(1), hang.enqueue()
    run()
    assert item.result(0) == ["plain", "async", "inner"]
    with pytest.raises(JobFailed, match="JobTimeout"):
        late.result(0)
    assert "saw CancelledError" in caplog.text


def test_enqueue_middleware_cannot_be_async():
    with pytest.raises(InvalidInput, match="cannot be async"):
        app.around_enqueue(awaiting)
