"""`echomq stats`, `workers` and `schedules`."""

from __future__ import annotations

from datetime import UTC, datetime

import click

from echomq import inspection
from echomq.cli.session import COUNT, Session, operation, queues_option, views
from echomq.model.tuning import BATCH


@operation()
@queues_option
@click.option("--groups", is_flag=True, help="List groups instead, the longest backlog first.")
@click.option("--limit", "-n", type=click.IntRange(1, BATCH), default=20, help="Groups a queue.")
def stats(session: Session, queues: tuple[str, ...], groups: bool, limit: int) -> None:
    """Show each queue's depth, rates, limits and troubles."""
    chosen = session.queues(queues)
    if groups:
        limiters = [group for queue in chosen for group in inspection.groups(queue, limit=limit)]
        session.show(limiters, lambda: views.groups(limiters))
    else:
        found = [inspection.summary(queue) for queue in chosen]
        session.show(found, lambda: views.stats(found))


@operation()
@queues_option
def workers(session: Session, queues: tuple[str, ...]) -> None:
    """List the live workers."""
    found = inspection.workers(session.bus, [queue.name for queue in session.queues(queues)])
    session.show(found, lambda: views.workers(found, datetime.now(UTC)))


@operation()
@queues_option
@click.option("--limit", "-n", type=COUNT, default=100, help="Schedules a queue.")
def schedules(session: Session, queues: tuple[str, ...], limit: int) -> None:
    """List the schedules, from the next to tick on."""
    pages = [inspection.schedules(queue, limit=limit) for queue in session.queues(queues)]
    found = sorted((schedule for page in pages for schedule in page), key=lambda s: s.next)
    session.show(found, lambda: views.schedules(found, datetime.now(UTC)))
    if any(len(page) == limit for page in pages):
        click.echo("There may be more: raise --limit.", err=True)
