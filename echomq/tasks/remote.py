"""Remote tasks: those that an app enqueues, and whose code is in another service.

They are kept apart from `App.tasks`, which alone gives an app its identity, its workers' queues
and the classes of its codec.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Coroutine, Iterable, Mapping
from typing import TYPE_CHECKING, Any, NoReturn, ParamSpec, TypeVar, cast, overload

from echomq.errors import InvalidInput
from echomq.queue import validation
from echomq.tasks.codec import Codec
from echomq.tasks.codec.hints import classes_in
from echomq.tasks.codec.values import FORMS
from echomq.tasks.naming import Names
from echomq.tasks.options import RemoteOptions, TaskOptions, check_names
from echomq.tasks.task import Task, tasks_named

if TYPE_CHECKING:
    from echomq.tasks.app import App

P = ParamSpec("P")
R = TypeVar("R")
AnyTask = Task[Any, Any, Any]


def _any_arguments(*args: Any, **kwargs: Any) -> Any:
    """A task in another service."""


class RemoteTask(Task[P, R, NoReturn]):
    """A task in another service. It has the methods of a `Task`, but cannot be called.

    Its stub gives the signature and the type hints, and never runs.
    """

    is_remote = True

    def __init__(self, app: App, stub: Callable[..., Any], options: Mapping[str, Any]) -> None:
        given = dict(options)
        self.classes = _checked_classes(app, given.pop("classes", {}))
        super().__init__(app, stub, cast(TaskOptions, given))
        self.names = Names(self.name, self.name)
        self.codec = _RemoteCodec(app, [self], self._hints_at)

    def _defaults(self, options: TaskOptions) -> dict[str, Any]:
        return {}  # Those are for the app's own tasks.

    def checked_queue(self, name: Any) -> str:
        queue = super().checked_queue(name)
        self.app.remotes.add(self, queue)
        return queue

    def __call__(self, /, *args: Any, **kwargs: Any) -> NoReturn:
        raise _not_here(self.name)

    def __repr__(self) -> str:
        return f"<RemoteTask {self.name} on {self.queue!r}>"


class Remote(RemoteTask[..., Any]):
    """What `App.remote` returns: a `RemoteTask` that enqueues any arguments.

    Use it as a decorator on a stub function to get a `RemoteTask` that checks its arguments.
    """

    def __init__(self, app: App, name: str, options: RemoteOptions) -> None:
        for option in TaskOptions.__optional_keys__ - RemoteOptions.__optional_keys__:
            if option in options:
                raise InvalidInput(
                    f"{option} belongs to the real task: set it in the service that runs {name}"
                )
        check_names(options, RemoteOptions, "a remote task")
        self._declared = {**options, "name": name}
        super().__init__(app, _any_arguments, self._declared)

    @overload  # type: ignore[override]
    def __call__(self, stub: Callable[P, Coroutine[Any, Any, R]], /) -> RemoteTask[P, R]: ...
    @overload
    def __call__(self, stub: Callable[P, R], /) -> RemoteTask[P, R]: ...
    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if kwargs or len(args) != 1 or not callable(args[0]):
            raise _not_here(self.name)
        return RemoteTask(self.app, args[0], self._declared)


def _not_here(name: str) -> InvalidInput:
    return InvalidInput(
        f"{name} is a remote task, so its code is not here: use .enqueue(...), and .result() on "
        "the handle to wait for it"
    )


def _checked_classes(app: App, given: Any) -> dict[type, str]:
    if not isinstance(given, Mapping) or not all(isinstance(cls, type) for cls in given):
        raise InvalidInput("classes maps classes to their names there, as in {Prompt: 'Request'}")
    for cls in given:
        if not app.codec.conversion(cls):
            raise InvalidInput(f"a {cls.__qualname__} cannot be sent: pass it to app.register")
    return {cls: validation.text("a class's name", name) for cls, name in given.items()}


class _RemoteCodec(Codec):
    """Takes a name from another service to mean a class of the stubs, before any of the app's."""

    def __init__(
        self,
        app: App,
        remotes: list[RemoteTask[Any, Any]],
        hints_at: Callable[[Any], Iterable[Any]] = lambda _: (),
        own_hints: Callable[[], Iterable[Any]] = tuple,
        is_shared: bool = False,
    ) -> None:
        super().__init__(lambda: [*self._stub_hints(), *own_hints()], app.registered, hints_at)
        self._remotes, self._is_shared = remotes, is_shared
        self._renamed = {cls: name for each in remotes for cls, name in each.classes.items()}
        self.sent_as |= {cls: name for cls, name in self._renamed.items() if cls not in FORMS}

    def _stub_hints(self) -> list[Any]:
        return [*self._renamed, *(hint for each in self._remotes for hint in each.hints.values())]

    def _class_for(self, name: str) -> type:
        self._learn()
        bare = name.rpartition(".")[2]
        found = [
            cls
            for cls in classes_in(self._stub_hints())
            if self._renamed.get(cls, cls.__name__).rpartition(".")[2] == bare
        ]
        found = [cls for cls in found if self._renamed.get(cls) == name] or found
        if len(found) != 1 or not self.conversion(found[0]):
            return super()._class_for(name)
        if self._is_shared and self._called(name):  # One of the app's own jobs may have sent it.
            return super()._class_for(name)
        return self._classes.setdefault(name, found[0])


class Remotes:
    """An app's remote tasks, by each queue that they have been given."""

    def __init__(self, app: App) -> None:
        self._app = app
        # By queue, name and stub, so that declaring one again and again takes no more room.
        self.by_queue: dict[str, dict[str, dict[str, RemoteTask[Any, Any]]]] = {}
        self.names: set[str] = set()
        self.fakes: dict[str, AnyTask] = {}  # What the testing kit runs in their place, by name.
        self._codecs: dict[str, Codec] = {}

    def add(self, task: RemoteTask[Any, Any], queue: str) -> None:
        if (own := self._app.tasks.get(task.name)) and own.queue == queue:
            raise _clash(own)
        stub = f"{task.function.__module__}.{getattr(task.function, '__qualname__', '')}"
        stubs = self.by_queue.setdefault(queue, {}).setdefault(task.name, {})
        if stubs.get(stub) is not task:
            self.names.add(task.name)
            stubs[stub] = task
            self._codecs.pop(queue, None)

    def check_own(self, task: AnyTask) -> None:
        """Refuse a task of the app's own whose jobs could not be told from a remote one's."""
        if task.name in self.by_queue.get(task.queue, ()):
            raise _clash(task)
        self._codecs.clear()

    def find(self, name: str, queue: str | None) -> RemoteTask[Any, Any] | None:
        """The remote task that a job's name means. On other queues, the app's own come first."""
        stubs = self.by_queue.get(queue or "", {}).get(name)
        if not stubs and name in self.names and not tasks_named(self._app.tasks, name, queue):
            stubs = next(names[name] for names in [*self.by_queue.values()] if name in names)
        return max([*stubs.values()], key=_is_typed) if stubs else None

    def to_run(self, name: str, queue: str) -> list[AnyTask]:
        """The tasks that a worker may run for a job with this name."""
        if name in self.names and self.find(name, queue):
            return [self.fakes[name]] if name in self.fakes else []
        return tasks_named(self._app.tasks, name, queue)

    def codec_for(self, queue: str) -> Codec:
        """For the values of a queue that has remote tasks."""
        if not (codec := self._codecs.get(queue)):
            app, names = self._app, [*self.by_queue[queue].values()]
            remotes = [task for stubs in names for task in [*stubs.values()]]
            is_shared = queue in app.declared_queues()
            codec = _RemoteCodec(app, remotes, own_hints=app.hints, is_shared=is_shared)
            self._codecs[queue] = codec
        return codec

    def fake(self, task: AnyTask, function: Callable[..., Any]) -> None:
        """Let this process's workers run a remote task's jobs with `function`, with no retries."""

        @functools.wraps(task.function)
        def run(*args: Any, **kwargs: Any) -> Any:
            return function(*args, **kwargs)

        self.fakes[task.name] = _Fake(self._app, run, {"name": task.name, "retries": 0})
        self.fakes[task.name].codec = task.codec


class _Fake(Task[..., Any, Any]):
    def _defaults(self, options: TaskOptions) -> dict[str, Any]:
        return {}


def _is_typed(task: AnyTask) -> bool:
    return task.function is not _any_arguments


def _clash(task: AnyTask) -> InvalidInput:
    return InvalidInput(
        f"{task.name!r} on the queue {task.queue!r} is both a remote task and one of this app's"
    )
