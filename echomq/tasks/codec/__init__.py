"""msgpack that keeps types: a value comes back equal and of its type, or is refused."""

from __future__ import annotations

import contextlib
import functools
import sys
from collections.abc import Awaitable, Callable, Iterable, Mapping
from itertools import chain
from typing import Any

import msgpack

from echomq.interrupts import is_interrupt
from echomq.tasks.codec.hints import Unresolved, advice_on, classes_in, is_pydantic, unresolved_in
from echomq.tasks.codec.values import (
    FORMS,
    JOINS,
    SECRET,
    Conversion,
    Unencodable,
    Unknown,
    as_base,
    conversion_of,
    from_numpy,
    model_as_json,
)
from echomq.tasks.naming import Names, names_of

MAX_DEPTH = 100
NONE = b"\xc0"
_INSTANCE = 64
_OUTPUT = 65

_SCALARS = frozenset({str, int, float, bool, bytes, type(None)})
PLAIN = _SCALARS | {list, dict}
_TOO_DEEP = f"it nests deeper than the limit of {MAX_DEPTH} levels, or contains itself"


class Placeholder:
    """Stands for a value that exists only later. It travels as a number."""

    __slots__ = ()


# Making a packer costs more than using one. Each is taken out while in use, so no thread or signal
# handler can write into another's buffer.
_packers: list[msgpack.Packer] = []


def pack(value: Any) -> bytes:
    try:
        packer = _packers.pop()
    except IndexError as error:
        if is_interrupt(error):
            raise
        packer = msgpack.Packer(strict_types=True)
    try:
        packed: bytes = packer.pack(value)
    except TypeError:  # It has emptied its buffer.
        _packers.append(packer)
        raise
    if len(packed) <= 1 << 20:  # Else let its buffer go.
        _packers.append(packer)
    return packed


def pack_plain(value: Any, parts: Iterable[Any]) -> bytes | None:
    """`value`, packed, if msgpack alone will bring all of its `parts` back as they are."""
    try:
        packed = pack(value)
    except (TypeError, ValueError, OverflowError, RecursionError) as error:
        if is_interrupt(error):
            raise
        return None
    return packed if _SCALARS.issuperset(map(type, parts)) or _is_plain([*parts]) else None


def _is_plain(level: list[Any]) -> bool:
    """A level at a time, so that the loops run in C."""
    for _ in range(MAX_DEPTH + 1):
        types = set(map(type, level))
        if types <= _SCALARS or not types <= PLAIN:
            return types <= _SCALARS
        lists = [item for item in level if type(item) is list] if list in types else []
        dicts = [item for item in level if type(item) is dict] if dict in types else []
        level = [*chain.from_iterable(chain(lists, dicts, map(dict.values, dicts)))]
    return False


def _extension(code: int, parts: Any) -> msgpack.ExtType:
    return msgpack.ExtType._make((code, pack(parts)))


def renamed(packed: bytes, name: str) -> bytes:
    """A packed instance, with another name for its class."""
    _, parts = msgpack.unpackb(msgpack.unpackb(packed).data, strict_map_key=False)
    return pack(_extension(_INSTANCE, [name, parts]))


class Codec:
    """Rebuilds only the classes that `hints` name and those that are `registered`.

    `hints_at` gives the hints of one place: an argument's position or keyword, or "return".
    """

    def __init__(
        self,
        hints: Callable[[], Iterable[Any]],
        registered: Mapping[type, Conversion | None],
        hints_at: Callable[[Any], Iterable[Any]] = lambda _: (),
    ) -> None:
        self._hints, self.registered, self._hints_at = hints, registered, hints_at
        self._names: dict[type, Names] = {}
        self._classes: dict[str, type] = {}  # By the names that payloads have used.
        self._sent_as: dict[type, str] = {}
        self._unnamed: set[tuple[type, Any]] = set()  # Classes, and where they go as their base.
        self._hook = functools.partial(self._revive, None, 1)

    def _learn(self) -> list[type]:
        """Hints are read only once a value needs them, by when their names can be resolved."""
        classes = classes_in([*self._hints(), *self.registered])
        self._names = {cls: names_of(cls) for cls in classes if self.conversion(cls)}
        return classes

    def conversion(self, cls: type) -> Conversion | None:
        return self.registered.get(cls) or conversion_of(cls)

    def encode(self, value: Any) -> bytes:
        if type(value) in _SCALARS and _fits(value):
            return pack(value)
        return pack_plain(value, (value,)) or pack(self.lower(value))

    def lower(
        self, value: Any, number: Callable[[Any], int] | None = None, place: Any = "return"
    ) -> Any:
        """The value as what msgpack packs. `number` gives each placeholder its own."""
        return _Lowering(self, number, place).lower(value, 0)

    def name_for(self, value: Any, place: Any) -> str | None:
        """The name that an instance's class is sent by, or None if it is sent as its base."""
        kind = type(value)
        if kind in self._sent_as:
            return self._sent_as[kind]
        if (kind, place) in self._unnamed and kind not in self.registered:
            return None
        classes = self._learn()
        if names := self._names.get(kind):
            if len(self._called(names.full)) > 1:
                raise Unencodable(f"two classes are named {names.full}: rename one")
            return self._sent_as.setdefault(kind, names.full)
        missing = self._missing(kind, classes, place)
        if missing or as_base(value) is None:
            advice = (
                f"{advice_on(missing)}, or pass it to app.register"
                if missing
                else self._advice(value, classes)
            )
            raise Unencodable(f"a {kind.__qualname__} cannot be sent: {advice}")
        if len(self._unnamed) < 1024:
            self._unnamed.add((kind, place))
        return None

    def _missing(self, kind: type, classes: list[type], place: Any) -> set[str]:
        """The names in hints that cannot be resolved, and that may mean this class."""
        if not self.conversion(kind):
            return set()
        missing = {cls.__name__ for cls in classes if isinstance(cls, Unresolved)}
        same = {name for name in missing if kind.__name__ in name.split(".")}
        if same or not missing or kind.__module__ == "collections":
            return same
        return unresolved_in(self._hints_at(place))  # It may be there under an alias.

    def _advice(self, value: Any, classes: list[type]) -> str:
        kind, numpy = type(value), sys.modules.get("numpy")
        if isinstance(value, Awaitable):
            return "await it first"
        if numpy and isinstance(value, numpy.ndarray):
            return "pass its .tolist(), or give app.register a way to encode and decode it"
        if isinstance(value, type):
            return "it is a class, and only instances travel; pass its name"
        if not self.conversion(kind):
            return (
                "it is not a dataclass or another class with declared fields; "
                "pass plain data, or give app.register a way to encode and decode it"
            )
        advice = "name it in the task's type hints, or pass it to app.register"
        if base := next((cls for cls in kind.__mro__[:-1] if cls in classes), None):
            return f"the hint {base.__qualname__} does not cover its subclasses; {advice}"
        return advice

    def decode(
        self, packed: bytes, outputs: Callable[[int], Any] | None = None, depth: int = 0
    ) -> Any:
        hook = (
            functools.partial(self._revive, outputs, depth + 1) if outputs or depth else self._hook
        )
        return msgpack.unpackb(packed, strict_map_key=False, ext_hook=hook)

    def _revive(
        self, outputs: Callable[[int], Any] | None, depth: int, code: int, packed: bytes
    ) -> Any:
        if code == _OUTPUT:
            return (outputs or self._no_output)(msgpack.unpackb(packed))
        if depth > MAX_DEPTH + 1:  # Each level takes much of the C stack.
            raise ValueError(_TOO_DEEP)
        parts = self.decode(packed, outputs, depth)
        if code in JOINS:
            return JOINS[code](parts)
        if code != _INSTANCE:
            raise ValueError(f"it holds a value of the unknown kind {code}")
        return self._instance(*parts)

    def _no_output(self, number: int) -> Any:
        raise ValueError("it holds the output of a job that it does not depend on")

    def _instance(self, name: str, parts: Any) -> Any:
        conversion = self.conversion(self._classes.get(name) or self._class_for(name))
        assert conversion
        return conversion.join(parts)

    def _class_for(self, name: str) -> type:
        self._learn()
        if len(found := self._called(name)) == 1:
            return self._classes.setdefault(name, found[0])
        # A class that has moved to another module is still known by its own name.
        found = found or [cls for cls in self._names if cls.__name__ == name.rpartition(".")[2]]
        if not found:
            raise Unknown(f"it holds a {name}, which no type hint or registration here names")
        if len(found) > 1:
            options = " or ".join(self._names[cls].full for cls in found)
            raise ValueError(f"it holds a {name}, which could be {options}")
        return found[0]

    def _called(self, name: str) -> list[type]:
        """The classes that have a name. Those of a second import of one file do not count."""
        known = self._names.items()
        if found := [cls for cls, names in known if names.full == name]:
            return [cls for cls in found if cls.__module__ == found[0].__module__]
        return [cls for cls, names in known if names.include(name)]


class _Lowering:
    """Turns one argument or result into what msgpack packs."""

    def __init__(self, codec: Codec, number: Callable[[Any], int] | None, place: Any) -> None:
        self._codec, self._number, self._place = codec, number, place
        self._secrets = self._prefer_json = 0  # How many such values it has met.

    def lower(self, value: Any, depth: int) -> Any:
        kind = type(value)
        if kind in _SCALARS and _fits(value):
            return value
        if isinstance(value, Placeholder):
            if self._number is None:
                raise Unencodable("a call's output can only be an argument of another call")
            return _extension(_OUTPUT, self._number(value))
        if depth >= MAX_DEPTH:
            raise Unencodable(_TOO_DEEP)
        lower, deeper = self.lower, depth + 1
        if kind is list:
            return [lower(item, deeper) for item in value]
        if kind is dict:
            return {lower(k, deeper): lower(v, deeper) for k, v in value.items()}
        if form := FORMS.get(kind):
            return _extension(form.code, lower(form.split(value), depth))
        if kind not in self._codec.registered and (plain := from_numpy(value)) is not value:
            return lower(plain, depth)
        if name := self._codec.name_for(value, self._place):
            return _extension(_INSTANCE, [name, self._parts(value, depth)])
        return lower(as_base(value), depth)

    def _parts(self, value: Any, depth: int) -> Any:
        conversion = self._codec.conversion(type(value))
        assert conversion
        secrets, prefer_json = self._secrets, self._prefer_json
        is_model = is_pydantic(type(value)) and not self._codec.registered.get(type(value))
        try:
            parts = conversion.split(value)
            self._secrets += type(parts) is dict and SECRET in parts
            parts = self.lower(parts, depth + (type(parts) not in (list, dict)))
        except Unencodable:
            if not (text := is_model and model_as_json(value)):
                raise
            return text
        wants_json = is_model and self._prefer_json > prefer_json and self._secrets == secrets
        if wants_json and (text := model_as_json(value)):
            with contextlib.suppress(Unencodable):  # JSON can lose a zone or type, and stay equal.
                again = self.lower(conversion.split(conversion.join(text))[0], depth)
                if pack(again) == pack(parts[0]):
                    self._prefer_json = prefer_json
                    return text
        self._prefer_json += conversion.prefers_json
        return parts


def _fits(scalar: Any) -> bool:
    if type(scalar) is int:
        return -(2**63) <= scalar < 2**64
    if type(scalar) is str and not scalar.isascii():
        try:
            scalar.encode()
        except UnicodeEncodeError:
            return False
    return True


class Classless(Codec):
    """Decodes without anyone's classes: an instance becomes a `Shown`."""

    def __init__(self) -> None:
        super().__init__(tuple, {})

    def _no_output(self, number: int) -> Any:
        return shown_output(number)

    def _instance(self, name: str, parts: Any) -> Any:
        return Shown(name.rpartition(".")[2], parts)


class PreviewCodec(Classless):
    """Decodes for showing to people, with secrets hidden."""

    def _instance(self, name: str, parts: Any) -> Any:
        is_secret = isinstance(parts, dict) and SECRET in parts
        return super()._instance(name, "**********" if is_secret else parts)


class Shown:
    def __init__(self, name: str, *parts: Any) -> None:
        self.name, self.parts = name, parts

    def __repr__(self) -> str:
        return f"{self.name}({self.parts[0]!r})" if self.parts else f"<{self.name}>"


def shown_output(_: int) -> Shown:
    return Shown("output of a dependency")
