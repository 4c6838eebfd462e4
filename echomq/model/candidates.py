"""The jobs that a claim would consider once the upkeep was done, read without doing it.

`echomq.inspection.demand` works out from this how many could start. A long index is sampled, and
each item of a sample has a weight: how many it stands for.
"""

from collections.abc import Iterator
from itertools import islice, takewhile
from typing import Any, NamedTuple

from echomq.model import limits, links, wait_lists
from echomq.model.job import FOREVER, Job, State
from echomq.model.persistent.sortedset import SortedSet
from echomq.model.persistent.timeline import Timeline
from echomq.model.state import Draft, LimiterState
from echomq.model.tuning import BATCH, COST_READS, LEAST_STEP, MAX_LOST, SAMPLED, SCATTER, SOON

__all__ = [
    "Candidate",
    "CandidateGroup",
    "CandidateJobs",
    "CandidateSubqueue",
    "Candidates",
    "DueJob",
]


class Candidate(NamedTuple):
    rank: int
    id: str
    cost: int
    needs: str = ""  # This and the next are for named limiters.
    costs: str = ""


class DueJob(NamedTuple):
    """One that upkeep would make pending: it is due, or its wait or lease has run out."""

    job: Candidate
    group: str
    was_active: bool
    weight: float


class CandidateGroup(NamedTuple):
    name: str  # Empty for the ungrouped jobs.
    state: LimiterState
    pending: int  # Without those in subqueues.
    first: list[Candidate]  # Its next jobs, if it is ordered or a rate makes their costs matter.
    weight: float


class CandidateSubqueue(NamedTuple):
    """Pending jobs with the same needs and group."""

    needs: str
    group: str
    state: LimiterState  # Of its group.
    size: int
    first: list[Candidate]
    weight: float


class CandidateJobs(NamedTuple):
    now: int
    own: LimiterState
    defaults: LimiterState
    running: int  # Active, with a lease that has not run out.
    groups: list[CandidateGroup]  # In the order of their turns, and then those with none.
    due: list[DueJob]
    subqueues: list[CandidateSubqueue]
    needs_upkeep: bool
    has_jobs_soon: bool  # Within `SOON`, a job falls due or a group's wait ends.
    is_partial: bool  # Something was sampled, or upkeep would do more than `due` shows.


def _offsets(count: int) -> list[int]:
    if count <= SAMPLED:
        return [*range(count)]
    # The first is from the middle of its part, as the longest backlogs differ the most.
    return [(n * count + (count // 2 + n * SCATTER) % count) // SAMPLED for n in range(SAMPLED)]


def _sample(index: SortedSet[Any], first: int, count: int) -> tuple[list[str], float]:
    """The names of `count` entries from `first` on, or one from each equal part, and a weight."""
    return [index.at(first + offset)[-1] for offset in _offsets(count)], max(count / SAMPLED, 1)


def _count_until(timeline: Timeline, time: int) -> int:
    return int(timeline.order.rank((time + 1, "")))


def _candidate(job: Job) -> Candidate:
    return Candidate(-job.priority, job.id, job.cost, job.needs, job.costs)


def _due_jobs(q: Draft) -> tuple[list[DueJob], list[str], bool]:
    """Also gives the groups whose timers have passed, and whether upkeep would do more."""
    due, groups, is_partial = [], [], False
    for position, index in enumerate((q.timers, q.scheduled, q.active)):
        names, weight = _sample(index.order, 0, _count_until(index, q.now))
        is_partial |= weight > 1
        if position == 0:
            is_partial |= any(name[0] in "ef" for name in names)
            groups = [name[1:] for name in names if name[0] == "g"]
            names = [name[1:] for name in names if name[0] == "w"]
        for job in (q.rows[id] for id in names):
            was_active = job.state is State.ACTIVE
            if was_active and (job.cancelling or job.lost + 1 >= MAX_LOST):
                is_partial = True
            else:
                due.append(DueJob(_candidate(job), job.group or "", was_active, weight))
    return due, groups, is_partial


def _has_jobs_soon(q: Draft) -> bool:
    if _count_until(q.scheduled, q.now + SOON) > _count_until(q.scheduled, q.now):
        return True
    later = q.timers.order.iter_from((q.now + 1, ""))
    timers = [name for _, name in islice(takewhile(lambda t: t[0] <= q.now + SOON, later), BATCH)]
    return len(timers) == BATCH or any(
        name[0] == "w" or (name[0] == "g" and q.groups[name[1:]].pending) for name in timers
    )


def _group(q: Draft, name: str, weight: float, reads: int) -> CandidateGroup:
    entries: Iterator[Any]
    if name:
        state, key = q.groups.get(name, limits.IDLE), limits.group_key(name)
        rules = limits.rules_of(state, q.defaults)
        pending = q.grouped.rank((key, 2**31, "")) - q.grouped.rank((key, -(2**31), ""))
        pending = pending if pending < reads else state.pending - state.throttled  # As the Lua.
        entries = q.grouped.iter_from((key, -(2**31), ""))
    else:
        state = rules = limits.IDLE
        pending, entries = len(q.pending), iter(q.pending)
    if not pending or not (q.own.rate or rules.rate or rules.ordered):
        jobs = []
    elif not rules.ordered:
        jobs = [q.rows[str(entry[-1])] for entry in islice(entries, min(reads, pending))]
    elif state.holder and state.holder_rank is None:
        jobs = []
    else:
        jobs = [limits.next_of(q, name, state, ordered=True)]
    first = [*map(_candidate, jobs)]
    return CandidateGroup(name, _unlisted(state), pending, first, weight)


def _unlisted(state: LimiterState) -> LimiterState:
    return state._replace(turn=0, rank=0, place=0)


def _chosen_subqueues(q: Draft) -> dict[str, float]:
    """Among many: the longest, the first of each shape, and a sample that stands for the rest."""
    listed = sorted(q.wait_lists, key=lambda entry: len(entry[0].encode()))  # As they are stored.
    weights = {}
    if len(listed) > SAMPLED:
        for offset in _offsets(len(q.grouped)):
            name = wait_lists.subqueue_of(q.rows[q.grouped.at(offset)[-1]])
            if name in q.subqueues and q.subqueues[name].size * SAMPLED >= len(q.grouped):
                weights[name] = 1.0
        places = dict.fromkeys(entry[0] for entry in listed if entry[0][0] == wait_lists.READY)
        weights |= {wait_lists.first_on(q, place, 1)[0]: 1.0 for place in islice(places, SAMPLED)}
    for offset in _offsets(len(listed)):
        weights.setdefault(listed[offset][-1].decode(), max(len(listed) / SAMPLED, 1))
    return weights


def _subqueues(q: Draft) -> Iterator[CandidateSubqueue]:
    weights = _chosen_subqueues(q)
    for name, weight in weights.items():
        _, needs, group = wait_lists.parts_of(name)
        size, reads = q.subqueues[name].size, _reads_each(len(weights))
        entries = q.grouped.iter_from((limits.subqueue_key(group, needs), -(2**31), ""))
        first = [_candidate(q.rows[id]) for *_, id in islice(entries, min(reads, size))]
        state = _unlisted(q.groups.get(group, limits.IDLE))
        yield CandidateSubqueue(needs, group, state, size, first, weight)


def _reads_each(count: int) -> int:
    return min(max(COST_READS // count, 1), BATCH)


def _turn_of(q: Draft, name: str) -> int:
    return (q.groups.get(name, limits.IDLE).turn or FOREVER) if name else q.ungrouped_turn


class Candidates(NamedTuple):
    def apply(self, q: Draft) -> CandidateJobs:
        due, timed, is_behind = _due_jobs(q)
        is_behind |= bool(q.fan_outs) or q.sweep is not None or q.latest - q.now >= LEAST_STEP
        in_turns = [name for _, _, name in islice(q.turns, SAMPLED)]
        weights = dict.fromkeys(["", *in_turns, *timed, *(job.group for job in due)], 1.0)
        is_partial = is_behind or len(q.turns) > SAMPLED
        if is_partial:  # The longest backlogs are all read, so that none is missed or multiplied.
            longest = min(len(q.backlog), SAMPLED)
            for first, count in ((0, longest), (longest, len(q.backlog) - longest)):
                names, weight = _sample(q.backlog, first, count)
                weights |= {name: weight for name in names if name not in weights}
        reads = _reads_each(len(weights))
        in_order = sorted(weights, key=lambda name: _turn_of(q, name))
        running = len(q.active) - _count_until(q.active, q.now)
        has_chores = links.has_messages(q) or q.shifting or _count_until(q.ticks, q.now + SOON)
        return CandidateJobs(
            now=q.now,
            own=q.own,
            defaults=q.defaults,
            running=running,
            groups=[_group(q, name, weights[name], reads) for name in in_order],
            due=due,
            subqueues=[*_subqueues(q)],
            needs_upkeep=bool(is_behind or has_chores or running < len(q.active)),
            has_jobs_soon=_has_jobs_soon(q),
            is_partial=is_partial,
        )
