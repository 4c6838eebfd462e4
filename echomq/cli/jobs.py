"""The job commands: `jobs`, `replay`, `cancel` and `remove`."""

from __future__ import annotations

import re
from datetime import UTC, datetime

import click

from echomq import inspection
from echomq.cli import Failure
from echomq.cli.job import cancel_ids, remove_ids, replay_ids
from echomq.cli.session import (
    COUNT,
    STATES,
    Session,
    filter_options,
    job_queue_option,
    operation,
    queues_option,
    views,
)
from echomq.errors import InvalidInput
from echomq.inspection import Filter, JobRow
from echomq.queue import Queue
from echomq.wording import many

_MOST_URGENT_FIRST = ("dead", "active", "pending", "scheduled", "blocked", "completed", "cancelled")


@operation()
@queues_option
@click.option("--state", "-s", "states", type=STATES, multiple=True, help="Repeatable.")
@filter_options
@click.option("--by-error", is_flag=True, help="Count the dead jobs by kind of error instead.")
@click.option("--limit", "-n", type=COUNT, default=30, help="Show this many.")
@click.option("--scan", type=COUNT, default=50_000, help="Look at this many jobs at most.")
@click.option("--cursor", help="Go on from where the same command stopped.")
def jobs(
    session: Session,
    queues: tuple[str, ...],
    states: tuple[str, ...],
    where: Filter,
    by_error: bool,
    limit: int,
    scan: int,
    cursor: str | None,
) -> None:
    """List jobs: the dead first, the newest of them on top."""
    chosen = session.queues(queues)
    if by_error:
        if cursor or {*states} - {"dead"}:
            raise InvalidInput("--by-error counts dead jobs, and takes no other state or --cursor")
        return _count_by_error(session, chosen, where, limit, scan)
    wanted = [state for state in _MOST_URGENT_FIRST if not states or state in states]
    places = {f"{queue.name}/{state}": (queue, state) for state in wanted for queue in chosen}
    # They are paged through in turn. A cursor is QUEUE/STATE/POSITION.
    left, position = [*places], None
    if cursor is not None:
        place, _, digits = cursor.rpartition("/")
        if place not in places or not re.fullmatch(r"\d{0,12}", digits):
            raise InvalidInput(f"{cursor!r} is not a cursor for these queues and states")
        left, position = left[left.index(place) :], int(digits) if digits else None
    rows: list[JobRow] = []
    scanned, now = 0, datetime.now(UTC)
    while left and (room := limit - len(rows)) and (budget := scan - scanned):
        page = inspection.jobs(*places[left[0]], where, cursor=position, limit=room, scan=budget)
        rows += page.jobs
        scanned, now, position = scanned + page.scanned, page.now, page.cursor
        if position is None:
            del left[0]
    while left and not inspection.jobs(*places[left[0]], limit=1).total:
        left, position = left[1:], None  # So that the last page has no cursor.
    cursor = f"{left[0]}/{position or ''}" if left else None
    data = {"jobs": rows, "scanned": scanned, "cursor": cursor}
    session.show(data, lambda: views.jobs(rows, now))
    if cursor and not session.as_json:
        click.echo(f"Looked at {scanned:,}. For more, add --cursor {cursor}", err=True)


def _count_by_error(
    session: Session, queues: list[Queue], where: Filter, limit: int, scan: int
) -> None:
    found = [inspection.dead_by_error(queue, where, scan=scan) for queue in queues]
    groups = sorted((group for each in found for group in each.groups), key=lambda g: -g.count)
    scanned, total = sum(each.scanned for each in found), sum(each.total for each in found)
    data = {"groups": groups[:limit], "kinds": len(groups), "scanned": scanned, "total": total}
    now = found[-1].now if found else datetime.now(UTC)
    session.show(data, lambda: views.dead_jobs(groups[:limit], now))
    if (scanned < total or len(groups) > limit) and not session.as_json:
        kinds = f"{len(groups):,} kinds among the newest {scanned:,} of {total:,} dead jobs"
        click.echo(f"{kinds}. See --limit and --scan.", err=True)


@operation()
@click.argument("ids", metavar="[ID]...", nargs=-1)
@click.option("--queue", "-q", metavar="NAME", help="Only in this queue.")
@filter_options
@click.option("--all", "everything", is_flag=True, help="Every dead job.")
def replay(
    session: Session, ids: tuple[str, ...], queue: str | None, where: Filter, everything: bool
) -> None:
    """Run dead jobs again, by id or by filter."""
    if bool(ids) == (bool(where) or everything):
        raise InvalidInput("give either ids, or some of --task, --group and --error, or --all")

    if ids:
        return replay_ids(session, ids, queue)
    queues = session.queues([] if queue is None else [queue])
    counts = {found.name: inspection.replay(found, where) for found in queues}
    if not (total := sum(counts.values())):
        session.say({"replayed": 0, "queues": counts})
        raise Failure("no dead job fits, or none that fits can be replayed")
    lines = (f"Replayed {many(count, 'job')} on {name}." for name, count in counts.items() if count)
    session.say({"replayed": total, "queues": counts}, *lines)


@operation()
@click.argument("ids", metavar="ID...", nargs=-1, required=True)
@job_queue_option
@click.option("--flow", is_flag=True, help="Also cancel all that it depends on.")
def cancel(session: Session, ids: tuple[str, ...], queue: str | None, flow: bool) -> None:
    """Cancel jobs, or ask running ones to stop."""
    cancel_ids(session, ids, queue, flow)


@operation()
@click.argument("ids", metavar="ID...", nargs=-1, required=True)
@job_queue_option
def remove(session: Session, ids: tuple[str, ...], queue: str | None) -> None:
    """Delete jobs, in any state."""
    remove_ids(session, ids, queue)
