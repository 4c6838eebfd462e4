"""A job whose enqueue meets a full queue. It waits where it is, and lends its slot meanwhile.

Waiting must not be what keeps the queue full. Where it would be, the job writes past the cap:
starting it again would repeat what it has enqueued, and might never end.
"""

from __future__ import annotations

import time
from typing import TypeVar

from echomq import model
from echomq.backends.base import Backend
from echomq.errors import QueueFull
from echomq.model import Job, LimiterState, State, Summary, limits
from echomq.model.tuning import BATCH
from echomq.queue.backpressure import RoomWait, Write
from echomq.queue.needs import read_needs
from echomq.styles import Style
from echomq.worker.logs import logger
from echomq.worker.run import Run

R = TypeVar("R")

_NOTE_AFTER = 0.5  # A shorter wait is neither logged nor shown.
_FIRST_LOOK, _RAREST_LOOK = 1.0, 30.0  # For a deadlock.


def place_of(full: QueueFull) -> str:
    """As `Job.full_queue` has it."""
    return full.queue if full.group is None else f"{full.queue} {full.group}"


def _waits_for(job: Job) -> str | None:
    """The full queue that an active job waits for."""
    is_waiting = job.full_queue and job.stalled == job.attempts
    return job.full_place[0] if is_waiting else None


class JobWait(RoomWait):
    def __init__(self, style: Style, backend: Backend, run: Run, timeout: float) -> None:
        super().__init__(style, backend, timeout)
        self._run, self._is_lent = run, False
        self._noted = ""
        self._idle_at: int | None = None  # The full queue's count of claims, if it was found idle.
        self._counted_at = self._look_at = self.began
        self.check_every = min(_NOTE_AFTER, (run.task.policy.timeout or 8) / 8)

    async def write(self, full: QueueFull, write: Write[R]) -> R:
        run = self._run
        if place_of(full) in run.passed_caps:
            return await write(True)
        self._is_lent = not run.is_forked and await run.executor.lend_slot(run, self.style, ())
        try:
            return await super().write(full, write)
        finally:
            if self._is_lent:
                await run.executor.reclaim_slot(run, self.style)
            self._extend_timeout()
            if self._noted:
                await run.note_stall(self.style, False)

    def _extend_timeout(self) -> None:
        run, before, self._counted_at = self._run, self._counted_at, time.monotonic()
        if not (run.is_forked or run.ended):
            run.executor.extend_timeout(run, self._counted_at - before)

    async def must_pass(self, full: QueueFull) -> bool:
        run, now, place = self._run, time.monotonic(), place_of(full)
        if run.stop or run.ended:
            raise full
        self._extend_timeout()
        if self._noted != place and now >= self.began + _NOTE_AFTER:
            self._noted = place
            await run.note_stall(self.style, True, place)
            if run.source.count_put_off():
                text = "%s %s waits for room, with no retry spent: %s"
                logger.warning(text, run.task.name, run.id, full)
        if now < self._look_at:
            return False
        is_first_look = self._look_at == self.began
        self._look_at = now + min(max(now - self.began, _FIRST_LOOK), _RAREST_LOOK)
        if await self._is_deadlocked(full, is_first_look):
            run.passed_caps = {*run.passed_caps, place}
            return True
        if not (self._is_lent or run.has_unsaved_work or run.is_forked):
            raise full  # It is put off, as the worker has too many that wait.
        return False

    async def _is_deadlocked(self, full: QueueFull, is_first_look: bool) -> bool:
        backend = self.backend
        # Nothing moves a test's clock, or ends a pause, while its jobs are drained.
        is_frozen = backend.is_private and not backend.has_real_clock
        if not self._is_lent and await self._leads_back(full.queue):
            return True
        if is_first_look and not (is_frozen or full.queue == self._run.queue.name):
            return False  # Most waits are short, and cost no more reads.
        summary = await backend.send(self.style, full.queue, model.Stats())
        if await self._is_stopped(full, summary):
            return is_frozen
        if await self._fills_a_limit(full) and await self._leads_back(full.queue):
            return True
        # It has something that those jobs may need, and twice none of them has been running.
        may_block = is_frozen or not self._is_lent or await self._fills_a_limiter()
        before, self._idle_at = self._idle_at, None
        if may_block and await self._is_idle(full):
            self._idle_at = 0 if full.group else summary.totals.claimed
        return before is not None and before == self._idle_at

    async def _active(self, queue: str) -> list[Job]:
        command = model.List(State.ACTIVE, 0, BATCH, False, False)
        return [*filter(None, await self.backend.send(self.style, queue, command))]

    async def _group(self, queue: str, group: str | None) -> LimiterState:
        found = await self.backend.send(self.style, queue, model.Groups([group])) if group else []
        return found[0][1] if found else limits.IDLE

    async def _leads_back(self, queue: str) -> bool:
        """Whether it is the job's own queue, or its jobs wait for that one, directly or not."""
        own, found = self._run.queue.name, [queue]
        for name in found:
            if own in found:
                break
            found += {*filter(None, map(_waits_for, await self._active(name)))} - {*found}
        return own in found

    async def _is_stopped(self, full: QueueFull, summary: Summary) -> bool:
        """Whether a pause, a hold or a rate keeps the pending jobs from starting."""
        group = await self._group(full.queue, full.group)
        rates = summary.own.rate, limits.rules_of(group, summary.defaults).rate
        return any(
            limiter.paused or limits.opens_at(limiter, rate) > summary.now
            for limiter, rate in zip((summary.own, group), rates, strict=True)
        )

    async def _fills_a_limit(self, full: QueueFull) -> bool:
        """Whether jobs that wait for room hold all the places of this one's queue, or group."""
        run = self._run
        queue, group = run.queue.name, run.job.group
        summary = await self.backend.send(self.style, queue, model.Stats())
        scopes: list[tuple[str | None, int, int | None]] = []
        scopes.append((None, summary.sizes[State.ACTIVE], summary.own.concurrency))
        if group and (full.queue != queue or full.group in (None, group)):
            limiter = await self._group(queue, group)
            rules = limits.rules_of(limiter, summary.defaults)
            scopes.append((group, limiter.active, rules.concurrency))
        if not (reached := [name for name, active, most in scopes if most and active >= most]):
            return False
        working = await self._working(queue)
        return any(all(name not in (None, job.group) for job in working) for name in reached)

    async def _fills_a_limiter(self) -> bool:
        """Whether it has a place in a named limiter that has none left."""
        job = self._run.job
        if not job.needs:
            return False
        command = model.ReadLimiters([need.id for need in read_needs(job.needs, job.costs)])
        uses = await self.backend.send(self.style, model.LIMITERS, command)
        return any(use.concurrency and use.places >= use.concurrency for use in uses)

    async def _is_idle(self, full: QueueFull) -> bool:
        """Whether the full queue has workers, and none is at work on it, or on its full group."""
        status = await self.backend.send(self.style, full.queue, model.Status())
        return status.workers > 0 and not any(
            full.group in (None, job.group) for job in await self._working(full.queue)
        )

    async def _working(self, queue: str) -> list[Job]:
        """Its active jobs, but for those that wait for room."""
        mine = {member.id for member in self._run.members or (self._run,)}
        return [j for j in await self._active(queue) if j.id not in mine and not _waits_for(j)]
