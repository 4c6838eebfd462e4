"""Enqueuing calls that depend on each other, whole or not at all."""

from __future__ import annotations

import contextlib
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from datetime import timedelta
from functools import cache, partial
from itertools import chain, zip_longest
from typing import Any

from echomq import ids, model
from echomq.errors import InvalidInput, NotWritten, OutcomeUnknown, QueueFull, StoreError, TooLarge
from echomq.model import Full, Member, Options, Page, Verdict
from echomq.model.backpressure import Needs
from echomq.model.job import SECOND, Tags, moment
from echomq.model.tuning import BATCH
from echomq.queue import Bus, headroom, validation
from echomq.queue.batching import PLAIN_BATCH, chunks
from echomq.queue.watching import Key, by_queue
from echomq.styles import Style
from echomq.tasks import envelope
from echomq.tasks.call import Call, Wiring

MAX_LINKS = 1_000_000
_PAGE = 200
_PAGES_AT_ONCE = 50
_SKEW = 60 * SECOND  # Staging must end this long before the gate gives up, on any node's clock.
_SAME_CLOCK = timedelta(seconds=10)  # Nodes that are further apart need their own deadlines.


def payload_of(payload: bytes, wiring: Wiring | None, headers: Mapping[str, Any]) -> bytes:
    """A call's payload, with its own headers and the middleware's."""
    merged = {**headers, **wiring.headers} if wiring else headers
    if not merged:
        return payload
    return validation.body("the payload", envelope.with_headers(payload, merged))


def pages_of(keys: Sequence[Key]) -> list[Page]:
    if len(keys) == 1:
        return [Page(keys[0][0], keys[0][1:])]
    return [
        Page(queue, tuple(ids[start : start + _PAGE]))
        for queue, ids in by_queue(keys).items()
        for start in range(0, len(ids), _PAGE)
    ]


def closure(roots: Iterable[Call[Any]]) -> dict[Call[Any], list[Call[Any]]]:
    """The calls and all that they depend on, parents first, each with its dependants."""
    found: dict[Call[Any], list[Call[Any]]] = {}
    stack = [*roots][::-1]
    while stack:
        call = stack[-1]
        missing = [] if call in found else [p for p in call.parents if p not in found]
        if missing:
            stack += reversed(missing)
        elif stack.pop() not in found:
            found[call] = []
            for parent in call.parents:
                found[parent].append(call)
    return found


def longest_wait(calls: Iterable[Call[Any]]) -> float | None:
    """The longest `wait_for_room` that any of them was given."""
    return max((c.wait_for_room for c in calls if c.wait_for_room is not None), default=None)


def check_flow(graph: dict[Call[Any], list[Call[Any]]]) -> None:
    for call, dependants in graph.items():
        if call.options.unique is not None or call.options.id:
            raise InvalidInput(f"{call.task.name} is in a flow, so it takes no unique key or id")
        if max(len(dependants), len(call.parents)) > MAX_LINKS:
            raise TooLarge(f"{call.task.name} is linked to over the limit of {MAX_LINKS:,} jobs")


def inherit_tags(
    graph: dict[Call[Any], list[Call[Any]]], children: set[Call[Any]], of_holder: Tags
) -> dict[Call[Any], Options]:
    """The options of the calls that get tags from the jobs that wait for them."""
    heirs: dict[Call[Any], Options] = {}
    for call, dependants in reversed(graph.items()):
        sources = [of_holder] if of_holder and call in children else []
        sources += filter(None, (heirs.get(each, each.options).tags for each in dependants))
        if sources:
            tags = dict(call.options.tags)
            for name, value in chain.from_iterable(sources):
                if len(tags) < validation.MAX_TAGS:
                    tags.setdefault(name, value)
            heirs[call] = call.options._replace(tags=tuple(sorted(tags.items())))
    return heirs


class FlowWriter:
    """`graph` is a `closure`. A `holder` is a running job that will depend on `children`."""

    def __init__(
        self,
        bus: Bus,
        graph: dict[Call[Any], list[Call[Any]]],
        headers: Mapping[str, Any],
        holder: Key | None = None,
        children: Iterable[Call[Any]] = (),
        holder_tags: Tags = (),
        holder_group: str | None = None,
    ) -> None:
        self._bus, self._graph, self._holder, self._children = bus, graph, holder, set(children)
        self._home = holder[0] if holder else next(reversed(graph)).queue
        self.keys: dict[Call[Any], Key] = {}
        check_flow(graph)
        self._payloads = {call: payload_of(call.payload, call.wiring, headers) for call in graph}
        has_tags = holder_tags or any(call.options.tags for call in graph)
        self._heirs = inherit_tags(graph, self._children, holder_tags) if has_tags else {}
        if holder_group:
            # Like options stay one object, so that a command converts them once.
            in_group = cache(partial(Options._replace, group=holder_group))
            for call in graph:
                if not (call.options.group or call.ungrouped):
                    self._heirs[call] = in_group(self._heirs.get(call, call.options))

    async def write(
        self,
        style: Style,
        adoption: Callable[[], model.Adoption] | None = None,
        run: headroom.Writer | None = None,
        wait: float | None = None,
    ) -> Verdict:
        """`wait` is for how long to wait for room in full queues, in place of the calls' own."""
        wait = longest_wait(self._graph) if wait is None else wait
        run = run or headroom.current_writer()
        write = partial(self._try, style, adoption, run)
        return await headroom.with_room(style, self._bus.backend, run, write, wait)

    async def _try(
        self,
        style: Style,
        adoption: Callable[[], model.Adoption] | None,
        run: headroom.Writer | None,
        past_cap: bool,
    ) -> Verdict:
        home, needs = self._bus.queue(self._home), {} if past_cap else self._needs()
        try:
            # A flow that does not fit is discarded, so that no part of it waits in the headroom.
            stage = partial(self._stage, style, run, needs)
            gate = await headroom.patiently(style, run, stage)
        except OutcomeUnknown as error:  # The gate will discard whatever did arrive.
            raise NotWritten(f"the flow was not admitted: {error}") from error
        command = model.Commit(gate, adoption=adoption() if adoption else None)
        command = command._replace(needs=needs.get(self._home, ())[:BATCH])
        [verdict], _ = await home.send_and_relay(style, command)
        if isinstance(verdict, Full):
            raise QueueFull(self._home, *verdict)
        if run and not adoption:
            run.has_enqueued = True
        if verdict is Verdict.GONE:
            raise NotWritten("the flow was not admitted: writing it took too long")
        return verdict

    def _needs(self) -> dict[str, Needs]:
        """By queue: room for the jobs that start at once, and for one wherever it has any."""
        starting: dict[str, Counter[str | None]] = defaultdict(Counter)
        for call in self._graph:
            counts, starts = starting[call.queue], not call.parents
            counts[None] += starts
            if group := self._heirs.get(call, call.options).group:
                counts[group] += starts
        return {
            queue: [(group, count or 1) for group, count in counts.items()]
            for queue, counts in starting.items()
        }

    async def _stage(
        self, style: Style, run: headroom.Writer | None, needs: Mapping[str, Needs]
    ) -> str:
        home, backend = self._bus.queue(self._home), self._bus.backend
        calls = by_queue([(call.queue, call) for call in self._graph])
        [gate] = await home.send(style, model.Mint(1))
        for queue, members in calls.items():
            for start in range(0, len(members), PLAIN_BATCH):
                chunk = members[start : start + PLAIN_BATCH]
                minted = await backend.send(style, queue, model.Mint(len(chunk)))
                self.keys.update(zip(chunk, ((queue, id) for id in minted), strict=True))
        try:
            began, at_home = await self._build_gate(style, gate, run)
            for queue, members in calls.items():
                deadline, (_, first) = at_home, self.keys[members[0]]
                # An id tells the time of its queue's node, so equal clocks cost no round trip.
                if queue != self._home and abs(ids.time_of(first) - moment(began)) > _SAME_CLOCK:
                    deadline += await self._clock_ahead(style, queue)
                parts = chain.from_iterable(self._parts(gate, call) for call in members)
                asks = chunks(needs.get(queue, ()))
                for batch, ask in zip_longest(chunks(parts, member_size), asks, fillvalue=()):
                    command = model.Stage(self._home, deadline, batch, ask)
                    verdict = await headroom.send(style, backend, queue, command, run)
                    if isinstance(verdict, Full):
                        raise QueueFull(queue, *verdict)
                    if verdict is not Verdict.OK:
                        raise NotWritten("the flow was not admitted: writing it took too long")
        except NotWritten:
            with contextlib.suppress(StoreError):
                await home.send_and_relay(style, model.Commit(gate, abort=True))
            raise
        return gate

    async def _clock_ahead(self, style: Style, queue: str) -> int:
        """How far a queue's clock is ahead of the gate's. The reads' order errs on the low side."""
        there = await self._bus.backend.send(style, queue, model.Stats())
        home = await self._bus.backend.send(style, self._home, model.Stats())
        return there.now - home.now

    async def _build_gate(
        self, style: Style, gate: str, run: headroom.Writer | None
    ) -> tuple[int, int]:
        """Gives the time now, and by which staging must end, on the clock of the gate's queue."""
        size = sum(map(len, self._payloads.values()))
        allowed = 60 * SECOND + 2000 * len(self.keys) + size  # 2 ms a job, and 1 s a megabyte.
        pages, now = pages_of([*self.keys.values()]), 0
        for start in range(0, len(pages), _PAGES_AT_ONCE):
            command = model.Gate(gate, pages[start : start + _PAGES_AT_ONCE], allowed + _SKEW)
            began = await headroom.send(style, self._bus.backend, self._home, command, run)
            now = now or began
        return now, now + allowed

    def _parts(self, gate: str, call: Call[Any]) -> list[Member]:
        """The call's member and, if it has very many links, more that carry those."""
        keys = self.keys
        linked = [keys[dependant] for dependant in self._graph[call]]
        parents = pages_of([keys[parent] for parent in call.parents]) if call.wiring else []
        dependants, tolerant = pages_of(linked), bool(call.wiring and call.wiring.tolerant)
        if self._holder and call in self._children:
            dependants.append(Page(self._holder[0], self._holder[1:], gate))
        id, most = keys[call][1], _PAGES_AT_ONCE
        options = self._heirs.get(call, call.options)
        if len(parents) + len(dependants) <= most:
            return [Member(id, options, self._payloads[call], parents, dependants, tolerant)]
        return [Member(id, options, self._payloads[call], tolerant=tolerant)] + [
            Member(id, options, None, parents[n : n + most], dependants[n : n + most])
            for n in range(0, max(len(parents), len(dependants)), most)
        ]


def member_size(member: Member) -> int:
    links = sum([len(page.ids) for page in (*member.parents, *member.dependants)])
    return len(member.payload or b"") + 64 * links
