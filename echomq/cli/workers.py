"""`echomq workers`."""

from __future__ import annotations

from datetime import UTC, datetime

import click

from echomq import inspection
from echomq.cli.session import Session, operation, queues_option, views


@operation()
@queues_option
@click.option("--lost", is_flag=True, help="Have --json list lost workers too, as the table does.")
def workers(session: Session, queues: tuple[str, ...], lost: bool) -> None:
    """List the workers, with those that are late or were lost."""
    names = [queue.name for queue in session.queues(queues)]
    found = inspection.workers(session.bus, names, lost=lost or not session.as_json)
    data = [{**vars(worker), "status": worker.status} for worker in found]
    session.show(data, lambda: views.workers(found, datetime.now(UTC)))
