"""What a job needs of named limiters, to and from the text of its `needs` and `costs`."""

from __future__ import annotations

import functools
import json
from collections.abc import Iterable
from typing import NamedTuple

from echomq.errors import TooLarge

MAX_NEEDS = 8


class Need(NamedTuple):
    """A job's use of one limiter."""

    name: str
    key: str | None = None
    cost: int = 1

    @property
    def id(self) -> str:
        return self.name if self.key is None else f"{self.name} {self.key}"


def write_needs(needs: Iterable[Need]) -> tuple[str, str]:
    """Equal needs give equal text, in any order. Of two with one name, the last stands."""
    chosen = sorted({need.name: need for need in needs}.values())
    if len(chosen) > MAX_NEEDS:
        raise TooLarge(f"{len(chosen)} limiters are over the limit of {MAX_NEEDS} for a job")
    if not chosen:
        return "", ""
    names, keys, costs = zip(*chosen, strict=True)
    text = " ".join(names)
    if any(key is not None for key in keys):
        text += "\n" + json.dumps(keys, ensure_ascii=False, separators=(",", ":"))
    return text, " ".join(map(str, costs)) if max(costs) > 1 else ""


@functools.lru_cache(maxsize=4096)
def read_needs(needs: str, costs: str) -> tuple[Need, ...]:
    shape, _, keys = needs.partition("\n")
    names = shape.split()
    each_key = json.loads(keys) if keys else [None] * len(names)
    return tuple(map(Need, names, each_key, map(int, costs.split() or "1" * len(names))))


def describe(id: str) -> str:
    """A limiter's id, for people."""
    name, _, key = id.partition(" ")
    return f"the limiter {name!r}" + f" for the key {key!r}" * bool(key)
