"""Testing an app with no server: the in-memory backend, a fake clock, and a real worker."""

from __future__ import annotations

import asyncio
import threading
import time
from contextlib import nullcontext
from datetime import UTC, datetime
from typing import Any, NamedTuple, Self

from echomq import model
from echomq.backends.memory import Broker
from echomq.errors import InvalidInput
from echomq.model import State
from echomq.model.job import FINISHED, SECOND
from echomq.queue import Bus, validation
from echomq.queue.reasons import reasons_for
from echomq.queue.validation import Duration
from echomq.styles import BLOCKING, block, iterate, twin_of
from echomq.tasks import envelope
from echomq.tasks.app import App
from echomq.tasks.codec import shown_output
from echomq.tasks.handle import Handle
from echomq.tasks.outcomes import read_outcome
from echomq.tasks.streams import Chunk, read_chunks
from echomq.tasks.task import Task
from echomq.worker.heartbeat import Listing
from echomq.worker.run import Run
from echomq.worker.runtime import Host
from echomq.worker.worker import Worker, WornOut

_MOST_SKIPS = 10_000
_DRAIN_GRACE = 2.0  # Another thread has this long to start a drain that the test waits for.


class FakeClock:
    """A clock that moves only when you advance it. Pass it as the `clock` of an `App`.

    Args:
        start: The time to start at, with a time zone. The default is now.
    """

    def __init__(self, start: datetime | None = None) -> None:
        self._micros = validation.instant("start", start) if start else int(time.time()) * SECOND

    def __call__(self) -> float:
        return self._micros / SECOND

    @property
    def now(self) -> datetime:
        """The clock's time, in UTC."""
        return datetime.fromtimestamp(self(), UTC)

    def advance(self, duration: Duration) -> None:
        """Move the clock forward by `duration`."""
        self._micros += validation.micros("duration", duration)


class Enqueued(NamedTuple):
    """An unfinished job, as `Kit.enqueued` lists it."""

    task: str
    """The name of its task."""
    args: tuple[Any, ...]
    """Its positional arguments."""
    kwargs: dict[str, Any]
    """Its keyword arguments."""
    queue: str
    """The name of its queue."""
    job: model.Job
    """The stored `Job`, with its state, group, priority and tags."""


class Kit:
    """Tests an app with no server. Use it in a `with` block, or through the `echomq_kit` fixture.

    Inside the block, the app's jobs stay in memory on a fake clock. They run only when you call
    `drain`, which uses a real worker.

    Args:
        app: The app to test.
        start: The time that the clock starts at. The default is now.

    Attributes:
        clock: The `FakeClock`.
        errors: The exceptions that tasks have raised, oldest first.

    Example:
        >>> from echomq.testing import Kit
        >>> with Kit(app) as kit:
        ...     handle = add.using(delay=3600).enqueue(1, 2)
        ...     kit.advance(3600)
        ...     kit.drain(), handle.result()
        (1, 3)
    """

    def __init__(self, app: App, *, start: datetime | None = None) -> None:
        self.app = app
        self.clock = FakeClock(start)
        self.errors: list[BaseException] = []  # What handlers raised, oldest first.
        self._broker = Broker(clock=self.clock)
        self._draining = threading.Event()

    def __enter__(self) -> Self:
        bus, thread = Bus(self._broker), threading.current_thread()
        bus.watcher.is_stalled = lambda: (
            threading.current_thread() is thread and not self._draining.wait(_DRAIN_GRACE)
        )
        self._previous = self.app.use(bus)
        queues = {*self.app.declared_queues(), *self.app.remotes.by_queue}
        for queue in sorted(queues):  # Schedules count from now, as if deployed.
            listing = Listing(self.app, self.app.queue(queue), "kit")
            listing.renew(1)
            listing.remove()
        return self

    def __exit__(self, *_: object) -> None:
        for outbox in self.app.outboxes:  # The test's database may be about to go.
            outbox.flush()
        self.app.use(self._previous)
        self.app.remotes.fakes.clear()

    def fake(self, task: Task[Any, Any, Any], result: Any) -> None:
        """Make `drain` run the jobs of a remote task. Without a fake, they stay pending.

        Args:
            task: One of this app's remote tasks.
            result: The result of each job, or a function to call with the job's arguments. If the
                function raises, the job is dead.

        Raises:
            InvalidInput: The task is not a remote task of this app.
        """
        if not (isinstance(task, Task) and task.is_remote and task.app is self.app):
            raise InvalidInput(f"only this app's remote tasks can be faked, not {task!r}")
        self.app.remotes.fake(task, result if callable(result) else lambda *_, **__: result)

    def _relay(self) -> int:
        """Turn the committed rows of the app's outboxes, and held calls, into jobs."""
        released: int = self.app.framework.release() if self.app.framework else 0
        return released + sum(outbox.relay() for outbox in self.app.outboxes)

    def advance(self, duration: Duration) -> None:
        """Move the clock forward by `duration`. Call `drain` to run the jobs that are then due."""
        self.clock.advance(duration)

    def enqueued(self, task: Task[Any, Any, Any] | None = None) -> list[Enqueued]:
        """Return the unfinished jobs of one `task`, or of all tasks, oldest first."""
        self._relay()
        found = []
        for queue in self.app.bus.queue_names():
            for job in self._broker.snapshot(queue).rows.values():
                name = envelope.task_name(job.payload)
                if name and job.state not in FINISHED and (task is None or name == task.name):
                    codec = self.app.codec_for(queue)
                    _, args, kwargs, _ = envelope.read(job.payload, codec, shown_output)
                    if job.notice:
                        args = [read_outcome(self.app.tasks, self.app.codec, args)]
                    found.append(Enqueued(name, tuple(args), kwargs, queue, job))
        return sorted(found, key=lambda enqueued: enqueued.job.id)

    def emitted(self, handle: Handle[Any]) -> list[Chunk]:
        """Return the chunks that the job of `handle` has emitted so far, without waiting."""
        queue = block(handle.locate(BLOCKING))
        job = queue.get(handle.id)
        decode = self.app.codec_for(queue.name).decode
        pages = iterate(read_chunks(BLOCKING, queue, job, 0, decode)) if job else ()
        return [chunk for page in pages for chunk in page]

    def drain(self, *, raises: bool = True, skip_waits: bool = False) -> int:
        """Run every job that is due, one at a time, including the jobs that those enqueue.

        Args:
            raises: Afterwards, raise the first exception that a task raised. Pass False to test
                retries and failures, and read `errors`.
            skip_waits: Move the clock to each delay, retry, sleep, rate limit and hold, until
                none is left.

        Returns:
            How many attempts ran.
        """
        if self.app.framework:
            self.app.framework.before_drain()
        return asyncio.run(self.adrain(raises=raises, skip_waits=skip_waits))

    @twin_of(drain)
    async def adrain(self, *, raises: bool = True, skip_waits: bool = False) -> int:
        self._draining.set()
        try:
            async with self.app.framework.draining() if self.app.framework else nullcontext():
                return await self._drain(raises, skip_waits)
        finally:
            self._draining.clear()

    async def _drain(self, raises: bool, skip_waits: bool) -> int:
        runs: list[BaseException | None] = []
        left: list[Run] = []  # Jobs of remote tasks, which a worker puts off.

        def observe(run: Run) -> None:
            kind = run.nack and run.nack.kind
            name = envelope.task_name(run.job.payload) or ""
            if kind is model.NackKind.DEFER and self.app.remotes.find(name, run.queue.name):
                left.append(run)
            elif kind is not model.NackKind.RELEASE or run.error:  # Else it did not start.
                runs.append(
                    run.error if kind in (model.NackKind.RETRY, model.NackKind.DIE) else None
                )

        for _ in range(_MOST_SKIPS):
            self._relay()
            queues = [*self.app.declared_queues(), *self.app.bus.queue_names()]
            host = Host(use_processes=False, observer=observe)
            try:
                await Worker(self.app, queues, concurrency=1, host=host).arun(burst=True)
            except WornOut:  # A stuck handler has its only slot.
                continue
            while left:  # They are pending, as they would be in production, and no wait to skip.
                run = left.pop()
                self._broker.run(run.queue.name, model.Reschedule(run.id, run.job.attempts, 0))
            if self._relay():
                continue
            if not (self._has_new_queue(queues) or (skip_waits and self._skip_to_next())):
                break
        else:
            raise RuntimeError(
                f"jobs were still waiting after the clock jumped {_MOST_SKIPS} times"
            )
        errors = [error for error in runs if error is not None]
        self.errors += errors
        if errors and raises:
            raise errors[0]
        return len(runs)

    def _has_new_queue(self, served: list[str]) -> bool:
        return not set(served).issuperset(self.app.bus.queue_names())

    def _skip_to_next(self) -> bool:
        times = []
        for queue in self.app.bus.queue_names():
            sizes = self._broker.run(queue, model.Stats()).sizes
            if sizes[State.SCHEDULED] or sizes[State.PENDING] or sizes[State.BLOCKED]:
                reply = self._broker.run(queue, model.Exchange(promote=True))
                state = self._broker.snapshot(queue)
                # A schedule's next tick is not a job that is waiting.
                if state.subqueues:
                    times += [time - reply.now for time in self._ends_of_waits(queue)]
                elif state.scheduled or state.timers or reply.wake != state.ticks.earliest():
                    times += [reply.wake - reply.now] if reply.wake else []
        if times:
            self.advance(min(times) / SECOND)
        return bool(times)

    def _ends_of_waits(self, queue: str) -> list[int]:
        """Not the times when a queue only asks its limiters again, which may go on for ever."""
        state = self._broker.snapshot(queue)
        timers = state.timers.times.items()
        times = [time for name, time in timers if not name.startswith("l")]
        times += filter(None, [state.scheduled.earliest()])
        pending = (job for job in state.rows.values() if job.state is State.PENDING)
        firsts = {
            (job.needs, job.group): job
            for job in sorted(pending, key=lambda job: (-job.priority, job.id), reverse=True)
        }
        for reason in block(reasons_for(BLOCKING, self._broker, queue, [*firsts.values()])):
            if reason.until:
                times.append(validation.instant("until", reason.until))
            elif reason.code == "no-worker":  # Its limiters have room by now.
                times += [time for name, time in timers if name.startswith("l")]
        return times
