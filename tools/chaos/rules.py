"""The limits that the app declares and that the checker holds it to."""

from typing import NamedTuple

LEASE = 2_000_000  # Microseconds, as are the others.
TICK = 250_000
RATE_WINDOW = 200_000
LONGEST_STALL = 5_000_000  # Of a rate, a schedule or enqueues, once the servers can work.
CLOCK_STEP = 45_000_000  # Every step is this long, which lets `timeline.py` undo it.

PATIENCE = 60  # Seconds that a run waits for anything before it calls that stuck.
CHUNKS = 30  # How many each attempt at a streaming job emits, if nothing stops it.
STEADY = "steady"  # The group of "metered" that has jobs all through an isolated fault.


class Limits(NamedTuple):
    concurrency: int | None = None
    rate: int | None = None  # Starts in each RATE_WINDOW.
    max_pending: int | None = None


class Rules(NamedTuple):
    queue: Limits = Limits()
    group: Limits = Limits()
    ordered: bool = False


class Budget(NamedTuple):
    """A named limiter's limits, which each of its keys has to itself."""

    concurrency: int | None = None
    rates: tuple[tuple[int, int], ...] = ()  # A cost and a window.


HOLD = 600_000
ACCOUNT = 10  # One corrected cost uses all of this, for as long as a hold lasts.
BUDGETS = {
    "tokens": Budget(rates=((40, RATE_WINDOW), (120, 1_000_000))),
    "seats": Budget(concurrency=6),
    "tenant": Budget(concurrency=2, rates=((4, 500_000),)),
    "account": Budget(rates=((ACCOUNT, HOLD),)),
}
# Each is on its own node of a cluster. They are kept full, so that their limiters bind.
LIMITED = ("mail", "search", "chat")

RULES = {
    "bulk": Rules(),
    "tenants": Rules(queue=Limits(concurrency=48), group=Limits(concurrency=2)),
    "metered": Rules(queue=Limits(rate=12), group=Limits(rate=5)),
    "ordered": Rules(group=Limits(concurrency=1), ordered=True),
    "sums": Rules(),
    "notices": Rules(),
    "narrow": Rules(queue=Limits(concurrency=1, max_pending=3)),  # Parents wait for room in it.
    **dict.fromkeys(LIMITED, Rules(queue=Limits(max_pending=12), group=Limits(max_pending=3))),
}
STALE = "stale"  # No worker serves it: see `stale_tokens.py`.
QUEUES = (*RULES, STALE)
