"""`echomq find`: search for jobs, and cancel or replay all that match."""

from __future__ import annotations

import heapq
from collections.abc import Iterator
from datetime import UTC, datetime
from itertools import islice
from typing import Any, cast

import click

from echomq import inspection, model
from echomq.cli.bulk import change_and_report, status, task_hint, yes_option
from echomq.cli.session import (
    COUNT,
    STATES,
    Session,
    operation,
    queues_option,
    read_time,
    tags_option,
    views,
)
from echomq.errors import InvalidInput
from echomq.inspection import Action, Filter, Match
from echomq.model import State
from echomq.styles import BLOCKING, block, iterate
from echomq.tasks.search import Criteria, Search
from echomq.wording import many


@operation()
@click.argument("text", required=False)
@tags_option
@click.option("--task", "-t", help="This task. A list also takes any part of a name.")
@click.option("--state", "-s", type=STATES)
@click.option("--since", callback=read_time, metavar="TIME", help="As in 2h or 2030-01-31T09:00Z.")
@click.option("--until", callback=read_time, metavar="TIME", help="Enqueued before this.")
@queues_option
@click.option("--limit", "-n", type=COUNT, help="Show this many. Else 30.")
@click.option("--cancel", is_flag=True, help="Cancel all that match, after asking.")
@click.option("--replay", is_flag=True, help="Replay all the dead that match, after asking.")
@yes_option
def find(
    session: Session,
    queues: tuple[str, ...],
    limit: int | None,
    cancel: bool,
    replay: bool,
    yes: bool,
    **criteria: Any,
) -> None:
    """Find jobs by tag, time, or TEXT in their arguments."""
    if cancel + replay + (limit is not None) > 1:
        raise InvalidInput("give only one of --cancel, --replay and --limit")
    chosen = session.queues(queues)
    if replay:
        criteria["state"] = criteria["state"] or State.DEAD
    if task := criteria["task"] and criteria["task"].strip():
        criteria["task"] = task
    # A change takes a name only whole or by its end, so that it cannot reach other tasks.
    is_list = task and not cancel + replay
    where = inspection.with_task(Filter(), task, chosen, by_end=True) if is_list else None
    criteria["queue"] = [queue.name for queue in chosen]
    search = Search(session.app, cast("Criteria", criteria), where)
    if cancel or replay:
        action = Action.CANCEL if cancel else Action.REPLAY
        found = [match for match in _with_progress(search) if match.state in action.states]
        return change_and_report(session, action, found, yes, task_hint(task, chosen))
    limit = limit or 30
    if criteria["tags"]:
        matches = [*islice(iter(lambda: block(search.next_match(BLOCKING)), None), limit + 1)]
    else:
        matches = heapq.nlargest(limit + 1, _with_progress(search))
    rows = [
        inspection.JobRow.of(match.queue, job)
        for match in matches[:limit]
        for job in session.bus.backend.run(match.queue, model.Get([match.id], results=False))
        if job
    ]
    more = len(matches) > limit
    data = {"jobs": rows, "scanned": search.scanned, "more": more}
    session.show(data, lambda: views.jobs(rows, datetime.now(UTC)))
    if not session.as_json:
        hint = " More match: see --limit and --until." * more
        click.echo(f"Looked at {many(search.scanned, 'job')}.{hint}", err=True)


def _with_progress(search: Search) -> Iterator[Match]:
    with status() as say:
        for page in iterate(search.pages(BLOCKING)):
            yield from page
            say(f"Looked at {search.scanned:,}" + (f" of {search.total:,}" if search.total else ""))
