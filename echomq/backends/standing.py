"""A claim that waits on the server, behind the blocking pop, to spare a job one round trip."""

from __future__ import annotations

import math
import time
from collections.abc import Callable, Coroutine
from typing import Any, cast

from echomq.backends.connections import Connection
from echomq.backends.evaluating import Evaluator
from echomq.backends.senders import Sender
from echomq.backends.sockets import BlockingConnection
from echomq.model import Exchange, Exchanged
from echomq.styles import BLOCKING, block

_LAST_TRY = 0.25


class Standing:
    """To withdraw it is to hang up. The usual resend then learns whether it had taken any jobs."""

    def __init__(
        self, persist: Callable[..., Coroutine[Any, Any, Any]], evaluator: Evaluator, queue: str
    ) -> None:
        self._persist, self._evaluator, self._queue = persist, evaluator, queue
        self._placed: tuple[Sender, BlockingConnection] | None = None
        self._timeout = 0.0
        self._is_withdrawn = False

    def place(self, command: Exchange, timeout: float) -> Exchanged:
        self._timeout = timeout
        try:
            reply: Exchanged = block(
                self._persist(BLOCKING, True, self._send, self._queue, command)
            )
        finally:
            self._placed = None
        return reply

    def _send(
        self, sender: Sender, connection: Connection, queue: str, command: Exchange
    ) -> Coroutine[Any, Any, Any]:
        blocks = 0.0
        sender.deadline = connection.deadline = math.inf  # The reply may hold jobs.
        if self._placed is None:  # A resend does not wait again.
            blocks = self._timeout
            sender.give_up_at += blocks + connection.silence  # Only by then is a failure known.
            self._placed = sender, cast(BlockingConnection, connection)
        if self._is_withdrawn:
            command, blocks, sender.give_up_at = command._replace(want=0), 0, 0
        return self._evaluator.evaluate(sender, connection, queue, command, blocks)

    def withdraw(self) -> None:
        self._is_withdrawn = True
        if placed := self._placed:
            sender, connection = placed
            sender.give_up_at = time.monotonic() + _LAST_TRY
            connection.interrupt()
