"""The backlogs of outboxes, as the workers that relay them last measured them."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, fields, replace
from typing import Any

from echomq.inspection.workers import WorkerInfo, workers
from echomq.queue import Bus
from echomq.wording import many

__all__ = ["OutboxInfo", "outboxes"]

SLOW_AFTER = 60.0


@dataclass(frozen=True)
class OutboxInfo:
    """The backlog of one outbox, as its workers last reported it."""

    id: str
    """The same for all the workers that relay these rows."""
    name: str
    """The outbox's name, for people."""
    waiting: int = 0
    """How many rows have not been sent, including failing ones."""
    is_estimate: bool = False
    """Whether there may be more, as only the first 10,000 are counted."""
    oldest: float = 0
    """The seconds since the oldest waiting row was written."""
    failing: int = 0
    """How many rows were refused, up to 10,000."""
    error: str = ""
    """The error of the oldest failing row."""
    problem: str = ""
    """Why a worker cannot use the table."""
    is_reachable: bool = True
    """Whether some worker can use the table. If not, the figures are unknown."""
    stranded: str = ""
    """Another destination, whose rows nobody relays."""
    age: float = 0
    """The seconds since this was measured."""

    def __str__(self) -> str:
        if not self.is_reachable:
            return "its backlog is unknown"
        about, oldest = "about " * self.is_estimate, f", the oldest for {self.oldest:,.0f} s"
        return f"{about}{many(self.waiting, 'row')} waiting{oldest * bool(self.waiting)}"

    def warnings(self) -> dict[str, str]:
        """What needs attention, each with any advice."""
        found = {self.problem: ""} if self.problem else {}
        if self.failing:
            text = f"{many(self.failing, 'row')} cannot be sent: {self.error}"
            found[text] = "echomq outbox list MODULE:APP --failing"
        elif self.oldest > SLOW_AFTER:
            found[str(self)] = "echomq outbox list MODULE:APP"
        if self.stranded:
            text = f"nobody relays its rows for {self.stranded}"
            found[text] = f"if they are this app's: echomq outbox adopt MODULE:APP {self.stranded}"
        return found


_FIELDS = {each.name for each in fields(OutboxInfo)}


def outboxes(bus: Bus, queues: Sequence[str] = ()) -> list[OutboxInfo]:
    """Return the backlog of each outbox that a live worker relays.

    Args:
        bus: The connection, such as `app.bus`.
        queues: Ask only the workers of these queues. The default is all.
    """
    return outboxes_of(workers(bus, queues))


def outboxes_of(found: Iterable[WorkerInfo]) -> list[OutboxInfo]:
    """Each once, with the latest figures and any worker's problem."""
    reports: dict[str, list[OutboxInfo]] = {}
    for worker in found:
        for said in worker.outboxes if worker.presence == "live" else ():
            reports.setdefault(said["id"], []).append(_read(said, worker.heartbeat_age))
    merged = [
        replace(
            min(each, key=lambda info: (not info.is_reachable, info.age)),
            problem=next((info.problem for info in each if info.problem), ""),
        )
        for each in reports.values()
    ]
    return sorted(merged, key=lambda info: (info.name, info.id))


def _read(said: Mapping[str, Any], heartbeat_age: float) -> OutboxInfo:
    info = OutboxInfo(**{name: value for name, value in said.items() if name in _FIELDS})
    return replace(info, age=info.age + heartbeat_age, is_reachable=not info.problem)
