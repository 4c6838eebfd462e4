"""A task: a function that can be called as it is, or enqueued."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Iterable, Mapping
from typing import TYPE_CHECKING, Any, Generic, ParamSpec, TypeVar, Unpack, cast

from echomq.errors import InvalidArguments, InvalidInput, TooLarge
from echomq.model import Options
from echomq.queue import checks
from echomq.queue.checks import MAX_BODY, JobOptions
from echomq.styles import ASYNCIO, BLOCKING, block
from echomq.tasks import envelope
from echomq.tasks.call import Call, Inputs, Wiring
from echomq.tasks.codec import Codec, pack_plain
from echomq.tasks.handle import Handle
from echomq.tasks.hints import hints_of
from echomq.tasks.naming import full_name
from echomq.tasks.options import (
    CallOptions,
    Deriver,
    Policy,
    TaskOptions,
    check_names,
    deriver,
    fingerprint,
)
from echomq.tasks.values import Unencodable

if TYPE_CHECKING:
    from echomq.tasks.app import App

P = ParamSpec("P")
R = TypeVar("R")
C = TypeVar("C")

_DERIVABLE = ("group", "cost", "unique")
_WIRING = frozenset({"after", "headers", "allow_failures"})
_MAX_SHAPES = 256


class Enqueuer(Generic[P, R]):
    """A task with the options that its jobs get."""

    def __init__(self, task: Task[P, R, Any], given: dict[str, Any]) -> None:
        self._task, self._given = task, given
        given = given.copy()
        self.queue: str = task.app.checked_queue_name(given.pop("queue"))
        self._wiring = _wiring(given)
        self._derivers: dict[str, Deriver] = {}
        for option in _DERIVABLE:
            if callable(source := given.get(option)) or (option == "unique" and source is True):
                self._derivers[option] = task.deriver(option, source)
                given[option] = "?" if option == "unique" else None
            elif source is False and option == "unique":
                del given[option]
        if not given.get("unique") and self is task and given.keys() & {"throttle", "debounce"}:
            given["unique"] = task.name  # Once per window for the task as a whole.
            self._given = {**self._given, "unique": task.name}
        self._options = self._scoped(checks.job_options(cast(JobOptions, given)))

    def _scoped(self, options: Options) -> Options:
        key = options.unique
        return options if key is None else options._replace(unique=f"{self._task.name} {key}")

    def using(self, **options: Unpack[CallOptions]) -> Enqueuer[P, R]:
        """The same task, with other options for the jobs that it makes."""
        check_names(options, CallOptions, "a call")
        return Enqueuer(self._task, {**self._given, **options})

    def prepare(self, /, *args: P.args, **kwargs: P.kwargs) -> Call[R]:
        """Describe a job, for `enqueue_many`, a flow or a schedule."""
        task, options, wiring = self._task, self._options, self._wiring
        if ((len(args), *kwargs) if kwargs else len(args)) not in task.shapes:
            task.check_shape(args, kwargs)
        parts = (*args, *kwargs.values()) if kwargs else args
        payload = pack_plain([task.name, [*args], kwargs], parts)
        if payload is None:
            payload, wiring = self._encode(args, kwargs)
        if len(payload) > MAX_BODY:
            raise TooLarge(
                f"the arguments of {task.name} are {len(payload):,} bytes, over the limit of 16 MiB"
            )
        if self._derivers:
            options = self._derive(args, kwargs)
        return Call(task, self.queue, options, payload, wiring)

    def enqueue(self, /, *args: P.args, **kwargs: P.kwargs) -> Handle[R]:
        """Add a job. It returns once the store has it."""
        return block(self._task.app.submit_one(BLOCKING, self.prepare(*args, **kwargs)))

    async def aenqueue(self, /, *args: P.args, **kwargs: P.kwargs) -> Handle[R]:
        return await self._task.app.submit_one(ASYNCIO, self.prepare(*args, **kwargs))

    def _encode(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[bytes, Wiring | None]:
        task, inputs = self._task, Inputs()

        def lower(key: int | str, value: Any) -> Any:
            try:
                return task.codec.lower(value, inputs.number)
            except Unencodable as error:
                name = task.parameter_name(key)
                raise InvalidArguments(f"argument {name!r} of {task.name}: {error}") from None

        lowered = [lower(n, value) for n, value in enumerate(args)]
        payload = Codec.pack([task.name, lowered, {k: lower(k, v) for k, v in kwargs.items()}])
        if not inputs.numbers:
            return payload, self._wiring
        after, headers, tolerant = self._wiring or Wiring()
        parents = tuple(dict.fromkeys([*inputs.numbers, *after]))
        counts = [*map(list, inputs.counts.items())]
        headers = {**headers, envelope.INPUTS: counts, envelope.TOLERANT: tolerant}
        return payload, Wiring(parents, headers, tolerant)

    def _derive(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Options:
        bound = self._task.signature.bind(*args, **kwargs)
        bound.apply_defaults()
        derived: dict[str, Any] = {}
        for option, derive in self._derivers.items():
            value = derive(bound)
            if option == "cost":
                derived[option] = checks.whole(option, value, 1)
            else:
                derived[option] = None if value is None else checks.text(option, str(value))
        options = self._options._replace(**derived)
        return self._scoped(options) if "unique" in derived else options


def _wiring(given: dict[str, Any]) -> Wiring | None:
    if _WIRING.isdisjoint(given):
        return None
    after, headers = given.pop("after", ()), given.pop("headers", {})
    tolerant = bool(given.pop("allow_failures", False))
    parents = tuple(dict.fromkeys(after)) if isinstance(after, Iterable) else (after,)
    if not (parents or headers or tolerant):
        return None
    if not all(isinstance(parent, Call) for parent in parents):
        raise InvalidInput(
            "after takes calls made by task.prepare, which are enqueued with this one"
        )
    return Wiring(cast("tuple[Call[Any], ...]", parents), checked_headers(headers), tolerant)


def checked_headers(headers: Mapping[str, str]) -> dict[str, str]:
    checked = {checks.text("a header's name", name): value for name, value in headers.items()}
    for name, value in checked.items():
        if name.startswith("@") or not isinstance(value, str):
            raise InvalidInput(f"the header {name!r} must hold a string, and not start with @")
    return checked


class Task(Enqueuer[P, R], Generic[P, R, C]):
    """`P` is the parameters, `R` the result, and `C` what a plain call returns."""

    batch: tuple[int, float] | None = None  # The most jobs at once, and the longest wait for them.

    def __init__(self, app: App, function: Callable[..., Any], options: TaskOptions) -> None:
        check_names(options, TaskOptions, "a task")
        if not callable(function):
            raise InvalidInput("a task is a function; its options are keywords, as in name='...'")
        if inspect.isgeneratorfunction(function) or inspect.isasyncgenfunction(function):
            raise InvalidInput(
                f"{function.__qualname__} is a generator, so a call would run nothing"
            )
        functools.update_wrapper(self, function, updated=())
        given: dict[str, Any] = {"queue": "default", "keep": 3600, **options}
        name = given.pop("name") if "name" in given else full_name(function)
        self.app, self.function = app, function
        self.name = checks.text("a task's name", name)
        self.payload_prefixes = envelope.prefixes(self.name)
        self.policy = Policy.take_from(given, function)
        self.signature = self._read_signature()
        self.shapes: set[Any] = set()  # Of calls that are known to fit the signature.
        self.codec = Codec(lambda: hints_of(function).values(), app.registered)
        self._deriver_cache: dict[tuple[str, Any], Deriver] = {}
        super().__init__(self, given)

    def __call__(self, /, *args: P.args, **kwargs: P.kwargs) -> C:
        return cast(C, self.function(*args, **kwargs))

    def _read_signature(self) -> inspect.Signature:
        return inspect.signature(self.function)

    @functools.cached_property
    def parameter_hints(self) -> dict[str, Any]:
        return hints_of(self.function)

    def check_shape(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        try:
            self.signature.bind(*args, **kwargs)
        except TypeError as error:
            raise InvalidArguments(f"{self.name}: {error}") from None
        if len(self.shapes) < _MAX_SHAPES:
            self.shapes.add((len(args), *kwargs) if kwargs else len(args))

    def parameter_name(self, key: int | str) -> str:
        if isinstance(key, str):
            return key
        parameters = self.signature.parameters.values()
        names = [p.name for p in parameters if p.kind <= p.VAR_POSITIONAL]
        return names[min(key, len(names) - 1)]

    def deriver(self, option: str, source: Any) -> Deriver:
        if source is True:
            return lambda bound: fingerprint(bound.arguments, self.codec.encode)
        if source is not self._given.get(option):
            return deriver(option, source, self.signature)
        if (option, source) not in self._deriver_cache:
            self._deriver_cache[option, source] = deriver(option, source, self.signature)
        return self._deriver_cache[option, source]

    def __reduce__(self) -> str:
        return cast(str, self.__qualname__)  # type: ignore[attr-defined]

    def __repr__(self) -> str:
        return f"<Task {self.name}>"


class BatchTask(Task[[Any], R, C]):
    """Each job is one item, and the function takes a list of them."""

    def _read_signature(self) -> inspect.Signature:
        signature = inspect.signature(self.function)
        try:
            signature.bind([])
        except TypeError:
            raise InvalidInput(f"{self.name} must take one argument, the list of items") from None
        return inspect.Signature(
            [inspect.Parameter("item", inspect.Parameter.POSITIONAL_OR_KEYWORD)]
        )

    @functools.cached_property
    def parameter_hints(self) -> dict[str, Any]:
        first = next(iter(inspect.signature(self.function).parameters))
        return {
            "item": next(iter(getattr(hints_of(self.function).get(first), "__args__", ())), Any)
        }
