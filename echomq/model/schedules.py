"""Recurring jobs. The store keeps the next tick of each; workers do the calendar arithmetic.

A paused schedule is due at `FOREVER`, so that workers of 0.1.0 do not fire it either.
"""

from collections.abc import Iterable, Sequence
from itertools import islice
from typing import NamedTuple

from echomq.model.admission import Options, admit
from echomq.model.job import FOREVER, Admission, Receipt, Verdict
from echomq.model.schedule_logs import MISSED, SKIPPED, log_of, log_run, save_log
from echomq.model.state import Draft, Schedule, ScheduleRun
from echomq.model.tuning import BATCH

__all__ = ["Fire", "PauseSchedule", "RunSchedule", "SaveSchedules", "Tick"]


def _store(q: Draft, schedule: Schedule) -> None:
    q.schedules = q.schedules.set(schedule.name, schedule)
    q.ticks = q.ticks.put(schedule.name, schedule.due)
    q.wake = True


def _store_paused(q: Draft, schedule: Schedule, since: int) -> None:
    log = log_of(q, schedule.name)
    save_log(q, schedule.name, log._replace(paused=since, anchor=schedule.due))
    _store(q, schedule._replace(due=FOREVER, fresh=False, shifted=False))


def put_schedules(q: Draft, schedules: Iterable[Schedule], declared: bool) -> None:
    """An unchanged schedule keeps its next tick, and a paused one stays paused."""
    for name, digest, spec, *_ in schedules:
        old = q.schedules.get(name)
        if old and old.digest == digest:
            _store(q, old._replace(spec=spec, declared=declared))
        elif since := log_of(q, name).paused:
            _store_paused(q, Schedule(name, digest, spec, q.now, True, declared), since)
        else:
            _store(q, Schedule(name, digest, spec, q.now, True, declared))


def drop_schedules(q: Draft, names: Iterable[str]) -> int:
    before = len(q.schedules)
    for name in names:
        q.schedules = q.schedules.delete(name)
        q.ticks = q.ticks.drop(name)
        q.schedule_logs = q.schedule_logs.delete(name)
    return before - len(q.schedules)


def shift_schedules(q: Draft) -> None:
    """After a step back, move the next ticks. Each lands before those that are left to move."""
    if q.shifting is None:
        return
    step, start = q.shifting
    ticks = [*islice(q.ticks.order.iter_from((max(start, q.now + 1), "")), BATCH)]
    ticks = [tick for tick in ticks if tick[0] < FOREVER]
    for due, name in ticks:
        schedule = q.schedules[name]
        _store(q, schedule._replace(due=due - step, shifted=not schedule.fresh))
    q.shifting = (step, ticks[-1][0]) if len(ticks) == BATCH else None


class SaveSchedules(NamedTuple):
    """Save and delete schedules. Replies with how many were deleted."""

    put: Sequence[Schedule] = ()
    drop: Sequence[str] = ()

    def apply(self, q: Draft) -> int:
        put_schedules(q, self.put, declared=False)
        return drop_schedules(q, self.drop)


class Tick(NamedTuple):
    """Move a schedule from `due` to `next`, and admit `job` if there is one."""

    name: str
    digest: str
    due: int
    next: int
    job: tuple[Options, bytes] | None
    at: int = 0  # When the job was due, if that is later than `due`.
    missed: bool = False  # The tick at `due`, and perhaps later ones, get no job.


class Fire(NamedTuple):
    """Of all the workers that saw a tick, only the first finds it unchanged."""

    ticks: Sequence[Tick]

    def apply(self, q: Draft) -> list[bool]:
        return [_fire(q, tick) for tick in self.ticks]


def _fire(q: Draft, tick: Tick) -> bool:
    schedule = q.schedules.get(tick.name)
    if schedule is None or (schedule.digest, schedule.due) != (tick.digest, tick.due):
        return False
    _store(q, schedule._replace(due=tick.next, fresh=False, shifted=False))
    if tick.missed:
        log_run(q, tick.name, ScheduleRun(tick.due, MISSED, ended=q.now))
    if tick.job:
        _start(q, tick.name, tick.at or tick.due, *tick.job)
    return True


def _start(q: Draft, name: str, tick: int, options: Options, payload: bytes) -> Receipt:
    id, admission = admit(q, options, payload)
    if admission is Admission.ENQUEUED:
        q.rows = q.rows.set(id, q.rows[id]._replace(schedule=name, tick=tick))
        log_run(q, name, ScheduleRun(tick or q.now, "", id, manual=not tick))
    elif tick:
        log_run(q, name, ScheduleRun(tick, SKIPPED, id, q.now))
    return Receipt(id, admission)


class RunSchedule(NamedTuple):
    """Admit a schedule's job now, and leave its next tick. None if it has changed or is gone."""

    name: str
    digest: str
    options: Options
    payload: bytes

    def apply(self, q: Draft) -> Receipt | None:
        schedule = q.schedules.get(self.name)
        if schedule is None or schedule.digest != self.digest:
            return None
        return _start(q, self.name, 0, self.options, self.payload)


class PauseSchedule(NamedTuple):
    """Pause a schedule or, given its `next` tick, resume it.

    `STALE` if it is so already, and `GONE` if it has changed or is gone.
    """

    name: str
    digest: str
    next: int = 0

    def apply(self, q: Draft) -> Verdict:
        schedule, log = q.schedules.get(self.name), log_of(q, self.name)
        if schedule is None or schedule.digest != self.digest:
            return Verdict.GONE
        if self.next and log.paused:
            save_log(q, self.name, log._replace(paused=0, anchor=0))
            _store(q, schedule._replace(due=self.next, fresh=False, shifted=False))
        elif not self.next and schedule.due < FOREVER:
            _store_paused(q, schedule, q.now)
        else:
            return Verdict.STALE
        return Verdict.OK
