"""Telling when a burst has nothing left to run."""

from __future__ import annotations

import time

from echomq.worker.courier import Courier
from echomq.worker.intake import Intake
from echomq.worker.run import Line
from echomq.worker.slots import Slots


class Burst:
    """Every line must be found empty after the last job or errand, which may have made more."""

    def __init__(self, lines: list[Line], slots: Slots, intake: Intake, courier: Courier) -> None:
        self._lines, self._slots, self._intake, self._courier = lines, slots, intake, courier
        self._found_empty: set[Line] = set()
        self._deliveries = 0

    def note(self, line: Line, found_work: bool) -> None:
        if found_work:
            self._found_empty.clear()
        elif not any(other.held for other in self._lines):
            self._found_empty.add(line)

    def is_over(self) -> bool:
        """Hold the claimer's lock."""
        lines = self._lines
        if any(line.more for line in lines):
            return False
        self._intake.flush(time.monotonic(), everything=True)
        if self._courier.is_busy or any(line.held or line.lapsed for line in lines):
            self._found_empty.clear()
            return False
        # An errand may begin and end between two calls.
        if (deliveries := self._courier.deliveries) != self._deliveries:
            self._deliveries = deliveries
            self._found_empty.clear()
        for line in lines:
            if line.is_up and line not in self._found_empty:
                line.look_at = 0
                self._slots.claimer_bell.set()
        return len(self._found_empty) == len(lines)
