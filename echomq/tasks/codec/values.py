"""Each type that msgpack lacks, as plain parts and back: standard types, then users' classes.

A standard type's number is its msgpack extension code. The numbers are stored, so they never
change. An instance is rebuilt without running its `__init__` or validators a second time.
"""

from __future__ import annotations

import contextlib
import copy
import dataclasses
import enum
import functools
import ipaddress
import operator
import re
import sys
from collections import defaultdict, deque
from collections.abc import Callable
from datetime import UTC, date, datetime, time, timedelta, timezone, tzinfo
from decimal import Decimal
from fractions import Fraction
from pathlib import Path, PurePath, PurePosixPath, PureWindowsPath
from types import SimpleNamespace
from typing import Any, NamedTuple
from uuid import UUID, SafeUUID
from zoneinfo import ZoneInfo

import msgspec

from echomq.tasks.codec.hints import Unresolved, is_named_tuple, is_pydantic


class Unencodable(Exception):
    """The text says what the value is and what to do about it."""


class Unknown(ValueError):
    """A payload holds something that another version of the code may know."""


class Form(NamedTuple):
    code: int
    split: Callable[[Any], Any]
    join: Callable[[Any], Any]


def _split_zone(value: datetime | time) -> Any:
    zone = value.tzinfo
    if zone is None:
        return None
    if zone is UTC:
        return [0, None]
    if isinstance(zone, ZoneInfo) and zone.key:
        return zone.key
    try:
        offset, name = zone.utcoffset(None), zone.tzname(None)
    except (AttributeError, TypeError, NotImplementedError):  # It can speak only of a given time.
        offset = name = None
    if offset is None or offset != value.utcoffset():
        raise Unencodable(f"its zone is a {type(zone).__name__}; use zoneinfo.ZoneInfo")
    return [offset // timedelta.resolution, None if name == timezone(offset).tzname(None) else name]


def _join_zone(parts: Any) -> tzinfo | None:
    if not isinstance(parts, list):
        return None if parts is None else ZoneInfo(parts)
    if parts == [0, None]:
        return UTC
    offset, name = timedelta(microseconds=parts[0]), parts[1]
    return timezone(offset, name) if name else timezone(offset) if offset else UTC


def _split_time(value: time) -> list[Any]:
    return [value.replace(tzinfo=None).isoformat(), value.fold, _split_zone(value)]


def _join_time(parts: Any) -> time:
    return time.fromisoformat(parts[0]).replace(fold=parts[1], tzinfo=_join_zone(parts[2]))


# These two avoid `replace` and `isoformat`, which take several times as long for the same result.
def _split_datetime(value: datetime) -> list[Any]:
    naive = datetime.combine(value, value.time())
    return [msgspec.to_builtins(naive), value.fold, _split_zone(value)]


def _join_datetime(parts: Any) -> datetime:
    naive = datetime.fromisoformat(parts[0])
    value = datetime.combine(naive, naive.time(), _join_zone(parts[2]))
    return value if parts[1] == 0 else value.replace(fold=parts[1])


_set_attribute = object.__setattr__
_UNKNOWN_SAFETY = SafeUUID.unknown


def _join_uuid(raw: Any) -> UUID:
    if type(raw) is not bytes or len(raw) != 16:
        return UUID(bytes=raw)  # Which says what is wrong.
    value = object.__new__(UUID)
    _set_attribute(value, "int", int.from_bytes(raw))
    _set_attribute(value, "is_safe", _UNKNOWN_SAFETY)
    return value


# `int` and `str` are for those that msgpack cannot hold: past 64 bits, or with lone surrogates.
FORMS: dict[type, Form] = {
    tuple: Form(1, list, tuple),
    set: Form(2, list, set),
    frozenset: Form(3, list, frozenset),
    int: Form(4, hex, lambda digits: int(digits, 16)),
    str: Form(
        5,
        lambda text: text.encode(errors="surrogatepass"),
        lambda encoded: encoded.decode(errors="surrogatepass"),
    ),
    bytearray: Form(6, bytes, bytearray),
    Decimal: Form(7, str, Decimal),
    UUID: Form(8, lambda uuid: uuid.int.to_bytes(16), _join_uuid),
    datetime: Form(9, _split_datetime, _join_datetime),
    date: Form(10, date.isoformat, date.fromisoformat),
    time: Form(11, _split_time, _join_time),
    timedelta: Form(12, lambda t: [t.days, t.seconds, t.microseconds], lambda p: timedelta(*p)),
    type(Path()): Form(13, str, Path),
    PurePosixPath: Form(14, str, PurePosixPath),
    PureWindowsPath: Form(15, str, PureWindowsPath),
    complex: Form(16, lambda number: [number.real, number.imag], lambda parts: complex(*parts)),
    range: Form(17, lambda span: [span.start, span.stop, span.step], lambda parts: range(*parts)),
}
JOINS = {form.code: form.join for form in FORMS.values()}


def from_numpy(value: Any) -> Any:
    """One of numpy's scalars as the equal value of Python's. Anything else stays as it is."""
    numpy = sys.modules.get("numpy")
    if numpy is None or not isinstance(value, numpy.generic):
        return value
    kind, plain = value.dtype.kind, value.item()
    if kind in "mM":
        if isinstance(plain, int) and numpy.datetime_data(value.dtype)[0].endswith("s"):
            micros = value.astype(f"{kind}8[us]")
            plain = micros.item() if micros == value else None
        is_exact = isinstance(plain, date | timedelta)
    elif kind in "fc":
        plain = float(value) if kind == "f" else complex(value)
        is_exact = plain == value or plain != plain
    else:
        is_exact = kind != "V"
    if not is_exact:
        raise Unencodable(
            f"no value of Python's own is equal to this numpy.{type(value).__name__}: "
            "round it, or send it as text"
        )
    return plain


SECRET = "@secret"  # The key that a secret's value is under, so that viewers can hide it.

_BASES: dict[type, Callable[[Any], Any]] = {
    str: str.__str__,
    int: int.__int__,
    dict: lambda value: dict(value.items()),
    list: list,
}
# A subclass of one of these travels as itself or not at all.
_OTHER_BASES: dict[type, Callable[[Any], Any]] = {
    float: float.__float__,
    bytes: lambda value: bytes(memoryview(value)),
    tuple: tuple,
    set: set,
    frozenset: frozenset,
    Decimal: Decimal,
    UUID: UUID.__str__,
    PurePath: PurePath.__str__,
    ZoneInfo: lambda zone: zone.key,
    **dict.fromkeys([ipaddress.IPv4Address, ipaddress.IPv6Address], str),
    **dict.fromkeys([ipaddress.IPv4Network, ipaddress.IPv6Network], str),
}
_FACTORIES = {repr(kind): kind for kind in (None, list, set, dict, int, float, str, bool, deque)}


class Conversion(NamedTuple):
    split: Callable[[Any], Any]
    join: Callable[[Any], Any]
    prefers_json: bool = False  # A pydantic model that holds one travels as its JSON, if it can.
    is_model: bool = False


def as_base(value: Any, bases: dict[type, Callable[[Any], Any]] = _BASES) -> Any:
    """A subclass of str, int, dict or list as that base; None for anything else."""
    return next((plain(value) for base, plain in bases.items() if isinstance(value, base)), None)


def is_secret(cls: type) -> bool:
    """Whether it is `SecretStr`, or another of pydantic's classes that hide their value."""
    pydantic = sys.modules.get("pydantic")
    names = ("Secret", "SecretStr", "SecretBytes")
    return issubclass(cls, tuple(getattr(pydantic, name, ()) for name in names))


def _is_url(cls: type) -> bool:
    return "pydantic" in sys.modules and hasattr(cls, "unicode_string")


def _split_defaultdict(value: Any) -> list[Any]:
    if _FACTORIES.get(factory := repr(value.default_factory)) is not value.default_factory:
        raise Unencodable("a defaultdict's factory is code, which cannot be sent: pass a dict")
    return [factory, dict(value)]


_STANDARD: dict[type, Conversion] = {
    deque: Conversion(lambda items: [[*items], items.maxlen], lambda parts: deque(*parts), True),
    defaultdict: Conversion(
        _split_defaultdict, lambda p: defaultdict(_FACTORIES[p[0]], p[1]), True
    ),
    Fraction: Conversion(Fraction.as_integer_ratio, lambda pair: Fraction(*pair), True),
    re.Pattern: Conversion(lambda p: [p.pattern, p.flags], lambda parts: re.compile(*parts), True),
    SimpleNamespace: Conversion(vars, lambda attributes: SimpleNamespace(**attributes), True),
}


@functools.lru_cache(maxsize=4096)
def conversion_of(cls: Any) -> Conversion | None:
    """None for a class whose contents are not declared anywhere."""
    if isinstance(cls, Unresolved):
        return None
    if issubclass(cls, enum.Enum):
        return _enum(cls)
    if is_pydantic(cls):
        return Conversion(_split_model, functools.partial(_join_model, cls), is_model=True)
    if dataclasses.is_dataclass(cls):
        return _record(
            cls, {field.name: _dataclass_default(field) for field in dataclasses.fields(cls)}
        )
    if is_named_tuple(cls):
        return Conversion(cls._asdict, functools.partial(_join_named_tuple, cls))
    if cls in _STANDARD:
        return _STANDARD[cls]
    if issubclass(cls, tuple(_BASES)):
        return Conversion(_split_subclass, cls)
    if hasattr(cls, "__attrs_attrs__"):
        split, join, *_ = _record(cls, {f.name: _attrs_default(f) for f in cls.__attrs_attrs__})
        # A copy goes through attrs' own hooks, which set up the cache of a hash.
        return Conversion(split, lambda attributes: copy.copy(join(attributes)))
    if issubclass(cls, msgspec.Struct):
        return Conversion(_split_struct, functools.partial(_join_struct, cls))
    if is_secret(cls):
        return Conversion(lambda s: {SECRET: s.get_secret_value()}, lambda p: cls(p[SECRET]))
    if _is_url(cls):
        return Conversion(str, cls, True)
    return Conversion(_split_subclass, cls, True) if issubclass(cls, tuple(_OTHER_BASES)) else None


def _enum(cls: type[enum.Enum]) -> Conversion:
    found: dict[str | int, enum.Enum] = {}  # Calling the class takes several times as long.

    def join(value: Any) -> Any:
        is_simple = type(value) is str or type(value) is int
        if is_simple and value in found:
            return found[value]
        try:
            member = cls(value)
        except ValueError as error:
            raise Unknown(str(error)) from None
        if is_simple and member.value == value and member.name in cls.__members__:
            found[value] = member
        return member

    return Conversion(operator.attrgetter("value"), join)


def _split_subclass(value: Any) -> Any:
    base = as_base(value, _BASES | _OTHER_BASES)
    with contextlib.suppress(Exception):
        if type(value)(base) == value:
            return base
    raise Unencodable(
        f"a {type(value).__name__} cannot be made again from its contents: "
        "give app.register a way to encode and decode it"
    )


_Default = Callable[[Any], Any] | None  # Makes a field's default, given the instance.


def _dataclass_default(field: dataclasses.Field[Any]) -> _Default:
    if (factory := field.default_factory) is not dataclasses.MISSING:
        return lambda _: factory()
    return None if field.default is dataclasses.MISSING else lambda _: field.default


def _attrs_default(field: Any) -> _Default:
    attr, default = sys.modules["attr"], field.default
    if isinstance(default, attr.Factory):
        return default.factory if default.takes_self else lambda _: default.factory()
    return None if default is attr.NOTHING else lambda _: default


def _record(cls: Any, fields: dict[str, _Default]) -> Conversion:
    """For a dataclass or an attrs class."""
    extends_builtin = issubclass(cls, (*_BASES, tuple, set, frozenset, float, bytes, BaseException))
    names = frozenset(fields)
    usual = {name for name in fields if not name.startswith("__")}
    assign: Any = setattr if cls.__setattr__ is _set_attribute else _set_attribute

    def split(value: Any) -> dict[str, Any]:
        if extends_builtin:
            raise Unencodable(f"a {cls.__name__} has fields, but also extends a built-in type")
        attributes = {}
        try:
            for name in fields:
                attributes[name] = getattr(value, name)
        except AttributeError as error:
            raise Unencodable(f"a {cls.__name__} has a field that is not set: {error}") from None
        if not names.issuperset(own := getattr(value, "__dict__", attributes)):
            for name, extra in own.items():
                if not (name in attributes or hasattr(cls, name) or name == "__orig_class__"):
                    attributes[name] = extra
        return attributes

    def join(attributes: dict[str, Any]) -> Any:
        value = object.__new__(cls)
        found = 0
        for name, attribute in attributes.items():
            if name in usual:
                found += 1
            elif name.startswith("__"):
                continue
            try:  # noqa: SIM105  # `suppress` would take longer than all the rest.
                assign(value, name, attribute)
            except AttributeError:  # A slot that was removed since.
                pass
        if found < len(fields):
            for name, default in fields.items():
                if name not in attributes:  # It was added after the job was enqueued.
                    if default is None:
                        raise _stored_without(cls, name)
                    assign(value, name, default(value))
        return value

    return Conversion(split, join)


def _split_struct(value: Any) -> dict[str, Any]:
    fields = msgspec.structs.asdict(value)
    fields = {name: field for name, field in fields.items() if field is not msgspec.UNSET}
    if hasattr(value, "__post_init__"):  # No struct can be made without running it.
        with contextlib.suppress(Exception):
            if type(value)(**copy.deepcopy(fields)) == value:
                return fields
        raise Unencodable(
            f"a {type(value).__name__} would be changed by running its __post_init__ again: "
            "give app.register a way to encode and decode it"
        )
    return fields


def _join_struct(cls: Any, stored: dict[str, Any]) -> Any:
    return cls(**{name: stored[name] for name in cls.__struct_fields__ if name in stored})


def _stored_without(cls: type, field: str) -> ValueError:
    return ValueError(f"{cls.__name__} was stored without its field {field!r}")


def _join_named_tuple(cls: Any, stored: dict[str, Any]) -> Any:
    fields = {**cls._field_defaults, **stored}
    try:
        return tuple.__new__(cls, [fields[name] for name in cls._fields])
    except KeyError as error:
        raise _stored_without(cls, error.args[0]) from None


def _split_model(model: Any) -> list[Any]:
    fields = {name: getattr(model, name) for name in type(model).model_fields}
    return [fields, [*model.model_fields_set], model.model_extra, model.__pydantic_private__]


def model_as_json(model: Any) -> str | None:
    """For a model with fields of pydantic's own types, if that form brings it back equal."""
    with contextlib.suppress(Exception):
        text: str = model.model_dump_json(round_trip=True, by_alias=True)
        if type(model).model_validate_json(text) == model:
            return text
    return None


def validated(validate: Callable[[Any], Any], value: Any) -> Any:
    """Run one of pydantic's validators. Its own error would quote the value, secrets and all."""
    try:
        return validate(value)
    except sys.modules["pydantic"].ValidationError as error:
        faults = (
            f"{'.'.join(map(str, (error.title, *e['loc'])))}: {e['msg']}" for e in error.errors()
        )
        raise ValueError("; ".join(faults)) from None


def _join_model(cls: Any, parts: Any) -> Any:
    if isinstance(parts, str):
        return validated(cls.model_validate_json, parts)
    fields, given, extra, private = parts
    declared = cls.model_fields
    if fields.keys() != declared.keys():
        for name, field in declared.items():
            if name not in fields and field.is_required():
                raise _stored_without(cls, name)
        fields = {name: value for name, value in fields.items() if name in declared}
    model = cls.model_construct(_fields_set=fields.keys() & given, **fields)
    vars(model).update(fields)  # `model_post_init` has run again, and may have changed them.
    if extra and model.model_extra is not None:
        model.model_extra.update(extra)
        model.model_fields_set.update(extra)
    if private and model.__pydantic_private__ is not None:
        model.__pydantic_private__.update(private)
    return model
