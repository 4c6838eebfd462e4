"""What a job needs of named limiters, to and from the text of its `needs` and `costs`."""

from __future__ import annotations

import functools
import json
from collections.abc import Iterable
from itertools import repeat
from typing import NamedTuple

from echomq.errors import TooLarge
from echomq.model import Ask, Permit
from echomq.model.wait_lists import parts_of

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
    names = shape.split(" ") if shape else []
    each_key = json.loads(keys) if keys else [None] * len(names)
    return tuple(map(Need, names, each_key, costs_of(costs, len(names))))


def ask_for(permit: Permit) -> Ask:
    """What a worker sends to the limiters, for a permit that its queue wants."""
    shape, needs, _ = parts_of(permit.subqueue)
    ids = ids_of(needs)
    costs = [*zip(*map(costs_of, permit.costs, repeat(len(ids))), strict=True)]
    return Ask(ids, costs, permit.jobs, permit.rank, shape, needs)


def ids_of(needs: str) -> list[str]:
    return [need.id for need in read_needs(needs, "")]


@functools.lru_cache(maxsize=4096)
def costs_of(costs: str, count: int) -> tuple[int, ...]:
    """For a job with `count` limiters."""
    return tuple(map(int, costs.split())) or (1,) * count


def describe(id: str) -> str:
    """A limiter's id, for people."""
    name, _, key = id.partition(" ")
    return f"the limiter {name!r}" + f" for the key {key!r}" * bool(key)
