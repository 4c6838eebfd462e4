"""What `echomq top` shows, refreshed again and again."""

from __future__ import annotations

from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass, replace
from datetime import UTC, datetime

from echomq.inspection.dead import DeadCounter, ErrorGroup
from echomq.inspection.listing import JobRow, jobs
from echomq.inspection.queues import QueueSummary, summaries
from echomq.inspection.rates import Rates, history
from echomq.inspection.workers import WorkerInfo, workers
from echomq.model import Sample, State, Totals
from echomq.model.job import SECOND
from echomq.queue import Bus

_SMOOTHING = 5  # Refreshes.
_DETAILED = 12  # Queues whose jobs and history are read.
_TREND = 160  # Seconds.
_RUNNING = 32
_ERRORS = 50
_COUNTING = 0.5  # Seconds that one refresh may spend on counting dead jobs.


@dataclass(frozen=True)
class Overview:
    queues: list[QueueSummary]  # Those in use first. `recent` covers only the last few refreshes.
    trends: dict[str, list[float]]  # Jobs completed a second, in the last minutes.
    workers: list[WorkerInfo]
    running: list[JobRow]  # Of some from each queue, the longest-running first.
    deaths: list[ErrorGroup]  # The largest, over all the queues, the latest first.
    uncounted: int  # Dead jobs that are not in those yet.
    now: datetime


class Overviews:
    def __init__(self, bus: Bus, queues: Sequence[str] = ()) -> None:
        self._bus, self._names = bus, [*dict.fromkeys(queues)]
        self._dead = DeadCounter()
        self._samples: dict[str, deque[Sample]] = {}

    def take(self) -> Overview:
        found = [self._with_live_rates(queue) for queue in summaries(self._bus, self._names)]
        found.sort(key=lambda queue: not any(queue.counts.values()) and not queue.workers)
        detailed = [self._bus.queue(queue.name) for queue in found[:_DETAILED]]
        running = [job for q in detailed for job in jobs(q, State.ACTIVE, limit=_RUNNING).jobs]
        queues = [self._bus.queue(queue.name) for queue in found]
        dead = self._dead.count(queues, limit=_ERRORS, seconds=_COUNTING)
        deaths = dead.groups
        times = [queue.now for queue in found] + [job.since for job in running]
        return Overview(
            queues=found,
            trends={q.name: [rates.completed for rates in history(q, _TREND)] for q in detailed},
            workers=workers(self._bus, self._names, lost=True),
            running=sorted(running, key=lambda job: job.since),
            deaths=sorted(deaths, key=lambda group: group.last, reverse=True),
            uncounted=dead.total - dead.scanned,
            now=max([*times, *(group.last for group in deaths)], default=datetime.now(UTC)),
        )

    def _with_live_rates(self, queue: QueueSummary) -> QueueSummary:
        counts = queue.completed_total, queue.cancelled_total, queue.failed_total
        totals = Totals(*counts, queue.started_total, round(queue.started_waited_total * 1000))
        sample = Sample(round(queue.now.timestamp() * SECOND), queue.counts[State.PENDING], totals)
        samples = self._samples.setdefault(queue.name, deque(maxlen=_SMOOTHING))
        if samples and (
            totals.completed < samples[-1].totals.completed or sample.at < samples[-1].at
        ):
            # The server was wiped, or its clock stepped back.
            samples.clear()
        if samples and sample.at - samples[0].at >= SECOND // 2:
            queue = replace(queue, recent=Rates.between(samples[0], sample))
        samples.append(sample)
        return queue
