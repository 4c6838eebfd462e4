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
    TIMEOUT = "timeout"
    LEASE_LOST = "lease lost"
    SHUTDOWN = "shutdown"


class Context(Durable):
    stop: Stop | None
    granted_at = 0  # When its limiters let it start, by their clock.

    @property
    def id(self) -> str:
        return self.job.id

    @property
    def attempt(self) -> int:
        """1 at first, and one more for each failure and lost lease."""
        return self.job.failures + self.job.lost + 1

    @property
    def group(self) -> str | None:
        return self.job.group

    @property
    def tags(self) -> dict[str, str]:
        return dict(self.job.tags)

    @property
    def waited(self) -> float:
        """For how many seconds the job had been pending. Only an app with middleware asks."""
        return self.job.waited / SECOND

    @property
    def cancelled(self) -> bool:
        """Whether the job should stop now; `stop` says why. A thread has to look for itself."""
        return self.stop is not None

    def raise_if_cancelled(self) -> None:
        if self.stop is not None:
            kind = JobTimeout if self.stop is Stop.TIMEOUT else JobCancelled
            raise kind(f"{self.id} was told to stop: {self.stop}")

    @property
    def headers(self) -> Mapping[str, str]:
        headers = envelope.headers_of(self.job.payload)
        return {name: value for name, value in headers.items() if not name.startswith("@")}

    @property
    def tick(self) -> datetime | None:
        """When the schedule that made this job was due."""
        tick = envelope.headers_of(self.job.payload).get(envelope.TICK)
        return None if tick is None else moment(tick)

    async def _progress(self, style: Style, value: Any) -> None:
        """Tell those who watch the job. The value is anything that encodes to 1 KiB."""
        packed = encoded(self.task.app.codec, "progress", value, validation.MAX_PROGRESS)
        id, token = self.lease()
        verdict = await self.queue.progress_coalescer.submit(style, Progress(id, token, packed))
        require_lease(verdict, id, token)

    progress, aprogress = twins(_progress)

    async def _emit(self, style: Style, value: Any) -> None:
        """Add a chunk to the job's stream. The value is anything that encodes to 64 KiB.

        It is stored in the background, and before the job's outcome. Raises TooLarge past a limit,
        and LeaseLost once an earlier chunk was refused.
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
        """Start no jobs of this group for a time; of the whole queue if asked, or with no group."""
        target = self.queue if queue or not self.group else self.queue.group(self.group)
        await target.hold_for(style, duration)

    hold, ahold = twins(_hold)

    async def _spend(self, style: Style, limiter: Limiter, cost: int) -> None:
        """Give the job's true cost to one of its limiters, in place of the estimate.

        More is taken from the budget, even past its limit. Less is given back.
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
    """The job that is running here."""
    try:
        return running.get()  # type: ignore[no-any-return]
    except LookupError:
        raise EchoMQError("current() works only inside a job that a worker is running") from None
