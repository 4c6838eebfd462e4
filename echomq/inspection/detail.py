"""Everything about one job."""

from __future__ import annotations

from dataclasses import dataclass
from datetime import datetime
from typing import Any

from echomq import ids, model
from echomq.errors import InvalidInput
from echomq.inspection import previews
from echomq.inspection.listing import SCAN_BYTES, JobRow
from echomq.inspection.previews import Preview, to_json
from echomq.model import Job, State
from echomq.model.job import moment
from echomq.queue import Bus, Queue, Reason
from echomq.tasks.codec import PreviewCodec
from echomq.wording import stamp

_STEP = 500
_MAX_HEADERS = 50


@dataclass(frozen=True)
class Attempt:
    """One that failed or was lost."""

    at: datetime
    token: int
    error: str
    traceback: str


@dataclass(frozen=True)
class Step:
    kind: str  # "step", "sleep", "signal", "wait" (a signal's deadline), "gather" or "order".
    name: str
    value: str


@dataclass(frozen=True)
class JobDetail:
    job: JobRow
    why: Reason
    arguments: Preview
    headers: dict[str, str]
    result: Preview | None  # None until it has completed.
    progress: Preview | None
    attempts: int  # Every claim, also those that only snoozed or waited.
    errors: list[Attempt]  # The last ten, oldest first.
    steps: list[Step]  # Oldest first.
    steps_total: int  # More than are listed if they are huge.
    unique: str | None
    cost: int
    keep: int
    expires: datetime | None
    in_flow: bool
    now: datetime


def find_job(bus: Bus, id: str, queue: str | None = None) -> Queue | None:
    """The queue that holds a job: the one named, the one that minted the id, or else any."""

    def holds(name: str) -> bool:
        command = model.Get([ids.validate(id)], payloads=False, results=False)
        return bus.backend.run(bus.queue(name).name, command)[0] is not None

    likely = bus.queue_of(id) if queue is None else bus.queue(queue)
    if likely and holds(likely.name):
        return likely
    names = [*filter(holds, bus.queue_names())] if queue is None else []
    if len(names) > 1:
        raise InvalidInput(f"{id} is on several queues; name one of {', '.join(names)}")
    return bus.queue(names[0]) if names else None


def job_detail(queue: Queue, id: str) -> JobDetail | None:
    job = queue.get(id)
    if job is None:
        return None
    task, arguments, headers = previews.of_payload(job.payload)
    result = previews.of_value if task else previews.of_bytes
    shown = [pair for pair in headers.items() if not str(pair[0]).startswith("@")][:_MAX_HEADERS]
    return JobDetail(
        job=JobRow.of(queue.name, job),
        why=queue.why(id),
        arguments=arguments,
        headers={str(name)[:_STEP]: str(value)[:_STEP] for name, value in shown},
        result=result(job.result) if job.state is State.COMPLETED else None,
        progress=previews.of_value(job.progress) if job.progress else None,
        attempts=job.attempts,
        errors=[Attempt(moment(at), *rest) for at, *rest in queue.errors(id)],  # type: ignore[arg-type]
        steps=_steps(queue, job),
        steps_total=job.records,
        unique=job.unique,
        cost=job.cost,
        keep=job.keep,
        expires=moment(job.expires) if job.expires else None,
        in_flow=bool(job.parents or job.dependants),
        now=moment(queue.backend.run(queue.name, model.Stats()).now),
    )


def result_of(job: Job) -> Any:
    """A completed task's whole result, as plain JSON."""
    return to_json(PreviewCodec().decode(job.result)) if job.result else None


def _steps(queue: Queue, job: Job) -> list[Step]:
    steps: list[Step] = []
    size = 0
    while len(steps) < job.records and size < SCAN_BYTES:
        page = queue.backend.run(queue.name, model.Records(job.id, len(steps)))
        size += sum(len(value) for _, value in page) if page else SCAN_BYTES
        steps += (_step(*record) for record in page)
    return steps


def _step(record: str, packed: bytes) -> Step:
    kind, _, name = record.partition(":")
    value = previews.of_value(packed, _STEP)
    if kind in ("sleep", "wait") and isinstance(value.data, int):
        return Step(kind, name, f"until {stamp(moment(value.data))}")
    return Step(kind, name, "timed out" if kind == "signal" and not packed else value.text)
