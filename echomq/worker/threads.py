"""The executor for blocking handlers."""

from __future__ import annotations

import contextvars
import threading

from echomq.styles import BLOCKING, ThreadEvent, block
from echomq.worker.execution import perform
from echomq.worker.run import Run
from echomq.worker.slots import Executor, Slots


class Threads(Executor):
    """Threads wake each other one at a time, so that one thread drains a batch of short jobs.

    A thread that takes a job and leaves others behind wakes the next. That one gets the GIL only if
    the job blocks or is slow, which is just when it is needed.
    """

    def __init__(self, slots: Slots) -> None:
        super().__init__(slots)
        self._parked: list[ThreadEvent] = []
        self._waking = False
        self._closed = False

    def wake(self) -> None:
        if self._waking:
            return
        self._waking = True
        try:
            self._parked.pop().set()
        except IndexError:
            threading.Thread(target=self._serve, name="echomq-job", daemon=True).start()

    def execute(self, run: Run) -> None:
        contextvars.Context().run(block, perform(run, BLOCKING))

    def _serve(self) -> None:
        event, inbox, slots = ThreadEvent(), self.inbox, self.slots
        while True:
            self._waking = False
            while True:
                try:
                    run = inbox.popleft()
                except IndexError:
                    break
                slots.start(run)
                if inbox and not self._waking:
                    self.wake()
                self.execute(run)
                slots.finish(run, self)
                del run  # A parked thread must not keep a payload alive.
            if len(self._parked) > slots.concurrency:
                return
            self._parked.append(event)
            if self._closed:
                return
            event.block()

    def close(self) -> None:
        self._closed = True
        for event in self._parked.copy():
            event.set()
