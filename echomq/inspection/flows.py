"""The part of a flow that is nearest to one job, as a graph."""

from __future__ import annotations

import graphlib
from dataclasses import dataclass

from echomq import ids
from echomq.inspection.listing import SCAN_BYTES, with_payloads
from echomq.inspection.previews import task_of
from echomq.model import Job, Side, State
from echomq.model.tuning import BATCH
from echomq.queue import Bus, validation
from echomq.queue.watching import Key, by_queue
from echomq.styles import BLOCKING, block
from echomq.tasks.flow_graph import read_links

_LEAST_PAGES = 8  # Of one job's links. A page is for one queue, so it may be far from full.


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


def flow_graph(bus: Bus, queue: str, id: str, limit: int = 60) -> FlowGraph:
    """Up to `limit` jobs, found by following links in both directions."""
    traversal = _Traversal(bus, validation.whole("limit", limit, 1))
    level = [(queue, ids.validate(id))]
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
