"""Outcome handlers: tasks whose jobs, called notices, the store makes when other jobs end."""

from __future__ import annotations

import json
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from echomq import model
from echomq.errors import InvalidInput
from echomq.model import State, faults
from echomq.model.job import FINISHED
from echomq.queue import validation
from echomq.tasks import defaults, envelope
from echomq.tasks.codec import Classless, Codec, shown_output
from echomq.tasks.json_arguments import convert_arguments
from echomq.tasks.options import TaskOptions
from echomq.tasks.task import Task, tasks_named

AnyTask = Task[Any, Any, Any]

MAX_HANDLERS = 32  # For one app: an ending makes a job for each.


@dataclass(frozen=True)
class Outcome:
    """How a job ended, as given to an `App.on_outcome` handler.

    It is a copy: the job may have been replayed or deleted since.
    """

    id: str
    """The id of the job that ended."""
    task: str
    """The name of its task. It is empty if the job was not a task's."""
    queue: str
    """The name of its queue."""
    state: State
    """How it ended: completed, dead or cancelled."""
    args: tuple[Any, ...] = ()
    """Its positional arguments."""
    kwargs: dict[str, Any] = field(default_factory=dict)
    """Its keyword arguments."""
    result: Any = None
    """What it returned, if it completed."""
    error: str | None = None
    """Why it died or expired."""
    traceback: str = ""
    """The traceback of that error, if an attempt raised it."""
    tags: Mapping[str, str] = field(default_factory=dict)
    """Its tags."""
    group: str | None = None
    """Its group, or None."""


class OutcomeHandler(Task[[Outcome], Any, Any]):
    """A task that takes an `Outcome`. With no `queue`, it runs on that of the job that ended."""

    def _defaults(self, options: TaskOptions) -> dict[str, Any]:
        """Without those that `check_options` would refuse, nor a queue."""
        return {
            name: value
            for name, value in super()._defaults(options).items()
            if name not in ("queue", "unique", *defaults.WINDOWS)
            and not (name in ("group", "cost", "tags") and callable(value))
        }

    def listen(self, states: Sequence[str], tasks: Iterable[Any] | None, has_queue: bool) -> None:
        if not states or not all(state in [*FINISHED] for state in states):
            raise InvalidInput(
                "on_outcome takes one or more of 'completed', 'dead' and 'cancelled', "
                "as in @app.on_outcome('dead')"
            )
        try:
            self.signature.bind(None)
        except TypeError:
            raise InvalidInput(f"{self.name} must take one argument, the outcome") from None
        self.states, self.has_queue = tuple(sorted({*map(State, states)})), has_queue
        self.narrowed_to = () if tasks is None else _task_names(tasks)

    def hears_of(self, task: AnyTask, state: State) -> bool:
        is_named = not self.narrowed_to or any(map(task.names.include, self.narrowed_to))
        return state in self.states and is_named

    @property
    def stored(self) -> model.Handler:
        """With the full names of its tasks."""
        options = self._options.changed()
        if "tags" in options:
            options["tags"] = dict(options["tags"])
        queue = self.queue if self.has_queue else ""
        return model.Handler(self.name, self.states, queue, self.narrowed_to, options)


def check_options(options: TaskOptions) -> None:
    """The store makes the jobs: one for each ending, and with none of the app's code."""
    for name, value in options.items():
        if name in ("unique", "throttle", "debounce"):
            raise InvalidInput(
                f"an outcome handler gets a job for each ending, so it has no {name}"
            )
        if name in ("group", "cost", "tags") and callable(value):
            raise InvalidInput(f"an outcome handler's {name} is a value, not a function")


def _task_names(tasks: Iterable[Any]) -> tuple[str, ...]:
    """Django's tasks are named by their `module_path`."""
    is_list = isinstance(tasks, Iterable) and not isinstance(tasks, str)
    given = list(tasks) if is_list else []
    for task in given:
        if isinstance(task, Task) and task.is_remote:
            raise InvalidInput(
                f"{task.name} is a remote task: only the service that runs it hears of its "
                "outcomes. To act on one here, pass its output to a task of your own"
            )
    names = [t.name if isinstance(t, Task) else getattr(t, "module_path", t) for t in given]
    if not names or not all(isinstance(name, str) for name in names):
        raise InvalidInput("tasks is a list of one or more tasks or their names")
    return tuple(sorted({validation.text("a task's name", name) for name in names}))


def declared(
    handlers: Sequence[OutcomeHandler], tasks: Mapping[str, AnyTask], only_own: bool
) -> model.Handlers:
    """As the store takes them: with each name that a producer may have given a task.

    With `only_own`, the queue is known to have another app's jobs, even before its workers come.
    """

    def aliases(names: Iterable[str]) -> tuple[str, ...]:
        found = set(names)
        for known in [task.names for name in found for task in tasks_named(tasks, name, None)]:
            paths = [path.split(".") for path in known.paths]
            tails = (".".join(parts[n:]) for parts in paths for n in range(1, len(parts))[-6:])
            found |= {known.full, known.short, *filter(known.include, tails)}
        found |= {json.dumps(name)[1:-1] for name in found}  # The store reads no escapes.
        return tuple(sorted(found))

    every = tasks if only_own else ()
    stored = tuple(h.stored._replace(tasks=aliases(h.narrowed_to or every)) for h in handlers)
    return model.Handlers(stored, aliases(tasks) if handlers else ())


def read_outcome(tasks: Mapping[str, AnyTask], codec: Codec, notice: Sequence[Any]) -> Outcome:
    """From a notice's arguments, which `echomq.model.notices` lays out."""
    id, queue, state, group, error, (stored, *texts), tags, result, payload = notice
    name = envelope.task_name(payload) or ""
    found = tasks_named(tasks, name, queue)
    task = found[0] if len(found) == 1 else None
    codecs = task.codec if task else codec, Classless()
    args, kwargs = _arguments(task, codecs, payload) if name else ([], {})
    if envelope.is_notice(args):  # A notice has died.
        args = [read_outcome(tasks, codec, args)]
    shared = dict(zip(faults.keys_in(stored), texts, strict=True))
    return Outcome(
        id=id,
        task=task.name if task else name,
        queue=queue,
        state=State(state),
        args=tuple(args),
        kwargs=kwargs,
        result=_result(codecs, result) if result else None,
        error=error,
        traceback=faults.join_traceback(error or "", stored, shared),
        tags=dict(tags),
        group=group,
    )


def _arguments(
    task: AnyTask | None, codecs: Sequence[Codec], payload: bytes
) -> tuple[list[Any], dict[str, Any]]:
    """As much as can be read: the job may have died of its arguments."""
    found: tuple[list[Any], dict[str, Any]] = [], {}
    for codec in codecs:
        try:
            found = envelope.read(payload, codec, shown_output)[1:3]
            return convert_arguments(task, *found) if task and envelope.is_json(payload) else found
        except Exception:
            continue
    return found


def _result(codecs: Sequence[Codec], packed: bytes) -> Any:
    for codec in codecs:
        try:
            return codec.decode(packed)
        except Exception:
            continue
    return packed
