"""Writes that apply once, however many senders repeat them. The database outbox is built on these.

Each write has a key, and leaves a receipt under it. A write whose key has a receipt is skipped.

Once a row is marked as sent in its database, its receipts are forgotten. But a slow sender may have
read the row before that. So each `Forget` raises the queue's mark, and receipts are only deleted a
while later. A sender gives a mark that it learnt before it last saw its rows unsent. If receipts
that were forgotten after that mark have been deleted, it is refused, and reads its rows again.
"""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from echomq.model import links
from echomq.model.admission import admit, refusal, unused_id
from echomq.model.backpressure import Full
from echomq.model.flows import Member, add_links, stage
from echomq.model.job import OWN_FLOW, Admission, LinkEvent
from echomq.model.state import Draft
from echomq.model.tuning import BATCH, FORGOTTEN_FOR, MAX_FORGOTTEN, MAX_SENDERS

__all__ = ["Forget", "Senders", "Write", "WriteOnce", "Written"]


class Write(NamedTuple):
    """A job or a staged member of a flow, under a new id if its own is taken; or links for one."""

    key: str
    member: Member
    staged: bool = False


class Written(NamedTuple):
    mark: int
    is_stale: bool  # Then nothing was written.
    unusual: dict[int, tuple[str, Admission]]  # By position; the others were enqueued as asked.
    refused: Mapping[int, Full] = {}  # By position. They leave no receipt.


class WriteOnce(NamedTuple):
    """Apply the writes that have no receipt, and then let the staged jobs in `opens` go.

    A flow needs no gate here: its row stays until some sender has done every step.
    """

    mark: int
    writes: Sequence[Write] = ()
    opens: Sequence[str] = ()

    def apply(self, q: Draft) -> Written:
        if not q.deleted_mark <= self.mark <= q.mark:
            return Written(q.mark, True, {})
        unusual, refused = {}, {}
        for position, write in enumerate(self.writes):
            if write.key not in q.receipts:
                is_job = write.member.payload is not None
                if is_job and (full := refusal(q, write.member.options)):
                    refused[position] = full
                    continue
                q.receipts = q.receipts.set(write.key, _apply(q, write))
            if receipt := q.receipts[write.key]:
                unusual[position] = receipt
        for id in self.opens:
            if id in q.rows and q.rows[id].staged:
                links.apply_event(q, LinkEvent.OPEN, [id], "", OWN_FLOW)
        return Written(q.mark, False, unusual, refused)


def _apply(q: Draft, write: Write) -> tuple[str, Admission] | None:
    wanted, options, payload, parents, dependants, tolerant = write.member
    id, admission = wanted, Admission.ENQUEUED
    if payload is None:
        if id in q.rows:
            add_links(q, q.rows[id], parents, dependants)
    elif write.staged:
        stage(q, id := unused_id(q, wanted), options, payload, tolerant)
    else:
        id, admission = admit(q, options, payload, wanted)
    return None if (id, admission) == (wanted, Admission.ENQUEUED) else (id, admission)


class Forget(NamedTuple):
    """Let some receipts go, and delete those that went a while ago. Replies with the mark."""

    keys: Sequence[str]
    sender: str = ""  # The label of its rows, for `Senders`.

    def apply(self, q: Draft) -> int:
        if self.sender and self.sender not in q.senders:
            q.senders = (*q.senders, self.sender)[-MAX_SENDERS:]
        if self.keys:
            # Following the clock keeps the marks rising across a wiped server.
            q.mark = max(q.mark + 1, q.now)
            q.forgotten = q.forgotten.add((q.mark, tuple(self.keys)))
            q.forgotten_count += len(self.keys)
        deleted = 0
        while deleted < 8 * BATCH and (first := q.forgotten.first()):
            mark, keys = first
            if mark + FORGOTTEN_FOR > q.now and q.forgotten_count <= MAX_FORGOTTEN:
                break
            q.forgotten, q.deleted_mark = q.forgotten.discard(first), mark
            q.forgotten_count -= len(keys)
            for key in keys:
                q.receipts = q.receipts.delete(key) if key in q.receipts else q.receipts
            deleted += len(keys)
        return q.mark


class Senders(NamedTuple):
    """The labels of the outboxes that have sent rows here. Each may know it by another address."""

    def apply(self, q: Draft) -> list[str]:
        return [*q.senders]
