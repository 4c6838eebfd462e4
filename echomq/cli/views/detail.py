"""One job."""

from __future__ import annotations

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
)
from echomq.inspection import (
    FlowGraph,
    JobDetail,
    Preview,
)
from echomq.model import State
from echomq.wording import size

_SHOWN_STEPS = 30


def job(detail: JobDetail, flow: FlowGraph | None, tracebacks: bool) -> RenderableType:
    row = detail.job
    title = text(row.id, "bold"), state(row.state), text(row.task or "raw payload", "bold")
    fields = [
        Text.assemble(text(f"{name:11}", "dim"), value if isinstance(value, Text) else text(value))
        for name, value in _fields(detail)
        if value
    ]
    can_replay = row.state is State.DEAD and bool(detail.errors)
    return stack(
        Group(Text("  ").join(title), *fields),
        _steps(detail),
        _logs(detail),
        _flow(flow, row.id) if flow else None,
        Group(*_errors(detail, tracebacks)) if detail.errors else None,
        text(f"→ echomq replay {row.id}", "dim") if can_replay else None,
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
    yield "created", stamp(row.created, now)
    yield "started", stamp(row.started, now) if row.started else None
    if row.state is not State.ACTIVE:
        label = "ended" if row.ended else "due" if row.state is State.SCHEDULED else "since"
        yield label, stamp(row.since, now)
    yield "worker", detail.worker
    yield "expires", stamp(detail.expires, now) if detail.expires else None
    yield "priority", str(row.priority) if row.priority else None
    yield "cost", str(detail.cost) if detail.cost != 1 else None
    yield "unique", detail.unique
    yield from (("header", f"{name}: {value}") for name, value in detail.headers.items())


def _steps(detail: JobDetail) -> RenderableType | None:
    shown = detail.steps[-_SHOWN_STEPS:]
    table = Table("saved|name~|value~", [(step.kind, step.name, step.value) for step in shown])
    hidden = detail.steps_total - len(shown)
    return Group(table, *[text(f"and {hidden:,} more", "dim")] * (hidden > 0)) if shown else None


def _logs(detail: JobDetail) -> RenderableType | None:
    lines = [
        text(f"{entry.time:%H:%M:%S} UTC  attempt {entry.attempt}  {entry.level:7}  {line}")
        for entry in detail.logs
        for line in f"{entry.message}\n{entry.exception or ''}".splitlines()
    ]
    return Group(text("log", "dim"), *lines) if lines else None


def _flow(flow: FlowGraph, id: str) -> RenderableType:
    roles = {id: "this job"}
    roles |= {parent: "before it" for parent, child in flow.edges if child == id}
    roles |= {child: "after it" for parent, child in flow.edges if parent == id}
    rows = [
        (node.id, state(node.state), "  " * node.depth + (node.task or ""), roles.get(node.id))
        for node in flow.nodes
    ]
    more = [text("and more, further away", "dim")] * flow.truncated
    return Group(Table("flow|state|task~|", rows), *more)


def _errors(detail: JobDetail, tracebacks: bool) -> Iterator[Text]:
    for attempt in detail.errors:
        when = text(f"attempt {attempt.token}, {ago(attempt.at, detail.now)}: ", "bold")
        yield Text.assemble(when, text(attempt.error, "red"))
        if tracebacks or attempt is detail.errors[-1]:
            lines = attempt.traceback.rstrip().split("\n") if attempt.traceback else []
            yield from (text("  " + line.expandtabs()) for line in lines)
