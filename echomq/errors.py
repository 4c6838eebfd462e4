"""The errors that EchoMQ raises."""

from __future__ import annotations

from typing import Any


class EchoMQError(Exception):
    """The base of every EchoMQ error."""


class InvalidInput(EchoMQError, ValueError):
    """An argument was refused, and nothing was written."""


class InvalidId(InvalidInput):
    """A value is not a well-formed id."""


class TooLarge(InvalidInput):
    """A value is past one of the stated limits."""


class InvalidArguments(InvalidInput, TypeError):
    """A task was given arguments that do not fit it, or that cannot be encoded."""


class LeaseLost(EchoMQError):
    """A write was refused because its sender no longer holds the job."""


class Stale(LeaseLost):
    """The job lives on, under another token or none."""


class Gone(LeaseLost):
    """The job has finished or is absent."""


class ReplayRefused(EchoMQError):
    """A dead job cannot run again yet."""


class StoreError(EchoMQError):
    """The store did not confirm a command."""


class NotWritten(StoreError):
    """The command had no effect. It is safe to try again."""


class Unavailable(NotWritten, ConnectionError):
    """The server could not be reached, or would not take the command, in time."""


class StoreFull(NotWritten):
    """The server is out of memory, or holds as many queues as ids can number."""


class TooManyQueues(StoreFull):
    """The one kind of `StoreFull` that no freeing of memory ends."""


class QueueFull(NotWritten):
    """`queue`, or its `group` if that is not None, has no room under its `max_pending`.

    `cap` is that limit, `pending` how many jobs were pending, and `amount` how many needed room.
    """

    def __init__(
        self, queue: str, group: str | None, cap: int, pending: int, amount: int = 1
    ) -> None:
        super().__init__(queue, group, cap, pending, amount)
        self.queue, self.group = queue, group
        self.cap, self.pending, self.amount = cap, pending, amount

    def __str__(self) -> str:
        group = "" if self.group is None else f"the group {self.group!r} of "
        lack = "is full" if self.pending >= self.cap else f"has no room for {self.amount:,} jobs"
        counts = f"{self.pending:,} pending, and its max_pending is {self.cap:,}"
        return f"{group}the queue {self.queue!r} {lack}: it has {counts}"


class Misconfigured(NotWritten):
    """The server, its permissions or its data do not suit this client."""


class OutcomeUnknown(StoreError):
    """The command was sent, and may or may not have taken effect."""


OUTAGES = (Unavailable, OutcomeUnknown)  # The server was out of reach, and refused nothing.


class PartialEnqueue(StoreError):
    """`enqueue_many` stopped part-way; `__cause__` says why.

    `receipts` are for the jobs that were written, in order. The positions in `unknown` may have
    been written. No job after those was. A list that keeps changing queue is written a queue at a
    time, so some in `unknown` may be confirmed: `later` has their receipts, by position.
    """

    def __init__(
        self, message: str, receipts: list[Any], unknown: range, later: dict[int, Any] | None = None
    ) -> None:
        super().__init__(message)
        self.receipts = receipts
        self.unknown = unknown
        self.later = later or {}

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (str(self), self.receipts, self.unknown, self.later)


class JobFailed(EchoMQError):
    """The job is dead. `error` is its last error, and `traceback` that error's text."""

    def __init__(self, id: str, error: str, traceback: str = "") -> None:
        super().__init__(id, error, traceback)
        self.id = id
        self.error = error
        self.traceback = traceback

    def __str__(self) -> str:
        return f"{self.id} failed: {self.error}"


class JobCancelled(EchoMQError):
    """The job was cancelled, or expired before it started."""


class ResultExpired(EchoMQError):
    """The job's outcome is not stored."""


class ResultTimeout(EchoMQError, TimeoutError):
    """The job did not finish in time. It may yet."""


class SignalTimeout(EchoMQError, TimeoutError):
    """The signal that a job waited for did not come in time."""


class LimiterTimeout(EchoMQError, TimeoutError):
    """A limiter had no room in time, and nothing was taken from it."""


class JobTimeout(EchoMQError, TimeoutError):
    """An attempt ran past its task's timeout."""
