"""Queues, groups, workers, schedules and findings."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from datetime import datetime

from rich.console import Group, RenderableType
from rich.text import Text

from echomq.cli.views.formats import (
    Cell,
    Table,
    ago,
    duration,
    number,
    rate,
    size,
    sparkline,
    stack,
    text,
)
from echomq.inspection import GroupSummary, QueueSummary, ScheduleInfo, WorkerInfo
from echomq.inspection.doctor import Finding, Level, queue_findings, worker_findings
from echomq.model import State
from echomq.model.job import FOREVER, moment

_STYLES = {Level.OK: "green", Level.WARN: "yellow", Level.FAIL: "bold red"}
_LONG_WAIT = 60
_QUEUES = (
    "queue~|pending>|active>|later>|dead>|oldest>|done/s>|fail/s>|workers>"
    "|trend?|wait>?|completed>?|limits~?"
)


def stats(queues: Sequence[QueueSummary]) -> RenderableType:
    if not queues:
        return text("There are no queues here yet.")
    limited = [text(f"{q.name}: {_limits(q)}", "dim") for q in queues if _limits(q)]
    rows = Table(_QUEUES, ([*_queue(queue, ()), None] for queue in queues))
    return stack(rows, Group(*limited) if limited else None, _notes(problems(queues, ())))


def queue_table(queues: Sequence[QueueSummary], trends: Mapping[str, list[float]]) -> Table:
    rows = ([*_queue(q, trends.get(q.name, ())), text(_limits(q), "dim")] for q in queues)
    return Table(_QUEUES, rows)


def _limits(queue: QueueSummary) -> str:
    each = str(queue.group_limits) and f"each group {queue.group_limits}"
    return "; ".join(filter(None, (str(queue.limits), each)))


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


def problems(queues: Iterable[QueueSummary], workers: Iterable[WorkerInfo]) -> list[Finding]:
    """The worst first."""
    found = [finding for queue in queues for finding in queue_findings(queue, many_dead=1)]
    found += (finding for worker in workers for finding in worker_findings(worker))
    return [f for level in (Level.FAIL, Level.WARN) for f in found if f.level is level]


def note(finding: Finding) -> Text:
    advice = text(finding.advice and f"  → {finding.advice}", "dim")
    return Text.assemble(
        text(f"! {finding.subject}: {finding.text}", _STYLES[finding.level]), advice
    )


def _notes(found: Sequence[Finding]) -> Group | None:
    return Group(*map(note, found)) if found else None


def groups(found: Sequence[GroupSummary]) -> RenderableType:
    rows = [
        (g.queue, g.name, number(g.pending), number(g.active, "cyan"), str(g.limits), g.holder)
        for g in found
    ]
    table = Table("queue|group~|pending>|active>|limits~|holder?", rows)
    return table if found else text("No group has pending jobs.")


def worker_table(found: Sequence[WorkerInfo], now: datetime) -> Table:
    rows = [
        (
            text(f"{w.host}:{w.pid}" if w.host else w.id, "red" if w.problem() else ""),
            ",".join(w.queues),
            f"{w.running:,}/{w.concurrency:,}",
            number(w.finished),
            size(w.memory),
            duration(max((now - w.started).total_seconds(), 0)) if w.started else None,
        )
        for w in found
    ]
    return Table("worker~|queues~|running>|finished>|memory>?|up>?", rows)


def workers(found: Sequence[WorkerInfo], now: datetime) -> RenderableType:
    if not found:
        return text("There are no live workers.")
    return stack(worker_table(found, now), _notes(problems((), found)))


def schedules(found: Sequence[ScheduleInfo], now: datetime) -> RenderableType:
    rows = [
        (
            s.name,
            f"{s.cron} ({s.tz})" if s.cron else f"every {duration(s.every or 0)}",
            _next_tick(s.next, now),
            s.queue,
            s.task if s.task != s.name else None,
            "code" if s.declared else "run time",
        )
        for s in found
    ]
    table = Table("schedule~|when~|next|queue|task~?|from?", rows)
    return table if found else text("There are no schedules.")


def _next_tick(time: datetime, now: datetime) -> Cell:
    if time >= moment(FOREVER):
        return "never"
    late = (now - time).total_seconds()
    return text(f"{duration(late)} overdue", "red") if late > 5 else ago(time, now)


def findings(found: Sequence[Finding]) -> RenderableType:
    lines = []
    for finding in found:
        level = text(f"{finding.level:6}", _STYLES[finding.level])
        check = text(f"{finding.check:13}", "bold")
        lines.append(Text.assemble(level, check, text(f"{finding.subject}: {finding.text}")))
        lines += [text(f"{'':19}→ {finding.advice}", "dim")] * bool(finding.advice)
    return Group(*lines)
