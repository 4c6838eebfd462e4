"""Each schedule's latest runs. They are kept apart from the jobs, which may be gone by morning."""

from collections.abc import Sequence
from typing import NamedTuple

from echomq.model.job import Job, State
from echomq.model.state import Draft, ScheduleLog, ScheduleRun
from echomq.model.tuning import OLDER_FAILURES, RECENT_RUNS, RUN_ERROR

__all__ = ["ScheduleLogs"]

SKIPPED, MISSED = "skipped", "missed"


def log_of(q: Draft, name: str) -> ScheduleLog:
    return q.schedule_logs.get(name, ScheduleLog())


def save_log(q: Draft, name: str, log: ScheduleLog) -> None:
    older = [run for run in log.runs[:-RECENT_RUNS] if run.outcome == State.DEAD]
    runs = (*older[-OLDER_FAILURES:], *log.runs[-RECENT_RUNS:])
    q.schedule_logs = q.schedule_logs.set(name, log._replace(runs=runs))


def log_run(q: Draft, name: str, run: ScheduleRun) -> None:
    """Ticks that make no job share an entry, so that they do not push out the one in their way."""
    log = log_of(q, name)
    runs = log.runs
    if run.outcome and runs and (runs[-1].outcome, runs[-1].id) == (run.outcome, run.id):
        runs, run = runs[:-1], runs[-1]._replace(ended=run.ended, ticks=runs[-1].ticks + 1)
    save_log(q, name, log._replace(runs=(*runs, run)))


def _error_of(job: Job) -> str:
    return (job.last_error or "").encode()[:RUN_ERROR].decode(errors="ignore")


def log_outcome(q: Draft, name: str, job: Job, state: State) -> None:
    """A run that died stays dead if its job is then cancelled."""
    if job.state is State.DEAD or name not in q.schedules:
        return
    log = log_of(q, name)
    runs = [*log.runs]
    place = next((n for n, r in enumerate(runs) if r.id == job.id and r.outcome != SKIPPED), None)
    if place is None:  # Later ticks have pushed it out.
        at = job.tick or q.now
        place = next((n for n, run in enumerate(runs) if run.at > at), len(runs))
        runs.insert(place, ScheduleRun(at, "", job.id, manual=not job.tick))
    error = "" if state is State.COMPLETED else _error_of(job)
    runs[place] = runs[place]._replace(outcome=state.value, ended=q.now, error=error)
    failures = 0 if state is State.COMPLETED else log.failures + (state is State.DEAD)
    save_log(q, name, log._replace(runs=tuple(runs), failures=failures))


class ScheduleLogs(NamedTuple):
    """Each named schedule's log, and the state and last error of its jobs that are stored."""

    names: Sequence[str]

    def apply(self, q: Draft) -> tuple[list[ScheduleLog], dict[str, tuple[State, str]]]:
        logs = [log_of(q, name) for name in self.names]
        jobs = (q.rows.get(run.id) for log in logs for run in log.runs)
        return logs, {j.id: (j.state, _error_of(j)) for j in jobs if j and not j.has_lapsed(q.now)}
