"""Getting calls into the store: singly, in bulk, and as flows, inside the enqueue middleware."""

from __future__ import annotations

import contextlib
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import groupby, repeat
from typing import Any, Protocol

from echomq.errors import InvalidInput, StoreError
from echomq.model import Admission, Options
from echomq.queue.batching import partial_enqueue
from echomq.queue.watching import Key
from echomq.styles import Style
from echomq.tasks.call import Call
from echomq.tasks.flows import FlowWriter, closure, longest_wait, payload_of
from echomq.tasks.handle import Client, Handle
from echomq.tasks.task import checked_headers

_WINDOW = 8192


@dataclass
class Outgoing:
    """One `enqueue` or `enqueue_many`, as `App.around_enqueue` middleware sees it."""

    calls: Sequence[Call[Any]]
    """The calls that were given, and then the other calls of their flows."""
    headers: dict[str, str] = field(default_factory=dict)
    """Headers to add to every job. Set them before the yield."""
    handles: Sequence[Handle[Any]] = ()
    """A handle for each call. They are filled in after the yield."""


class Producer(Client, Protocol):
    """What an enqueue needs of its app."""

    enqueue_wrappers: list[Callable[[Outgoing], contextlib.AbstractContextManager[Any]]]
    outcome_handlers: list[Any]

    async def offer_handlers(self, style: Style, queues: Iterable[str]) -> None: ...


@contextlib.contextmanager
def wrapped(app: Producer, calls: Sequence[Call[Any]]) -> Iterator[Outgoing]:
    flows = closure(call for call in calls if call.parents) if app.enqueue_wrappers else {}
    given = set(calls) if flows else ()
    outgoing = Outgoing([*calls, *(call for call in flows if call not in given)])
    with contextlib.ExitStack() as stack:
        for wrapper in app.enqueue_wrappers:
            stack.enter_context(wrapper(outgoing))
        outgoing.headers = checked_headers(outgoing.headers)
        yield outgoing


def handles_in(app: Client, flow: FlowWriter, calls: Iterable[Call[Any]]) -> list[Handle[Any]]:
    return [Handle(app, *flow.keys[call], Admission.ENQUEUED) for call in calls]


async def submit_wrapped(style: Style, app: Producer, call: Call[Any]) -> Handle[Any]:
    """One call that has dependencies or headers, or that middleware must see."""
    with wrapped(app, [call]) as outgoing:
        if call.parents:
            writer = FlowWriter(app.bus, graph := closure([call]), outgoing.headers)
            if app.outcome_handlers:
                await app.offer_handlers(style, (member.queue for member in graph))
            await writer.write(style, wait=call.wait_for_room)
            outgoing.handles = handles_in(app, writer, outgoing.calls)
        else:
            payload = payload_of(call.payload, call.wiring, outgoing.headers)
            coalescer = app.queue(call.queue).coalescer
            id, admission = await coalescer.submit(style, call.options, payload, call.wait_for_room)
            outgoing.handles = [Handle(app, call.queue, id, admission)]
            if app.outcome_handlers:
                await app.offer_handlers(style, [call.queue])
    return outgoing.handles[0]


async def submit_many(
    style: Style, app: Producer, given: Iterable[Call[Any]], wait: float | None = None
) -> list[Handle[Any]]:
    seen = list(given) if app.enqueue_wrappers else []
    batch = _Batch(app, seen or given, wait)
    with wrapped(app, seen) as outgoing:
        outgoing.handles = handles = await batch.write(style, outgoing.headers)
        if batch.flow and (others := outgoing.calls[len(seen) :]):
            outgoing.handles = handles + handles_in(app, batch.flow, others)
    return handles


class _Batch:
    """Calls are written in order. Those with links form one flow, written where its first is.

    Plain calls are taken apart as they come: a great many would keep the garbage collector busy.
    """

    def __init__(self, app: Producer, calls: Iterable[Call[Any]], wait: float | None) -> None:
        self._app = app
        self._handles: list[Handle[Any]] = []
        self.flow: FlowWriter | None = None
        queues: list[Any] = []  # Or, in a queue's place, a call of the flow.
        options: list[Options] = []
        payloads: list[bytes] = []
        self._wired: dict[int, Call[Any]] = {}
        for call in calls:
            if type(call) is not Call:
                raise InvalidInput("enqueue_many takes calls made by task.prepare")
            if call.wiring:
                self._wired[len(queues)] = call
            queues.append(call.queue)
            options.append(call.options)
            payloads.append(call.payload)
        self._queues, self._options, self._payloads = queues, options, payloads
        self._wait = longest_wait(self._wired.values()) if wait is None else wait

    async def write(self, style: Style, headers: Mapping[str, str]) -> list[Handle[Any]]:
        if self._app.outcome_handlers:
            linked = (call.queue for call in closure(self._wired.values()))
            await self._app.offer_handlers(style, [*self._queues, *linked])
        flow = self.flow = self._find_flow(headers)
        handles = self._handles
        for position in range(len(self._payloads)) if headers else self._wired:
            wiring = self._wired[position].wiring if position in self._wired else None
            self._payloads[position] = payload_of(self._payloads[position], wiring, headers)
        runs = [(queue, len(list(run))) for queue, run in groupby(self._queues)]
        if not flow and len(runs) > 2 * len({queue for queue, _ in runs}):
            return await self._write_by_queue(style)
        for queue, count in runs:
            span = slice(len(handles), len(handles) + count)
            if flow and type(queue) is Call:
                key = await self._key_in(style, flow, queue)
                handles += [Handle(self._app, *key, Admission.ENQUEUED)] * count
            else:
                await self._write(style, queue, self._options[span], self._payloads[span], handles)
        return handles

    def _find_flow(self, headers: Mapping[str, str]) -> FlowWriter | None:
        graph = closure(call for call in self._wired.values() if call.parents)
        if not graph:
            return None
        # Each call has a payload object of its own, which tells where it stood.
        members = {id(call.payload): call for call in graph}
        self._queues = [*map(members.get, map(id, self._payloads), self._queues)]
        return FlowWriter(self._app.bus, graph, headers)

    async def _key_in(self, style: Style, flow: FlowWriter, call: Call[Any]) -> Key:
        if not flow.keys:
            try:
                await flow.write(style, wait=self._wait)
            except StoreError as error:
                left = len(self._queues) - len(self._handles)
                raise partial_enqueue(self._handles, left, error) from error
        return flow.keys[call]

    async def _write(
        self, style: Style, queue: str, options: list[Options], payloads: list[bytes], handles: Any
    ) -> None:
        handles_for = partial(map, Handle, repeat(self._app), repeat(queue))
        await self._app.queue(queue).admit(
            style, options, payloads, handles, handles_for, self._wait
        )

    async def _write_by_queue(self, style: Style) -> list[Handle[Any]]:
        """Calls that keep changing queue go a window at a time, each sorted by queue."""
        handles, total = self._handles, len(self._queues)
        while len(handles) < total:
            window = range(len(handles), min(len(handles) + _WINDOW, total))
            positions: dict[str, list[int]] = defaultdict(list)
            for position in window:
                positions[self._queues[position]].append(position)
            written: dict[str, list[Handle[Any]]] = {queue: [] for queue in positions}
            try:
                for queue, run in positions.items():
                    jobs = [self._options[n] for n in run], [self._payloads[n] for n in run]
                    await self._write(style, queue, *jobs, written[queue])
            except StoreError as error:
                cause = error.__cause__ if isinstance(error.__cause__, StoreError) else error
                later = {
                    position: handle
                    for queue, run in positions.items()
                    for position, handle in zip(run, written[queue], strict=False)
                }
                while len(handles) in later:
                    handles.append(later.pop(len(handles)))
                raise partial_enqueue(handles, window.stop - len(handles), cause, later) from cause
            made = {queue: iter(run) for queue, run in written.items()}
            handles += [next(made[self._queues[position]]) for position in window]
        return handles
