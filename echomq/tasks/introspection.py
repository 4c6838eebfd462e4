"""Finding a job's asyncio tasks, and what each of them is waiting for.

asyncio has no public way to ask, so this is the one place that reads its private attributes. What
it does not recognise counts as work in progress, which keeps a job running and is always safe.
"""

from __future__ import annotations

import asyncio
import gc
import inspect
import math
import sys
import time
from collections.abc import Container, Iterable, Iterator
from contextvars import Context
from types import AsyncGeneratorType, CoroutineType, FrameType, MethodType
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

from echomq.backends.base import running

Future = asyncio.Future[Any]
Task = asyncio.Task[Any]
Root = tuple[Task, Any]  # The task that runs a handler, and the handler's coroutine.

_MANAGERS = ("Timeout", "CancelScope", "TaskGroup")
_DEEPEST = 8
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


class _Awaiting(NamedTuple):
    futures: list[Future]  # Those that can wake a task. There are none if anything else can.
    timeout: float = math.inf  # The seconds until an asyncio timeout around it ends, at most.
    wants_lock: bool = False


def blocked_on(
    futures: Container[Future],
    tasks: Iterable[Task],
    root: Root | None,
    others: list[Task],
    *,
    or_locks: bool = False,
) -> set[Task] | None:
    """`tasks` and all that they await, if nothing but `futures` can wake any of them. Else None.

    `others` are the job's tasks. With `or_locks`, one that waits for a lock counts as blocked.
    """
    left: list[Future] = list(tasks)
    seen: set[Future] = set()
    while left:
        future = left.pop()
        if future in seen or future.done() or future in futures:
            continue
        seen.add(future)
        if isinstance(future, asyncio.Task):
            parts, timeout, wants_lock = _awaiting(future, root, others)
            if wants_lock and or_locks:
                continue
        else:
            parts, timeout = _parts_of(future), math.inf
        if timeout < math.inf or all(part.done() for part in parts):
            return None
        left += parts
    return {future for future in seen if isinstance(future, asyncio.Task)}


def awaited_by(tasks: Iterable[Task], root: Root | None, others: list[Task]) -> set[Task]:
    """`tasks`, and all the tasks that they await."""
    left: list[Future] = list(tasks)
    seen: set[Future] = set()
    while left:
        if (future := left.pop()) not in seen and not future.done():
            seen.add(future)
            left += (
                _awaiting(future, root, others)[0]
                if isinstance(future, asyncio.Task)
                else _parts_of(future)
            )
    return {future for future in seen if isinstance(future, asyncio.Task)}


def shortest_timeout(tasks: list[Task], root: Root | None) -> float:
    """The seconds until an asyncio timeout ends in one of the tasks, at most."""
    return min((_awaiting(task, root, []).timeout for task in tasks), default=math.inf)


def _parts_of(future: Future) -> list[Future]:
    """Of a future that `asyncio.gather` or `asyncio.shield` made."""
    for callback, _ in getattr(future, "_callbacks", None) or ():
        if getattr(callback, "__qualname__", "").startswith("shield."):
            return [inspect.getclosurevars(callback).nonlocals["inner"]]
    return getattr(future, "_children", [])


def _awaiting(task: Task, root: Root | None, others: list[Task]) -> _Awaiting:
    waiter = getattr(task, "_fut_waiter", None)
    if waiter is None or waiter.done():
        return _Awaiting([])
    members: list[Future] = []  # Of the task groups that it is inside.
    timeout, now = math.inf, task.get_loop().time()
    for coroutine, frame in _stack(root[1] if root and task is root[0] else task.get_coro()):
        for manager, is_direct in _context_managers(coroutine, is_direct=True):
            kind = type(manager).__name__
            if kind == "TaskGroup" and is_direct:  # Else it may be a library's, and never end.
                members += filter(set(others).__contains__, getattr(manager, "_tasks", ()))
            elif kind != "TaskGroup":
                ends = manager.when() if kind == "Timeout" else manager.deadline
                # On a busy loop, its timer may be due and not have fired yet.
                timer = "_timeout_handler" if kind == "Timeout" else "_timeout_handle"
                if ends and (ends > now or getattr(manager, timer, None)):
                    timeout = min(timeout, max(ends - now, 0))
        name = frame.f_code.co_qualname
        if name == "TaskGroup.__aexit__":
            return _Awaiting(members, timeout)
        if name in ("Lock.acquire", "Semaphore.acquire"):
            return _Awaiting([], timeout, wants_lock=True)
        if frame.f_globals is vars(asyncio.tasks):
            if (seconds := frame.f_locals.get("timeout")) is not None:
                timeout = min(timeout, seconds)
            if name == "wait":
                return _Awaiting([*members, *frame.f_locals["fs"]], timeout)
            if name.endswith("_wait_for_one"):  # It is in `as_completed`, for tasks unknown.
                return _Awaiting([other for other in others if other is not task], timeout)
    return _Awaiting([*members, waiter], timeout)


def _stack(awaited: Any) -> Iterator[tuple[Any, FrameType]]:
    """The coroutines and async generators that await each other, from the outermost in."""
    while True:
        if type(awaited).__name__ in ("async_generator_asend", "async_generator_athrow"):
            awaited = gc.get_referents(awaited)[0]
        if type(awaited) is CoroutineType and awaited.cr_frame:
            yield awaited, awaited.cr_frame
            awaited = awaited.cr_await
        elif type(awaited) is AsyncGeneratorType and awaited.ag_frame:
            yield awaited, awaited.ag_frame
            awaited = awaited.ag_await
        else:
            return


def _context_managers(holder: Any, is_direct: bool, depth: int = 0) -> Iterator[tuple[Any, bool]]:
    """The timeouts and task groups, of asyncio or AnyIO, that a coroutine has entered or holds."""
    for item in gc.get_referents(holder):
        manager = item.__self__ if type(item) is MethodType else item
        kind = type(manager)
        package = str(kind.__module__).partition(".")[0]
        if package in ("asyncio", "anyio") and kind.__name__ in _MANAGERS:
            yield manager, is_direct
        elif package == "contextlib" and depth < _DEEPEST:
            # One made from a generator, or an exit stack, has entered others in its turn.
            exits = getattr(manager, "_exit_callbacks", ())
            for inner in [getattr(manager, "gen", None), *exits]:
                yield from _context_managers(inner, False, depth + 1)
