"""Renewing leases, and hearing from that which jobs have been cancelled."""

from __future__ import annotations

import contextlib
import logging
import time

from echomq.errors import StoreError
from echomq.model import Extend, Verdict
from echomq.model.job import SECOND
from echomq.queue.batching import chunks
from echomq.tasks.context import Stop
from echomq.worker.run import Line, Run
from echomq.worker.slots import Slots

logger = logging.getLogger("echomq.worker")


class Keeper:
    def __init__(self, lines: list[Line], slots: Slots, lease: float) -> None:
        self._lines, self._slots = lines, slots
        self._lease = round(lease * SECOND)
        self.tick = min(0.4, lease / 4)

    def renew(self) -> None:
        before = time.monotonic() - self.tick / 2
        for line in self._lines:
            with contextlib.suppress(StoreError):  # The claimer reports outages.
                for runs in chunks(run for run in line.held.copy() if run.claimed < before):
                    self._renew(line, runs)
                self._hasten_retries(line)

    def _renew(self, line: Line, runs: list[Run]) -> None:
        command = Extend([(run.job.id, run.job.attempts) for run in runs], self._lease)
        verdicts = line.queue.backend.run(line.queue.name, command, fail_fast=True)
        for run, verdict in zip(runs, verdicts, strict=True):
            if verdict is Verdict.CANCELLING:
                self._slots.tell_to_stop(run, Stop.CANCELLED)
            elif verdict is not Verdict.OK and not run.stop and run in self._slots.running:
                logger.warning("%s %s has lost its lease; stopping it", run.task.name, run.id)
                self._slots.tell_to_stop(run, Stop.LEASE_LOST)

    def _hasten_retries(self, line: Line) -> None:
        """Those of handlers that were stuck and have ended, once their timeouts are settled."""
        for _ in range(len(line.hastenings)):
            retry = line.hastenings.popleft()
            if any(run.job.id == retry.id for run in line.held.copy()):
                line.hastenings.append(retry)
            else:
                line.queue.backend.run(line.queue.name, retry, fail_fast=True)
