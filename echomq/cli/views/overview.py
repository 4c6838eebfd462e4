"""The screen of `echomq top`."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from rich.console import Group, RenderableType
from rich.text import Text

from echomq.cli.formats import (
    Table,
    duration,
    rate,
    stack,
    text,
)
from echomq.cli.views.common import call, note, problems
from echomq.cli.views.listing import error_table
from echomq.cli.views.queues import queue_table
from echomq.cli.views.tables import worker_table
from echomq.inspection.overview import Overview
from echomq.model import State


def top(
    overview: Overview, server: str, outage: str | None = None, height: int | None = None
) -> RenderableType:
    now = overview.now

    def running(jobs: Any) -> Table:
        rows = [
            (job.id, duration((now - job.since).total_seconds()), call(job), job.progress)
            for job in jobs
        ]
        return Table("running|for>|job~|progress~?", rows)

    def notes(found: Any) -> Group:
        return Group(*(_one_line(note(finding)) for finding in found))

    sections: list[tuple[list[Any], Callable[[Any], RenderableType]]] = [
        (overview.queues, lambda queues: queue_table(queues, overview.trends)),
        (problems(overview.queues, overview.workers), notes),
        (overview.workers, lambda found: worker_table(found, now)),
        (overview.running, running),
        (overview.deaths, lambda groups: error_table(groups, now, overview.uncounted > 0)),
    ]
    sections = [section for section in sections if section[0]]
    shares = _share([len(items) for items, _ in sections], height)
    blocks = [
        _cut(items, view, share) for (items, view), share in zip(sections, shares, strict=True)
    ]
    return stack(_one_line(_headline(overview, server, outage, height is not None)), *blocks)


def _one_line(line: Text) -> Text:
    line.no_wrap, line.overflow = True, "ellipsis"
    return line


def _headline(overview: Overview, server: str, outage: str | None, is_live: bool) -> Text:
    if outage:
        return text(f"Stale since {overview.now:%H:%M:%S} UTC: {outage}", "bold white on red")
    pending = sum(queue.counts[State.PENDING] for queue in overview.queues)
    pace = sum(queue.recent.completed for queue in overview.queues if queue.recent)
    live = [worker for worker in overview.workers if worker.presence == "live"]
    busy, slots = sum(w.running for w in live), sum(w.concurrency for w in live)
    totals = f"{pending:,} pending, {rate(pace)} done/s, {busy:,}/{slots:,} slots"
    where = f"{server}  {overview.now:%H:%M:%S} UTC" + "  q quits" * is_live
    return Text("  ").join([text(totals, "bold"), text(where, "dim")])


def _share(wanted: list[int], height: int | None) -> list[int]:
    """Rows for each section, beside its heading and blank line. The first is dealt the most."""
    if height is None:
        return wanted
    shares = [1] * len(wanted)
    deals = sorted(
        (row if n else row / 4, n) for n, most in enumerate(wanted) for row in range(1, most)
    )
    for _, section in deals[: max(height - 1 - 3 * len(wanted), 0)]:
        shares[section] += 1
    return shares


def _cut(items: list[Any], view: Callable[[Any], RenderableType], rows: int) -> RenderableType:
    if len(items) <= rows or rows == 1:
        return view(items[:rows])
    return Group(view(items[: rows - 1]), text(f"and {len(items) - rows + 1:,} more", "dim"))
