"""Slots: at most so many handlers run at once, in the order that their jobs were claimed.

A run is in one place at a time: `ready`, an executor's inbox or series, `running`, or its queue's
`ended`. Taking it from a deque or a set is atomic, so whoever does owns it. That is how starting
and releasing exclude each other, and how a run gets one outcome, with no lock on the hot path.
"""

from __future__ import annotations

import math
import threading
import time
from collections import deque
from collections.abc import Callable, Sequence

from echomq.model import Ending, Nack, NackKind
from echomq.model.job import SECOND
from echomq.styles import Event
from echomq.tasks.context import Stop
from echomq.worker.appends import Appender
from echomq.worker.retries import classify_stopped, log_nack
from echomq.worker.run import Executor, Run, ServedQueue

_COSTLY_FOR = 30.0  # How much longer a costly run is kept, before it too is given back.
_BURST_WAITS = 8  # How often a burst waits for a job that it put off on a full server.
_FAILED = NackKind.RETRY, NackKind.DIE


class Slots:
    def __init__(
        self,
        concurrency: int,
        queues: Sequence[ServedQueue],
        observer: Callable[[Run], None] | None,
    ) -> None:
        self.concurrency, self.queues, self._observer = concurrency, queues, observer
        self.appenders: dict[str, Appender] = {}  # By queue, for those whose jobs emit or log.
        self.free: list[None] = [None] * concurrency
        self.ready: deque[Run] = deque()
        self.running: set[Run] = set()
        self.stuck: dict[Run, float] = {}  # Given up on, and since when. Each still has its slot.
        self.lent: dict[Run, int] = {}  # Running with no slot, in so many waits. Under `_lending`.
        self._lending = threading.Lock()
        self._resuming: deque[Event] = deque()  # Of runs that want their slots back.
        # For estimates only: an update may be lost between threads.
        self.finished = 0
        self.busy = 0.0

    def dispatch(self) -> None:
        """Give free slots to the runs that want them."""
        woken = set()
        while (self.ready or self._resuming) and self.free:
            try:
                self.free.pop()
            except IndexError:
                break
            if executor := self._pass_slot():
                woken.add(executor)
        for executor in woken:
            executor.wake()

    def _pass_slot(self) -> Executor | None:
        """Give a slot to the next run that wants one, and say which executor must start it."""
        try:
            if self._resuming:
                self._resuming.popleft().set()
                return None
            run = self.ready.popleft()
        except IndexError:
            self.free.append(None)
            return None
        run.executor.inbox.append(run)
        return run.executor

    def _wake(self, executor: Executor | None) -> None:
        """Follow up `_pass_slot`."""
        if executor:
            executor.wake()
        elif self.ready or self._resuming:  # It was filled just as the slot was freed.
            self.dispatch()

    def finish(self, run: Run, following: Run | None = None) -> None:
        """For its executor, once a run's handler has ended. `following` has started in its slot."""
        try:
            self.running.remove(run)
        except KeyError:  # It was given up on, and its outcome is another's to record.
            self.stuck.pop(run, None)
            assert run.unstuck
            run.unstuck.set()
        else:
            took = run.took = time.monotonic() - run.started
            self.busy += took
            self.finished += 1
            run.ended = True
            nack = run.nack
            if run.members or run.stop or self._observer or (nack and nack.kind not in _FAILED):
                for member in run.members or (run,):
                    stop, member.took = run.stop or member.stop, took
                    self.end(member, classify_stopped(member, stop) if stop else member.nack)
            elif nack:
                _end_in_failure(run, nack)
            else:
                run.source.ended.append(run)
        if following:
            return self.running.add(following)
        if (executor := self._pass_slot()) is not run.executor:  # Its own is awake.
            self._wake(executor)
        run.source.event.set()

    def give_up_on(self, run: Run) -> bool:
        """Take over the outcome of a handler that will not stop. False if it has just ended."""
        run.unstuck, self.stuck[run] = threading.Event(), time.monotonic()
        try:
            self.running.remove(run)
        except KeyError:
            self.stuck.pop(run, None)
            return False
        run.ended = True
        for member in run.members or (run,):
            member.took = time.monotonic() - run.started
        return True

    def end(self, run: Run, nack: Nack | None, name: str = "") -> Run:
        """Pass the fetcher a copy of a run's outcome: a stuck handler may yet write to the run."""
        source, took = run.source, run.took
        if nack and _is_deferral(nack):
            took = None
        if nack and took is None and nack.kind in (NackKind.RELEASE, NackKind.DEFER):
            nack = nack._replace(waited=run.job.waited)
        outcome = Run(run.job, run.task, source, run.executor, run.claimed)
        outcome.result, outcome.nack, outcome.error = run.result, nack, run.error
        outcome.records_used, outcome.took = run.records_used, took
        source.held.add(outcome)
        source.held.discard(run)
        try:
            if nack and nack.kind is NackKind.FULL and run.job.full < _BURST_WAITS:
                source.due_back_at = max(source.due_back_at, time.monotonic() + nack.delay / SECOND)
            if nack:
                log_nack(outcome, name or run.task.name, nack)
            if self._observer:
                self._observer(outcome)
        finally:
            outcome.error = run.error = None  # Its traceback holds the handler's locals.
            source.ended.append(outcome)
            source.event.set()
        return outcome

    def give_back(self, run: Run) -> None:
        """With no retry spent."""
        for member in run.members or (run,):
            self.end(member, member.nack_as(NackKind.RELEASE))

    def put_back(self, runs: Sequence[Run], is_stopping: bool = False) -> None:
        """For runs that an executor took from `ready` and has not started. They are next again."""
        if is_stopping:
            for run in runs:
                self.give_back(run)
        elif runs:
            self.ready.extendleft(reversed(runs))
            self.dispatch()

    def release(self, runs: deque[Run], claimed_before: float = math.inf) -> int:
        """Give back those of `ready`, or of an inbox, that were claimed before a time."""
        count = 0
        while True:
            try:
                if runs[0].claimed + runs[0].costly * _COSTLY_FOR >= claimed_before:
                    return count
                run = runs.popleft()
            except IndexError:
                return count
            self.give_back(run)
            if runs is not self.ready:
                self._wake(self._pass_slot())
            count += 1

    def tell_to_stop(self, run: Run, reason: Stop) -> None:
        """A run that has not started never will."""
        if run.stop is None and not run.ended:
            run.stop = reason
            if interrupt := run.interrupt:
                interrupt()

    def lend(self, run: Run, most: int) -> bool:
        """Free the slot of a run that waits for other jobs, unless `most` runs have done so."""
        with self._lending:
            if run not in self.lent and len(self.lent) >= most:
                return False
            waits = self.lent[run] = self.lent.get(run, 0) + 1
        if waits == 1:
            self._wake(self._pass_slot())
            run.source.event.set()
        return True

    def reclaim(self, run: Run, granted: Event) -> bool:
        """End one wait. After its last, the next free slot is the run's, if only to repay it."""
        with self._lending:
            if (waits := self.lent.pop(run, 0)) > 1:
                self.lent[run] = waits - 1
        if waits == 1:
            self._resuming.append(granted)
            self.dispatch()
        return waits == 1


def _end_in_failure(run: Run, nack: Nack) -> None:
    """For a run whose handler has ended, so that its outcome needs no copy."""
    try:
        log_nack(run, run.task.name, nack)
    finally:
        run.error = None
        run.source.ended.append(run)


def _is_deferral(nack: Nack) -> bool:
    """Whether the worker could not run the job, and so never called its handler."""
    is_release = nack.kind is NackKind.RELEASE
    return nack.text == Ending.DEFERRED if is_release else nack.kind is NackKind.DEFER
