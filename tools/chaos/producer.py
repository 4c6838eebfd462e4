"""A producer process: it sends requests, and records what it was told of each job."""

import asyncio
import os
import random
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from echomq import NotWritten, PartialEnqueue, StoreError
from echomq.worker.lifecycle import when_parent_dies
from tools.chaos import history
from tools.chaos.app import app
from tools.chaos.rules import STALE
from tools.chaos.stale_tokens import complete_twice
from tools.chaos.workload import Request, Workload

_SERIALS_A_TURN = 10**8


def prepare(url: str, folder: Path) -> None:
    when_parent_dies(lambda: os._exit(1))
    os.environ[history.FOLDER_VARIABLE] = str(folder)
    app.use(url)


def produce(seed: int, turn: int, quota: int) -> int:
    """Have at least `quota` jobs acknowledged, and give how many. Odd turns use asyncio."""
    workload = Workload(random.Random(f"{seed} {turn}"), turn * _SERIALS_A_TURN + 1)

    async def work() -> int:
        blocking, done = turn % 2 == 0, 0
        assorted = workload.assorted()
        for place, request in enumerate(assorted):
            share = (quota - done) // (len(assorted) - place)
            done += await _run_all([request, *workload.bulk(share)], blocking)
            await asyncio.sleep(0.01)  # So that the fault finds it still at work.
        while done < quota:
            done += await _run_all(workload.bulk(quota - done), blocking)
        return done

    acknowledged = asyncio.run(work())
    if turn % 2:
        drain_stale_queue()
    return acknowledged


def drain_stale_queue() -> None:
    events: list[history.Event] = []
    with suppress(StoreError):
        complete_twice(app.queue(STALE), events)
    history.record(*events)


async def _run_all(requests: Iterable[Request], blocking: bool) -> int:
    acknowledged = 0
    for request in requests:
        await _run(request, blocking)
        for part in request.parts:
            part.answer = request.sent[0].answer
        jobs = [*request.sent, *request.parts]
        history.record(*jobs)
        acknowledged += sum(job.answer == "enqueued" for job in jobs)
    return acknowledged


async def _run(request: Request, blocking: bool) -> None:
    calls, unknown = request.calls, range(0)
    try:
        if len(calls) == 1:
            handles = [calls[0].enqueue() if blocking else await calls[0].aenqueue()]
        else:
            handles = app.enqueue_many(calls) if blocking else await app.aenqueue_many(calls)
    except PartialEnqueue as error:
        handles, unknown = error.receipts, error.unknown
    except StoreError as error:
        handles, unknown = [], range(0 if isinstance(error, NotWritten) else 1)
    for place, sent in enumerate(request.sent):
        if place < len(handles):
            sent.id = handles[place].id
            sent.answer = "enqueued" if handles[place].admission == "enqueued" else "duplicate"
        else:
            sent.answer = "unknown" if place in unknown else "not written"
