"""A job's flow: what holds it up, the jobs that it depends on, and those that depend on it."""

from __future__ import annotations

import graphlib
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import chain, filterfalse, islice, repeat

from echomq import ids, model
from echomq.inspection.indexes import with_payloads
from echomq.inspection.previews import task_of
from echomq.inspection.walk import SCAN_BYTES
from echomq.model import Job, Side, State
from echomq.model.job import FINISHED
from echomq.model.tuning import BATCH
from echomq.queue import Bus, Queue, Reason, validation
from echomq.queue.batching import chunks
from echomq.queue.dependencies import (
    UNNAMED_CAUSE,
    URGENCY,
    Dependencies,
    LinkReader,
    read_dependencies,
)
from echomq.queue.reasons import ABSENT, reasons_for
from echomq.queue.watching import Key, by_queue
from echomq.styles import BLOCKING, block
from echomq.tasks.flow_graph import read_links
from echomq.wording import many

__all__ = [
    "Dependants",
    "Dependency",
    "FlowGraph",
    "FlowNode",
    "FlowStatus",
    "dependants_of",
    "flow_graph",
    "flow_status",
]

_LEAST_PAGES = 8  # Of one job's links. A page is for one queue, so it may be far from full.
PAGE = 25
_HOLDERS = 5
_DEPENDANT_ROWS, _DEPENDANT_PAGES, _DEPENDANT_LEVELS = 400, 200, 50
# Reasons that need a person come before those that pass by themselves.
_WORST_FIRST = (
    *("dead", "cancelled", "absent", "lease-expired", "queue-paused", "group-paused"),
    *("no-worker", "signal", "server-full", "queue-full", "queue-held", "group-held", "scheduled"),
)


@dataclass(frozen=True)
class Dependency:
    id: str
    queue: str
    task: str | None
    state: State | None  # None if it is no longer stored.
    why: Reason


@dataclass(frozen=True)
class FlowStatus:
    """Of the jobs that one job depends on, directly or not."""

    total: int
    whole: bool  # If not, there are more, further away than was read.
    counts: dict[str, int]  # By state, "gone" or "unread". Only those that there are.
    cause: str | None  # If the job died of one of them.
    holding: list[Dependency]  # The first few that hold it up, the worst first.
    jobs: list[Dependency]  # One page of them all, the unfinished first.
    offset: int
    cursor: int | None  # The offset of the next page.
    paths: list[Key]  # The jobs that hold it up, each with those that lie between.


def flow_status(
    bus: Bus, queue: str, id: str, *, offset: int = 0, limit: int = PAGE
) -> FlowStatus | None:
    """None if the job depends on no other. It reads a bounded part of a flow of any size."""
    [job] = bus.backend.run(queue, model.Get([ids.validate(id)], False, False))
    if not (job and job.parents):
        return None
    end = validation.whole("offset", offset, 0) + validation.whole("limit", limit, 1)
    found = block(read_dependencies(BLOCKING, bus.backend, queue, job))
    holders = dict(found.holders()) if job.stranded or job.state is State.BLOCKED else {}
    reasons = _reasons(bus, holders)
    worst = sorted(holders, key=lambda key: (_rank(reasons[key]), key))
    page = [*islice(_in_order(found, worst), offset, end)]
    shown = _describe(bus, [*dict.fromkeys([*worst[:_HOLDERS], *page])], reasons)
    states = Counter(found.states.values()) + found.inferred
    counts = {state.value if state else "gone": states[state] for state in URGENCY}
    counts["unread"] = found.total - states.total()
    return FlowStatus(
        total=found.total,
        whole=found.is_whole,
        counts={name: count for name, count in counts.items() if count},
        cause=found.cause if job.stranded else None,
        holding=[shown[key] for key in worst[:_HOLDERS]],
        jobs=[shown[key] for key in page],
        offset=offset,
        cursor=end if end < found.total else None,
        paths=[*dict.fromkeys(step for key in worst[:_HOLDERS] for step in _path(found, key))],
    )


def _rank(reason: Reason) -> int:
    return _WORST_FIRST.index(reason.code) if reason.code in _WORST_FIRST else len(_WORST_FIRST)


def _path(found: Dependencies, key: Key) -> Iterator[Key]:
    while key != found.root:
        yield key
        key = found.dependant[key]


def _in_order(found: Dependencies, first: list[Key]) -> Iterator[Key]:
    by_state: dict[State | None, list[Key]] = {state: [] for state in URGENCY}
    known: dict[str, set[str]] = {queue: set() for queue in found.ids}
    for key, state in found.states.items():
        by_state[state].append(key)
        known[key[0]].add(key[1])
    done = by_state.pop(State.COMPLETED) + by_state.pop(None)
    unread = (
        zip(repeat(queue), filterfalse(known[queue].__contains__, ids))
        for queue, ids in found.ids.items()
    )
    rest = filterfalse({*first}.__contains__, chain(*by_state.values(), done))
    return chain(first, rest, *unread)


def _reasons(bus: Bus, jobs: dict[Key, Job | None]) -> dict[Key, Reason]:
    reasons = dict.fromkeys(jobs, ABSENT)
    for queue, rows in by_queue((key[0], job) for key, job in jobs.items() if job).items():
        for chunk in chunks(rows):
            found = block(reasons_for(BLOCKING, bus.backend, queue, chunk))
            reasons.update(zip(((queue, job.id) for job in chunk), found, strict=True))
    return reasons


def _describe(bus: Bus, keys: list[Key], known: dict[Key, Reason]) -> dict[Key, Dependency]:
    jobs: dict[Key, Job | None] = {}
    tasks: dict[Key, str | None] = {}
    for queue, wanted in by_queue(keys).items():
        for id, job in zip(wanted, with_payloads(bus.queue(queue), wanted), strict=True):
            tasks[queue, id] = task_of(job.payload) if job else None
            # The cause that a stranded job has stored may no longer hold.
            error = UNNAMED_CAUSE if job and job.stranded else None
            jobs[queue, id] = job and job._replace(payload=b"", last_error=error or job.last_error)
    reasons = known | _reasons(bus, {key: job for key, job in jobs.items() if key not in known})
    return {
        key: Dependency(key[1], key[0], tasks[key], job.state if job else None, reasons[key])
        for key, job in jobs.items()
    }


@dataclass(frozen=True)
class Dependants:
    """The jobs that can never run if one job is cancelled or removed."""

    count: int
    unread: int  # So many more depend on it, and were not looked at.
    whole: bool
    are_dead: bool  # They died with it, and would come back if it were replayed.
    children: int = 0  # Those of its gathers that have not ended.

    def __bool__(self) -> bool:
        return bool(self.count or self.unread or self.children)

    @property
    def warning(self) -> str:
        """Empty if there are none."""
        own = f"its {many(self.children, 'unfinished child job')} will be cancelled too"
        return ", and ".join(filter(None, [self._deaths(), own if self.children else ""]))

    def _deaths(self) -> str:
        if not (self.count or self.unread):
            return ""
        count, verb = many(self.count, "job"), "depend" + "s" * (self.count == 1)
        if self.are_dead:
            text = f"{count} that died with it will stay dead"
        else:
            text = f"{count} that {verb} on it will die"
        if self.unread:
            return f"{text}, and so may {self.unread:,} more"
        return text if self.whole else f"at least {text}"


def dependants_of(queue: Queue, job: Job) -> Dependants:
    reader, root = LinkReader(BLOCKING, queue.backend), (queue.name, job.id)
    reader.rows_left, reader.pages_left = _DEPENDANT_ROWS, _DEPENDANT_PAGES
    are_dead = job.state is State.DEAD
    level = {root: job} if job.dependants and (are_dead or job.state not in FINISHED) else {}
    seen, count, unread = {root}, 0, 0
    for _ in range(_DEPENDANT_LEVELS):
        pages = block(reader.pages(level, Side.DEPENDANTS))
        keys = {(page.queue, id): None for _, page in pages for id in page.ids}
        rows = block(reader.rows(key for key in keys if key not in seen))
        new = len(keys.keys() - seen)
        if root in level and not reader.is_whole:
            new = job.pins
        unread += max(new - len(rows), 0)
        seen.update(keys)
        level = {key: row for key, row in rows.items() if row and _dies(row, are_dead)}
        count += len(level)
        level = {key: row for key, row in level.items() if row.dependants}
    whole = reader.is_whole and not (level or unread)
    return Dependants(count, unread, whole, are_dead, job.live_children)


def _dies(job: Job, is_dead: bool) -> bool:
    if is_dead:
        return job.stranded
    return job.state is State.BLOCKED and not job.tolerant and job.awaiting is None


@dataclass(frozen=True)
class FlowNode:
    id: str
    queue: str
    task: str | None
    state: State | None  # None if it is no longer stored.
    depth: int  # The longest chain of dependencies that is shown before it.


@dataclass(frozen=True)
class FlowGraph:
    nodes: list[FlowNode]  # By depth, then id.
    edges: list[tuple[str, str]]  # The ids of a job and of one that depends on it.
    truncated: bool


def flow_graph(
    bus: Bus, queue: str, id: str, limit: int = 60, first: Sequence[Key] = ()
) -> FlowGraph:
    """Up to `limit` jobs: the `first`, and those found by following links in both directions."""
    traversal = _Traversal(bus, validation.whole("limit", limit, 1))
    level = [(queue, ids.validate(id)), *first[: limit * 2 // 3]]
    while level:
        linked = [
            key for name, ids in by_queue(level).items() for key in traversal.visit(name, ids)
        ]
        level = [key for key in dict.fromkeys(linked) if key not in traversal.seen]
    return traversal.graph()


class _Traversal:
    def __init__(self, bus: Bus, limit: int) -> None:
        self._bus, self._limit = bus, limit
        self._pages = _LEAST_PAGES + limit // BATCH
        self.seen: dict[Key, tuple[str | None, State | None]] = {}
        self._edges: set[tuple[Key, Key]] = set()
        self._size = 0
        self._truncated = False

    def visit(self, queue: str, ids: list[str]) -> list[Key]:
        """Take in as many jobs as there is room for, and give those that they link to."""
        room = self._limit - len(self.seen) if self._size < SCAN_BYTES else 0
        wanted, jobs = ids[:room], []
        for id, job in zip(wanted, with_payloads(self._bus.queue(queue), wanted), strict=True):
            self.seen[queue, id] = (task_of(job.payload), job.state) if job else (None, None)
            if job:
                jobs.append(self._cut(job))
                self._size += len(job.payload)
            if self._size >= SCAN_BYTES:
                break
        self._truncated |= (queue, ids[-1]) not in self.seen
        return self._follow(queue, jobs, Side.PARENTS) + self._follow(queue, jobs, Side.DEPENDANTS)

    def _cut(self, job: Job) -> Job:
        self._truncated |= max(job.parents, job.dependants) > self._pages
        parents, dependants = min(job.parents, self._pages), min(job.dependants, self._pages)
        return job._replace(payload=b"", parents=parents, dependants=dependants)

    def _follow(self, queue: str, jobs: list[Job], side: Side) -> list[Key]:
        links = block(read_links(BLOCKING, self._bus, queue, jobs, side))
        pairs = [((queue, id), other) for id, others in links.items() for other in others]
        self._edges.update(pairs if side is Side.DEPENDANTS else ((b, a) for a, b in pairs))
        return [other for _, other in pairs]

    def graph(self) -> FlowGraph:
        edges = sorted((a, b) for a, b in self._edges if a in self.seen and b in self.seen)
        parents: dict[Key, list[Key]] = {key: [] for key in self.seen}
        for parent, child in edges:
            parents[child].append(parent)
        depths: dict[Key, int] = {}
        for key in graphlib.TopologicalSorter(parents).static_order():
            depths[key] = max((depths[parent] + 1 for parent in parents[key]), default=0)
        nodes = [FlowNode(key[1], key[0], *self.seen[key], depths[key]) for key in self.seen]
        nodes.sort(key=lambda node: (node.depth, node.id))
        return FlowGraph(nodes, [(a[1], b[1]) for a, b in edges], self._truncated)
