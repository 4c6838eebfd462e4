"""Slots: at most so many jobs run at once, in the order that they were claimed.

A run is in one place at a time: `ready`, an executor's inbox, `running`, or its line's `ended`.
Taking it from a deque or a set is atomic, so whoever does owns it. That is how starting and
releasing exclude each other, and how a run gets one outcome, with no lock on the hot path.
"""

from __future__ import annotations

import time
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable
from math import inf

from echomq.model import Nack, NackKind
from echomq.styles import ThreadEvent
from echomq.tasks.context import Stop
from echomq.worker.run import Run
from echomq.worker.verdicts import judge_stopped, log_nack


class Executor(ABC):
    def __init__(self, slots: Slots) -> None:
        self.slots = slots
        self.inbox: deque[Run] = deque()  # Runs that have a slot.

    @abstractmethod
    def wake(self) -> None:
        """See that something starts on the inbox. Any thread may call it."""

    @abstractmethod
    def close(self) -> None: ...


class Slots:
    def __init__(self, concurrency: int) -> None:
        self.concurrency = concurrency
        self.free: list[None] = [None] * concurrency
        self.ready: deque[Run] = deque()
        self.running: set[Run] = set()
        self.claimer_bell = ThreadEvent()
        self.observers: list[Callable[[Run], None]] = []
        self.on_unstuck: Callable[[Run], None] = lambda run: None
        # For estimates only: an update may be lost between threads.
        self.finished = 0
        self.busy = 0.0

    def dispatch(self) -> None:
        """Give free slots to ready runs."""
        woken = set()
        while self.ready and self.free:
            try:
                self.free.pop()
            except IndexError:
                break
            if executor := self._pass_slot():
                woken.add(executor)
        for executor in woken:
            executor.wake()

    def _pass_slot(self) -> Executor | None:
        try:
            run = self.ready.popleft()
        except IndexError:
            self.free.append(None)
            return None
        run.executor.inbox.append(run)
        return run.executor

    def vacate(self, awake: Executor | None = None) -> None:
        """Give up a slot. An executor that is `awake` will look at its inbox unasked."""
        executor = self._pass_slot()
        if executor is None:
            if self.ready:  # It was filled just as the slot was freed.
                self.dispatch()
        elif executor is not awake:
            executor.wake()

    def start(self, run: Run) -> None:
        run.started = time.monotonic()
        self.running.add(run)

    def finish(self, run: Run, awake: Executor | None = None) -> None:
        """End a run that was started, unless it was given up as stuck."""
        try:
            self.running.remove(run)
        except KeyError:
            return self.on_unstuck(run)
        self.busy += time.monotonic() - run.started
        self.finished += 1
        run.ended = True
        for member in run.members or (run,):
            if run.stop:
                self.end(member, judge_stopped(member, run.stop))
            elif member.nack or self.observers:
                self.end(member, member.nack)
            else:
                member.line.ended.append(member)
        self.vacate(awake)
        self.claimer_bell.set()

    def end(self, run: Run, nack: Nack | None, name: str = "") -> None:
        """Pass the claimer a copy of a run's outcome: a stuck handler may yet write to it."""
        outcome = Run(run.job, run.task, run.line, run.claimed)
        outcome.result, outcome.nack, outcome.error = run.result, nack, run.error
        run.line.held.add(outcome)
        run.line.held.discard(run)
        if nack:
            log_nack(outcome, name or run.task.name, nack)
        for observer in self.observers:
            observer(outcome)
        outcome.error = None  # Its traceback holds the handler's locals.
        run.line.ended.append(outcome)
        self.claimer_bell.set()

    def release(self, runs: deque[Run], claimed_before: float, have_slots: bool = False) -> int:
        """Give back the unstarted runs that were claimed before a time, and say how many.

        Costly ones stay, unless the time is infinite, as it is at shutdown.
        """
        count = 0
        while True:
            try:
                if runs[0].claimed >= claimed_before or (runs[0].costly and claimed_before < inf):
                    return count
                run = runs.popleft()
            except IndexError:
                return count
            for member in run.members or (run,):
                self.end(member, member.nack_as(NackKind.RELEASE))
            if have_slots:
                self.vacate()
            count += 1

    def tell_to_stop(self, run: Run, reason: Stop) -> None:
        if run.stop is None and run in self.running:
            run.stop = reason
            if interrupt := run.interrupt:
                interrupt()
