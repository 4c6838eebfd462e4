"""Groups, workers and schedules."""

from __future__ import annotations

from collections.abc import Sequence
from datetime import datetime

from rich.console import Group, RenderableType
from rich.text import Text

from echomq.cli.formats import (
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
    ScheduleSummary,
    WorkerInfo,
    describe_run,
)
from echomq.wording import many, size

_STYLES = {
    **dict.fromkeys(("stalled", "lost", "dead"), "red"),
    **dict.fromkeys(("late", "skipped", "missed"), "yellow"),
    **dict.fromkeys(("healthy", "completed"), "green"),
}


def groups(found: Sequence[GroupSummary], is_filtered: bool = False) -> RenderableType:
    rows = [
        (g.queue, g.name, number(g.pending), number(g.active, "cyan"), str(g.limits), g.holder)
        for g in found
    ]
    table = Table("queue|group~|pending>|active>|limits~|holder?", rows)
    nothing = "No group matches." if is_filtered else "No group has pending jobs."
    return table if found else text(nothing)


def worker_table(found: Sequence[WorkerInfo], now: datetime) -> Table:
    rows = [
        (
            text(f"{w.host}:{w.pid}" if w.host else w.id, "red" if w.problem() else ""),
            text(w.status, _STYLES.get(w.status, "")),
            f"{duration(w.heartbeat_age)} ago",
            ",".join(w.queues),
            f"{w.running:,}/{w.concurrency:,}",
            number(w.finished),
            size(w.memory),
            duration(max((now - w.started).total_seconds(), 0))
            if w.started and w.presence != "lost"
            else None,
        )
        for w in found
    ]
    return Table("worker~|status|heartbeat>|queues~|running>|finished>?|memory>?|up>?", rows)


def workers(found: Sequence[WorkerInfo], now: datetime) -> RenderableType:
    if not found:
        return text("There are no live workers.")
    rows = [(j.id, duration(j.seconds), j.task, w.id) for w in found for j in w.jobs]
    running = Table("longest running|for>|task~|worker~", rows) if rows else None
    return stack(worker_table(found, now), running, notes_of(problems((), found)))


def schedules(
    found: Sequence[ScheduleSummary], now: datetime, is_filtered: bool = False
) -> RenderableType:
    if not found:
        return text("No schedule matches." if is_filtered else "There are no schedules.")
    rows = [
        (
            text(s.name, "red" if s.failures else ""),
            s.timing,
            _next_tick(s, now),
            *((_outcome(s.runs[0].outcome), s.local(s.last)) if s.last else (None, None)),
            s.queue,
            s.task if s.task != s.name else None,
            "code" if s.declared else "run time",
        )
        for s in found
    ]
    table = Table("schedule~|when~|next|last|last at?|queue?|task~?|from?", rows)
    failing = [text(f"! {s.name}: {_failure(s)}", "red") for s in found if s.failures]
    return stack(table, Group(*failing) if failing else None)


def schedule(found: ScheduleSummary, now: datetime) -> RenderableType:
    head = [
        text(f"{found.name}: {found.task} on {found.queue}, {found.timing}", "bold"),
        text("next: ") + _next_tick(found, now),
        *[text(_failure(found), "red")] * bool(found.failures),
    ]
    rows = [
        (
            found.local(run.at) + " by hand" * run.manual,
            _outcome(run.outcome),
            run.job and run.job + " (not kept)" * (not run.kept),
            describe_run(found, run),
        )
        for run in found.runs
    ]
    runs = Table("due|outcome|job|details~", rows) if rows else text("No run is recorded yet.")
    return stack(Group(*head), runs)


def _outcome(outcome: str) -> Text:
    return text(outcome, _STYLES.get(outcome, ""))


def _failure(schedule: ScheduleSummary) -> str:
    error = f": {schedule.error}" * bool(schedule.error)
    return f"failing, with {many(schedule.failures, 'dead run')} in a row{error}"


def _next_tick(schedule: ScheduleSummary, now: datetime) -> Text:
    if schedule.paused_since or not schedule.next:
        return text("paused", "yellow")
    time, late = schedule.local(schedule.next), (now - schedule.next).total_seconds()
    if late > 5:
        return text(f"{time} ({duration(late)} overdue)", "red")
    return text(f"{time} ({ago(schedule.next, now)})")
