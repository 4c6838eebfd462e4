"""Turning plain JSON arguments into the types that a task's hints name."""

from __future__ import annotations

import typing
from inspect import BoundArguments, Parameter
from pathlib import PurePath
from typing import Any, cast

import msgspec

from echomq.tasks.codec.hints import advice_on, is_pydantic, unresolved_in
from echomq.tasks.codec.values import is_secret, validated
from echomq.tasks.signatures import BY_KEYWORD
from echomq.tasks.task import Task


def convert_arguments(
    task: Task[Any, Any, Any], args: list[Any], kwargs: dict[str, Any]
) -> tuple[list[Any], dict[str, Any]]:
    """Each argument stays positional or a keyword, as it came: a decorator may tell them apart."""
    found, errors = [], []
    for bound in task.parameters.readings(args, kwargs):
        try:
            found.append(_converted(task, bound, len(args), kwargs))
        except ValueError as error:
            errors.append(error)
    if not found:
        raise errors[-1]
    if len(found) > 1 and len({*map(repr, found)}) > 1:
        raise ValueError(BY_KEYWORD)
    return found[0]


def _converted(
    task: Task[Any, Any, Any], bound: BoundArguments, count: int, keywords: dict[str, Any]
) -> tuple[list[Any], dict[str, Any]]:
    args: list[Any] = []
    kwargs: dict[str, Any] = {}
    hints = task.parameter_hints
    for name, value in bound.arguments.items():
        kind, hint = bound.signature.parameters[name].kind, hints.get(name, Any)
        if kind is Parameter.VAR_POSITIONAL:
            args += [_convert(task, name, item, hint) for item in value]
        elif kind is Parameter.VAR_KEYWORD and typing.get_origin(hint) is typing.Unpack:
            kwargs |= _convert(task, name, value, *typing.get_args(hint))
        elif kind is Parameter.VAR_KEYWORD:
            kwargs |= {key: _convert(task, key, item, hint) for key, item in value.items()}
        elif len(args) < count:
            args.append(_convert(task, name, value, hint))
        else:
            kwargs[name] = _convert(task, name, value, hint)
    return args, {name: kwargs[name] for name in keywords}


def _convert(task: Task[Any, Any, Any], name: str, value: Any, hint: Any) -> Any:
    def revive(kind: Any, value: Any) -> Any:
        if registered := task.app.registered.get(kind):
            return registered.join(value)
        if not isinstance(kind, type):
            return value  # msgspec checks that it is an instance, as a list is of `Iterable[int]`.
        if is_pydantic(kind):
            return validated(kind.model_validate, value)  # type: ignore[attr-defined]
        is_text = isinstance(value, str) and task.codec.conversion(kind)  # A URL or an address.
        if (
            is_text
            or is_secret(kind)
            or issubclass(kind, PurePath | str | int | float | dict | list)
        ):
            return cast(Any, kind)(value)
        return value

    try:
        return msgspec.convert(value, hint, str_keys=True, dec_hook=revive)
    except (msgspec.ValidationError, TypeError, NameError) as error:
        missing = unresolved_in([hint])
        raise ValueError(f"argument {name!r}: {advice_on(missing) if missing else error}") from None
