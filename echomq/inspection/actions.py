"""Changing one job as an operator saw it, and saying what happened."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from echomq import ids, model
from echomq.inspection.flows import dependants_of
from echomq.model import Ending, Job, State, Verdict
from echomq.model.job import FINISHED, KEPT
from echomq.queue import Queue
from echomq.styles import BLOCKING, block
from echomq.tasks.app import App

__all__ = ["Change", "cancel_job", "remove_job", "replay_job", "run_job_now", "signal_job"]

_LIVE = [state for state in State if state not in FINISHED]


@dataclass(frozen=True)
class Change:
    changed: bool
    text: str  # It follows the job's id, as in "is cancelled".


_GONE = Change(False, "is no longer stored: it has ended and is not kept, or was removed")


def _row(queue: Queue, id: str) -> Job | None:
    return queue.backend.run(queue.name, model.Get([ids.validate(id)], False, False))[0]


def _send(queue: Queue, command: model.Cancel | model.Remove | model.Replay) -> Verdict:
    return block(queue.send_and_relay(BLOCKING, command)).verdicts[0]


def _like(seen: State) -> list[State]:
    """A job that has merely started or been rescheduled is still the one that was meant."""
    return [seen] if seen in FINISHED else _LIVE


def _moved_on(job: Job | None, seen: State) -> Change:
    if job is None:
        return _GONE
    if job.state is State.DEAD:
        return Change(False, "has died meanwhile")
    if seen is State.DEAD and job.state is not State.CANCELLED:
        return Change(False, f"was replayed meanwhile, and is now {job.state}")
    return Change(False, f"has already finished: it is {job.state}")


def replay_job(queue: Queue, id: str, token: int | None = None) -> Change:
    """`token` is that of the death that was seen, so that a later death is not replayed too."""
    verdict = _send(queue, model.Replay([ids.validate(id)], token))
    if verdict is Verdict.OK:
        return Change(True, "is pending again")
    if verdict is Verdict.TAKEN:
        return Change(False, "cannot be replayed: another job holds its unique key")
    if not (job := _row(queue, id)):
        return _GONE
    if job.stranded:
        cause = block(queue.with_cause(BLOCKING, job)).last_error
        return Change(False, f"cannot be replayed itself; replay its cause: {cause}")
    if job.state is State.DEAD:
        return Change(False, "was already replayed, and has died again")
    if job.faults > job.failures + job.lost:
        return Change(False, f"was already replayed, and is now {job.state}")
    return Change(False, f"is not dead: it is {job.state}")


def cancel_job(queue: Queue, id: str, seen: State | None = None) -> Change:
    """It does nothing if the job has ended, or been replayed, since it was `seen` in a state."""
    if not (job := _row(queue, id)):
        return _GONE
    seen, warning = seen or job.state, dependants_of(queue, job).warning
    verdict = Verdict.GONE if seen in KEPT else _send(queue, model.Cancel([id], _like(seen)))
    if verdict is Verdict.OK:
        text = "was dead, and is cancelled for good" if seen is State.DEAD else "is cancelled"
    elif verdict is not Verdict.CANCELLING:
        return _moved_on(_row(queue, id), seen)
    elif job.lease_expired:
        text = "will be cancelled once a worker takes back its lease"
    else:
        text = "is asked to stop"
    return Change(True, f"{text}; {warning}" if warning else text)


def remove_job(queue: Queue, id: str, seen: State | None = None) -> Change:
    """As `cancel_job`. With no `seen`, it is removed in any state."""
    if not (job := _row(queue, id)):
        return _GONE
    warning = dependants_of(queue, job).warning
    if _send(queue, model.Remove([id], _like(seen) if seen else ())) is not Verdict.OK:
        return _moved_on(_row(queue, id), seen or job.state)
    return Change(True, f"is removed; {warning}" if warning else "is removed")


def is_asleep(job: Job) -> bool:
    end = job.last_end
    return job.state is State.SCHEDULED and end is not None and end.how is Ending.SLEPT


def run_job_now(queue: Queue, id: str, token: int | None = None) -> Change:
    """End a scheduled job's delay or backoff, unless it has run since it had `token`."""
    if not (job := _row(queue, id)):
        return _GONE
    if is_asleep(job):
        return Change(False, "is in a durable sleep, and would only go back to sleep")
    command = model.Reschedule(id, job.attempts if token is None else token, 0)
    if queue.backend.run(queue.name, command) is Verdict.OK:
        return Change(True, "is pending now")
    if not (job := _row(queue, id)):
        return _GONE
    if job.state is State.SCHEDULED:
        return Change(False, "has run meanwhile, and is scheduled again")
    return Change(False, f"is not scheduled: it is {job.state}")


def signal_job(app: App, queue: Queue, id: str, name: str, value: Any) -> Change:
    job = _row(queue, id)
    if app.handle(id, queue.name).signal(name, value):
        others = ", ".join(map(repr, job.signals)) if job and name not in job.signals else ""
        return Change(True, f"has the signal {name!r}" + f", but waits for {others}" * bool(others))
    if not (job := _row(queue, id)) or job.state in KEPT:
        return _moved_on(job, State.BLOCKED)
    return Change(False, f"has already had the signal {name!r}, or its wait has timed out")
