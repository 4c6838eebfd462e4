"""What a backend does: run a command, wait for work, and tell of jobs that change."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Coroutine, Sequence
from typing import Any, NamedTuple, Protocol, TypeVar

from echomq.model import Command, Exchange, Exchanged, Job
from echomq.model.state import Draft
from echomq.styles import ASYNCIO, BLOCKING, Style, block

R = TypeVar("R")


class Queues(NamedTuple):
    """The number of every queue, by name. Whichever queue it is sent to, all answer."""

    def apply(self, q: Draft) -> dict[str, int]:
        return {q.name: q.number}


class Listener(Protocol):
    def on_change(self, queue: str, id: str, job: Job | None) -> None:
        """A watched job ended or made progress. With no job, it has to be read again."""

    def on_gap(self, error: Exception | None) -> None:
        """Changes may have been missed or, with an error, cannot be heard at all."""


class StandingClaim(Protocol):
    def place(self, command: Exchange, timeout: float) -> Exchanged:
        """Block until the queue's marker is set or time is up, when the store runs `command`."""

    def withdraw(self) -> None:
        """From any thread, have `place` wait no more, now or later. It may still give jobs."""


class Backend(ABC):
    @abstractmethod
    def send(
        self, style: Style, queue: str, command: Command[R], hurry: bool = False
    ) -> Coroutine[Any, Any, R]:
        """Run a command once. In a `hurry`, a failure that wrote nothing is not retried."""

    @abstractmethod
    async def wait(self, style: Style, queues: Sequence[str], timeout: float) -> str | None:
        """Take the wake-up marker of one of `queues`, and give that queue's name."""

    @abstractmethod
    def listen(self, listener: Listener) -> None:
        """Tell `listener` of changes until the backend is closed."""

    @abstractmethod
    async def shut(self, style: Style) -> None:
        """Let go of connections and threads. A later command opens new ones."""

    def standing_claim(self, queue: str) -> StandingClaim | None:
        """None where it would be no quicker than `wait` and then `send`."""
        return None

    def wait_groups(self, queues: Sequence[str]) -> list[list[str]]:
        """Split queues into those that one `wait` can cover."""
        return [list(queues)]

    def run(self, queue: str, command: Command[R], hurry: bool = False) -> R:
        return block(self.send(BLOCKING, queue, command, hurry))

    async def arun(self, queue: str, command: Command[R]) -> R:
        return await self.send(ASYNCIO, queue, command)
