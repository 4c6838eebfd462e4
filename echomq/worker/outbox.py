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
IDLE_POLL_EVERY = 1.0
MEASURE_EVERY = 3.0
_STRANDED_EVERY = 60.0
_SILENT_AFTER = 30.0
_BURST_PATIENCE = 2.0


class OutboxRelay:
    """One outbox's thread. Other threads call `is_drained` and `report`, which do no I/O."""

    def __init__(
        self, outbox: BaseOutbox, lifecycle: Lifecycle, burst: bool, done: ThreadEvent
    ) -> None:
        self._outbox, self._relay = outbox, outbox.current_relay
        self._lifecycle, self._burst, self._done = lifecycle, burst, done
        self.event = ThreadEvent()
        self.delivered_at = 0.0
        self._empty_at = 0.0  # When the last pass that left nothing behind began.
        self.drained_at = 0.0  # When that pass ended. Others may have sent rows until then.
        self._failing_since = self._measure_at = self._stranded_at = self._adopt_at = 0.0
        self._stranded, self._wanted_after = "", 0.0
        table = outbox.storage
        id = hashlib.sha256(f"{table.identity} {self._relay.destination}".encode()).hexdigest()
        self._names = {"id": id[:12], "name": table.name[:100]}
        self._figures: dict[str, Any] | None = None
        self._measured_at = self._passed_at = time.monotonic()

    def report(self) -> dict[str, Any] | None:
        """What `inspection.OutboxInfo` reads. None until the table has been read or has failed."""
        now, figures = time.monotonic(), self._figures
        if now > self._passed_at + _SILENT_AFTER:
            figures = {"problem": f"no answer from the database for {now - self._passed_at:.0f} s"}
        age = now - self._measured_at
        return None if figures is None else {**self._names, **figures, "age": age}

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
            self._passed_at = time.monotonic()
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
                every = IDLE_POLL_EVERY if is_idle else POLL_EVERY
                self.event.block(every * random.uniform(0.8, 1.2))
        self._outbox.storage.release()

    def _run_once(self, began: float) -> Pass:
        try:
            done = self._relay.run_once(early=self._burst)
            if not (done.has_more or done.error) and began >= self._adopt_at:
                self._adopt_at = began + MEASURE_EVERY
                done = done._replace(has_more=self._relay.adopt_left_rows() > 0)
            has_caught_up = done.sent and not done.has_more and (self._figures or {}).get("waiting")
            if not self._burst and (began >= self._measure_at or has_caught_up):
                self._measure(began)
        except Exception as error:  # The driver's, or that of the app's code for connecting.
            why = validation.clipped(str(error) or type(error).__name__, 200)
            self._figures, self._measure_at = {"problem": why}, 0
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

    def _measure(self, now: float) -> None:
        if now >= self._stranded_at:
            found = backlog.stranded(self._relay)
            if found and found != self._stranded:
                text = "nobody relays the rows of %s that are for %s; see `echomq outbox adopt`"
                logger.warning(text, self._names["name"], found)
            self._stranded, self._stranded_at = found, now + _STRANDED_EVERY
        self._figures = backlog.measure(self._relay) | {"stranded": self._stranded}
        self._measured_at = time.monotonic()
        self._measure_at = self._measured_at + MEASURE_EVERY
