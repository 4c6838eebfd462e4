"""mayu in one process. It has no bulk call, but its client frees the GIL, so threads overlap."""

import os
import sys
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor

from mayu import App
from mayu.admin import inspect

from benchmarks.child import handlers, untyped
from benchmarks.child.clients import BlockingClient
from benchmarks.child.handlers import settings
from benchmarks.child.settings import RESULT_TIMEOUT

_CALLERS = 16

app = App(settings.url, result_ttl=300 if settings.results else None)
task = app.task(untyped.blocking_order if untyped.ORDINARY else handlers.job, name="job")


def work() -> None:
    threads = 1 if settings.latency else 4
    options = [
        "--mode=thread",
        f"--threads={threads}",
        "--prefetch-multiplier=256",
        "--log-level=ERROR",
    ]
    os.execv(sys.executable, [sys.executable, "-m", "mayu", "worker", f"{__name__}:app", *options])


class Blocking(BlockingClient):
    def enqueue(self, payload: str) -> None:
        self._last = task.send(untyped.encode(payload))

    def enqueue_many(self, payloads: Sequence[str]) -> None:
        with ThreadPoolExecutor(_CALLERS) as pool:
            list(pool.map(super().enqueue_many, (payloads[n::_CALLERS] for n in range(_CALLERS))))

    def call(self, payload: str) -> int:
        handle = task.send(payload)
        # `result` looks only every 20 ms.
        while app.client.get_result(handle.id, 0) is None:
            pass
        return handle.result(RESULT_TIMEOUT)

    def kept(self) -> int:
        return self._last.result(RESULT_TIMEOUT)["size"]

    def unfinished(self) -> int:
        return sum(inspect(app, ["default"])["queues"]["default"].values())
