"""Waiting on many handles at once, over one subscription."""

from __future__ import annotations

import contextlib
from collections.abc import AsyncGenerator, AsyncIterator, Iterable, Iterator
from typing import Any, TypeVar

from echomq.errors import EchoMQError, InvalidInput, ResultTimeout, StoreError
from echomq.model import Job
from echomq.model.job import FINISHED
from echomq.queue.validation import Duration
from echomq.queue.watching import deadline_after
from echomq.styles import ASYNCIO, BLOCKING, Style, block, iterate
from echomq.tasks.handle import Handle, is_unkept, seconds_or_none

R = TypeVar("R")


async def _endings(
    style: Style, handles: list[Handle[R]], timeout: Duration | None
) -> AsyncGenerator[tuple[int, Job | None]]:
    """Each handle's position, and its job once waiting longer would add nothing."""
    if not handles:
        return
    bus, deadline = handles[0].app.bus, deadline_after(seconds_or_none(timeout))
    positions: dict[tuple[str, str], list[int]] = {}
    for position, handle in enumerate(handles):
        if handle.app is not handles[0].app:
            raise InvalidInput("the handles belong to different apps")
        queue = await handle.locate(style, deadline)
        positions.setdefault((queue.name, handle.id), []).append(position)
    changes = bus.watcher.changes(style, positions, deadline)
    async with contextlib.aclosing(changes):
        async for key, job in changes:
            if job is None or job.state in FINISHED or is_unkept(job):
                for position in positions.pop(key, ()):
                    yield position, job
                if not positions:
                    return
    raise ResultTimeout(f"{len(positions):,} of {len(handles):,} jobs did not finish in time")


async def _as_completed(
    style: Style, handles: list[Handle[R]], timeout: Duration | None
) -> AsyncGenerator[Handle[R]]:
    async with contextlib.aclosing(_endings(style, handles, timeout)) as endings:
        async for position, job in endings:
            handles[position].remember(job)
            yield handles[position]


def as_completed(
    handles: Iterable[Handle[R]], timeout: Duration | None = None
) -> Iterator[Handle[R]]:
    """Each handle as its job ends."""
    return iterate(_as_completed(BLOCKING, list(handles), timeout))


def aas_completed(
    handles: Iterable[Handle[R]], timeout: Duration | None = None
) -> AsyncIterator[Handle[R]]:
    return _as_completed(ASYNCIO, list(handles), timeout)


async def _gather(
    style: Style, handles: list[Handle[R]], timeout: Duration | None, return_exceptions: bool
) -> list[Any]:
    results: list[Any] = [None] * len(handles)
    async with contextlib.aclosing(_endings(style, handles, timeout)) as endings:
        async for position, job in endings:
            try:
                results[position] = await handles[position].value_of(style, job)
            except EchoMQError as error:
                if not return_exceptions or isinstance(error, StoreError):
                    raise
                results[position] = error
    return results


def gather(
    handles: Iterable[Handle[R]],
    timeout: Duration | None = None,
    *,
    return_exceptions: bool = False,
) -> list[R]:
    """The results, in order. The first failure is raised, or stands in its result's place."""
    return block(_gather(BLOCKING, list(handles), timeout, return_exceptions))


async def agather(
    handles: Iterable[Handle[R]],
    timeout: Duration | None = None,
    *,
    return_exceptions: bool = False,
) -> list[R]:
    return await _gather(ASYNCIO, list(handles), timeout, return_exceptions)
