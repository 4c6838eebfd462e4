"""Running a Django task inside a job: its context, its signals and its return value."""

from __future__ import annotations

import functools
import traceback
from collections.abc import Callable
from types import CoroutineType
from typing import Any, cast

from django.utils import timezone

from echomq.django import results
from echomq.django.framework import base, is_only_logged, normalize_json, signals
from echomq.model import NackKind
from echomq.styles import ASYNCIO, BLOCKING, Style, block
from echomq.tasks.context import current
from echomq.tasks.retries import Fail
from echomq.tasks.signatures import declare_parameters, is_async, parameters_of
from echomq.worker.forking import exit_child
from echomq.worker.retries import predict_outcome
from echomq.worker.run import Run

_FAILED, _SUCCESSFUL = results.Status.FAILED, results.Status.SUCCESSFUL


def handler_for(task: Any, sender: type) -> Callable[..., Any]:
    """A function with the task's parameters and kind, for an `App` to declare."""

    def blocking(*args: Any, **kwargs: Any) -> Any:
        return block(_run(BLOCKING, task, sender, args, kwargs))

    async def awaiting(*args: Any, **kwargs: Any) -> Any:
        return await _run(ASYNCIO, task, sender, args, kwargs)

    # Not `functools.wraps`: type hints would convert the arguments, which Django never does.
    handler: Any = awaiting if is_async(task.func) else blocking
    called = functools.partial(task.func, None) if task.takes_context else task.func
    declare_parameters(handler, parameters_of(called))
    handler.__qualname__ = task.func.__qualname__
    return cast("Callable[..., Any]", handler)


async def _run(style: Style, task: Any, sender: type, args: Any, kwargs: Any) -> Any:
    run: Any = current()
    result = await results.start_attempt(style, run, task, args, kwargs)
    try:
        await _send_signal(style, signals.task_started, sender, result)
    except BaseException as error:  # A timeout or a stop can come while receivers run.
        await _finish(style, run, sender, result, error)
        raise
    context = [base.TaskContext(task_result=result)] if task.takes_context else []
    call = functools.partial(task.func, *context, *result.args, **result.kwargs)
    return await _call(style, run, sender, result, call)


async def _call(style: Style, run: Run, sender: type, result: Any, call: Callable[[], Any]) -> Any:
    try:
        value = call()
        if style.blocking and type(value) is CoroutineType:
            # A plain decorator on an async def. The worker runs the coroutine that is returned.
            return _call(ASYNCIO, run, sender, result, lambda: value)
        value = value if style.blocking else await value
    except BaseException as error:
        await _finish(style, run, sender, result, error)  # Receivers may read `sys.exc_info()`.
        raise
    try:
        value = normalize_json(value)
    except Exception as error:  # Running it again would only repeat its effects.
        failure = Fail(f"its return value is not JSON: {error}")
        await _finish(style, run, sender, result, failure, error)
        raise failure from error
    results.set_fields(result, _return_value=value)
    await _finish(style, run, sender, result, None)
    return value


async def _finish(
    style: Style,
    run: Run,
    sender: type,
    result: Any,
    raised: BaseException | None,
    cause: Exception | None = None,
) -> None:
    """Django is told of the `cause`, where `raised` only keeps the job from being retried."""
    if run.is_forked:
        exit_child(raised)
    kind, error = predict_outcome(run, raised)
    error = cause if cause and error is raised else error
    if error is not None:
        path = f"{type(error).__module__}.{type(error).__qualname__}"
        await results.record_error(style, run, path)
        text = "".join(traceback.format_exception(error))
        result.errors.append(base.TaskError(exception_class_path=path, traceback=text))
    if kind is None or kind is NackKind.DIE:
        status = _FAILED if kind else _SUCCESSFUL
        results.set_fields(result, status=status, finished_at=timezone.now())
        await _send_signal(style, signals.task_finished, sender, result)


async def _send_signal(style: Style, signal: Any, sender: type, result: Any) -> None:
    """Django logs a receiver's error, which then changes nothing for the job."""
    if style.blocking or (result.status is not _FAILED and is_only_logged(signal)):
        signal.send_robust(sender, task_result=result)
    else:
        await signal.asend_robust(sender, task_result=result)
