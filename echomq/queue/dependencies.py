"""The states of the jobs that one job depends on, in bounded reads however large its flow is.

Links are cheap to read and rows are not. So the rows of a small flow are all read, and the ids of
a wide one are matched against the ids that its queues list as unfinished.
"""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import filterfalse, islice

from echomq import model
from echomq.backends.base import REGISTRY, Backend, Queues
from echomq.ids import is_from_outbox, is_valid, node_of
from echomq.model import Job, Side, State
from echomq.model.job import FINISHED
from echomq.model.lifecycle import cause_text
from echomq.model.tuning import BATCH
from echomq.queue.batching import chunks
from echomq.queue.watching import Key, by_queue
from echomq.styles import Style

Ids = dict[str, None]  # A set that keeps its order.

# What one reading takes at most.
MAX_ROWS = 600
MAX_PAGES = 640  # Of up to 200 links each.
MAX_LEVELS = 200
_LISTED = 20_000  # Ids of unfinished jobs, over all the queues and states of a wide level.
_SAMPLED = 100  # Rows of a wide level that are read as they were listed, and as many that were not.

_PAGES_AT_ONCE = 32
UNNAMED_CAUSE = "a job that it depends on did not complete"
URGENCY = (
    *(State.DEAD, State.CANCELLED, None, State.ACTIVE),
    *(State.PENDING, State.SCHEDULED, State.BLOCKED, State.COMPLETED),
)


class LinkReader:
    """Reads rows and links across queues, until its allowance of each is spent."""

    def __init__(self, style: Style, backend: Backend) -> None:
        self.style, self.backend = style, backend
        self.rows_left, self.pages_left = MAX_ROWS, MAX_PAGES
        self.is_whole = True  # No page was left out.

    async def rows(self, keys: Iterable[Key]) -> dict[Key, Job | None]:
        found: dict[Key, Job | None] = {}
        for queue, ids in by_queue(islice(keys, self.rows_left)).items():
            for chunk in chunks(ids):
                jobs = await self.backend.send(self.style, queue, model.Get(chunk, False, False))
                found.update(zip(((queue, id) for id in chunk), jobs, strict=True))
        self.rows_left -= len(found)
        return found

    async def pages(self, jobs: dict[Key, Job], side: Side) -> list[tuple[Key, model.Page]]:
        """Each with the job that it belongs to."""
        counts = {k: j.parents if side is Side.PARENTS else j.dependants for k, j in jobs.items()}
        names = ((queue, (id, side, n)) for (queue, id), c in counts.items() for n in range(c))
        wanted, found = [*islice(names, self.pages_left)], []
        self.pages_left -= len(wanted)
        self.is_whole &= len(wanted) == sum(counts.values())
        for queue, own in by_queue(wanted).items():
            for start in range(0, len(own), _PAGES_AT_ONCE):
                chunk = own[start : start + _PAGES_AT_ONCE]
                pages = await self.backend.send(self.style, queue, model.Links(chunk))
                found += [((queue, n[0]), p) for n, p in zip(chunk, pages, strict=True) if p]
        return found


@dataclass
class Dependencies:
    """All that a job depends on, directly or not, as far as that was read."""

    root: Key
    rows: dict[Key, Job | None] = field(default_factory=dict)  # With the root's.
    states: dict[Key, State | None] = field(default_factory=dict)  # None: no longer stored.
    dependant: dict[Key, Key] = field(default_factory=dict)  # For each row, one that needs it.
    ids: dict[str, Ids] = field(default_factory=dict)  # By queue.
    inferred: Counter[State] = field(default_factory=Counter)  # From a dependant's counters.
    followed: set[Key] = field(default_factory=set)  # Those whose links were read.
    is_whole: bool = True

    @property
    def total(self) -> int:
        return sum(map(len, self.ids.values()))

    def is_needed(self, key: Key) -> bool:
        """Whether the way in which it ended keeps its dependant from running."""
        dependant = self.rows.get(self.dependant[key])
        return bool(dependant and dependant.stranded)

    def holders(self) -> Iterator[tuple[Key, Job | None]]:
        """The jobs that hold the others up, and that are not merely held up themselves."""
        for key, job in self.rows.items():
            if key == self.root or (job and job.state is State.COMPLETED):
                continue
            if job and (job.stranded or (job.state is State.BLOCKED and not job.signals)):
                holds = key not in self.followed
            elif job is None or job.state in FINISHED:
                holds = self.is_needed(key) and (job is not None or self._misses_one(key))
            else:
                holds = True
            if holds:
                yield key, job

    def _misses_one(self, key: Key) -> bool:
        """A job that is gone may have completed. If so, its dependant has other causes."""
        dependant = self.rows[self.dependant[key]]
        assert dependant
        siblings = (self.states[k] for k, d in self.dependant.items() if d == self.dependant[key])
        known = sum(state in (State.DEAD, State.CANCELLED) for state in siblings)
        return key[1] in (dependant.cause or "") or dependant.broken > known

    @property
    def cause(self) -> str:
        """What the root is dead of. The stored cause is preferred while it holds."""
        root = self.rows[self.root]
        stored = (root and root.last_error) or ""
        broken = [(k, job) for k, job in self.holders() if job is None or job.state in FINISHED]
        named = [key for key in self.rows if key[1] in named_in(stored)]
        broken.sort(key=lambda pair: pair[0] not in named)
        for (_, id), job in broken:
            if job is None:
                return stored if id in stored else f"dependency {id} was removed"
            if not job.stranded:
                return cause_text(job, job.state)
        return UNNAMED_CAUSE if named else stored


def named_in(cause: str | None) -> list[str]:
    """The id, if there is one, in what a job died of."""
    return [*filter(is_valid, re.findall(r"^dependency (JOB\w{11}) ", cause or ""))]


async def current_causes(style: Style, backend: Backend, ids: Iterable[str]) -> dict[str, str]:
    """By the id in a stored cause, what its dependants are dead of now, if it is still stored.

    It is for lists, which cannot search each job's flow: a cause that was replayed is left unnamed.
    """
    if not (named := {*ids}):
        return {}
    queues = {n: name for name, n in (await backend.send(style, REGISTRY, Queues())).items()}
    reader = LinkReader(style, backend)
    keys = [(queues[node_of(id)], id) for id in named if node_of(id) in queues]
    keys += [(name, id) for id in named if is_from_outbox(id) for name in queues.values()]
    reader.rows_left = len(keys)
    rows = await reader.rows(dict.fromkeys(keys))
    return {
        id: cause_text(job, job.state)
        if job.state in (State.DEAD, State.CANCELLED) and not job.stranded
        else UNNAMED_CAUSE
        for (_, id), job in rows.items()
        if job
    }


async def read_cause(style: Style, backend: Backend, queue: str, job: Job) -> str:
    """Of a job that died of a dependency. Most often, the stored cause is near and still holds."""
    named = named_in(job.last_error)
    for first in await backend.send(style, queue, model.Get(named, False, False)):
        if first and first.state is State.DEAD and not first.stranded:
            return cause_text(first, first.state)
    return (await read_dependencies(style, backend, queue, job)).cause


async def read_dependencies(style: Style, backend: Backend, queue: str, job: Job) -> Dependencies:
    reader, found = LinkReader(style, backend), Dependencies((queue, job.id))
    found.rows[found.root] = job
    level = {found.root: job}
    for _ in range(MAX_LEVELS):
        if not (level and reader.pages_left):
            break
        pages = await reader.pages(level, Side.PARENTS)
        found.followed.update(owner for owner, _ in pages)
        new: dict[str, Ids] = {}
        for _, page in pages:
            new.setdefault(page.queue, {}).update(dict.fromkeys(page.ids))
        for name, ids in new.items():
            if name in found.ids:
                new[name] = dict.fromkeys(filterfalse(found.ids[name].__contains__, ids))
                found.ids[name] |= new[name]
            else:
                found.ids[name] = ids
        if sum(map(len, new.values())) <= reader.rows_left:
            rows = await reader.rows((name, id) for name in new for id in new[name])
        else:
            rows = await _read_wide(reader, found, level, new, [page for _, page in pages])
        wanted = {name: {*ids} for name, ids in by_queue(rows).items()}
        for owner, page in pages:  # The most urgent owners come first.
            for id in wanted.get(page.queue, set()).intersection(page.ids):
                found.dependant.setdefault((page.queue, id), owner)
        found.rows |= rows
        found.states |= {key: row.state if row else None for key, row in rows.items()}
        linked = [(key, row) for key, row in rows.items() if row and row.parents]
        level = dict(sorted(linked, key=lambda pair: URGENCY.index(pair[1].state)))
    found.is_whole = reader.is_whole and not level
    return found


async def _read_wide(
    reader: LinkReader,
    found: Dependencies,
    owners: dict[Key, Job],
    new: dict[str, Ids],
    pages: Sequence[model.Page],
) -> dict[Key, Job | None]:
    """Note the states that the queues list, and give the rows that are likeliest to matter."""
    limit = min(max(_LISTED // (5 * len(new)), BATCH // 4), 8 * BATCH)
    listed: dict[State | None, list[Key]] = {state: [] for state in URGENCY}
    cut: set[State] = set()
    for queue, ids in new.items():
        unfinished = await reader.backend.send(reader.style, queue, model.Unfinished(limit))
        for state, some in unfinished.items():
            listed[state] += [(queue, id) for id in some if id in ids]
            cut |= {state} if len(some) == limit else set()
    states = {key: state for state, keys in listed.items() for key in keys}
    # The stored cause, and both ends of each queue's jobs: one of them may be paused.
    named = {id for job in owners.values() for id in named_in(job.cause)}
    wanted = [(queue, id) for queue, ids in new.items() for id in named if id in ids]
    wanted += {page.queue: (page.queue, page.ids[-1]) for page in pages}.values()
    for keys in listed.values():
        share = max(_SAMPLED // (2 * len(new)), 1)
        wanted += [(queue, id) for queue, ids in by_queue(keys).items() for id in ids[:share]]
    wanted += [(page.queue, page.ids[0]) for page in pages[:: len(pages) // _SAMPLED + 1]]
    rows = await reader.rows(key for key in dict.fromkeys(wanted) if key[1] in new[key[0]])
    states |= {key: row.state if row else None for key, row in rows.items()}
    found.states |= states
    unread = sum(map(len, new.values())) - len(states)
    if reader.is_whole:
        counts = _infer([*owners.values()], Counter(states.values()), unread, cut)
        # Counters that share a job count it twice, so they can only tell that all is done.
        is_shared = sum(len(page.ids) for page in pages) > unread + len(states)
        if not is_shared or counts[State.COMPLETED] == unread:
            found.inferred += counts
    # Jobs that were not read may have dependencies of their own.
    reader.is_whole &= not any(row and row.parents for row in rows.values())
    return rows


def _infer(
    owners: Sequence[Job], seen: Counter[State | None], unread: int, cut: set[State]
) -> Counter[State]:
    """What the owners' counters say of the jobs that were not read. `cut` lists were too long."""
    if any(job.tolerant and not job.hears for job in owners):  # It has forgotten its failures.
        return Counter()
    live = sum(job.waiting for job in owners)
    live -= sum(count for state, count in seen.items() if state and state not in FINISHED)
    broken = sum(job.broken for job in owners) - seen[State.DEAD] - seen[State.CANCELLED]
    live, broken = min(max(live, 0), unread) if cut - FINISHED else 0, max(broken, 0)
    counts = Counter({State.COMPLETED: max(unread - live - broken, 0)})
    if len(cut - FINISHED) == 1:
        counts[next(iter(cut - FINISHED))] = live
    return counts
