"""The invariants in the docstring of `echomq.model`, under the same numbers."""

from collections import Counter

from echomq import model
from echomq.model import State, limits, wait_lists
from echomq.model.job import KEPT
from echomq.model.lifecycle import weight_of

UNFINISHED = {State.SCHEDULED, State.BLOCKED, State.PENDING, State.ACTIVE}


def check_invariants(before, reply, after, now):
    """`reply` is that of the command that turned the state `before` into `after`."""
    jobs = list(after.rows.values())
    claimed = reply.jobs if isinstance(reply, model.Exchanged) else []
    # An outcome that is past its keep counts as deleted, so its id may be a new job's.
    pairs = [(old, j) for j in jobs if (old := before.rows.get(j.id)) and not old.has_lapsed(now)]

    # 1. One index for each job.
    indexed = [(entry[-1], State.PENDING) for entry in (*after.pending, *after.grouped)]
    for state in set(State) - {State.PENDING}:
        indexed += [(id, state) for _, id in getattr(after, state).order]
    assert sorted(indexed) == sorted((job.id, job.state) for job in jobs)

    # 2. Tokens.
    claims = Counter(job.id for job in claimed)
    assert all(new.attempts == old.attempts + claims[new.id] for old, new in pairs)

    # 3. Outcomes are final.
    for old, new in pairs:
        assert old.state not in KEPT or (new.state, new.result) == (old.state, old.result)

    # 4. Claims respect pauses and concurrency.
    active = Counter(job.group for job in jobs if job.state is State.ACTIVE)
    for group in {job.group for job in claimed}:
        assert _allows(after.own, after.own, active.total())
        if group:
            limiter = after.groups[group]
            assert _allows(limiter, limits.rules_of(limiter, after.defaults), active[group])

    # 5. Groups are counted, and none is forgotten.
    pending = Counter(job.group for job in jobs if job.state is State.PENDING)
    has_turn = {group for *_, group in after.turns}
    for group in {*after.groups, *pending, *active} - {None}:
        limiter = after.groups[group]
        assert (limiter.pending, limiter.active) == (pending[group], active[group])
        if after.sweep is None and limits.has_slot(
            limiter, limits.rules_of(limiter, after.defaults)
        ):
            assert group in has_turn or "g" + group in after.timers.times

    # 6. Only unfinished jobs have a unique key or a group's order.
    for key, (id, throttled_until) in after.uniques.items():
        if not throttled_until:
            assert after.rows[id].unique == key
            assert after.rows[id].state in UNFINISHED
    for group, limiter in after.groups.items():
        if limiter.holder:
            assert after.rows[limiter.holder].group == group
            assert after.rows[limiter.holder].state in UNFINISHED

    # 7. Staged jobs do not start.
    starting = {State.SCHEDULED, State.PENDING, State.ACTIVE}
    assert not any(job.staged and job.state in starting for job in jobs)

    # 8. Nothing outlives its job, and what is kept is counted.
    assert set(after.faults) == {job.id for job in jobs if job.faults}
    assert set(after.text_keys) <= set(after.faults)
    assert set(after.sharers) == {
        (key, id) for id, keys in after.text_keys.items() for key, _ in keys
    }
    assert set(after.texts) == {key for key, _ in after.sharers}
    assert set(after.tags) == {(*tag, job.id) for job in jobs for tag in job.tags}
    assert set(after.records) == {job.id for job in jobs if job.records}
    extents = {(job.id, channel): job.extent(channel) for job in jobs for channel in model.Channel}
    assert {
        key: (len(pages), sum(len(page.data) for page in pages))
        for key, pages in after.entries.items()
    } == {key: (extent.pages, extent.size) for key, extent in extents.items() if extent.length}
    assert after.kept == sum(weight_of(job) for job in jobs if job.state in KEPT and not job.pins)

    # 9. Apps agree on what they own.
    owned = {pair for app in after.apps.values() for pair in app.owned().items()}
    assert len(owned) == len(dict(owned))

    # 10. Subqueues are counted and listed, and none is forgotten.
    sizes = Counter(
        wait_lists.subqueue_of(job)
        for key, _, id in after.grouped
        if (job := after.rows[id]).needs and key == limits.subqueue_key(job.group or "", job.needs)
    )
    assert sizes == {name: sub.size for name, sub in after.subqueues.items()}
    assert {*after.wait_lists} == {(*s[:3], name.encode()) for name, s in after.subqueues.items()}
    throttled, timers = Counter(), after.timers.times
    for name, sub in after.subqueues.items():
        shape, needs, group = wait_lists.parts_of(name)
        throttled[group] += sub.size
        if sub.place == wait_lists.READY + shape:
            assert (shape in after.open_shapes.times) != ("l" + shape in timers)
        elif sub.place == wait_lists.FOR_KEYS + needs:
            assert "l" + needs in timers or "m" + needs in timers
        else:
            limiter = after.groups[group]
            assert limiter.has_sleepers
            has_room = limits.is_below_limit(limiter, limits.rules_of(limiter, after.defaults))
            assert not has_room or "g" + group in timers or after.sweep is not None
    assert all(limiter.throttled == throttled[group] for group, limiter in after.groups.items())


def _allows(limiter, rules, active):
    return not limiter.paused and (rules.concurrency is None or active <= rules.concurrency)
