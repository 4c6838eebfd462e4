"""What the parts of a `Queue` share."""

from __future__ import annotations

from collections.abc import Coroutine
from typing import Any, TypeVar

from echomq.backends.port import Backend
from echomq.errors import Gone, Stale
from echomq.model import Command, Verdict
from echomq.queue.outbox import relay
from echomq.styles import Style

R = TypeVar("R")


class QueueBase:
    def __init__(self, backend: Backend, name: str) -> None:
        self.backend = backend
        self.name = name

    def _send(self, style: Style, command: Command[R]) -> Coroutine[Any, Any, R]:
        return self.backend.send(style, self.name, command)

    async def _send_and_relay(self, style: Style, command: Command[R]) -> R:
        """For commands that can end jobs: whoever ends one tells its dependants."""
        reply = await self._send(style, command)
        if reply.has_messages:  # type: ignore[attr-defined]
            await relay(style, self.backend, self.name)
        return reply

    def __repr__(self) -> str:
        return f"<Queue {self.name!r} on {self.backend!r}>"


def require_lease(verdict: Verdict, id: str, token: int) -> None:
    if verdict is Verdict.GONE:
        raise Gone(f"{id} has finished or is absent")
    if verdict is Verdict.STALE:
        raise Stale(f"{id} is not active under token {token}")
