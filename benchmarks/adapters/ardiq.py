"""ArdiQ on uvloop. It has no process pool: that executor starts a process for each job."""

import asyncio
from collections.abc import AsyncIterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager

import uvloop
from ardiq import Ardiq

from benchmarks.child import handlers, untyped
from benchmarks.child.clients import AsyncClient, chunks
from benchmarks.child.handlers import settings
from benchmarks.child.settings import RESULT_TIMEOUT

app = Ardiq(
    settings.url, concurrency=256, prefetch=1024, result_ttl_ms=300_000 if settings.results else 0
)
task = app.task(untyped.async_order if untyped.ORDINARY else handlers.job, name="job")


async def _work() -> None:
    asyncio.get_running_loop().set_default_executor(ThreadPoolExecutor(1))
    await app.run()


def work() -> None:
    uvloop.run(_work())


class Async(AsyncClient):
    async def enqueue(self, payload: str) -> None:
        await task.enqueue(untyped.encode(payload))

    async def enqueue_many(self, payloads: Sequence[str]) -> None:
        # Calls that overlap let Python prepare one chunk while the server stores another.
        remaining = chunks(payloads)

        async def caller() -> None:
            for chunk in remaining:
                jobs = await app.enqueue_many(map(task.prepare, untyped.encode_many(chunk)))
                self._last = jobs[-1]

        await asyncio.gather(*(caller() for _ in range(4)))

    async def call(self, payload: str) -> int:
        return (await (await task.enqueue(payload)).result(RESULT_TIMEOUT)).value

    async def kept(self) -> int:
        return (await self._last.result(RESULT_TIMEOUT)).value["size"]

    async def unfinished(self) -> int:
        return await app.queue_size()


@asynccontextmanager
async def connect() -> AsyncIterator[Async]:
    yield Async()
