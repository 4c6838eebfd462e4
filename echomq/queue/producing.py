"""A queue's verbs for producers."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import TypeVar, Unpack

from echomq.backends.port import Backend
from echomq.errors import InvalidInput, NotWritten, PartialEnqueue, StoreError
from echomq.model import Admission, Options, Receipt
from echomq.queue import checks
from echomq.queue.base import QueueBase
from echomq.queue.batching import next_enqueue
from echomq.queue.checks import JobOptions
from echomq.queue.coalescing import Coalescer
from echomq.styles import Style, twins

T = TypeVar("T")

_NO_OPTIONS = Options()


class Producing(QueueBase):
    def __init__(self, backend: Backend, name: str) -> None:
        super().__init__(backend, name)
        self.coalescer = Coalescer(backend, name)

    async def _enqueue(
        self, style: Style, payload: bytes, **options: Unpack[JobOptions]
    ) -> Receipt:
        """Add a job. It returns once the store has it."""
        checked = checks.job_options(options) if options else _NO_OPTIONS
        payload = checks.body("the payload", payload)
        return Receipt(*await self.coalescer.submit(style, checked, payload))

    enqueue, aenqueue = twins(_enqueue)

    async def _enqueue_many(
        self, style: Style, payloads: Iterable[bytes], **options: Unpack[JobOptions]
    ) -> list[Receipt]:
        """Add jobs in order. All are checked first, but they are not written atomically."""
        if options.get("id") is not None:
            raise InvalidInput("an id names one job, so enqueue_many takes none")
        checked = checks.job_options(options)
        bodies = [checks.body("a payload", payload) for payload in payloads]
        receipts: list[Receipt] = []
        await self.admit(style, [checked] * len(bodies), bodies, receipts, partial(map, Receipt))
        return receipts

    enqueue_many, aenqueue_many = twins(_enqueue_many)

    async def admit(
        self,
        style: Style,
        options: Sequence[Options],
        payloads: Sequence[bytes],
        receipts: list[T],
        receipts_for: Callable[[list[str], list[Admission]], Iterable[T]],
    ) -> None:
        """Send checked jobs in batches, adding to `receipts` as each is confirmed."""
        start = 0
        while start < len(payloads):
            command, count = next_enqueue(options, payloads, start)
            try:
                reply = await self._send(style, command)
            except StoreError as error:
                raise stopped_at(receipts, count, error) from error
            receipts += receipts_for(reply.ids, reply.admissions)
            start += count


def stopped_at(
    receipts: list[T], in_flight: int, error: StoreError, partly_written: bool = False
) -> PartialEnqueue:
    done, in_doubt = len(receipts), partly_written or not isinstance(error, NotWritten)
    unknown = range(done, done + in_flight if in_doubt else done)
    message = f"{done:,} jobs were enqueued and {len(unknown):,} more may have been: {error}"
    return PartialEnqueue(message, receipts, unknown)
