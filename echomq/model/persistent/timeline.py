"""A persistent set of names ordered by time, like a server's sorted set."""

from __future__ import annotations

from dataclasses import dataclass, field
from itertools import islice, takewhile

from echomq.model.persistent.champ import Champ
from echomq.model.persistent.sortedset import SortedSet


@dataclass(frozen=True, slots=True)
class Timeline:
    times: Champ[str, int] = field(default_factory=Champ)
    order: SortedSet[tuple[int, str]] = field(default_factory=SortedSet)

    def put(self, name: str, time: int) -> Timeline:
        old = self.times.get(name)
        order = self.order if old is None else self.order.discard((old, name))
        return Timeline(self.times.set(name, time), order.add((time, name)))

    def drop(self, name: str) -> Timeline:
        time = self.times.get(name)
        if time is None:
            return self
        return Timeline(self.times.delete(name), self.order.discard((time, name)))

    def due(self, now: int, limit: int) -> list[str]:
        entries = takewhile(lambda entry: entry[0] <= now, self.order)
        return [name for _, name in islice(entries, limit)]

    def earliest(self) -> int | None:
        first = self.order.first()
        return None if first is None else first[0]

    def __len__(self) -> int:
        return len(self.times)
