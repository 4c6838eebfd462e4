"""How many jobs each queue may claim: its share of the free slots, and a prefetch beyond them.

Fetchers claim side by side, so each reserves what it asks for. A slow server's reservation stops
counting, or it would keep the slots from every other server's queues.
"""

from __future__ import annotations

import math
import threading
from collections.abc import Callable
from typing import NamedTuple

from echomq.model import Exchanged
from echomq.model.tuning import BATCH
from echomq.worker.dispatcher import Dispatcher
from echomq.worker.run import ServedQueue
from echomq.worker.slots import Slots

SLOW = 0.05  # An exchange that takes longer, and several times the best round trip, is slow.

_MOST = 3 * BATCH  # One batch runs while the next two are on their way.
_REFILL = 0.004  # About how long a busy worker takes to settle jobs and start the next.
_DOZENS = 64
_SPAN = 0.02  # Prefetched jobs should all have started within this long.


class Reservation(NamedTuple):
    want: int  # For free slots.
    prefetch: int
    at: float


class Prefetch:
    def __init__(
        self,
        slots: Slots,
        dispatcher: Dispatcher,
        is_paused: Callable[[], bool],
        strict: bool,
        max_jobs: int | None,
    ) -> None:
        self._slots, self._dispatcher, self._is_paused = slots, dispatcher, is_paused
        self._strict = strict
        self._lock = threading.Lock()  # For all that follows.
        self.order = list(slots.queues)  # Whose turn is next.
        self.quota = max_jobs or math.inf  # How many more jobs it may claim.
        self._reserved: dict[ServedQueue | None, Reservation] = {}  # None is a blocking fetch.
        self._slow: dict[ServedQueue | None, bool] = {}  # Last time, and whether they had jobs.
        self._round_trip = 0.001
        self._finished, self._busy = 0, 0.0
        self._prefetch = 0
        self._most = slots.concurrency  # Cut when jobs that had slots did not get to start.

    def reserve(self, queue: ServedQueue, now: float, must: bool) -> Reservation | None:
        """A queue's share, until `settle`. None if it has none, unless it `must` be asked."""
        with self._lock:
            want, prefetch = self._room(now)
            if len(self.order) > 1:
                # Queues with work split the room or, in strict order, the first has it all.
                rivals = [each for each in self.order if each is queue or self._wants(each, now)]
                count = 1 if self._strict else min(len(rivals), 4)
                want, prefetch = (
                    (-(-want // count), prefetch // count) if rivals[0] is queue else (0, 0)
                )
            if not (must or want or prefetch):
                return None
            prefetch = min(prefetch, max(queue.batch_size - want, 0))
            first = self._reserved.get(queue, Reservation(0, 0, now))
            self._reserved[queue] = Reservation(
                first.want + want, first.prefetch + prefetch, first.at
            )
            return Reservation(want, prefetch, now)

    @property
    def is_large(self) -> bool:
        """Whether jobs are so short, and so many, that two exchanges at once would pay."""
        return self._prefetch >= 2 * BATCH and self._slots.concurrency > 1

    def reserve_all(self, now: float) -> Reservation | None:
        """For a blocking fetch: every slot, however long it takes, if the worker is idle."""
        slots = self._slots
        with self._lock:
            is_idle = len(slots.free) == slots.concurrency and not slots.running
            if not (is_idle and not self._dispatcher.wanted and (want := self._room(now)[0])):
                return None
            reservation = self._reserved[None] = Reservation(want, 0, now)
            return reservation

    def settle(
        self,
        queue: ServedQueue | None,
        share: Reservation,
        reply: Exchanged | None,
        now: float,
        had_permits: bool = False,
    ) -> None:
        """End a queue's reservation, or a blocking fetch's. With no reply, its exchange failed."""
        with self._lock:
            (want, prefetch, at), both = share, self._reserved.pop(queue)
            if both[:2] != share[:2]:
                self._reserved[queue] = Reservation(both.want - want, both.prefetch - prefetch, now)
            count = len(reply.jobs) if reply else 0
            self.quota -= count
            if queue is None:
                return
            self._slow.pop(queue, None)
            if self._is_slow(at, now):
                self._slow[queue] = count > 0
            if reply:
                self._adapt(now - at, reply.more or bool(reply.wanted))
            if reply and reply.wanted and not had_permits:
                return  # Its turn goes on, as the room is for the jobs that it has named.
            if prefetch and not want and not count:  # What is left may not be prefetched.
                self._prefetch = 0
            if count and not self._strict and len(self.order) > 1:
                self.order.remove(queue)
                self.order.append(queue)

    def next_queue(self, now: float) -> ServedQueue | None:
        """The one that could claim now, if any."""
        with self._lock:
            waiting = (queue for queue in self.order if self._wants(queue, now))
            queue = next(waiting, None)
            return queue if queue and queue not in self._reserved and any(self._room(now)) else None

    def allow_one(self) -> None:
        """Past the quota."""
        with self._lock:
            if self.quota <= 0:
                self.quota = 1
                self.order[0].event.set()

    def note_stale(self, had_slots: bool) -> None:
        """Jobs were given back because they did not start in time."""
        with self._lock:
            self._prefetch, self._most = 0, 1 if had_slots else self._most

    def _is_slow(self, at: float, now: float) -> bool:
        return now > at + max(SLOW, 4 * self._round_trip)

    def _wants(self, queue: ServedQueue, now: float) -> bool:
        if not (queue.more and queue.is_up):
            return False
        asking = self._reserved.get(queue)
        return not asking or (self._strict and not self._is_slow(asking.at, now))

    def _room(self, now: float) -> tuple[int, int]:
        slots, quota = self._slots, self.quota
        if None in self._reserved or self._is_paused():
            return 0, 0
        free, prefetch, slow = len(slots.free), self._prefetch - len(slots.ready), 0
        for queue, asking in self._reserved.items():
            quota -= asking.want + asking.prefetch
            if queue in self._slow or self._is_slow(asking.at, now):
                slow += asking.want * self._slow.get(queue, False)
            else:
                free, prefetch = free - asking.want, prefetch - asking.prefetch
        # Slow queues that have work keep some slots, or what they claim would never start.
        want = max(min(free - min(slow, slots.concurrency // 2), self._most, BATCH), 0)
        if want:
            prefetch = max(prefetch, self._dispatcher.wanted)
        elif prefetch < min(self._prefetch // 2, BATCH):  # A few at a time would be dear.
            prefetch = 0
        want = int(min(want, quota))
        return want, int(min(max(prefetch, 0), quota - want))

    def _adapt(self, seconds: float, has_more: bool) -> None:
        """A prefetch pays while jobs are shorter than a round trip, or dozens end during one."""
        # It rises slowly, as most of a long exchange is the wait for the GIL.
        self._round_trip = min(seconds, self._round_trip * 1.02)
        slots = self._slots
        count, busy = slots.finished - self._finished, slots.busy - self._busy
        self._finished, self._busy = slots.finished, slots.busy
        if count > 0:
            self._most = min(self._most + count, slots.concurrency)
            mean = max(busy / count, 1e-7)
            if mean < self._round_trip:
                useful = max(int(_SPAN / mean), 4 * count)
            else:
                useful = int(_REFILL * slots.concurrency / mean)
                useful = useful if useful >= _DOZENS else 0
            self._prefetch = min(self._prefetch * 2 + 16, _MOST, useful) if has_more else 0
