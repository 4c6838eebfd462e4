"""Finding jobs in any state and queue, and cancelling or replaying all that were found.

A tag's jobs are indexed in id order, so they are read a page at a time, newest first. No index has
all jobs in that order, as it would cost every job a write. So a search with no tag scans the
queue, keeps the ids that match, and sorts those.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import AsyncGenerator, Iterable, Mapping
from dataclasses import replace
from datetime import datetime
from typing import Any, Self, TypedDict

from echomq import model
from echomq.errors import InvalidInput
from echomq.model import State
from echomq.model.search import Brief
from echomq.queue import Queue, validation
from echomq.styles import ASYNCIO, BLOCKING, Style, block, twins
from echomq.tasks import envelope
from echomq.tasks.bulk import Action, Match, change
from echomq.tasks.filters import ABOVE_ALL, MAX_TEXT, Filter, first_id_at
from echomq.tasks.handle import Client, Handle
from echomq.tasks.options import check_names
from echomq.tasks.task import Task


class Criteria(TypedDict, total=False):
    """What `App.find` searches by. A job must fit all that are given and are not None."""

    tags: Mapping[str, object] | None
    """The job has all these tags. Tags are indexed; a search without them scans the queues."""
    text: str | None
    """The job's arguments contain this text."""
    task: Task[Any, Any, Any] | str | None
    """The job's task, or its name, or the end of its name after a dot."""
    state: State | str | None
    """The job's state, such as "dead"."""
    since: datetime | None
    """The job was enqueued at this time or later."""
    until: datetime | None
    """The job was enqueued before this time."""
    queue: str | Iterable[str] | None
    """The queue or queues to search. The default is all of them."""


def _first_id_at(name: str, time: datetime) -> str:
    return first_id_at(validation.instant(name, time))


class _Query:
    """Checked criteria."""

    def __init__(self, criteria: Criteria, task_filter: Filter | None) -> None:
        check_names(criteria, Criteria, "a search")
        given: dict[str, Any] = {k: v for k, v in criteria.items() if v is not None}
        self.tags = validation.tags(given.get("tags", {}))
        # An empty mapping or an unset variable must not choose every job.
        if "tags" in given and len(self.tags) < max(len(given["tags"]), 1):
            raise InvalidInput("a search's tags cannot be empty, or have None for a value")
        self.state = validation.state(given["state"]) if "state" in given else None
        self.least = _first_id_at("since", given["since"]) if "since" in given else ""
        self.below = _first_id_at("until", given["until"]) if "until" in given else ABOVE_ALL
        self.queues: list[str] | None = None
        if (queue := given.get("queue")) is not None:
            is_one = isinstance(queue, str) or not isinstance(queue, Iterable)
            self.queues = sorted({*map(validation.queue_name, [queue] if is_one else queue)})
        task = getattr(given.get("task"), "module_path", given.get("task"))  # Django's
        self._names = task.names if isinstance(task, Task) else None
        name = None if self._names or task is None else validation.text("task", task)
        text = validation.text("text", given["text"], MAX_TEXT) if "text" in given else None
        self._where = replace(task_filter or Filter(task=name), text=text)
        self.accepts = self._is_of_task if self._names else self._where.accepts_payload

    def fitting(self, jobs: list[Brief]) -> list[Brief]:
        """The jobs that fit all that can be told without a payload."""
        if self.least or self.below != ABOVE_ALL:
            jobs = [job for job in jobs if self.least <= job.id < self.below]
        return [job for job in jobs if job.state is self.state] if self.state else jobs

    @property
    def reads_payloads(self) -> bool:
        return bool(self._names or self._where)

    def _is_of_task(self, job: Brief, payload: bytes) -> bool:
        if self._names and not self._names.include(envelope.task_name(payload) or ""):
            return False
        return self._where.accepts_payload(job, payload)


class Search:
    """The jobs that `App.find` matches, as an iterator of handles, newest first.

    Use it with `for` or `async for`, or call a method to act on all the matches.

    Attributes:
        scanned: How many jobs it has read so far.
        total: About how many jobs a scan has to read. It is None if there is no scan, or before the
            scan begins.
    """

    def __init__(self, app: Client, criteria: Criteria, task_filter: Filter | None = None) -> None:
        self._app, self._query = app, _Query(criteria, task_filter)
        self.scanned = 0
        self.total: int | None = None
        self._counted: list[Match] | None = None
        self._cursors: dict[str, str] | None = None  # Of the queues that have more to read.
        self._unread: dict[str, list[Match]] = {}  # By queue, the newest last.

    async def _queues(self, style: Style) -> list[str]:
        if self._query.queues is not None:
            return self._query.queues
        return await self._app.bus.list_queues(style)

    async def _read(self, style: Style, queue: Queue, cursor: str) -> tuple[list[Match], str]:
        """The matches of one page, and the next cursor."""
        query = self._query
        command: model.Command[model.Scanned] = model.Scan(query.state, cursor)
        if query.tags:
            command = model.Tagged(query.tags, query.least, cursor or query.below)
        page = await queue.send(style, command)
        jobs = query.fitting(page.jobs)
        if query.reads_payloads:
            long = [job for job in jobs if not job.payload]
            accepts = query.accepts
            jobs = [job for job in jobs if job.payload and accepts(job, job.payload)]
            bodies = queue.fetch(style, [job.id for job in long], payloads=True, results=False)
            for job in long:
                if (whole := await anext(bodies)) and accepts(job, whole.payload):
                    jobs.append(job)
        self.scanned += len(page.jobs)
        return [Match(job.id, queue.name, job.state) for job in jobs], page.cursor

    async def pages(self, style: Style) -> AsyncGenerator[list[Match]]:
        """Each match once, in no order, as soon as it is read. A page may be empty.

        It is for EchoMQ's own interfaces, which show a search's progress.
        """
        query, self.scanned = self._query, 0
        queues = [*map(self._app.queue, await self._queues(style))]
        if not query.tags:
            sizes = [(await queue.send(style, model.Stats())).sizes for queue in queues]
            self.total = sum(s[query.state] if query.state else sum(s.values()) for s in sizes)
        for queue in queues:
            cursor, seen = "", set[str]()
            while True:
                matches, cursor = await self._read(style, queue, cursor)
                new = {match.id: match for match in matches if match.id not in seen}
                seen.update(new)
                yield [*new.values()]
                if not cursor:
                    break

    async def _all(self, style: Style) -> list[Match]:
        """Oldest first. They are read once, so that what is changed is what was counted."""
        if self._counted is None:
            self._counted = sorted([match async for page in self.pages(style) for match in page])
        return self._counted

    async def next_match(self, style: Style) -> Match | None:
        """The newest match that has not been given yet."""
        if self._cursors is None:
            if self._query.tags and self._counted is None:
                self._cursors = dict.fromkeys(await self._queues(style), "")
            else:
                self._unread, self._cursors = {"": (await self._all(style)).copy()}, {}
        for name in [*self._cursors]:
            while name in self._cursors and not self._unread.get(name):
                matches, cursor = await self._read(
                    style, self._app.queue(name), self._cursors[name]
                )
                self._unread[name], self._cursors[name] = sorted(matches), cursor
                if not cursor:
                    del self._cursors[name]
        newest = max(filter(None, self._unread.values()), key=lambda rest: rest[-1], default=None)
        return newest.pop() if newest else None

    def _handle(self, match: Match) -> Handle[Any]:
        return Handle(self._app, match.queue, match.id, None)

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Handle[Any]:
        if match := block(self.next_match(BLOCKING)):
            return self._handle(match)
        raise StopIteration

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Handle[Any]:
        if match := await self.next_match(ASYNCIO):
            return self._handle(match)
        raise StopAsyncIteration

    async def _count(self, style: Style) -> int:
        """Return how many jobs match. A later `cancel` or `replay` changes only these jobs."""
        return len(await self._all(style))

    count, acount = twins(_count)

    async def _counts(self, style: Style) -> dict[State, int]:
        """Return how many jobs match in each state that has a match."""
        return dict(Counter(match.state for match in await self._all(style)))

    counts, acounts = twins(_counts)

    async def _change(self, style: Style, action: Action) -> int:
        matches = [match for match in await self._all(style) if match.state in action.states]
        return sum([step.changed async for step in change(style, self._app.bus, action, matches)])

    async def _cancel(self, style: Style) -> int:
        """Cancel the matches, including dead ones, and tell running ones to stop.

        Returns:
            How many jobs were cancelled or told to stop.
        """
        return await self._change(style, Action.CANCEL)

    cancel, acancel = twins(_cancel)

    async def _replay(self, style: Style) -> int:
        """Replay the dead matches that can be replayed, oldest first. Return how many."""
        return await self._change(style, Action.REPLAY)

    replay, areplay = twins(_replay)
