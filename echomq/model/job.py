"""A job, and the values that describe it.

Inside the store, times and durations are whole microseconds, and 0 means "none".
"""

from __future__ import annotations

from datetime import UTC, datetime, timedelta
from enum import IntFlag, StrEnum
from typing import Any, NamedTuple

from msgspec import Struct, structs

__all__ = [
    "Admission",
    "Channel",
    "Ending",
    "Entries",
    "Extent",
    "Fault",
    "Job",
    "LinkEvent",
    "Page",
    "Receipt",
    "RunEnd",
    "RunStart",
    "Side",
    "State",
    "Verdict",
    "Wake",
]

_UNIX_EPOCH = datetime(1970, 1, 1, tzinfo=UTC)
SECOND = 1_000_000
FOREVER = 9_000_000_000_000_000  # Exact as a double, which is what Lua and scores use.
STREAM_KEEP = 60  # Seconds for which a job with chunks is kept at least, for readers to catch up.
OWN_FLOW = "-"  # Stands for a gate, on the links that a flow was admitted with.

Tags = tuple[tuple[str, str], ...]  # Names and values, sorted by name.


class State(StrEnum):
    """The state of a job. Each member is equal to its name in lower case."""

    SCHEDULED = "scheduled"
    """It is due later, because of a delay, a retry or a sleep."""
    BLOCKED = "blocked"
    """It is waiting for other jobs or for a signal."""
    PENDING = "pending"
    """It can start as soon as a worker and its limits allow."""
    ACTIVE = "active"
    """A worker holds it."""
    COMPLETED = "completed"
    """It succeeded."""
    DEAD = "dead"
    """It failed for good. It stays stored, so that you can replay it."""
    CANCELLED = "cancelled"
    """It was cancelled, or expired before it started."""


KEPT = frozenset({State.COMPLETED, State.CANCELLED})  # Outcomes, which last for their `keep`.
FINISHED = KEPT | {State.DEAD}


class Admission(StrEnum):
    """What an enqueue did."""

    ENQUEUED = "enqueued"
    """It added a new job."""
    DUPLICATE = "duplicate"
    """It added nothing, because an earlier job has the same id or unique key."""
    REPLACED = "replaced"
    """It gave its arguments to an earlier, debounced job."""


class Verdict(StrEnum):
    OK = "ok"
    STALE = "stale"  # The job is not in the state, or under the token, that the command needs.
    GONE = "gone"  # The job is absent or finished.
    CANCELLING = "cancelling"  # The job is active, and has been asked to stop.
    TAKEN = "taken"  # Its unique key, or the name of a record, is in use.
    STRANDED = "stranded"  # It died of a dependency, which has to be replayed instead.
    FULL = "full"  # It has as many records, or bytes of entries, as a job may.


class Wake(IntFlag):
    """What else wakes a blocked job whose parallel branches wait for different things."""

    SIGNAL = 1  # Any signal.
    GATHER = 2  # The last child of any one gather ends.
    FAILURE = 4  # Any child ends badly.


class Receipt(NamedTuple):
    """The answer to `Queue.enqueue`."""

    id: str
    """The id of the new job or, for a duplicate, of the earlier one."""
    admission: Admission
    """Whether a job was added."""


class Channel(StrEnum):
    """What a job's entries are appended to. Each is named for its field of `Job`."""

    STREAM = "stream"
    LOG = "log"


class Extent(NamedTuple):
    """How many entries, pages and bytes a job has in one channel."""

    length: int = 0
    pages: int = 0
    size: int = 0


class Entries(NamedTuple):
    """Packed entries, and how many come before them."""

    after: int
    data: bytes


NO_ENTRIES = Extent()


class RunStart(NamedTuple):
    """The start of one lease."""

    token: int
    started: int  # When it was claimed.
    worker: int  # Its `worker_key`, or 0 if that is not known.


class Ending(StrEnum):
    """How a run ended, if not by completing."""

    FAILED = "failed"
    LOST = "lost"
    SNOOZED = "snoozed"
    INTERRUPTED = "interrupted"  # Its worker shut down, or could not reach the store.
    CANCELLED = "cancelled"
    SLEPT = "slept"
    WAITED = "waited"  # For a signal.
    GATHERED = "gathered"  # It waited for its children.
    FULL = "full"  # The server had no room for what it writes.
    QUEUE_FULL = "queue-full"  # A queue had no room for a job that it enqueues.
    DEFERRED = "deferred"  # The worker could not start its handler.


RESTARTED = frozenset({Ending.SNOOZED, Ending.INTERRUPTED})  # With no failure counted.
SUSPENDED = frozenset(
    {Ending.SLEPT, Ending.WAITED, Ending.GATHERED, Ending.FULL, Ending.QUEUE_FULL}
)


class RunEnd(NamedTuple):
    """The end of a lease that did not complete its job, and was not given back unstarted."""

    token: int
    how: Ending
    attempt: int  # As `current().attempt` had it.
    took: int
    delay: int  # Until it was next due, or until its wait would time out.


class Job(Struct, frozen=True, gc=False, repr_omit_defaults=True):
    """A stored job, as a `Queue` returns it.

    It holds only plain values, so the garbage collector need not visit it, nor any tree of jobs.
    """

    id: str
    """The job's id."""
    state: State
    """Its state."""
    attempts: int
    """The token of its current or latest lease. To count failures, use `failures`."""
    at: int  # When it entered this state; while scheduled, when it falls due.
    keep: int
    """For how many seconds its outcome is stored."""
    payload: bytes
    """The bytes that were enqueued."""
    result: bytes = b""
    """The bytes that it completed with."""
    group: str | None = None
    """Its group, or None."""
    priority: int = 0
    """Its priority. Higher starts first."""
    cost: int = 1
    """How much of a rate each attempt uses."""
    failures: int = 0
    """How many attempts have failed since it was enqueued or replayed."""
    lost: int = 0
    """How many of its leases have run out since it was enqueued or replayed."""
    last_error: str | None = None
    """The text of its last error."""
    progress: bytes | None = None
    """Its last report of progress."""
    cancelling: bool = False
    unique: str | None = None
    """Its unique key, or None."""
    latest: int = 0  # How far a debounce may put it off.
    expires: int = 0
    deferred: int = 0  # Since when workers have not known its task.
    leaked: bool = False  # It once lost a lease, so an old holder may be alive.
    faults: int = 0  # How many failures were ever recorded.
    records: int = 0
    stream: Extent = NO_ENTRIES
    log: Extent = NO_ENTRIES
    weight: int = 0  # Bytes of its faults, records, tags and entries.
    awaiting: str | None = None  # The signal that it is blocked on.
    wake_on: int = 0  # `Wake` flags, while it is blocked.
    woken: bool = False  # A `Wake` event came while it ran, so its handler may have missed that.
    signalled: tuple[int, ...] = ()  # For each signal since it last blocked: record number, time.
    waiting: int = 0  # Dependencies that have not ended.
    gathers: tuple[tuple[str, int], ...] = ()  # How many of those are behind each gather's gate.
    broken: int = 0  # Dependencies that ended badly.
    cause: str | None = None  # Why the first of those did.
    hears: str = ""  # The gates whose jobs' events it counts, with spaces between.
    tolerant: bool = False  # It runs however its dependencies end.
    stranded: bool = False  # It is dead because a dependency is.
    staged: bool = False  # Its flow may not be whole yet, so it must not end.
    due: int = 0  # The earliest that it may start, once unblocked.
    pins: int = 0  # Dependants that still need its result.
    parents: int = 0  # Pages of links to its dependencies.
    dependants: int = 0  # Pages of links to the jobs that depend on it.
    notice: int = 0  # 1 if it tells a handler how a job ended; 2 if that job was a notice too.
    depth: int = 0  # If it was written in a full server's headroom, how far along its work is.
    full: int = 0  # How many times in a row it was put off because the server or a queue is full.
    stalled: int = 0  # The token of the attempt that is waiting for room in mid-run.
    full_queue: str | None = None  # If those two are for a cap: its queue, a space, its group.
    tags: Tags = ()
    """Its tags, as pairs of a name and a value."""
    runs: tuple[RunStart, ...] = ()  # The last few. A lease is listed once it is renewed or ends.
    ends: tuple[RunEnd, ...] = ()  # The last few.
    restarts: int = 0  # How many runs ever ended in a way that is `RESTARTED`.
    also_awaiting: tuple[str, ...] = ()  # The other signals that its branches are blocked on.
    lease_expired: bool = False  # It is active and nobody has reaped it; only in replies to reads.
    schedule: str | None = None  # The schedule that made it.
    tick: int = 0  # When that was due; 0 if it was run by hand.
    needs: str = ""  # Its named limiters and their keys: see `wait_lists`.
    costs: str = ""  # For each of those, with spaces between. Empty if all are 1.
    first_child: int = 0  # Which of its pages of `parents` is the first of a gather, from 1.
    orphaned: bool = False  # It was cancelled with the last job that needed it.
    start_by: tuple[int, ...] = ()  # The token of the claim that ended its `expires`; that time.
    waited: int = 0  # How long it had been pending; only in the reply to a claim that asks.

    def _replace(self, **changes: Any) -> Job:
        return structs.replace(self, **changes)

    @property
    def since(self) -> datetime:
        """When it entered its state or, while scheduled, when it falls due."""
        return moment(self.at)

    @property
    def lifetime(self) -> int:
        """For how long its outcome is stored."""
        return max(self.keep, STREAM_KEEP if self.stream.length else 0) * SECOND

    @property
    def live_children(self) -> int:
        """How many of its gathers' children would be cancelled with it."""
        return self.waiting if self.first_child and self.state not in KEPT else 0

    def extent(self, channel: Channel) -> Extent:
        """How much its stream or its log holds."""
        return self.log if channel is Channel.LOG else self.stream

    @property
    def last_run(self) -> RunStart | None:
        """Its current or latest attempt, if that is known."""
        last = self.runs[-1] if self.runs else None
        if last and last.token == self.attempts:
            return last
        if self.state is State.ACTIVE:
            return RunStart(self.attempts, self.at, 0)
        return None if self.state is State.COMPLETED else last

    @property
    def last_end(self) -> RunEnd | None:
        """How its latest lease ended, if that is known."""
        return self.ends[-1] if self.ends and self.ends[-1].token == self.attempts else None

    @property
    def signals(self) -> list[str]:
        """The names of the signals that it is blocked on."""
        others = self.also_awaiting if self.last_end else ()  # Release 0.1.0 leaves old ones.
        records = (self.awaiting, *others) if self.awaiting else ()
        return sorted(r.removeprefix("signal:") for r in records if r.startswith("signal:"))

    @property
    def full_place(self) -> tuple[str, str | None]:
        """The queue and the group in `full_queue`."""
        queue, _, group = (self.full_queue or "").partition(" ")
        return queue, group or None

    @property
    def times_run(self) -> int:
        """Claims that were given back do not count, nor does going on after a durable wait."""
        last = next((end for end in self.ends[::-1] if end.how is not Ending.DEFERRED), None)
        if self.state in (State.ACTIVE, State.COMPLETED):
            is_midway = True
        elif last:
            is_latest = last.attempt > self.failures + self.lost
            is_midway = is_latest and last.how in SUSPENDED | {Ending.CANCELLED}
        else:  # Release 0.1.0 notes no ends.
            is_midway = bool(self.records and not self.deferred) and self.attempts > self.faults
        return self.faults + self.restarts + is_midway

    def has_lapsed(self, now: int) -> bool:
        """Whether it is an outcome that is past its keep, and only waits to be trimmed."""
        is_kept = self.state in KEPT and not self.pins
        return is_kept and self.at + self.lifetime <= now


class Fault(NamedTuple):
    """One failed or lost attempt."""

    at: int
    """When it happened, in microseconds since 1970."""
    token: int
    """The token of the attempt's lease."""
    error: str
    """The error, as text."""
    traceback: str
    """Its traceback, if it has one."""


class Page(NamedTuple):
    """Links from one job to some jobs of one queue."""

    queue: str
    ids: tuple[str, ...]
    gate: str = OWN_FLOW  # On a child's link to the job that adopted it, the child's gate.


class Side(StrEnum):
    PARENTS = "<"
    DEPENDANTS = ">"
    MEMBERS = "*"  # The jobs behind a gate.


class LinkEvent(StrEnum):
    """What a job tells the jobs that it is linked to."""

    DONE = "done"
    BROKE = "broke"
    AGAIN = "again"  # It was dead, and is live once more.
    RELEASE = "release"  # It no longer needs your result or, with a cause, you.
    OPEN = "open"  # The flow is whole: you may start.
    DISCARD = "discard"  # The flow never will be.
    DROP = "drop"  # Sent to nobody: the page itself is deleted.


def moment(microseconds: int) -> datetime:
    return _UNIX_EPOCH + timedelta(0, 0, microseconds)
