"""EchoMQ, through the public task API and the real `echomq worker`."""

import os
import sysconfig
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager
from pathlib import Path

from benchmarks.child import handlers
from benchmarks.child.clients import AsyncClient, BlockingClient
from benchmarks.child.handlers import settings
from benchmarks.child.settings import RESULT_TIMEOUT, SLEEP_CONCURRENCY
from echomq import App

app = App(settings.url)
task = app.task(handlers.job, name="job", **({} if settings.results else {"keep": 0}))
total = app.task(handlers.total)


def work(target: str = f"{__name__}:app") -> None:
    program = Path(sysconfig.get_path("scripts"), "echomq")
    command = [str(program), "worker", target]
    if settings.tuned:
        concurrency = SLEEP_CONCURRENCY if settings.handler == "sleep" else 100
        command += ["--concurrency", str(concurrency), "--log-level", "warning"]
    os.execv(program, command)


class Blocking(BlockingClient):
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
        counts = app.queue("default").counts()
        return counts.pending + counts.active + counts.scheduled + counts.blocked + counts.dead


class Async(AsyncClient):
    async def enqueue(self, payload: str) -> None:
        await task.aenqueue(payload)

    async def call(self, payload: str) -> int:
        handle = await task.aenqueue(payload)
        return await handle.aresult(timeout=RESULT_TIMEOUT)

    async def unfinished(self) -> int:
        counts = await app.queue("default").acounts()
        return counts.pending + counts.active + counts.scheduled + counts.blocked + counts.dead


@asynccontextmanager
async def connect() -> AsyncIterator[Async]:
    yield Async()
