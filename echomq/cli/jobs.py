"""The job commands: `jobs`, `job`, `replay`, `cancel`, `remove` and `signal`."""

from __future__ import annotations

import re
import sys
from collections.abc import Callable, Sequence
from datetime import UTC, datetime

import click

from echomq import inspection
from echomq.cli import Exit, Failure
from echomq.cli.enqueue import json_value
from echomq.cli.session import (
    COUNT,
    STATES,
    Session,
    filter_options,
    job_queue_option,
    no_such_job,
    operation,
    queues_option,
    views,
)
from echomq.errors import InvalidInput, ReplayRefused
from echomq.ids import validate
from echomq.inspection import Filter, JobRow
from echomq.model import State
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
@click.argument("id")
@job_queue_option
@click.option("--tracebacks", is_flag=True, help="Show every traceback, not only the last.")
def job(session: Session, id: str, queue: str | None, tracebacks: bool) -> None:
    """Show a job's arguments, errors and why it is not running."""
    found = session.queue_of(id, queue)
    detail = inspection.job_detail(found, id)
    if detail is None:
        raise no_such_job(id)
    flow = inspection.flow_graph(session.bus, found.name, id, 30) if detail.in_flow else None
    data = {**vars(detail.job), **vars(detail), "flow": flow}
    del data["job"]
    session.show(data, lambda: views.job(detail, flow, tracebacks))


def _each(
    session: Session, ids: Sequence[str], queue: str | None, act: Callable[[Queue, str], str]
) -> None:
    """`act` says what it did, or raises why not. One job's refusal does not stop the others."""
    outcomes = []
    for id in [validate(id) for id in dict.fromkeys(ids)]:
        try:
            outcomes.append({"id": id, "ok": True, "text": act(session.queue_of(id, queue), id)})
        except (Failure, ReplayRefused) as refusal:
            outcomes.append({"id": id, "ok": False, "text": str(refusal)})
            click.echo(f"Error: {refusal}", err=True)
    session.say(outcomes, *(f"{each['id']} {each['text']}" for each in outcomes if each["ok"]))
    if not all(each["ok"] for each in outcomes):
        sys.exit(Exit.NO)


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

    def one(found: Queue, id: str) -> str:
        found.replay(id)
        return "is pending again"

    if ids:
        return _each(session, ids, queue, one)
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

    def one(found: Queue, id: str) -> str:
        if not session.app.handle(id, found.name).cancel(flow=flow):
            raise Failure(f"{id} has already finished")
        if flow:
            return "is cancelled, with what was left of its flow"
        job = found.get(id)
        return "is asked to stop" if job and job.state is State.ACTIVE else "is cancelled"

    _each(session, ids, queue, one)


@operation()
@click.argument("ids", metavar="ID...", nargs=-1, required=True)
@job_queue_option
def remove(session: Session, ids: tuple[str, ...], queue: str | None) -> None:
    """Delete jobs, in any state."""

    def one(found: Queue, id: str) -> str:
        if not found.remove(id):
            raise Failure(f"{id} has already gone")
        return "is removed"

    _each(session, ids, queue, one)


@operation(ignore_unknown_options=True)  # So that -1 is a value.
@click.argument("id")
@click.argument("name")
@click.argument("value", default="null")
@job_queue_option
def signal(session: Session, id: str, name: str, value: str, queue: str | None) -> None:
    """Send a job the signal that it waits for. VALUE is JSON."""
    parsed = json_value("the value", value)

    def one(found: Queue, id: str) -> str:
        if not session.app.handle(id, found.name).signal(name, parsed):
            raise Failure(f"{id} has finished, or has already had the signal {name!r}")
        return f"has the signal {name!r}"

    _each(session, [id], queue, one)
