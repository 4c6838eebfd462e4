"""Cutting work into short commands, and letting concurrent enqueues share one."""

from __future__ import annotations

from bisect import bisect_left
from collections.abc import Awaitable, Callable, Iterable, Iterator, Sequence
from functools import partial
from itertools import accumulate
from typing import TypeVar

from echomq.errors import NotWritten, PartialEnqueue, QueueFull, StoreError, StoreFull
from echomq.model import Admission, Admitted, Enqueue, Options, WhenFull
from echomq.model.tuning import BATCH, BYTES
from echomq.queue import headroom
from echomq.queue.backpressure import Write
from echomq.queue.budget import is_out_of_memory
from echomq.queue.coalescing import Coalescer
from echomq.queue.headroom import current_writer
from echomq.styles import Style

T = TypeVar("T")
Answer = tuple[str, Admission]

PLAIN_BATCH = 1000  # For jobs with light options, of no more kinds than a batch has jobs.
_ENQUEUED = Admission.ENQUEUED  # Looking it up in the enum is slow.


def chunks(items: Iterable[T], size_of: Callable[[T], int] | None = None) -> Iterator[list[T]]:
    chunk: list[T] = []
    size = 0
    for item in items:
        chunk.append(item)
        size += size_of(item) if size_of else 0
        if len(chunk) == BATCH or size >= BYTES:
            yield chunk
            chunk, size = [], 0
    if chunk:
        yield chunk


def within_bytes(bodies: Sequence[bytes]) -> Sequence[bytes]:
    """The first of them, up to the one that fills a command."""
    if sum(map(len, bodies)) <= BYTES:
        return bodies
    return bodies[: bisect_left([*accumulate(map(len, bodies))], BYTES) + 1]


def next_enqueue(
    options: Sequence[Options], payloads: Sequence[bytes], start: int = 0, limit: int = PLAIN_BATCH
) -> tuple[Enqueue, int]:
    """The command for the jobs from `start` on, and how many of them it holds."""
    kinds = options[start : start + limit]
    is_uniform = kinds.count(kinds[0]) == len(kinds)
    distinct = kinds[:1] if is_uniform else dict(zip(map(id, kinds), kinds, strict=True)).values()
    is_light = len(distinct) <= BATCH and all(kind.is_light for kind in distinct)
    most = PLAIN_BATCH if is_light else BATCH
    window = within_bytes(payloads[start : start + min(most, limit)])
    if is_uniform:
        return Enqueue([(kinds[0], window)]), len(window)
    runs: list[tuple[Options, list[bytes]]] = []
    last = None
    for kind, payload in zip(kinds, window, strict=False):
        if kind == last:
            runs[-1][1].append(payload)
        else:
            runs.append((last := kind, [payload]))
    return Enqueue(runs), len(window)


def partial_enqueue(
    receipts: list[T], in_flight: int, error: StoreError, later: dict[int, T] | None = None
) -> PartialEnqueue:
    done, in_doubt = len(receipts), later or not isinstance(error, NotWritten)
    unknown = range(done, done + in_flight if in_doubt else done)
    doubt = f" and {len(unknown):,} more may have been" if unknown else ""
    message = f"{done:,} jobs were enqueued{doubt}: {error}"
    return PartialEnqueue(message, receipts, unknown, later)


def _patiently(
    style: Style, run: headroom.Writer | None, write: Write[Answer], past_cap: bool
) -> Awaitable[Answer]:
    return headroom.patiently(style, run, partial(write, past_cap), enqueues=True)


class EnqueueCoalescer(Coalescer[Options, Answer]):
    gives_way = True

    def command_for(
        self, writes: Sequence[Options], bodies: Sequence[bytes]
    ) -> tuple[Enqueue, int]:
        return next_enqueue(writes, bodies)

    def answers_in(self, reply: Admitted) -> Sequence[Answer | Exception]:
        answers: list[Answer | Exception] = [*zip(reply.ids, reply.admissions, strict=True)]
        for position, full in reply.refused.items():
            answers[position] = QueueFull(self._queue, *full)
        return answers

    def _lone_command(self, write: Options, body: bytes) -> Enqueue:
        return Enqueue([(write, [body])])

    def _lone_answer(self, reply: Admitted) -> Answer:
        if reply.refused:
            raise QueueFull(self._queue, *reply.refused[0])
        return reply.ids[0], reply.unusual.get(0, _ENQUEUED)

    def submit(
        self, style: Style, options: Options, payload: bytes, wait: float | None = None
    ) -> Awaitable[Answer]:
        """`wait` is for how long to wait for room in a full queue."""
        if (run := current_writer()) or wait:
            once = partial(self._write, style, run, options, payload)
            write = partial(_patiently, style, run, once)
            return headroom.with_room(style, self._backend, run, write, wait)
        return (self._from_thread if style.blocking else self._from_task)(options, payload)

    async def _write(
        self,
        style: Style,
        run: headroom.Writer | None,
        options: Options,
        payload: bytes,
        past_cap: bool,
    ) -> Answer:
        """On a full server a job's write goes alone, since the headroom is its own."""
        if not (past_cap or (run and headroom.was_full_lately(self._backend))):
            try:
                shared = self._from_thread if style.blocking else self._from_task
                return await shared(options, payload, run)
            except StoreFull as error:
                if not (run and is_out_of_memory(error)):
                    raise
        command = Enqueue([(options, [payload])], WhenFull.ADMIT if past_cap else WhenFull.SKIP)
        reply = await headroom.send(style, self._backend, self._queue, command, run)
        return self._lone_answer(reply)
