"""What the worker's parts pass to each other: a run, its queue and its executor."""

from __future__ import annotations

import contextlib
import math
import threading
import time
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Awaitable, Callable, Collection, Coroutine, Mapping, Sequence
from typing import Any, NamedTuple, TypeVar

from echomq import model
from echomq.backends.base import Backend, Request
from echomq.errors import EchoMQError, QueueFull, StoreError, StoreFull
from echomq.model import Channel, Exchange, Job, Nack, NackKind, limits
from echomq.model.tuning import BATCH
from echomq.queue import Queue
from echomq.queue.backpressure import RoomWait
from echomq.queue.budget import is_out_of_memory
from echomq.queue.headroom import note_restart
from echomq.queue.reaping import ReapLimit
from echomq.queue.watching import Key
from echomq.styles import Style, ThreadEvent
from echomq.tasks.context import Context
from echomq.tasks.retries import Backoff
from echomq.tasks.task import Task
from echomq.worker.appends import BUFFER_BYTES, Buffer
from echomq.worker.logs import logger
from echomq.worker.timings import Timings

AnyTask = Task[Any, Any, Any]
R = TypeVar("R")

_LOG_EVERY = 10.0  # A full server may put off a whole backlog.
_NO_ROOM_FOR = 0.02  # One refusal stands for so long, to let a worker get past a backlog quickly.
_STALL = Backoff(base=0.01, cap=0.5)
_NOTE_AFTER = 0.5  # A shorter wait is neither logged nor shown.
IN_THE_WAY_FOR = 15.0  # How long a job waits for room in mid-run if it keeps others from starting.


class Sent(NamedTuple):
    """An exchange, with the runs whose outcomes it carries."""

    command: Exchange
    request: Request
    runs: Sequence[Run] = ()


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
        self.no_room = 0.0, 0  # Until when, and for jobs of what progress.
        self._put_off, self._logged_at = 0, -math.inf  # For a full server. A count may be lost.

        self.timings = Timings()  # Its fetcher adds to them, and its heartbeat takes them.

        # Its heartbeat sets this, so that limits hold before any claim. Its fetcher clears it.
        self.is_up = False

        # Its heartbeat's.
        self.was_listed = False
        self.listing_error: StoreError | None = None
        self.unreachable_at = 0.0
        self.tasks_of_others: set[str] = set()  # Hashes of those that other live apps run.

        # Its fetcher's.
        self.more = True  # There may be work, so there is no need to wait for a marker.
        self.batch_size = BATCH  # What a claim is filled up to by its prefetch.
        self.poll_at = 0.0
        self.reap_due = False
        self.reaping = ReapLimit()
        self.unanswered: deque[Sent] = deque()  # These may have been run, so they are sent again.
        self.fetched_at = 0.0
        self.active_at = time.monotonic()  # When it was last seen to be in use, by any worker.
        self.fetch_errors: list[str] = []  # The last two, since an exchange last worked.
        self.busy_at = self.empty_at = 0.0  # When it last had work, and was last found with none.

    def recheck(self) -> None:
        self.is_due = True
        self.event.set()

    def count_put_off(self) -> int:
        """Count one more job. Gives the count when it is time to log it, and else 0."""
        count, now = self._put_off + 1, time.monotonic()
        if now < self._logged_at + _LOG_EVERY:
            self._put_off = count
            return 0
        self._put_off, self._logged_at = 0, now
        return count


class Executor(ABC):
    """Where runs that have a slot go, and what a running job may ask of its worker."""

    inbox: deque[Run]
    job_wait: Callable[[Style, Backend, Run, float], RoomWait]  # For a full queue.

    @abstractmethod
    def wake(self) -> None:
        """See that something starts on the inbox. Any thread may call it."""

    @abstractmethod
    def run_coroutine(self, run: Run, coroutine: Coroutine[Any, Any, Any]) -> Any:
        """For a handler that was called as a plain function, and gave a coroutine."""

    @abstractmethod
    def wait_on_loop(self, coroutine: Coroutine[Any, Any, R]) -> R:
        """From a job's thread: run it on the loop of the start-up hooks. No stop cancels it."""

    @abstractmethod
    async def lend_slot(self, run: Run, style: Style, keys: Sequence[Key]) -> bool:
        """For a run that is about to wait for these jobs. False if too many are lent already."""

    @abstractmethod
    async def reclaim_slot(self, run: Run, style: Style) -> None:
        """For when that wait has ended."""

    @abstractmethod
    def extend_timeout(self, run: Run, seconds: float) -> None:
        """For a run that is waiting for room, which is not the job's time."""

    @abstractmethod
    def append(self, run: Run, channel: Channel, entry: bytes) -> bool:
        """Have an entry stored. True if the run has so much unsent that it should `flush`."""

    @abstractmethod
    async def flush(self, run: Run, style: Style, down_to: int = 0) -> None:
        """Wait until at most so many bytes of the run's chunks are not stored."""


class Grant:
    """Permits for some jobs with the same needs, and the runs that have them."""

    def __init__(self, ids: Sequence[str], at: int, until: float, has_places: bool) -> None:
        self.ids, self.has_places = ids, has_places
        self.at = at  # By the limiters' clock.
        self.until = until  # When the limiters may count it as lost, unless it is renewed.
        self.errors: dict[str, str] = {}  # By costs: why such a job can never start.
        self.unclaimed: list[str] = []  # The costs of each.
        self.left: dict[str, int] = {}  # How many of those, while the fetcher admits an exchange,
        self.claimed: list[Run] = []  # and the runs that have taken the others.
        self.unstarted: list[Run] = []
        self.running: list[Run] = []

    def cover(self, run: Run) -> bool:
        """Give a claimed run one of the permits, if there is one for its costs."""
        costs = run.job.costs
        if left := self.left.get(costs):
            self.left[costs] = left - 1
            self.claimed.append(run)
        elif costs not in self.errors:
            return False
        run.grant, run.granted_at = self, self.at
        return True


Grants = Mapping[str, Grant]  # By needs.


class Run(Context):
    """One attempt at one job, from its claim until its outcome is settled."""

    # What is seldom read has its default here, as a worker makes 100,000 of these a second.
    costly = False  # Its claim spent a rate or ended a deadline, so it is not given back lightly.
    overtime = 0.0  # Seconds that it may take beyond its timeout.
    error: BaseException | None = None
    interrupt: Callable[[], object] | None = None  # How the executor can stop it.
    buffers: dict[tuple[str, Channel], Buffer] | None = None  # By job, once it emits or logs.
    has_start_record = False  # Its task's `start_record` was saved when it was claimed.
    is_closing = False  # Its handler has ended, and it only waits for its buffers.
    passed_caps: Collection[str] = ()  # The full queues that it would deadlock by waiting for.
    unstuck: threading.Event | None = None  # Set when a handler that was given up on ends.
    grant: Grant | None = None
    batch: Run | None = None  # For a member with a grant, the run that starts for it.

    def __init__(
        self, job: Job, task: AnyTask, source: ServedQueue, executor: Executor, at: float
    ) -> None:
        self.job, self.task, self.claimed = job, task, at
        self.source, self.executor = source, executor
        self.members: Sequence[Run] = ()  # The jobs of a batch, which takes one slot for them all.
        self.is_forked = False  # This is the copy in a child that the handler forked.
        self.nack: Nack | None = None
        self.stop, self.result, self.records_used = None, b"", 0
        self.started, self.ended = 0.0, False
        self.took: float | None = None  # Seconds, once it has run.

    @property
    def queue(self) -> Queue:  # type: ignore[override]
        return self.source.queue

    @classmethod
    def of_batch(cls, members: Sequence[Run], now: float) -> Run:
        first = members[0]
        batch = cls(first.job, first.task, first.source, first.executor, now)
        batch.members, batch.costly = members, any(member.costly for member in members)
        for member in members:
            member.batch = batch if member.grant else None
        return batch

    def nack_as(self, kind: NackKind, delay: int = 0, text: str = "", traceback: str = "") -> Nack:
        return Nack(self.job.id, self.job.attempts, kind, delay, text, traceback)

    async def append_chunks(self, style: Style, entries: list[bytes]) -> None:
        if self.is_forked:
            raise EchoMQError("a child that the handler forked cannot emit")
        is_full = False
        for entry in entries:
            is_full = self.executor.append(self, Channel.STREAM, entry)
        if is_full:
            await self.executor.flush(self, style, BUFFER_BYTES)

    async def flush_stream(self, style: Style) -> None:
        await self.executor.flush(self, style)

    async def check_room_to_start(self, style: Style) -> None:
        """For a job that was put off: its handler would only get as far as it did the last time."""
        if self.job.full_queue:
            queue, group = self.job.full_place
            if full := await self.queue.backend.send(style, queue, model.Room(group)):
                raise QueueFull(queue, *full)
            note_restart(queue)
            return
        until, progress = self.source.no_room
        if time.monotonic() < until and self.progress_made <= progress:
            raise StoreFull("the server has just had no room for a job like this one")
        try:
            await self.check_room(style)
        except StoreFull:
            self.source.no_room = time.monotonic() + _NO_ROOM_FOR, self.progress_made
            raise

    async def is_limited(self, style: Style) -> bool:
        """Whether a concurrency limit or an order may hold other jobs back while this is active."""
        if self.job.needs:
            return True
        group = self.job.group
        try:
            summary = await self.queue.send(style, model.Stats())
            groups = await self.queue.send(style, model.Groups([group])) if group else []
        except StoreError:
            return True
        rules = [summary.own, *(limits.rules_of(each, summary.defaults) for _, each in groups)]
        return any(each.concurrency for each in rules)

    async def stall(self, style: Style, write: Callable[[], Awaitable[R]]) -> R:
        """It lends its slot meanwhile, as other jobs have to run for there to be room."""
        began = self.stalled_at = time.monotonic()
        is_lent = not self.is_forked and await self.executor.lend_slot(self, style, ())
        is_noted, give_up_at, tries = False, math.inf, 0
        try:
            while True:
                before, tries = time.monotonic(), tries + 1
                await style.sleep(min(_STALL(tries), (self.task.policy.timeout or math.inf) / 8))
                try:
                    return await write()
                except StoreFull as error:
                    is_over = self.stop or self.ended or time.monotonic() > give_up_at
                    if is_over or not is_out_of_memory(error):
                        raise
                finally:
                    if not (self.is_forked or self.ended):
                        self.executor.extend_timeout(self, time.monotonic() - before)
                if not is_noted and time.monotonic() > began + _NOTE_AFTER:
                    is_noted = True
                    text = "%s %s waits for room, with no retry spent: the server is full"
                    logger.warning(text, self.task.name, self.id)
                    await self.note_stall(style, True)
                    if not is_lent or await self.is_limited(style):
                        give_up_at = began + IN_THE_WAY_FOR
        finally:
            self.stalled_at = math.inf
            if is_lent:
                await self.executor.reclaim_slot(self, style)
            if is_noted:
                await self.note_stall(style, False)

    def room_wait(self, style: Style, backend: Backend, timeout: float) -> RoomWait:
        return self.executor.job_wait(style, backend, self, timeout)

    async def note_stall(self, style: Style, is_waiting: bool, queue: str | None = None) -> None:
        with contextlib.suppress(StoreError):
            for job in (member.job for member in self.members or (self,)):
                await self.queue.send(style, model.Stall(job.id, job.attempts, is_waiting, queue))
