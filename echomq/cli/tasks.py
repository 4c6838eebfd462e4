"""`echomq tasks`."""

from __future__ import annotations

import click

from echomq import inspection
from echomq.cli import Failure
from echomq.cli.session import Session, operation, queues_option, views
from echomq.inspection.tasks import ORDERS, SPANS


@operation()
@click.argument("name", required=False)
@queues_option
@click.option("--span", type=click.Choice([*SPANS]), default="5m", help="How far back to look.")
@click.option("--sort", type=click.Choice([*ORDERS]), default="change", help="The highest first.")
def tasks(
    session: Session, name: str | None, queues: tuple[str, ...], span: str, sort: str
) -> None:
    """Show each task's throughput, failures and timings.

    With a NAME, show that task's over time.
    """
    found = inspection.tasks(session.queues(queues), span, name=name, sort=sort)
    if name is not None and not found:
        raise Failure(f"no task named {name} has run here")
    data = [{**vars(task), "totals": task.totals._asdict()} for task in found]
    session.show(data, lambda: views.tasks(found) if name is None else views.task(found[0]))
