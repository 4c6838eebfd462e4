"""A run: one attempt at one job, from its claim until its outcome is settled."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

from echomq.model import Hasten, Job, Setback, Way
from echomq.queue import Queue
from echomq.tasks.context import Context
from echomq.tasks.task import Task

if TYPE_CHECKING:
    from echomq.worker.slots import Executor


class Line:
    """What a worker knows of one of its queues. Times are `time.monotonic`'s."""

    def __init__(self, queue: Queue) -> None:
        self.queue = queue
        self.held: set[Run] = set()  # Claimed and not yet settled.
        self.ended: deque[Run] = deque()
        # Only a heartbeat sets this, so the code's limits are in force before any claim.
        self.is_up = False
        self.more = True  # There may be work, so there is no need to wait for a marker.
        self.lapsed = False
        self.look_at = 0.0  # When to exchange though there seems nothing to do.
        self.was_down = False
        self.hastenings: deque[Hasten] = deque()
        self.reap_from = float("inf")
        self.server_time = 0
        self.heard_at = 0.0


class Run(Context):
    # Defaults live on the class, as a worker makes a hundred thousand of these a second.
    members: Sequence[Run] = ()  # The jobs of a batch, which takes one slot for them all.
    executor: Executor
    costly = False  # Its claim spent a rate or ended a deadline, so it is kept until it can start.
    started = 0.0
    result = b""
    setback: Setback | None = None
    error: BaseException | None = None
    interrupt: Callable[[], object] | None = None  # How the executor can stop it.

    def __init__(self, job: Job, task: Task[Any, Any, Any], line: Line, claimed: float) -> None:
        self.job = job
        self.task = task
        self.line = line
        self.claimed = claimed

    @property
    def queue(self) -> Queue:  # type: ignore[override]
        return self.line.queue

    @classmethod
    def of_batch(cls, members: Sequence[Run], now: float) -> Run:
        first = members[0]
        batch = cls(first.job, first.task, first.line, now)
        batch.members, batch.executor = members, first.executor
        batch.costly = any(member.costly for member in members)
        return batch

    def setback_of(self, way: Way, delay: int = 0, text: str = "", traceback: str = "") -> Setback:
        return Setback(self.job.id, self.job.attempts, way, delay, text, traceback)
