"""A task's `limits`: what each of its jobs needs of named limiters, given its arguments."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

from echomq.errors import InvalidArguments
from echomq.queue import validation
from echomq.queue.limiters import Limiter
from echomq.queue.needs import Need, write_needs
from echomq.tasks.codec.values import Unencodable, from_numpy
from echomq.tasks.keys import Encode, deriver, key_text
from echomq.tasks.signatures import Parameters

_write_needs = functools.lru_cache(maxsize=4096)(write_needs)


class Limits:
    """`fixed` is the jobs' `needs` and `costs`, or None if those depend on the arguments."""

    def __init__(self, limiters: Sequence[Limiter], parameters: Parameters, encode: Encode) -> None:
        self.limiters, self._encode = limiters, encode
        self._derivers = {
            (each.name, part): deriver(
                f"the {part} of the limiter {each.name!r}", given, parameters
            )
            for each in limiters
            for part, given in (("key", each.key), ("cost", each.cost))
            if callable(given)
        }
        self._shape, _ = write_needs(Need(each.name) for each in limiters)
        self.fixed = None if self._derivers else write_needs(self.needs((), {}))

    def are_all_in(self, needs: str) -> bool:
        """Whether a job with these needs has each of the limiters, with whatever key."""
        shape = needs.partition("\n")[0]
        return shape == self._shape or all(each.name in shape.split() for each in self.limiters)

    def written(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[str, str]:
        """A job's `needs` and `costs`."""
        return _write_needs(tuple(self.needs(args, kwargs)))

    def needs(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Need]:
        return [self._need(each, args, kwargs) for each in self.limiters]

    def _need(self, limiter: Limiter, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Need:
        name = limiter.name
        key: Any = limiter.key
        cost: Any = limiter.cost
        if callable(cost):
            cost = from_numpy(self._derivers[name, "cost"](args, kwargs))
            cost = validation.whole(f"the cost for the limiter {name!r}", cost, 0) or 1
        if callable(key) and (key := self._derivers[name, "key"](args, kwargs)) is not None:
            what = f"the key for the limiter {name!r}"
            try:
                key = validation.text(what, key_text(key, self._encode, simplify=False))
            except Unencodable as error:
                raise InvalidArguments(f"{what}: {error}") from None
        return Need(name, key, cost)
