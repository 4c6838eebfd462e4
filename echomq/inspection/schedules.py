"""A queue's schedules, with their latest runs, and what an operator can do to one."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from datetime import UTC, datetime
from typing import Any
from zoneinfo import ZoneInfo, ZoneInfoNotFoundError

from echomq import model
from echomq.model import Admission, State
from echomq.model.job import moment
from echomq.queue import Queue
from echomq.styles import BLOCKING, block
from echomq.tasks import schedule_runs
from echomq.tasks.app import App
from echomq.tasks.ownership import stored_schedules
from echomq.tasks.schedule_runs import RunInfo
from echomq.tasks.schedules import Missed, Overlap, ScheduleInfo
from echomq.wording import exact_duration, many

__all__ = [
    "RunInfo",
    "ScheduleChange",
    "ScheduleSummary",
    "describe_run",
    "named_schedules",
    "pause_schedule",
    "resume_schedule",
    "run_schedule",
    "schedules",
]

_LOGS_AT_ONCE = 50


@dataclass(frozen=True)
class ScheduleSummary:
    name: str
    queue: str
    task: str | None
    cron: str | None
    every: float | None
    tz: str
    missed: Missed
    overlap: Overlap
    next: datetime | None  # None while it is paused.
    declared: bool
    paused_since: datetime | None
    failures: int  # How many of its jobs have died since one completed.
    runs: list[RunInfo]  # Newest first.

    @property
    def timing(self) -> str:
        if self.cron:
            return f"{self.cron} ({self.tz})"
        return f"every {exact_duration(self.every or 0)}"

    @property
    def error(self) -> str | None:
        """Of its latest dead run, while it is failing."""
        errors = (run.error for run in self.runs if run.outcome == State.DEAD)
        return next(errors, None) if self.failures else None

    @property
    def last(self) -> datetime | None:
        """When its latest run was due or, of several skipped ticks, when the last was."""
        if not self.runs:
            return None
        return self.runs[0].ended if self.runs[0].ticks > 1 else self.runs[0].at

    def local(self, time: datetime) -> str:
        """A time in its zone, or in UTC if this machine lacks that."""
        try:
            time = time.astimezone(ZoneInfo(self.tz))
        except ZoneInfoNotFoundError:
            time = time.astimezone(UTC)
        return f"{time:%Y-%m-%d %H:%M:%S %Z}"


def describe_run(schedule: ScheduleSummary, run: RunInfo) -> str:
    """What there is to say beyond its outcome."""
    if run.outcome == "skipped" and run.ended:
        until = f", until {schedule.local(run.ended)}" * (run.ticks > 1)
        return f"{many(run.ticks, 'tick')} skipped for an earlier job{until}"
    if run.outcome == "missed" and run.ended:
        return f"no tick ran from then until {schedule.local(run.ended)}"
    if run.outcome == "unknown":
        return "its job was removed, or ended on a worker of 0.1.0"
    return run.error or ""


def schedules(queue: Queue, *, offset: int = 0, limit: int = 100) -> list[ScheduleSummary]:
    """From the next to tick on."""
    return _with_runs(queue, App(queue.backend).schedules(queue.name, offset=offset, limit=limit))


def named_schedules(queue: Queue, names: Sequence[str]) -> list[ScheduleSummary]:
    """Those that exist."""
    stored = stored_schedules(queue, names)
    return _with_runs(queue, [ScheduleInfo.of(queue.name, schedule) for schedule in stored])


def _with_runs(queue: Queue, listed: list[ScheduleInfo]) -> list[ScheduleSummary]:
    found = []
    for start in range(0, len(listed), _LOGS_AT_ONCE):
        page = listed[start : start + _LOGS_AT_ONCE]
        logs, jobs = queue.backend.run(queue.name, model.ScheduleLogs([s.name for s in page]))
        for info, log in zip(page, logs, strict=True):
            fields: dict[str, Any] = info._asdict() | {
                "next": None if info.paused else info.next,
                "paused_since": moment(log.paused) if log.paused else None,
            }
            runs = schedule_runs.runs_in(log, jobs)
            found.append(ScheduleSummary(**fields, failures=log.failures, runs=runs))
    return found


@dataclass(frozen=True)
class ScheduleChange:
    changed: bool
    text: str
    job: str | None = None  # Of a run: the new job, or the one in its way.


def run_schedule(queue: Queue, name: str) -> ScheduleChange:
    id, admission = block(schedule_runs.run_now(BLOCKING, queue, name))
    if admission is Admission.ENQUEUED:
        return ScheduleChange(True, f"Enqueued {id} for {name}. Its next tick has not moved.", id)
    if admission is Admission.REPLACED:
        return ScheduleChange(True, f"Put off the waiting job {id}, as {name} is debounced.", id)
    is_skipping = any(s.overlap == "skip" for s in named_schedules(queue, [name]))
    why = "is unfinished, and it skips overlaps" if is_skipping else "holds its unique key"
    return ScheduleChange(False, f"Did not run {name}: the job {id} {why}.", id)


def pause_schedule(queue: Queue, name: str) -> ScheduleChange:
    if not block(schedule_runs.set_paused(BLOCKING, queue, name, True)):
        return ScheduleChange(False, f"The schedule {name} was paused already.")
    return ScheduleChange(True, f"Paused the schedule {name}. Jobs that it has made go on.")


def resume_schedule(queue: Queue, name: str) -> ScheduleChange:
    if not block(schedule_runs.set_paused(BLOCKING, queue, name, False)):
        return ScheduleChange(False, f"The schedule {name} was not paused.")
    found = named_schedules(queue, [name])
    following = "".join(f" Its next tick is at {s.local(s.next)}." for s in found if s.next)
    return ScheduleChange(True, f"Resumed the schedule {name}.{following}")
