"""What becomes of a job that gave no result: a retry after its backoff, a wait, or its death."""

from __future__ import annotations

import copy
import logging
import re
import traceback
from typing import Any

from echomq.errors import JobTimeout, QueueFull, StoreFull
from echomq.model import Ending, Nack, NackKind
from echomq.model.job import SECOND
from echomq.queue import validation
from echomq.tasks import envelope
from echomq.tasks.app import App
from echomq.tasks.codec import Classless
from echomq.tasks.codec.values import Unknown
from echomq.tasks.context import Stop
from echomq.tasks.ownership import short_hash
from echomq.tasks.retries import Backoff, Fail, Retry, Snooze, leaves
from echomq.tasks.steps.records import Suspend
from echomq.tasks.task import tasks_named
from echomq.worker.backpressure import place_of
from echomq.worker.job_logs import stand_in_for
from echomq.worker.logs import logger
from echomq.worker.run import Run
from echomq.worker.tracebacks import describe

_TOO_MANY = re.compile(r"\(\) (got an unexpected keyword argument|takes .* positional argument)")
SUSPECT = 2  # After this many lost leases, a job runs where it can kill nothing but itself.
UNKNOWN_GRACE = 24 * 3600 * SECOND
# The waits must outgrow the time that it takes to put off a whole backlog, or it starves the rest.
_FOR_ROOM = Backoff(base=0.5, cap=300, factor=1.5, jitter=0.5)
_LEFT = "a worker that has it as a remote task left it for its own service"
_DECISIONS = Fail, Retry, Snooze  # With these, the handler has decided.
_LONGEST_CHAIN = 8  # Causes can form a cycle.


class Misfit(Exception):
    """The job's arguments were meant for another version of its task."""


class Unpermitted(Exception):
    """The job has no permit to start. Any arguments are the needs and costs that it should have."""


def _retry_delay(run: Run, error: BaseException, parts: list[BaseException]) -> int | None:
    policy, failures = run.task.policy, run.job.failures + 1
    if failures > policy.retries:
        return None
    retries = []
    for part in parts:
        if isinstance(part, Fail):
            return None
        if isinstance(part, Retry):
            retries.append(part)
    try:
        if not retries and not policy.retry_on(error):
            return None
        delays = [retry.delay for retry in retries if retry.delay is not None] if retries else []
        return validation.micros("backoff", max(delays) if delays else policy.backoff(failures))
    except BaseException:
        logger.exception("the retry policy of %s failed; using the default", run.task.name)
        return validation.micros("backoff", Backoff()(failures))


def _is_misfit(run: Run, error: BaseException) -> bool:
    """Whether the function behind a decorator, which hides its signature, refused the call."""
    inner = type(error) is TypeError and run.task.parameters.guess
    if not inner or not _TOO_MANY.search(str(error)):
        return False
    try:
        _, args, kwargs, _ = envelope.read(run.job.payload, Classless())
        inner.bind_partial(*args, **kwargs)
    except TypeError:
        return True
    return False


def _what_was_full(error: BaseException) -> str | None:
    """A `full_queue`, or "" for the server, if it is their refusal or was raised from one."""
    if isinstance(error, Suspend):
        return "" if error.kind is NackKind.FULL else None
    for _ in range(_LONGEST_CHAIN):
        if isinstance(error, _DECISIONS):
            break
        if isinstance(error, QueueFull):
            return place_of(error)
        if type(error) is StoreFull or error.__cause__ is None:
            return "" if type(error) is StoreFull else None
        error = error.__cause__
    return None


def classify(run: Run, error: BaseException, *, with_text: bool = True) -> Nack:
    if isinstance(error, Unpermitted):
        return run.nack_as(NackKind.RELEASE, 0, Ending.DEFERRED)._replace(needs=error.args)
    error = run.error = run.suspension or error
    parts = leaves(error)
    if None not in (full := [*map(_what_was_full, parts)]):
        wait = round(_FOR_ROOM(run.job.full + 1) * SECOND)
        return run.nack_as(NackKind.FULL, wait, full[0] or "")
    if isinstance(error, Suspend):
        nack = run.nack_as(error.kind, error.delay, error.text)
        return nack._replace(
            tolerant=error.tolerant, wake_on=error.wake_on, also_awaiting=error.also_awaiting
        )
    if isinstance(error, Misfit) or _is_misfit(run, error):
        return _put_off(run, f"cannot take its arguments ({error})")
    if run.records_used and all(type(part) is Unknown for part in parts):
        return _put_off(run, f"cannot read a value that was saved for it ({parts[0]})")
    if isinstance(error, Snooze):
        return run.nack_as(NackKind.RELEASE, error.delay, Ending.SNOOZED)
    failure = error
    if isinstance(error, BaseExceptionGroup):
        snoozes = [part.delay for part in parts if isinstance(part, Snooze)]
        if len(snoozes) == len(parts):
            return run.nack_as(NackKind.RELEASE, max(snoozes), Ending.SNOOZED)
        failure = error.split(Snooze)[1] or error
    delay = _retry_delay(run, failure, parts)
    text, frames = describe(error) if with_text else ("", "")
    return run.nack_as(NackKind.DIE if delay is None else NackKind.RETRY, delay or 0, text, frames)


def classify_stopped(run: Run, stop: Stop) -> Nack:
    """Whatever a job does once it is told to stop is not its outcome: it may have cut corners."""
    if stop is not Stop.TIMEOUT:
        run.error = None
        return run.nack_as(NackKind.RELEASE, 0, Ending.INTERRUPTED)
    error = JobTimeout(f"it ran for more than {run.task.policy.timeout:g} s")
    error.__cause__ = run.error  # Which shows where it was.
    return classify(run, error)


def predict_outcome(
    run: Run, error: BaseException | None
) -> tuple[NackKind | None, BaseException | None]:
    """For middleware: where the job is bound, or None if it completes; and its error, if any."""
    if error is None and not (run.stop or run.suspension):
        return None, None
    run = copy.copy(run)  # Classifying leaves marks.
    nack = classify_stopped(run, run.stop) if run.stop else None
    if nack is None and (error := run.suspension or error) is not None:
        nack = classify(run, error, with_text=False)
    kind = nack.kind if nack else None
    return kind, run.error if kind in (NackKind.RETRY, NackKind.DIE) else None


def classify_unknown(run: Run, app: App, name: str | None) -> Nack:
    """For a job whose payload names none of the app's tasks, or several."""
    if name is None:
        return run.nack_as(NackKind.DIE, text="its payload is not a task's, and cannot be read")
    is_served = short_hash(name) in run.source.tasks_of_others
    is_remote = app.remotes.find(name, run.queue.name)
    if is_served or is_remote:  # It comes back soon, and never dies of it.
        delay = min(max(_put_off_for(run) // 8, SECOND // 50), SECOND if is_served else 5 * SECOND)
        text = _LEFT if is_remote else "a worker of another app claimed it"
        return run.nack_as(NackKind.DEFER, delay, text)
    if found := tasks_named(app.tasks, name, run.queue.name):
        text = (
            f"its task {name!r} could be {' or '.join(task.name for task in found)}: "
            f"give the right one name={name!r}, and replay it"
        )
        return run.nack_as(NackKind.DIE, text=validation.clipped(text, validation.MAX_ERROR))
    return _put_off(run, f"does not know the task {name!r}")


def _put_off_for(run: Run) -> int:
    return run.job.at - (run.job.deferred or run.job.at)


def _put_off(run: Run, lack: str) -> Nack:
    """In a rolling deploy, another worker has the code for the job, or soon will."""
    waited = _put_off_for(run)
    text = validation.clipped(f"it was claimed by a worker that {lack}", 400)
    if waited >= UNKNOWN_GRACE:
        return run.nack_as(NackKind.DIE, text=f"no worker has run it for 24 hours: {text}")
    return run.nack_as(NackKind.DEFER, min(max(waited // 2, SECOND), 60 * SECOND), text)


def _log_failure(run: Run, nack: Nack, fields: dict[str, Any], level: int, *message: Any) -> None:
    error = run.error
    if error is None:  # It was raised in a child process or, with no traceback, never.
        error = stand_in_for(nack) if nack.traceback else Fail(nack.text)
    extra = {**fields, "recorded_traceback": nack.traceback.rstrip() or nack.text}
    try:
        logger.log(level, *message, exc_info=(type(error), error, error.__traceback__), extra=extra)
    except Exception:  # The app's handlers read a job's frames, and that must not end the worker.
        traceback.print_exc()


def log_nack(run: Run, name: str, nack: Nack) -> None:
    if nack.kind is NackKind.RETRY and not logger.isEnabledFor(logging.WARNING):
        return
    fields = {"job": {"id": run.id, "task": name, "queue": run.queue.name, "attempt": run.attempt}}
    delay = nack.delay / SECOND
    if nack.kind is NackKind.RETRY:
        text = "%s %s failed on attempt %d; retrying in %.3g s"
        _log_failure(run, nack, fields, logging.WARNING, text, name, run.id, run.attempt, delay)
    elif nack.kind is NackKind.DIE and logger.isEnabledFor(logging.ERROR):
        text = "%s %s failed on attempt %d, and is dead"
        _log_failure(run, nack, fields, logging.ERROR, text, name, run.id, run.attempt)
    elif nack.kind is NackKind.DEFER and not run.job.deferred:
        level = logging.DEBUG if nack.text == _LEFT else logging.WARNING
        logger.log(level, "%s %s is put off: %s", name, run.id, nack.text, extra=fields)
    elif nack.kind is NackKind.FULL and (count := run.source.count_put_off()):
        text = "%s %s is put off for %.3g s, with no retry spent: %s is full%s"
        what = f"the queue {nack.text.replace(' ', ', group ', 1)}" if nack.text else "the server"
        others = f" ({count - 1:,} more put off since the last such line)" * (count > 1)
        logger.warning(text, name, run.id, delay, what, others, extra=fields)
