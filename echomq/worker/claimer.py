"""The claim loop: each exchange settles what has ended and claims for the slots that are free."""

from __future__ import annotations

import logging
import threading
import time
from collections.abc import Callable, Sequence

from echomq.errors import StoreError
from echomq.model import Completion, Exchange, Exchanged, Nack, Verdict
from echomq.model.job import SECOND
from echomq.model.tuning import BATCH, BYTES, RECORDS_AT_ONCE
from echomq.queue.queue import report_missing
from echomq.worker import output
from echomq.worker.appetite import Appetite
from echomq.worker.intake import Intake
from echomq.worker.run import Line, Run
from echomq.worker.slots import Slots

logger = logging.getLogger("echomq.worker")

LOOK_EVERY = 1.0
REAP_GRACE = 4.0  # After a start or an outage, time for everyone to renew their leases.
_OUTAGE = 2.0  # A longer gap between answers counts as one.
_LAG = 20_000  # By when a claimed job has started, as far as rate limits go.


class Claimer:
    def __init__(
        self, lines: list[Line], slots: Slots, intake: Intake, lease: float, strict: bool
    ) -> None:
        self.lines, self._slots, self._intake = lines, slots, intake
        self._order, self._strict = lines.copy(), strict
        self._lease = round(lease * SECOND)
        self.lock = threading.Lock()
        self.appetite = Appetite(slots)
        self.quota = float("inf")  # How many more jobs it may claim.
        self.standing = False  # A claim for all the slots is waiting at the server.
        self.timed = False
        self.turned_at = time.monotonic()
        self.sleeps_until = 0.0
        self.is_stalled: Callable[[], bool] = bool
        self.on_reply: Callable[[Line, Exchanged, bool], None] = lambda *_: None

    def on_marker(self, line: Line) -> None:
        """The waiter's own thread claims, which spares a job the hop to this one."""
        with self.lock:
            line.more, line.look_at = True, 0
            if self.turn() < self.sleeps_until:
                self._slots.claimer_bell.set()

    def begin_standing(self) -> tuple[Exchange, float] | None:
        """If there is nothing to run, a claim for the only line and how long it may wait."""
        [line], slots = self.lines, self._slots
        with self.lock:
            is_idle = len(slots.free) == slots.concurrency and not self._intake.wanted()
            if line.more or not (line.is_up and is_idle and (want := self._room()[0])):
                return None
            self.standing = True
            # It comes back just before the line's next look, and does for that.
            return self._command(line, (), (), want, 0), LOOK_EVERY * 0.85

    def end_standing(self, reply: Exchanged | StoreError) -> None:
        [line] = self.lines
        with self.lock:
            self.standing = False
            if isinstance(reply, StoreError):
                return self._note_outage(line, reply)
            is_outdated, look_at = reply.now <= line.server_time, line.look_at
            self._take(line, reply, reply.more or (is_outdated and line.more), False)
            if is_outdated:  # An exchange that ran after it may have learnt of something sooner.
                line.look_at = min(line.look_at, look_at)
            if self._next_turn() < self.sleeps_until or self.quota <= 0:
                self._slots.claimer_bell.set()

    def turn(self) -> float:
        """Give each line the exchange that it needs, and say when to come back. Hold the lock."""
        now = self.turned_at = time.monotonic()
        for line in self._order.copy() if len(self._order) > 1 else self._order:
            if line.is_up and (line.ended or line.more or line.look_at <= now):
                self._serve(line, now)
        return self._next_turn()

    def _next_turn(self) -> float:
        now = time.monotonic()
        back_at = min(self._intake.flush(now), now + LOOK_EVERY)
        has_room = any(self._room())
        for line in self.lines:
            if line.is_up:
                is_due = line.ended or (line.more and has_room)
                back_at = min(back_at, 0 if is_due else line.look_at)
        return back_at

    def _room(self) -> tuple[int, int]:
        slots, appetite = self._slots, self.appetite
        if self.quota <= 0 or self.standing or self.is_stalled():
            return 0, 0
        want = min(len(slots.free), appetite.most, BATCH)
        ahead = appetite.ahead - len(slots.ready)
        if want:
            ahead = max(ahead, self._intake.wanted())
        elif ahead < appetite.ahead // 2:  # A few at a time would be dear.
            ahead = 0
        want = int(min(want, self.quota))
        return want, int(min(max(ahead, 0), self.quota - want))

    def _share(self, line: Line) -> tuple[int, int]:
        """Lines with work split the room or, in strict order, the first of them has it all."""
        want, ahead = self._room()
        if len(self.lines) == 1:
            return want, ahead
        rivals = [other for other in self._order if other is line or (other.more and other.is_up)]
        if rivals[0] is not line:
            return 0, 0
        count = 1 if self._strict else min(len(rivals), 4)
        return -(-want // count), ahead // count

    def _serve(self, line: Line, now: float) -> None:
        want, ahead = self._share(line)
        if not (line.ended or line.look_at <= now or (line.more and want + ahead)):
            return
        runs, completions, nacks = _take_outcomes(line)
        if runs:
            output.flush()  # What they printed is out before anyone hears that they have ended.
        command = self._command(line, completions, nacks, want, ahead)
        began = time.monotonic()
        try:
            reply = line.queue.backend.run(line.queue.name, command, fail_fast=True)
        except StoreError as error:
            line.ended.extendleft(reversed(runs))
            return self._note_outage(line, error)
        line.held.difference_update(runs)
        self.appetite.note_exchange(time.monotonic() - began, reply.more)
        if ahead and not want and not reply.jobs:  # What is left may not be claimed ahead.
            self.appetite.ahead = 0
        # With no room, a marker that it sets is for other workers: it must not wait on that one.
        is_full = want == 0 and (line.more or 0 < reply.wake <= reply.now + SECOND)
        self._take(line, reply, reply.more or (is_full and bool(reply.wake)), bool(runs))
        if reply.refused:
            _log_refusals(reply.refused, [*completions, *nacks])
        if reply.jobs and not self._strict and len(self._order) > 1:
            self._order.remove(line)
            self._order.append(line)

    def _command(
        self,
        line: Line,
        completions: Sequence[Completion],
        nacks: Sequence[Nack],
        want: int,
        ahead: int,
    ) -> Exchange:
        reap = line.server_time if time.monotonic() >= line.reap_from else 0
        return Exchange(completions, nacks, True, reap, want, ahead, self._lease, _LAG, self.timed)

    def _take(self, line: Line, reply: Exchanged, more: bool, settled: bool) -> None:
        now = time.monotonic()
        self.quota -= len(reply.jobs)
        self._intake.admit(line, reply.jobs, now, reply.costly)
        self._note_reply(line, reply, now, more)
        self.on_reply(line, reply, settled)

    def _note_reply(self, line: Line, reply: Exchanged, now: float, more: bool) -> None:
        if line.was_down:
            logger.info("the queue %s is back", line.queue.name)
        if line.was_down or now > line.heard_at + _OUTAGE:
            line.reap_from = now + REAP_GRACE
        line.was_down, line.heard_at, line.server_time = False, now, reply.now
        line.more, line.lapsed = more, reply.reap_due
        wait = (reply.wake - reply.now) / SECOND if reply.wake else LOOK_EVERY
        line.look_at = now + min(wait, 0.1 if reply.reap_due else LOOK_EVERY)
        report_missing(line.queue.name, reply)

    def _note_outage(self, line: Line, error: StoreError) -> None:
        """The heartbeat's thread does the retrying, so that other lines are not kept waiting."""
        if not line.was_down:
            logger.warning("the queue %s is out of reach; retrying: %s", line.queue.name, error)
        line.is_up, line.was_down = False, True


def _take_outcomes(line: Line) -> tuple[list[Run], list[Completion], list[Nack]]:
    runs, completions, nacks, size = [], [], [], 0
    for _ in range(min(len(line.ended), BATCH)):
        run = line.ended.popleft()
        runs.append(run)
        if nack := run.nack:
            nacks.append(nack)
            size += len(nack.traceback)
        else:
            job = run.job
            completions.append((job.id, job.attempts, run.result))
            size += len(run.result)
        if run.records_used:  # Its records may be deleted with it.
            size += run.records_used * (BYTES // RECORDS_AT_ONCE)
        if size >= BYTES:
            break
    return runs, completions, nacks


def _log_refusals(refused: dict[int, Verdict], outcomes: list[Completion | Nack]) -> None:
    for position, verdict in refused.items():
        level = logging.WARNING if verdict is Verdict.STALE else logging.INFO
        text = "the outcome of %s was not recorded: its lease is %s"
        logger.log(level, text, outcomes[position][0], verdict)
