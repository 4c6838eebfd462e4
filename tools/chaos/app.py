"""The tasks. Each signs its result or error with its token, and is kept for the audit."""

import asyncio
import logging
import os
import time
from contextlib import suppress
from typing import Any

from echomq import App, Call, Fail, Limiter, Outcome, StoreError, current
from echomq.model.job import SECOND
from tools.chaos.history import Closed, Joined, Refunded, Started, Suspended, Told, now, record
from tools.chaos.rules import ACCOUNT, BUDGETS, CHUNKS, HOLD, LEASE, RATE_WINDOW, RULES, Limits
from tools.chaos.uses import job_use

KEEP = 86_400
SIGNATURE = "raised under token "

Signed = list[int]  # A token and a serial.

app = App()
_on_bulk = app.task(queue="bulk", keep=KEEP, retries=100, backoff=0.05)
_on_sums = app.task(queue="sums", keep=KEEP, retries=100, backoff=0.05)


def _declared(limits: Limits) -> dict[str, Any]:
    rate = limits.rate and f"{limits.rate}/{RATE_WINDOW // 1000}ms"
    return {"concurrency": limits.concurrency, "rate": rate, "max_pending": limits.max_pending}


for name, rules in RULES.items():
    app.limit(name, **_declared(rules.queue))
    app.limit_groups(name, **_declared(rules.group), ordered=rules.ordered or None)
for name, budget in BUDGETS.items():
    rates = [f"{cost}/{window // 1000}ms" for cost, window in budget.rates]
    app.limiter(name, concurrency=budget.concurrency, rate=rates or None)


def limiter_for(id: str, cost: int = 1) -> Limiter:
    name, _, key = id.partition(" ")
    return app.limiter(name).using(key=key or None, cost=cost)


def _begin(serial: int, tick: int = 0) -> Signed:
    job = current().job
    record(Started.of(job, current().queue.name, serial or None, LEASE, tick))
    return [job.attempts, serial]


def _note_parts(parts: list[Signed]) -> None:
    job = current().job
    record(Joined(job.id, job.attempts, tuple(serial for _, serial in parts)))


@_on_bulk
async def work(
    serial: int, seconds: float = 0, failures: int = 0, fatal: bool = False, padding: bytes = b""
) -> Signed:
    signed = _begin(serial)
    if seconds:
        await asyncio.sleep(seconds)
    if fatal or (failures and current().job.failures < failures):
        raise (Fail if fatal else RuntimeError)(f"{SIGNATURE}{signed[0]}")
    return signed


@_on_bulk
def work_on_a_thread(serial: int, seconds: float = 0) -> Signed:
    signed = _begin(serial)
    time.sleep(seconds)
    return signed


@_on_bulk
async def work_until(serial: int, file: str) -> Signed:
    signed = _begin(serial)
    while not os.path.exists(file):
        await asyncio.sleep(0.05)
    return signed


@app.task(queue="bulk", keep=KEEP, retries=100, backoff=0.05, logs=True)
async def talk(serial: int, failures: int = 0) -> Signed:
    signed = _begin(serial)
    logging.getLogger(__name__).warning("talking under token %d", signed[0])
    for number in range(CHUNKS):
        await current().aemit([signed[0], number, bytes(300)])
        await asyncio.sleep(0.02)
        if number == CHUNKS // 3 and current().job.failures < failures:
            raise RuntimeError(f"{SIGNATURE}{signed[0]}")
    return signed


@_on_sums
async def join(serial: int, parts: list[Signed]) -> Signed:
    signed = _begin(serial)
    _note_parts(parts)
    return signed


async def _gather(calls: list[Call[Any]], allow_failures: bool = False) -> list[Any]:
    job = current()
    try:
        return await job.agather("children", calls, allow_failures=allow_failures)
    finally:
        if job.suspension:
            record(Suspended(job.id, job.job.attempts))


@_on_sums
async def spawn(serial: int, children: list[int], queue: str, padding: bytes = b"") -> Signed:
    signed = _begin(serial)
    task = work.using(queue=queue)
    _note_parts(await _gather([task.prepare(child, padding=padding) for child in children]))
    return signed


@_on_sums
async def grandparent(serial: int, parent: int, sibling: int, doomed: list[int]) -> Signed:
    """One of its children is cancelled. The other, which names its own group, goes on."""
    signed = _begin(serial)
    other = work.using(group="own", delay=0.7).prepare(sibling)
    await _gather([doomed_parent.prepare(parent, doomed), other], allow_failures=True)
    return signed


@_on_sums
async def doomed_parent(serial: int, doomed: list[int]) -> Signed:
    """Of its children, one runs, one is delayed, and one waits for a limiter."""
    signed, (running, delayed, limited) = _begin(serial), doomed
    calls = [
        cancel_parent.using(queue="tenants").prepare(running, current().id),
        work.using(delay=3600).prepare(delayed),
        work.using(limits=app.limiter("undefined")).prepare(limited),
    ]
    await _gather(calls)
    return signed


@_on_bulk
async def cancel_parent(serial: int, parent: str) -> None:
    _begin(serial)
    while True:  # Until it is cancelled in turn.
        with suppress(StoreError):
            await app.handle(parent, "sums").acancel()
        await asyncio.sleep(1)


@_on_bulk
async def call_api(
    serial: int, costs: dict[str, int], seconds: float, failures: int, true_cost: int | None
) -> Signed:
    with job_use(serial, costs) as use:
        signed = _begin(serial)
        await asyncio.sleep(seconds)
        if true_cost is not None:
            record(Refunded(use, "tokens", true_cost, now()))
            with suppress(StoreError):
                await current().aspend(app.limiter("tokens"), true_cost)
        if current().job.failures < failures:
            raise RuntimeError(f"{SIGNATURE}{signed[0]}")
        return signed


@_on_bulk
def call_api_on_a_thread(serial: int, costs: dict[str, int], seconds: float) -> Signed:
    with job_use(serial, costs):
        signed = _begin(serial)
        time.sleep(seconds)
        return signed


@_on_bulk
async def close_account(serial: int, id: str, how: str) -> Signed:
    signed, job, called = _begin(serial), current(), now()
    with suppress(StoreError):
        if how == "hold":
            await limiter_for(id).ahold(HOLD / SECOND)
        else:
            await job.aspend(limiter_for(id), ACCOUNT + 1)
        record(Closed(job.id, signed[0], how, called))
    return signed


@app.task(queue="bulk", keep=KEEP, priority=2)  # A backlog must not look like a stalled schedule.
async def beat() -> Signed:
    tick = current().tick
    assert tick
    return _begin(0, round(tick.timestamp() * SECOND))


async def _note_outcome(outcome: Outcome) -> None:
    job = current()
    record(Told(job.task.name, job.id, job.queue.name, outcome.id, outcome.state))


# The first runs on the queue of the job that died. The second's jobs are relayed to another.
app.on_outcome("dead", name="deaths", keep=0)(_note_outcome)
app.on_outcome("completed", "dead", name="sums", tasks=[join, spawn], queue="notices", keep=0)(
    _note_outcome
)
