"""Enqueueing a task by its name, with plain JSON values. The worker converts them by its hints."""

from __future__ import annotations

import contextlib
import difflib
from collections.abc import Callable, Mapping, Sequence
from datetime import datetime
from functools import partial
from itertools import groupby
from operator import attrgetter
from typing import Any, NamedTuple, cast

from echomq.errors import InvalidArguments, InvalidInput
from echomq.model import Admission, Options, Receipt
from echomq.queue import Bus, validation
from echomq.queue.validation import JobOptions
from echomq.styles import BLOCKING, block
from echomq.tasks import envelope
from echomq.tasks.app import App
from echomq.tasks.codec import PreviewCodec
from echomq.tasks.codec.lowering import MAX_DEPTH
from echomq.tasks.codec.values import Unencodable
from echomq.tasks.json_arguments import convert_arguments
from echomq.tasks.options import KEEP
from echomq.tasks.task import Task, tasks_named
from echomq.wording import suggest

__all__ = ["JobBuilder", "NewJob", "parse_time", "submit"]

OPTIONS = ("queue", *JobOptions.__annotations__)


class NewJob(NamedTuple):
    """A job that has been checked, but not written."""

    queue: str
    options: Options
    payload: bytes


class JobBuilder:
    """Makes the jobs of one task. Whatever is wrong raises `InvalidInput`.

    `options` are a job's own and `queue`. Durations are seconds, times are ISO 8601 with a zone,
    and None is the same as leaving one out. With an `app`, the task must be one of its own, the
    arguments must fit it, and its options apply.
    """

    def __init__(
        self, task: str, options: Mapping[str, Any] | None = None, app: App | None = None
    ) -> None:
        self._name = validation.text("a task's name", task)
        given = _read_options(options or {})
        self._task = _task_of(app, task, given.get("queue")) if app else None
        if self._task:
            self._name = self._task.name
            self._enqueuer = self._task.using(**given)
            return
        self._queue = validation.queue_name(given.pop("queue", "default"))
        checked = validation.job_options(cast(JobOptions, {"keep": KEEP, **given}))
        # A key is the task's own, as it is when Python enqueues.
        self._options = checked._replace(unique=checked.unique and f"{task} {checked.unique}")

    def make(self, args: Any = None, kwargs: Any = None) -> NewJob:
        """`args` is a JSON array and `kwargs` an object."""
        args, kwargs = [] if args is None else args, {} if kwargs is None else kwargs
        if not isinstance(args, list) or not isinstance(kwargs, dict):
            raise InvalidArguments("args must be a JSON array, and kwargs a JSON object")
        payload = _payload(self._name, args, kwargs)
        if self._task is None:
            return NewJob(self._queue, self._options, payload)
        try:
            args, kwargs = convert_arguments(self._task, args, kwargs)
        except (TypeError, ValueError) as error:
            raise InvalidArguments(f"{self._name}: {error}") from None
        call = self._enqueuer.prepare(*args, **kwargs)
        return NewJob(call.queue, call.options, payload)


def submit(
    bus: Bus,
    jobs: Sequence[NewJob],
    on_written: Callable[[], object] = lambda: None,
    wait: float | None = None,
) -> list[Receipt]:
    """Write jobs in turn, calling `on_written` for each. It may raise `PartialEnqueue`.

    Each waits for room in a full queue for up to `wait`.
    """

    def receipt(id: str, admission: Admission) -> Receipt:
        on_written()
        return Receipt(id, admission)

    receipts: list[Receipt] = []
    for queue, run in groupby(jobs, attrgetter("queue")):
        _, options, payloads = zip(*run, strict=True)
        admit = bus.queue(queue).admit
        block(admit(BLOCKING, options, payloads, receipts, partial(map, receipt), wait))
    return receipts


def _task_of(app: App, name: str, queue: str | None) -> Task[Any, Any, Any]:
    if remote := app.remotes.find(name, queue):
        return remote
    if len(found := tasks_named(app.tasks, name, queue)) == 1:
        return found[0]
    names = dict.fromkeys([*app.tasks, *sorted(app.remotes.names)])
    near = [known for known in names if known.endswith(f".{name}")]
    hint = suggest(near or difflib.get_close_matches(name, names))
    raise InvalidInput(f"the app has no task {validation.shown(name)}{hint}")


def _read_options(options: Mapping[str, Any]) -> dict[str, Any]:
    given = {name: value for name, value in options.items() if value is not None}
    for name, value in given.items():
        if name not in OPTIONS:
            raise InvalidInput(f"{validation.shown(name)} is not an option: {', '.join(OPTIONS)}")
        if name in ("at", "expires") and isinstance(value, str):
            given[name] = parse_time(name, value)
    return given


def parse_time(name: str, text: str) -> datetime:
    with contextlib.suppress(ValueError):
        if (time := datetime.fromisoformat(text)).tzinfo is not None:
            return time
    raise InvalidInput(
        f"{name} must be a time with a zone, as in 2030-01-31T09:00Z, not {validation.shown(text)}"
    )


def _payload(task: str, args: list[Any], kwargs: dict[str, Any]) -> bytes:
    try:
        payload = envelope.as_json(task, args, kwargs)
        if payload.count(b"[") + payload.count(b"{") > MAX_DEPTH:
            for value in (*args, *kwargs.values()):
                PreviewCodec().encode(value)  # Which refuses what nests too deeply.
    except (Unencodable, RecursionError):
        raise InvalidArguments(f"the arguments nest deeper than {MAX_DEPTH} levels") from None
    except (TypeError, ValueError) as error:
        raise InvalidArguments(f"the arguments are not plain JSON: {error}") from None
    return validation.body("the payload", payload)
