"""Queues' counts, rates and memory."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from rich.console import Group, RenderableType

from echomq.cli.formats import (
    Cell,
    Table,
    duration,
    number,
    rate,
    sparkline,
    stack,
    text,
)
from echomq.cli.views.common import notes_of, problems
from echomq.inspection import (
    OutboxInfo,
    QueueSummary,
    ServerMemory,
    WaitReason,
)
from echomq.inspection.doctor import outbox_findings
from echomq.inspection.memory import PARTS
from echomq.model import State
from echomq.wording import many, size

_LONG_WAIT = 60
_PASSING = WaitReason.HELD, WaitReason.KEY_HELD, WaitReason.FULL  # The others are problems.
_QUEUES = (
    "queue~|pending>|active>|later>|dead>|oldest>|done/s>|fail/s>|workers>"
    "|trend?|wait>?|completed>?|limits~?"
)


def stats(
    queues: Sequence[QueueSummary], servers: Sequence[ServerMemory], outboxes: Sequence[OutboxInfo]
) -> RenderableType:
    if not queues:
        return text("There are no queues here yet.")
    limited = [text(f"{q.name}: {_limits(q)}", "dim") for q in queues if _limits(q)]
    rows = Table(_QUEUES, ([*_queue(queue, ()), None] for queue in queues))
    memory = _memory([queue.name for queue in queues], servers)
    lines = limited + [text(_startable(q), "dim") for q in queues if _is_startable_notable(q)]
    waits = (wait for queue in queues for wait in queue.limiters if wait.reason in _PASSING)
    lines += [text(f"{wait.queue}: {wait}", "dim") for wait in waits]
    lines += [text(f"outbox {each.name}: {each}") for each in outboxes]
    notes = problems(queues, ()) + [f for each in outboxes for f in outbox_findings(each)]
    return stack(rows, Group(*lines) if lines else None, memory, notes_of(notes))


def _is_startable_notable(queue: QueueSummary) -> bool:
    return queue.demand.startable != queue.counts[State.PENDING]


def _startable(queue: QueueSummary) -> str:
    about = "about " * queue.demand.is_estimate
    return f"{queue.name}: {about}{many(queue.demand.startable, 'job')} could start now"


def _memory(names: Sequence[str], servers: Sequence[ServerMemory]) -> RenderableType:
    found = {name: memory for server in servers for name, memory in server.queues.items()}
    rows = []
    for name in names:
        memory = found[name]
        parts = *(getattr(memory, part) for part in PARTS), memory.total
        rows.append([text(name, "bold"), *(text(size(n), "" if n else "dim") for n in parts)])
    lines = []
    for server in servers:
        limit = f" of {size(server.limit)}" if server.limit else ""
        used = f" uses {size(server.used)}{limit}" if server.used else ""
        lines.append(text(f"{server.name}{used}: {server}", "dim"))
        lines.append(text(f"{server.name}: {server.describe_budget()}", "dim"))
    return Group(Table("memory~|waiting>|kept>|dead>|steps>|streams>|charts>|total>", rows), *lines)


def queue_table(queues: Sequence[QueueSummary], trends: Mapping[str, list[float]]) -> Table:
    rows = ([*_queue(q, trends.get(q.name, ())), text(_limits(q), "dim")] for q in queues)
    return Table(_QUEUES, rows)


def _limits(queue: QueueSummary) -> str:
    each = str(queue.group_limits) and f"each group {queue.group_limits}"
    dead = str(queue.dead_limit) and f"dead jobs {queue.dead_limit}"
    return "; ".join(filter(None, (str(queue.limits), each, dead)))


def _queue(queue: QueueSummary, trend: Sequence[float]) -> list[Cell]:
    counts, rates, age, none = queue.counts, queue.recent, queue.oldest_age, text("-", "dim")
    return [
        text(queue.name, "bold yellow" if queue.limits.paused else "bold"),
        number(counts[State.PENDING]),
        number(counts[State.ACTIVE], "cyan"),
        number(counts[State.SCHEDULED] + counts[State.BLOCKED]),
        number(counts[State.DEAD], "red"),
        none if age is None else text(duration(age), "yellow" if age >= _LONG_WAIT else ""),
        text(rate(rates.completed), "green" if rates.completed else "dim") if rates else none,
        text(rate(rates.failed), "red" if rates.failed else "dim") if rates else none,
        number(queue.workers) if queue.workers or not counts[State.PENDING] else text("0", "red"),
        text(sparkline(trend), "green"),
        duration(rates.wait) if rates and rates.wait is not None else none,
        number(queue.completed_total),
    ]
