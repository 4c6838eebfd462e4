"""The options of tasks and of single enqueues. `Enqueuer` turns them into a job's `Options`."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from datetime import datetime
from typing import Any, Literal

from echomq.errors import InvalidInput
from echomq.queue import validation
from echomq.queue.limiters import Limiter
from echomq.queue.validation import Duration
from echomq.tasks.call import Call
from echomq.tasks.retries import Backoff, retry_filter
from echomq.tasks.signatures import is_async, wraps_async

Executor = Literal["async", "thread", "process"]
ExceptionFilter = type[BaseException] | tuple[type[BaseException], ...] | Callable[[Any], bool]

KEEP = 86_400  # For how many seconds a task's outcomes are kept, unless it says.


class _Shared(validation.SharedOptions, total=False):
    """A callable is given those of the task's arguments that it names."""

    queue: str
    group: str | Callable[..., object] | None
    cost: int | Callable[..., int]
    unique: str | bool | Callable[..., object] | None
    tags: Mapping[str, object] | Callable[..., Mapping[str, object] | None] | None
    limits: Limiter | Sequence[Limiter] | None
    allow_failures: bool


class CallOptions(_Shared, total=False):
    id: str | None
    delay: Duration | None
    at: datetime | None
    after: Call[Any] | Iterable[Call[Any]]
    headers: Mapping[str, str]
    wait_for_room: Duration | None


class RemoteOptions(_Shared, total=False):
    classes: Mapping[type, str]  # The names that the other service has for them.


class TaskOptions(_Shared, total=False):
    name: str
    retries: int
    backoff: Duration | Callable[[int], Duration]
    retry_on: ExceptionFilter
    timeout: Duration | None
    executor: Executor | None
    logs: bool


def check_names(given: Mapping[str, Any], kind: Any, what: str) -> None:
    known = kind.__optional_keys__
    if not known.issuperset(given):
        unknown = min(given.keys() - known)
        raise InvalidInput(f"{unknown!r} is not an option of {what}: {', '.join(sorted(known))}")


@dataclass(frozen=True)
class Policy:
    """How a task's jobs are run."""

    executor: Executor
    is_pinned: bool  # The user asked for a thread, so a coroutine gets a loop of its own there.
    retries: int
    backoff: Callable[[int], Duration]
    retry_on: Callable[[BaseException], bool]
    timeout: float | None
    logs: bool  # Its handler's log records are stored with the job.

    @classmethod
    def take_from(cls, options: dict[str, Any], function: Callable[..., Any]) -> Policy:
        given = options.pop("executor", None)
        executor: Any = given or ("async" if is_async(function) else "thread")
        if executor not in ("thread", "process") and not (
            executor == "async" and (is_async(function) or wraps_async(function))
        ):
            raise InvalidInput(
                f"executor must be 'thread', 'process' or, for an async def, 'async': {executor!r}"
            )
        backoff = options.pop("backoff", Backoff())
        if not callable(backoff):
            backoff = Backoff(backoff, backoff, 1, 0)
        timeout = options.pop("timeout", None)
        if not isinstance(logs := options.pop("logs", False), bool):
            raise InvalidInput(f"logs must be True or False, not {logs!r}")
        return cls(
            logs=logs,
            executor=executor,
            is_pinned=given == "thread",
            retries=validation.whole("retries", options.pop("retries", 5), 0),
            backoff=backoff,
            retry_on=retry_filter(options.pop("retry_on", BaseException)),
            timeout=None
            if timeout is None
            else validation.seconds("timeout", timeout, positive=True),
        )
