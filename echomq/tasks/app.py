"""The app: its tasks, schedules, limits, hooks and middleware, and the bus that its jobs go to."""

from __future__ import annotations

import contextlib
import hashlib
import importlib
import inspect
import os
import sys
import threading
from collections.abc import AsyncIterator, Callable, Coroutine, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any, ParamSpec, Protocol, TypeVar, Unpack, cast, overload
from zoneinfo import ZoneInfo

from echomq import ids, model
from echomq.backends.base import Backend
from echomq.errors import InvalidInput, StoreError, TooLarge
from echomq.forks import ProcessLocal, is_importing_main
from echomq.model import DeadLimit, LimiterState, Schedule
from echomq.model.state import NO_LIMITS
from echomq.queue import Bus, Queue, connect, validation
from echomq.queue.backpressure import timeout_of
from echomq.queue.batching import chunks
from echomq.queue.limiters import Limiter
from echomq.queue.validation import Duration, Rates
from echomq.styles import ASYNCIO, BLOCKING, Closing, Style, block, twin_of, twins
from echomq.tasks import defaults, hooks, outcomes
from echomq.tasks.call import Call
from echomq.tasks.codec import Codec
from echomq.tasks.codec.values import Conversion, conversion_of
from echomq.tasks.context import Context
from echomq.tasks.enqueue import Outgoing, submit_many, submit_wrapped
from echomq.tasks.handle import Handle
from echomq.tasks.naming import module_name
from echomq.tasks.options import RemoteOptions, TaskOptions
from echomq.tasks.outcomes import MAX_HANDLERS, Outcome, OutcomeHandler
from echomq.tasks.remote import Remote, Remotes
from echomq.tasks.schedule_runs import RunInfo, read_runs, run_now, set_paused
from echomq.tasks.schedules import Missed, Overlap, Recurring, ScheduleInfo
from echomq.tasks.search import Criteria, Search
from echomq.tasks.signatures import layers
from echomq.tasks.steps.codecs import StepCodecs
from echomq.tasks.task import BatchTask, Task
from echomq.wording import suggest

if TYPE_CHECKING:
    from echomq.backends.valkey.credentials import Provider
    from echomq.backends.valkey.urls import Durability

P = ParamSpec("P")
R = TypeVar("R")
T = TypeVar("T")
F = TypeVar("F", bound=Callable[..., Any])

DEFAULT_URL = "valkey://localhost:6379"
_connecting = ProcessLocal(lambda: threading.RLock())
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


class App(Closing):
    """Holds your tasks, schedules, limits and hooks, and the connection that their jobs use.

    Create one when your module is imported. It connects on first use, and threads, event loops and
    forked processes can all share it.

    Args:
        url: A server URL such as `valkey://host:6379`, or `memory://` for a store inside this
            process, or a `Bus` or backend. The default is the environment variable `ECHOMQ_URL`,
            and then `valkey://localhost:6379`.
        name: Tells this app apart from others that share a queue. Each app owns the schedules and
            limits that it declares. Apps with no name are told apart by their tasks.
        task_defaults: `TaskOptions` for every task. A task's own option replaces the default.
        prefix: The start of every key on the server. See `connect`.
        durability: What a write waits for. See `connect`.
        timeout: For how long a call to the server is retried. See `connect`.
        max_connections: How many connections the calls of a process share. See `connect`.
        credential_provider: Supplies credentials that change. See `connect`.
        clock: Replaces the server's clock in tests. See `connect`.

    Attributes:
        state: A namespace for what your start-up hooks open, such as a database pool.
        tasks: The declared tasks, by name.

    Example:
        >>> app = App("memory://")
        >>> @app.task
        ... def add(a: int, b: int) -> int:
        ...     return a + b
        >>> handle = add.enqueue(1, 2)
        >>> Worker(app).run(burst=True)
        >>> handle.result()
        3
    """

    def __init__(
        self,
        url: str | Backend | Bus | None = None,
        *,
        name: str | None = None,
        task_defaults: TaskOptions | None = None,
        prefix: str | None = None,
        durability: Durability | None = None,
        timeout: validation.Duration | None = None,
        max_connections: int | None = None,
        credential_provider: Provider | None = None,
        clock: Callable[[], float] | None = None,
    ) -> None:
        self.name = None if name is None else validation.text("an app's name", name)
        self.module = module_name(sys._getframe(1).f_globals)  # noqa: SLF001
        self.state = SimpleNamespace()  # For what start-up hooks open.
        self._options: dict[str, Any] = {
            "prefix": prefix,
            "durability": durability,
            "timeout": timeout,
            "max_connections": max_connections,
            "credential_provider": credential_provider,
            "clock": clock,
        }
        self._queue_names: set[str] = set()
        self._bus: Bus | None = None
        self._url = url
        self.tasks: dict[str, Task[Any, Any, Any]] = {}
        self.registered: dict[type, Conversion | None] = {}
        self.codec = Codec(self.hints, self.registered)  # For values that any task may meet.
        self.step_codecs = StepCodecs(self.hints, self.registered)
        self.remotes = Remotes(self)
        self.task_defaults: dict[str, Any] = {}
        if task_defaults is not None:
            self.task_defaults = defaults.checked(task_defaults, lambda *given: Task(self, *given))
        self.startup_hooks: list[hooks.Hook] = []
        self.shutdown_hooks: list[hooks.Hook] = []
        self.enqueue_wrappers: list[Callable[[Outgoing], AbstractContextManager[Any]]] = []
        self.run_wrappers: list[Callable[[Context], Any]] = []  # Context managers, async or not.
        self.outcome_handlers: list[OutcomeHandler] = []
        self._offered: set[str] = set()  # The queues that have been offered those.
        self._schedules: dict[str, Recurring] = {}
        self._limits: dict[str, tuple[LimiterState, LimiterState]] = {}
        self.dead_limits: dict[str, DeadLimit] = {}
        self.limiters: dict[str, Limiter] = {}  # Those that it gives limits to.
        self.framework: Any = None  # Django's support for the testing kit.
        self.outboxes: list[Any] = []  # Each `BaseOutbox` adds itself.
        if is_importing_main():
            self.around_enqueue(self._refuse_during_import)

    def _refuse_during_import(self, outgoing: Outgoing) -> Iterator[None]:
        """Each child of a script with no guard would enqueue its jobs again, without end."""
        if is_importing_main():
            raise InvalidInput("enqueue under `if __name__ == '__main__':`")
        yield

    def hints(self) -> list[Any]:
        return [hint for task in self.tasks.values() for hint in task.hints.values()]

    def codec_for(self, queue: str | None) -> Codec:
        """For the results and other values of a queue's jobs."""
        return self.remotes.codec_for(queue) if queue in self.remotes.by_queue else self.codec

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
        """Declare a function as a task. Write `@app.task`, or `@app.task(...)` with options.

        Args:
            function: A `def` or `async def` function, or any other callable. Its type hints say
                which classes its arguments and result may contain.
            **options: `TaskOptions`, such as `queue`, `retries`, `timeout`, `limits` and `unique`.

        Returns:
            A `Task`, which you can enqueue or call like the function.

        Raises:
            InvalidInput: An option is unknown or wrong, or another task has the same name.

        Example:
            >>> @app.task(queue="mail", retries=3, timeout=30)
            ... def send_receipt(order_id: int) -> None: ...
            >>> send_receipt.enqueue(42).status().queue
            'mail'
        """

        def declare(function: Callable[..., Any]) -> Task[Any, Any, Any]:
            return self._add(Task(self, function, options))

        return declare if function is None else declare(function)

    def remote(self, name: str, **options: Unpack[RemoteOptions]) -> Remote:
        """Declare a task whose code is in another service, so that this app can enqueue it.

        Args:
            name: The task's full name in the other service.
            **options: `RemoteOptions`. Give the `queue` that the other service works on.

        Returns:
            A `Remote`. It enqueues any arguments. To have them checked, use it as a decorator on a
            stub that has the real task's signature.

        Example:
            >>> @app.remote("billing.charge", queue="billing")
            ... def charge(order_id: int) -> str: ...
            >>> charge.enqueue(42).status().queue
            'billing'
        """
        return Remote(self, name, options)

    def batch(
        self, size: int = 100, wait: Duration = 0.1, **options: Unpack[TaskOptions]
    ) -> BatchDecorator:
        """Declare a task that handles many jobs in one call. Each job is one item.

        The function takes a list of items. It returns None, or a list with a result for each item.
        An exception in an item's place fails only that job. If the function raises, they all fail.

        Args:
            size: The most items in one call, from 1 to 100,000.
            wait: How long a worker waits for more items after the first one.
            **options: `TaskOptions`.

        Returns:
            A decorator that makes the `Task`.

        Example:
            >>> @app.batch(size=50, wait=0.01)
            ... def double(numbers: list[int]) -> list[int]:
            ...     return [2 * number for number in numbers]
            >>> handles = [double.enqueue(number) for number in (1, 2, 3)]
            >>> Worker(app).run(burst=True)
            >>> gather(handles)
            [2, 4, 6]
        """
        batch = validation.whole("size", size, 1, 100_000), validation.seconds("wait", wait)

        def declare(function: Callable[..., Any]) -> Task[Any, Any, Any]:
            task: Task[Any, Any, Any] = BatchTask(self, function, options)
            task.batch = batch
            return self._add(task)

        return cast(BatchDecorator, declare)

    def on_outcome(
        self, *states: str, tasks: Iterable[Any] | None = None, **options: Unpack[TaskOptions]
    ) -> Callable[[Callable[[Outcome], R]], Task[[Outcome], Any, R]]:
        """Declare an outcome handler: a task that gets a job whenever another job ends.

        The function takes one argument, the `Outcome`.

        Args:
            *states: One or more of "completed", "dead" and "cancelled".
            tasks: Handle only the jobs of these tasks, given as tasks or by name.
            **options: `TaskOptions`, except `unique`, `throttle` and `debounce`. Without a `queue`,
                the handler runs on the queue of the job that ended.

        Returns:
            A decorator that makes the `Task`.

        Raises:
            InvalidInput: A state or an option is not allowed.
            TooLarge: The app already has 32 outcome handlers.

        Example:
            >>> results = []
            >>> @app.on_outcome("completed", tasks=[add])
            ... def record(outcome: Outcome) -> None:
            ...     results.append(outcome.result)
            >>> handle = add.enqueue(1, 2)
            >>> Worker(app).run(burst=True)
            >>> results
            [3]
        """
        outcomes.check_options(options)
        if any(map(callable, states)):
            raise InvalidInput("on_outcome takes states, as in @app.on_outcome('dead')")

        def declare(function: Callable[..., Any]) -> Task[Any, Any, Any]:
            if len(self.outcome_handlers) >= MAX_HANDLERS:
                raise TooLarge(f"an app may have {MAX_HANDLERS} outcome handlers")
            handler = OutcomeHandler(self, function, options)
            handler.listen(states, tasks, "queue" in options)
            if self._add(handler) is self.tasks[handler.name]:
                self.outcome_handlers.append(handler)
                self._offered.clear()
            return handler

        return declare

    def declared_handlers(self, queue: str) -> model.Handlers:
        return outcomes.declared(self.outcome_handlers, self.tasks, queue in self.remotes.by_queue)

    async def offer_handlers(self, style: Style, queues: Iterable[str]) -> None:
        """Once for each queue, since a job may end before any worker has declared them."""
        for queue in {*queues} - self._offered:
            self._offered.add(queue)  # So that concurrent enqueues do not each send it.
            if queue in self.remotes.by_queue and queue not in self.declared_queues():
                continue  # The queue is another service's.
            try:
                command = model.OfferHandlers(self.declared_handlers(queue))
                await self.bus.backend.send(style, queue, command, True)
            except BaseException as error:
                self._offered.discard(queue)
                if not isinstance(error, StoreError):  # Only the enqueue may report an outage.
                    raise

    def _add(self, task: Task[Any, Any, Any]) -> Task[Any, Any, Any]:
        if task.is_remote:
            return task
        self.remotes.check_own(task)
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
        """Declare a task that takes no arguments, and run it on a cron schedule.

        The workers enqueue its jobs, so there is no scheduler process to run. To schedule a call
        with arguments, use `declare`.

        Args:
            expression: Five cron fields, six with seconds first, or an alias such as "@daily".
            tz: The time zone of the expression.
            missed: Which ticks run after a time with no worker: "latest", "all" or "skip". See
                `Recurring`.
            overlap: With "skip", a tick is dropped while an earlier tick's job is unfinished.
            **options: `TaskOptions`.

        Returns:
            A decorator that makes the `Task`. It also accepts a task that is already declared.

        Example:
            >>> @app.cron("0 9 * * MON-FRI", tz="Europe/Berlin")
            ... def send_digest() -> None: ...
        """
        return self._recurring(options, cron=expression, tz=tz, missed=missed, overlap=overlap)

    def every(
        self,
        interval: Duration,
        *,
        missed: Missed = "latest",
        overlap: Overlap = "allow",
        **options: Unpack[TaskOptions],
    ) -> TaskDecorator:
        """Declare a task that takes no arguments, and run it at a fixed interval.

        Args:
            interval: The time between ticks. The first tick is one interval after a worker saves
                the schedule.
            missed: Which ticks run after a time with no worker, as for `cron`.
            overlap: Whether a tick runs while an earlier job is unfinished, as for `cron`.
            **options: `TaskOptions`.

        Returns:
            A decorator that makes the `Task`.

        Example:
            >>> @app.every(300, overlap="skip")
            ... def refresh_prices() -> None: ...
        """
        return self._recurring(options, every=interval, missed=missed, overlap=overlap)

    def _recurring(self, options: TaskOptions, **timing: Any) -> TaskDecorator:
        def declare(function: Any) -> Task[Any, Any, Any]:
            declared = isinstance(function, Task)
            if declared and options:
                raise InvalidInput(f"{function.name} is a task already: give the options there")
            task: Any = function if declared else Task(self, function, options)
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
        """Declare a schedule in code, for any call. It stops when you remove it from the code.

        Args:
            schedule: The call and its timing.

        Raises:
            TooLarge: The app already declares 1,000 schedules. Add more with `schedule`.

        Example:
            >>> app.declare(Recurring("nightly sum", add.prepare(1, 2), cron="@daily"))
        """
        if len(self._schedules) >= MAX_DECLARED:
            raise TooLarge(
                f"code may declare {MAX_DECLARED:,} schedules; add more with app.schedule"
            )
        self._schedules[schedule.name] = schedule

    def limit(
        self,
        queue: str = "default",
        *,
        concurrency: int | None = None,
        rate: str | None = None,
        max_pending: int | None = None,
    ) -> None:
        """Declare the limits of a queue. They hold across all workers.

        Workers apply them before they take their first job. A second call for the same queue
        replaces the first. To change a limit at run time, use `Queue.limit`.

        Args:
            queue: The queue's name.
            concurrency: The most jobs that run at once.
            rate: The most total cost that starts in any window, such as "100/s", "600/min" or
                "5/10s". A job costs 1 by default.
            max_pending: With this many jobs pending, an enqueue raises `QueueFull`.

        Example:
            >>> app.limit("mail", concurrency=8, rate="600/min")
        """
        _, groups = self._limits.get(validation.queue_name(queue), NO_LIMITS)
        own = LimiterState(
            **validation.limits(concurrency=concurrency, rate=rate, max_pending=max_pending)
        )
        self._limits[queue] = own, groups

    def limit_groups(
        self,
        queue: str = "default",
        *,
        concurrency: int | None = None,
        rate: str | None = None,
        ordered: bool | None = None,
        max_pending: int | None = None,
    ) -> None:
        """Declare the limits that each group of a queue has by default.

        A second call for the same queue replaces the first. `Group.limit` gives one group its own.

        Args:
            queue: The queue's name.
            concurrency: The most jobs of one group that run at once.
            rate: The most total cost that one group starts in any window, such as "100/s".
            ordered: Run each group's jobs one at a time, oldest first.
            max_pending: With this many of a group's jobs pending, its enqueues raise `QueueFull`.

        Example:
            >>> app.limit_groups("webhooks", concurrency=2)
        """
        own = self._limits.get(validation.queue_name(queue), NO_LIMITS)[0]
        groups = LimiterState(
            **validation.limits(
                concurrency=concurrency, rate=rate, ordered=ordered, max_pending=max_pending
            )
        )
        self._limits[queue] = own, groups

    def limiter(
        self, name: str, *, rate: Rates | None = None, concurrency: int | None = None
    ) -> Limiter:
        """Declare a rate or concurrency limit that any tasks, queues and apps share by name.

        With no limits, you get the limiter that other code or an operator gives limits to. Its jobs
        wait until it has some.

        Args:
            name: The limiter's name.
            rate: A rate such as "500/min", or a list of up to five rates that all apply.
            concurrency: The most jobs that run at once.

        Returns:
            A `Limiter`, to give to the `limits` option of a task.

        Raises:
            InvalidInput: This app has already declared the name with other limits.

        Example:
            >>> api = app.limiter("weather-api", rate="2/min")
            >>> @app.task(limits=[api])
            ... def forecast(city: str) -> None: ...
            >>> handles = [forecast.enqueue(city) for city in ("Oslo", "Lima", "Pune")]
            >>> Worker(app).run(burst=True)
            >>> handles[2].why().code
            'limiter-rate'
        """
        new = Limiter(lambda: self.bus.backend, name, concurrency, rate)
        if not new.declaration:
            return self.limiters.get(name, new)
        if self.limiters.setdefault(name, new).declaration != new.declaration:
            raise InvalidInput(f"the limiter {name!r} is already declared, with other limits")
        return self.limiters[name]

    def limit_dead(
        self, queue: str = "default", *, count: int | None = None, age: Duration | None = None
    ) -> None:
        """Declare how many dead jobs a queue keeps. Without this, it keeps them all.

        Workers delete the other dead jobs for good, starting with those that died first.

        Args:
            queue: The queue's name.
            count: The most dead jobs to keep.
            age: How long to keep a job after it died.
        """
        limit = DeadLimit(**validation.dead_limit(count=count, age=age))
        self.dead_limits[validation.queue_name(queue)] = limit

    def version(self, queue: str) -> tuple[str, list[Schedule], tuple[LimiterState, LimiterState]]:
        """A name for what is declared of a queue, its schedules, and its limits."""
        schedules = sorted(s.stored for s in self._schedules.values() if s.queue == queue)
        limits = self._limits.get(queue, NO_LIMITS)
        values: list[tuple[Any, ...]] = [each[: 4 if each.max_pending else 3] for each in limits]
        if queue in self.dead_limits:  # Without one, the name is that which 0.1.0 gave.
            values.append(tuple(self.dead_limits[queue]))
        if kept := [s.name for s in schedules if self._schedules[s.name].has_default_keep]:
            values.append(tuple(kept))  # Their digests do not tell.
        if self.outcome_handlers:  # On a shared queue they hear only of the app's own tasks.
            values.append((sorted(self.tasks), sorted(h.stored for h in self.outcome_handlers)))
        summary = [(s.name, s.digest) for s in schedules], values
        return hashlib.blake2b(repr(summary).encode(), digest_size=8).hexdigest(), schedules, limits

    def declared_queues(self) -> list[str]:
        tasks = (t for t in self.tasks.values() if not isinstance(t, OutcomeHandler) or t.has_queue)
        users: list[Any] = [*tasks, *(s for s in self._schedules.values() if not s.is_remote)]
        return list(dict.fromkeys(user.queue for user in users))

    def register(
        self,
        cls: type[T],
        encode: Callable[[T], Any] | None = None,
        decode: Callable[[Any], T] | None = None,
    ) -> type[T]:
        """Allow a class in the arguments and results of every task.

        Dataclasses, enums, pydantic models and similar classes need no functions. They need
        registering only if no type hint of the task names them.

        Args:
            cls: The class.
            encode: Turns an instance into a value that can already be sent.
            decode: Turns that value back into an instance.

        Returns:
            The class, so that this works as a decorator.

        Raises:
            InvalidInput: The class needs `encode` and `decode`, or only one of them was given.

        Example:
            >>> class Money:
            ...     def __init__(self, cents):
            ...         self.cents = cents
            >>> _ = app.register(Money, encode=lambda money: money.cents, decode=Money)
        """
        if (encode is None) != (decode is None) or not (encode or conversion_of(cast(Any, cls))):
            raise InvalidInput(f"registering {cls.__qualname__} takes both encode= and decode=")
        self.registered[cls] = Conversion(encode, decode) if encode and decode else None
        return cls

    @overload
    def on_startup(self, hook: F, *, queues: Iterable[str] | None = None) -> F: ...
    @overload
    def on_startup(self, *, queues: Iterable[str] | None = None) -> Callable[[F], F]: ...
    def on_startup(self, hook: Any = None, *, queues: Iterable[str] | None = None) -> Any:
        """Declare a function that runs in each worker process before its first job.

        If it raises, the worker does not start. Keep what it opens in `app.state`.

        Args:
            hook: A `def` or `async def` function with no arguments.
            queues: Run it only in workers that serve one of these queues.

        Example:
            >>> @app.on_startup
            ... def load_prices() -> None:
            ...     app.state.prices = {"tea": 3}
            >>> Worker(app).run(burst=True)
            >>> app.state.prices
            {'tea': 3}
        """
        return hooks.add(self.startup_hooks, hook, queues)

    @overload
    def on_shutdown(self, hook: F, *, queues: Iterable[str] | None = None) -> F: ...
    @overload
    def on_shutdown(self, *, queues: Iterable[str] | None = None) -> Callable[[F], F]: ...
    def on_shutdown(self, hook: Any = None, *, queues: Iterable[str] | None = None) -> Any:
        """Declare a function that runs in each worker process after its last job.

        The hook that was declared last runs first.

        Args:
            hook: A `def` or `async def` function with no arguments.
            queues: Run it only in workers that serve one of these queues.
        """
        return hooks.add(self.shutdown_hooks, hook, queues)

    def around_enqueue(self, wrapper: Callable[[Outgoing], Iterator[None]]) -> Any:
        """Declare middleware that runs around each `enqueue` or `enqueue_many`.

        Args:
            wrapper: A generator function that takes an `Outgoing` and yields once. The jobs are
                written during the yield. It cannot be async.

        Example:
            >>> @app.around_enqueue
            ... def add_request_id(outgoing: Outgoing):
            ...     outgoing.headers["request-id"] = "r-17"
            ...     yield
        """
        if inspect.isasyncgenfunction(wrapper):
            raise InvalidInput("around_enqueue cannot be async: a blocking enqueue has no loop")
        self.enqueue_wrappers.append(_as_context_manager(wrapper))
        return wrapper

    def around_run(self, wrapper: Callable[[Context], Iterator[None] | AsyncIterator[None]]) -> Any:
        """Declare middleware that runs around each attempt. The first declared is outermost.

        Args:
            wrapper: A generator function, async or not, that takes the job's `Context` and yields
                once. The task runs during the yield, and the yield raises if the attempt fails.

        Example:
            >>> succeeded = []
            >>> @app.around_run
            ... def note_success(job: Context):
            ...     yield
            ...     succeeded.append(job.id)
            >>> handle = add.enqueue(1, 2)
            >>> Worker(app).run(burst=True)
            >>> succeeded == [handle.id]
            True
        """
        self.run_wrappers.append(_as_context_manager(wrapper))
        return wrapper

    @property
    def bus(self) -> Bus:
        """The `Bus` that the app's jobs go to. The URL is read when this is first used."""
        return self._bus or self._connect()

    def _connect(self) -> Bus:
        url = (os.environ.get("ECHOMQ_URL") or DEFAULT_URL) if self._url is None else self._url
        bus = url if isinstance(url, Bus) else connect(url, **self._options)
        with _connecting.get():
            self._bus = self._bus or bus
            return self._bus

    def use(self, url: str | Backend | Bus | None) -> str | Backend | Bus | None:
        """Send the app's jobs to another server or store from now on.

        Args:
            url: A URL, `Bus` or backend, as for `App`.

        Returns:
            What was in use before, still open. Pass it to `use` to go back.
        """
        previous, self._bus, self._url = self._bus or self._url, None, url
        self._offered.clear()
        return previous

    def queue(self, name: str = "default") -> Queue:
        """Return the `Queue` with this `name`, to count, pause, limit or purge its jobs.

        Example:
            >>> handle = add.enqueue(1, 2)
            >>> app.queue("default").counts().pending
            1
        """
        return (self._bus or self._connect()).queue(name)

    def checked_queue_name(self, name: Any) -> str:
        if not isinstance(name, str) or name not in self._queue_names:
            self._queue_names.add(name := validation.queue_name(name))
        return str(name)

    def handle(self, id: str, queue: str | None = None) -> Handle[Any]:
        """Return the `Handle` of a job, in any process. Nothing is read until you use it.

        Args:
            id: The job's id.
            queue: The job's queue. It is needed only if you chose the id yourself.

        Raises:
            InvalidId: The id is not well formed.

        Example:
            >>> id = add.enqueue(1, 2).id
            >>> print(app.handle(id).status().state)
            pending
        """
        queue, id = queue and validation.queue_name(queue), ids.validate(id)
        if self.outboxes and ids.is_from_outbox(id):
            return cast("Handle[Any]", self.outboxes[0].handle(id, queue))
        return Handle(self, queue, id, None)

    def find(self, **criteria: Unpack[Criteria]) -> Search:
        """Search the stored jobs. Nothing is read until you use the result.

        Args:
            **criteria: `Criteria` that a job must all fit, such as `tags`, `task` and `state`.

        Returns:
            A `Search`. It yields handles, newest first, and can count, cancel or replay the jobs.

        Example:
            >>> handle = add.using(tags={"customer": 7}).enqueue(1, 2)
            >>> app.find(tags={"customer": 7}).cancel()
            1
        """
        return Search(self, criteria)

    def afind(self, **criteria: Unpack[Criteria]) -> Search:
        """Search the stored jobs by `criteria`, for `async for`. It is the same as `find`."""
        return Search(self, criteria)

    async def submit_one(self, style: Style, call: Call[R]) -> Handle[R]:
        if call.wiring or self.enqueue_wrappers:
            return await submit_wrapped(style, self, call)
        coalescer = (self._bus or self._connect()).queue(call.queue).coalescer
        id, admission = await coalescer.submit(style, call.options, call.payload)
        if self.outcome_handlers and call.queue not in self._offered:
            await self.offer_handlers(style, [call.queue])
        return Handle(self, call.queue, id, admission)

    def enqueue_many(
        self, calls: Iterable[Call[R]], *, wait_for_room: Duration | None = None
    ) -> list[Handle[R]]:
        """Enqueue many calls in batches, which is much faster than one at a time.

        It is not atomic: if it stops part of the way, the earlier jobs stay enqueued.

        Args:
            calls: Calls from `Task.prepare`, of any of the app's tasks.
            wait_for_room: How long a job waits if its queue or group is at its `max_pending`.

        Returns:
            A `Handle` for each call, in order.

        Raises:
            PartialEnqueue: The server failed or a queue was full. It says which jobs were written.

        Example:
            >>> handles = app.enqueue_many(add.prepare(n, n) for n in range(100))
            >>> len(handles)
            100
        """
        return block(submit_many(BLOCKING, self, calls, timeout_of(wait_for_room)))

    @twin_of(enqueue_many)
    async def aenqueue_many(
        self, calls: Iterable[Call[R]], *, wait_for_room: Duration | None = None
    ) -> list[Handle[R]]:
        return await submit_many(ASYNCIO, self, calls, timeout_of(wait_for_room))

    async def _schedule(self, style: Style, *schedules: Recurring) -> None:
        """Save schedules at run time. They stay until `unschedule` removes them.

        Args:
            *schedules: Each one replaces any schedule with the same name and queue.

        Example:
            >>> app.schedule(Recurring("report-7", add.prepare(1, 2), every=3600))
            >>> [schedule.name for schedule in app.schedules()]
            ['report-7']
        """
        if not all(isinstance(schedule, Recurring) for schedule in schedules):
            raise InvalidInput("schedule takes echomq.Recurring(name, call, cron=... or every=...)")
        for queue in dict.fromkeys(schedule.queue for schedule in schedules):
            stored = (schedule.stored for schedule in schedules if schedule.queue == queue)
            for chunk in chunks(stored, lambda schedule: len(schedule.spec)):
                await self.queue(queue).send(style, model.SaveSchedules(put=chunk))

    schedule, aschedule = twins(_schedule)

    async def _unschedule(self, style: Style, name: str, *, queue: str = "default") -> bool:
        """Remove the schedule `name` from `queue`. Return False if there was none."""
        command = model.SaveSchedules(drop=[validation.text("a schedule's name", name)])
        return await self.queue(queue).send(style, command) > 0

    unschedule, aunschedule = twins(_unschedule)

    async def _list_schedules(
        self, style: Style, queue: str = "default", *, offset: int = 0, limit: int = 100
    ) -> list[ScheduleInfo]:
        """List a queue's schedules, starting with the one that is due next.

        Args:
            queue: The queue's name.
            offset: How many schedules to skip.
            limit: The most schedules to return.
        """
        found: list[ScheduleInfo] = []
        validation.whole("offset", offset, 0)
        while len(found) < validation.whole("limit", limit, 0):
            command = model.Schedules(offset + len(found), limit - len(found))
            _, page = await self.queue(queue).send(style, command)
            if not page:
                break
            found += (ScheduleInfo.of(queue, schedule) for schedule in page)
        return found

    schedules, aschedules = twins(_list_schedules, "schedules")

    async def _schedule_runs(
        self, style: Style, name: str, *, queue: str = "default"
    ) -> list[RunInfo]:
        """List the latest runs of the schedule `name` on `queue`, newest first.

        Returns:
            Its last ten runs, and the five latest dead runs before those.
        """
        return await read_runs(style, self.queue(queue), name)

    schedule_runs, aschedule_runs = twins(_schedule_runs)

    async def _run_schedule(
        self, style: Style, name: str, *, queue: str = "default"
    ) -> Handle[Any]:
        """Enqueue a job for the schedule `name` on `queue` now, even if it is paused.

        The time of its next tick does not change.

        Returns:
            The job's `Handle`. If `overlap="skip"` refuses the job, this is the handle of the
            unfinished job, and its `admission` is `DUPLICATE`.
        """
        return Handle(self, queue, *await run_now(style, self.queue(queue), name))

    run_schedule, arun_schedule = twins(_run_schedule)

    async def _pause_schedule(self, style: Style, name: str, *, queue: str = "default") -> bool:
        """Pause the schedule `name` on `queue`. It stays paused through deploys.

        Returns:
            False if it was already paused.
        """
        return await set_paused(style, self.queue(queue), name, True)

    pause_schedule, apause_schedule = twins(_pause_schedule)

    async def _resume_schedule(self, style: Style, name: str, *, queue: str = "default") -> bool:
        """Resume the schedule `name` on `queue`. The ticks that it missed do not run.

        Returns:
            False if it was not paused.
        """
        return await set_paused(style, self.queue(queue), name, False)

    resume_schedule, aresume_schedule = twins(_resume_schedule)

    async def _close(self, style: Style) -> None:
        if self._bus:
            await self._bus.backend.shut(style)

    def __repr__(self) -> str:
        return f"<App with {len(self.tasks)} tasks>"


def _as_context_manager(wrapper: Any) -> Callable[[Any], Any]:
    if inspect.isasyncgenfunction(wrapper):
        return contextlib.asynccontextmanager(wrapper)
    if not inspect.isgeneratorfunction(wrapper):
        raise InvalidInput("middleware is a generator: a function with one yield in it")
    return contextlib.contextmanager(wrapper)


def _is_second_import(first: Any, second: Any) -> bool:
    """A script that is also imported by name declares each of its tasks twice."""
    first, second = [*layers(first)][-1], [*layers(second)][-1]
    if not (inspect.isfunction(first) and inspect.isfunction(second)):
        return False
    places = {(os.path.realpath(f.__code__.co_filename), f.__qualname__) for f in (first, second)}
    return len(places) == 1 and first.__globals__ is not second.__globals__


def load_app(path: str) -> App:
    """Import it, looking in the current folder first."""
    name, _, attribute = path.partition(":")
    if not all(part.isidentifier() for part in name.split(".")) or name.endswith(".py"):
        raise InvalidInput(f"{path!r} is not MODULE:APP; for `app` in tasks.py, give tasks:app")
    if os.getcwd() not in sys.path:
        sys.path.insert(0, os.getcwd())
    try:
        module = importlib.import_module(name)
    except ModuleNotFoundError as error:
        if not f"{name}.".startswith(f"{error.name}."):
            raise  # The module is there, and one of its own imports failed.
        raise InvalidInput(f"there is no module {name!r} in this folder or on the path") from None
    app = getattr(module, attribute or "app", None)
    if not isinstance(app, App):
        apps = [f"{name}:{key}" for key, value in vars(module).items() if isinstance(value, App)]
        hint = suggest(apps) or "; it defines none"
        raise InvalidInput(f"{name}:{attribute or 'app'} is not an echomq.App{hint}")
    return app
