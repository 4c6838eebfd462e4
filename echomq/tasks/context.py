"""`current()`: the running job, as its handler sees it."""

from __future__ import annotations

from collections.abc import Mapping
from datetime import datetime
from enum import StrEnum
from typing import Any

from echomq.backends.base import running
from echomq.errors import OUTAGES, EchoMQError, JobCancelled, JobTimeout
from echomq.model import Ending, NackKind, Progress
from echomq.model.job import SECOND, moment
from echomq.queue import validation
from echomq.queue.limiters import Charge, Limiter, checked_limiters
from echomq.queue.needs import read_needs
from echomq.queue.queue import require_lease
from echomq.queue.validation import Duration
from echomq.styles import Style, twins
from echomq.tasks import envelope
from echomq.tasks.handle import encoded
from echomq.tasks.retries import Fail
from echomq.tasks.steps.durable import Durable
from echomq.tasks.steps.records import Suspend
from echomq.tasks.streams import MAX_CHUNK, Emitter


class Stop(StrEnum):
    """Why a running job was told to stop."""

    CANCELLED = "cancelled"
    """The job was cancelled."""
    TIMEOUT = "timeout"
    """The attempt ran past its task's `timeout`."""
    LEASE_LOST = "lease lost"
    """The worker no longer holds the job, so another worker may be running it."""
    SHUTDOWN = "shutdown"
    """The worker is stopping, and its grace period is over."""


class Context(Durable):
    """The running job, as its task sees it. `current` returns it, and middleware is given it.

    Attributes:
        task: The `Task` that is running.
        queue: The `Queue` that the job came from.
    """

    stop: Stop | None
    """Why the job was told to stop, or None if it was not."""
    granted_at = 0  # When its limiters let it start, by their clock.

    @property
    def id(self) -> str:
        """The job's id. It is the same in every attempt, so it can be an idempotency key."""
        return self.job.id

    @property
    def attempt(self) -> int:
        """The number of this attempt: 1 at first, plus 1 for each failure and lost lease."""
        return self.job.failures + self.job.lost + 1

    @property
    def group(self) -> str | None:
        """The job's group, or None."""
        return self.job.group

    @property
    def tags(self) -> dict[str, str]:
        """The job's tags."""
        return dict(self.job.tags)

    @property
    def waited(self) -> float:
        """For how many seconds the job had been pending. It needs `App.around_run` middleware."""
        return self.job.waited / SECOND

    @property
    def cancelled(self) -> bool:
        """Whether the job should stop now. `stop` says why.

        Python cannot interrupt a thread, so a long `def` task should check this regularly.
        """
        return self.stop is not None

    def raise_if_cancelled(self) -> None:
        """Raise an exception if the job should stop now. Call it in the loop of a long task.

        Raises:
            JobTimeout: The attempt ran past its timeout.
            JobCancelled: The job was told to stop for any other reason.
        """
        if self.stop is not None:
            kind = JobTimeout if self.stop is Stop.TIMEOUT else JobCancelled
            raise kind(f"{self.id} was told to stop: {self.stop}")

    @property
    def headers(self) -> Mapping[str, str]:
        """The headers that `Task.using` or enqueue middleware gave the job."""
        headers = envelope.headers_of(self.job.payload)
        return {name: value for name, value in headers.items() if not name.startswith("@")}

    @property
    def tick(self) -> datetime | None:
        """When the schedule that made this job was due, or None if no schedule made it."""
        tick = envelope.headers_of(self.job.payload).get(envelope.TICK)
        return None if tick is None else moment(tick)

    async def _progress(self, style: Style, value: Any) -> None:
        """Report how far the job has come, for `Handle.status` and `Handle.updates`.

        Args:
            value: Any value that encodes to at most 1 KiB. It replaces the previous one.

        Raises:
            TooLarge: The value is over that limit.
            LeaseLost: This worker no longer holds the job.
        """
        packed = encoded(self.task.app.codec, "progress", value, validation.MAX_PROGRESS)
        id, token = self.lease()
        verdict = await self.queue.progress_coalescer.submit(style, Progress(id, token, packed))
        require_lease(verdict, id, token)

    progress, aprogress = twins(_progress)

    async def _emit(self, style: Style, value: Any) -> None:
        """Add a chunk to the job's stream, for `Handle.stream`.

        The chunk is stored in the background, and always before the job's outcome.

        Args:
            value: Any value that encodes to at most 64 KiB.

        Raises:
            TooLarge: The chunk or the whole stream is over its limit.
            LeaseLost: An earlier chunk was refused, as this worker no longer holds the job.
        """
        self.lease()
        packed = encoded(self.task.app.codec, "the chunk", value, MAX_CHUNK)
        emitter = self.emitter or await self._start_emitting(style)
        await self.append_chunks(style, emitter.entries_for(packed))

    emit, aemit = twins(_emit)

    async def _start_emitting(self, style: Style) -> Emitter:
        if self.task.batch:
            raise Fail(f"{self.task.name} runs in batches, so it has no one job to emit for")
        try:
            emitter = await Emitter.after_earlier_runs(style, self.queue, self.job, self.attempt)
        except OUTAGES as error:  # That is not the job's failure.
            raise Suspend(NackKind.RELEASE, SECOND, Ending.INTERRUPTED) from error
        # Of several threads or tasks that come here at once, all get the same one.
        return vars(self).setdefault("emitter", emitter)  # type: ignore[no-any-return]

    async def append_chunks(self, style: Style, entries: list[bytes]) -> None:
        """Hand packed chunks to the worker."""
        raise NotImplementedError

    async def _hold(self, style: Style, duration: Duration, *, queue: bool = False) -> None:
        """Start no more jobs of this job's group for a time, for example after an HTTP 429.

        Args:
            duration: How long the hold lasts. It never shortens an earlier hold.
            queue: Hold the whole queue. That also happens if the job has no group.
        """
        target = self.queue if queue or not self.group else self.queue.group(self.group)
        await target.hold_for(style, duration)

    hold, ahold = twins(_hold)

    async def _spend(self, style: Style, limiter: Limiter, cost: int) -> None:
        """Replace the job's estimated cost with its true cost, once you know it.

        A higher cost is taken from the budget, even past its limit. A lower one gives some back.

        Args:
            limiter: One of the limiters in the task's `limits`.
            cost: The true cost, 0 or more.

        Raises:
            Fail: The task does not use this limiter, or is a batch task.
        """
        name = checked_limiters([limiter])[0].name
        if self.task.batch:
            raise Fail(f"{self.task.name} runs in batches, so it has no one job to spend for")
        needs = {need.name: need for need in read_needs(self.job.needs, self.job.costs)}
        if name not in needs:
            raise Fail(f"{self.task.name} does not have the limiter {name!r} in its limits")
        charge = Charge(self.queue.backend, needs[name], self.granted_at)
        await vars(self).setdefault("charges", {}).setdefault(name, charge).correct(style, cost)

    spend, aspend = twins(_spend)

    def __repr__(self) -> str:
        return f"<Context of {self.task.name} {self.id}>"


def current() -> Context:
    """Return the `Context` of the job that is running here.

    Raises:
        EchoMQError: No job is running, as when a task is called like a plain function.

    Example:
        >>> @app.task
        ... def which_attempt() -> int:
        ...     return current().attempt
        >>> handle = which_attempt.enqueue()
        >>> Worker(app).run(burst=True)
        >>> handle.result()
        1
    """
    try:
        return running.get()  # type: ignore[no-any-return]
    except LookupError:
        raise EchoMQError("current() works only inside a job that a worker is running") from None
