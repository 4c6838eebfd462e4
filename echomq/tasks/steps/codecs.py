"""The codecs for steps' results, which are kept because each has to read all of an app's hints."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from types import FunctionType, MethodType
from typing import Any

from echomq.tasks.codec import Codec
from echomq.tasks.codec.values import Conversion
from echomq.tasks.signatures import hints_for

_MOST = 256


class StepCodecs:
    def __init__(
        self, hints: Callable[[], Iterable[Any]], registered: Mapping[type, Conversion | None]
    ) -> None:
        self._hints, self._registered = hints, registered
        self._codecs: dict[object, Codec] = {}  # By function or, if that may not last, by hint.

    def of(self, function: Any) -> Codec:
        """It knows the classes of the app, and those that the function says it returns."""
        function = function.__func__ if type(function) is MethodType else function
        if type(function) is FunctionType and "<" not in function.__qualname__:
            return self._codecs.get(function) or self._add(function, lambda: _returned(function))
        hint = _returned(function)
        try:
            return self._codecs.get(hint) or self._add(hint, lambda: hint)
        except TypeError:  # The hint cannot be a key.
            return self._new(lambda: hint)

    def _add(self, key: object, hint: Callable[[], Any]) -> Codec:
        if len(self._codecs) >= _MOST:
            self._codecs = {}
        return self._codecs.setdefault(key, self._new(hint))

    def _new(self, hint: Callable[[], Any]) -> Codec:
        return Codec(lambda: [hint(), *self._hints()], self._registered, lambda _: [hint()])


def _returned(function: Any) -> Any:
    return hints_for(function).get("return")
