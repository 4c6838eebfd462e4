"""Everything about one job, apart from its flow."""

from __future__ import annotations

from dataclasses import dataclass
from datetime import datetime
from itertools import groupby
from operator import itemgetter
from typing import Any

from echomq import ids, model
from echomq.backends.base import REGISTRY, Queues
from echomq.errors import ResultExpired
from echomq.inspection import previews
from echomq.inspection.actions import is_asleep
from echomq.inspection.flows import Dependants, dependants_of
from echomq.inspection.listing import JobRow
from echomq.inspection.previews import Preview, to_json
from echomq.inspection.timeline import JobRun, attempt_of, runs_of
from echomq.inspection.walk import SCAN_BYTES
from echomq.model import Job, State
from echomq.model.job import FINISHED, moment
from echomq.queue import Bus, Queue, Reason
from echomq.queue.needs import read_needs
from echomq.queue.reasons import reasons_for
from echomq.styles import BLOCKING, block, iterate
from echomq.tasks.codec import PreviewCodec
from echomq.tasks.steps.children import first_children
from echomq.tasks.steps.records import ORDER
from echomq.tasks.streams import LogEntry, read_chunks, read_log
from echomq.wording import many, stamp

__all__ = [
    "Attempt",
    "JobDetail",
    "JobLimiter",
    "Step",
    "StreamPart",
    "find_job",
    "job_detail",
    "json_of",
    "result_of",
]

_STEP = 500
_MAX_HEADERS = 50
_NAMED_CHILDREN = 3
_LAST_CHUNKS, _LAST_BYTES = 2000, 32_000  # How much of a stream's end is shown.


@dataclass(frozen=True)
class Attempt:
    """One that failed or was lost."""

    at: datetime
    token: int
    error: str
    traceback: str
    attempt: int  # As `current().attempt` and the log have it.


@dataclass(frozen=True)
class Step:
    kind: str  # "step", "sleep", "signal", "wait" (a signal's deadline), "gather" or "order".
    name: str
    value: str
    done: bool = True  # False for a sleep, wait or gather that is not known to have ended.


@dataclass(frozen=True)
class StreamPart:
    """Chunks of one attempt: text chunks joined as they are, and other values a line each."""

    attempt: int
    text: str


@dataclass(frozen=True)
class JobLimiter:
    """A named limiter that a job needs."""

    name: str
    key: str | None
    cost: int


@dataclass(frozen=True)
class JobDetail:
    job: JobRow
    why: Reason
    arguments: Preview
    headers: dict[str, str]
    result: Preview | None  # None until it has completed.
    progress: Preview | None
    attempts: int  # How many times it has run.
    timeline: list[JobRun]
    signals: list[str]  # Those that it waits for.
    asleep: bool
    dependants: Dependants
    worker: str | None  # That of its current or latest attempt.
    errors: list[Attempt]  # The last ten, oldest first.
    steps: list[Step]  # Oldest first.
    steps_total: int  # More than are listed if they are huge.
    chunks: int
    stream: list[StreamPart]  # Its end.
    stream_skipped: int  # How many chunks come before that.
    logs: list[LogEntry]
    logs_skipped: int
    unique: str | None
    cost: int
    limiters: list[JobLimiter]
    keep: int
    expires: datetime | None
    in_flow: bool
    now: datetime


def find_job(bus: Bus, id: str, queue: str | None = None) -> Queue | None:
    """The queue that holds a job: the one named, the one that minted the id, or else any."""
    ids.validate(id)
    numbers = bus.backend.run(REGISTRY, Queues()) if queue is None else {bus.queue(queue).name: -1}
    return block(bus.search_queues(BLOCKING, id, numbers))


def job_detail(
    queue: Queue, id: str, *, last_logs: int | None = None, cause: str | None = None
) -> JobDetail | None:
    """With `last_logs`, only so many of the log's entries are read.

    `cause` is that of the job's `FlowStatus`, to spare reading its flow twice.
    """
    job = queue.get(id)
    if job is None:
        return None
    is_known, faults = cause and job.stranded, queue.errors(id)
    job = job._replace(last_error=cause) if is_known else block(queue.with_cause(BLOCKING, job))
    now = queue.backend.run(queue.name, model.Stats()).now
    logs_skipped = max(job.log.length - last_logs, 0) if last_logs else 0
    stream, stream_skipped = _stream(queue, job)
    task, arguments, headers = previews.of_payload(job.payload)
    result = previews.of_value if task else previews.of_bytes
    shown = [pair for pair in headers.items() if not str(pair[0]).startswith("@")][:_MAX_HEADERS]
    return JobDetail(
        job=JobRow.of(queue.name, job),
        why=block(reasons_for(BLOCKING, queue.backend, queue.name, [job]))[0],
        arguments=arguments,
        headers={str(name)[:_STEP]: str(value)[:_STEP] for name, value in shown},
        result=result(job.result) if job.state is State.COMPLETED else None,
        progress=previews.of_value(job.progress) if job.progress else None,
        attempts=job.times_run,
        timeline=runs_of(queue, job, faults),
        signals=job.signals,
        asleep=is_asleep(job),
        dependants=dependants_of(queue, job),
        worker=block(queue.worker_name(BLOCKING, job.last_run)),
        errors=[
            Attempt(moment(f.at), f.token, f.error, f.traceback, attempt_of(job, faults, n))
            for n, f in enumerate(faults)
        ],
        steps=_steps(queue, job, now),
        steps_total=job.records,
        chunks=job.stream.length,
        stream=stream,
        stream_skipped=stream_skipped,
        logs=_logs(queue, job, logs_skipped),
        logs_skipped=logs_skipped,
        unique=job.unique,
        cost=job.cost,
        limiters=[JobLimiter(*need) for need in read_needs(job.needs, job.costs)],
        keep=job.keep,
        expires=moment(job.expires) if job.expires else None,
        in_flow=bool(job.parents or job.dependants),
        now=moment(now),
    )


def result_of(job: Job) -> Any:
    """A completed task's whole result, as plain JSON."""
    return json_of(job.result) if job.result else None


def json_of(packed: bytes) -> Any:
    """A value that a task's codec packed, as plain JSON."""
    try:
        return to_json(PreviewCodec().decode(packed))
    except Exception:  # A raw consumer may complete a task's job with any bytes.
        return to_json(packed)


def _logs(queue: Queue, job: Job, after: int) -> list[LogEntry]:
    try:
        return block(read_log(BLOCKING, queue, job, after))
    except ResultExpired:  # It has just gone.
        return []


def _stream(queue: Queue, job: Job) -> tuple[list[StreamPart], int]:
    """The end of the stream, and how many chunks are left out before it."""
    length, _, size = job.stream
    after = max(length - min(_LAST_CHUNKS, 2 * _LAST_BYTES * length // max(size, 1) + 1), 0)
    try:
        pages = iterate(read_chunks(BLOCKING, queue, job, after, bytes))
        chunks = [chunk for page in pages for chunk in page]
    except ResultExpired:
        return [], length
    shown: list[tuple[int, str]] = []
    room, codec = _LAST_BYTES, PreviewCodec()
    while chunks and room > 0:
        packed, attempt, _ = chunks.pop()
        shown.append((attempt, previews.of_chunk(codec, packed)))
        room -= len(shown[-1][1])
    parts = groupby(reversed(shown), key=itemgetter(0))
    return [StreamPart(n, "".join(t for _, t in texts)) for n, texts in parts], after + len(chunks)


def _steps(queue: Queue, job: Job, now: int) -> list[Step]:
    records: dict[str, bytes] = {}
    size = 0
    while len(records) < job.records and size < SCAN_BYTES:
        page = queue.backend.run(queue.name, model.Records(job.id, len(records)))
        size += sum(len(value) for _, value in page) if page else SCAN_BYTES
        records.update(page)
    now = job.at if job.state in FINISHED else now  # A wait that it never finished stays so.
    return [_step(job, record, records, now) for record in records]


def _step(job: Job, record: str, records: dict[str, bytes], now: int) -> Step:
    (kind, _, name), packed = record.partition(":"), records[record]
    if kind == "gather" and (children := _children(packed)):
        # Without parallel branches, only the last gather can be under way.
        last = [each for each in records if each.startswith("gather:")][-1]
        is_past = record != last and ORDER not in records
        return Step(kind, name, children, is_past or not (job.waiting or job.stranded))
    value = previews.of_value(packed, _STEP)
    if kind == "wait" and records.get(f"signal:{name}"):
        return Step(kind, name, "the signal came in time")
    if kind in ("sleep", "wait") and isinstance(value.data, int):
        return Step(kind, name, f"until {stamp(moment(value.data))}", value.data <= now)
    return Step(kind, name, "timed out" if kind == "signal" and not packed else value.text)


def _children(packed: bytes) -> str | None:
    try:
        count, first = first_children(packed, _NAMED_CHILDREN)
        named = ", ".join([id for _, id in first] + ["…"] * (count > len(first)))
    except Exception:  # Anyone may store any bytes under any name.
        return None
    return f"{many(count, 'job')}: {named}" if count else "no jobs"
