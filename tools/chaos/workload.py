"""The mix of jobs. A request is one call to the API, with what to record of each of its jobs."""

import itertools
import random
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from echomq import Call
from echomq.backends.valkey.rows import LONG
from echomq.model.job import SECOND
from tools.chaos.app import (
    call_api,
    call_api_on_a_thread,
    close_account,
    grandparent,
    join,
    limiter_for,
    spawn,
    talk,
    work,
    work_on_a_thread,
    work_until,
)
from tools.chaos.history import Sent
from tools.chaos.rules import LIMITED, STALE, STEADY

_BULK = 250


class Request(NamedTuple):
    calls: list[Call[Any]]
    sent: list[Sent]  # One for each call.
    parts: tuple[Sent, ...] = ()  # The other jobs of a flow, if it is one.


class Workload:
    def __init__(self, rng: random.Random, first_serial: int) -> None:
        self._rng = rng
        self._serials = itertools.count(first_serial)

    def assorted(self) -> list[Request]:
        """A little of every feature: enough to press on each limit, whatever a run's size."""
        rng = self._rng
        requests = [
            self._batch(16, seconds=0.02, queue="tenants", groups=2),
            self._batch(20, queue="metered", groups=3),
            self._batch(10, seconds=0.005, failures=rng.randrange(2), queue="ordered", groups=3),
            self._batch(4, seconds=rng.uniform(0.3, 1.5)),
            self._batch(4, seconds=0.1, failures=2, priority=1),
            self._batch(2, task=work_on_a_thread, seconds=rng.uniform(0.1, 1)),
            *(self._batch(2, padding=bytes(LONG)) for _ in range(3)),
            self._batch(4, task=work.using(tags={"kind": "plain"})),
            self._batch(2, queue=STALE),
            self._batch(2, task=talk, failures=rng.randrange(2)),
            self._one(fatal=True),
            *(self._one(delay=rng.randrange(SECOND)) for _ in range(3)),
            *(self._one(unique=f"key {rng.randrange(3)}") for _ in range(10)),
            *(self._flow() for _ in range(3)),
            self._parent(),
            self._parent("narrow"),
            self._family(),
            self._burst(),
            *(self._closing(how) for how in ("hold", "cost")),
            *(self.limited(queue) for queue in LIMITED),
        ]
        rng.shuffle(requests)
        return requests

    def bulk(self, count: int) -> Iterator[Request]:
        kinds: list[dict[str, Any]] = [
            {},
            {"task": work_on_a_thread},
            {"queue": "tenants", "groups": 100},
        ]
        for done in range(0, count, _BULK):
            [kind] = self._rng.choices(kinds, [8, 1, 1])
            yield self._batch(min(_BULK, count - done), **kind)

    def long_jobs(self, end: Path) -> list[Request]:
        """Jobs that run until the file `end` exists, on every node of a cluster."""
        queues = ["bulk", "metered", "tenants"] * 3
        return [self._batch(1, work_until, queue, file=str(end)) for queue in queues]

    def steady(self) -> list[Request]:
        """A plain job, and one under both a queue's and a group's rate."""
        metered = work.using(group=STEADY)
        return [self._batch(1), self._batch(1, metered, "metered")]

    def limited(self, queue: str) -> Request:
        """A few jobs that need named limiters, for a queue that may have no room for them."""
        serials = self._take(self._rng.randint(1, 4))
        calls, sent = zip(*(self._limited(serial, queue) for serial in serials), strict=True)
        return Request([*calls], [*sent])

    def _limited(self, serial: int, queue: str) -> tuple[Call[Any], Sent]:
        rng = self._rng
        tenant, tokens = f"tenant {rng.randrange(3)}", {"tokens": rng.randint(1, 12)}
        seat, key = {"seats": 1}, {tenant: 1}
        costs = rng.choice([tokens, tokens, seat, key, tokens | seat, tokens | key])
        # The longest outlast a lease, so that their places have to be renewed.
        seconds = 2.5 if costs == seat and rng.random() < 0.1 else rng.uniform(0, 0.3)
        limits = [limiter_for(*need) for need in costs.items()]
        group = tenant if tenant in costs else None
        options: dict[str, Any] = {"queue": queue, "group": group, "limits": limits}
        if rng.random() < 0.2:
            call = call_api_on_a_thread.using(**options).prepare(serial, costs, seconds)
            return call, Sent(serial, capped=True)
        failures = int(rng.random() < 0.1)
        true_cost = costs["tokens"] // 2 if "tokens" in costs and rng.random() < 0.25 else None
        call = call_api.using(**options).prepare(serial, costs, seconds, failures, true_cost)
        return call, Sent(serial, failures=failures, capped=True)

    def _burst(self) -> Request:
        """Among plain jobs, more than two limiters allow, however slowly the rest come."""
        costs = {"seats": 1, "tokens": 6}
        task = call_api.using(limits=[limiter_for(*need) for need in costs.items()])
        return self._batch(7, task, costs=costs, seconds=0.2, failures=0, true_cost=None)

    def _closing(self, how: str) -> Request:
        """One job closes a key, and one on another queue needs that key as soon as it has ended."""
        serial, part = self._take(2)
        id = f"account {serial}"
        first = close_account.using(limits=limiter_for(id)).prepare(part, id, how)
        return _tree(
            join.using(limits=limiter_for(id)).prepare(serial, [first.output]), serial, [part]
        )

    def _family(self) -> Request:
        serial, parent, sibling, *doomed = self._take(6)
        group = f"family {serial}"
        call = grandparent.using(group=group).prepare(serial, parent, sibling, doomed)
        others = [Sent(each, group=group, doomed=True) for each in (parent, *doomed)]
        return Request([call], [Sent(serial)], (*others, Sent(sibling, group="own")))

    def large_parent(self) -> Request:
        """A job whose children take three times its own memory."""
        return self._parent(padding=bytes(4000))

    def _take(self, count: int) -> tuple[int, ...]:
        return tuple(itertools.islice(self._serials, count))

    def _batch(
        self,
        count: int,
        task: Any = work,
        queue: str = "bulk",
        groups: int = 0,
        priority: int = 0,
        **arguments: Any,
    ) -> Request:
        serials, task = self._take(count), task.using(queue=queue, priority=priority)
        tasks = [task.using(group=f"group {n}") for n in range(groups)] or [task]
        calls = [self._rng.choice(tasks).prepare(serial, **arguments) for serial in serials]
        failures = arguments.get("failures", 0)
        return Request(calls, [Sent(serial, failures=failures) for serial in serials])

    def _one(self, fatal: bool = False, delay: int = 0, unique: str = "") -> Request:
        [serial] = self._take(1)
        task = work.using(delay=delay / SECOND, unique=unique or None, tags={"serial": serial})
        call = task.prepare(serial, seconds=0.05, fatal=fatal)
        return Request([call], [Sent(serial, fatal=fatal, delay=delay, unique=unique)])

    def _flow(self) -> Request:
        serial, *parts = self._take(5)
        queues = itertools.cycle(["bulk", "tenants", "sums"])
        leaves = [work.using(queue=next(queues)).prepare(part, seconds=0.02) for part in parts]
        root = join.using(tags={"flow": serial})
        return _tree(root.prepare(serial, [leaf.output for leaf in leaves]), serial, parts)

    def _parent(self, queue: str = "bulk", padding: bytes = b"") -> Request:
        serial, *parts = self._take(4)
        parent = spawn.using(tags={"parent": serial})
        return _tree(parent.prepare(serial, parts, queue, padding), serial, parts)


def _tree(call: Call[Any], serial: int, parts: list[int]) -> Request:
    return Request([call], [Sent(serial, parts=tuple(parts))], tuple(map(Sent, parts)))
