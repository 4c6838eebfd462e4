"""msgpack that keeps types: a value comes back equal and of its type, or is refused."""

from __future__ import annotations

import sys
from collections.abc import Awaitable, Callable, Iterable, Mapping
from typing import Any

import msgpack
from msgspec.msgpack import Decoder

from echomq.interrupts import is_interrupt
from echomq.tasks.codec.hints import Unresolved, advice_on, classes_in, unresolved_in
from echomq.tasks.codec.lowering import (
    ALWAYS_FIT,
    DOES_NOT_FIT,
    INSTANCE,
    MAX_DEPTH,
    OUTPUT,
    SCALARS,
    TOO_DEEP,
    Lowering,
    pack,
)
from echomq.tasks.codec.values import (
    JOINS,
    SECRET,
    Conversion,
    Unencodable,
    Unknown,
    as_base,
    conversion_of,
)
from echomq.tasks.naming import Names, names_of

NONE = b"\xc0"
PLAIN = SCALARS | {list, dict}

_Decode = Callable[[Any], Any]


def renamed(packed: bytes, name: str) -> bytes:
    """A packed instance, with another name for its class."""
    _, parts = msgpack.unpackb(msgpack.unpackb(packed).data, strict_map_key=False)
    return msgpack.packb(msgpack.ExtType(INSTANCE, msgpack.packb([name, parts])))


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
        self.sent_as: dict[type, str] = {}
        self._unnamed: set[tuple[type, Any]] = set()  # Classes, and where they go as their base.
        self.unpack = self._decoder(None, 1)  # `decode`, for a value with no outputs.

    def _learn(self) -> list[type]:
        """Hints are read only once a value needs them, by when their names can be resolved."""
        classes = classes_in([*self._hints(), *self.registered])
        self._names = {cls: names_of(cls) for cls in classes if self.conversion(cls)}
        return classes

    def conversion(self, cls: type) -> Conversion | None:
        return self.registered.get(cls) or conversion_of(cls)

    def encode(self, value: Any) -> bytes:
        try:
            return pack(
                value if type(value) in SCALARS else Lowering(self, SCALARS).lower(value, 0)
            )
        except DOES_NOT_FIT as error:
            if is_interrupt(error):
                raise
        return pack(Lowering(self, ALWAYS_FIT).lower(value, 0))

    def name_for(self, value: Any, place: Any) -> str | None:
        """The name that an instance's class is sent by, or None if it is sent as its base."""
        kind = type(value)
        if kind in self.sent_as:
            return self.sent_as[kind]
        if (kind, place) in self._unnamed and kind not in self.registered:
            return None
        classes = self._learn()
        if names := self._names.get(kind):
            if len(self._called(names.full)) > 1:
                raise Unencodable(f"two classes are named {names.full}: rename one")
            return self.sent_as.setdefault(kind, names.full)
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

    def decode(self, packed: bytes, outputs: Callable[[int], Any] | None = None) -> Any:
        return (self._decoder(outputs, 1) if outputs else self.unpack)(packed)

    def _decoder(self, outputs: Callable[[int], Any] | None, depth: int) -> _Decode:
        """For values whose extensions are at one depth."""
        deeper: _Decode | None = None

        def revive(code: int, packed: memoryview) -> Any:
            nonlocal deeper
            if code == OUTPUT:
                return (outputs or self._no_output)(msgpack.unpackb(packed))
            if deeper is None:
                if depth > MAX_DEPTH + 1:  # Each level takes much of the C stack.
                    raise ValueError(TOO_DEEP)
                deeper = self._decoder(outputs, depth + 1)
            parts = deeper(packed)
            if code in JOINS:
                return JOINS[code](parts)
            if code != INSTANCE:
                raise ValueError(f"it holds a value of the unknown kind {code}")
            return self._instance(*parts)

        return Decoder(ext_hook=revive).decode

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
