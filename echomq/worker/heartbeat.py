"""Heartbeats: they list the worker, put its declarations in force, and find lost queues again."""

from __future__ import annotations

import contextlib
import logging
import time
from collections.abc import Callable

from echomq import model
from echomq.errors import Misconfigured, StoreError
from echomq.model.job import SECOND
from echomq.queue import Queue
from echomq.tasks.app import App
from echomq.tasks.ownership import conflicts, find_app, tasks_of_others
from echomq.worker.run import Line

logger = logging.getLogger("echomq.worker")

_EVERY = 3.0
_LISTED_FOR = 12 * SECOND
_REMIND_EVERY = 60.0


class Listing:
    """One worker's entry on one queue, and what its app declares there."""

    def __init__(self, app: App, queue: Queue, worker: str) -> None:
        self._app, self._queue, self._worker = app, queue, worker
        self._version = app.version(queue.name)
        self._id, self._identity = "", b""
        self._revision: int | None = None  # Of the queue's apps, as last read.
        self._conflicts: set[tuple[str, tuple[str, ...]]] | None = None
        self._is_shared = False  # Then other apps' workers come and go with no new revision.
        self.tasks_of_others: set[str] = set()

    def renew(self, ttl: int, info: bytes = b"") -> list[str]:
        """Gives the queues that this one has links to."""
        listed = self._send(ttl, info) if self._identity else None
        while listed is None:
            known = self._read_apps()
            self._id, identity = find_app(self._app, self._queue, known)
            self._identity, self._revision = identity.pack(), known.revision
            listed = self._send(ttl, info)
        if listed.revision != self._revision or self._conflicts is None or self._is_shared:
            known = self._read_apps()
            self._log_conflicts(known)
            self._is_shared = len(known.apps) > 1
            self.tasks_of_others = tasks_of_others(known, self._id)
        return listed.peers

    def remove(self) -> None:
        self._queue.backend.run(self._queue.name, model.Heartbeat(self._worker, 0), fail_fast=True)

    def _send(self, ttl: int, info: bytes) -> model.Listed | None:
        app = self._id, self._identity, self._revision
        command = model.Heartbeat(self._worker, ttl, info, *self._version, *app)
        return self._queue.backend.run(self._queue.name, command, fail_fast=True)

    def _read_apps(self) -> model.KnownApps:
        return self._queue.backend.run(self._queue.name, model.Apps(), fail_fast=True)

    def _log_conflicts(self, known: model.KnownApps) -> None:
        found = {(c.item, c.apps): c.text for c in conflicts(known) if self._id in c.apps}
        for key in sorted(found.keys() - (self._conflicts or set())):
            logger.warning("conflict on the queue %s: %s", self._queue.name, found[key])
        self._conflicts, self._revision = set(found), known.revision


class Heartbeat:
    def __init__(
        self,
        app: App,
        lines: list[Line],
        id: str,
        describe: Callable[[], bytes],
        on_answer: Callable[[list[str]], None],
    ) -> None:
        self._describe, self._on_answer = describe, on_answer
        self._listings = {line: Listing(app, line.queue, id) for line in lines}
        self._due = self._remind_at = 0.0

    def beat(self) -> StoreError | None:
        """Gives the error, if the lines' server could not be reached."""
        now = time.monotonic()
        for line, listing in self._listings.items():
            if line.is_up and now < self._due:
                continue
            try:
                peers = listing.renew(_LISTED_FOR, self._describe())
            except StoreError as error:
                if isinstance(error, Misconfigured) and self._due and now > self._remind_at:
                    self._remind_at = now + _REMIND_EVERY
                    logger.error("the queue %s cannot be served: %s", line.queue.name, error)
                return error
            line.tasks_of_others = listing.tasks_of_others
            if not line.is_up:
                line.is_up = line.more = True
                line.look_at = 0
            self._on_answer(peers)
        if now >= self._due:
            self._due = now + _EVERY
        return None

    def sign_off(self) -> None:
        with contextlib.suppress(StoreError):
            for listing in self._listings.values():
                listing.remove()
