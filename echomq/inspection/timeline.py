"""A job's last runs: how long each waited, when and where it ran, and how it ended."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from datetime import datetime

from echomq import ids
from echomq.model import Ending, Fault, Job, RunEnd, State
from echomq.model.job import SUSPENDED, moment
from echomq.model.tuning import MAX_RUNS
from echomq.queue import Queue
from echomq.styles import BLOCKING, block

__all__ = ["JobRun"]

_FAULTS = (Ending.FAILED, Ending.LOST)
_BLOCKED = (Ending.WAITED, Ending.GATHERED)
_WORDS = {
    "waited": "waited for a signal",
    "gathered": "waited for its children",
    "deferred": "put off",
    "full": "put off: server full",
    "queue-full": "put off: queue full",
    "lost": "lost its lease",
}


@dataclass(frozen=True)
class JobRun:
    """One lease. `outcome` is "running", "lease expired", "completed", "timed out" or an ending."""

    attempt: int  # As `current().attempt` and the log have it.
    resumed: bool  # It went on after a durable wait, so it is no new run.
    ready: datetime | None  # Since when it could have started, if that is known.
    started: datetime  # When it was claimed.
    ended: datetime | None  # For a lost lease, when that was noticed.
    worker: str | None
    outcome: str
    error: str | None
    due: datetime | None  # When its backoff, sleep or snooze was to end.

    @property
    def outcome_text(self) -> str:
        return _WORDS.get(self.outcome, self.outcome)


def runs_of(queue: Queue, job: Job, faults: Sequence[Fault]) -> list[JobRun]:
    """Oldest first, and without the claims that were given back."""
    ends, errors = {end.token: end for end in job.ends}, {f.token: f.error for f in faults}
    starts = {start.token: start for start in (*job.runs, job.last_run) if start}
    is_open = job.state in (State.ACTIVE, State.COMPLETED)
    runs: list[JobRun] = []
    before: RunEnd | None = None
    for token, start in starts.items():
        if not (end := ends.get(token)) and not (is_open and token == job.attempts):
            continue
        attempt = end.attempt if end else job.failures + job.lost + 1
        started, ready = moment(start.started), None
        if not before and len(job.runs) < MAX_RUNS and token <= min(errors, default=token):
            ready = ids.time_of(job.id)
        elif before and before.how not in _BLOCKED:
            was_replayed = before.how in _FAULTS and attempt <= before.attempt
            ready = None if was_replayed else runs[-1].due or runs[-1].ended
        ended = moment(start.started + end.took) if end else None
        is_due = end and end.delay and end.how not in _BLOCKED
        runs.append(
            JobRun(
                attempt=attempt,
                resumed=bool(before and before.how in SUSPENDED),
                ready=ready and min(ready, started),
                started=started,
                ended=ended or (job.since if job.state is State.COMPLETED else None),
                worker=block(queue.worker_name(BLOCKING, start)),
                outcome=_outcome(job, end, errors.get(token, "")),
                error=errors.get(token) if end and end.how is Ending.FAILED else None,
                due=moment(start.started + end.took + end.delay) if end and is_due else None,
            )
        )
        before = end
    return runs


def _outcome(job: Job, end: RunEnd | None, error: str) -> str:
    if end:
        return "timed out" if error.startswith("JobTimeout: ") else end.how.value
    if job.state is State.COMPLETED:
        return "completed"
    return "lease expired" if job.lease_expired else "running"


def attempt_of(job: Job, faults: Sequence[Fault], position: int) -> int:
    """The number of the attempt that one of the job's last faults ended."""
    noted = (end.attempt for end in job.ends if end.token == faults[position].token)
    ever = job.faults - len(faults) + position + 1
    since_replay = ever - (job.faults - job.failures - job.lost)
    return next(noted, since_replay if since_replay > 0 else ever)
