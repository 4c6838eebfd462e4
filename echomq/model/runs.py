"""When each of a job's attempts started, on which worker, and how it ended.

A claim writes none of this, as an active job's `at` is its start. A run is noted when its lease is
first renewed or ends. It holds a hash of the worker's name, and the queue has each name once.
A completion notes no end, as the job's own state and time tell it.
"""

import zlib
from typing import NamedTuple

from echomq.model.job import RESTARTED, Ending, Job, RunEnd, RunStart
from echomq.model.state import Draft
from echomq.model.tuning import MAX_NAMES, MAX_RUNS

__all__ = ["WorkerNames", "worker_key"]


def worker_key(name: str) -> int:
    """What stands for a worker in a row. It is never 0, which is a worker that is not known."""
    return zlib.crc32(name.encode()) or 1


def note_run(job: Job, worker: int) -> Job:
    """For a job that is active, or has just left that state."""
    if job.runs and job.runs[-1].token == job.attempts:
        return job
    return job._replace(runs=(*job.runs, RunStart(job.attempts, job.at, worker))[-MAX_RUNS:])


def note_end(q: Draft, job: Job, how: Ending, delay: int = 0) -> Job:
    """For a job that has just left `active`, before its failure is counted."""
    end = RunEnd(job.attempts, how, job.failures + job.lost + 1, max(q.now - job.at, 0), delay)
    restarts = job.restarts + (how in RESTARTED)
    return job._replace(ends=(*job.ends, end)[-MAX_RUNS:], restarts=restarts)


def note_worker(q: Draft, name: str) -> None:
    q.names = q.names.put(name, q.now)
    if len(q.names) > MAX_NAMES:
        q.names = q.names.drop(q.names.order.at(0)[1])


class WorkerNames(NamedTuple):
    """The names of the workers that were last heard from, whether or not they still run."""

    def apply(self, q: Draft) -> list[str]:
        return [name for _, name in q.names.order]
