"""What an app declares: tasks, schedules, limits, classes, hooks and middleware."""

from __future__ import annotations

import contextlib
import hashlib
import inspect
import os
from collections.abc import Callable, Coroutine, Iterator, Sequence
from contextlib import AbstractContextManager
from typing import TYPE_CHECKING, Any, ParamSpec, Protocol, TypeVar, Unpack, cast, overload
from zoneinfo import ZoneInfo

from echomq.errors import InvalidInput, TooLarge
from echomq.model import LimiterState, Schedule
from echomq.queue import validation
from echomq.queue.validation import Duration
from echomq.tasks.codec import Codec
from echomq.tasks.instances import Conversion, conversion_of
from echomq.tasks.options import TaskOptions
from echomq.tasks.schedules import Missed, Overlap, Recurring
from echomq.tasks.signatures import layers
from echomq.tasks.task import BatchTask, Task

if TYPE_CHECKING:
    from echomq.tasks.app import App
    from echomq.tasks.context import Context
    from echomq.tasks.submitting import Outgoing

P = ParamSpec("P")
R = TypeVar("R")
T = TypeVar("T")
F = TypeVar("F", bound=Callable[..., Any])

MAX_DECLARED = 1000  # Schedules for one queue: each heartbeat carries them.


class TaskDecorator(Protocol):
    @overload
    def __call__(
        self, function: Callable[P, Coroutine[Any, Any, R]], /
    ) -> Task[P, R, Coroutine[Any, Any, R]]: ...
    @overload
    def __call__(self, function: Callable[P, R], /) -> Task[P, R, R]: ...


class BatchDecorator(Protocol):
    @overload
    def __call__(
        self, function: Callable[[list[T]], Coroutine[Any, Any, Sequence[R | Exception] | None]], /
    ) -> Task[[T], R, Any]: ...
    @overload
    def __call__(
        self, function: Callable[[list[T]], Sequence[R | Exception] | None], /
    ) -> Task[[T], R, Any]: ...


class Declarations:
    def __init__(self) -> None:
        self.tasks: dict[str, Task[Any, Any, Any]] = {}
        self.registered: dict[type, Conversion | None] = {}
        self.codec = Codec(self.hints, self.registered)  # For values that any task may meet.
        self.startup_hooks: list[Callable[[], Any]] = []
        self.shutdown_hooks: list[Callable[[], Any]] = []
        self.enqueue_wrappers: list[Callable[[Outgoing], AbstractContextManager[Any]]] = []
        self.run_wrappers: list[Callable[[Context], AbstractContextManager[Any]]] = []
        self._schedules: dict[str, Recurring] = {}
        self._limits: dict[str, tuple[LimiterState, LimiterState]] = {}

    def hints(self) -> list[Any]:
        return [hint for task in self.tasks.values() for hint in task.hints.values()]

    @overload
    def task(
        self, function: Callable[P, Coroutine[Any, Any, R]], /, **options: Unpack[TaskOptions]
    ) -> Task[P, R, Coroutine[Any, Any, R]]: ...
    @overload
    def task(
        self, function: Callable[P, R], /, **options: Unpack[TaskOptions]
    ) -> Task[P, R, R]: ...
    @overload
    def task(self, /, **options: Unpack[TaskOptions]) -> TaskDecorator: ...
    def task(self, function: Any = None, /, **options: Unpack[TaskOptions]) -> Any:
        """Declare a task. Use it bare, or with options."""

        def declare(function: Callable[..., Any]) -> Task[Any, Any, Any]:
            return self._add(Task(cast("App", self), function, options))

        return declare if function is None else declare(function)

    def batch(
        self, size: int = 100, wait: Duration = 0.1, **options: Unpack[TaskOptions]
    ) -> BatchDecorator:
        """Declare a task whose function takes up to `size` items, or what came within `wait`.

        It returns None, or a result for each item; an exception in an item's place fails that one.
        """
        batch = validation.whole("size", size, 1, 100_000), validation.seconds("wait", wait)

        def declare(function: Callable[..., Any]) -> Task[Any, Any, Any]:
            task: Task[Any, Any, Any] = BatchTask(cast("App", self), function, options)
            task.batch = batch
            return self._add(task)

        return cast(BatchDecorator, declare)

    def _add(self, task: Task[Any, Any, Any]) -> Task[Any, Any, Any]:
        other = self.tasks.setdefault(task.name, task)
        if other is not task and not _is_second_import(other.function, task.function):
            raise InvalidInput(f"two tasks are named {task.name!r}: give one a name= of its own")
        return task

    def cron(
        self,
        expression: str,
        *,
        tz: str | ZoneInfo = "UTC",
        missed: Missed = "latest",
        overlap: Overlap = "allow",
        **options: Unpack[TaskOptions],
    ) -> TaskDecorator:
        """Declare a task that takes no arguments, and a schedule for it."""
        return self._recurring(options, cron=expression, tz=tz, missed=missed, overlap=overlap)

    def every(
        self,
        interval: Duration,
        *,
        missed: Missed = "latest",
        overlap: Overlap = "allow",
        **options: Unpack[TaskOptions],
    ) -> TaskDecorator:
        """Like `cron`, at a fixed interval."""
        return self._recurring(options, every=interval, missed=missed, overlap=overlap)

    def _recurring(self, options: TaskOptions, **timing: Any) -> TaskDecorator:
        def declare(function: Any) -> Task[Any, Any, Any]:
            declared = isinstance(function, Task)
            if declared and options:
                raise InvalidInput(f"{function.name} is a task already: give the options there")
            task: Any = function if declared else Task(cast("App", self), function, options)
            name, others = task.name, 1
            while declared and name in self._schedules:  # Several schedules for one task.
                others += 1
                name = f"{task.name} {others}"
            schedule = Recurring(name, task.prepare(), **timing)
            self._add(task)
            self.declare(schedule)
            return cast("Task[Any, Any, Any]", task)

        return cast(TaskDecorator, declare)

    def declare(self, schedule: Recurring) -> None:
        """Declare a schedule for any call. Like `cron`, it stops when it leaves the code."""
        if len(self._schedules) >= MAX_DECLARED:
            raise TooLarge(
                f"code may declare {MAX_DECLARED:,} schedules; add more with app.schedule"
            )
        self._schedules[schedule.name] = schedule

    def limit(
        self, queue: str = "default", *, concurrency: int | None = None, rate: str | None = None
    ) -> None:
        """Declare a queue's limits. Workers put them in force before their first claim."""
        groups = self._limits.get(validation.queue_name(queue), (LimiterState(), LimiterState()))[1]
        self._limits[queue] = (
            LimiterState(**validation.limits(concurrency=concurrency, rate=rate)),
            groups,
        )

    def limit_groups(
        self,
        queue: str = "default",
        *,
        concurrency: int | None = None,
        rate: str | None = None,
        ordered: bool | None = None,
    ) -> None:
        """Declare the limits that each group of a queue has by default."""
        own = self._limits.get(validation.queue_name(queue), (LimiterState(), LimiterState()))[0]
        groups = LimiterState(
            **validation.limits(concurrency=concurrency, rate=rate, ordered=ordered)
        )
        self._limits[queue] = own, groups

    def version(self, queue: str) -> tuple[str, list[Schedule], tuple[LimiterState, LimiterState]]:
        """A name for what is declared of a queue, its schedules, and its limits."""
        schedules = sorted(s.stored for s in self._schedules.values() if s.queue == queue)
        limits = self._limits.get(queue, (LimiterState(), LimiterState()))
        summary = [(s.name, s.digest) for s in schedules], [limiter[:3] for limiter in limits]
        return hashlib.blake2b(repr(summary).encode(), digest_size=8).hexdigest(), schedules, limits

    def declared_queues(self) -> list[str]:
        users: list[Any] = [*self.tasks.values(), *self._schedules.values()]
        return list(dict.fromkeys(user.queue for user in users))

    def register(
        self,
        cls: type[T],
        encode: Callable[[T], Any] | None = None,
        decode: Callable[[Any], T] | None = None,
    ) -> type[T]:
        """Let every task send a class. Dataclasses, enums and the like need no functions."""
        if (encode is None) != (decode is None) or not (encode or conversion_of(cast(Any, cls))):
            raise InvalidInput(f"registering {cls.__qualname__} takes both encode= and decode=")
        self.registered[cls] = Conversion(encode, decode) if encode and decode else None
        return cls

    def on_startup(self, hook: F) -> F:
        """Run a function, async or not, in each worker process before its first job."""
        self.startup_hooks.append(hook)
        return hook

    def on_shutdown(self, hook: F) -> F:
        """Run a function after a worker's last job. The hook declared last runs first."""
        self.shutdown_hooks.append(hook)
        return hook

    def around_enqueue(self, wrapper: Callable[[Outgoing], Iterator[None]]) -> Any:
        """Middleware: a generator that yields once, while the jobs are written."""
        self.enqueue_wrappers.append(_as_context_manager(wrapper))
        return wrapper

    def around_run(self, wrapper: Callable[[Context], Iterator[None]]) -> Any:
        """Middleware: a generator that yields once, while the handler runs in the same context."""
        self.run_wrappers.append(_as_context_manager(wrapper))
        return wrapper


def _as_context_manager(wrapper: Any) -> Callable[[Any], AbstractContextManager[Any]]:
    if not inspect.isgeneratorfunction(wrapper):
        raise InvalidInput("middleware is a plain def, not async, with one yield in it")
    return contextlib.contextmanager(wrapper)


def _is_second_import(first: Any, second: Any) -> bool:
    """A script that is also imported by name declares each of its tasks twice."""
    first, second = [*layers(first)][-1], [*layers(second)][-1]
    if not (inspect.isfunction(first) and inspect.isfunction(second)):
        return False
    places = {(os.path.realpath(f.__code__.co_filename), f.__qualname__) for f in (first, second)}
    return len(places) == 1 and first.__globals__ is not second.__globals__
