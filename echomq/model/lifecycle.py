"""The steps of every transition: leave a state, enter one, end, be deleted."""

from collections.abc import Iterable

from echomq.model import limits, notices
from echomq.model.faults import release_shared
from echomq.model.job import (
    FINISHED,
    FOREVER,
    KEPT,
    Channel,
    Job,
    LinkEvent,
    Side,
    State,
    Verdict,
)
from echomq.model.schedule_logs import log_outcome
from echomq.model.state import Draft, FanOut
from echomq.model.tags import drop_tags
from echomq.model.task_counts import count_task
from echomq.model.tuning import MAX_KEEPS, MAX_RECORDS, RECORDS_AT_ONCE, ROW_WEIGHT


def save(q: Draft, job: Job) -> None:
    q.rows = q.rows.set(job.id, job)


def fence(q: Draft, id: str, token: int) -> Verdict:
    """Whether the holder of `token` may write to the job."""
    job = q.rows.get(id)
    if job is None or job.state in FINISHED:
        return Verdict.GONE
    return Verdict.OK if job.state is State.ACTIVE and job.attempts == token else Verdict.STALE


def weight_of(job: Job) -> int:
    return ROW_WEIGHT + len(job.payload) + len(job.result) + job.weight


def leave(q: Draft, job: Job) -> Job:
    """Take a job out of the index of its state."""
    state = job.state
    if state is not State.PENDING:
        setattr(q, state, getattr(q, state).drop(job.id))
    elif job.needs and limits.leave_subqueue(q, job):
        pass
    elif job.group:
        limits.leave_group(q, job, job.group)
    else:
        q.pending = q.pending.discard((-job.priority, job.id))
    if state is State.ACTIVE and job.group:
        limits.count_active(q, job.group, -1)
    elif state in KEPT and not job.pins:
        q.kept -= weight_of(job)
    elif job.awaiting is not None or job.wake_on:
        q.timers = q.timers.drop("w" + job.id)
        return job._replace(awaiting=None, also_awaiting=(), wake_on=0)
    return job


def enter(q: Draft, job: Job, state: State, at: int, score: int | None = None) -> Job:
    """Put a job that is in no index into a state, and save it."""
    job = job._replace(state=state, at=at)
    if state is not State.PENDING:
        setattr(q, state, getattr(q, state).put(job.id, at if score is None else score))
    elif job.needs and limits.join_subqueue(q, job):
        pass
    elif job.group:
        limits.join_group(q, job, job.group)
    else:
        q.pending = q.pending.add((-job.priority, job.id))
    if state is State.ACTIVE and job.group:
        limits.count_active(q, job.group, 1)
    save(q, job)
    q.wake = True
    return job


def ready(q: Draft, job: Job, due: int) -> None:
    if due > q.now:
        enter(q, job, State.SCHEDULED, due)
    else:
        enter(q, job, State.PENDING, q.now)


def notify(q: Draft, job: Job, events: int) -> None:
    """Save a job, and wake it if it is blocked until one of these `Wake` events."""
    if job.state is State.BLOCKED and job.wake_on & events:
        ready(q, leave(q, job), q.now)
    else:
        save(q, job._replace(woken=True) if events and job.state is State.ACTIVE else job)


def start_fan_out(
    q: Draft, event: LinkEvent, id: str, side: Side, pages: int, cause: str = "", first: int = 0
) -> None:
    last = q.fan_outs.last()
    start = 0 if last is None else last[0] + 1
    for n in range(first, pages):
        q.fan_outs = q.fan_outs.add((start + n - first, FanOut(event, id, side, n, cause)))


def free_key(q: Draft, job: Job) -> None:
    if job.unique is not None and q.uniques.get(job.unique) == (job.id, 0):
        q.uniques = q.uniques.delete(job.unique)


def start_expiry(q: Draft, job: Job) -> None:
    if job.expires:
        q.timers = q.timers.put("e" + job.id, job.expires)


def stop_expiry(q: Draft, job: Job) -> Job:
    if not job.expires:
        return job
    q.timers = q.timers.drop("e" + job.id)
    return job._replace(expires=0)


def _release_all(q: Draft, job: Job) -> Job:
    """Give up what only a live job may hold."""
    limits.release_order(q, job)
    free_key(q, job)
    return stop_expiry(q, job)


def _release_parents(q: Draft, job: Job, ending: str | None) -> None:
    """With an `ending`, the jobs that were made for this one are given a cause to stop.

    Those are its children and, if it is an orphan, all that it depends on.
    """
    first = 1 if job.orphaned else job.first_child
    inputs = first - 1 if ending and first else job.parents
    cause = f"{job.id}, which needed it, was {ending}"
    start_fan_out(q, LinkEvent.RELEASE, job.id, Side.PARENTS, inputs)
    start_fan_out(q, LinkEvent.RELEASE, job.id, Side.PARENTS, job.parents, cause, inputs)


def cancel(q: Draft, job: Job) -> Verdict:
    if job.state in KEPT:
        return Verdict.GONE
    if job.state is State.ACTIVE:
        save(q, job._replace(cancelling=True))
        return Verdict.CANCELLING
    if job.staged and job.state is State.BLOCKED:
        # Its dependants may not exist yet, so it ends only once its flow is decided.
        enter(q, leave(q, job)._replace(cancelling=True), State.BLOCKED, job.at, FOREVER)
        return Verdict.CANCELLING
    finish(q, leave(q, job)._replace(stranded=False), State.CANCELLED)
    return Verdict.OK


def finish(q: Draft, job: Job, state: State) -> None:
    """End a job that is in no index, and tell the jobs that it is linked to."""
    if job.dependants and job.state is not State.DEAD:
        if state is State.COMPLETED:
            start_fan_out(q, LinkEvent.DONE, job.id, Side.DEPENDANTS, job.dependants)
        else:
            cause = _cause(job, state)
            start_fan_out(q, LinkEvent.BROKE, job.id, Side.DEPENDANTS, job.dependants, cause)
    job = _release_all(q, job)
    count_task(q, job, state.value)
    if job.schedule is not None:
        log_outcome(q, job.schedule, job, state)
    notices.tell_handlers(q, job, state)
    q.changed.append(job.id)
    if state is State.DEAD:
        enter(q, job, state, q.now)
        return
    _release_parents(q, job, "cancelled" if state is State.CANCELLED else None)
    if state is State.COMPLETED:
        q.totals = q.totals._replace(completed=q.totals.completed + 1)
    else:
        q.totals = q.totals._replace(cancelled=q.totals.cancelled + 1)
    keep_outcome(q, job, state, q.now)


def _cause(job: Job, state: State) -> str:
    if job.stranded and job.cause:
        return job.cause
    return cause_text(job, state)


def cause_text(job: Job, state: State) -> str:
    """What the dependants of a job that ended badly die of."""
    ending = f"failed: {job.last_error}" if state is State.DEAD else "was cancelled"
    return f"dependency {job.id} {ending}"


def keep_outcome(q: Draft, job: Job, state: State, at: int) -> None:
    """Keep an outcome for as long as it is wanted."""
    if job.pins:
        enter(q, job, state, at, FOREVER)
    elif at + job.lifetime > q.now:
        enter(q, job, state, at, at + job.lifetime)
        q.kept += weight_of(job)
        if job.lifetime not in q.keeps:
            q.keeps = (*q.keeps, job.lifetime)[-MAX_KEEPS:]
    else:
        delete(q, job)


def delete(q: Draft, job: Job) -> None:
    """Forget a job that is in no index."""
    if job.leaked:
        q.floor = max(q.floor, job.attempts)
    q.rows = q.rows.delete(job.id)
    drop_tags(q, job)
    if job.faults:
        q.faults = q.faults.delete(job.id)
        release_shared(q, job.id, job.faults)
    if job.records:
        q.records = q.records.delete(job.id)
    if job.stream.pages or job.log.pages:
        q.entries = q.entries.delete((job.id, Channel.STREAM)).delete((job.id, Channel.LOG))
    if job.parents or job.dependants:
        start_fan_out(q, LinkEvent.DROP, job.id, Side.PARENTS, job.parents)
        start_fan_out(q, LinkEvent.DROP, job.id, Side.DEPENDANTS, job.dependants)


def deletable(q: Draft, ids: Iterable[str]) -> list[str]:
    """As many of the jobs as one command may delete, records and all."""
    chosen, records = [], 0
    for id in ids:
        if records >= RECORDS_AT_ONCE:
            break
        chosen.append(id)
        job = q.rows[id]
        records += job.records + job.stream.pages + job.log.pages
    return chosen


def remove(q: Draft, job: Job, *, silently: bool = False) -> None:
    """Delete a job in any state."""
    job = _release_all(q, leave(q, job))
    if not silently and job.state not in FINISHED:
        cause = f"dependency {job.id} was removed"
        start_fan_out(q, LinkEvent.BROKE, job.id, Side.DEPENDANTS, job.dependants, cause)
    if not silently and job.state not in KEPT:
        _release_parents(q, job, "removed")
    q.changed.append(job.id)
    q.wake = True
    delete(q, job._replace(leaked=True) if job.state is State.ACTIVE else job)


def has_record(q: Draft, id: str, name: str) -> bool:
    return any(saved == name for saved, _ in q.records.get(id, ()))


def add_record(q: Draft, job: Job, name: str, value: bytes) -> Verdict:
    """The first value saved under a name stands."""
    if has_record(q, job.id, name):
        return Verdict.TAKEN
    if job.records >= MAX_RECORDS:
        return Verdict.FULL
    q.records = q.records.set(job.id, (*q.records.get(job.id, ()), (name, value)))
    save(q, job._replace(records=job.records + 1, weight=job.weight + len(value)))
    return Verdict.OK


def replace_record(q: Draft, job: Job, name: str, value: bytes) -> Verdict:
    """Save a value under a name, whether or not it has one."""
    records = dict(q.records.get(job.id, ()))
    if name not in records:
        return add_record(q, job, name, value)
    q.records = q.records.set(job.id, tuple({**records, name: value}.items()))
    save(q, job._replace(weight=job.weight + len(value) - len(records[name])))
    return Verdict.OK
