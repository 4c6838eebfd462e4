"""What a backend does: run a command, wait for work, and tell of jobs that change."""

from __future__ import annotations

import math
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Coroutine, Iterable, Sequence
from contextvars import ContextVar
from typing import Any, NamedTuple, Protocol, TypeVar

from echomq import ids
from echomq.errors import EchoMQError, OutcomeUnknown, TooManyQueues
from echomq.model import Command, Exchange, Exchanged, Job
from echomq.model.state import Draft, QueueState
from echomq.model.tuning import KEPT_CAP
from echomq.styles import BLOCKING, Style, block

R = TypeVar("R")

REGISTRY = ""  # Used as a queue's name, for the key that numbers the queues.
_POLL = 0.1
_ONE_TRY = 2.0  # Time for one more wait for a replica, however short the timeout.

running: ContextVar[Any] = ContextVar("echomq_job")  # The job whose code this is.


class Queues(NamedTuple):
    """The number of every queue, by name. Send it to the queue `REGISTRY`."""

    def apply(self, q: Draft) -> dict[str, int]:
        return {q.name: q.number}


class Kept(NamedTuple):
    """How many bytes of outcomes the queues of one server may keep, and how many each does."""

    budget: int
    sizes: dict[str, int]  # Of the queues that share the budget.
    capped: dict[str, int]  # Of those with a cap of their own.


class Outcomes(NamedTuple):
    """What is kept by those of `queues` that are on the same server as the one it is sent to."""

    queues: Sequence[str]

    def apply(self, q: Draft) -> Kept:
        return self.of([q])

    def of(self, states: Iterable[Draft | QueueState]) -> Kept:
        kept = Kept(KEPT_CAP, {}, {})
        for state in states:
            if state.kept and state.name in self.queues:
                (kept.sizes if state.cap is None else kept.capped)[state.name] = state.kept
        return kept


class Headroom(NamedTuple):
    """Run a command though the server is full, unless it has used this share of its headroom.

    With no command, it only raises `StoreFull` if one would be refused.
    """

    share: float
    command: Any = None

    def apply(self, q: Draft) -> Any:
        return None if self.command is None else self.command.apply(q)


class Listener(Protocol):
    def on_change(self, queue: str, id: str, job: Job | None) -> None:
        """A watched job ended or made progress. With no job, it has to be read again."""

    def on_gap(self) -> None:
        """Changes may have been missed."""

    def is_waiting(self) -> bool:
        """Whether any job is watched. If none is for a while, the backend may stop listening."""


class Request:
    """One command's deadline, and all that another caller needs in order to finish sending it."""

    def __init__(
        self, began: float = 0, deadline: float = math.inf, fail_fast: bool = False
    ) -> None:
        self.began, self.deadline = began, deadline  # By `time.monotonic`.
        self.fail_fast = fail_fast
        self.in_doubt = False  # It may have been run, so it must be sent again unchanged.
        self.sender: Any = None  # The backend's.
        self.reply: Any = None


class Backend(ABC):
    """Only `send` is needed: with the other defaults, callers poll."""

    timeout = math.inf  # For how many seconds a command is retried.
    full_at = -math.inf  # When a server was last found full, by `time.monotonic`.
    unconfirmed_at = -math.inf  # When a write last waited in vain for a replica or the disk.
    has_real_clock = False  # A test may move an injected one at will.
    clock: Callable[[], float] = staticmethod(time.time)  # The injected one, or this machine's.
    address = "unknown"  # Its server and prefix, with no credentials.
    is_private = False  # Only this process can reach it.

    @abstractmethod
    def send(
        self, style: Style, queue: str, command: Command[R], fail_fast: bool = False
    ) -> Coroutine[Any, Any, R]:
        """Run a command once. With `fail_fast`, a failure that wrote nothing is not retried."""

    async def wait(self, style: Style, queues: Sequence[str], timeout: float) -> str | None:
        """Take the wake-up marker of one of `queues`, and give that queue's name."""
        await style.sleep(min(timeout, _POLL))
        return None

    def listen(self, listener: Listener) -> None:  # noqa: B027
        """Tell `listener` of changes until the backend is closed."""

    async def shut(self, style: Style) -> None:  # noqa: B027
        """Let go of connections and threads. A later command opens new ones."""

    async def send_request(
        self, style: Style, queue: str, command: Command[R], request: Request
    ) -> R:
        """`send`, by the request's deadline. A request that is sent again does not run twice."""
        if request.in_doubt:
            raise OutcomeUnknown("the command was interrupted, and may or may not have been run")
        request.in_doubt = True
        try:
            return await self.send(style, queue, command, request.fail_fast)
        except EchoMQError:
            request.in_doubt = False
            raise

    def deadline_of(self, began: float, run: Any) -> float:
        """Until when a command is retried. That of a job waits for as long as a replica hangs.

        The job's outcome would have to wait too, and a failure would repeat what it has written.
        """
        is_job = run is not None and not (run.stop or run.ended)
        return (max(began, self.unconfirmed_at + _ONE_TRY) if is_job else began) + self.timeout

    def is_listening(self) -> bool:
        """False while listeners hear nothing, and have to look for themselves."""
        return False

    def waiter(self) -> Waiter:
        return Waiter(self)

    def wait_groups(self, queues: Sequence[str]) -> list[list[str]]:
        """Split queues into those that one `wait` can cover."""
        return [list(queues)]

    def run(self, queue: str, command: Command[R], fail_fast: bool = False) -> R:
        return block(self.send(BLOCKING, queue, command, fail_fast))


class Waiter:
    """One thread's long waits for work."""

    can_fetch = False  # Whether `fetch` is quicker than `wait` and then a claim.

    def __init__(self, backend: Backend) -> None:
        self._backend = backend

    def wait(self, queues: Sequence[str], timeout: float) -> str | None:
        """`Backend.wait`. It may end early, and here it must, as nothing can cancel it."""
        return block(self._backend.wait(BLOCKING, queues, min(timeout, 1)))

    def fetch(self, queue: str, command: Exchange, timeout: float, request: Request) -> Exchanged:
        """Block until the queue's marker is set or time is up, when the store runs `command`."""
        raise NotImplementedError

    def cancel(self) -> None:
        """From any thread, have it wait no more, now or later. A fetch may still give jobs."""


def no_number_left(queue: str) -> TooManyQueues:
    return TooManyQueues(
        f"cannot add the queue {queue!r}: ids can number only {ids.MAX_NODE:,} queues. "
        "To keep tenants apart, use groups within one queue"
    )
