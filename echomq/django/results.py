"""Jobs as Django's `TaskResult`s.

A row lacks two things that Django reports: who began each attempt and when, and the class of each
error. Workers save those among the job's records.
"""

from __future__ import annotations

import contextlib
import os
import socket
from collections.abc import Mapping, Sequence
from datetime import datetime
from typing import Any

import msgpack
from django.conf import settings
from django.utils import timezone

from echomq import errors, ids, model
from echomq.django.framework import base
from echomq.forks import ProcessLocal
from echomq.model import Ending, Fault, Job, Record, State
from echomq.model.job import FINISHED, moment
from echomq.queue import Queue
from echomq.styles import Style
from echomq.tasks import envelope
from echomq.tasks.codec.lowering import pack
from echomq.worker.run import Run

RUN_AFTER = "run_after"  # A header.

Status = base.TaskResultStatus
_READY, _RUNNING = Status.READY, Status.RUNNING  # Looking them up in the enum is slow.
_STATUSES = {
    State.ACTIVE: Status.RUNNING,
    State.COMPLETED: Status.SUCCESSFUL,
    State.DEAD: Status.FAILED,
    State.CANCELLED: Status.FAILED,
}
# Asking for the host's name lets go of the GIL, which costs a switch of threads.
_worker_id = ProcessLocal(lambda: f"{socket.gethostname()}:{os.getpid()}")


def local(time: datetime) -> datetime:
    """Naive, for a project that has USE_TZ off."""
    return time if settings.USE_TZ else timezone.make_naive(time)


def set_fields(result: Any, **fields: Any) -> None:
    """A `TaskResult` is frozen, and its backend is expected to reach past that."""
    for name, value in fields.items():
        object.__setattr__(result, name, value)


def new_result(
    task: Any, args: Any, kwargs: Any, id: str = "", started_at: datetime | None = None
) -> Any:
    """With `started_at`, it is in its first attempt, in this process."""
    return base.TaskResult(
        task=task,
        id=id,
        status=_RUNNING if started_at else _READY,
        enqueued_at=local(ids.time_of(id)) if id else None,
        started_at=started_at,
        last_attempted_at=started_at,
        finished_at=None,
        args=args,
        kwargs=kwargs,
        backend=task.backend,
        errors=[],
        worker_ids=[_worker_id.get()] if started_at else [],
    )


def as_enqueued(task: Any, queue: str, job: Job) -> Any:
    """The task with the options that this job was given."""
    run_after = envelope.headers_of(job.payload).get(RUN_AFTER)
    if run_after or (queue, job.priority) != (task.queue_name, task.priority):
        run_after = run_after and local(datetime.fromisoformat(run_after))
        priority = min(job.priority, base.TASK_MAX_PRIORITY)  # A worker may have raised it.
        return task.using(queue_name=queue, priority=priority, run_after=run_after)
    return task


async def read_history(
    style: Style, queue: Queue, job: Job
) -> tuple[dict[str, bytes], list[Fault]]:
    records = await queue.read_records(style, job.id) if job.records else {}
    return records, await queue.send(style, model.Faults(job.id)) if job.faults else []


def update(result: Any, job: Job, records: Mapping[str, bytes], faults: Sequence[Fault]) -> None:
    """Bring a result up to date with its job, but for the return value."""
    attempts = [
        msgpack.unpackb(records[name]) if (name := f"attempt:{n}") in records else ("", 0)
        for n in range(1, job.faults + 2)
    ]
    worker, at = attempts[-1]
    was_given_back = type(at) is float and not _has_run(job)
    if (was_given_back or not worker) and job.state not in (State.ACTIVE, State.COMPLETED):
        attempts.pop()  # The next one has not begun.
    starts = [local(moment(at)) for _, at in attempts if at]
    failures = [
        base.TaskError(exception_class_path=_class_of(f, records), traceback=f.traceback or f.error)
        for f in faults
    ]
    if job.state is State.CANCELLED:
        why = job.last_error if job.last_error and not job.faults else "it was cancelled"
        failures.append(base.TaskError(exception_class_path="echomq.JobCancelled", traceback=why))
    set_fields(
        result,
        status=_STATUSES.get(job.state, Status.READY),
        started_at=starts[0] if starts else None,
        last_attempted_at=starts[-1] if starts else None,
        finished_at=local(job.since) if job.state in FINISHED else None,
        errors=failures,
        worker_ids=[worker for worker, _ in attempts],
    )


def _class_of(fault: Fault, records: Mapping[str, bytes]) -> str:
    """A timeout or a lost worker is not raised by the task, so nothing was saved of it."""
    if saved := records.get(f"error:{fault.token}"):
        return str(msgpack.unpackb(saved))
    return "echomq.JobTimeout" if fault.error.startswith("JobTimeout:") else "echomq.EchoMQError"


def _has_run(job: Job) -> bool:
    """Whether it was called under an earlier lease. If not, its one record may be a claim's."""
    if job.faults or job.records > 1:
        return True
    return bool(job.ends) and any(end.how is not Ending.DEFERRED for end in job.ends)


def record_at_claim(job: Job) -> Record | None:
    """The start of a first run. Its time is a float, to show that the job may yet be given back."""
    if not job.keep or _has_run(job):
        return None
    start = pack([_worker_id.get(), float(job.at)])
    return Record(job.id, job.attempts, "attempt:1", start, job.records > 0)


async def start_attempt(style: Style, run: Run, task: Any, args: Any, kwargs: Any) -> Any:
    """Save who began it and when, and give the result as it now stands."""
    job, queue = run.job, run.queue
    task = as_enqueued(task, queue.name, job)
    result = new_result(task, args, kwargs, job.id, local(moment(job.at)))
    if not run.has_start_record:
        name, start = f"attempt:{job.faults + 1}", pack([_worker_id.get(), job.at])
        if has_run := _has_run(job):
            records, faults = await read_history(style, queue, job)
            update(result, job, {name: start} | records, faults)
        await _save(style, run, Record(job.id, job.attempts, name, start, not has_run))
    return result


async def record_error(style: Style, run: Run, class_path: str) -> None:
    token = run.job.attempts
    await _save(style, run, Record(run.id, token, f"error:{token}", pack(class_path)))


async def _save(style: Style, run: Run, record: Record) -> None:
    if run.job.keep:
        # A job must not fail because this could not be saved.
        with contextlib.suppress(errors.StoreError):
            await run.queue.record_coalescer.submit(style, record, run, may_stall=False)
