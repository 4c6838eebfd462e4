"""Admitting linked jobs, and carrying their events between queues.

A flow is admitted behind a gate: one record that lists its members. Each member is staged blocked.
Committing the gate lets them all go; a gate that times out discards them all.
"""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from echomq.model import links
from echomq.model.admission import Options, create, due_of
from echomq.model.backpressure import Full, Needs, refusal_of_flow
from echomq.model.exchange import fire_timers
from echomq.model.job import OWN_FLOW, Job, LinkEvent, Page, Side, State, Verdict
from echomq.model.lifecycle import add_record, enter, fence, save
from echomq.model.state import Draft, Message
from echomq.model.tuning import BATCH

__all__ = [
    "Adoption",
    "Commit",
    "Committed",
    "Deliver",
    "Gate",
    "Member",
    "MessageBatch",
    "Relay",
    "Stage",
]


class Gate(NamedTuple):
    """List more members behind a gate that gives up after `timeout`. Replies with the time."""

    id: str
    members: Sequence[Page]
    timeout: int

    def apply(self, q: Draft) -> int:
        pages = links.add_pages(q, self.id, Side.MEMBERS, q.gates.get(self.id, 0), self.members)
        q.gates = q.gates.set(self.id, pages)
        q.timers = q.timers.put("f" + self.id, q.now + self.timeout)
        return q.now


class Member(NamedTuple):
    """With no payload, it is more links for a member that has too many for one command."""

    id: str
    options: Options
    payload: bytes | None
    parents: Sequence[Page] = ()
    dependants: Sequence[Page] = ()
    tolerant: bool = False


def _links_in(pages: Sequence[Page]) -> int:
    return sum(len(page.ids) for page in pages)


def add_links(q: Draft, job: Job, parents: Sequence[Page], dependants: Sequence[Page]) -> None:
    linked = job._replace(
        waiting=job.waiting + _links_in(parents),
        pins=job.pins + _links_in(dependants),
        parents=links.add_pages(q, job.id, Side.PARENTS, job.parents, parents),
        dependants=links.add_pages(q, job.id, Side.DEPENDANTS, job.dependants, dependants),
    )
    save(q, linked)


def stage(q: Draft, id: str, options: Options, payload: bytes, tolerant: bool) -> None:
    due = due_of(q, options) if options.delay or options.at else 0
    job = create(q, id, options, payload)
    job = job._replace(waiting=1, tolerant=tolerant, staged=True, due=due, hears=OWN_FLOW)
    enter(q, job, State.BLOCKED, q.now)


class Stage(NamedTuple):
    """Add members of a flow whose gate is in the queue `home`, unless it is past `deadline`."""

    home: str
    deadline: int
    members: Sequence[Member]
    needs: Needs = ()

    def apply(self, q: Draft) -> Verdict | Full:
        if q.now > self.deadline:
            return Verdict.GONE
        if full := refusal_of_flow(q, self.needs):
            return full
        links.add_peer(q, self.home)
        for id, options, payload, parents, dependants, tolerant in self.members:
            if payload is not None:
                stage(q, id, options, payload, tolerant)
            elif id not in q.rows:
                return Verdict.GONE
            add_links(q, q.rows[id], parents, dependants)
        return Verdict.OK


class Adoption(NamedTuple):
    """A running job's new dependencies, and the record by which its next attempt finds them."""

    id: str
    token: int
    parents: Sequence[Page]
    name: str
    value: bytes


class Committed(NamedTuple):
    verdicts: list[Verdict | Full]  # Just one.
    has_messages: bool


class Commit(NamedTuple):
    """Decide a flow. It is discarded if `abort` is set, or its `needs` or adoption are refused."""

    gate: str
    abort: bool = False
    adoption: Adoption | None = None
    needs: Needs = ()  # Again, as other flows may have taken the room since it was staged.

    def apply(self, q: Draft) -> Committed:
        verdict: Verdict | Full = Verdict.GONE
        if self.gate in q.gates:
            verdict = refusal_of_flow(q, self.needs) or Verdict.OK
            if self.adoption and verdict is Verdict.OK:
                verdict = _adopt(q, self.gate, self.adoption)
            opens = verdict is Verdict.OK and not self.abort
            links.close_gate(q, self.gate, LinkEvent.OPEN if opens else LinkEvent.DISCARD)
        links.fan_out(q)
        return Committed([verdict], links.has_messages(q))


def _adopt(q: Draft, gate: str, adoption: Adoption) -> Verdict:
    id, token, parents, name, value = adoption
    if fence(q, id, token) is not Verdict.OK:
        return Verdict.STALE
    if q.rows[id].cancelling:
        return Verdict.CANCELLING
    verdict = add_record(q, q.rows[id], name, value)
    if verdict is Verdict.OK:
        job = q.rows[id]
        job = job._replace(first_child=job.first_child or job.parents + 1)
        if job.waiting:
            job = job._replace(hears=f"{job.hears} {gate}")
        else:
            job = job._replace(hears=gate, broken=0, cause=None, gathers=())
        add_links(q, links.count_children(job, gate, _links_in(parents)), parents, ())
    return verdict


class MessageBatch(NamedTuple):
    messages: list[Message]  # All for one queue.
    more: bool  # Fan-outs are left.
    has_notices: bool = False  # Some wait for `RelayNotices`.


class Relay(NamedTuple):
    """Forget the messages that were delivered, and get the next for a queue not in `skip`."""

    delivered: Mapping[str, int]
    skip: Sequence[str] = ()

    def apply(self, q: Draft) -> MessageBatch:
        for queue, number in self.delivered.items():
            for message in q.outbox.iter_from(_before(queue)):
                if message.queue != queue or message.number > number:
                    break
                q.outbox = q.outbox.discard(message)
        fire_timers(q)
        links.fan_out(q)
        return MessageBatch(self._messages(q), bool(q.fan_outs), bool(q.unsent))

    def _messages(self, q: Draft) -> list[Message]:
        first = q.outbox.first()
        while first and first.queue in self.skip:
            first = next(q.outbox.iter_from(_before(first.queue + " ")), None)
        messages: list[Message] = []
        count = 0
        for message in q.outbox.iter_from(first) if first else ():
            if count >= BATCH or (messages and message.queue != messages[0].queue):
                break
            messages.append(message)
            count += len(message.ids)
        return messages


def _before(queue: str) -> Message:
    return Message(queue, 0, LinkEvent.DONE, (), "")


class Deliver(NamedTuple):
    """Take messages from the queue `source`. Replies whether this one now has any to send."""

    source: str
    messages: Sequence[Message]

    def apply(self, q: Draft) -> bool:
        for message in self.messages:
            if message.number > q.peers.get(self.source, 0):
                q.peers = q.peers.set(self.source, message.number)
                links.apply_event(q, message.event, message.ids, message.cause, message.gate)
        links.fan_out(q)
        return links.has_messages(q)
