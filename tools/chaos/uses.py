"""Recording each use of a named limiter, by a job or by code outside one."""

import itertools
import os
import random
import threading
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import cast

from echomq import App, LimiterTimeout, StoreError, current
from echomq.model.job import SECOND
from echomq.tasks.context import Stop
from echomq.worker.run import Run
from tools.chaos.history import Released, Took, now, record, write

_WAIT = 0.2  # Short, as a block may have been let in at any moment of its `acquire`.


@contextmanager
def job_use(serial: int, costs: dict[str, int]) -> Iterator[str]:
    """For the whole of a handler. It gives the name of the use."""
    began, run = now(), cast(Run, current())
    since = began - round((time.monotonic() - run.started) * SECOND)
    use = f"{run.id} {run.job.attempts}"
    record(Took(use, os.getpid(), costs, since, began, serial))
    try:
        yield use
    finally:
        record(Released(use, now(), run.stop is Stop.LEASE_LOST))


@contextmanager
def outside_jobs(app: App, folder: Path, seed: int) -> Iterator[None]:
    """Meanwhile, a thread for each of three limiters takes from it again and again."""
    over = threading.Event()

    def take(id: str, cost: int) -> None:
        name, _, key = id.partition(" ")
        limiter, rng = app.limiter(name).using(key=key or None, cost=cost), random.Random(seed)
        for number in itertools.count():
            use, since = f"block {number} of {id}", now()
            with suppress(LimiterTimeout, StoreError), limiter.acquire(timeout=_WAIT):
                write(folder, [Took(use, os.getpid(), {id: cost}, since, now())])
                over.wait(rng.uniform(0, 0.3))
                write(folder, [Released(use, now())])
            if over.wait(0.2):
                return

    with ThreadPoolExecutor() as threads:
        needs = ("tokens", 5), ("seats", 1), ("tenant 0", 1)
        taking = [threads.submit(take, *need) for need in needs]
        try:
            yield
        finally:
            over.set()
    for each in taking:
        each.result()
