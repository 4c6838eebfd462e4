"""A job's unique key, group and cost, derived from its arguments. Equal ones give equal keys."""

from __future__ import annotations

import contextlib
import dataclasses
import enum
import hashlib
import itertools
import re
from collections import Counter, OrderedDict, defaultdict
from collections.abc import Callable, Iterable
from datetime import UTC, datetime, time
from decimal import MAX_EMAX, MAX_PREC, MIN_EMIN, Context, Decimal
from fractions import Fraction
from functools import lru_cache, partial
from inspect import BoundArguments, Parameter
from types import FunctionType
from typing import Any
from uuid import UUID

from echomq.errors import InvalidArguments, InvalidInput
from echomq.tasks.codec import Classless, Shown, renamed
from echomq.tasks.codec.hints import is_pydantic
from echomq.tasks.codec.values import Unencodable, from_numpy, is_secret
from echomq.tasks.naming import names_of
from echomq.tasks.signatures import BY_KEYWORD, Parameters, parameters_of

Encode = Callable[[Any], bytes]
Deriver = Callable[[tuple[Any, ...], dict[str, Any]], Any]

_EXACT = Context(MAX_PREC, Emax=MAX_EMAX, Emin=MIN_EMIN)
_AS_THEY_ARE = frozenset({str, int, bool, bytes, type(None)})
_ARRIVE_AS_SENT = frozenset({int, float, Decimal, UUID, datetime})
_EQUAL_KINDS: dict[type, type] = {frozenset: set, defaultdict: dict, Counter: dict}
_ADDRESS = re.compile(r" at 0x[0-9a-fA-F]+")
_MAX_SHAPES = 256
_CLASSLESS = Classless()
_HASH = hashlib.blake2b(digest_size=16)  # A copy costs less than a new one.


def deriver(option: str, given: Any, parameters: Parameters) -> Deriver:
    """How to get an option from a call's arguments, with a function that the user has `given`."""
    signature, known = parameters_of(given).signature, parameters.names()
    takes, own = signature.parameters.values(), parameters.signature
    is_variadic = any(p.kind in (p.VAR_POSITIONAL, p.VAR_KEYWORD) for p in takes)
    if signature.parameters.keys() <= {*known} and not is_variadic:
        return _by_name(option, given, [*signature.parameters], parameters)
    kinds = {p.kind for p in own.parameters.values()}
    if kinds <= {Parameter.POSITIONAL_OR_KEYWORD, Parameter.KEYWORD_ONLY} and not parameters.guess:
        placeholders = own.bind(**dict.fromkeys(known))  # For other kinds, only a call can tell.
        try:
            signature.bind(*placeholders.args, **placeholders.kwargs)
        except TypeError:
            # One with a default need not be the task's, as in `lambda user, shards=8: ...`.
            names = [p.name for p in takes if p.name in known or p.default is p.empty]
            if {*names} <= {*known} and not is_variadic:
                return _by_name(option, given, names, parameters)
            raise InvalidInput(
                f"the function for {option} must take some of the task's parameters by name, "
                f"or all of them: {', '.join(known)}"
            ) from None

    def call(given: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        bound = parameters.readings(args, kwargs)[-1]
        bound.apply_defaults()
        return given(*bound.args, **bound.kwargs)

    return _by_shape(call, given, parameters)


def _by_name(option: str, given: Any, names: list[str], parameters: Parameters) -> Deriver:
    takes = parameters_of(given).signature.parameters
    positional = [name for name in names if takes[name].kind is takes[name].POSITIONAL_ONLY]
    keywords = names[len(positional) :]

    def guessed(own: dict[str, Any], args: Any, kwargs: Any) -> dict[str, Any]:
        readings = (own | _with_defaults(bound) for bound in parameters.readings(args, kwargs))
        found = [reading for reading in readings if reading.keys() >= {*names}]
        if len({tuple(id(reading[name]) for name in names) for reading in found}) != 1:
            raise InvalidArguments(
                f"the function for {option} takes {', '.join(names)}, but {BY_KEYWORD}"
            )
        return found[0]

    def call(given: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        own = _with_defaults(parameters.signature.bind(*args, **kwargs))
        values = guessed(own, args, kwargs) if parameters.guess else own
        return given(*map(values.get, positional), **{name: values[name] for name in keywords})

    kinds = (each.kind for each in parameters.signature.parameters.values() if each.name in names)
    if {*kinds} & {Parameter.VAR_POSITIONAL, Parameter.VAR_KEYWORD}:
        return partial(call, given)
    return _by_shape(call, given, parameters)


class _Position(int):
    """Stands for an argument: its place among the positional ones and then the keywords."""


def _by_shape(call: Callable[..., Any], given: Any, parameters: Parameters) -> Deriver:
    """Does what `call(given, args, kwargs)` does, but binds only once for each shape of call."""
    if parameters.guess:
        return partial(call, given)
    callers: dict[Any, Callable[..., Any]] = {}

    def derive(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        shape = (len(args), *kwargs) if kwargs else len(args)
        if (caller := callers.get(shape)) is None:
            if len(callers) >= _MAX_SHAPES:
                return call(given, args, kwargs)
            places = [*map(_Position, range(len(args) + len(kwargs)))]
            named = dict(zip(kwargs, places[len(args) :], strict=True))
            passed = call(lambda *args, **kwargs: (args, kwargs), places[: len(args)], named)
            caller = callers[shape] = _caller(given, len(places), *passed)
        return caller(*args, *kwargs.values()) if kwargs else caller(*args)

    return derive


def _caller(given: Any, count: int, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """A function of `count` values, which calls `given` with each in place of its `_Position`."""
    sources = [*args, *kwargs.values()]
    defaults = tuple(source for source in sources if type(source) is not _Position)
    spare = itertools.count(count)
    places = [int(source) if type(source) is _Position else next(spare) for source in sources]
    code = given.__code__ if type(given) is FunctionType else None
    if code and len(args) >= code.co_posonlyargcount:
        following = code.co_varnames[len(args) : code.co_argcount]
        if following[: len(kwargs)] == tuple(kwargs):
            kwargs = {}  # They can go by position, which is faster.
    if not kwargs and not defaults and places == [*range(count)]:
        return given
    if not kwargs and not defaults and len(places) == 1:
        [place] = places
        return lambda *values: given(values[place])

    def caller(*values: Any) -> Any:
        picked = [*map((values + defaults).__getitem__, places)]
        if not kwargs:
            return given(*picked)
        return given(*picked[: len(args)], **dict(zip(kwargs, picked[len(args) :], strict=True)))

    return caller


def _with_defaults(bound: BoundArguments) -> dict[str, Any]:
    bound.apply_defaults()
    return bound.arguments


def key_of_arguments(parameters: Parameters, encode: Encode) -> Deriver:
    """The key for `unique=True`."""
    own = parameters.signature.parameters
    is_simple = all(each.kind is each.POSITIONAL_OR_KEYWORD for each in own.values())
    positional = [*own] if is_simple and not parameters.guess else []

    def derive(args: tuple[Any, ...], kwargs: dict[str, Any]) -> str:
        if len(args) == len(positional) and positional and not kwargs:
            return fingerprint(dict(zip(positional, args, strict=True)), encode)
        bound = parameters.readings(args, kwargs)[0]  # If it is wrong, no other call has it.
        given = {*bound.arguments}
        arguments = _with_defaults(bound)
        with contextlib.suppress(Unencodable):
            return fingerprint(arguments, encode)
        for name in arguments.keys() - given:
            try:
                fingerprint(arguments[name], encode)
            except Unencodable:  # No caller can send this default, so its absence stands for it.
                del arguments[name]
        return fingerprint(arguments, encode)

    return derive


def fingerprint(value: Any, encode: Encode) -> str:
    """The same for equal values in every process. Keys in the store depend on each byte of it."""

    def pairs(items: dict[Any, Any]) -> list[bytes]:
        return [
            _digest("tuple", (_of_name(k) if _is_name(k) else canonical(k), canonical(v)))
            for k, v in items.items()
        ]

    def canonical(item: Any) -> bytes:
        if type(item) in _AS_THEY_ARE:
            return _digest(type(item).__name__, (encode(item),))
        if type(item) is dict:
            return _digest("dict", sorted(pairs(item)))
        if type(item) is list:
            return _digest("list", map(canonical, item))
        item = _simplest(item)
        kind = _EQUAL_KINDS.get(type(item), type(item)).__name__
        if type(item) in _ARRIVE_AS_SENT:
            return _digest(kind, (encode(item),))
        if isinstance(item, dict):
            found = pairs(item)
            return _digest(kind, found if isinstance(item, OrderedDict) else sorted(found))
        if isinstance(item, set | frozenset):
            return _digest(kind, sorted(map(canonical, item)))
        if isinstance(item, list | tuple):
            return _digest(kind, map(canonical, item))
        if isinstance(item, Shown):
            return _digest(item.name, map(canonical, item.parts))
        if (fields := _compared_fields(item)) is not None:
            with contextlib.suppress(Unencodable):  # It may be registered with its own encoding.
                return _digest(kind, [canonical(fields)])
        packed = encode(item)
        arrives = _CLASSLESS.decode(packed)
        if not isinstance(arrives, Shown):
            return _digest(kind, [packed]) if type(arrives) is type(item) else canonical(arrives)
        if isinstance(item, enum.Enum) or _has_one_form(arrives.parts[0]):
            return _digest(kind, [renamed(packed, names_of(type(item)).short)])
        return canonical(arrives)

    return canonical(value).hex()


def _digest(kind: str, parts: Iterable[bytes]) -> bytes:
    digest = _HASH.copy()
    digest.update(kind.encode() + b":" + b"".join(parts))
    return digest.digest()


def _is_name(key: Any) -> bool:
    return type(key) is str and len(key) <= 32


@lru_cache(maxsize=4096)
def _of_name(name: str) -> bytes:
    """The names of parameters and fields come again in every call."""
    return _digest("str", [_CLASSLESS.encode(name)])


def _has_one_form(value: Any) -> bool:
    if type(value) in (list, tuple):
        return all(map(_has_one_form, value))
    return not isinstance(value, dict | set | frozenset | Shown) and _simplest(value) is value


def _compared_fields(item: Any) -> dict[str, Any] | None:
    if dataclasses.is_dataclass(item):
        fields = dataclasses.fields(item)
        return {field.name: getattr(item, field.name, None) for field in fields if field.compare}
    if is_pydantic(type(item)):
        own = {name: getattr(item, name, None) for name in type(item).model_fields}
        return own | (item.model_extra or {}) | (item.__pydantic_private__ or {})
    return None


def _simplest(value: Any) -> Any:
    """The one value that stands for all those that are equal to this one."""
    value = from_numpy(value)
    kind = type(value)
    if kind is complex and not value.imag:
        return _simplest(value.real)
    if kind is float:
        return int(value) if value.is_integer() else value
    if kind is Fraction or (kind is Decimal and value.is_finite()):
        with contextlib.suppress(OverflowError):
            if (kind is Fraction or value.adjusted() < 400) and value == int(value):
                return int(value)
            if kind.from_float(float(value)) == value:
                return float(value)
        return value.normalize(_EXACT) if kind is Decimal else value
    if kind is datetime and value.utcoffset() is not None:
        with contextlib.suppress(OverflowError):
            return value.astimezone(UTC)
    if kind in (datetime, time) and value.fold:
        return value.replace(fold=0)
    return bytes(value) if kind is bytearray else value


def key_text(value: Any, encode: Encode, *, simplify: bool) -> str:
    """`str(value)`, with nothing in it that differs between processes.

    A group's name is read by people, so only a unique key is asked to `simplify` 1.0 to 1.
    """
    if isinstance(value, str) or type(value) is int or type(value) is UUID:
        return str(value)

    def text(item: Any, show: Callable[[Any], str] = repr) -> str:
        item = _simplest(item) if simplify else from_numpy(item)
        if type(item) in _AS_THEY_ARE:
            return show(item)
        if type(item) is dict:
            return "{" + ", ".join(sorted(f"{text(k)}: {text(v)}" for k, v in item.items())) + "}"
        if type(item) in (set, frozenset):
            return "{" + ", ".join(sorted(map(text, item))) + "}"
        if type(item) is list:
            return f"[{', '.join(map(text, item))}]"
        if type(item) is tuple:
            return f"({', '.join(map(text, item))}{',' * (len(item) == 1)})"
        shown = show(item)
        # An address, a masked secret or the order of a set would not tell values apart.
        if _ADDRESS.search(shown) or is_secret(type(item)) or "{" in shown or "*" * 10 in shown:
            try:
                return fingerprint(item, encode)
            except Unencodable:
                if _ADDRESS.search(shown) or is_secret(type(item)):
                    raise Unencodable(
                        f"the text of a {type(item).__name__} does not identify it: "
                        "return a string or a number, such as its id"
                    ) from None
        return shown

    return text(value, str)
