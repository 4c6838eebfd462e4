"""Declaring an app's schedules of remote tasks, on queues that none of its workers serve.

The worker is listed on such a queue for a moment, and claims nothing. The workers of the service
that does serve it make the ticks.
"""

from __future__ import annotations

import time
from collections.abc import Collection

from echomq import model
from echomq.errors import OUTAGES, StoreError
from echomq.tasks.app import App
from echomq.tasks.ownership import find_app
from echomq.worker.heartbeat import Listing
from echomq.worker.lifecycle import Lifecycle
from echomq.worker.logs import logger

_RETRY_EVERY = 1.0


def unserved_queues(app: App, served: Collection[str]) -> list[str]:
    return sorted(app.remotes.by_queue.keys() - {*served, *app.declared_queues()})


def declare(app: App, name: str, worker: str) -> None:
    """Only if the app has schedules there, or an earlier version had some that must now stop."""
    queue = app.queue(name)
    if not app.version(name)[1]:
        known = queue.backend.run(name, model.Apps(), fail_fast=True)
        id, _ = find_app(app, queue, known)
        if not any(each.declared.id == id and each.declared.schedules for each in known.apps):
            return
    listing = Listing(app, queue, worker)
    listing.renew(1)
    listing.remove()


def declare_all(app: App, queues: list[str], worker: str, lifecycle: Lifecycle) -> None:
    """On a thread of its own, as a queue's server may be down."""
    while queues and not lifecycle.over.is_set():
        name, *queues = queues
        try:
            declare(app, name, worker)
        except OUTAGES:
            queues.append(name)
            time.sleep(_RETRY_EVERY)
        except StoreError as error:
            logger.error("schedules cannot be declared on the queue %s: %s", name, error)
