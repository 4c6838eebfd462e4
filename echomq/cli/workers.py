"""`echomq workers`."""

from __future__ import annotations

from datetime import UTC, datetime

from echomq import inspection
from echomq.cli.session import Session, operation, queues_option, views


@operation()
@queues_option
def workers(session: Session, queues: tuple[str, ...]) -> None:
    """List the live workers."""
    found = inspection.workers(session.bus, [queue.name for queue in session.queues(queues)])
    session.show(found, lambda: views.workers(found, datetime.now(UTC)))
