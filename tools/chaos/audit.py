"""Reading what the servers hold once the faults are over and the workers have gone."""

import itertools
import time
from collections.abc import Iterator

import msgpack

import echomq
from echomq import Job, Queue, State
from echomq.model import LIMITERS, Take
from tools.chaos.app import SIGNATURE
from tools.chaos.deployments import Deployment
from tools.chaos.history import Counted, Event, Left, Nack, Stored, Trimmed
from tools.chaos.rules import BUDGETS, PATIENCE, QUEUES

_PAGE = 5000
_LATER = 7200  # Seconds by which every timer has run out, whatever steps the clocks took.
_FIXTURES = {
    "queues",
    "meta",
    "peers",
    "marker",
    "names",
    "history",
    "returns",
    "tasks",
    "limiters",
    "ids",
}  # Bounded.
_OUTCOMES = {"rows", "data", "completed", "dead", "cancelled", "sharers", "tags"}


def holdings(deployment: Deployment) -> list[Event]:
    """While the workers are alive, as they would renew a place that they had failed to free."""
    deadline = time.monotonic() + PATIENCE
    with echomq.connect(deployment.url, timeout=60) as bus:
        while True:
            bus.backend.run(LIMITERS, Take("", 0, 0))  # Drops what has run out.
            held = [id for id, record in _limiters(deployment) if "holders" in record]
            if not held or time.monotonic() > deadline:
                return [Left(f"a place or a reservation of {id}", "with no job") for id in held]
            time.sleep(0.2)


def _limiters(deployment: Deployment) -> Iterator[tuple[str, dict[str, object]]]:
    for server in deployment.primaries():
        with server.client() as client:
            for key in client.scan_iter(f"*{{{LIMITERS}}}:limiters", count=1000):
                for id, packed in client.hgetall(key).items():
                    yield id.decode(), msgpack.unpackb(packed)


def take(deployment: Deployment) -> Iterator[list[Event]]:
    if deployment.is_small:
        yield [Trimmed()]
    with echomq.connect(deployment.url, timeout=60, clock=lambda: time.time() + _LATER) as bus:
        queues = [bus.queue(name) for name in QUEUES]
        for queue in queues:
            queue.promote()
        for _ in range(len([*_limiters(deployment)])):  # Each drops some that have run out.
            bus.backend.run(LIMITERS, Take("", 0, 0))
        ids = (id for id, _ in _limiters(deployment) if id not in BUDGETS)
        yield [Left(f"the limiter {id}", "long after its last use") for id in ids]
        for queue, state in itertools.product(queues, State):
            for offset in itertools.count(0, _PAGE):
                if not (jobs := queue.jobs(state, offset=offset, limit=_PAGE)):
                    break
                yield [_stored(queue, job) for job in jobs]
        yield [Counted(queue.name, queue.counts().completed) for queue in queues]
        yield [
            Left(key, "when every job had ended")
            for key in _keys(deployment, _FIXTURES | _OUTCOMES)
        ]
        yield [Left(entry, "with no job") for entry in _tags_of_no_job(deployment)]
        for queue in queues:
            queue.purge()
        yield [Left(key, "after the outcomes were purged") for key in _keys(deployment, _FIXTURES)]


def _stored(queue: Queue, job: Job) -> Stored:
    arguments = msgpack.unpackb(job.payload)[1]
    nacks = tuple(map(_nack, queue.errors(job.id))) if job.faults else ()
    return Stored(
        id=job.id,
        queue=queue.name,
        serial=arguments[0] if arguments else None,
        state=job.state.value,
        token=job.attempts,
        at=job.at,
        returned_by=msgpack.unpackb(job.result)[0] if job.result else None,
        group=job.group,
        nacks=nacks,
        forgotten=job.faults - len(nacks),
    )


def _nack(fault: echomq.model.Fault) -> Nack:
    token = fault.error.partition(SIGNATURE)[2]
    lost = "lost the lease" in fault.error
    return Nack(fault.token, fault.at, lost, int(token) if token else None)


def _tags_of_no_job(deployment: Deployment) -> Iterator[str]:
    for server in deployment.primaries():
        with server.client(decode_responses=True) as client:
            for key in client.scan_iter("*:tags", count=1000):
                stored = {*client.hkeys(key.removesuffix("tags") + "rows")}
                for entry, _ in client.zscan_iter(key, count=1000):
                    name, value, id = entry.split("\0")
                    if id not in stored:
                        yield f"the tag {name}={value} of {id}"


def _keys(deployment: Deployment, expected: set[str]) -> Iterator[str]:
    """Those that are not expected, and that will not expire."""
    for server in deployment.primaries():
        with server.client(decode_responses=True) as client:
            for key in client.scan_iter(count=1000):
                if key.rpartition(":")[2] not in expected and client.ttl(key) == -1:
                    yield key
