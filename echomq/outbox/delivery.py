"""Turning rows into jobs, exactly once. echomq/model/receipts.py has the store's side.

A flow takes three rounds: its jobs are staged, then linked, then let go. Each step has a receipt,
so any sender can finish what another began.
"""

from __future__ import annotations

import enum
import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Final, NamedTuple

from echomq.errors import EchoMQError, InvalidInput, QueueFull
from echomq.model import Admission, Forget, Member, Options, Page, Write, WriteOnce, Written
from echomq.model.job import SECOND
from echomq.outbox.rows import Row, StoredJob, jobs_of
from echomq.queue import Bus, headroom
from echomq.queue.batching import PLAIN_BATCH, chunks
from echomq.queue.watching import by_queue
from echomq.styles import BLOCKING, block
from echomq.tasks.flows import member_size, pages_of

__all__ = ["STALE", "Delivery", "Marks", "Refusals", "Result", "Sent"]

Marks = Mapping[str, int]
Refusals = dict[tuple[str, str | None], QueueFull]  # By queue and group.
_LINKS_AT_ONCE = 1000  # Receipts are numbered by it, so it is part of the stored format.


class Sent(NamedTuple):
    """What became of a row's job, or of the last job of its flow."""

    id: str
    admission: Admission


class Stale(enum.Enum):
    STALE = "stale"


STALE: Final = Stale.STALE
Result = Sent | Stale | EchoMQError


class _Sending:
    """One row, on its way."""

    __slots__ = ("_late", "admission", "failure", "ids", "jobs", "row")

    def __init__(self, row: Row, now: int) -> None:
        self.row, self._late = row, max(now - row.created, 0)
        self.failure: Stale | EchoMQError | None = None
        self.admission = Admission.ENQUEUED
        self.jobs: list[StoredJob] = []
        self.ids: list[str] = []
        try:
            self.jobs = jobs_of(row)
            self.ids = [row.id_at(n) for n in reversed(range(len(self.jobs)))]
        except InvalidInput as error:
            self.failure = error

    @property
    def result(self) -> Result:
        return self.failure or Sent(self.ids[-1], self.admission)

    def job_writes(self) -> Iterator[tuple[int, Write]]:
        key, is_flow = self.row.key, self.row.is_flow
        for place, job in enumerate(self.jobs):
            options = _counted_from_then(job.options, self._late)
            member = Member(self.ids[place], options, job.payload, tolerant=job.tolerant)
            yield place, Write(f"{key}.{place}" if is_flow else key, member, is_flow)

    def link_writes(self) -> Iterator[tuple[int, Write]]:
        dependants: list[list[int]] = [[] for _ in self.jobs]
        for place, job in enumerate(self.jobs):
            for parent in job.parents:
                dependants[parent].append(place)
        for place, job in enumerate(self.jobs):
            sides = job.parents, dependants[place]
            for start in range(0, max(map(len, sides)), _LINKS_AT_ONCE):
                before, after = (
                    self._pages(side[start : start + _LINKS_AT_ONCE]) for side in sides
                )
                member = Member(self.ids[place], job.options, None, before, after)
                yield place, Write(f"{self.row.key}.{place}.{start}", member)

    def _pages(self, places: Sequence[int]) -> list[Page]:
        return pages_of([(self.jobs[place].queue, self.ids[place]) for place in places])


def _counted_from_then(options: Options, late: int) -> Options:
    """A delay or an expiry runs from the call, however late the row is sent."""
    if not (options.delay or options.expires_in):
        return options
    expires_in = options.expires_in and max(options.expires_in - late, 1)
    return options._replace(delay=max(options.delay - late, 0), expires_in=expires_in)


_Step = tuple[_Sending, int, Write | None]  # A row, a place in it, and a write or None to open it.


class Delivery:
    """Any thread may use it. `clock` gives Unix seconds, as for a row's `created`.

    Each queue remembers the `label`, so that its workers know such rows to be meant for it.
    """

    def __init__(self, bus: Bus, clock: Callable[[], float] = time.time, label: str = "") -> None:
        self._bus, self._clock, self._label = bus, clock, label
        self._marks: Marks = {}  # Replaced and never changed, so that a snapshot is free.

    def marks(self) -> Marks:
        """Take these before the read that shows the rows to be unsent."""
        return self._marks

    def _note(self, queue: str, mark: int) -> None:
        # A race can only leave an older mark, which is safe.
        if self._marks.get(queue) != mark:
            self._marks = {**self._marks, queue: mark}

    def send(self, rows: Sequence[Row], marks: Marks, full: Refusals | None = None) -> list[Result]:
        """For each row: its job, an error, or `STALE` if it must be read again with new marks.

        Jobs of a group in `full` are refused, as they would overtake others. It adds to those.
        """
        now = int(self._clock() * SECOND)
        sendings = [_Sending(row, now) for row in rows]
        self._apply(
            marks,
            [(s, *step) for s in sendings for step in s.job_writes()],
            {} if full is None else full,
        )
        flows = [s for s in sendings if s.row.is_flow and not s.failure]
        self._apply(marks, [(s, *step) for s in flows for step in s.link_writes()], {})
        self._apply(
            marks, [(s, n, None) for s in flows if not s.failure for n in range(len(s.ids))], {}
        )
        return [sending.result for sending in sendings]

    def _apply(self, marks: Marks, steps: list[_Step], full: Refusals) -> None:
        readable = (step for step in steps if not isinstance(step[0].failure, InvalidInput))
        for queue, own in by_queue((s[0].jobs[s[1]].queue, s) for s in readable).items():
            failure: Stale | EchoMQError | None = None
            for chunk in chunks(own, _size_of):
                # The rest fail with it, so that a queue's jobs keep their order.
                failure = failure or self._send(queue, marks.get(queue, -1), chunk, full)
                for sending, _, _ in chunk if failure else ():
                    sending.failure = sending.failure or failure

    def _send(
        self, queue: str, mark: int, steps: list[_Step], full: Refusals
    ) -> Stale | EchoMQError | None:
        if full and not (steps := [step for step in steps if not _refuse(step, full)]):
            return None
        writes = [write for _, _, write in steps if write]
        opens = [sending.ids[place] for sending, place, write in steps if not write]
        command = WriteOnce(mark, writes, opens) if mark >= 0 else WriteOnce(mark)
        try:
            name = self._bus.queue(queue).name
            reply: Written = block(headroom.send(BLOCKING, self._bus.backend, name, command, None))
        except EchoMQError as error:
            return error
        self._note(queue, reply.mark)
        for position, (id, admission) in reply.unusual.items():
            sending, place, _ = steps[position]
            sending.ids[place], sending.admission = id, admission
        for position, refusal in reply.refused.items():
            why = full.setdefault((queue, refusal.group), QueueFull(queue, *refusal))
            steps[position][0].failure = steps[position][0].failure or why
        return STALE if reply.is_stale else None

    def forget(self, rows: Sequence[Row]) -> None:
        """For rows that their table has marked as sent. Only flows need their bodies."""
        keys: dict[str, list[str]] = defaultdict(list)
        for row in rows:
            if not row.is_flow:
                keys[row.queue].append(row.key)
                continue
            sending = _Sending(row, 0)
            for place, write in (
                () if sending.failure else (*sending.job_writes(), *sending.link_writes())
            ):
                keys[sending.jobs[place].queue].append(write.key)
        for queue, own in keys.items():
            for start in range(0, len(own), PLAIN_BATCH):
                chunk = own[start : start + PLAIN_BATCH]
                self._note(queue, self._bus.backend.run(queue, Forget(chunk, self._label)))


def _refuse(step: _Step, full: Refusals) -> bool:
    """Fail its row if its queue or group was found full, and say whether it was."""
    sending, job = step[0], step[0].jobs[step[1]]
    refusal = full.get((job.queue, None)) or full.get((job.queue, job.options.group))
    sending.failure = sending.failure or refusal
    return refusal is not None


def _size_of(step: _Step) -> int:
    if not (write := step[2]):
        return 0
    return len(write.member.payload or b"") or member_size(write.member)
