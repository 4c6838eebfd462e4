"""A producer process: it sends requests, and records what it was told of each job."""

import asyncio
import os
import random
import time
from collections.abc import Iterable
from contextlib import suppress
from functools import partial
from pathlib import Path

from echomq import NotWritten, PartialEnqueue, Queue, QueueFull, State, StoreError
from echomq.worker.lifecycle import when_parent_dies
from tools.chaos import history, readers
from tools.chaos.app import app, talk
from tools.chaos.rules import LIMITED, PATIENCE, STALE
from tools.chaos.stale_tokens import complete_twice
from tools.chaos.workload import Request, Workload
from tools.waiting import wait_until

_SERIALS_A_TURN = 10**8
_REFUSALS = 10


def prepare(url: str, folder: Path) -> None:
    when_parent_dies(lambda: os._exit(1))
    os.environ[history.FOLDER_VARIABLE] = str(folder)
    app.use(url)


def produce(seed: int, turn: int, quota: int) -> int:
    """Have at least `quota` jobs acknowledged, and give how many. Odd turns use asyncio."""
    workload = _workload(turn, seed)

    async def work() -> int:
        blocking, done = turn % 2 == 0, 0
        assorted = workload.assorted()
        for place, request in enumerate(assorted):
            share = (quota - done) // (len(assorted) - place)
            done += await _run_all([request, *workload.bulk(share)], blocking)
            await asyncio.sleep(0.01)  # So that the fault finds it still at work.
        deadline = time.monotonic() + PATIENCE
        while done < quota:
            if time.monotonic() > deadline:
                raise TimeoutError(f"waited {PATIENCE} s for jobs to be accepted")
            done += await _run_all(workload.bulk(quota - done), blocking)
        return done

    acknowledged = asyncio.run(work())
    if turn % 2:
        drain_stale_queue()
    return acknowledged


def start_long_jobs(turn: int, end: Path) -> int:
    """Enqueue jobs that run until `end` exists, wait until they run, and give how many."""
    started = 0
    for request in _workload(turn).long_jobs(end):
        if asyncio.run(_run_all([request], blocking=True)):
            queue, id = app.queue(request.calls[0].queue), request.sent[0].id
            wait_until(partial(_is_active, queue, id), "a long job to start", PATIENCE)
            started += 1
    return started


def produce_steadily(turn: int, end: Path) -> int:
    """Enqueue a few jobs each second until `end` exists, and give how many."""
    workload = _workload(turn)

    async def work() -> int:
        done = 0
        while not end.exists():
            done += await _run_all(workload.steady(), blocking=True)
            await asyncio.sleep(0.1)
        return done

    return asyncio.run(work())


def keep_limited_queues_full(seed: int, turn: int, end: Path) -> None:
    """Offer them more jobs than their limiters let through, until `end` exists."""
    workload = _workload(turn, seed)

    async def work(queue: str) -> None:
        while not end.exists():
            acknowledged = await _run_all([workload.limited(queue)], blocking=False)
            await asyncio.sleep(0.05 if acknowledged else 0.15)

    async def work_on_all() -> None:
        await asyncio.gather(*map(work, LIMITED))

    asyncio.run(work_on_all())


def fill(turn: int) -> int:
    """Enqueue large parents until the server has refused many in a row, and give how many jobs."""
    workload = _workload(turn)

    async def work() -> int:
        done, refusals, deadline = 0, 0, time.monotonic() + PATIENCE
        while refusals < _REFUSALS:
            if time.monotonic() > deadline:
                raise TimeoutError(f"waited {PATIENCE} s for the server to refuse jobs")
            acknowledged = await _run_all([workload.large_parent()], blocking=True)
            done, refusals = done + acknowledged, 0 if acknowledged else refusals + 1
        return done

    return asyncio.run(work())


def drain_stale_queue() -> None:
    events: list[history.Event] = []
    with suppress(StoreError):
        complete_twice(app.queue(STALE), events)
    history.record(*events)


def _workload(turn: int, seed: int = 0) -> Workload:
    return Workload(random.Random(f"{seed} {turn}"), turn * _SERIALS_A_TURN + 1)


def _is_active(queue: Queue, id: str) -> bool:
    with suppress(StoreError):
        return (job := queue.get(id)) is not None and job.state is State.ACTIVE
    return False


async def _run_all(requests: Iterable[Request], blocking: bool) -> int:
    acknowledged = 0
    for request in requests:
        called = history.now()
        await _run(request, blocking)
        jobs, answered = [*request.sent, *request.parts], history.now()
        for part in request.parts:
            part.answer = request.sent[0].answer
        for job in jobs:
            job.called, job.answered = called, answered
        history.record(*jobs)
        acknowledged += sum(job.answer == "enqueued" for job in jobs)
        if jobs[-1].answer == "not written":  # A full server refuses at once.
            await asyncio.sleep(0.02)
    return acknowledged


async def _run(request: Request, blocking: bool) -> None:
    calls, unknown, is_full = request.calls, range(0), False
    try:
        if len(calls) == 1:
            handles = [calls[0].enqueue() if blocking else await calls[0].aenqueue()]
        else:
            handles = app.enqueue_many(calls) if blocking else await app.aenqueue_many(calls)
    except PartialEnqueue as error:
        handles, unknown = error.receipts, error.unknown
        is_full = isinstance(error.__cause__, QueueFull)
    except StoreError as error:
        handles, unknown = [], range(0 if isinstance(error, NotWritten) else 1)
        is_full = isinstance(error, QueueFull)
    for place, sent in enumerate(request.sent):
        if place < len(handles):
            sent.id = handles[place].id
            sent.answer = "enqueued" if handles[place].admission == "enqueued" else "duplicate"
            if calls[place].task is talk:
                readers.start(handles[place])
        else:
            sent.answer = "unknown" if place in unknown else "not written"
            sent.full = is_full
