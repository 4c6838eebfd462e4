"""Running a handler. Every executor comes through here, and nothing is ever raised from here."""

from __future__ import annotations

import asyncio
import inspect
import math
import sys
import time
from collections.abc import Callable, Iterable
from functools import partial
from types import CoroutineType
from typing import Any

from echomq.backends.base import running
from echomq.errors import InvalidInput, Stale
from echomq.model import Channel, NackKind, Side, State
from echomq.model.tuning import PAGE_BYTES
from echomq.queue.needs import read_needs, write_needs
from echomq.queue.watching import by_queue
from echomq.styles import ASYNCIO, Style
from echomq.tasks import envelope
from echomq.tasks.call import OUTPUT_BITS
from echomq.tasks.codec import NONE, PLAIN
from echomq.tasks.codec.values import Unknown
from echomq.tasks.flow_graph import read_jobs, read_links
from echomq.tasks.handle import encoded
from echomq.tasks.json_arguments import convert_arguments
from echomq.tasks.outcomes import OutcomeHandler, read_outcome
from echomq.tasks.retries import Fail
from echomq.tasks.steps.children import outcomes
from echomq.worker.forking import exit_child
from echomq.worker.middleware import run_in_middleware
from echomq.worker.retries import Misfit, Unpermitted, classify
from echomq.worker.run import Run

_LOGS_WITHIN = 2.0  # How long an outcome waits for its job's log to be stored.


async def perform(run: Run, style: Style) -> None:
    """Leaves a result or a nack on the run, or on each member of a batch."""
    running.set(run)
    if run.stop:  # It was cancelled, or lost its lease, before it could start.
        return None
    if run.members:
        await _perform_batch(run, style)
        return await close_buffers(run, style) if run.buffers else None
    job = run.job
    try:
        if job.full:
            await run.check_room_to_start(style)
        args, kwargs = _arguments(run, await _inputs(run, style) if job.parents else None)
        if job.needs or run.task.limits:
            _check_permit(run, args, kwargs)
        if run.task.app.run_wrappers:
            await run_in_middleware(run, style, partial(_attempt, run, style, args, kwargs))
        elif (value := await _call(run, style, args, kwargs)) is not None:
            _keep_result(run, value)
        elif job.keep or job.pins:
            run.result = NONE
    except BaseException as error:
        run.nack = classify(run, error)
    if run.buffers:
        await close_buffers(run, style)


async def _attempt(run: Run, style: Style, args: list[Any], kwargs: dict[str, Any]) -> None:
    """What middleware wraps. It has the last chunks, as the attempt fails if they are refused."""
    _keep_result(run, await _call(run, style, args, kwargs))
    if run.emitter:
        run.is_closing = True
        await run.flush_stream(style)


async def close_buffers(run: Run, style: Style) -> None:
    """Store what the run has emitted and logged, ahead of its outcome. That is not its own time."""
    assert run.buffers is not None
    run.is_closing, logs_by = True, time.monotonic() + _LOGS_WITHIN
    members = {member.id: member for member in run.members or (run,)}
    for (id, channel), buffer in dict(run.buffers).items():
        is_log = channel is Channel.LOG
        try:
            await buffer.drain(style, run, 0, logs_by - time.monotonic() if is_log else math.inf)
        except BaseException as error:
            if not (is_log or run.nack):
                run.nack = classify(run, error)
        buffer.close(Stale(f"this attempt at {id} has ended"))
        if is_log:  # Its pages may be deleted with it, as records are.
            members[id].records_used += buffer.size // PAGE_BYTES


async def _call(run: Run, style: Style, args: list[Any], kwargs: dict[str, Any]) -> Any:
    try:
        value = run.task.function(*args, **kwargs)
        kind = type(value)
        if kind is CoroutineType or (kind not in PLAIN and inspect.isawaitable(value)):
            if style.blocking:
                return run.executor.run_coroutine(run, _await(run, value))
            return await value
        return value
    finally:
        if run.is_forked:
            exit_child(sys.exception())
        if run.journal:
            await run.close_journal(style)


async def _await(run: Run, coroutine: Any) -> Any:
    """Run an async handler in a task of its own."""
    run.root = asyncio.current_task(), coroutine  # type: ignore[assignment]
    try:
        return await coroutine
    finally:
        if run.is_forked:
            exit_child(sys.exception())
        if run.journal:
            await run.close_journal(ASYNCIO)


def _arguments(run: Run, outputs: Callable[[int], Any] | None) -> tuple[list[Any], dict[str, Any]]:
    payload, task = run.job.payload, run.task
    try:
        if payload[0] < envelope.JSON_BELOW:
            _, args, kwargs, _ = envelope.read(payload, task.codec)
            _check_fit(task.signature.bind_partial, args, kwargs)  # Too few is the sender's fault.
            return convert_arguments(task, args, kwargs)
        parts = task.codec.decode(payload, outputs) if outputs else task.codec.unpack(payload)
        args, kwargs = parts[1], parts[2]
        if len(parts) > 3 and not run.job.needs:
            _check_left_needs(parts[3])
        if (shape := (len(args), *kwargs) if kwargs else len(args)) not in task.shapes:
            if run.job.notice and isinstance(task, OutcomeHandler):
                return [read_outcome(task.app.tasks, task.app.codec, args)], {}
            _check_fit(task.signature.bind, args, kwargs)
            task.remember_shape(shape)
        return args, kwargs
    except Unpermitted:
        raise
    except Unknown as error:
        raise Misfit(error) from None
    except Exception as error:
        raise Fail(f"its arguments cannot be read: {str(error) or type(error).__name__}") from error


def _check_left_needs(headers: object) -> None:
    """A worker of 0.1.0 that fires a schedule leaves the job's needs among its headers."""
    if isinstance(headers, dict) and envelope.NEEDS in headers:
        raise Unpermitted(*write_needs(read_needs(*headers[envelope.NEEDS])))


def _check_permit(run: Run, args: list[Any], kwargs: dict[str, Any]) -> None:
    """A job may lack its task's limiters: it may be older, or from a producer without the code."""
    job, grant, limits = run.job, run.grant, run.task.limits
    if grant and job.costs in grant.errors:
        raise Fail(grant.errors[job.costs])
    if grant and time.monotonic() > grant.until:
        raise Unpermitted
    if limits and not limits.are_all_in(job.needs):
        try:
            needs = [*limits.needs(tuple(args), kwargs), *read_needs(job.needs, job.costs)]
            texts = write_needs(needs)
        except Exception as error:
            raise Fail(f"its limits cannot be worked out: {error}") from error
        raise Unpermitted(*texts)


def _check_fit(bind: Callable[..., object], args: list[Any], kwargs: dict[str, Any]) -> None:
    try:
        bind(*args, **kwargs)
    except TypeError as error:
        raise Unknown(str(error)) from None


def _keep_result(run: Run, value: Any) -> None:
    """Encode it, if anyone will read it."""
    task, is_kept = run.task, run.job.keep or run.job.pins
    handlers = task.app.outcome_handlers
    if is_kept or (handlers and any(each.hears_of(task, State.COMPLETED) for each in handlers)):
        try:
            run.result = NONE if value is None else encoded(task.codec, "its result", value)
        except InvalidInput as error:
            if is_kept:  # Running it again would only repeat its effects.
                raise Fail(str(error)) from None


async def _inputs(run: Run, style: Style) -> Callable[[int], Any]:
    """The results that stand behind the outputs in a job's arguments, by their numbers."""
    app, job = run.task.app, run.job
    headers = envelope.headers_of(job.payload)
    counts = headers.get(envelope.INPUTS, ())
    links = await read_links(style, app.bus, run.queue.name, [job] if counts else [], Side.PARENTS)
    parents = by_queue(links.get(job.id, ()))
    keys = {
        place << OUTPUT_BITS | n: (queue, id)
        for place, (queue, count) in enumerate(counts)
        for n, id in enumerate(parents[queue][:count])
    }
    jobs = await read_jobs(style, app.bus, [*keys.values()], results=True)
    values = outcomes(app, keys.values(), jobs, headers.get(envelope.TOLERANT, False))
    return dict(zip(keys, values, strict=True)).__getitem__


async def _perform_batch(batch: Run, style: Style) -> None:
    items: dict[Run, Any] = {}
    for run in (member for member in batch.members if not member.stop):
        try:
            if run.job.full:
                await run.check_room_to_start(style)
            args, kwargs = _arguments(run, await _inputs(run, style) if run.job.parents else None)
            _check_permit(run, args, kwargs)
            [items[run]] = *args, *kwargs.values()
        except BaseException as error:
            run.nack = classify(run, error)
    if not items:
        return
    failure = None

    async def attempt() -> None:
        nonlocal failure
        values = await _call(batch, style, [list(items.values())], {})
        if failure := _settle_items([*items], values):
            raise failure  # Only for middleware to see.

    try:
        await run_in_middleware(batch, style, attempt)
    except BaseException as error:
        if error is not failure:
            for run in items:
                run.nack = classify(run, error)


def _settle_items(runs: list[Run], returned: Any) -> BaseException | None:
    """Gives the error of the first item that failed."""
    values = [None] * len(runs) if returned is None else list(returned)
    if len(values) != len(runs):
        raise Fail(f"the batch had {len(runs)} items, but its handler returned {len(values)}")
    for run, value in zip(runs, values, strict=True):
        try:
            if isinstance(value, BaseException):
                run.nack = classify(run, value)
            else:
                _keep_result(run, value)
        except Exception as error:
            run.nack = classify(run, error)
    failures = (NackKind.RETRY, NackKind.DIE)
    return next((run.error for run in runs if run.nack and run.nack.kind in failures), None)


async def run_hooks(hooks: Iterable[Callable[[], Any]]) -> None:
    for hook in hooks:
        if inspect.isawaitable(outcome := hook()):
            await outcome
