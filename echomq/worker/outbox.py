"""Relaying the rows that producers left in an outbox's table, and reporting its backlog."""

from __future__ import annotations

import hashlib
import random
import time
from typing import Any

from echomq.errors import EchoMQError
from echomq.outbox import backlog
from echomq.outbox.core import BaseOutbox
from echomq.outbox.relay import Pass
from echomq.queue import validation
from echomq.styles import ThreadEvent
from echomq.worker.lifecycle import Lifecycle
from echomq.worker.logs import logger

POLL_EVERY = 0.5
_IDLE_POLL_EVERY = 1.0
_MEASURE_EVERY = 3.0
_STRANDED_EVERY = 60.0
_BURST_PATIENCE = 2.0


class OutboxRelay:
    """One outbox's thread. Other threads only read its fields, and call `is_drained`."""

    def __init__(
        self, outbox: BaseOutbox, lifecycle: Lifecycle, burst: bool, done: ThreadEvent
    ) -> None:
        self._outbox, self._relay = outbox, outbox.current_relay
        self._lifecycle, self._burst, self._done = lifecycle, burst, done
        self.event = ThreadEvent()
        self.delivered_at = 0.0
        self._empty_at = 0.0  # When the last pass that left nothing behind began.
        self.drained_at = 0.0  # When that pass ended. Others may have sent rows until then.
        self._failing_since = self._measure_at = self._stranded_at = 0.0
        self._stranded, self._wanted_after = "", 0.0
        table = outbox.storage
        id = hashlib.sha256(f"{table.identity} {self._relay.destination}".encode()).hexdigest()
        self._names = {"id": id[:12], "name": table.name[:100]}
        self.report: dict[str, Any] = {}

    def is_drained(self, since: float) -> bool:
        """Whether the table was found empty after that time. If not, it is read again."""
        self._wanted_after = since
        if self._empty_at <= since:
            self.event.set()
        return self._empty_at > since

    def serve(self) -> None:
        while not self._lifecycle.is_stopping:
            began = time.monotonic()
            done = self._run_once(began) if self._outbox.may_have_rows else Pass()
            if done.sent:
                self.delivered_at = time.monotonic()
            if not (done.has_more or done.error) and self._empty_at <= self._wanted_after:
                self.drained_at = time.monotonic()
                self._empty_at = began
            if self._burst:
                self._done.set()
            if done.error and not done.has_more:
                self._lifecycle.over.wait(POLL_EVERY)
            elif done.was_beaten or not done.has_more:
                is_idle = began > self.delivered_at + 10
                every = _IDLE_POLL_EVERY if is_idle else POLL_EVERY
                self.event.block(every * random.uniform(0.8, 1.2))
        self._outbox.storage.release()

    def _run_once(self, began: float) -> Pass:
        try:
            done = self._relay.run_once(early=self._burst)
            if began >= self._measure_at or (self.report.get("waiting") and not done.has_more):
                self._measure(began, done)
        except Exception as error:  # The driver's, or that of the app's code for connecting.
            why = validation.clipped(str(error) or type(error).__name__, 200)
            self.report = {**self._names, "problem": why, "at": time.time()}
            self._measure_at = 0
            done = Pass(error=error if isinstance(error, EchoMQError) else EchoMQError(why))
        name = self._names["name"]
        if done.error and not self._failing_since:
            logger.warning("cannot relay %s for now: %s", name, done.error)
        elif self._failing_since and not done.error:
            logger.info("relaying %s again", name)
        self._failing_since = (self._failing_since or began) if done.error else 0
        if self._burst and done.error and began > self._failing_since + _BURST_PATIENCE:
            self._lifecycle.fail(done.error, hurry=False)
        return done

    def _measure(self, now: float, done: Pass) -> None:
        if self._burst or (now < self._measure_at and not done.sent):
            return
        if now >= self._stranded_at:
            found = backlog.stranded(self._relay)
            if found and found != self._stranded:
                text = "nobody relays the rows of %s that are for %s; see `echomq outbox adopt`"
                logger.warning(text, self._names["name"], found)
            self._stranded, self._stranded_at = found, now + _STRANDED_EVERY
        figures = backlog.measure(self._relay)
        self.report = {**self._names, **figures, "stranded": self._stranded, "at": time.time()}
        self._measure_at = time.monotonic() + _MEASURE_EVERY
