"""If the store's clock steps back, leases, rates, holds and schedules keep the time they had left.

The step is taken to be from the latest time that the queue has seen, so it is never overstated.
A step forward looks like time passing. Claimers notice that one, as they have clocks of their own.
"""

from itertools import islice

from echomq.model.history import shift_samples
from echomq.model.state import Draft, LimiterState
from echomq.model.tuning import LEAST_STEP, MAX_SHIFTED_LEASES, SHIFTED_LEASE


def note_time(q: Draft) -> None:
    """Comes first in the commands that set a lease's deadline, a hold or a rate's log."""
    step = q.latest - q.now
    if step >= LEAST_STEP:
        _shift(q, step)
    if abs(step) >= LEAST_STEP:  # Seldom, as it costs a write.
        q.latest = q.now


def _shift(q: Draft, step: int) -> None:
    least = q.now + SHIFTED_LEASE
    for deadline, id in islice(q.active.order.iter_from((least + 1, "")), MAX_SHIFTED_LEASES):
        q.active = q.active.put(id, max(deadline - step, least))
    for _, timer in islice(q.timers.order.iter_from((q.now + 1, "")), MAX_SHIFTED_LEASES):
        if timer[0] in "lm":  # Named limiters keep their own time, so they are asked again.
            q.timers = q.timers.put(timer, q.now)
    q.own = _shifted(q.own, step)
    for group, limiter in q.groups.items():  # The Lua does this to each one as it reads it.
        q.groups = q.groups.set(group, _shifted(limiter, step))
    shift_samples(q)
    q.sweep, q.shifting, q.wake = b"", (step, 0), True


def _shifted(limiter: LimiterState, step: int) -> LimiterState:
    return limiter._replace(
        spent=tuple((stamp - step, cost) for stamp, cost in limiter.spent),
        held=limiter.held and limiter.held - step,
        rest=limiter.rest and limiter.rest - step,
    )
