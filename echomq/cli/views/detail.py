"""One job."""

from __future__ import annotations

import shlex
from collections.abc import Iterator

from rich.console import Group, RenderableType
from rich.text import Text

from echomq.cli.formats import (
    Cell,
    Table,
    ago,
    stack,
    stamp,
    state,
    text,
    timing,
)
from echomq.inspection import (
    Dependency,
    FlowGraph,
    FlowStatus,
    JobDetail,
    Preview,
)
from echomq.model import State
from echomq.wording import many, size

_SHOWN_STEPS = 30


def job(
    detail: JobDetail, flow: FlowGraph | None, status: FlowStatus | None, tracebacks: bool
) -> RenderableType:
    row = detail.job
    title = text(row.id, "bold"), state(row.state), text(row.task or "raw payload", "bold")
    fields = [
        Text.assemble(text(f"{name:11}", "dim"), value if isinstance(value, Text) else text(value))
        for name, value in _fields(detail)
        if value
    ]
    dead = [each.id for each in status.holding if each.state is State.DEAD] if status else []
    to_replay = dead if row.stranded else [row.id] * (row.state is State.DEAD)
    return stack(
        Group(Text("  ").join(title), *fields),
        _jobs("held up by", status.holding) if status and status.holding else None,
        _timeline(detail) if detail.timeline else None,
        _steps(detail),
        _stream(detail) if detail.stream else None,
        _logs(detail),
        _dependencies(status) if status else None,
        _flow(flow, row.id) if flow else None,
        Group(*_errors(detail, tracebacks)) if detail.errors else None,
        text(f"→ echomq replay {' '.join(to_replay)}", "dim") if to_replay else None,
        *(text(f"→ echomq signal {row.id} {shlex.quote(s)} VALUE", "dim") for s in detail.signals),
    )


def _preview(preview: Preview | None) -> str | None:
    if preview is None:
        return None
    return preview.text + f" ({size(preview.size)})" * (not preview.whole)


def _fields(detail: JobDetail) -> Iterator[tuple[str, Cell]]:
    row, now = detail.job, detail.now
    if row.state is not State.COMPLETED:
        yield "why", text(detail.why.text, "bold")
    yield "queue", row.queue
    yield "group", row.group
    yield from (("tag", f"{name}={value}") for name, value in row.tags.items())
    yield "arguments" if row.task else "payload", _preview(detail.arguments)
    yield "result", _preview(detail.result)
    yield "progress", _preview(detail.progress)
    yield "chunks", f"{detail.chunks:,}" if detail.chunks else None
    yield "attempts", f"{detail.attempts:,} ({row.failures:,} failed, {row.lost:,} lost)"
    yield "dependants", f"without it, {detail.dependants.warning}" if detail.dependants else None
    yield "created", stamp(row.created, now)
    yield "started", stamp(row.started, now) if row.started else None
    if row.state is not State.ACTIVE:
        label = "ended" if row.ended else "due" if row.state is State.SCHEDULED else "since"
        yield label, stamp(row.since, now)
    yield "worker", detail.worker
    yield "expires", stamp(detail.expires, now) if detail.expires else None
    yield "priority", str(row.priority) if row.priority else None
    yield "cost", str(detail.cost) if detail.cost != 1 else None
    for each in detail.limiters:
        key = "" if each.key is None else f", key {each.key!r}"
        yield "limiter", f"{each.name}{key}, cost {each.cost:,}"
    yield "unique", detail.unique
    yield from (("header", f"{name}: {value}") for name, value in detail.headers.items())


def _timeline(detail: JobDetail) -> RenderableType:
    rows = [
        (
            f"{run.attempt}{' resumed' * run.resumed}",
            f"{run.started:%Y-%m-%d %H:%M:%S.%f}"[:-3],
            timing((run.started - run.ready).total_seconds()) if run.ready else None,
            timing((run.ended - run.started).total_seconds()) if run.ended else None,
            run.worker,
            run.outcome_text + (f": {run.error}" if run.error else ""),
        )
        for run in detail.timeline
    ]
    return Table("attempt|started (UTC)|waited>|ran>|worker~?|outcome~", rows)


def _steps(detail: JobDetail) -> RenderableType | None:
    steps = [step for step in detail.steps if step.kind != "order"]
    shown = steps[-_SHOWN_STEPS:]
    rows = [(s.kind, s.name, "done" if s.done else "unfinished", s.value) for s in shown]
    hidden = detail.steps_total - len(detail.steps) + len(steps) - len(shown)
    more = [text(f"and {hidden:,} more", "dim")] * (hidden > 0)
    return Group(Table("saved|name~||value~", rows), *more) if shown else None


def _stream(detail: JobDetail) -> RenderableType:
    skipped = detail.stream_skipped
    lines = [text(f"{many(skipped, 'earlier chunk')} not shown", "dim")] * bool(skipped)
    for part in detail.stream:
        lines.append(text(f"stream, attempt {part.attempt}", "dim"))
        lines += map(text, part.text.expandtabs().rstrip("\n").split("\n"))
    return Group(*lines)


def _logs(detail: JobDetail) -> RenderableType | None:
    lines = [
        text(f"{entry.time:%H:%M:%S} UTC  attempt {entry.attempt}  {entry.level:7}  {line}")
        for entry in detail.logs
        for line in f"{entry.message}\n{entry.exception or ''}".splitlines()
    ]
    return Group(text("log", "dim"), *lines) if lines else None


def _jobs(title: str, jobs: list[Dependency]) -> RenderableType:
    rows = [
        (j.id, state(j.state), j.task, j.queue, None if j.state is State.COMPLETED else j.why.text)
        for j in jobs
    ]
    return Table(f"{title}|state|task~|queue?|why~", rows)


def _dependencies(status: FlowStatus) -> RenderableType:
    counts = ", ".join(f"{count:,} {name}" for name, count in status.counts.items())
    total = "at least " * (not status.whole) + many(status.total, "job")
    more = [text(f"For more, add --cursor {status.cursor}", "dim")] * bool(status.cursor)
    return Group(text(f"it depends on {total}: {counts}"), _jobs("before it", status.jobs), *more)


def _flow(flow: FlowGraph, id: str) -> RenderableType | None:
    """The jobs that it does not depend on: those have a list of their own."""
    before = {id}
    for node in reversed(flow.nodes):
        before |= {parent for parent, child in flow.edges if child == node.id and child in before}
    roles = {id: "this job"} | {child: "after it" for parent, child in flow.edges if parent == id}
    rows = [
        (node.id, state(node.state), "  " * node.depth + (node.task or ""), roles.get(node.id))
        for node in flow.nodes
        if node.id == id or node.id not in before
    ]
    more = [text("and more, further away", "dim")] * flow.truncated
    return Group(Table("flow|state|task~|", rows), *more) if len(rows) > 1 else None


def _errors(detail: JobDetail, tracebacks: bool) -> Iterator[Text]:
    for attempt in detail.errors:
        when = text(f"attempt {attempt.attempt}, {ago(attempt.at, detail.now)}: ", "bold")
        yield Text.assemble(when, text(attempt.error, "red"))
        if tracebacks or attempt is detail.errors[-1]:
            lines = attempt.traceback.rstrip().split("\n") if attempt.traceback else []
            yield from (text("  " + line.expandtabs()) for line in lines)
