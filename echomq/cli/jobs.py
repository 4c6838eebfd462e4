"""The job commands: `jobs`, `replay`, `cancel` and `remove`."""

from __future__ import annotations

import click

from echomq import inspection
from echomq.cli import Failure
from echomq.cli.bulk import (
    change,
    change_and_report,
    select,
    status,
    summary,
    task_hint,
    yes_option,
)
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
from echomq.inspection import Action, Filter, Report
from echomq.inspection.listing import MOST_URGENT_FIRST
from echomq.model import State
from echomq.queue import Queue
from echomq.wording import many

_states_option = click.option(
    "--state", "-s", "states", type=STATES, multiple=True, help="Repeatable."
)


@operation()
@queues_option
@_states_option
@filter_options
@click.option("--search", metavar="TEXT", help="A tag as NAME=VALUE, or text anywhere in a job.")
@click.option("--by-error", is_flag=True, help="Count the dead jobs by kind of error instead.")
@click.option("--limit", "-n", type=COUNT, default=30, help="Show this many.")
@click.option("--scan", type=COUNT, help="Look at this many. Else 50,000, or all the dead.")
@click.option("--cursor", help="Go on from where the same command stopped.")
def jobs(
    session: Session,
    queues: tuple[str, ...],
    states: tuple[str, ...],
    where: Filter,
    search: str | None,
    by_error: bool,
    limit: int,
    scan: int | None,
    cursor: str | None,
) -> None:
    """List jobs: the dead first, the newest of them on top."""
    chosen = session.queues(queues)
    where = inspection.with_task(where, where.task, chosen, by_end=True)
    where = inspection.with_search(where, search, chosen)
    if by_error:
        if cursor or {*states} - {"dead"}:
            raise InvalidInput("--by-error counts dead jobs, and takes no other state or --cursor")
        return _count_by_error(session, chosen, where, limit, scan)
    wanted = [state for state in MOST_URGENT_FIRST if not states or state in states]
    page = inspection.jobs(chosen, wanted, where, cursor=cursor, limit=limit, scan=scan or 50_000)
    data = {"jobs": page.jobs, "scanned": page.scanned, "cursor": page.cursor}
    session.show({**data, "previous": page.previous}, lambda: views.jobs(page.jobs, page.now))
    if page.cursor and not session.as_json:
        click.echo(f"Looked at {page.scanned:,}. For more, add --cursor {page.cursor}", err=True)
    if page.previous and not session.as_json:
        click.echo(f"For the page before, add --cursor {page.previous}", err=True)


def _count_by_error(
    session: Session, queues: list[Queue], where: Filter, limit: int, scan: int | None
) -> None:
    counter = inspection.DeadCounter(where)
    with status() as say:
        while True:
            dead = counter.count(queues, limit=limit, scan=scan, seconds=None if scan else 0.5)
            if scan or dead.scanned == dead.total:
                break
            say(f"Counted {dead.scanned:,} of {dead.total:,}")
    data = {name: getattr(dead, name) for name in ("groups", "kinds", "scanned", "total")}
    session.show(data, lambda: views.dead_jobs(dead.groups, dead.now))
    if (dead.scanned < dead.total or dead.kinds > limit) and not session.as_json:
        kinds = f"{dead.kinds:,} kinds among the newest {dead.scanned:,} of {dead.total:,}"
        click.echo(f"{kinds} dead jobs. See --limit and --scan.", err=True)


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
    matches = select(queues, [State.DEAD], where)
    report = change(session, Action.REPLAY, matches, yes=True) if matches else Report()
    counts = {found.name: report.queues[found.name] for found in queues}
    data = {"replayed": report.changed, "queues": counts, **summary(matches, report)}
    lines = (f"Replayed {many(count, 'job')} on {name}." for name, count in counts.items() if count)
    session.say(data, *lines, *report.notes())
    if not report.changed:
        hint = task_hint(where.task, queues) * (not matches)
        raise Failure(f"no dead job fits, or none that fits can be replayed{hint}")


def _ids_or_filter(ids: tuple[str, ...], where: Filter, states: tuple[str, ...]) -> None:
    if bool(ids) == bool(where or states):
        raise InvalidInput("give either ids, or a filter such as --state, --task or --error")


def _change_matching(
    session: Session,
    action: Action,
    queue: str | None,
    states: tuple[str, ...],
    where: Filter,
    yes: bool,
) -> None:
    queues = session.queues([] if queue is None else [queue])
    wanted = [state for state in action.states if not states or state in states]
    matches = select(queues, wanted, where) if wanted else []
    change_and_report(session, action, matches, yes, task_hint(where.task, queues))


@operation()
@click.argument("ids", metavar="[ID]...", nargs=-1)
@job_queue_option
@click.option("--flow", is_flag=True, help="Also cancel all that it depends on.")
@_states_option
@filter_options
@yes_option
def cancel(
    session: Session,
    ids: tuple[str, ...],
    queue: str | None,
    flow: bool,
    states: tuple[str, ...],
    where: Filter,
    yes: bool,
) -> None:
    """Cancel jobs, or ask running ones to stop, by id or by filter."""
    _ids_or_filter(ids, where, states)
    if ids:
        return cancel_ids(session, ids, queue, flow)
    if flow:
        raise InvalidInput("--flow needs ids")
    _change_matching(session, Action.CANCEL, queue, states, where, yes)


@operation()
@click.argument("ids", metavar="[ID]...", nargs=-1)
@job_queue_option
@_states_option
@filter_options
@yes_option
def remove(
    session: Session,
    ids: tuple[str, ...],
    queue: str | None,
    states: tuple[str, ...],
    where: Filter,
    yes: bool,
) -> None:
    """Delete jobs in any state, by id or by filter."""
    _ids_or_filter(ids, where, states)
    if ids:
        return remove_ids(session, ids, queue)
    _change_matching(session, Action.REMOVE, queue, states, where, yes)
