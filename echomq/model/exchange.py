"""A worker's one round trip: settle what it finished, do the upkeep, and claim more.

Upkeep is what time alone calls for. It needs no process of its own.
"""

from collections.abc import Sequence
from typing import NamedTuple

from echomq.model import claiming, clock, dead, leases, limits, links, outcomes, permits, schedules
from echomq.model.job import FOREVER, SECOND, Job, LinkEvent, State, Verdict
from echomq.model.leases import Completion, Nack
from echomq.model.lifecycle import enter, finish, leave, ready
from echomq.model.permits import Answer, Permit
from echomq.model.state import Draft
from echomq.model.status import lose_worker
from echomq.model.tuning import BATCH
from echomq.model.wait_lists import reopen

__all__ = ["Exchange", "Exchanged"]


class Exchanged(NamedTuple):
    now: int
    refused: dict[int, Verdict]  # By position, counting the completions and then the nacks.
    jobs: list[Job]
    costly: bool  # Claiming those spent a rate or ended a deadline, which a release cannot undo.
    promoted: int
    reaped: int
    has_leases: bool  # Some job was active, once these outcomes were settled.
    reap_due: bool  # A lease has run out and is not reaped yet.
    trim_due: bool  # More outcomes are due to be deleted.
    more: bool  # Another exchange would find work at once.
    wake: int  # When time next brings work.
    has_messages: bool  # Link events are waiting for `Relay`.
    schedule_due: bool  # A schedule is due.
    budget_due: bool  # Its outcomes have grown, so the queues' shares need working out again.
    missing: list[str]  # Ids whose rows someone deleted from the server by hand.
    wanted: Sequence[Permit] = ()  # The next jobs need these, and room is kept for them.


class Exchange(NamedTuple):
    completions: Sequence[Completion] = ()  # Each of a different job.
    nacks: Sequence[Nack] = ()
    promote: bool = False
    reap: int = 0  # Take back the leases that had run out by this time.
    want: int = 0
    prefetch: int = 0
    lease: int = 0
    lag: int = 0
    timed: bool = False  # Fill in the jobs' `waited`.
    tasks: Sequence[str] = ()  # For each completion and nack, or for none: its task, or "".
    worker: int = 0  # The sender's `worker_key`.
    answer: Answer | None = None  # Only a caller that can take permits gives one.

    def apply(self, q: Draft) -> Exchanged:
        clock.note_time(q)
        settled = [id for id, _, _ in self.completions] + [nack.id for nack in self.nacks]
        q.named = dict(zip(settled, self.tasks, strict=False))
        verdicts = [leases.complete(q, *done, self.worker) for done in self.completions]
        verdicts += [leases.apply_nack(q, nack, self.worker) for nack in self.nacks]
        q.named = {}
        promoted, has_leases = 0, bool(q.active)
        if self.promote:
            fire_timers(q)
            promoted = _promote(q)
            limits.sweep(q)
            schedules.shift_schedules(q)
        reaped = leases.reap(q, min(self.reap, q.now))
        dead.trim(q)
        links.fan_out(q)
        trim_due = outcomes.trim(q, q.kept_cap)
        limits.review_touched(q)

        # Nothing starts while upkeep is behind: it may hide an expired job, or an urgent one.
        is_behind = BATCH in (promoted, reaped)
        overdue = is_behind or bool(q.timers.due(q.now, 1))
        want, prefetch = (0, 0) if overdue else (self.want, self.prefetch)
        batch = claiming.Batch(want, prefetch, self.lease, self.lag)
        wanted = permits.claim(q, batch, self.answer)
        jobs, opens = batch.jobs, batch.opens or limits.opens_at(q.own, q.own.rate)

        is_open = claiming.has_room(q) and (q.pending or q.turns or batch.has_throttled)
        tick = None if q.shifting else q.ticks.earliest()  # One that fired now would move twice.
        times = [q.scheduled.earliest(), q.timers.earliest(), opens if is_open else None]
        times.append(dead.trim_time(q))
        more = any(time is not None and time <= q.now for time in times)
        more = more or trim_due or is_behind or q.sweep is not None or q.shifting is not None
        wake = min((time for time in (*times, tick) if time and q.now < time < FOREVER), default=0)
        # A worker that got all it wanted may be too busy for the next deadline: tell another.
        q.wake = more or (len(jobs) >= self.want and 0 < wake <= q.now + SECOND)
        if wanted and not (jobs or q.pending or q.turns):  # Others would only ask for the same.
            q.wake = False
        return Exchanged(
            now=q.now,
            refused={n: verdict for n, verdict in enumerate(verdicts) if verdict is not Verdict.OK},
            jobs=jobs if self.timed else [job._replace(waited=0) for job in jobs],
            costly=batch.costly,
            promoted=promoted,
            reaped=reaped,
            has_leases=has_leases,
            reap_due=bool(q.active.due(q.now, 1)),
            trim_due=trim_due,
            more=more,
            wake=wake,
            has_messages=links.has_messages(q),
            schedule_due=tick is not None and tick <= q.now,
            budget_due=outcomes.has_grown(q),
            missing=[],
            wanted=tuple(wanted),
        )


def _promote(q: Draft) -> int:
    due = q.scheduled.due(q.now, BATCH)
    for id in due:
        job = q.rows[id]
        enter(q, leave(q, job), State.PENDING, job.at)
    return len(due)


def fire_timers(q: Draft) -> None:
    """A timer's first character says what it is for, and the rest which one."""
    for timer in q.timers.due(q.now, BATCH):
        if timer not in q.timers.times:  # An earlier one of this batch ended its job.
            continue
        q.timers = q.timers.drop(timer)
        kind, name = timer[0], timer[1:]
        if kind == "e":
            job = leave(q, q.rows[name])._replace(last_error="it expired before it started")
            finish(q, job, State.CANCELLED)
        elif kind == "w":
            ready(q, leave(q, q.rows[name]), q.now)
        elif kind == "g":
            limits.put_limiter(q, name, q.groups[name])
        elif kind in "lm":
            reopen(q, name)
        elif kind == "t":
            q.uniques = q.uniques.delete(name)
        elif kind == "f":
            links.close_gate(q, name, LinkEvent.DISCARD)
        else:
            lose_worker(q, name)
