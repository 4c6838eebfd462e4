"""`echomq groups`."""

from __future__ import annotations

import click

from echomq import inspection
from echomq.cli.session import Session, operation, queues_option, views
from echomq.errors import InvalidInput
from echomq.inspection import GroupSummary, NameKind
from echomq.model.tuning import BATCH


@operation()
@click.argument("text", required=False)
@queues_option
@click.option("--paused", is_flag=True, help="Those that are paused or held, backlog or not.")
@click.option("--limited", is_flag=True, help="Those with limits of their own.")
@click.option("--limit", "-n", type=click.IntRange(1, BATCH), default=50, help="Groups a queue.")
def groups(
    session: Session,
    text: str | None,
    queues: tuple[str, ...],
    paused: bool,
    limited: bool,
    limit: int,
) -> None:
    """List groups by backlog, or those with TEXT in their names."""
    if bool(text) + paused + limited > 1:
        raise InvalidInput("give only one of TEXT, --paused and --limited")
    kind = NameKind("stopped" if paused else "limited" if limited else "groups")
    is_filtered, left_out = bool(text or paused or limited), 0
    found: list[GroupSummary] = []
    for queue in session.queues(queues):
        if not is_filtered:
            found += inspection.groups(queue, limit=limit)
        elif (page := inspection.find_names(queue, kind, text or "", limit=limit)).names:
            found += inspection.groups(queue, page.names)
            left_out += page.count - len(page.names)
    session.show(found, lambda: views.groups(found, is_filtered))
    if left_out:
        click.echo(f"{left_out:,} more are not shown.", err=True)
