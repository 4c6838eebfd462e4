"""A claim that waits on the server, behind the blocking pop, to spare a job one round trip."""

from __future__ import annotations

from collections.abc import Callable, Coroutine
from typing import Any, cast

from echomq.backends.connections import Connection
from echomq.backends.evaluating import Evaluator
from echomq.backends.senders import Sender
from echomq.backends.sockets import BlockingConnection
from echomq.model import Exchange, Exchanged
from echomq.styles import BLOCKING, block


class Standing:
    """To withdraw it is to hang up. The usual resend then learns whether it had taken a job."""

    def __init__(
        self, persist: Callable[..., Coroutine[Any, Any, Any]], evaluator: Evaluator, queue: str
    ) -> None:
        self._persist, self._evaluator, self._queue = persist, evaluator, queue
        self._waiting_on: BlockingConnection | None = None
        self._timeout = 0.0
        self._is_withdrawn = False

    def place(self, command: Exchange, timeout: float) -> Exchanged:
        self._timeout = timeout
        try:
            return cast(
                Exchanged, block(self._persist(BLOCKING, True, self._send, self._queue, command))
            )
        finally:
            self._waiting_on = None

    def _send(
        self, sender: Sender, connection: Connection, queue: str, command: Exchange
    ) -> Coroutine[Any, Any, Any]:
        blocks, self._timeout = self._timeout, 0  # A resend does not wait again.
        self._waiting_on = cast(BlockingConnection, connection) if blocks else None
        blocks = 0 if self._is_withdrawn else blocks
        return self._evaluator.evaluate(sender, connection, queue, command, blocks)

    def withdraw(self) -> None:
        was_withdrawn, self._is_withdrawn = self._is_withdrawn, True
        if not was_withdrawn and (connection := self._waiting_on):
            connection.interrupt()
