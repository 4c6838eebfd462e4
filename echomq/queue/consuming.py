"""A queue's verbs for those who claim its jobs. Each write is fenced by the lease's token."""

from __future__ import annotations

import logging
import time

from echomq.errors import StoreError
from echomq.model import Exchange, Exchanged, Extend, Job, Nack, NackKind, Progress, Verdict
from echomq.model.job import FOREVER, SECOND
from echomq.model.tuning import BATCH
from echomq.queue import checks
from echomq.queue.base import QueueBase, require_lease
from echomq.queue.checks import Duration
from echomq.styles import Style, twins

logger = logging.getLogger("echomq")


def report_missing(queue: str, reply: Exchanged) -> None:
    for id in reply.missing:
        logger.error("skipped %s on %s: its row is missing from the server", id, queue)


class Consuming(QueueBase):
    async def _exchange(self, style: Style, command: Exchange) -> Exchanged:
        reply = await self._send_and_relay(style, command)
        report_missing(self.name, reply)
        return reply

    async def _claim_many(
        self, style: Style, count: int, *, lease: Duration = 30, wait: Duration = 0
    ) -> list[Job]:
        """Lease up to `count` jobs, waiting up to `wait` for there to be any."""
        checks.whole("count", count, 0)
        lease_micros = checks.micros("lease", lease, positive=True)
        deadline = time.monotonic() + checks.seconds("wait", wait)
        jobs: list[Job] = []
        while len(jobs) < count:
            want = min(count - len(jobs), BATCH)
            command = Exchange(promote=True, reap=FOREVER, want=want, lease=lease_micros)
            try:
                reply = await self._exchange(style, command)
            except StoreError:
                if jobs:  # Raising would strand these until their leases ran out.
                    break
                raise
            jobs += reply.jobs
            if reply.more:
                continue
            if jobs or (left := deadline - time.monotonic()) <= 0:
                break
            due_in = (reply.wake - reply.now) / SECOND if reply.wake else 1
            await self.backend.wait(style, [self.name], min(left, due_in, 1))
        return jobs

    claim_many, aclaim_many = twins(_claim_many)

    async def _claim(self, style: Style, *, lease: Duration = 30, wait: Duration = 0) -> Job | None:
        """Lease the next job. Its `attempts` is the token that the other verbs need."""
        return next(iter(await self._claim_many(style, 1, lease=lease, wait=wait)), None)

    claim, aclaim = twins(_claim)

    async def _settle(self, style: Style, command: Exchange, id: str, token: int) -> None:
        reply = await self._exchange(style, command)
        require_lease(reply.refused.get(0, Verdict.OK), id, token)

    async def _complete(self, style: Style, id: str, token: int, result: bytes = b"") -> None:
        completion = (*checks.lease_of(id, token), checks.body("the result", result))
        await self._settle(style, Exchange(completions=[completion]), id, token)

    complete, acomplete = twins(_complete)

    async def _fail(
        self,
        style: Style,
        id: str,
        token: int,
        error: str = "failed",
        *,
        retry_in: Duration | None = None,
        traceback: str = "",
    ) -> None:
        """Record a failure. The job runs again after `retry_in` or, with none, is dead."""
        nack = Nack(
            *checks.lease_of(id, token),
            kind=NackKind.DIE if retry_in is None else NackKind.RETRY,
            delay=0 if retry_in is None else checks.micros("retry_in", retry_in),
            text=checks.clipped(str(error), checks.MAX_ERROR),
            traceback=checks.clipped(str(traceback), checks.MAX_TRACEBACK),
        )
        await self._settle(style, Exchange(nacks=[nack]), id, token)

    fail, afail = twins(_fail)

    async def _release(self, style: Style, id: str, token: int, *, delay: Duration = 0) -> None:
        """Give the job back with no failure counted."""
        nack = Nack(*checks.lease_of(id, token), NackKind.RELEASE, checks.micros("delay", delay))
        await self._settle(style, Exchange(nacks=[nack]), id, token)

    release, arelease = twins(_release)

    async def _extend(self, style: Style, id: str, token: int, lease: Duration = 30) -> bool:
        """Make the lease end `lease` from now. Says whether the job has been asked to stop."""
        command = Extend([checks.lease_of(id, token)], checks.micros("lease", lease, positive=True))
        [verdict] = await self._send(style, command)
        require_lease(verdict, id, token)
        return verdict is Verdict.CANCELLING

    extend, aextend = twins(_extend)

    async def _progress(self, style: Style, id: str, token: int, value: bytes) -> None:
        value = checks.body("progress", value, checks.MAX_PROGRESS)
        verdict = await self._send(style, Progress(*checks.lease_of(id, token), value))
        require_lease(verdict, id, token)

    progress, aprogress = twins(_progress)

    async def _promote(self, style: Style) -> int:
        """Make the jobs that are due pending, as every claim does. Gives how many there were."""
        total = 0
        while moved := (await self._exchange(style, Exchange(promote=True))).promoted:
            total += moved
        return total

    promote, apromote = twins(_promote)

    async def _reap(self, style: Style) -> int:
        """Take back the leases that have run out, as every claim does. Gives how many."""
        total = 0
        while moved := (await self._exchange(style, Exchange(reap=FOREVER))).reaped:
            total += moved
        return total

    reap, areap = twins(_reap)
