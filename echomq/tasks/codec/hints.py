"""Type hints, and the classes that they name. Only those are ever rebuilt from a payload."""

from __future__ import annotations

import collections.abc
import contextlib
import dataclasses
import enum
import inspect
import re
import sys
import types
import typing
from collections.abc import Iterable, Iterator
from typing import Any

import msgspec

# These are often imported only for type checkers, and can mean only one thing.
_WELL_KNOWN = {
    name: getattr(module, name)
    for module, names in (
        (collections.abc, "Callable Collection Iterable Mapping MutableMapping Sequence"),
        (typing, "Annotated Any Literal NotRequired Optional Required Union"),
    )
    for name in names.split()
}


class Unresolved(type):
    """Stands in a hint for a name that does not exist at run time, so that the rest still counts.

    Its instances are classes, which `typing` accepts anywhere.
    """

    arguments: tuple[Any, ...]

    def __getattr__(cls, name: str) -> Unresolved:
        if name.startswith("_"):
            raise AttributeError(name)
        return _unresolved(f"{cls.__name__}.{name}")

    def __getitem__(cls, arguments: Any) -> Unresolved:
        return _unresolved(cls.__name__, *(arguments if type(arguments) is tuple else [arguments]))


def _unresolved(name: str, *arguments: Any) -> Unresolved:
    return Unresolved(name, (), {"arguments": arguments})


def advice_on(names: Iterable[str]) -> str:
    """What to do about names that hints use, but that cannot be resolved."""
    return (
        f"its type hint names {' and '.join(sorted(names))}, which cannot be found at run time: "
        "define or import it at the top level of the module, outside `if TYPE_CHECKING:`"
    )


def is_pydantic(cls: type) -> bool:
    pydantic = sys.modules.get("pydantic")
    return pydantic is not None and issubclass(cls, pydantic.BaseModel)


def is_named_tuple(cls: type) -> bool:
    return issubclass(cls, tuple) and hasattr(cls, "_fields")


def hints_of(owner: Any) -> dict[str, Any]:
    """The hints of a plain function, or of a class's fields."""
    hints = {}
    for part in reversed(owner.__mro__) if isinstance(owner, type) else [inspect.unwrap(owner)]:
        scope = getattr(part, "__globals__", None) or _module_scope(part)
        local = _local_scope(part)
        for name, annotation in _annotations(part).items():
            hints[name] = _resolve(annotation, scope, local)
    return hints


def _annotations(owner: Any) -> dict[str, Any]:
    if sys.version_info >= (3, 14):
        import annotationlib

        return annotationlib.get_annotations(owner, format=annotationlib.Format.FORWARDREF)
    return inspect.get_annotations(owner)


def _module_scope(owner: Any) -> dict[str, Any]:
    return getattr(sys.modules.get(getattr(owner, "__module__", "")), "__dict__", {})


def _local_scope(owner: Any) -> dict[str, Any]:
    local = {owner.__name__: owner, **vars(owner)} if isinstance(owner, type) else {}
    local = {name: value for name, value in local.items() if isinstance(value, type)}
    local |= {k: v for k, v in closure_of(owner).items() if isinstance(v, type | types.ModuleType)}
    return local | {each.__name__: each for each in getattr(owner, "__type_params__", ())}


def closure_of(function: Any) -> dict[str, Any]:
    """The variables of enclosing functions that a function uses."""
    found = {}
    if type(function) is types.FunctionType:
        for name, cell in zip(
            function.__code__.co_freevars, function.__closure__ or (), strict=True
        ):
            with contextlib.suppress(ValueError):  # It is not set yet.
                found[name] = cell.cell_contents
    return found


def _resolve(annotation: Any, scope: dict[str, Any], local: dict[str, Any]) -> Any:
    holder, local = types.SimpleNamespace(__annotations__={"": annotation}), dict(local)
    while True:
        try:
            return typing.get_type_hints(holder, scope, local, include_extras=True)[""]
        except Exception as error:  # A hint is any expression.
            name = error.name if isinstance(error, NameError) else None
            if not name or name in local:
                break
            local[name] = _WELL_KNOWN.get(name) or _unresolved(name)
    text = getattr(annotation, "__forward_arg__", annotation)
    if not isinstance(text, str):
        return annotation
    # It is valid only for type checkers. Each name in it may still be a class.
    names = {*re.findall(r"[^\W\d][\w.]*", text)} - {text}
    return _unresolved(text, *(_resolve(name, scope, local) for name in sorted(names)))


def classes_in(hints: Iterable[Any]) -> list[type]:
    """The classes that hints name, directly or in fields. Some may be `Unresolved`."""
    found: list[type] = []
    seen: dict[int, Any] = {}  # The values keep their ids from being reused.
    left = collections.deque(hints)
    while left:
        hint = left.popleft()
        if id(hint) not in seen:
            seen[id(hint)] = hint
            if isinstance(hint, type) and typing.get_origin(hint) is None:
                found.append(hint)
            try:
                left += _inside(hint)
            except NameError as error:  # From an alias or a bound, which are evaluated lazily.
                found.append(_unresolved(error.name or str(hint)))
    return found


def unresolved_in(hints: Iterable[Any]) -> set[str]:
    return {cls.__name__ for cls in classes_in(hints) if isinstance(cls, Unresolved)}


def _inside(hint: Any) -> Iterator[Any]:
    origin, arguments = typing.get_origin(hint), typing.get_args(hint)
    if origin is typing.Literal:
        yield from (each if isinstance(each, Unresolved) else type(each) for each in arguments)
    elif origin:
        yield from arguments[:1] if origin is typing.Annotated else (origin, *arguments)
    elif isinstance(hint, Unresolved):
        yield from hint.arguments
    elif isinstance(hint, typing.ForwardRef):
        yield _unresolved(hint.__forward_arg__)
    elif isinstance(hint, type):
        yield from _fields(hint)
        for part in hint.__mro__:  # As in `class Route(list[Point])`.
            for base in vars(part).get("__orig_bases__", ()):
                yield from (_resolve(a, _module_scope(part), {}) for a in typing.get_args(base))
    else:
        yield from (_resolve(each, _module_scope(hint), {}) for each in _stands_for(hint))


def _stands_for(hint: Any) -> Iterable[Any]:
    if isinstance(hint, typing.TypeVar):
        return hint.__bound__, *hint.__constraints__
    if isinstance(hint, typing.NewType):
        return [hint.__supertype__]
    return [hint.__value__] if type(hint).__name__ == "TypeAliasType" else []


def _fields(cls: Any) -> Iterable[Any]:
    if is_pydantic(cls):
        private = [hints_of(cls).get(name) for name in cls.__private_attributes__]
        fields = (field.annotation for field in cls.model_fields.values())
        return [*(_resolve(field, _module_scope(cls), {}) for field in fields), *private]
    if issubclass(cls, enum.Enum):
        return [type(member.value) for member in cls]
    if hasattr(cls, "__attrs_attrs__"):
        return [*hints_of(cls).values(), *(field.type for field in cls.__attrs_attrs__)]
    is_record = dataclasses.is_dataclass(cls) or is_named_tuple(cls) or hasattr(cls, "__total__")
    return hints_of(cls).values() if is_record or issubclass(cls, msgspec.Struct) else ()
