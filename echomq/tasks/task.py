"""A task: a function that can be called as it is, or enqueued."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Iterable, Mapping, Sequence
from datetime import timedelta
from typing import TYPE_CHECKING, Any, Generic, ParamSpec, TypeVar, Unpack, cast, get_args

from echomq.errors import InvalidArguments, InvalidInput, TooLarge
from echomq.interrupts import is_interrupt
from echomq.model import Job, Options, Record
from echomq.model.job import Tags
from echomq.queue import validation
from echomq.queue.backpressure import timeout_of
from echomq.queue.limiters import Limiter, checked_limiters
from echomq.queue.validation import MAX_BODY, JobOptions
from echomq.styles import ASYNCIO, BLOCKING, block, twin_of
from echomq.tasks import defaults, envelope
from echomq.tasks.call import Call, Inputs, Wiring
from echomq.tasks.codec import Codec
from echomq.tasks.codec.hints import Unresolved, unresolved_in
from echomq.tasks.codec.lowering import (
    ALWAYS_FIT,
    DOES_NOT_FIT,
    SCALARS,
    Lowering,
    Placeholder,
    pack,
)
from echomq.tasks.codec.values import Unencodable, from_numpy
from echomq.tasks.handle import Handle
from echomq.tasks.keys import Deriver, deriver, key_of_arguments, key_text
from echomq.tasks.naming import Names, names_of
from echomq.tasks.needs import Limits
from echomq.tasks.options import KEEP, CallOptions, Policy, TaskOptions, check_names
from echomq.tasks.signatures import Parameters, class_of_method, hints_for, parameters_of

if TYPE_CHECKING:
    from echomq.tasks.app import App

P = ParamSpec("P")
R = TypeVar("R")
C = TypeVar("C")
T = TypeVar("T")

_DERIVABLE = ("group", "cost", "unique", "tags")
_ADDED_TAGS = "added tags"  # Those from `using`, which go on top of the task's own.
_UNGROUPED = "ungrouped"  # `using` was given `group=None`.
_WIRING = frozenset({"after", "headers", "allow_failures", "wait_for_room"})
_MAX_SHAPES = 256
_MAX_KEPT = 1024  # Of a task's derived options, and of its enqueuers.
_IMMUTABLE = SCALARS | {timedelta}
_PLACES = {name: place for place, name in enumerate(Options._fields)}


class Enqueuer(Generic[P, R]):
    """A task with the options that its jobs get."""

    def __init__(self, task: Task[P, R, Any], given: dict[str, Any]) -> None:
        self._task, self._given = task, given
        given = given.copy()
        self.queue: str = task.checked_queue(given.pop("queue"))
        self._wiring = _wiring(given)
        self._added_tags: dict[str, str] = given.pop(_ADDED_TAGS, {})
        self._ungrouped: bool = given.pop(_UNGROUPED, False)
        self._derivers: dict[str, Deriver] = {}
        limiters = checked_limiters(given.pop("limits", None))
        self.limits = task.limits_of(limiters) if limiters else None
        for option in _DERIVABLE:
            if callable(source := given.get(option)) or (option == "unique" and source is True):
                self._derivers[option] = task.deriver(option, source)
                given[option] = "?" if option == "unique" else None
            elif source is False and option == "unique":
                del given[option]
        if not given.get("unique") and self is task and given.keys() & {"throttle", "debounce"}:
            given["unique"] = task.name  # Once per window for the task as a whole.
            self._given = {**self._given, "unique": task.name}
        self._options = self._scoped(validation.job_options(cast(JobOptions, given)))
        if self._added_tags:
            self._options = _replaced(self._options, {"tags": self._with_added(self._options.tags)})
        if self.limits and (fixed := self.limits.fixed):
            self._options = self._options._replace(needs=fixed[0], costs=fixed[1])
        self._is_derived = bool(self._derivers or (self.limits and not self.limits.fixed))
        is_group_only = [*self._derivers] == ["group"] and (not self.limits or self.limits.fixed)
        self._group_of = self._derivers["group"] if is_group_only else None
        self._mark = object()  # Sets its derived options apart from those of the task's others.

    def _with_added(self, tags: Tags) -> Tags:
        return validation.tags(dict(tags) | self._added_tags) if self._added_tags else tags

    def _scoped(self, options: Options) -> Options:
        key = options.unique
        if key is None:
            return options
        return _replaced(options, {"unique": f"{self._task.name} {key}"})

    def using(self, **options: Unpack[CallOptions]) -> Enqueuer[P, R]:
        """Set options for the jobs that you enqueue next. The task itself does not change.

        Args:
            **options: `CallOptions`, such as `delay`, `priority`, `queue` and `unique`. They
                replace the task's options, except that `limits` and a mapping of `tags` are added
                to the task's own.

        Returns:
            An object with the same `enqueue`, `aenqueue`, `prepare` and `using` as the task.

        Raises:
            InvalidInput: An option is unknown or wrong.

        Example:
            >>> handle = add.using(delay=60, priority=5).enqueue(1, 2)
            >>> print(handle.status().state)
            scheduled
        """
        task = self._task
        if self is not task or task.is_remote or "id" in options or "unique" in options:
            return self._with(options)
        types = tuple(map(type, options.values()))  # True is equal to 1, but is no priority.
        if not _IMMUTABLE.issuperset(types):
            return self._with(options)
        key = (*options.items(), types)
        return task.enqueuers.get(key) or _keep(task.enqueuers, key, self._with(options))

    def _with(self, options: CallOptions) -> Enqueuer[P, R]:
        check_names(options, CallOptions, "a call")
        given: dict[str, Any] = {**self._given, **options}
        if "group" in options:
            given[_UNGROUPED] = options["group"] is None
        if "tags" in options and not callable(tags := options["tags"]):
            given["tags"] = self._given.get("tags")
            if tags is not None:
                given[_ADDED_TAGS] = self._added_tags | dict(validation.tags(tags))
        if "limits" in options:  # They go on top of the task's own, which always apply.
            both = map(checked_limiters, (self._given.get("limits"), options["limits"]))
            given["limits"] = [*{each.name: each for some in both for each in some}.values()]
        return Enqueuer(self._task, given)

    def prepare(self, /, *args: P.args, **kwargs: P.kwargs) -> Call[R]:
        """Describe a job without enqueuing it, for `App.enqueue_many`, a flow or a schedule.

        Args:
            *args: The task's positional arguments. One may be the `Call.output` of another call.
            **kwargs: The task's keyword arguments.

        Returns:
            A `Call`. Its arguments are encoded now, so later changes to them have no effect.

        Raises:
            InvalidArguments: The arguments do not fit the signature, or cannot be encoded.
            TooLarge: The encoded arguments are over 16 MiB.

        Example:
            >>> first = add.prepare(1, 2)
            >>> handle = add.prepare(first.output, 10).enqueue()
            >>> Worker(app).run(burst=True)
            >>> handle.result()
            13
        """
        task, options, wiring = self._task, self._options, self._wiring
        if ((len(args), *kwargs) if kwargs else len(args)) not in task.shapes:
            task.check_shape(args, kwargs)
        try:
            for value in (*args, *kwargs.values()) if kwargs else args:
                if type(value) not in SCALARS:
                    payload, wiring = self._encode(args, kwargs, SCALARS)
                    break
            else:
                payload = pack((task.name, args, kwargs))
        except DOES_NOT_FIT as error:
            if is_interrupt(error):
                raise
            payload, wiring = self._encode(args, kwargs, ALWAYS_FIT)
        if len(payload) > MAX_BODY:
            raise TooLarge(
                f"the arguments of {task.name} are {len(payload):,} bytes, over the limit of 16 MiB"
            )
        if self._is_derived:
            options = self._derive(args, kwargs)
        return Call(task, self.queue, options, payload, wiring, self._ungrouped)

    def enqueue(self, /, *args: P.args, **kwargs: P.kwargs) -> Handle[R]:
        """Add a job that calls the task, and return once the server has stored it.

        To set options such as a delay, call `using` first.

        Args:
            *args: The task's positional arguments.
            **kwargs: The task's keyword arguments.

        Returns:
            The job's `Handle`, which gives its id, status and result.

        Raises:
            InvalidArguments: The arguments do not fit the signature, or cannot be encoded.
            TooLarge: The encoded arguments are over 16 MiB.
            NotWritten: The job was not stored, for example because the server is down or the queue
                is full. It is safe to try again.
            OutcomeUnknown: The server never answered, so the job may have been stored.

        Example:
            >>> handle = add.enqueue(1, b=2)
            >>> print(handle.status().state)
            pending
        """
        return block(self._task.app.submit_one(BLOCKING, self.prepare(*args, **kwargs)))

    @twin_of(enqueue)
    async def aenqueue(self, /, *args: P.args, **kwargs: P.kwargs) -> Handle[R]:
        return await self._task.app.submit_one(ASYNCIO, self.prepare(*args, **kwargs))

    def _encode(
        self, args: tuple[Any, ...], kwargs: dict[str, Any], trusted: frozenset[type]
    ) -> tuple[bytes, Wiring | None]:
        task, inputs = self._task, Inputs()
        lowering = Lowering(task.codec, trusted, inputs.number)
        count, keywords = len(args), tuple(kwargs) if kwargs else ()
        lowered: list[Any] = []
        named = {}
        try:
            for value in args:
                lowering.place = len(lowered), count, keywords
                lowered.append(value if type(value) in trusted else lowering.lower(value, 0))
            for key in keywords:
                lowering.place, value = (key, count, keywords), kwargs[key]
                named[key] = value if type(value) in trusted else lowering.lower(value, 0)
        except Unencodable as error:
            name = task.parameter_names(*lowering.place)[-1]
            raise InvalidArguments(f"argument {name!r} of {task.name}: {error}") from None
        payload = pack((task.name, lowered, named))
        if not inputs.numbers:
            return payload, self._wiring
        after, headers, tolerant, wait = self._wiring or Wiring()
        parents = tuple(dict.fromkeys([*inputs.numbers, *after]))
        counts = [*map(list, inputs.counts.items())]
        headers = {**headers, envelope.INPUTS: counts, envelope.TOLERANT: tolerant}
        return payload, Wiring(parents, headers, tolerant, wait)

    def _derive(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Options:
        kept = self._task.derived_options
        if self._group_of:
            group = self._group_of(args, kwargs)
            if type(group) is not str and type(group) is not int:
                group = self._checked("group", group)
            key: tuple[Any, ...] = self._mark, group
            return kept.get(key) or _keep(
                kept, key, _replaced(self._options, {"group": self._checked("group", group)})
            )
        derived = {}
        for option, derive in self._derivers.items():
            try:
                value = derive(args, kwargs)
            except Unencodable as error:  # For `unique=True`.
                raise InvalidArguments(f"{option}= of {self._task.name}: {error}") from None
            derived[option] = self._checked(option, value)
        if self.limits and not self.limits.fixed:
            derived["needs"], derived["costs"] = self.limits.written(args, kwargs)
        if "unique" in derived:
            return self._scoped(_replaced(self._options, derived))
        key = self._mark, *derived.values()
        return kept.get(key) or _keep(kept, key, _replaced(self._options, derived))

    def _checked(self, option: str, value: Any) -> Any:
        """What a function gave for an option, as its field in `Options`."""
        try:
            if option == "cost":
                return validation.whole(option, from_numpy(value), 1)
            if option == "tags":
                return self._with_added(() if value is None else validation.tags(value))
            if value is None:
                return None
            text = key_text(value, self._task.codec.encode, simplify=option == "unique")
            return validation.text(option, text)
        except Unencodable as error:
            raise InvalidArguments(f"{option}= of {self._task.name}: {error}") from None


def _replaced(options: Options, changes: dict[str, Any]) -> Options:
    """What `_replace` gives, in a third of the time."""
    values = [*options]
    for name, value in changes.items():
        values[_PLACES[name]] = value
    return tuple.__new__(Options, values)


def _keep(kept: dict[Any, T], key: Any, value: T) -> T:
    if len(kept) >= _MAX_KEPT:
        kept.clear()
    kept[key] = value
    return value


def _wiring(given: dict[str, Any]) -> Wiring | None:
    if _WIRING.isdisjoint(given):
        return None
    after, headers = given.pop("after", ()), given.pop("headers", {})
    tolerant = bool(given.pop("allow_failures", False))
    parents = tuple(dict.fromkeys(after)) if isinstance(after, Iterable) else (after,)
    wait = timeout_of(given.pop("wait_for_room", None))
    if not (parents or headers or tolerant) and wait is None:
        return None
    if not all(isinstance(parent, Call) for parent in parents):
        raise InvalidInput(
            "after takes calls made by task.prepare, which are enqueued with this one"
        )
    return Wiring(cast("tuple[Call[Any], ...]", parents), checked_headers(headers), tolerant, wait)


def checked_headers(headers: Mapping[str, str]) -> dict[str, str]:
    checked = {validation.text("a header's name", name): value for name, value in headers.items()}
    for name, value in checked.items():
        if name.startswith("@") or not isinstance(value, str):
            raise InvalidInput(f"the header {name!r} must hold a string, and not start with @")
    return checked


class Task(Enqueuer[P, R], Generic[P, R, C]):
    """A function that workers can run as a job. `App.task` makes one.

    Calling a task runs the function here and now. `enqueue` makes a job of it. In the type `Task[P,
    R, C]`, `P` is the parameters, `R` the job's result, and `C` what a plain call returns.

    Attributes:
        name: The name by which workers find the task.
        queue: The name of the queue that its jobs go to.
        app: The `App` that declared it.
        function: The function that was decorated.
    """

    batch: tuple[int, float] | None = None  # The most jobs at once, and the longest wait for them.
    is_remote = False
    # Gives a record to save before a job starts. A worker saves those of one claim together.
    start_record: Callable[[Job], Record | None] | None = None
    limits: Limits | None = None

    def __init__(self, app: App, function: Callable[..., Any], options: TaskOptions) -> None:
        check_names(options, TaskOptions, "a task")
        if isinstance(function, classmethod) and "." in function.__qualname__:
            raise InvalidInput(_method_advice(function.__qualname__))
        if not callable(function):
            raise InvalidInput("a task is a function; its options are keywords, as in name='...'")
        if inspect.isgeneratorfunction(function) or inspect.isasyncgenfunction(function):
            what = getattr(function, "__qualname__", "the function")
            raise InvalidInput(f"{what} is a generator, so a call would run nothing")
        functools.update_wrapper(self, function, updated=())
        self.app, self.function = app, function
        name = options["name"] if "name" in options else names_of(function).full
        self.name = validation.text("a task's name", name)
        self.names = _names(function, self.name)
        self.payload_prefixes = envelope.prefixes(self.name)
        self.parameters = self._read_parameters()
        given = {"queue": "default", "keep": KEEP, **self._defaults(options), **options}
        given.pop("name", None)
        self.policy = Policy.take_from(given, function)
        self.signature = self.parameters.signature  # Of what a caller may pass.
        self.shapes: set[Any] = set()  # Of calls that are known to fit the signature.
        # These are kept so that equal options are one object, which a batch converts once.
        self.derived_options: dict[Any, Options] = {}
        self.enqueuers: dict[Any, Enqueuer[P, R]] = {}  # By what `using` was given.
        self.codec = Codec(lambda: self.hints.values(), app.registered, self._hints_at)
        self._class = class_of_method(function, self.parameters.guess or self.signature)
        self._hints: dict[str, Any] | None = None
        super().__init__(self, given)

    def __call__(self, /, *args: P.args, **kwargs: P.kwargs) -> C:
        return cast(C, self.function(*args, **kwargs))

    def _read_parameters(self) -> Parameters:
        return parameters_of(self.function)

    def _defaults(self, options: TaskOptions) -> dict[str, Any]:
        return defaults.applicable(self.app.task_defaults, options, self.function, self.parameters)

    def checked_queue(self, name: Any) -> str:
        """For each queue that the task, or `using`, sends its jobs to."""
        return self.app.checked_queue_name(name)

    @property
    def hints(self) -> dict[str, Any]:
        """The function's hints. They are read again while a name in them is not defined."""
        if self._hints is not None:
            return self._hints
        hints = hints_for(self.function)
        if not unresolved_in(hints.values()):
            self._hints = hints
        return hints

    @functools.cached_property
    def parameter_hints(self) -> dict[str, Any]:
        """The hints of what a caller passes, by name."""
        return self.hints

    def _hints_at(self, place: Any) -> list[Any]:
        if place == "return":
            return [self.hints.get(place)]
        names = self.parameter_names(*place)
        if self.parameters.guess and isinstance(position := place[0], int):
            names += self.parameters.names()[position:]  # A decorator may put others before it.
        return [*map(self.parameter_hints.get, names)]

    def check_shape(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        """Raise `InvalidArguments` if a call with these arguments is sure to fail."""
        if self._class and not self.parameters.guess and not self._has_instance(args, kwargs):
            raise InvalidArguments(_method_advice(self.function.__qualname__))
        try:
            self.signature.bind(*args, **kwargs)
        except TypeError as error:
            if is_interrupt(error):
                raise
            raise InvalidArguments(f"{self.name}: {error}") from None
        self.remember_shape((len(args), *kwargs) if kwargs else len(args))

    def remember_shape(self, shape: object) -> None:
        if len(self.shapes) < _MAX_SHAPES and not self._class:
            self.shapes.add(shape)

    def _has_instance(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
        first = args[0] if args else kwargs.get("self")
        classes = [cls.__qualname__ for cls in type(first).__mro__]
        return isinstance(first, Placeholder) or self._class in classes

    def parameter_names(self, key: int | str, count: int, keywords: Iterable[str]) -> list[str]:
        """The parameters that may get an argument of a call with `count` positional ones."""
        readings = self.parameters.readings(range(count), {name: name for name in keywords})
        names = [
            name
            for bound in readings
            for name, keys in bound.arguments.items()
            if key in (keys if isinstance(keys, tuple | dict) else [keys])
        ]
        return [*names, key] if isinstance(key, str) else names

    def deriver(self, option: str, source: Any) -> Deriver:
        if option in self._derivers and source is self._given[option]:  # `using` has kept it.
            return self._derivers[option]
        if source is True:
            return key_of_arguments(self.parameters, self.codec.encode)
        return deriver(option, source, self.parameters)

    def limits_of(self, limiters: Sequence[Limiter]) -> Limits:
        if self.limits and limiters == self.limits.limiters:  # `using` has kept them.
            return self.limits
        return Limits(limiters, self.parameters, self.codec.encode)

    def __reduce__(self) -> str:
        return cast(str, self.__qualname__)  # type: ignore[attr-defined]

    def __repr__(self) -> str:
        return f"<Task {self.name}>"


def _names(function: Any, name: str) -> Names:
    """A task that is given one of its default names keeps the others, so that it can be pinned."""
    if hasattr(function, "__qualname__") and (names := names_of(function)).include(name):
        return names
    return Names(name, name)


def _method_advice(method: str) -> str:
    owner, name = method.split(".")[-2:]
    return (
        f"{method} is a method, and a worker has nothing to call it on: make it a function or a "
        f"@staticmethod, or declare a bound method, as in app.task({owner}(...).{name})"
    )


def tasks_named(
    tasks: Mapping[str, Task[Any, Any, Any]], name: str, queue: str | None
) -> list[Task[Any, Any, Any]]:
    """The tasks that a job's name may mean, whichever way its producer imported them."""
    if name in tasks:
        return [tasks[name]]
    found = [task for task in tasks.values() if task.names.include(name)]
    return [task for task in found if task.queue == queue] or found


class BatchTask(Task[[Any], R, C]):
    """Each job is one item, and the function takes a list of them."""

    def _read_parameters(self) -> Parameters:
        try:
            readings = parameters_of(self.function).readings([[]], {})
        except TypeError:
            raise InvalidInput(f"{self.name} must take one argument, the list of items") from None
        self._lists = [name for bound in readings for name in bound.arguments]
        return parameters_of(lambda item: None)

    @functools.cached_property
    def parameter_hints(self) -> dict[str, Any]:
        """The hint of an item."""
        hints = [*map(self.hints.get, self._lists)]
        items = [item for hint in hints for item in get_args(hint)[:1]]
        unresolved = (hint for hint in hints if isinstance(hint, Unresolved))
        return {"item": items[-1] if items else next(unresolved, Any)}
