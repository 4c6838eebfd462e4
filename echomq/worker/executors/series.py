"""A series: short jobs that are sent to a child together, and that it runs in turn, in one slot.

Waking the worker for each would cost more than the job. So the two share a side channel: two
pipes, on which neither ever waits.

- The worker writes a byte, a ticket, for each job after the first. The child must read one before
  it starts such a job. The worker recalls the rest by reading them itself, and the kernel gives
  each byte to only one of them. So the worker then knows which job is the last to have started.
- The child writes each outcome there before it reads the next ticket, so a crash loses none.

A job that sends the worker a message is the last of its series, so every message is about that job.
"""

from __future__ import annotations

import contextlib
import multiprocessing
import os
import pickle
import struct
import threading
import time
from collections.abc import Callable
from multiprocessing.connection import Connection
from typing import Any

from echomq.forks import keep_from_children
from echomq.model import Nack
from echomq.tasks.context import Stop
from echomq.worker.run import AnyTask, Run
from echomq.worker.slots import Slots

Outcome = tuple[float, bytes, Nack | None, int]  # Seconds taken, result, nack and records used.

RECALL_AFTER = 0.01  # No job waits for longer behind a slow one.
_SPAN = 0.004  # About how long a series should take.
_PER_ARGUMENT_BYTE = _SPAN / (128 << 10)  # So that a series fits in a socket's buffer,
_PER_RESULT_BYTE = _SPAN / (64 << 10)  # and its results in a pipe's.
_LONG = 2 * _SPAN  # No job counts for more, so a task's rare slow job is soon forgotten.
_READ = 64 << 10
_HEAD = struct.Struct("dIII")  # Of an outcome: seconds, records, and the sizes of result and nack.


class SideChannel:
    """The worker's side. The child is given `far_ends`."""

    def __init__(self) -> None:
        self._unused, self._tickets = multiprocessing.Pipe(duplex=False)
        self._outcomes, far_end = multiprocessing.Pipe(duplex=False)
        self.far_ends = self._unused, far_end
        for end in (self._tickets, self._outcomes, *self.far_ends):
            os.set_blocking(end.fileno(), False)
        for end in (self._tickets, self._outcomes):
            keep_from_children(end, end.fileno())

    def note_started(self) -> None:
        """The child has its ends. The worker keeps one of them, to read tickets back."""
        keep_from_children(self._unused, self._unused.fileno())
        self.far_ends[1].close()

    def give_tickets(self, count: int) -> int:
        """Gives how many the system took."""
        try:
            return os.write(self._tickets.fileno(), bytes(count))
        except OSError:
            return 0

    def recall_tickets(self) -> int:
        """Gives how many were unused."""
        return len(_read_all(self._unused.fileno()))

    def read_outcomes(self) -> list[Outcome]:
        """The last may have been cut short, and is then left out."""
        data, outcomes = _read_all(self._outcomes.fileno()), []
        end, size, head = 0, len(data), _HEAD.size
        while (start := end + head) <= size:
            took, records, result_size, nack_size = _HEAD.unpack_from(data, end)
            middle = start + result_size
            if (end := middle + nack_size) <= size:
                nack = pickle.loads(data[middle:end]) if nack_size else None
                outcomes.append((took, data[start:middle], nack, records))
        return outcomes

    def close(self) -> None:
        for end in (self._tickets, self._outcomes, self._unused):
            end.close()


def _read_all(descriptor: int) -> bytes:
    data = b""
    with contextlib.suppress(BlockingIOError):
        while more := os.read(descriptor, _READ):
            data += more
    return data


class FarSide:
    """The child's side."""

    def __init__(self, tickets: Connection[Any, Any], outcomes: Connection[Any, Any]) -> None:
        self._tickets, self._outcomes = tickets.fileno(), outcomes.fileno()

    def move_on(self, took: float, run: Run) -> bool:
        """Leave a run's outcome and take a ticket. False if the series ends here."""
        nack = pickle.dumps(run.nack) if run.nack else b""
        data = _HEAD.pack(took, run.records_used, len(run.result), len(nack)) + run.result + nack
        try:
            return os.write(self._outcomes, data) == len(data) and bool(os.read(self._tickets, 1))
        except OSError:
            return False


class Planner:
    """Chooses the jobs of a series, by what their tasks' last jobs took. Any thread may call it."""

    def __init__(self, slots: Slots) -> None:
        self._slots = slots
        self._seconds: dict[AnyTask, float] = {}  # A moving mean. An update may be lost.

    def note(self, run: Run, took: float) -> None:
        """For a job that has ended."""
        seconds = took + len(run.result) * _PER_RESULT_BYTE
        mean = self._seconds.get(run.task, _LONG)
        self._seconds[run.task] = mean + ((seconds if seconds < _LONG else _LONG) - mean) / 8

    def take(self, first: Run, most: int) -> list[Run]:
        """`first` and the runs that are next in line, or nothing if it should go alone."""
        ready, seconds = self._slots.ready, self._seconds
        source, executor, priority = first.source, first.executor, first.job.priority
        most = min(most, 1 + -(-len(ready) // self._slots.concurrency))  # Other slots get a share.
        runs: list[Run] = []
        run, left = first, _SPAN
        with contextlib.suppress(IndexError):
            last = ready[-1]
            if last.source is source and last.job.priority < priority:
                return []  # Another slot would start that one ahead of some of these.
            while True:
                left -= seconds.get(run.task, _LONG) + len(run.job.payload) * _PER_ARGUMENT_BYTE
                # A rate or a permit depends on when the job starts, which would be known late.
                is_plain = not (run.costly or run.grant or run.stop or run.members)
                if left < 0 or not (is_plain and run.source is source and run.executor is executor):
                    if runs:
                        self._slots.put_back([run])
                    break
                runs.append(run)
                if len(runs) >= most:
                    break
                run = ready.popleft()
        return runs if len(runs) > 1 else []


class Series:
    """One series in the worker. Only its first run is in `Slots.running` until it is recalled."""

    def __init__(self, runs: list[Run], side: SideChannel, kill: Callable[[], None]) -> None:
        self._runs, self._side, self._kill = runs, side, kill
        self._unused: list[Outcome] = []
        self._lock = threading.Lock()  # For the next two.
        self._count = 1 + side.give_tickets(len(runs) - 1)
        self._is_recalled = False

    def recall(self) -> int:
        """Let no more jobs start, and say how many have. Any thread may call it."""
        with self._lock:
            if not self._is_recalled:
                self._is_recalled = True
                self._count -= self._side.recall_tickets()
            return self._count

    def stop_first(self) -> None:
        """If the child has gone on to another job, there is nothing left to stop."""
        if self.recall() == 1:
            self._kill()

    def finish_all_but_last(self, slots: Slots, planner: Planner) -> Run:
        """Record the jobs that the child has left behind, and give the one that has the slot."""
        run, *others = self._runs[: self.recall()]
        outcomes = self._side.read_outcomes()
        run.interrupt, self._unused = None, outcomes[len(others) :]
        for following, outcome in zip(others, outcomes[: len(others)], strict=True):
            took, run.result, run.nack, run.records_used = outcome
            planner.note(run, took)
            following.started = run.started + took
            run.started = time.monotonic() - took  # As `finish` takes the time from this.
            if run.stop is Stop.TIMEOUT and took < (run.task.policy.timeout or 0):
                run.stop = None  # It was charged with the time of those after it.
            slots.finish(run, following)
            run = following
        if others:
            run.source.event.set()
        return run

    def last_outcome(self) -> Outcome | None:
        """For when the child has died: that of the last job, if it had ended."""
        return next(iter(self._unused or self._side.read_outcomes()), None)
