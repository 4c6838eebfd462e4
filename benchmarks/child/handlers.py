"""The jobs that every Python system runs.

Each counts its calls, and reports the first and each one from `report_from` on. So the harness
learns when a drain began, when it is about to end and whether anything ran twice, without
polling the server that it is measuring.
"""

import asyncio
import fcntl
import itertools
import mmap
import os
import time
from collections.abc import Callable, Iterator
from datetime import datetime
from decimal import Decimal
from typing import Any
from uuid import UUID

from benchmarks.child.orders import Order, make_order
from benchmarks.child.settings import SLEEP, Settings

settings = Settings.from_environment()


def _count_across_processes() -> Iterator[int]:
    file = os.open(f"{settings.report_path}.count", os.O_RDWR | os.O_CREAT)
    os.ftruncate(file, 8)
    count = memoryview(mmap.mmap(file, 8)).cast("Q")
    while True:
        fcntl.lockf(file, fcntl.LOCK_EX)
        count[0] = number = count[0] + 1
        fcntl.lockf(file, fcntl.LOCK_UN)
        yield number


_calls = _count_across_processes() if settings.handler == "process" else itertools.count(1)
_report_from = settings.report_from
_reports = os.open(settings.report_path, os.O_WRONLY)


def blocking_job(payload: str) -> int:
    number = next(_calls)
    if number == 1 or number >= _report_from:
        os.write(_reports, f"{number} {time.monotonic()} {len(payload)}\n".encode())
    return len(payload)


async def async_job(payload: str) -> int:
    return blocking_job(payload)


async def sleeping_job(payload: str) -> int:
    size = blocking_job(payload)
    await asyncio.sleep(SLEEP)
    return size


def check_order(order: Order) -> dict[str, Any]:
    if (type(order.id), type(order.total), type(order.placed)) != (UUID, Decimal, datetime):
        raise TypeError(f"the order lost its types: {order}")
    return {"tenant": order.tenant, "paid": True, "size": blocking_job(order.lines[0]["note"])}


async def ordinary_job(order: Order) -> dict[str, Any]:
    return check_order(order)


def arguments(jobs: int) -> list[Any]:
    if settings.handler == "ordinary":
        return [make_order(number, settings.payload) for number in range(jobs)]
    return [settings.payload] * jobs


def total(parts: list[int]) -> int:
    return sum(parts)


_HANDLERS: dict[str, Callable[[Any], Any]] = {
    "async": async_job,
    "def": blocking_job,
    "sleep": sleeping_job,
    "ordinary": ordinary_job,
    "process": blocking_job,
    "django": blocking_job,
}
# An adapter wraps this in its own API for steps, progress and failures.
job = _HANDLERS.get(settings.handler, async_job)
