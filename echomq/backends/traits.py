"""What backends need to know of each kind of command."""

from __future__ import annotations

from echomq import ids, model
from echomq.errors import StoreFull

READING: frozenset[type] = frozenset(
    {
        model.Apps,
        model.Faults,
        model.Get,
        model.Groups,
        model.History,
        model.Links,
        model.List,
        model.Records,
        model.Schedules,
        model.Stats,
        model.Workers,
    }
)

# These give a new queue its number. To any other command, it is an empty queue.
CREATING: frozenset[type] = frozenset(
    {
        model.Cap,
        model.Enqueue,
        model.Gate,
        model.Heartbeat,
        model.Limit,
        model.Mint,
        model.SaveSchedules,
    }
    | {model.Stage}
)

# Losing one of these in a failover does no harm, so they do not wait for a replica.
FLEETING: frozenset[type] = READING | {model.Extend, model.Heartbeat, model.Progress, model.Watch}


def no_number_left(queue: str) -> StoreFull:
    return StoreFull(
        f"cannot add the queue {queue!r}: ids can number only {ids.MAX_NODE:,} queues. "
        "For a line per tenant or key, use groups within one queue"
    )
