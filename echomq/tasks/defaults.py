"""`App(task_defaults=...)`: options for every task, under each task's own."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from datetime import datetime
from inspect import Parameter
from typing import Any

from echomq.errors import InvalidInput
from echomq.queue import validation
from echomq.tasks.options import TaskOptions, check_names
from echomq.tasks.signatures import Parameters, is_async, parameters_of, wraps_async

WINDOWS = ("throttle", "debounce", "max_wait")  # They are one choice, and depend on `unique`.
_DERIVED = ("group", "cost", "unique", "tags")
_VARIADIC = (Parameter.VAR_POSITIONAL, Parameter.VAR_KEYWORD)


def checked(given: Any, declare: Callable[[Callable[..., Any], Any], object]) -> dict[str, Any]:
    """A copy of the defaults. `declare` makes a task, and so checks values as for any other."""

    async def anything(*args: Any, **kwargs: Any) -> None: ...

    if not isinstance(given, Mapping):
        raise InvalidInput(f"task_defaults is a dict of options, not {validation.shown(given)}")
    try:
        check_names(given, TaskOptions, "a task")
        if "name" in given:
            raise InvalidInput("each task has a name of its own")
        if isinstance(given.get("expires"), datetime):
            raise InvalidInput("expires must be a duration, not a fixed time")
        declare(anything, {**given, "name": "defaults"})
    except InvalidInput as error:
        raise type(error)(f"task_defaults: {error}") from None
    return dict(given)


def applicable(
    defaults: Mapping[str, Any], own: Mapping[str, Any], function: Any, parameters: Parameters
) -> dict[str, Any]:
    """The defaults that a task can take, given its function and its `own` options."""
    left_out = {
        name
        for name in _DERIVED
        if name not in own and callable(given := defaults.get(name)) and _lacks(parameters, given)
    }
    # With no key, a window would let one job through for the whole task.
    has_lost_key = "unique" in left_out or not own.get("unique", True)
    if has_lost_key or "throttle" in own or "debounce" in own:
        left_out.update(WINDOWS)
    if defaults.get("executor") == "async" and not (is_async(function) or wraps_async(function)):
        left_out.add("executor")
    return {name: value for name, value in defaults.items() if name not in left_out}


def _lacks(parameters: Parameters, function: Any) -> bool:
    """Whether the function needs an argument that the task does not have."""
    takes = parameters_of(function).signature.parameters.values()
    needed = {each.name for each in takes if each.default is each.empty}
    needed -= {each.name for each in takes if each.kind in _VARIADIC}
    return not needed.issubset(parameters.names())
