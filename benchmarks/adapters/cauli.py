"""cauli, whose worker is a Rust program that embeds this Python and uses uvloop."""

import os
import sysconfig
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager
from pathlib import Path

from cauli import AsyncCauli
from redis import Redis

from benchmarks.child import handlers, untyped
from benchmarks.child.clients import AsyncClient, BlockingClient, chunks
from benchmarks.child.handlers import settings
from benchmarks.child.settings import PROCESSES, RESULT_TIMEOUT

_LARGEST = max(2**20, 2 * settings.payload_size)

app = AsyncCauli(settings.url, max_envelope_bytes=_LARGEST)
task = app.task(
    untyped.blocking_order if untyped.ORDINARY else handlers.job,
    name="job",
    kind="cpu" if settings.handler == "process" else "io",
    store_result=settings.results,
)
_redis = Redis.from_url(settings.url)


def work() -> None:
    options = {
        "app": f"{__name__}:app",
        "log-level": "warn",
        "max-envelope-bytes": _LARGEST,
        "procs": 1,
        "io-threads": 1,
        "io-concurrency": 2048,
        "batch": 1024,
        "ack-batch": 256,
    }
    if settings.latency:
        options["ack-flush-ms"] = 0
    if settings.handler == "process":
        options |= {"cpu-workers": PROCESSES, "cpu-prefetch": 64, "cpu-max-tasks-per-child": 0}
    os.environ["LD_LIBRARY_PATH"] = sysconfig.get_config_var("LIBDIR")  # For libpython.
    scripts = sysconfig.get_path("scripts")
    os.environ["PATH"] = scripts  # Its Python takes the first `python3` there for itself.
    program = Path(scripts, "cauli-worker")
    os.execv(program, [program, *(f"--{name}={value}" for name, value in options.items())])


def _unfinished() -> int:
    return _redis.xlen("cauli:q:default")  # It deletes an entry as it acknowledges it.


class Blocking(BlockingClient):
    def enqueue(self, payload: str) -> None:
        task.delay(untyped.encode(payload))

    def enqueue_many(self, payloads: Sequence[str]) -> None:
        for chunk in chunks(payloads):
            self._last = app.enqueue_many((task, (it,)) for it in untyped.encode_many(chunk))[-1]

    def call(self, payload: str) -> int:
        return task.delay(payload).get(RESULT_TIMEOUT, poll_interval=0)

    def kept(self) -> int:
        return self._last.get(RESULT_TIMEOUT)["size"]

    def unfinished(self) -> int:
        return _unfinished()


class Async(AsyncClient):
    async def enqueue(self, payload: str) -> None:
        await task.adelay(payload)

    async def call(self, payload: str) -> int:
        return await (await task.adelay(payload)).aget(RESULT_TIMEOUT, poll_interval=0)

    async def unfinished(self) -> int:
        return _unfinished()


@asynccontextmanager
async def connect() -> AsyncIterator[Async]:
    yield Async()
