"""The log records of jobs: naming the job in each, storing them, and failures' `exc_info`."""

from __future__ import annotations

import contextlib
import functools
import json
import logging
import re
import threading
import types
from collections.abc import Iterator

from echomq.backends.base import running
from echomq.model import Channel, Nack
from echomq.model.job import SECOND
from echomq.queue.validation import MAX_NAME, clipped
from echomq.tasks.streams import pack_log_entry
from echomq.worker.logs import JobFields, exception_text, extra_fields
from echomq.worker.run import Run

MAX_TEXT = 8 << 10  # For each of a stored record's message, exception and extra fields.

_HEADING = re.compile(r"(?m)^(?:  \+ Exception Group )?Traceback \(most recent call last\):$")
_FRAME = re.compile(r'(?m)^(?:  \| )?  File "(.*)", line (\d+), in (.*)$')
_storing = threading.local()


@functools.cache
def watch_records() -> None:
    """From now on, see each record that is logged inside a job.

    A handler would miss loggers that do not propagate, and the app's own set-up could remove it.
    A record factory would make `extra={"job": ...}` raise.
    """
    call_handlers = logging.Logger.callHandlers

    @functools.wraps(call_handlers)
    def with_job(logger: logging.Logger, record: logging.LogRecord) -> None:
        run = running.get(None)
        if not isinstance(run, Run):
            return call_handlers(logger, record)
        fields = JobFields(id=run.id, task=run.task.name, queue=run.queue.name, attempt=run.attempt)
        vars(record).setdefault("job", fields)
        try:
            call_handlers(logger, record)
        finally:  # Afterwards, as a handler's filter may take secrets out of the record.
            if run.task.policy.logs and not (run.ended or run.is_forked):
                _store(run, record)

    logging.Logger.callHandlers = with_job  # type: ignore[method-assign,assignment]


def _store(run: Run, record: logging.LogRecord) -> None:
    if vars(_storing).get("is_busy"):  # Formatting runs the app's code, which may log.
        return
    _storing.is_busy = True
    try:
        with contextlib.suppress(Exception):
            run.executor.append(run, Channel.LOG, _entry(record, run.attempt))
    finally:
        _storing.is_busy = False


def _entry(record: logging.LogRecord, attempt: int) -> bytes:
    try:
        message = record.getMessage()
    except Exception:
        message = f"{record.msg} (its arguments do not fit)"
    exception = exception_text(record)
    extra = json.dumps(fields) if (fields := extra_fields(record)) else "{}"
    if len(extra) > MAX_TEXT:
        extra = json.dumps({"clipped": clipped(extra, MAX_TEXT // 2)})
    return pack_log_entry(
        round(record.created * SECOND),
        attempt,
        clipped(record.levelname, MAX_NAME),
        clipped(record.name, MAX_NAME),
        clipped(message, MAX_TEXT),
        exception and clipped(exception, MAX_TEXT),
        extra,
    )


def stand_in_for(nack: Nack) -> BaseException:
    """For an error that was raised in a child process: one with its name, text and frames."""
    name, _, message = nack.text.partition(": ")
    error = _error_class(name)(message)
    last = _HEADING.split(nack.traceback)[-1]
    for file, line, function in reversed(_FRAME.findall(last)):
        code = _no_code.__code__.replace(
            co_filename=file, co_name=function, co_firstlineno=int(line)
        )
        frame = types.FunctionType(code, {})().gi_frame
        error.__traceback__ = types.TracebackType(error.__traceback__, frame, 0, int(line))
    return error


@functools.lru_cache(maxsize=256)
def _error_class(name: str) -> type[Exception]:
    return type(name, (Exception,), {"__module__": "builtins"})


def _no_code() -> Iterator[None]:
    """A generator has a frame without being run."""
    yield
