"""A stored schedule's latest runs, and running, pausing and resuming it."""

from __future__ import annotations

from collections.abc import Mapping
from datetime import datetime
from functools import partial
from typing import NamedTuple

from echomq import model
from echomq.errors import InvalidInput
from echomq.model import State, Verdict
from echomq.model.job import moment
from echomq.queue import Queue, budget, validation
from echomq.styles import Style
from echomq.tasks.schedules import Spec


class RunInfo(NamedTuple):
    """What became of one tick of a schedule, or of one manual run."""

    at: datetime
    """When the tick was due, or when the manual run was requested."""
    outcome: str
    """Its job's state, or "skipped" or "missed".

    It is "unknown" if the job was removed before it ended, or if a worker of 0.1.0 ended it and it
    is no longer kept.
    """
    job: str | None
    """The id of its job. For a skipped tick, the id of the job that was still unfinished."""
    kept: bool
    """Whether that job is still stored."""
    ended: datetime | None
    """When the job ended. For skipped and missed ticks, when the last of them was dropped."""
    error: str | None
    """The start of the job's last error, also while it waits for a retry."""
    ticks: int
    """How many ticks in a row were skipped."""
    manual: bool
    """Whether it was started by hand, as with `App.run_schedule`."""


def runs_in(log: model.ScheduleLog, jobs: Mapping[str, tuple[State, str]]) -> list[RunInfo]:
    """Newest first."""
    found = []
    for at, outcome, id, ended, error, ticks, manual in reversed(log.runs):
        state, last_error = jobs.get(id, (None, ""))
        is_replayed = outcome == State.DEAD and state not in (State.DEAD, State.CANCELLED)
        if state and (is_replayed or not outcome):
            outcome, ended, error = state.value, 0, "" if state is State.COMPLETED else last_error
        end = moment(ended) if ended else None
        job = id or None, id in jobs
        found.append(
            RunInfo(moment(at), outcome or "unknown", *job, end, error or None, ticks, manual)
        )
    return found


async def _read(style: Style, queue: Queue, name: str) -> tuple[int, model.Schedule]:
    command = model.Schedules(names=[validation.text("a schedule's name", name)])
    now, found = await queue.send(style, command)
    if not found:
        raise InvalidInput(f"the queue {queue.name} has no schedule {validation.shown(name)}")
    return now, found[0]


async def read_runs(style: Style, queue: Queue, name: str) -> list[RunInfo]:
    await _read(style, queue, name)
    [log], jobs = await queue.send(style, model.ScheduleLogs([name]))
    return runs_in(log, jobs)


async def run_now(style: Style, queue: Queue, name: str) -> model.Receipt:
    while True:  # Again only if it was replaced in between.
        now, schedule = await _read(style, queue, name)
        command = model.RunSchedule(name, schedule.digest, *Spec.of(schedule).job(now))
        write = partial(queue.send, style, command)
        if receipt := await budget.write_or_give_way(style, queue.backend, queue.name, write):
            return receipt


async def set_paused(style: Style, queue: Queue, name: str, paused: bool) -> bool:
    """False if it was so already."""
    while True:
        now, schedule = await _read(style, queue, name)
        following = 0
        if not paused:
            [log], _ = await queue.send(style, model.ScheduleLogs([name]))
            if not log.paused:
                return False
            following = Spec.of(schedule).after(now, log.anchor)
        verdict = await queue.send(style, model.PauseSchedule(name, schedule.digest, following))
        if verdict is not Verdict.GONE:
            return verdict is Verdict.OK
