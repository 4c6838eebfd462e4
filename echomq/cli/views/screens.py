"""What moves: `top`, and the progress bar."""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Callable, Iterator
from typing import Any

from rich.console import Console, Group, RenderableType
from rich.text import Text

from echomq.cli.views.formats import Table, duration, rate, stack, text
from echomq.cli.views.jobs import call, error_table
from echomq.cli.views.queues import note, problems, queue_table, worker_table
from echomq.inspection.overview import Overview
from echomq.model import State

_PROGRESS_STEP = 500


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
        (overview.deaths, lambda groups: error_table(groups, now)),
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
    busy = sum(worker.running for worker in overview.workers)
    slots = sum(worker.concurrency for worker in overview.workers)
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


@contextlib.contextmanager
def live() -> Iterator[Callable[[Callable[[int], RenderableType]], None]]:
    """Gives a function that draws a view, made for the terminal's height at that moment."""
    console = Console()
    with console.screen() as screen:
        yield lambda view: screen.update(view(console.height))


@contextlib.contextmanager
def progress(label: str, total: int) -> Iterator[Callable[[], None]]:
    """A bar on standard error, if that is a terminal. Gives what counts one more as done."""
    from rich.progress import MofNCompleteColumn, Progress

    console, done = Console(stderr=True), itertools.count(1)
    columns = *Progress.get_default_columns(), MofNCompleteColumn()
    with Progress(
        *columns, console=console, transient=True, disable=not console.is_terminal
    ) as bar:
        task = bar.add_task(label, total=total)

        def advance() -> None:
            if (count := next(done)) % _PROGRESS_STEP == 0:
                bar.update(task, completed=count)

        yield advance
