"""Groups, workers and schedules."""

from __future__ import annotations

from collections.abc import Sequence
from datetime import datetime

from rich.console import RenderableType

from echomq.cli.formats import (
    Cell,
    Table,
    ago,
    duration,
    number,
    stack,
    text,
)
from echomq.cli.views.common import notes_of, problems
from echomq.inspection import (
    GroupSummary,
    ScheduleInfo,
    WorkerInfo,
)
from echomq.model.job import FOREVER, moment
from echomq.wording import size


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
    return stack(worker_table(found, now), notes_of(problems((), found)))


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
