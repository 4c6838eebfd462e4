"""What the executors of a worker process have in common."""

from __future__ import annotations

import contextlib
import time
from abc import abstractmethod
from collections import deque
from collections.abc import Sequence

from echomq.errors import StoreError
from echomq.model import Channel, Job, Prioritize
from echomq.queue import validation
from echomq.queue.batching import chunks
from echomq.queue.watching import Key, by_queue
from echomq.styles import Style
from echomq.worker.appends import BUFFER_BYTES, Appender, Buffer
from echomq.worker.backpressure import JobWait
from echomq.worker.lifecycle import Lifecycle
from echomq.worker.logs import logger
from echomq.worker.run import Executor, Run
from echomq.worker.slots import Slots

TICK = 0.02  # How often `check` is called while there are jobs.
START_WITHIN = 0.04  # A job that has not started by then is given back, for other workers.
_RESUME_WITHIN = 1.0  # How long a job whose wait has ended waits to have a slot again.


class LocalExecutor(Executor):
    most_lent = 1000  # Each job that has lent its slot still has a thread or a task.
    job_wait = JobWait

    def __init__(self, slots: Slots, lifecycle: Lifecycle) -> None:
        self.slots, self.lifecycle = slots, lifecycle
        self.inbox = deque()
        self.is_closed = False

    @abstractmethod
    def check(self, now: float) -> bool:
        """On the timeouts thread: see to runs that have not started. True if it gave some back."""

    async def lend_slot(self, run: Run, style: Style, keys: Sequence[Key]) -> bool:
        slots, awaited = self.slots, by_queue(keys)
        served = [queue for queue in slots.queues if queue.name in awaited]
        # Else the slot could go to more jobs like this one, which would wait in their turn.
        priority = min(run.job.priority + 1, validation.MAX_PRIORITY)
        for queue in served:
            with contextlib.suppress(StoreError):
                for ids in chunks(awaited[queue.name]):
                    await run.queue.backend.send(style, queue.name, Prioritize(ids, priority), True)
        if not (is_lent := slots.lend(run, max(self.most_lent, 4 * slots.concurrency))):
            text = "%s %s keeps its slot while it waits, as %d are lent already"
            logger.warning(text, run.task.name, run.id, len(slots.lent))
        for queue in served:
            queue.recheck()  # In a burst, nothing else would until the next poll.
        return is_lent

    async def reclaim_slot(self, run: Run, style: Style) -> None:
        if self.slots.reclaim(run, granted := style.event()) and not run.stop:
            await granted.wait(_RESUME_WITHIN)

    def extend_timeout(self, run: Run, seconds: float) -> None:
        run.started = min(run.started + seconds, time.monotonic())

    def append(self, run: Run, channel: Channel, entry: bytes) -> bool:
        if channel is Channel.LOG:
            for member in run.members or (run,):
                self._buffer(run, member.job, channel).add_to_log(entry, member.attempt)
            return False
        buffer = self._buffer(run, run.job, channel)
        buffer.add(entry)
        return buffer.unsent > BUFFER_BYTES

    def _buffer(self, run: Run, job: Job, channel: Channel) -> Buffer:
        """Of several threads that come here at once, all get the same one."""
        buffers: dict[object, Buffer] = vars(run).setdefault("buffers", {})
        if buffer := buffers.get((job.id, channel)):
            return buffer
        appenders, queue = self.slots.appenders, run.queue
        appender = appenders.setdefault(queue.name, Appender(queue, self.lifecycle))
        return buffers.setdefault((job.id, channel), Buffer(job, channel, appender))

    async def flush(self, run: Run, style: Style, down_to: int = 0) -> None:
        if run.buffers and (buffer := run.buffers.get((run.id, Channel.STREAM))):
            await buffer.drain(style, run, down_to)
