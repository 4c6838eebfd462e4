"""A run: one attempt at one job, from its claim until its outcome is settled."""

from __future__ import annotations

import asyncio
import dataclasses
from collections import deque
from collections.abc import Callable, Coroutine, Sequence
from typing import TYPE_CHECKING, Any

from echomq.model import Job, Nack, NackKind, Reschedule
from echomq.queue import Queue
from echomq.tasks.context import Context
from echomq.tasks.signatures import wraps_async
from echomq.tasks.task import Task

if TYPE_CHECKING:
    from echomq.worker.slots import Executor

# From another thread, run a job's coroutine on the loop that the start-up hooks ran on.
OnLoop = Callable[["Run", Coroutine[Any, Any, Any]], Any]


class Line:
    """What a worker knows of one of its queues. Times are `time.monotonic`'s."""

    def __init__(self, queue: Queue, on_loop: OnLoop | None = None) -> None:
        self.queue = queue
        self.on_loop = on_loop
        self.held: set[Run] = set()  # Claimed and not yet settled.
        self.ended: deque[Run] = deque()
        # Only a heartbeat sets this, so the code's limits are in force before any claim.
        self.is_up = False
        self.more = True  # There may be work, so there is no need to wait for a marker.
        self.lapsed = False
        self.look_at = 0.0  # When to exchange though there seems nothing to do.
        self.was_down = False
        self.tasks_of_others: set[str] = set()  # Hashes of those that other live apps run.
        self.hastenings: deque[Reschedule] = deque()
        self.reap_from = float("inf")
        self.server_time = 0
        self.heard_at = 0.0


class Run(Context):
    # Defaults live on the class, as a worker makes a hundred thousand of these a second.
    members: Sequence[Run] = ()  # The jobs of a batch, which takes one slot for them all.
    executor: Executor
    costly = False  # Its claim spent a rate or ended a deadline, so it is kept until it can start.
    is_forked = False  # This is the copy in a child that the handler forked.
    started = 0.0
    result = b""
    nack: Nack | None = None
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

    def await_from_thread(self, coroutine: Coroutine[Any, Any, Any]) -> Any:
        """For a handler that was called as a plain function, and gave a coroutine."""
        task, on_loop = self.task, self.line.on_loop
        if on_loop is None or task.policy.is_pinned:
            return asyncio.run(coroutine)
        if task.policy.executor == "thread" and wraps_async(task.function):
            # Its decorator only passes the call on, so later jobs can skip the thread.
            task.policy = dataclasses.replace(task.policy, executor="async")
        return on_loop(self, coroutine)

    def nack_as(self, kind: NackKind, delay: int = 0, text: str = "", traceback: str = "") -> Nack:
        return Nack(self.job.id, self.job.attempts, kind, delay, text, traceback)
