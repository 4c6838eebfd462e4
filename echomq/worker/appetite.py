"""How many jobs to claim beyond the free slots."""

from __future__ import annotations

from echomq.model.tuning import BATCH
from echomq.worker.slots import Slots

_MOST = 2 * BATCH  # One batch runs while the next is on its way.
_REFILL = 0.004  # About how long a busy worker takes to settle jobs and start the next.
_DOZENS = 64
_SPAN = 0.02  # Jobs claimed ahead should all have started within this long.


class Appetite:
    """Claiming ahead pays while jobs are shorter than a round trip, or dozens end during one."""

    def __init__(self, slots: Slots) -> None:
        self._slots = slots
        self._round_trip = 0.001
        self._finished = 0
        self._busy = 0.0
        self.ahead = 0
        self.most = slots.concurrency  # Cut when jobs that had slots did not get to start.

    def note_exchange(self, seconds: float, more: bool) -> None:
        # It rises slowly, as most of a long exchange is the wait for the GIL.
        self._round_trip = min(seconds, self._round_trip * 1.02)
        slots = self._slots
        count, busy = slots.finished - self._finished, slots.busy - self._busy
        self._finished, self._busy = slots.finished, slots.busy
        if count > 0:
            self.most = min(self.most + count, slots.concurrency)
            mean = max(busy / count, 1e-7)
            if mean < self._round_trip:
                useful = max(int(_SPAN / mean), 4 * count)
            else:
                useful = int(_REFILL * slots.concurrency / mean)
                useful = useful if useful >= _DOZENS else 0
            self.ahead = min(self.ahead * 2 + 16, _MOST, useful) if more else 0

    def note_stale(self, had_slots: bool) -> None:
        self.ahead = 0
        if had_slots:
            self.most = 1
