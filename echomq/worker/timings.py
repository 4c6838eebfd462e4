"""How long each task's jobs ran and waited, as histograms that the next heartbeat takes."""

from __future__ import annotations

import random
import threading
from collections import defaultdict
from collections.abc import Sequence
from itertools import islice
from typing import Any, Protocol

from echomq.model import Job, Timing
from echomq.model.job import SECOND
from echomq.model.task_counts import TASKS_AT_ONCE, bin_of
from echomq.tasks.task import Task

EXACT = 1000  # Between two heartbeats, so many runs of a task all count. The rest are sampled.
_SAMPLE = 4  # About how many of a task's runs in one exchange then stand for them all.
_random = random.Random()  # A program may have seeded the shared one.


class Settled(Protocol):
    job: Job
    task: Task[Any, Any, Any]
    took: float | None


class Timings:
    """Those of one queue. Any thread may call it."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._tasks: dict[str, Timing] = {}
        self._counts: dict[str, int] = {}
        self.is_behind = False  # The last `take` left some.

    def add(self, runs: Sequence[Settled], names: Sequence[str]) -> None:
        """Count some settled runs. `names` has the names of their tasks, in any order."""
        with self._lock:
            if names.count(names[0]) == len(names):
                return self._add(runs) if names[0] else None
            by_task = defaultdict(list)
            for run in runs:
                by_task[run.task].append(run)
            for task, each in by_task.items():
                if task:
                    self._add(each)

    def _add(self, runs: Sequence[Settled]) -> None:
        name, weight = runs[0].task.name, 1
        if name not in self._tasks:
            self._tasks[name], self._counts[name] = Timing(name, {}, {}), 0
        _, took, waited = self._tasks[name]
        is_busy = self._counts[name] >= EXACT
        self._counts[name] += len(runs)
        if is_busy and len(runs) >= 2 * _SAMPLE:
            weight = len(runs) // _SAMPLE
            runs = runs[int(_random.random() * weight) :: weight]
        for run in runs:
            if run.took is not None:
                key = bin_of(run.took * SECOND)
                took[key] = took.get(key, 0) + weight
                key = bin_of(run.job.waited)
                waited[key] = waited.get(key, 0) + weight

    def take(self) -> list[Timing]:
        """As many as one heartbeat may carry, from those that have waited longest."""
        with self._lock:
            taken = [*islice(self._tasks.values(), TASKS_AT_ONCE)]
            for timing in taken:
                del self._tasks[timing.task], self._counts[timing.task]
            self.is_behind = bool(self._tasks)
        return taken
