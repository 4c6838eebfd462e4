"""Turning plain JSON arguments into the types that a task's hints name."""

from __future__ import annotations

import inspect
from pathlib import PurePath
from typing import TYPE_CHECKING, Any

import msgspec

from echomq.tasks.hints import is_pydantic

if TYPE_CHECKING:
    from echomq.tasks.task import Task


def convert_arguments(
    task: Task[Any, Any, Any], args: list[Any], kwargs: dict[str, Any]
) -> tuple[list[Any], dict[str, Any]]:
    def revive(kind: Any, value: Any) -> Any:
        if registered := task.app.registered.get(kind):
            return registered.join(value)
        if isinstance(kind, type) and is_pydantic(kind):
            return kind.model_validate(value)  # type: ignore[attr-defined]
        if isinstance(kind, type) and issubclass(kind, PurePath | str | int | dict | list):
            return kind(value)
        return value  # msgspec checks that it is an instance, as a list is of `Iterable[int]`.

    bound = task.signature.bind(*args, **kwargs)
    for name, hint in task.parameter_hints.items():
        if name in bound.arguments:
            kind: Any = task.signature.parameters[name].kind
            wanted: Any = {
                inspect.Parameter.VAR_POSITIONAL: tuple[hint, ...],  # type: ignore[valid-type]
                inspect.Parameter.VAR_KEYWORD: dict[str, hint],  # type: ignore[valid-type]
            }.get(kind, hint)
            try:
                bound.arguments[name] = msgspec.convert(
                    bound.arguments[name], wanted, str_keys=True, dec_hook=revive
                )
            except msgspec.ValidationError as error:
                raise ValueError(f"argument {name!r}: {error}") from None
    return [*bound.args], bound.kwargs
