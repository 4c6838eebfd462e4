"""What the holder of a lease may write while it runs."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from echomq.model.job import Verdict
from echomq.model.lifecycle import add_record, fence, replace_record, save
from echomq.model.state import Draft


class Extend(NamedTuple):
    """Move leases' deadlines to `lease` from now."""

    leases: Sequence[tuple[str, int]]
    lease: int

    def apply(self, q: Draft) -> list[Verdict]:
        return [self._extend(q, id, token) for id, token in self.leases]

    def _extend(self, q: Draft, id: str, token: int) -> Verdict:
        verdict = fence(q.rows.get(id), token)
        if verdict is not Verdict.OK:
            return verdict
        q.active = q.active.put(id, q.now + self.lease)
        return Verdict.CANCELLING if q.rows[id].cancelling else verdict


class Progress(NamedTuple):
    id: str
    token: int
    value: bytes

    def apply(self, q: Draft) -> Verdict:
        verdict = fence(q.rows.get(self.id), self.token)
        if verdict is Verdict.OK:
            save(q, q.rows[self.id]._replace(progress=self.value))
            q.changed.append(self.id)
        return verdict


class Record(NamedTuple):
    """Save a value that later attempts can read. The first stands, unless `replace` is set."""

    id: str
    token: int
    name: str
    value: bytes
    replace: bool = False

    def apply(self, q: Draft) -> Verdict:
        verdict = fence(q.rows.get(self.id), self.token)
        if verdict is not Verdict.OK:
            return verdict
        write = replace_record if self.replace else add_record
        return write(q, q.rows[self.id], self.name, self.value)
