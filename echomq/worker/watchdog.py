"""Deadlines: timeouts, handlers that will not stop, a blocked loop, and jobs that have not started.

It does no I/O, so an outage delays none of them.
"""

from __future__ import annotations

import logging
import time
from collections.abc import Callable

from echomq.model import NackKind, Reschedule
from echomq.model.job import SECOND
from echomq.tasks.context import Stop
from echomq.worker.appetite import Appetite
from echomq.worker.coroutines import Coroutines
from echomq.worker.run import Line, Run
from echomq.worker.slots import Slots
from echomq.worker.verdicts import judge_stopped

logger = logging.getLogger("echomq.worker")

TICK = 0.02
_START_WITHIN = 0.04
_BLOCKED = 1.0
_THREAD_GRACE = 0.25  # For a timed-out thread to notice; its timeout is recorded after this.
_GRACE = 10.0  # For any other handler that was told to stop.
_STUCK_DELAY = 60 * SECOND  # A retry waits this long for a stuck handler to end.


class Watchdog:
    def __init__(self, slots: Slots, coroutines: Coroutines, appetite: Appetite) -> None:
        self._slots, self._coroutines, self._appetite = slots, coroutines, appetite
        self._told: dict[Run, float] = {}
        self._stepping: tuple[Run | None, float] = (None, 0)
        self._patience = _START_WITHIN + TICK
        self._warned: dict[str, float] = {}
        self.stuck: dict[Run, list[tuple[Line, Reschedule]]] = {}
        self.on_stuck: Callable[[], None] = lambda: None

    def look(self) -> None:
        now, slots = time.monotonic(), self._slots
        if slots.release(slots.ready, now - _START_WITHIN):
            self._appetite.note_stale(had_slots=False)
        self._watch_loop(now)
        told, self._told = self._told, {}
        for run in slots.running.copy():
            timeout = run.task.policy.timeout
            if timeout is not None and now >= run.started + timeout:
                slots.tell_to_stop(run, Stop.TIMEOUT)
            if run.stop and run.stop is not Stop.SHUTDOWN:
                since = self._told[run] = told.get(run, now)
                is_thread = run.stop is Stop.TIMEOUT and run.interrupt is None
                if now >= since + (_THREAD_GRACE if is_thread else _GRACE):
                    self._abandon(run, run.stop)

    def _watch_loop(self, now: float) -> None:
        coroutines = self._coroutines
        run = coroutines.stepping
        if run is not self._stepping[0]:
            self._stepping = run, now
        elif run and now > self._stepping[1] + _BLOCKED:
            self._warn_of_blocking(run, now)
        if coroutines.has_started:
            coroutines.has_started, self._patience = False, _START_WITHIN + TICK
        try:
            is_late = coroutines.inbox[0].claimed < now - self._patience
        except IndexError:
            return
        if is_late and not coroutines.stalled:
            coroutines.stall()
        if is_late and self._slots.release(coroutines.inbox, now - self._patience, have_slots=True):
            self._appetite.note_stale(had_slots=True)
            self._patience *= 2  # On a loop that is always this slow, jobs must still start.

    def _warn_of_blocking(self, run: Run, now: float) -> None:
        if now > self._warned.get(run.task.name, 0):
            self._warned[run.task.name] = now + 60
            logger.warning(
                "%s %s has blocked the event loop for over a second; "
                "make it a plain def, or await what it waits for",
                run.task.name,
                run.id,
            )

    def _abandon(self, run: Run, stop: Stop) -> None:
        """Record the outcome and free the slot of a handler that cannot be stopped."""
        retries = self.stuck[run] = []
        try:
            self._slots.running.remove(run)
        except KeyError:
            self.stuck.pop(run, None)
            return
        run.ended = True
        for member in run.members or (run,):
            nack = judge_stopped(member, stop)
            if nack.kind is NackKind.RETRY:
                retries.append((member.line, Reschedule(nack.id, nack.token, nack.delay)))
                nack = nack._replace(delay=max(nack.delay, _STUCK_DELAY))
            self._slots.end(member, nack)
        self._slots.vacate()
        text = "%s %s did not stop (%s), and is left behind; %d are stuck"
        logger.warning(text, run.task.name, run.id, stop, len(self.stuck))
        self.on_stuck()

    def on_unstuck(self, run: Run) -> None:
        """Its retry need wait no longer than any other."""
        for line, retry in self.stuck.pop(run, ()):
            line.hastenings.append(retry)
