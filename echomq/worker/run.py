"""What the worker's parts pass to each other: a run, its queue and its executor."""

from __future__ import annotations

import math
import threading
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable, Coroutine, Sequence
from typing import Any

from echomq.errors import StoreError
from echomq.model import Job, Nack, NackKind
from echomq.queue import Queue
from echomq.queue.watching import Key
from echomq.styles import Style, ThreadEvent
from echomq.tasks.context import Context
from echomq.tasks.task import Task

AnyTask = Task[Any, Any, Any]


class ServedQueue:
    """What a worker knows of one of its queues. Times are `time.monotonic`'s."""

    def __init__(self, queue: Queue, event: ThreadEvent) -> None:
        self.queue, self.name = queue, queue.name
        self.event = event  # Wakes its fetcher.

        # Any thread adds to these, and its fetcher takes from them.
        self.held: set[Run] = set()  # Claimed and not yet settled.
        self.ended: deque[Run] = deque()
        self.is_due = False  # It needs an exchange, though there may seem nothing to do.
        self.due_back_at = 0.0  # A burst waits for the jobs that the worker itself has put off.

        # Its heartbeat sets this, so that limits hold before any claim. Its fetcher clears it.
        self.is_up = False

        # Its heartbeat's.
        self.was_listed = False
        self.listing_error: StoreError | None = None
        self.unreachable_at = 0.0
        self.tasks_of_others: set[str] = set()  # Hashes of those that other live apps run.

        # Its fetcher's.
        self.more = True  # There may be work, so there is no need to wait for a marker.
        self.poll_at = 0.0
        self.reap_due = False
        self.reap_from = math.inf
        self.server_time = 0
        self.fetched_at = 0.0
        self.fetch_errors: list[str] = []  # The last two, since an exchange last worked.
        self.busy_at = self.empty_at = 0.0  # When it last had work, and was last found with none.

    def recheck(self) -> None:
        self.is_due = True
        self.event.set()


class Executor(ABC):
    """Where runs that have a slot go, and what a running job may ask of its worker."""

    inbox: deque[Run]

    @abstractmethod
    def wake(self) -> None:
        """See that something starts on the inbox. Any thread may call it."""

    @abstractmethod
    def run_coroutine(self, run: Run, coroutine: Coroutine[Any, Any, Any]) -> Any:
        """For a handler that was called as a plain function, and gave a coroutine."""

    @abstractmethod
    async def lend_slot(self, run: Run, style: Style, keys: Sequence[Key]) -> bool:
        """For a run that is about to wait for these jobs. False if too many are lent already."""

    @abstractmethod
    async def reclaim_slot(self, run: Run, style: Style) -> None:
        """For when that wait has ended."""


class Run(Context):
    """One attempt at one job, from its claim until its outcome is settled."""

    # What is seldom read has its default here, as a worker makes 100,000 of these a second.
    costly = False  # Its claim spent a rate or ended a deadline, so it is not given back lightly.
    started = 0.0
    error: BaseException | None = None
    interrupt: Callable[[], object] | None = None  # How the executor can stop it.
    unstuck: threading.Event | None = None  # Set when a handler that was given up on ends.

    def __init__(
        self, job: Job, task: AnyTask, source: ServedQueue, executor: Executor, at: float
    ) -> None:
        self.job, self.task, self.claimed = job, task, at
        self.source, self.executor = source, executor
        self.members: Sequence[Run] = ()  # The jobs of a batch, which takes one slot for them all.
        self.is_forked = False  # This is the copy in a child that the handler forked.
        self.nack: Nack | None = None
        self.stop, self.result, self.records_used = None, b"", 0

    @property
    def queue(self) -> Queue:  # type: ignore[override]
        return self.source.queue

    @classmethod
    def of_batch(cls, members: Sequence[Run], now: float) -> Run:
        first = members[0]
        batch = cls(first.job, first.task, first.source, first.executor, now)
        batch.members, batch.costly = members, any(member.costly for member in members)
        return batch

    def nack_as(self, kind: NackKind, delay: int = 0, text: str = "", traceback: str = "") -> Nack:
        return Nack(self.job.id, self.job.attempts, kind, delay, text, traceback)
