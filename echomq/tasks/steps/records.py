"""What one attempt knows of its job's records, and what it suspends the job to wait for."""

from __future__ import annotations

import time
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import msgpack

from echomq import model
from echomq.errors import Stale
from echomq.model import Ending, NackKind, State, Verdict, Wake
from echomq.model.job import FOREVER, SECOND
from echomq.model.limits import rules_of
from echomq.model.tuning import MAX_RECORDS
from echomq.queue import Queue, headroom
from echomq.queue.queue import require_lease
from echomq.styles import ASYNCIO, Style
from echomq.tasks.introspection import Root
from echomq.tasks.retries import Fail
from echomq.tasks.task import Task

ORDER = "order:results"  # The record of the order in which parallel branches had their results.
_OK = Verdict.OK  # Looking it up in the enum is slow.
_NAMED_SIGNALS = 20  # How many of the signals that a job waits for are named in its row.
_ACTIVE_READ = 2048  # How many of a queue's active jobs a search for a deadlock reads.


class Attempt(headroom.Writer):
    """What steps need of the running job."""

    task: Task[Any, Any, Any]
    queue: Queue
    root: Root | None = None
    # Once it is set, this is how the attempt ends, whatever the handler returns or raises.
    suspension: BaseException | None = None

    def lease(self) -> tuple[str, int]:
        if self.ended:
            raise Stale(f"this attempt at {self.job.id} has ended")
        return self.job.id, self.job.attempts

    async def lead(self, style: Style) -> bool:
        return await self.queue.send(style, model.Lead(*self.lease(), self.progress_made))

    async def check_room(self, style: Style) -> None:
        """Raise `StoreFull` now, and not after work that could not be saved."""
        check = partial(headroom.use_headroom, style, self.queue.backend, self.queue.name, self)
        await headroom.patiently(style, self, check)


@dataclass(eq=False, repr=False)
class Suspend(BaseException):
    """Unwinds a handler that waits durably. It is no `Exception`, so that handlers let it by."""

    kind: NackKind
    delay: int = 0
    text: str = ""  # This and the rest are as in `Nack`.
    tolerant: bool = False
    wake_on: int = 0
    also_awaiting: Sequence[str] = ()


class Wait(NamedTuple):
    """What a handler, or one of its branches, waits for."""

    has_ended: Callable[[], bool] = bool  # As far as the last look at the store shows.
    until: int = 0
    signal: str = ""  # The record that it will be.
    is_gather: bool = False
    tolerant: bool = False
    child_failed: bool = False  # The job is to die of that.
    error: BaseException | None = None  # The wait could not be set up, so the attempt fails.


def suspension_for(waits: list[Wait], now: int, has_branches: bool) -> BaseException:
    """What ends an attempt so that the job goes on when the first of its waits ends."""
    for wait in waits:
        if wait.error or wait.child_failed:
            return wait.error or Suspend(NackKind.JOIN)
    delay = min((max(wait.until - now, 1) for wait in waits if wait.until), default=0)
    signals = [wait.signal for wait in waits if wait.signal]
    gathers = [wait.tolerant for wait in waits if wait.is_gather]
    if gathers and not has_branches:
        return Suspend(NackKind.JOIN, tolerant=gathers[0])
    wake_on = Wake.SIGNAL if len(signals) > 1 else 0
    if gathers:
        wake_on |= Wake.GATHER if all(gathers) else Wake.GATHER | Wake.FAILURE
    if signals or (gathers and delay):
        signal = signals[0] if signals else "children"
        others = signals[1:_NAMED_SIGNALS]
        return Suspend(NackKind.AWAIT, delay, signal, False, int(wake_on), others)
    if gathers:
        return Suspend(NackKind.JOIN, tolerant=True, wake_on=int(wake_on))
    return Suspend(NackKind.RELEASE, delay, Ending.SLEPT)


class Order:
    """The order in which a job's steps and waits have given their results.

    Each is a record's name, with those of the steps that it was inside.
    """

    def __init__(self, saved: Iterable[tuple[str, Sequence[str]]] = ()) -> None:
        self.given: dict[str, Sequence[str]] = {}
        self.expected = dict(saved)  # What earlier attempts gave, and this one has not.
        self.changes = self.changes_saved = 0

    def is_next(self, record: str) -> bool:
        return next(iter(self.expected), record) == record

    def add(self, record: str, outer_steps: Sequence[str], in_parallel: bool) -> None:
        self.given[record] = outer_steps
        if record not in self.expected:
            self.changes += in_parallel
        while record in self.expected:  # Those before it were not asked for this time.
            del self.expected[next(iter(self.expected))]


class Records:
    """The job's records, its row and the store's time, as they were last read."""

    def __init__(self, run: Attempt) -> None:
        self.run = run
        self.saved: dict[str, bytes] = {}  # By record name, oldest first.
        self.adopted: set[str] = set()  # The gathers whose children this attempt has enqueued.
        self.steps_running: set[str] = set()  # Begun, and not yet saved.
        self.order = Order()
        self.has_branches = False
        self.row, self.now = run.job, run.job.at
        self.is_loaded = not run.job.records
        self._refreshed_at = time.monotonic()
        self._records_read = 0

    async def load(self, style: Style) -> None:
        if self.is_loaded:
            return
        await self.read_new(style)
        if ORDER in self.saved:
            # What was inside a step that has been saved will not be asked for again.
            order = msgpack.unpackb(self.saved[ORDER]).items()
            self.order = Order(each for each in order if self.saved.keys().isdisjoint(each[1]))
            self.has_branches = True
        self.is_loaded = True

    def note_branches(self) -> None:
        if not self.has_branches:
            self.has_branches = True
            self.order.changes += 1  # Later attempts learn it from there being an order.

    async def read_new(self, style: Style) -> None:
        """Those that were added since the last read."""
        run, offset = self.run, self._records_read
        while page := await run.queue.send(style, model.Records(run.job.id, offset)):
            self.saved.update(page)
            offset = self._records_read = offset + len(page)

    def time_of(self, record: str) -> int:
        """When a signal came, since the last suspension. Older records get their place in order."""
        number, times = [*self.saved].index(record), self.row.signalled
        return dict(zip(times[::2], times[1::2], strict=True)).get(number, number)

    async def read_clock(self, style: Style) -> None:
        self.now = (await self.run.queue.send(style, model.Stats())).now

    async def refresh(self, waits: list[Wait], unless_within: float) -> None:
        """Read what could have ended the waits, unless that was done just now and none is due."""
        due_in = (min(wait.until or FOREVER for wait in waits) - self.now) / SECOND
        if time.monotonic() - self._refreshed_at < min(unless_within, due_in):
            return
        self._refreshed_at = time.monotonic()
        await self.read_clock(ASYNCIO)
        if any(wait.signal or wait.is_gather for wait in waits):
            [row] = await self.run.queue.send(ASYNCIO, model.Get([self.row.id], False, False))
            self.row = row or self.row
            if self.row.records > self._records_read and any(wait.signal for wait in waits):
                await self.read_new(ASYNCIO)

    async def is_group_deadlocked(self) -> bool:
        """Whether the group has pending jobs, and all its slots go to jobs that await children."""
        send, group = partial(self.run.queue.send, ASYNCIO), self.row.group
        if not group:
            return False
        [(_, limiter)] = await send(model.Groups([group]))
        most = rules_of(limiter, (await send(model.Stats())).defaults).concurrency
        if not (most and limiter.pending and limiter.active >= most):
            return False
        if limiter.active == 1:
            return True
        ids = (await send(model.Unfinished(_ACTIVE_READ)))[State.ACTIVE]
        jobs = self.run.queue.fetch(ASYNCIO, ids, payloads=False, results=False)
        return (
            len([job async for job in jobs if job and job.group == group and job.waiting]) >= most
        )

    async def save(self, style: Style, record: str, value: bytes, replace: bool = False) -> bytes:
        """Gives the value that stands, which is another's if that was saved first."""
        run = self.run
        write = model.Record(*run.lease(), record, value, replace)
        verdict = await run.queue.record_coalescer.submit(style, write, run)
        if (verdict is _OK and not run.ended) or self.is_written(verdict):
            run.records_added += not replace
            return value
        await self.read_new(style)
        return self.saved[record]

    async def save_order(self) -> None:
        order = self.order.given | self.order.expected
        await self.save(ASYNCIO, ORDER, msgpack.packb(order), replace=True)

    def is_written(self, verdict: Verdict) -> bool:
        """False if the record was there already. Any other refusal is raised."""
        if verdict is Verdict.FULL:
            raise Fail(f"a job may have at most {MAX_RECORDS:,} steps, sleeps and signals")
        require_lease(verdict, *self.run.lease())
        return verdict is not Verdict.TAKEN
