"""EchoMQ, through the public task API and the real `echomq worker`."""

import itertools
import os
import sysconfig
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager
from pathlib import Path
from typing import Any

from benchmarks.child import handlers
from benchmarks.child.clients import AsyncClient, BlockingClient
from benchmarks.child.handlers import settings
from benchmarks.child.orders import Order
from benchmarks.child.settings import PROCESSES, RESULT_TIMEOUT, SLEEP_CONCURRENCY, STEPS
from echomq import App, current


async def stepping_job(payload: str) -> None:
    for number in range(STEPS):
        await current().astep(str(number), handlers.async_job, payload)


async def reporting_job(payload: str) -> None:
    await current().aprogress(handlers.blocking_job(payload))


async def failing_job(payload: str) -> None:
    handlers.blocking_job(payload)
    if current().attempt == 1:
        raise ValueError("the first attempt fails")


_JOBS = {"steps": stepping_job, "progress": reporting_job, "fail-once": failing_job}
_OPTIONS = {"fail-once": {"backoff": 0}, "process": {"executor": "process"}}
_CONCURRENCY = {"sleep": SLEEP_CONCURRENCY, "process": PROCESSES}
_QUEUES = ["default", *(f"queue-{number}" for number in range(1, settings.queues))]

app = App(settings.url)
task = app.task(
    _JOBS.get(settings.handler, handlers.job),
    name="job",
    **_OPTIONS.get(settings.handler, {}),
    **({} if settings.results else {"keep": 0}),
)
total = app.task(handlers.total)


def work(target: str = f"{__name__}:app") -> None:
    program = Path(sysconfig.get_path("scripts"), "echomq")
    command = [str(program), "worker", target]
    if settings.queues > 1:
        command += [f"--queue={name}" for name in _QUEUES]
    if settings.tuned:
        level = "error" if settings.handler == "fail-once" else "warning"  # A retry is a warning.
        concurrency = _CONCURRENCY.get(settings.handler, 100)
        command += [f"--concurrency={concurrency}", f"--log-level={level}"]
    os.execv(program, command)


def _unfinished(counts: Any) -> int:
    return counts.pending + counts.active + counts.scheduled + counts.blocked + counts.dead


class _Plain(BlockingClient):
    def enqueue(self, payload: str) -> None:
        task.enqueue(payload)

    def enqueue_many(self, payloads: Sequence[str]) -> None:
        app.enqueue_many(task.prepare(payload) for payload in payloads)

    def call(self, payload: str) -> int:
        return task.enqueue(payload).result(timeout=RESULT_TIMEOUT)

    def fan_in(self, payloads: Sequence[str]) -> int:
        parts = [task.prepare(payload) for payload in payloads]
        handle = total.prepare([part.output for part in parts]).enqueue()
        return handle.result(timeout=RESULT_TIMEOUT)

    def unfinished(self) -> int:
        return sum(_unfinished(app.queue(name).counts()) for name in _QUEUES)


class _Ordinary(_Plain):
    def enqueue(self, order: Order) -> None:
        task.using(group=order.tenant).enqueue(order)

    def enqueue_many(self, orders: Sequence[Order]) -> None:
        calls = (task.using(group=order.tenant).prepare(order) for order in orders)
        self._last = app.enqueue_many(calls)[-1]

    def kept(self) -> int:
        return self._last.result(timeout=RESULT_TIMEOUT)["size"]


class _Progress(_Plain):
    def enqueue_many(self, payloads: Sequence[str]) -> None:
        super().enqueue_many(payloads[:-1])
        self._last = task.using(keep=RESULT_TIMEOUT).enqueue(payloads[-1])

    def kept(self) -> int:
        return self._last.status().progress


class _SeveralQueues(_Plain):
    def __init__(self) -> None:
        self._tasks = itertools.cycle([task.using(queue=name) for name in _QUEUES])

    def enqueue(self, payload: str) -> None:
        next(self._tasks).enqueue(payload)


_CLIENTS = {"ordinary": _Ordinary, "progress": _Progress}
Blocking = _SeveralQueues if settings.queues > 1 else _CLIENTS.get(settings.handler, _Plain)


class Async(AsyncClient):
    async def enqueue(self, payload: str) -> None:
        await task.aenqueue(payload)

    async def call(self, payload: str) -> int:
        handle = await task.aenqueue(payload)
        return await handle.aresult(timeout=RESULT_TIMEOUT)

    async def unfinished(self) -> int:
        return _unfinished(await app.queue("default").acounts())


@asynccontextmanager
async def connect() -> AsyncIterator[Async]:
    yield Async()
