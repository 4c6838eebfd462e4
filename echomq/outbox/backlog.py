"""Measuring what is waiting in a table, at a cost that does not grow with it."""

from __future__ import annotations

from typing import Any

from echomq.model.job import SECOND
from echomq.outbox.relay import IN_ORDER, Relay, now
from echomq.outbox.table import Where

_COUNTED = 10_000
_STRANDED_AFTER = 300 * SECOND


def measure(relay: Relay) -> dict[str, Any]:
    """Fields of `inspection.OutboxInfo`."""
    table, unsent = relay.table, Where(relay.destination, sent=False)
    first = table.select(unsent, IN_ORDER, 1, bodies=False)
    if not first:
        return {}
    waiting = table.count(unsent, _COUNTED)
    is_estimate = waiting == _COUNTED
    if is_estimate:  # The rest were written in a row, so their numbers tell how many they are.
        ends = table.select(unsent, IN_ORDER, 1, _COUNTED - 1, bodies=False)
        ends += table.select(unsent, ("-due", "-number"), 1, bodies=False)
        newest = table.select(Where(relay.destination), ("-number",), 1, bodies=False)
        waiting += max(s.number for s in ends + newest) - ends[0].number if ends else 0
    failing = unsent._replace(failing=True)
    refused = table.select(failing, ("number",), 1, bodies=False)
    oldest = min(stored.created for stored in first + refused)
    return {
        "waiting": waiting,
        "is_estimate": is_estimate,
        "oldest": max(relay.bus.backend.clock() - oldest / SECOND, 0),
        "failing": table.count(failing, _COUNTED) if refused else 0,
        "error": refused[0].error if refused else "",
    }


def stranded(relay: Relay) -> str:
    """Another destination whose rows nobody has taken for minutes, or ""."""
    where = Where(due_by=now() - _STRANDED_AFTER, except_destination=relay.destination)
    return next((s.destination for s in relay.table.select(where, (), 1, bodies=False)), "")
