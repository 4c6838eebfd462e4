"""What an operator looks for: late and lost workers, stopped groups, and failing schedules."""

from collections.abc import Iterable
from enum import StrEnum
from typing import NamedTuple

from echomq.model.job import FOREVER
from echomq.model.state import Draft, LimiterState, Presence
from echomq.model.tuning import BATCH, MAX_LOST_WORKERS, NAMES_AT_ONCE

__all__ = ["FindNames", "ListNames", "NameKind", "Presences", "Status", "StatusCounts"]


def lose_worker(q: Draft, id: str) -> None:
    """Its listing has run out."""
    q.lost = {**q.lost, q.losses % MAX_LOST_WORKERS: q.workers[id]}
    q.workers, q.losses = q.workers.delete(id), q.losses + 1


def forget_loss(q: Draft, id: str) -> None:
    q.lost = {place: worker for place, worker in q.lost.items() if worker.id != id}


def live_and_lost(workers: Iterable[Presence], now: int) -> list[Presence]:
    """The live ones, and as many of the latest lost ones as a queue remembers."""
    latest = sorted(workers, key=lambda worker: (-worker.until, worker.id))
    lost = [worker for worker in latest if worker.is_lost(now)]
    return [worker for worker in latest if worker.is_live(now)] + lost[:MAX_LOST_WORKERS]


class Presences(NamedTuple):
    """The time, and the last heartbeat of each worker that is live or lost."""

    def apply(self, q: Draft) -> tuple[int, list[Presence]]:
        lost = (w for w in q.lost.values() if w.is_lost(q.now))  # The clock may have stepped back.
        return q.now, live_and_lost([*q.workers.values(), *lost], q.now)


class NameKind(StrEnum):
    GROUPS = "groups"  # Those that have jobs pending or active, or any state of their own.
    STOPPED_GROUPS = "stopped"  # Paused or held.
    LIMITED_GROUPS = "limited"  # With limits of their own.
    SCHEDULES = "schedules"
    FAILING_SCHEDULES = "failing"
    PAUSED_SCHEDULES = "paused"


def _stopped_until(limiter: LimiterState) -> int:
    return FOREVER if limiter.paused else limiter.held


def _names(q: Draft, kind: NameKind) -> list[str]:
    """By name, but stopped groups by how long they are stopped for, the longest first."""
    match kind:
        case NameKind.STOPPED_GROUPS:
            stops = sorted((-_stopped_until(limiter), name) for name, limiter in q.groups.items())
            return [name for until, name in stops if -until > q.now]
        case NameKind.LIMITED_GROUPS:
            return sorted(name for name, own in q.groups.items() if own.has_limits)
        case NameKind.FAILING_SCHEDULES:
            return sorted(name for name, log in q.schedule_logs.items() if log.failures)
        case NameKind.PAUSED_SCHEDULES:
            return sorted(name for name, schedule in q.schedules.items() if schedule.due >= FOREVER)
    return sorted(q.groups if kind is NameKind.GROUPS else q.schedules)


class ListNames(NamedTuple):
    """A page from an index: of stopped or limited groups, or of failing or paused schedules."""

    kind: NameKind
    offset: int = 0
    limit: int = BATCH

    def apply(self, q: Draft) -> list[str]:
        return _names(q, self.kind)[self.offset : self.offset + min(self.limit, BATCH)]


class FindNames(NamedTuple):
    """Look through some schedules or groups for the names that have `text` in them.

    The case of ASCII letters is ignored. Replies with those names, the next cursor or "", and how
    many there are to look through in all. Only a whole search is specified, not its steps.
    """

    kind: NameKind
    text: str = ""
    cursor: str = ""

    def apply(self, q: Draft) -> tuple[list[str], str, int]:
        start, names = int(self.cursor or 0), _names(q, self.kind)
        end, part = start + NAMES_AT_ONCE, self.text.encode().lower()
        found = sorted(name for name in names[start:end] if part in name.encode().lower())
        total = len(q.schedules if self.kind is NameKind.SCHEDULES else q.groups)
        return found, str(end) if end < len(names) else "", total


class StatusCounts(NamedTuple):
    workers: int  # Live, and not late.
    late_workers: int
    lost_workers: int
    paused_groups: int
    held_groups: int
    limited_groups: int
    failing_schedules: int
    paused_schedules: int
    # Whether to list groups with `ListNames` and not `FindNames`: there are many, and a worker has
    # added those that 0.1.0 changed to the indexes.
    groups_indexed: bool


class Status(NamedTuple):
    def apply(self, q: Draft) -> StatusCounts:
        _, workers = Presences().apply(q)
        late = sum(worker.is_late(q.now) for worker in workers)
        lost = sum(worker.is_lost(q.now) for worker in workers)
        paused = sum(limiter.paused for limiter in q.groups.values())
        return StatusCounts(
            workers=len(workers) - late - lost,
            late_workers=late,
            lost_workers=lost,
            paused_groups=paused,
            held_groups=len(_names(q, NameKind.STOPPED_GROUPS)) - paused,
            limited_groups=len(_names(q, NameKind.LIMITED_GROUPS)),
            failing_schedules=len(_names(q, NameKind.FAILING_SCHEDULES)),
            paused_schedules=len(_names(q, NameKind.PAUSED_SCHEDULES)),
            groups_indexed=len(q.groups) > BATCH,
        )
