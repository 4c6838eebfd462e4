"""Records and progress reports, which the running jobs of a queue send in shared commands."""

from __future__ import annotations

from collections.abc import Awaitable, Sequence
from functools import partial
from typing import Any, ClassVar, TypeVar

from echomq.backends.base import running
from echomq.errors import StoreFull
from echomq.model import Progress, Record, SaveProgress, SaveRecords, Verdict
from echomq.model.tuning import BATCH
from echomq.queue import headroom
from echomq.queue.batching import within_bytes
from echomq.queue.budget import is_out_of_memory
from echomq.queue.coalescing import Coalescer
from echomq.styles import Style

W = TypeVar("W", Progress, Record)

_LARGE = 32 << 10  # A larger record goes alone: copying it into a batch costs more than that saves.


class _FencedWrites(Coalescer[W, Verdict]):
    """Each write has its own lease, and gets its own verdict."""

    overlaps = True
    _command: ClassVar[type]

    def command_for(self, writes: Sequence[W], bodies: Sequence[bytes]) -> tuple[Any, int]:
        count = len(within_bytes(bodies[:BATCH]))
        return self._command(writes[:count]), count

    def answers_in(self, reply: list[Verdict]) -> list[Verdict]:
        return reply

    def _lone_command(self, write: W, body: bytes) -> Any:
        return self._command((write,))

    def _lone_answer(self, reply: list[Verdict]) -> Verdict:
        return reply[0]


class ProgressCoalescer(_FencedWrites[Progress]):
    _command = SaveProgress

    def submit(self, style: Style, report: Progress) -> Awaitable[Verdict]:
        """A full server takes it too."""
        shared = self._from_thread if style.blocking else self._from_task
        return shared(report, report.value, running.get(None))


class RecordCoalescer(_FencedWrites[Record]):
    _command = SaveRecords

    async def submit(
        self, style: Style, record: Record, run: headroom.Writer, may_stall: bool = True
    ) -> Verdict:
        """On a full server it goes alone, since the headroom is the job's own."""
        if len(record.value) <= _LARGE and not headroom.was_full_lately(self._backend):
            try:
                shared = self._from_thread if style.blocking else self._from_task
                return await shared(record, record.value, run)
            except StoreFull as error:
                if not is_out_of_memory(error):
                    raise
        send = partial(headroom.send, style, self._backend, self._queue, SaveRecords([record]), run)
        return self._lone_answer(await headroom.patiently(style, run if may_stall else None, send))
