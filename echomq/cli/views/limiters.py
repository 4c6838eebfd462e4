"""Named limiters and their keys."""

from __future__ import annotations

import shlex
from collections.abc import Sequence

from rich.console import Group, RenderableType
from rich.text import Text

from echomq.cli.formats import Table, number, stack, text
from echomq.inspection import KeyPage, LimiterSummary, LimiterWait
from echomq.wording import many, stamp

_STYLES = {"undefined": "red", "paused": "yellow", "held": "yellow", "open": "green"}


def limiters(found: Sequence[LimiterSummary], is_filtered: bool = False) -> RenderableType:
    if not found:
        return text("No limiter matches." if is_filtered else "There are no named limiters.")
    rows = [
        (
            text(each.name, "bold"),
            *_use(each),
            number(each.keys) if each.keys else None,
            number(each.pending),
            _waiting(each),
        )
        for each in found
    ]
    return Table("limiter~|status|active>|rate used~|keys>?|pending>|waiting~", rows)


def limiter(found: LimiterSummary, page: KeyPage) -> RenderableType:
    title = found.name if found.key is None else f"{found.name}, key {found.key!r}"
    limits = found.limits or "none"
    if found.key is not None:
        limits += " (its own)" if found.has_own_limits else " (those of the limiter)"
    elif found.keys:
        limits += " (for each key, and for jobs with no key)"
    status, active, rates = _use(found)
    fields = {
        "limits": limits,
        "held until": found.held_until and stamp(found.held_until),
        "active": active,
        "rate used": rates,
        "keys": found.keys and f"{found.keys:,}",
        "waiting": _waiting(found),
    }
    lines = [text(f"{name:11}", "dim") + text(value) for name, value in fields.items() if value]
    queues = [(w.queue, number(w.pending), number(w.waiting), _reasons(w)) for w in found.queues]
    keys = [
        (e.key, *_use(e), (e.has_own_limits and e.limits) or None, _waiting(e)) for e in page.keys
    ]
    more = page.cursor and text(f"For more, add --cursor={shlex.quote(page.cursor)}", "dim")
    return stack(
        Group(Text("  ").join([text(title, "bold"), status]), *lines),
        Table("queue~|pending>|waiting>|because~", queues) if queues else None,
        Table("key~|status|active>|rate used~|own limits~?|waiting~?", keys) if keys else None,
        more or None,
    )


def _use(found: LimiterSummary) -> tuple[Text, str, str]:
    active = f"{found.active:,}" + (f"/{found.concurrency:,}" if found.concurrency else "")
    rates = ", ".join(f"{rate.used:,} of {rate.rate}" for rate in found.rates)
    return text(found.status, _STYLES.get(found.status, "")), active, rates


def _reasons(wait: LimiterWait) -> str:
    return ", ".join(f"{reason} ({count:,})" for reason, count in wait.reasons.items())


def _waiting(found: LimiterSummary) -> str:
    queues = [f"{wait.jobs} on {wait.queue}" for wait in found.queues if wait.waiting]
    outside = [f"{many(found.outside, 'caller')} outside a job"] * bool(found.outside)
    return ", ".join((queues or found.refused) + outside)
