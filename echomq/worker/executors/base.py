"""What the executors of a worker process have in common."""

from __future__ import annotations

from abc import abstractmethod
from collections import deque
from collections.abc import Sequence

from echomq.queue.watching import Key
from echomq.styles import Event
from echomq.worker.lifecycle import Lifecycle
from echomq.worker.run import Executor, Run
from echomq.worker.slots import Slots

TICK = 0.02  # How often `check` is called while there are jobs.
START_WITHIN = 0.04  # A job that has not started by then is given back, for other workers.


class LocalExecutor(Executor):
    most_lent = 1000  # Each job that has lent its slot still has a thread or a task.

    def __init__(self, slots: Slots, lifecycle: Lifecycle) -> None:
        self.slots, self.lifecycle = slots, lifecycle
        self.inbox = deque()
        self.is_closed = False

    @abstractmethod
    def check(self, now: float) -> bool:
        """On the timeouts thread: see to runs that have not started. True if it gave some back."""

    def blocked_by(self, keys: Sequence[Key]) -> Sequence[Key]:
        served = set() if self.slots.free else {queue.name for queue in self.slots.queues}
        return [key for key in keys if key[0] in served]

    def lend_slot(self, run: Run, keys: Sequence[Key]) -> bool:
        return self.slots.lend(run, max(self.most_lent, 4 * self.slots.concurrency))

    def reclaim_slot(self, run: Run, granted: Event) -> bool:
        return self.slots.reclaim(run, granted)
