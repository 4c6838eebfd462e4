"""Heartbeats: they list the worker and its health, and put its app's declarations in force."""

from __future__ import annotations

import contextlib
import heapq
import math
import threading
import time
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import msgpack

from echomq import model
from echomq.errors import OUTAGES, StoreError
from echomq.model.job import SECOND
from echomq.queue import Queue, validation
from echomq.tasks.app import App
from echomq.tasks.ownership import conflicts, find_app, tasks_of_others
from echomq.worker.logs import logger
from echomq.worker.run import Run, ServedQueue
from echomq.worker.scheduler import Relay

EVERY = 3.0
_LISTED_FOR = 12 * SECOND  # Idle or not, it is late 4 s after a beat was due, and lost after 9.
IDLE_AFTER = 30.0  # When none of its queues has been in use for this long, the next two apply.
IDLE_EVERY = 10.0
_IDLE_LISTED_FOR = 19 * SECOND
_RETRY_EVERY = 0.2
_STOPPED_AFTER = 3.0
_REMIND_EVERY = 60.0
_MOST_REPORTED = 20
_MOST_JOBS = 3


class Listing:
    """One worker's entry on one queue, and what its app declares there."""

    def __init__(self, app: App, queue: Queue, worker: str) -> None:
        self._app, self._queue, self._worker = app, queue, worker
        self._version = app.version(queue.name)
        self._dead_limit = app.dead_limits.get(queue.name, model.DeadLimit())
        self._handlers = app.declared_handlers(queue.name)
        self._id, self._identity = "", b""
        self._revision: int | None = None  # Of the queue's apps, as last read.
        self._conflicts: set[tuple[str, tuple[str, ...]]] | None = None
        self._is_shared = False  # Then other apps' workers come and go with no new revision.
        self.tasks_of_others: set[str] = set()

    def renew(self, ttl: int, info: bytes = b"", timings: Sequence[model.Timing] = ()) -> list[str]:
        """Gives the queues that this one has links to."""
        listed = self._send(ttl, info, timings) if self._identity else None
        while listed is None:
            known = self._read_apps()
            self._id, identity = find_app(self._app, self._queue, known)
            self._identity, self._revision = identity.pack(), known.revision
            listed = self._send(ttl, info, timings)
        if listed.revision != self._revision or self._conflicts is None or self._is_shared:
            known = self._read_apps()
            self._log_conflicts(known)
            self._is_shared = len(known.apps) > 1
            self.tasks_of_others = tasks_of_others(known, self._id)
        return listed.peers

    def remove(self, timings: Sequence[model.Timing] = ()) -> None:
        command = model.Heartbeat(self._worker, 0, timings=timings)
        self._queue.backend.run(self._queue.name, command, fail_fast=True)

    def _send(self, ttl: int, info: bytes, timings: Sequence[model.Timing]) -> model.Listed | None:
        app = self._id, self._identity, self._revision
        declared = self._dead_limit, self._handlers, timings
        command = model.Heartbeat(self._worker, ttl, info, *self._version, *app, *declared)
        return self._queue.backend.run(self._queue.name, command, fail_fast=True)

    def _read_apps(self) -> model.KnownApps:
        return self._queue.backend.run(self._queue.name, model.Apps(), fail_fast=True)

    def _log_conflicts(self, known: model.KnownApps) -> None:
        found = {(c.item, c.apps): c.text for c in conflicts(known) if self._id in c.apps}
        for key in sorted(found.keys() - (self._conflicts or set())):
            logger.warning("conflict on the queue %s: %s", self._queue.name, found[key])
        self._conflicts, self._revision = set(found), known.revision


class Heartbeat:
    """For the queues of one server. It also finds out when one that was down is back."""

    def __init__(
        self,
        app: App,
        queues: Sequence[ServedQueue],
        worker: str,
        report: Callable[[], dict[str, Any]],
        peers: Relay,
    ) -> None:
        self._report, self._peers = report, peers
        self._listings = {queue: Listing(app, queue.queue, worker) for queue in queues}
        self._sent_at = dict.fromkeys(queues, 0.0)
        self._every = dict.fromkeys(queues, 0.0)  # The longest that it may wait after that.
        self._remind_at = dict.fromkeys(queues, 0.0)
        self._awake_at, self._resumed_at = time.monotonic(), -math.inf
        self.leaving = threading.Event()

    def serve(self) -> None:
        self._beat()
        while not self.leaving.wait(_RETRY_EVERY):
            self._beat()
        with contextlib.suppress(StoreError):
            for queue, listing in self._listings.items():
                if queue.was_listed:
                    listing.remove(queue.timings.take())
                    while timings := queue.timings.take():
                        listing.remove(timings)

    def _read_clock(self) -> float:
        """A gap since the last reading means that the process was stopped, or its server away."""
        now = time.monotonic()
        if now - self._awake_at > _STOPPED_AFTER:
            self._resumed_at = now
        self._awake_at = now
        return now

    def _info(self, ttl: int) -> bytes:
        """The time for which it was stopped is no stall: it was shown as late or lost then."""
        report = self._report()
        running_for = self._read_clock() - self._resumed_at
        report["silent_for"] = min(report["silent_for"], running_for)
        report["loop_blocked"] = report["loop_blocked"] and running_for > 1
        return bytes(msgpack.packb(report | {"listed_for": ttl // SECOND}))

    def _beat(self) -> None:
        now, info = self._read_clock(), b""
        is_idle = all(now > queue.active_at + IDLE_AFTER for queue in self._listings)
        every, ttl = (IDLE_EVERY, _IDLE_LISTED_FOR) if is_idle else (EVERY, _LISTED_FOR)
        for queue, listing in self._listings.items():
            is_refused = queue.listing_error and not isinstance(queue.listing_error, OUTAGES)
            is_due = now >= self._sent_at[queue] + min(every, self._every[queue])
            if not is_due and (queue.is_up or is_refused):
                continue
            self._sent_at[queue], self._every[queue] = now, every
            info = info or self._info(ttl)
            try:
                peers = listing.renew(ttl, info, queue.timings.take() if queue.is_up else ())
            except OUTAGES as error:
                for each in self._listings:  # Asking for each would take as long again.
                    each.listing_error, each.unreachable_at = error, time.monotonic()
                self._every[queue] = 0
                return
            except StoreError as error:
                self._note_refusal(queue, error, now)
                continue
            for peer in peers:
                self._peers.add(peer)
            queue.tasks_of_others = listing.tasks_of_others
            # This beat's report still told of the error, or it could not take all the timings.
            if queue.listing_error or queue.timings.is_behind:
                self._every[queue] = 0
            queue.listing_error, queue.was_listed = None, True
            if not queue.is_up:
                queue.is_up = True
                queue.recheck()

    def _note_refusal(self, queue: ServedQueue, error: StoreError, now: float) -> None:
        # The worker stops with the error instead, if all its queues are refused at its start.
        if now >= self._remind_at[queue] and (queue.was_listed or queue.listing_error):
            self._remind_at[queue] = now + _REMIND_EVERY
            logger.error("the queue %s cannot be served: %s", queue.name, error)
        queue.listing_error = error


def longest_running(running: Iterable[Run], now: float) -> list[tuple[str, str, str, int]]:
    """The id, queue, task and seconds of a few jobs. A shorter one is over before it is seen."""
    long = (run for run in running if 0 < run.started <= now - 1)
    return [
        (run.job.id, run.source.name, run.task.name[:100], int(now - run.started))
        for run in heapq.nsmallest(_MOST_JOBS, long, key=lambda run: run.started)
    ]


def silence(queues: Sequence[ServedQueue], now: float, began: float) -> float:
    """For how long no claim has got through, but for outages and an idle queue's wait to poll."""
    heard_at = max(began, *(max(q.fetched_at, q.poll_at - 1, q.unreachable_at) for q in queues))
    return max(now - heard_at, 0)


def claim_health(queues: Sequence[ServedQueue], now: float, began: float) -> dict[str, object]:
    """Whether claims get through."""
    errors = {}
    for queue in queues:
        # Between two fetches that failed, a heartbeat has got through.
        if error := queue.listing_error or next(iter(queue.fetch_errors[1:]), None):
            errors[queue.name] = validation.clipped(str(error), 200)
    return {
        "silent_for": silence(queues, now, began),
        "unserved": dict([*errors.items()][:_MOST_REPORTED]),
    }
