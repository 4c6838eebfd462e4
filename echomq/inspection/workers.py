"""The workers, as their last heartbeats described them."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field, fields
from datetime import UTC, datetime
from typing import Any, Literal, NamedTuple

import msgpack

from echomq import model
from echomq.model.job import SECOND, moment
from echomq.queue import Bus
from echomq.wording import many

__all__ = ["RunningJob", "WorkerInfo", "workers"]

STALLED_AFTER = 30.0
_LISTED_FOR = 12  # Seconds, for a heartbeat that does not say.


class RunningJob(NamedTuple):
    id: str
    queue: str
    task: str
    seconds: int


@dataclass(frozen=True)
class WorkerInfo:
    """The defaults are for a heartbeat that does not say."""

    id: str
    queues: list[str]
    host: str = ""
    pid: int = 0
    started: datetime | None = None
    concurrency: int = 0
    running: int = 0
    finished: int = 0
    stuck: int = 0  # Handlers that ran past their timeout and cannot be stopped.
    memory: int = 0  # Resident bytes.
    silent_for: float = 0  # Seconds for which no claim has got through, though one was due.
    loop_blocked: bool = False  # Something has kept the event loop for over a second.
    full_for: float = 0  # Seconds for which every slot has been taken, with no job starting.
    unserved: dict[str, str] = field(default_factory=dict)  # Queues, and why it cannot claim there.
    jobs: list[RunningJob] = field(default_factory=list)  # The few that had run longest.
    outboxes: list[dict[str, Any]] = field(default_factory=list)  # See `inspection.outboxes`.
    presence: Literal["live", "late", "lost"] = "live"  # Only a live one serves its queues.
    heartbeat: datetime | None = None  # Its last.
    heartbeat_age: float = 0

    @property
    def status(self) -> str:
        """Healthy, stalled, late or lost."""
        if self.presence != "live":
            return self.presence
        return "stalled" if self.problem() else "healthy"

    @property
    def may_be_alive(self) -> bool:
        """It is live, or late with a heartbeat in the last 12 seconds."""
        return self.presence == "live" or (
            self.presence == "late" and self.heartbeat_age < _LISTED_FOR
        )

    def problem(self, within: float = STALLED_AFTER) -> str | None:
        """Why it makes no progress, if that is so."""
        if self.presence == "lost":
            return f"it never signed off; its last heartbeat was at {self.heartbeat:%H:%M:%S} UTC"
        if self.presence == "late":
            return f"no heartbeat for {self.heartbeat_age:.0f} s"
        if self.unserved.keys() >= {*self.queues}:
            return f"every claim fails: {self.unserved[self.queues[0]]}"
        if self.silent_for > within:
            return f"no claim has got through for {self.silent_for:.0f} s"
        if self.stuck >= self.concurrency > 0:
            return "every slot has a handler that did not stop when it was told to"
        return "a handler is blocking its event loop" if self.loop_blocked else None

    def warnings(self, within: float = STALLED_AFTER) -> dict[str, str]:
        """What may hold it up, though it may still be making progress, each with any advice."""
        if self.presence != "live":
            return {}
        found = {f"it cannot serve {name}: {why}": "" for name, why in self.unserved.items()}
        if self.stuck:
            text = f"{many(self.stuck, 'handler')} still running past the timeout"
            found[text] = 'give the task executor="process"'
        if self.full_for > within:
            text = f"every slot has been busy with the same jobs for {self.full_for:.0f} s"
            found[text] = "if they should not take so long, give their tasks a timeout"
        return found


_FIELDS = {each.name for each in fields(WorkerInfo)}
_ORDER = ("stalled", "late", "lost", "healthy")


def workers(bus: Bus, queues: Sequence[str] = (), *, lost: bool = False) -> list[WorkerInfo]:
    """Those of the named queues, or of all: first those in trouble, then by host and process.

    A worker that is live on some of its queues is given with only those.
    """
    found: dict[str, dict[str, WorkerInfo]] = {"lost": {}, "late": {}, "live": {}}
    for name in queues or bus.queue_names():
        now, presences = bus.backend.run(bus.queue(name).name, model.Presences())
        for presence in presences:
            kind = "lost" if presence.is_lost(now) else "late" if presence.is_late(now) else "live"
            if presence.id not in found[kind]:
                found[kind][presence.id] = _read(presence, kind, now)
            found[kind][presence.id].queues.append(name)
    merged = (found["lost"] if lost else {}) | found["late"] | found["live"]
    return sorted(merged.values(), key=lambda w: (_ORDER.index(w.status), w.host, w.pid, w.id))


def _read(presence: model.Presence, kind: str, now: int) -> WorkerInfo:
    said = msgpack.unpackb(presence.info) if presence.info else {}
    known = {name: value for name, value in said.items() if name in _FIELDS}
    if "started" in known:
        known["started"] = datetime.fromtimestamp(known["started"], UTC)
    at = min(presence.until - said.get("listed_for", _LISTED_FOR) * SECOND, now)
    known.update(id=presence.id, queues=[], presence=kind, heartbeat=moment(at))
    known.update(heartbeat_age=(now - at) / SECOND)
    known["jobs"] = [RunningJob(*job) for job in said.get("jobs", ())]
    return WorkerInfo(**known)
