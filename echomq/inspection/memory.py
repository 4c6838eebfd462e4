"""What a server's memory goes to, estimated from a sample of each queue's jobs.

The costs below were measured on Valkey 8.0 and Redis 7.0, with jemalloc.
"""

from __future__ import annotations

from collections import Counter
from dataclasses import dataclass
from typing import TYPE_CHECKING, cast

import msgpack
from msgspec import structs

from echomq import model
from echomq.backends.base import Outcomes
from echomq.backends.memory import Broker
from echomq.backends.valkey.rows import INLINE, info_number, read_info
from echomq.errors import Misconfigured
from echomq.model import Job, SizedJob, State
from echomq.model.job import FINISHED, KEPT
from echomq.model.lifecycle import weight_of
from echomq.model.tags import weight_of_tags
from echomq.model.tuning import FAULT_WEIGHT, MAX_FAULTS, PAGE_WEIGHT, SAMPLED_JOBS
from echomq.queue import Bus, Queue
from echomq.styles import BLOCKING, block
from echomq.wording import size

if TYPE_CHECKING:
    from echomq.backends.valkey.connector import Connector

__all__ = ["QueueMemory", "ServerMemory", "queue_memory", "server_memory"]

PARTS = ("waiting", "kept", "dead", "steps", "streams", "charts")

_FIELD = 64  # A field of a hash, with a short name and without its value.
_MEMBER = 116  # A short member of a sorted set.
_HEAD = 21  # Of a row.
_LINK = 15
_GROUP = 400 + _MEMBER
_SCHEDULE = 500
_SAMPLED_FIELDS = 10_000
_OPTIONAL = Job.__struct_fields__[-len(Job.__struct_defaults__) :]


@dataclass(frozen=True)
class QueueMemory:
    """Estimated bytes. Each job's figure covers its payload, result, tags and errors."""

    waiting: int  # Jobs that have not ended, with their groups and schedules.
    kept: int  # Completed and cancelled jobs.
    dead: int
    steps: int  # What the steps and signals of all those jobs have saved.
    streams: int  # Their chunks and stored logs.
    charts: int  # The samples of the totals, and each task's recent counts and timings.
    measured: bool  # If not, there was no `MEMORY USAGE` to catch large jobs that are rare.

    @property
    def total(self) -> int:
        return self.waiting + self.kept + self.dead + self.steps + self.streams + self.charts

    def __str__(self) -> str:
        """The parts that are not empty, the largest first."""
        parts = {
            "waiting jobs": self.waiting,
            "kept outcomes": self.kept,
            "dead jobs": self.dead,
            "steps": self.steps,
            "streams and logs": self.streams,
            "charts": self.charts,
        }
        names = sorted(filter(parts.get, parts), key=parts.__getitem__, reverse=True)
        return ", ".join(f"{name} {size(parts[name])}" for name in names)


@dataclass(frozen=True)
class ServerMemory:
    """One server, or one node of a cluster. A figure that it does not give is None."""

    name: str
    used: int | None
    limit: int | None  # Its `maxmemory`.
    other: int | None  # What is used but not by these queues: the server's own, and other keys.
    budget: int  # For the kept outcomes of the queues that have no cap of their own.
    budget_used: int
    queues: dict[str, QueueMemory]

    def __str__(self) -> str:
        ours = f"about {size(sum(queue.total for queue in self.queues.values()))} in queues"
        if not all(queue.measured for queue in self.queues.values()):
            ours += " (with no MEMORY USAGE, rare large jobs may be missed)"
        if self.other is None:
            return f"{ours}; the server does not say how much it uses"
        return f"{ours}, and {size(self.other)} for the server itself and other keys"

    def describe_budget(self) -> str:
        return f"kept outcomes take {size(self.budget_used)} of their budget of {size(self.budget)}"


def _string(length: int) -> int:
    """With its header, in the allocator's next size. Those are four to each doubling."""
    length += 4 if length < 256 else 6
    step = max(1 << max(length.bit_length() - 3, 0), 8 if length <= 64 else 16)
    return -(-length // step) * step


def _extras_size(job: Job) -> int:
    values = structs.astuple(job)[-len(_OPTIONAL) :]
    fields = zip(_OPTIONAL, values, Job.__struct_defaults__, strict=True)
    extras = {name: value for name, value, default in fields if value != default}
    return len(msgpack.packb(extras)) if extras else 0


def _row_size(sized: SizedJob) -> int:
    """The bytes of a job's row, and of its entries in the indexes."""
    job, *bodies = sized
    row = _HEAD + _extras_size(job) + sum(n if n <= INLINE else 20 for n in bodies)
    total = _FIELD + _string(row) + _MEMBER + bool(job.expires) * _MEMBER
    if job.unique and job.state not in FINISHED:
        total += _FIELD + len(job.unique) + 16
    if job.group and job.state is State.PENDING:
        total += len(job.group) + 8 + bool(job.priority) * (_MEMBER + len(job.group) + 8)
    return total + len(job.needs) * (job.state is State.PENDING)


def _entries_weight(job: Job) -> int:
    return sum(extent.size + extent.pages * PAGE_WEIGHT for extent in (job.stream, job.log))


def _data_sizes(sized: SizedJob) -> tuple[int, int]:
    """The bytes of a job's large bodies, links, tags and faults, and those of its steps."""
    job, *bodies = sized
    total = sum(_FIELD + _string(length) for length in bodies if length > INLINE)
    total += (job.parents + job.dependants) * (_FIELD + 24) + (job.waiting + job.pins) * _LINK
    weight = job.weight - _entries_weight(job) - weight_of_tags(job.tags)
    weight = max(weight - len(job.last_error or "") * bool(job.faults), 0)  # Less the row's.
    total += sum(_MEMBER + len(name) + len(value) for name, value in job.tags)
    if not job.records:
        return total + weight, 0
    # The weight is of both faults and records, so the faults are taken to be ordinary ones.
    faults = min(weight, min(job.faults, MAX_FAULTS) * 2 * FAULT_WEIGHT)
    record = 2 * _FIELD + 32 + _string((weight - faults) // job.records)
    return total + faults, job.records * record


def queue_memory(queue: Queue) -> QueueMemory:
    """It reads a bounded sample of the jobs in each state, and none of their large bodies."""
    samples = queue.backend.run(queue.name, model.Sizes())
    measured = _usage(queue, ("data", "sharers", "tags"), _SAMPLED_FIELDS)
    stats = queue.backend.run(queue.name, model.Stats())
    rows = Counter(waiting=stats.groups * _GROUP + stats.schedules * _SCHEDULE)
    rows["charts"] = _usage(queue, ("history", "returns", "tasks"), SAMPLED_JOBS) or 0
    rows["waiting"] += _usage(queue, ("subqueues", "wait_lists"), SAMPLED_JOBS) or 0
    # The queue counts the weight of its outcomes, which makes up for large ones that were missed.
    data = Counter(kept=stats.kept)
    unsure: Counter[str] = Counter()  # The bytes that stand for jobs which were not read.
    for state, (count, jobs) in samples.items():
        part = "kept" if state in KEPT else "dead" if state is State.DEAD else "waiting"
        for sized in jobs:
            sizes = _row_size(sized), *_data_sizes(sized), weight_of(sized.job) + sum(sized[1:])
            row, rest, steps, weight = (length * count // len(jobs) for length in sizes)
            streams = _entries_weight(sized.job) * count // len(jobs)
            rows[part] += row
            data["streams"] += streams
            data.update(
                {part: rest - weight * (state in KEPT and not sized.job.pins), "steps": steps}
            )
            if count > len(jobs) and state not in KEPT:
                unsure.update({part: row + rest, "steps": steps, "streams": streams})
    # Only the data hash holds anything large, so its size corrects those.
    error = 0 if measured is None else measured - data.total()
    data.update({part: error * n // unsure.total() for part, n in unsure.items()})
    parts = {part: rows[part] + max(data[part], 0) for part in PARTS}
    return QueueMemory(**parts, measured=measured is not None)


def _usage(queue: Queue, keys: tuple[str, ...], samples: int) -> int | None:
    """The server's own figure for some of the queue's keys."""
    if isinstance(queue.backend, Broker):
        return None
    connector, total = cast("Connector", queue.backend), 0
    for name in keys:
        command = "MEMORY", "USAGE", connector.target.key(queue.name, name), "SAMPLES", samples
        try:
            total += block(connector.call(BLOCKING, queue.name, *command)) or 0
        except Misconfigured:  # The host has no such command, or the user may not use it.
            return None
    return total


def server_memory(bus: Bus) -> list[ServerMemory]:
    """Each server that holds a queue, with all of its queues. The bus must be on a server."""
    connector = cast("Connector", bus.backend)
    servers: dict[str, list[str]] = {}
    for name in bus.queue_names():
        server = str(connector.target)
        if connector.target.kind == "cluster":
            server = f"node {_info(connector, name, 'server').get('run_id', '')[:8]}"
        servers.setdefault(server, []).append(name)
    found = []
    for server, names in servers.items():
        queues = {name: queue_memory(bus.queue(name)) for name in names}
        info = _info(connector, names[0], "memory")
        used, limit = (info_number(info, field) or None for field in ("used_memory", "maxmemory"))
        ours = sum(queue.total for queue in queues.values())
        # The estimate may be too high, but the server takes no less than it did when empty.
        other = used and max(used - ours, info_number(info, "used_memory_startup"))
        budget, kept, _ = connector.run(names[0], Outcomes(names))
        found.append(ServerMemory(server, used, limit, other, budget, sum(kept.values()), queues))
    return found


def _info(connector: Connector, queue: str, section: str) -> dict[str, str]:
    try:
        return read_info(block(connector.call(BLOCKING, queue, "INFO", section)))
    except Misconfigured:
        return {}
