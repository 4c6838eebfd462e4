"""Retries: the backoff between them, which errors get one, and `Retry`, `Fail` and `Snooze`."""

from __future__ import annotations

import random
from collections.abc import Callable
from dataclasses import dataclass
from datetime import timedelta
from typing import Any

from echomq.errors import EchoMQError, InvalidInput
from echomq.queue import validation
from echomq.queue.validation import Duration


class Fail(EchoMQError):
    """Raise this in a task to make its job dead now, whatever retries are left."""


class Retry(EchoMQError):
    """Raise this in a task to fail the attempt and choose when the retry runs.

    It spends a retry, and works whatever the task's `retry_on` says.

    Args:
        reason: The text to store as the job's error.
        delay: How long to wait. The default is the task's `backoff`.
    """

    def __init__(self, reason: str = "", *, delay: Duration | None = None) -> None:
        super().__init__(reason)
        self.delay = None if delay is None else validation.seconds("delay", delay)


class Snooze(EchoMQError):
    """Raise this in a task to run the job again later, without spending a retry.

    Args:
        delay: How long to wait. With none, the job runs again as soon as its limits and holds
            allow.
    """

    def __init__(self, delay: Duration = 0) -> None:
        super().__init__(delay)
        self.delay = validation.micros("delay", delay)


def leaves(error: BaseException) -> list[BaseException]:
    """The exceptions inside a group, however deeply nested; or the error itself."""
    if not isinstance(error, BaseExceptionGroup):
        return [error]
    return [leaf for inner in error.exceptions for leaf in leaves(inner)]


@dataclass(frozen=True)
class Backoff:
    """Exponential backoff with jitter, for the `backoff` option of a task.

    Example:
        >>> backoff = Backoff(base=5, cap=30, jitter=0)
        >>> [int(backoff(failures)) for failures in (1, 2, 3, 4)]
        [5, 10, 20, 30]
    """

    base: Duration = 1
    """The wait after the first failure."""
    cap: Duration = 600
    """The longest wait."""
    factor: float = 2
    """What each wait is multiplied by to get the next one. It is 1 or more."""
    jitter: float = 0.25
    """Each wait is shortened at random by up to this share of it, from 0 to 1."""

    def __post_init__(self) -> None:
        for name in ("base", "cap"):
            validation.seconds(name, getattr(self, name))
        if not (self.factor >= 1 and 0 <= self.jitter <= 1):
            raise InvalidInput("a backoff's factor is 1 or more, and its jitter from 0 to 1")

    def __call__(self, failures: int) -> float:
        """The seconds to wait after the job's first, second or later failure."""
        base = self.base.total_seconds() if isinstance(self.base, timedelta) else self.base
        cap = self.cap.total_seconds() if isinstance(self.cap, timedelta) else self.cap
        try:
            wait = min(base * float(self.factor) ** (failures - 1), cap)
        except OverflowError:
            wait = cap if base else 0
        return wait * (1 - self.jitter * random.random())


def retry_filter(given: Any) -> Callable[[BaseException], bool]:
    """An exception group is retried if any exception in it would be."""
    if callable(given) and not isinstance(given, type):
        return lambda error: any(map(given, leaves(error)))
    kinds = tuple(given) if isinstance(given, tuple | list) else (given,)
    if not all(isinstance(kind, type) and issubclass(kind, BaseException) for kind in kinds):
        raise InvalidInput("retry_on takes exception classes, or a function of the exception")
    return lambda error: (
        isinstance(error, kinds) or any(isinstance(part, kinds) for part in leaves(error))
    )
