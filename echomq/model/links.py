"""How events travel along the links between jobs.

A job that ends starts a fan-out for each page of its links. A fan-out applies the event to jobs of
its own queue, and becomes a numbered message for those of another. A queue takes each peer's
messages in order and once, so a job needs only counters. Once it is unblocked, it ignores them.
"""

from collections.abc import Iterable

from echomq.model.admission import retake_key
from echomq.model.job import KEPT, OWN_FLOW, Job, LinkEvent, Page, Side, State, Wake
from echomq.model.lifecycle import (
    cancel,
    enter,
    finish,
    keep_outcome,
    leave,
    notify,
    ready,
    remove,
    save,
    start_expiry,
    start_fan_out,
)
from echomq.model.state import Draft, Message
from echomq.model.tuning import BATCH


def add_pages(q: Draft, id: str, side: Side, start: int, pages: Iterable[Page]) -> int:
    """Save pages of links from number `start` on, and give the count of them all."""
    for page in pages:
        q.pages = q.pages.set((id, side, start), page)
        add_peer(q, page.queue)
        start += 1
    return start


def add_peer(q: Draft, queue: str) -> None:
    if queue != q.name and queue not in q.peers:
        q.peers = q.peers.set(queue, 0)


def close_gate(q: Draft, gate: str, event: LinkEvent) -> None:
    start_fan_out(q, event, gate, Side.MEMBERS, q.gates[gate])
    q.gates = q.gates.delete(gate)
    q.timers = q.timers.drop("f" + gate)


def fan_out(q: Draft) -> None:
    count = 0
    while count < BATCH and (first := q.fan_outs.first()):
        q.fan_outs = q.fan_outs.discard(first)
        event, id, side, number, cause = first[1]
        page = q.pages[id, side, number]
        if event is LinkEvent.DROP or side is Side.MEMBERS:
            q.pages = q.pages.delete((id, side, number))
        if event is LinkEvent.DROP:
            count += 1
            continue
        count += len(page.ids)
        if page.queue == q.name:
            apply_event(q, event, page.ids, cause, page.gate)
        else:
            # Following the clock keeps the numbers rising across a wiped server.
            q.last_message = max(q.last_message + 1, q.now)
            q.outbox = q.outbox.add(
                Message(page.queue, q.last_message, event, page.ids, cause, page.gate)
            )


def has_messages(q: Draft) -> bool:
    return bool(q.fan_outs or q.outbox or q.unsent)


def apply_event(q: Draft, event: LinkEvent, ids: Iterable[str], cause: str, gate: str) -> None:
    for id in ids:
        job = q.rows.get(id)
        if job is None:
            continue
        if event is LinkEvent.DISCARD:
            remove(q, job, silently=True)
        elif event is LinkEvent.RELEASE:
            _unpin(q, job, cause)
        elif job.state not in KEPT and gate in job.hears:
            if event is LinkEvent.OPEN:
                job = job._replace(staged=False)
                start_expiry(q, job)
            save(q, _count_event(job, event, cause))
            if gate != OWN_FLOW:
                _apply_child_event(q, q.rows[id], event, gate)
            check_dependencies(q, q.rows[id])


def count_children(job: Job, gate: str, change: int) -> Job:
    """Change how many children of one gather have not ended."""
    counts = dict(job.gathers)
    counts[gate] = counts.get(gate, 0) + change
    return job._replace(gathers=tuple(sorted(item for item in counts.items() if item[1] > 0)))


def _apply_child_event(q: Draft, job: Job, event: LinkEvent, gate: str) -> None:
    job = count_children(job, gate, 1 if event is LinkEvent.AGAIN else -1)
    events = Wake.FAILURE if event is LinkEvent.BROKE else 0
    if not job.waiting or gate not in dict(job.gathers):
        events |= Wake.GATHER
    notify(q, job, events)


def _unpin(q: Draft, job: Job, cause: str) -> None:
    """With a cause, the last release cancels the job. One that failed stays dead, as a record."""
    unpinned = job._replace(pins=max(job.pins - 1, 0))
    if job.pins == 1 and job.state in KEPT:
        leave(q, job)
        keep_outcome(q, unpinned, job.state, job.at)
    elif job.pins == 1 and cause and (job.state is not State.DEAD or job.stranded or job.waiting):
        error = job.last_error if job.faults else cause
        cancel(q, unpinned._replace(orphaned=True, last_error=error))
    else:
        save(q, unpinned)


def _count_event(job: Job, event: LinkEvent, cause: str) -> Job:
    if event is LinkEvent.AGAIN:
        broken = max(job.broken - 1, 0)
        return job._replace(
            waiting=job.waiting + 1, broken=broken, cause=job.cause if broken else None
        )
    if event is LinkEvent.BROKE:
        job = job._replace(broken=job.broken + 1, cause=job.cause or cause)
    return job._replace(waiting=max(job.waiting - 1, 0))


def check_dependencies(q: Draft, job: Job) -> None:
    """Save a job, and move it on if its dependencies now call for that."""
    save(q, job)
    must_die = job.broken and not job.tolerant
    if job.stranded and not must_die:
        if not retake_key(q, job):  # It stays dead, as one that an operator may replay.
            return save(q, job._replace(stranded=False))
        job = enter(q, revive(q, job), State.BLOCKED, q.now)
    if job.state is not State.BLOCKED or job.awaiting is not None:
        return
    if job.cancelling and not job.staged:
        finish(q, leave(q, job), State.CANCELLED)
    elif must_die:
        finish(q, leave(q, job)._replace(stranded=True, last_error=job.cause), State.DEAD)
    elif not job.waiting:
        freed = leave(q, job)._replace(broken=0, cause=None, due=0, hears="", gathers=())
        ready(q, freed, job.due)


def revive(q: Draft, job: Job) -> Job:
    """Take a job out of `dead` with its budgets refilled. Its token never falls."""
    start_fan_out(q, LinkEvent.AGAIN, job.id, Side.DEPENDANTS, job.dependants)
    error = None if job.stranded else job.last_error
    return leave(q, job)._replace(stranded=False, failures=0, lost=0, deferred=0, last_error=error)
