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
    """The options that tasks, calls and remote tasks all take."""

    queue: str
    """The queue that the jobs go to. The default is "default"."""
    group: str | Callable[..., object] | None
    """The job's group, such as a tenant. Groups take turns, and each can have limits.

    A function here is called with those of the task's arguments that it names, as in `group=lambda
    tenant: tenant`.
    """
    cost: int | Callable[..., int]
    """How much of its queue's and its group's `rate` each attempt uses. The default is 1.

    It may be a function of the task's arguments, like `group`.
    """
    unique: str | bool | Callable[..., object] | None
    """A key that stops duplicates of this task while a job with the key is unfinished.

    A duplicate enqueue returns the first job's handle. True makes the key from all the arguments.
    It may be a function of the task's arguments, like `group`.
    """
    tags: Mapping[str, object] | Callable[..., Mapping[str, object] | None] | None
    """Up to ten names and values that `App.find` can find the job by.

    It may be a function of the task's arguments, like `group`.
    """
    limits: Limiter | Sequence[Limiter] | None
    """Limiters from `App.limiter`. The job starts only when all of them have room."""
    allow_failures: bool
    """Run even if a job that this one depends on fails or is cancelled.

    The task then gets an exception, such as `JobFailed`, in place of that job's result.
    """


class CallOptions(_Shared, total=False):
    """The options of `Task.using`, for single jobs."""

    id: str | None
    """Your own job id, from `ids.mint`. While a job has it, another enqueue is a duplicate."""
    delay: Duration | None
    """How long to wait before the job may start."""
    at: datetime | None
    """The earliest time that the job may start. It must have a time zone."""
    after: Call[Any] | Iterable[Call[Any]]
    """Calls from `Task.prepare` that must complete first. They are enqueued with this one."""
    headers: Mapping[str, str]
    """Strings that travel with the job. The task reads them from `Context.headers`."""
    wait_for_room: Duration | None
    """How long the enqueue waits for room in a full queue before it raises `QueueFull`."""


class RemoteOptions(_Shared, total=False):
    """The options of `App.remote`. Retries and timeouts belong to the real task."""

    classes: Mapping[type, str]
    """For each class of yours, the name that the other service has for it, if that differs."""


class TaskOptions(_Shared, total=False):
    """The options of `App.task` and the other decorators that declare a task."""

    name: str
    """The name by which workers find the task. The default is `module.function`.

    Set it to the old name before you move or rename a task that has jobs waiting.
    """
    retries: int
    """How many more attempts a job gets after its first one fails. The default is 5."""
    backoff: Duration | Callable[[int], Duration]
    """The wait before a retry: a `Backoff`, a duration, or a function of the failure count.

    The default is `Backoff()`, which waits about 1, 2, 4 seconds and so on, up to 10 minutes.
    """
    retry_on: ExceptionFilter
    """The exceptions to retry: a class, a tuple of classes, or a function of the exception.

    Any other exception makes the job dead at once. By default, all are retried.
    """
    timeout: Duration | None
    """The time limit of one attempt, which then fails with `JobTimeout`. The default is none.

    A coroutine is cancelled and a process is killed. A thread must check `Context.cancelled`.
    """
    executor: Executor | None
    """Where the task runs: "async" on the event loop, "thread", or "process" in a child.

    The default is "async" for an `async def` and "thread" for a `def`.
    """
    logs: bool
    """Store what the task logs with its job, for `Handle.logs`. The default is False."""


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
