"""`echomq schedules`."""

from __future__ import annotations

from datetime import UTC, datetime

import click

from echomq import inspection
from echomq.cli.session import COUNT, Session, operation, queues_option, views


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
