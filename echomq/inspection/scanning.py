"""Walking the jobs of one state, for a bounded stretch."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from echomq import model
from echomq.inspection.filters import Filter
from echomq.model import Job, State
from echomq.model.job import FINISHED
from echomq.model.tuning import BATCH
from echomq.queue import Queue, validation
from echomq.styles import BLOCKING, iterate

SCAN_JOBS = 5000
SCAN_BYTES = 32 << 20


def with_payloads(queue: Queue, ids: Sequence[str]) -> Iterator[Job | None]:
    """Lazily, so that a caller that has seen enough reads no more."""
    for page in iterate(queue.fetch(BLOCKING, ids, payloads=True, results=False)):
        yield from page


class Scan:
    """Finished jobs come newest first, and the others in the store's order.

    A cursor is a position, so jobs that come or go between two scans can shift it.
    """

    def __init__(
        self, queue: Queue, state: State, where: Filter, cursor: int | None, most: int
    ) -> None:
        self._queue, self._state, self._where = queue, state, where
        self._most = validation.whole("scan", most, 1)
        summary = queue.backend.run(queue.name, model.Stats())
        self.now, self.total = summary.now, summary.sizes[state]
        self._backwards = state in FINISHED
        first = self.total if self._backwards else 0
        start = first if cursor is None else min(validation.whole("cursor", cursor, 0), self.total)
        self._places = range(start)[::-1] if self._backwards else range(start, self.total)
        self.scanned = 0

    @property
    def cursor(self) -> int | None:
        """Where to go on from. None at the end."""
        left = self._places[self.scanned :]
        return left[0] + self._backwards if left else None

    def __iter__(self) -> Iterator[Job]:
        size = 0
        while window := self._places[self.scanned : min(self.scanned + BATCH, self._most)]:
            start, rows = self.scanned, self._rows(window)
            wanted = {row.id: n for n, row in rows if self._where.accepts_row(row)}
            for n, job in zip(wanted.values(), with_payloads(self._queue, [*wanted]), strict=True):
                self.scanned = start + n + 1
                if job and job.state is self._state and self._where.accepts(job):
                    yield job
                size += len(job.payload) if job else 0
                if size >= SCAN_BYTES:
                    return
            self.scanned = start + len(window)

    def _rows(self, window: range) -> list[tuple[int, Job]]:
        """Without their bodies, each after its place in the window."""
        offset = min(window[0], window[-1])
        command = model.List(self._state, offset, len(window), payloads=False, results=False)
        page = self._queue.backend.run(self._queue.name, command)
        rows = [(window.index(offset + n), row) for n, row in enumerate(page) if row]
        return rows[::-1] if self._backwards else rows
