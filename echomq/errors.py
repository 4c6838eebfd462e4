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
    """A write was refused because the caller no longer holds the job."""


class Stale(LeaseLost):
    """The job is unfinished, but the caller's lease has ended. Another worker may have it."""


class Gone(LeaseLost):
    """The job has finished or is not stored."""


class ReplayRefused(EchoMQError):
    """The job is not dead, another job has its unique key, or a dependency did not complete."""


class StoreError(EchoMQError):
    """The server did not confirm a command. The subclass says whether it took effect."""


class NotWritten(StoreError):
    """The command had no effect. It is safe to try again."""


class Unavailable(NotWritten, ConnectionError):
    """The server could not be reached, or would not take the command, in time."""


class StoreFull(NotWritten):
    """The server is out of memory, or already has the limit of 1,023 queues."""


class TooManyQueues(StoreFull):
    """The one kind of `StoreFull` that no freeing of memory ends."""


class QueueFull(NotWritten):
    """A queue or a group is at its `max_pending`, so the job was not enqueued.

    Attributes:
        queue: The queue's name.
        group: The group that is full, or None if the whole queue is.
        cap: The value of `max_pending`.
        pending: How many jobs were pending.
        amount: How many jobs needed room.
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
    """`enqueue_many` stopped part of the way. `__cause__` says why.

    Attributes:
        receipts: The receipts or handles of the first jobs, which were written, in order.
        unknown: The positions of the jobs that may have been written. No job after them was.
        later: The receipts of those in `unknown` that are confirmed, by position. There can be some
            because a list that mixes queues is written one queue at a time.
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
    """The job is dead: it failed and has no retries left.

    Attributes:
        id: The job's id.
        error: Its last error, as text.
        traceback: The traceback of that error, as text.
    """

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
    """The job's outcome is not stored: its `keep` is 0 or has passed, or it was deleted."""


class ResultTimeout(EchoMQError, TimeoutError):
    """The job did not finish within the time that you waited. It may still finish."""


class SignalTimeout(EchoMQError, TimeoutError):
    """The signal that a job waited for did not come in time."""


class LimiterTimeout(EchoMQError, TimeoutError):
    """A limiter had no room in time, and nothing was taken from it."""


class JobTimeout(EchoMQError, TimeoutError):
    """An attempt ran past its task's timeout."""
