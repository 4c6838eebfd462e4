"""Chunks and log entries: how they are packed, which attempt a chunk is of, and reading both."""

from __future__ import annotations

import contextlib
import itertools
import json
import threading
import zlib
from collections import Counter
from collections.abc import AsyncGenerator, Callable
from contextvars import ContextVar
from datetime import datetime
from typing import Any, NamedTuple

import msgpack
from msgspec.msgpack import encode as pack

from echomq.errors import ResultExpired, TooLarge
from echomq.model import Channel, Job, Read
from echomq.model.job import FINISHED, moment
from echomq.model.tuning import MAX_STREAM
from echomq.queue import Queue
from echomq.styles import Style

MAX_CHUNK = 64 << 10

running_step: ContextVar[str] = ContextVar("echomq_step", default="")  # Its record's name.


class Chunk(NamedTuple):
    """One value that a job emitted."""

    value: Any
    """What the task gave to `Context.emit`."""
    attempt: int
    """A number that rises each time the task starts over. Drop earlier chunks when it does."""
    position: int
    """The chunk's place in the stream, counted from 1 through all attempts."""


class LogEntry(NamedTuple):
    """One log record of a job whose task has `logs=True`."""

    time: datetime
    """When it was logged, by the worker's clock."""
    attempt: int
    """The attempt that logged it."""
    level: str
    """The name of its level, such as "INFO"."""
    logger: str
    """The name of its logger."""
    message: str
    """The formatted message."""
    exception: str | None
    """The traceback that was logged with it, or None."""
    extra: dict[str, Any]
    """The fields that were passed to the logger as `extra`."""


def _step_key(record: str) -> int:
    return zlib.crc32(record.encode()) if record else 0


class Emitter:
    """Packs the chunks of one run of a handler.

    After a durable wait, a handler runs from the top and emits again what it had. Those chunks are
    left out. If it emits anything else before the last of them, it has started over after all.
    """

    def __init__(self, job: Job, attempt: int, repeats: Counter[tuple[int, bytes]]) -> None:
        self._id, self._faults, self._size = job.id, job.faults, job.stream.size
        self._attempt, self._repeats = attempt, repeats
        self._left_out: list[tuple[int, bytes]] = []
        self._lock = threading.Lock()  # A handler's threads may emit at once.

    @classmethod
    async def after_earlier_runs(
        cls, style: Style, queue: Queue, job: Job, attempt: int
    ) -> Emitter:
        repeats: Counter[tuple[int, bytes]] = Counter()
        if not job.stream.length:
            return cls(job, attempt, repeats)
        [(last, faults, *_)] = await _read(style, queue, job, Channel.STREAM, job.stream.length - 1)
        if faults != job.faults or not job.records:
            return cls(job, max(attempt, last + 1), repeats)
        saved = {*map(_step_key, await queue.read_records(style, job.id))}
        async for page in _pages(style, queue, job, Channel.STREAM, 0):
            repeats.update((s, value) for n, _, s, value in page if n == last and s not in saved)
        return cls(job, last, repeats)

    def entries_for(self, value: bytes) -> list[bytes]:
        """What to append for one emitted value."""
        chunk = _step_key(running_step.get()), value
        with self._lock:
            if not self._repeats:
                return self._pack(self._attempt, [chunk])
            if chunk in self._repeats:
                self._left_out.append(chunk)
                self._repeats[chunk] -= 1
                if not self._repeats[chunk]:
                    del self._repeats[chunk]
                return []
            entries = self._pack(self._attempt + 1, [*self._left_out, chunk])
            self._attempt += 1
            self._repeats.clear()
            return entries

    def _pack(self, attempt: int, chunks: list[tuple[int, bytes]]) -> list[bytes]:
        entries = [pack((attempt, self._faults, *chunk)) for chunk in chunks]
        if (size := self._size + sum(map(len, entries))) > MAX_STREAM:
            raise stream_too_large(self._id)
        self._size = size
        return entries


def stream_too_large(id: str) -> TooLarge:
    return TooLarge(f"the stream of {id} would pass the limit of {MAX_STREAM >> 20} MiB")


async def _read(style: Style, queue: Queue, job: Job, channel: Channel, after: int) -> list[Any]:
    """Some of the entries that follow `after`. The job must have had one."""
    found = await queue.send(style, Read(job.id, channel, after))
    if found is None:
        raise ResultExpired(f"{job.id} was deleted before all of its {channel} had been read")
    unpacker = msgpack.Unpacker(use_list=False)
    unpacker.feed(found.data)
    return [*itertools.islice(unpacker, after - found.after, None)]


async def _pages(
    style: Style, queue: Queue, job: Job, channel: Channel, after: int
) -> AsyncGenerator[list[Any]]:
    """The entries that follow `after`, at least as far as `job` says that there are any."""
    while after < job.extent(channel).length:
        page = await _read(style, queue, job, channel, after)
        after += len(page)
        yield page


async def read_chunks(
    style: Style, queue: Queue, job: Job, after: int, decode: Callable[[bytes], Any]
) -> AsyncGenerator[list[Chunk]]:
    """The chunks that are stored after a position, a page at a time."""
    async with contextlib.aclosing(_pages(style, queue, job, Channel.STREAM, after)) as pages:
        async for page in pages:
            yield [Chunk(decode(each[3]), each[0], n) for n, each in enumerate(page, after + 1)]
            after += len(page)


async def follow(
    style: Style,
    queue: Queue,
    changes: AsyncGenerator[Job | None],
    after: int,
    decode: Callable[[bytes], Any],
) -> AsyncGenerator[list[Chunk] | Job | None]:
    """Pages of chunks as a job's `changes` tell of them, and last the job as it ended."""
    job = None
    async with contextlib.aclosing(changes):
        async for job in changes:
            if not job or after >= job.stream.length:
                continue
            pages = read_chunks(style, queue, job, after, decode)
            try:
                async with contextlib.aclosing(pages):
                    async for page in pages:
                        after = page[-1].position
                        yield page
            except ResultExpired:  # A live job's may only be late, after a failover.
                if job.state in FINISHED:
                    raise
    yield job


def pack_log_entry(at: int, attempt: int, *texts: str | None) -> bytes:
    """The texts are the later fields of `LogEntry`, with `extra` as JSON."""
    return pack((at, attempt, *texts))


async def read_log(style: Style, queue: Queue, job: Job, after: int = 0) -> list[LogEntry]:
    return [
        LogEntry._make((moment(at), *rest, json.loads(extra)))
        async for page in _pages(style, queue, job, Channel.LOG, after)
        for at, *rest, extra in page
    ]
