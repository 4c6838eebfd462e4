"""Reading a stored flow by following its links."""

from __future__ import annotations

from collections import Counter
from collections.abc import AsyncGenerator, Iterator, Sequence
from graphlib import TopologicalSorter
from typing import NamedTuple

from echomq import model
from echomq.model import Job, Side, State, Verdict
from echomq.queue import Bus
from echomq.queue.batching import chunks
from echomq.queue.watching import Key, by_queue
from echomq.styles import Style

Jobs = dict[Key, Job | None]

_LONG_PAGES = 32  # How many pages one read takes of a job that has many.


class Flow(NamedTuple):
    """A job and all that it depends on. Each job's key is its queue's name and its id."""

    jobs: Jobs
    """The jobs, starting with the last one of the flow. One that is no longer stored is None."""
    parents: dict[Key, list[Key]]
    """For each job, the jobs that it depends on directly."""

    @property
    def counts(self) -> dict[State | None, int]:
        """How many of the jobs are in each state. None counts those that are no longer stored."""
        states = Counter(job.state if job else None for job in self.jobs.values())
        return {**dict.fromkeys(State, 0), **states}


async def read_links(
    style: Style, bus: Bus, queue: str, jobs: Sequence[Job], side: Side
) -> dict[str, list[Key]]:
    """The parents or dependants of some jobs of one queue, by id."""
    links: dict[str, list[Key]] = {job.id: [] for job in jobs}
    names = [
        (job.id, side, number)
        for job in jobs
        for number in range(job.parents if side is Side.PARENTS else job.dependants)
    ]
    for start in range(0, len(names), _LONG_PAGES):
        chunk = names[start : start + _LONG_PAGES]
        pages = await bus.backend.send(style, queue, model.Links(chunk))
        for (id, *_), page in zip(chunk, pages, strict=True):
            links[id] += [(page.queue, linked) for linked in page.ids] if page else []
    return links


async def iter_jobs(
    style: Style, bus: Bus, keys: Sequence[Key], *, payloads: bool, results: bool
) -> AsyncGenerator[tuple[int, Job | None]]:
    """Each job with its position. Only a page of them is in memory at a time."""
    for queue, wanted in by_queue((queue, n) for n, (queue, _) in enumerate(keys)).items():
        ids, left = [keys[position][1] for position in wanted], iter(wanted)
        async for job in bus.queue(queue).fetch(style, ids, payloads=payloads, results=results):
            yield next(left), job


async def read_jobs(style: Style, bus: Bus, keys: list[Key], *, results: bool) -> Jobs:
    found = iter_jobs(style, bus, keys, payloads=False, results=results)
    return {keys[position]: job async for position, job in found}


async def _read_parents(style: Style, bus: Bus, jobs: Jobs) -> dict[Key, list[Key]]:
    found: dict[Key, list[Key]] = {}
    for name, ids in by_queue(jobs).items():
        linked = [job for id in ids if (job := jobs[name, id]) and job.parents]
        links = await read_links(style, bus, name, linked, Side.PARENTS)
        found.update(((name, id), parents) for id, parents in links.items())
    return found


async def read_flow(style: Style, bus: Bus, queue: str, id: str) -> Flow:
    """A job and all that it depends on."""
    flow, level = Flow({}, {}), [(queue, id)]
    while level:
        jobs = await read_jobs(style, bus, level, results=False)
        flow.jobs.update(jobs)
        flow.parents.update(await _read_parents(style, bus, jobs))
        found = (parent for key in jobs for parent in flow.parents.get(key, ()))
        level = [key for key in dict.fromkeys(found) if key not in flow.jobs]
    return flow


async def cancel_flow(style: Style, bus: Bus, queue: str, id: str) -> int:
    """Gives how many jobs it was in time for."""
    flow, cancelled = await read_flow(style, bus, queue, id), 0
    for layer in _from_the_end(flow):
        for name, ids in by_queue(layer).items():
            for chunk in chunks(ids):
                reply = await bus.queue(name).send_and_relay(style, model.Cancel(chunk))
                cancelled += len(chunk) - reply.verdicts.count(Verdict.GONE)
    return cancelled


async def parents_of(style: Style, bus: Bus, keys: list[Key]) -> dict[Key, list[Key]]:
    """What each of some jobs depends on directly, if on anything."""
    return await _read_parents(style, bus, await read_jobs(style, bus, keys, results=False))


async def dependants_first(style: Style, bus: Bus, keys: list[Key]) -> list[list[Key]]:
    """Some jobs in layers, each before those of them that it depends on."""
    jobs = await read_jobs(style, bus, keys, results=False)
    layers = _from_the_end(Flow(jobs, await _read_parents(style, bus, jobs)))
    return [[key for key in layer if key in jobs] for layer in layers]


def _from_the_end(flow: Flow) -> Iterator[Sequence[Key]]:
    """Dependants first, as one that allows failures would start if its parents ended before it."""
    order: TopologicalSorter[Key] = TopologicalSorter(dict.fromkeys(flow.jobs, ()))
    for key, parents in flow.parents.items():
        for parent in parents:
            order.add(parent, key)
    order.prepare()
    while layer := order.get_ready():
        yield layer
        order.done(*layer)
