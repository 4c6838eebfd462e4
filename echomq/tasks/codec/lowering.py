"""Turning values into the few types that msgpack has, and packing those."""

from __future__ import annotations

import contextlib
from collections.abc import Callable
from datetime import date, datetime, time, timedelta
from decimal import Decimal
from typing import TYPE_CHECKING, Any
from uuid import UUID

from msgspec import Struct
from msgspec.msgpack import Encoder, Ext

from echomq.tasks.codec.values import FORMS, SECRET, Unencodable, as_base, from_numpy, model_as_json

if TYPE_CHECKING:
    from echomq.tasks.codec import Codec

MAX_DEPTH = 100
TOO_DEEP = f"it nests deeper than the limit of {MAX_DEPTH} levels, or contains itself"
INSTANCE = 64
OUTPUT = 65

SCALARS: frozenset[type] = frozenset({str, int, float, bool, bytes, type(None)})
# What `pack` raises for an int past 64 bits, or a str with a lone surrogate. Those are rare, so
# values are looked at only after that, by a lowering that trusts only `ALWAYS_FIT`.
DOES_NOT_FIT = (OverflowError, UnicodeEncodeError)
ALWAYS_FIT = SCALARS - {str, int}

# Their parts are scalars, in two levels of lists at most.
_FLAT_FORMS = {kind: FORMS[kind][:2] for kind in (Decimal, UUID, datetime, date, time, timedelta)}
_LONG = 16  # From this many items on, a loop in C is worth starting.


class Placeholder:
    """Stands for a value that exists only later. It travels as a number."""

    __slots__ = ()


class _Key:
    """An extension as the key of a dict, which `Ext` cannot be."""

    __slots__ = ("extension",)

    def __init__(self, extension: Ext) -> None:
        self.extension = extension


def _plain_key(key: Any) -> Any:
    """A call's keyword, too, may be of a type that `pack` lacks: a subclass of str."""
    return key.extension if type(key) is _Key else str.__str__(key)


# Only for what has been lowered: it would take many other types too, and lose them.
pack = Encoder(enc_hook=_plain_key).encode


class Lowering(Struct, gc=False):
    """Turns a result, or the arguments of one call, into what `pack` takes."""

    codec: Codec
    trusted: frozenset[type]  # The scalars that are passed on unseen.
    number: Callable[[Any], int] | None = None  # Gives each placeholder its own.
    place: Any = "return"
    _secrets: int = 0  # How many such values it has met.
    _prefer_json: int = 0

    def lower(self, value: Any, depth: int) -> Any:
        """A list or dict of scalars is not copied."""
        kind, trusted = type(value), self.trusted
        if depth < MAX_DEPTH:
            if kind is dict:
                for key, item in value.items():
                    if type(key) not in trusted or type(item) not in trusted:
                        return self._dict(value, depth + 1)
                return value
            if kind is list:
                if len(value) >= _LONG and trusted.issuperset(map(type, value)):
                    return value
                for item in value:
                    if type(item) not in trusted:
                        return self._list(value, depth + 1)
                return value
            if kind in _FLAT_FORMS and trusted is SCALARS and depth < MAX_DEPTH - 1:
                code, split = _FLAT_FORMS[kind]
                return Ext(code, pack(split(value)))
            if name := self.codec.sent_as.get(kind):
                return Ext(INSTANCE, pack((name, self._parts(value, depth))))
        return self._other(value, depth)

    def _list(self, items: list[Any], depth: int) -> list[Any]:
        trusted, lowered = self.trusted, []
        for item in items:  # A comprehension costs a call before Python 3.12.
            lowered.append(item if type(item) in trusted else self.lower(item, depth))
        return lowered

    def _dict(self, items: dict[Any, Any], depth: int) -> dict[Any, Any]:
        trusted, lowered = self.trusted, {}
        for key, item in items.items():
            if type(key) not in trusted and type(key := self.lower(key, depth)) is Ext:
                key = _Key(key)
            lowered[key] = item if type(item) in trusted else self.lower(item, depth)
        return lowered

    def _other(self, value: Any, depth: int) -> Any:
        kind = type(value)
        if kind in SCALARS and _fits(value):
            return value
        if isinstance(value, Placeholder):
            if self.number is None:
                raise Unencodable("a call's output can only be an argument of another call")
            return Ext(OUTPUT, pack(self.number(value)))
        if depth >= MAX_DEPTH:
            raise Unencodable(TOO_DEEP)
        if form := FORMS.get(kind):
            return Ext(form.code, pack(self.lower(form.split(value), depth)))
        if kind not in self.codec.registered and (plain := from_numpy(value)) is not value:
            return self.lower(plain, depth)
        if name := self.codec.name_for(value, self.place):
            return Ext(INSTANCE, pack((name, self._parts(value, depth))))
        return self.lower(as_base(value), depth)

    def _parts(self, value: Any, depth: int) -> Any:
        conversion = self.codec.conversion(type(value))
        assert conversion
        split, join, prefers_json, is_model = conversion
        secrets, prefer_json = self._secrets, self._prefer_json
        try:
            parts = split(value)
            if type(parts) is dict:
                self._secrets += SECRET in parts
                parts = self._dict(parts, depth + 1)
            else:
                parts = self.lower(parts, depth + (type(parts) is not list))
        except Unencodable:
            if not (text := is_model and model_as_json(value)):
                raise
            return text
        wants_json = is_model and self._prefer_json > prefer_json and self._secrets == secrets
        if wants_json and (text := model_as_json(value)):
            with contextlib.suppress(Unencodable):  # JSON can lose a zone or type, and stay equal.
                if pack(self.lower(split(join(text))[0], depth)) == pack(parts[0]):
                    self._prefer_json = prefer_json
                    return text
        if prefers_json:
            self._prefer_json += 1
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
