"""Finding a job's asyncio tasks, and what each of them is waiting for.

asyncio has no public way to ask, so this is the one place that reads its private attributes. What
it does not recognise counts as work in progress, which keeps a job running and is always safe.
"""

from __future__ import annotations

import asyncio
import gc
import sys
import time
from collections.abc import Container, Iterable, Iterator
from contextvars import Context, ContextVar
from types import CoroutineType, MethodType
from typing import Any
from weakref import WeakKeyDictionary

Future = asyncio.Future[Any]
Task = asyncio.Task[Any]
Root = tuple[Task, Any]  # The task that runs a handler, and the handler's coroutine.


running: ContextVar[Any] = ContextVar("echomq_job")  # The job whose code this is.

_SCAN_SHARE = 0.2  # Of a loop's time, at most.


class _Scanner:
    """Sorts a loop's tasks by job. One scan serves all the jobs that asked before it began."""

    def __init__(self) -> None:
        self.waiters: list[Future] = []
        self.next_at = 0.0

    def scan(self) -> None:
        began, waiters, self.waiters = time.monotonic(), self.waiters, []
        tasks: dict[object, list[Task]] = {}
        for task in asyncio.all_tasks():
            tasks.setdefault(_context_of(task).get(running), []).append(task)
        for waiter in waiters:
            if not waiter.done():
                waiter.set_result(tasks)
        self.next_at = began + (time.monotonic() - began) / _SCAN_SHARE


_scanners: WeakKeyDictionary[asyncio.AbstractEventLoop, _Scanner] = WeakKeyDictionary()


async def tasks_of(job: object) -> list[Task]:
    """The tasks that a job has started on the running loop, directly or not."""
    loop = asyncio.get_running_loop()
    scanner = _scanners.setdefault(loop, _Scanner())
    if not scanner.waiters:
        delay = scanner.next_at - time.monotonic()
        loop.call_later(delay if delay > 0.001 else 0, scanner.scan, context=Context())
    scanner.waiters.append(scanned := loop.create_future())
    return list((await scanned).get(job, ()))


def _context_of(task: Task) -> Context:
    if sys.version_info >= (3, 12):
        return task.get_context()
    return next((part for part in gc.get_referents(task) if type(part) is Context), Context())


def blocked_on(
    futures: Container[Future], tasks: Iterable[Task], root: Root | None, others: list[Task]
) -> set[Task] | None:
    """`tasks` and all that they await, if nothing but `futures` can wake any of them. Else None.

    `others` are the tasks that one may be waiting for when it is not known which.
    """
    left: list[Future] = list(tasks)
    seen: set[Future] = set()
    while left:
        future = left.pop()
        if future in seen or future.done() or future in futures:
            continue
        seen.add(future)
        if isinstance(future, asyncio.Task):
            coroutine = root[1] if root and future is root[0] else future.get_coro()
            parts = _awaited_by(future, coroutine, others)
        else:
            parts = getattr(future, "_children", [])  # Those of an `asyncio.gather`.
        if all(part.done() for part in parts):
            return None
        left += parts
    return {future for future in seen if isinstance(future, asyncio.Task)}


def _awaited_by(task: Task, coroutine: Any, others: list[Task]) -> list[Future]:
    """The futures that can wake a task. It is empty if anything else can."""
    waiter = getattr(task, "_fut_waiter", None)
    if waiter is None or waiter.done():
        return []
    members: list[Future] = []  # Of the task groups that it is inside.
    while type(coroutine) is CoroutineType and (frame := coroutine.cr_frame):
        for manager in _objects_in(coroutine):
            if type(manager) is asyncio.Timeout and (manager.when() or 0) > task.get_loop().time():
                return []
            if type(manager).__name__ == "TaskGroup":  # asyncio's, or AnyIO's.
                members += filter(set(others).__contains__, getattr(manager, "_tasks", ()))
        name = frame.f_code.co_qualname
        if name == "TaskGroup.__aexit__":
            return members
        if frame.f_globals is vars(asyncio.tasks):
            if frame.f_locals.get("timeout") is not None:
                return []
            if name == "wait":
                return [*members, *frame.f_locals["fs"]]
            if name.endswith("_wait_for_one"):  # It is in `as_completed`.
                return [other for other in others if other is not task]
        coroutine = coroutine.cr_await
    return [*members, waiter]


def _objects_in(coroutine: Any) -> Iterator[Any]:
    """Its variables, and the context managers of the `with` blocks that it is in."""
    for item in gc.get_referents(coroutine):
        yield item.__self__ if type(item) is MethodType else item
