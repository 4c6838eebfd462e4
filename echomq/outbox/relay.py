"""Moving rows from the table to the store, for workers and producers alike.

A row is sent, marked as sent, forgotten by the store, and deleted, in that order. Any number of
relays may be at any of those steps with one row, so nothing here needs a lock to be right.
"""

from __future__ import annotations

import contextlib
import logging
import math
import time
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from echomq.errors import (
    OUTAGES,
    EchoMQError,
    InvalidInput,
    QueueFull,
    StoreError,
    StoreFull,
    TooManyQueues,
)
from echomq.model import Senders
from echomq.model.job import SECOND
from echomq.outbox.delivery import STALE, Delivery, Marks, Refusals, Result, Sent
from echomq.outbox.rows import Row, jobs_of
from echomq.outbox.table import Stored, Table, Where
from echomq.queue import Bus, validation
from echomq.queue.watching import by_queue
from echomq.styles import BLOCKING, block
from echomq.tasks.app import App

logger = logging.getLogger("echomq.outbox")

BATCH = 1000
HEAD_START = SECOND  # For so long, a row is left to its producer.
IN_ORDER = ("due", "number")
_FIRST_BATCH = 50  # It is read twice, as the first try only gets the marks.
_LARGE, _MOST_LARGE = 64 << 10, 8
_BATCH_BYTES = 16 << 20
_LEASE = 3 * SECOND
_LONGEST_BACKOFF = 300
_QUEUE_PAUSE = 0.5
_BRIEF_PAUSE = 0.02  # Before a cap that may have room again is tried.
_SHARED_FOR = 60.0
_STALE_TRIES = 4


def now() -> int:
    return time.time_ns() // 1000


class Pass(NamedTuple):
    """What came of one batch."""

    sent: int = 0
    has_more: bool = False
    error: EchoMQError | None = None  # Why some queue's rows must wait.
    was_beaten: bool = False  # Another relay sent the same rows first.


def holds_up_queue(result: Result) -> bool:
    """Whether the queue's later rows would fare no better, and so must keep their places."""
    if isinstance(result, QueueFull):
        return result.group is None
    return isinstance(result, (*OUTAGES, StoreFull)) and not isinstance(result, TooManyQueues)


def keeps_its_place(result: Result) -> bool:
    """Whether a row that was not sent must go before later ones of its queue, or of its group."""
    return result is STALE or isinstance(result, QueueFull) or holds_up_queue(result)


class _Scan(NamedTuple):
    """How far the relay has read past rows of full groups. It begins again to retry those."""

    after: tuple[int, int] | None = None
    full: Mapping[tuple[str, str | None], QueueFull] = {}
    paused: Mapping[str, EchoMQError] = {}  # Queues that it has left rows of.
    began: float = 0.0
    again_at: float = math.inf  # Once it has come to the end.


def _ended(scan: _Scan) -> _Scan:
    """It rests for as long as it took, so that a long backlog is not read without end."""
    clock = time.monotonic()
    return scan._replace(again_at=min(scan.again_at, 2 * clock - scan.began + _BRIEF_PAUSE))


def _of(rows: Sequence[Row]) -> Iterator[Where]:
    """Just these rows, even if the table has been made anew and has given their numbers again."""
    for start in range(0, len(rows), BATCH):
        part = rows[start : start + BATCH]
        yield Where(
            numbers=[row.number for row in part], created_by=max(row.created for row in part)
        )


def _queues_of(rows: Sequence[Row]) -> set[str]:
    queues: set[str] = set()
    for row in rows:
        with contextlib.suppress(InvalidInput):  # Sending it will report the damage.
            names = {job.queue for job in jobs_of(row)} if row.is_flow else (row.queue,)
            queues.update(map(validation.queue_name, names))
    return queues


class Relay:
    """For the rows of one destination. Any thread may use it."""

    def __init__(self, app: App, bus: Bus, table: Table, destination: str) -> None:
        self._app, self.bus, self.table, self.destination = app, bus, table, destination
        self.delivery = Delivery(bus, bus.backend.clock, destination)
        self._paused: dict[str, tuple[float, EchoMQError]] = {}  # Queues, until when, and why.
        self._scan = _Scan()  # Replaced and never changed.
        self._limit = _FIRST_BATCH
        self._shared_until = 0.0  # A relay that works alone needs no leases.

    def send(self, rows: Sequence[Row], marks: Marks, full: Refusals | None = None) -> list[Result]:
        if self._app.outcome_handlers and self._app.bus is self.bus:
            block(self._app.offer_handlers(BLOCKING, _queues_of(rows)))
        return self.delivery.send(rows, marks, full)

    def read_and_send(self, keys: dict[int, str]) -> list[tuple[Stored, Result | None]]:
        """Those of the rows that are in the table. One that was sent before has no result.

        `keys` has each row's key by its number, which SQLite gives out again after a rollback.
        """
        found: dict[int, tuple[Stored, Result | None]] = {}
        numbers = [*keys]
        for _ in range(_STALE_TRIES):
            marks, read = self.delivery.marks(), []
            for start in range(0, len(numbers), BATCH):
                where = Where(numbers=numbers[start : start + BATCH])
                read += self.table.select(where, (), BATCH)
            by_number = {each.number: each for each in read if keys[each.number] == each.key}
            found.update((each.number, (each, None)) for each in by_number.values())
            for number in found.keys() & {*numbers} - by_number.keys():  # Finished meanwhile.
                found[number] = found[number][0], None
            unsent = [by_number[n] for n in numbers if n in by_number and not by_number[n].sent]
            results = self.send([each.row for each in unsent], marks)
            found.update((s.number, (s, r)) for s, r in zip(unsent, results, strict=True))
            numbers = [s.number for s, r in zip(unsent, results, strict=True) if r is STALE]
            if not numbers:
                break
        return [*found.values()]

    def finish(self, rows: Sequence[Row], marked: Sequence[Row] = ()) -> int:
        """Clean up after rows that were sent. Gives how many of them nobody had marked yet.

        A queue that cannot forget its rows is paused, and they stay in the table for later.
        """
        count = sum(
            self.table.update(part._replace(sent=False), {"sent": True}) for part in _of(rows)
        )
        forgotten: list[Row] = []
        for queue, own in by_queue((row.queue, row) for row in (*marked, *rows)).items():
            try:
                self.delivery.forget(own)
                forgotten += own
            except StoreError as error:
                self._paused[queue] = time.monotonic() + _QUEUE_PAUSE, error
                if isinstance(error, OUTAGES):  # Each other queue might take as long to fail.
                    break
        for part in _of(forgotten):
            self.table.delete(part)
        return count

    def discard(self, rows: Sequence[Row]) -> None:
        """Delete rows that are marked as sent, though their queues may refuse every command."""
        for row in rows:
            try:
                self.delivery.forget([row])
            except OUTAGES:
                raise
            except EchoMQError:
                continue
        self.table.delete(Where(numbers=[row.number for row in rows]))

    def run_once(self, *, early: bool = False) -> Pass:
        """Relay one batch. With `early`, also rows that their producers may still be sending."""
        clock, limit, marks = time.monotonic(), self._limit, self.delivery.marks()
        scan = (
            self._scan if self._scan.after and clock < self._scan.again_at else _Scan(began=clock)
        )
        paused = {q: why for q, (until, why) in self._paused.copy().items() if until > clock}
        paused, full = {**paused, **scan.paused}, dict(scan.full)
        due_by = now() + (HEAD_START if early else 0)
        where = Where(self.destination, due_by=due_by, except_queues=[*paused], after=scan.after)
        batch, is_full = self._read(where, limit)
        error = next(iter([*paused.values(), *full.values()]), None)
        if not batch:
            self._scan = scan if is_full else _ended(scan)
            return Pass(has_more=is_full, error=error)
        size = sum(len(each.body) for each in batch) // len(batch)
        self._limit = min(max(_BATCH_BYTES // (size + 1), 1), BATCH)
        is_leased = is_full and clock < self._shared_until and self._can_lease(batch, marks)
        if is_leased:
            mine = Where(numbers=[each.number for each in batch], due_by=due_by)
            if not self.table.update(mine, {"due": now() + _LEASE}):
                return Pass(has_more=True)

        unsent = [each for each in batch if not each.sent]
        results = self.send([each.row for each in unsent], marks, full)
        sent = [s.row for s, r in zip(unsent, results, strict=True) if type(r) is Sent]
        failed = [(s, r) for s, r in zip(unsent, results, strict=True) if type(r) is not Sent]
        for queue in {row.queue for row in sent}:
            self._paused.pop(queue, None)
        error = self._note_failures(failed, is_leased, {row.queue for row in sent}) or error
        if not any(result is STALE for _, result in failed):
            groups = {key: why for key, why in full.items() if why.group is not None}
            paused |= {
                s.queue: r for s, r in failed if isinstance(r, EchoMQError) and holds_up_queue(r)
            }
            after = (batch[-1].due, batch[-1].number) if groups else None
            scan = scan._replace(after=after, full=groups, paused=paused)
            self._scan = scan if is_full else _ended(scan)
        marked = [each.row for each in batch if each.sent]
        first = self.finish(sent, marked)
        error = error or next(
            (why for until, why in self._paused.copy().values() if until > clock), None
        )
        has_more = is_full or any(result is STALE for _, result in failed)
        if was_beaten := is_full and first < len(sent) // 2:
            self._shared_until = clock + _SHARED_FOR
        return Pass(len(sent), has_more, error, was_beaten)

    def _read(self, where: Where, limit: int) -> tuple[list[Stored], bool]:
        """A batch that has only a few large bodies, and whether more rows may follow it."""
        batch = self.table.select(where, IN_ORDER, limit, largest=_LARGE)
        is_full = len(batch) == limit
        large = [place for place, each in enumerate(batch) if not each.body]
        if len(large) > _MOST_LARGE:
            batch, is_full = batch[: large[_MOST_LARGE]], True
        if numbers := [batch[place].number for place in large[:_MOST_LARGE]]:
            whole = {s.key: s for s in self.table.select(Where(numbers=numbers), (), _MOST_LARGE)}
            batch = [whole.get(s.key, s) for s in batch if s.body or s.key in whole]
        return batch, is_full

    def _can_lease(self, batch: list[Stored], marks: Marks) -> bool:
        """A lease sends other relays on to the next rows, which may then overtake these."""
        queues = {each.queue for each in batch}
        may_fail = queues & {*self._paused} or not queues <= marks.keys()
        return not (may_fail or any(each.ordered for each in batch))

    def _note_failures(
        self, failed: list[tuple[Stored, Result]], is_leased: bool, moving: set[str]
    ) -> EchoMQError | None:
        waiting: list[Stored] = []
        refused: dict[tuple[int, str, bool], list[int]] = defaultdict(list)
        error = None
        for stored, result in failed:
            is_full = isinstance(result, QueueFull)
            keeps_place = keeps_its_place(result)
            if keeps_place:
                waiting.append(stored)
            if not isinstance(result, EchoMQError):
                continue
            if keeps_place:
                error = result
            if holds_up_queue(result):
                pause = _BRIEF_PAUSE if is_full and stored.queue in moving else _QUEUE_PAUSE
                self._paused[stored.queue] = time.monotonic() + pause, result
            if not (is_full or isinstance(result, OUTAGES) or (keeps_place and stored.failures)):
                text = validation.clipped(f"{type(result).__name__}: {result}", 500)
                refused[stored.failures + 1, text, keeps_place].append(stored.number)
        if waiting and is_leased:
            self.table.update(Where(numbers=[s.number for s in waiting]), {"due": waiting[0].due})
        for (failures, text, keeps_place), numbers in refused.items():
            values = {"failures": failures, "error": text}
            if not keeps_place:
                backoff = min(2 ** min(failures, 10), _LONGEST_BACKOFF)
                values["due"] = now() + HEAD_START + backoff * SECOND
            self.table.update(Where(numbers=numbers, sent=False), values)
        if new := [text for failures, text, _ in refused if failures == 1]:
            logger.error(
                "rows of %s cannot be sent, and will be retried: %s", self.table.name, new[0]
            )
        return error

    def adopt_left_rows(self) -> int:
        """Take the overdue rows of producers that reach this same server by another address."""
        others = Where(due_by=now(), except_destination=self.destination)
        sample = self.table.select(others, (), _FIRST_BATCH, bodies=False)
        known: set[str] = set()
        for queue in {stored.queue for stored in sample}:
            with contextlib.suppress(InvalidInput):  # A damaged row.
                known.update(self.bus.backend.run(self.bus.queue(queue).name, Senders()))
        return sum(
            self.table.update(Where(label, due_by=now()), {"destination": self.destination})
            for label in known & {stored.destination for stored in sample}
        )

    def run_all(self) -> int:
        """Relay every row that can be sent now, and give how many there were."""
        self._paused.clear()
        self._scan = _Scan()
        count = 0
        while True:
            done = self.run_once(early=True)
            count += done.sent
            if not done.has_more:
                if done.error:
                    raise done.error
                return count
