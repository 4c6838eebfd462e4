"""The state of one queue, and the draft that a command edits."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol, TypeVar

from echomq.model.job import (
    OWN_FLOW,
    Admission,
    Channel,
    Entries,
    Fault,
    Job,
    LinkEvent,
    Page,
    Side,
    State,
)
from echomq.model.persistent.champ import Champ
from echomq.model.persistent.sortedset import SortedSet
from echomq.model.persistent.timeline import Timeline
from echomq.model.tuning import KEPT_CAP, LATE_WITHIN, LONGEST_LISTING, LOST_FOR, SHARE_FOR

__all__ = [
    "Command",
    "DeadLimit",
    "Declared",
    "Handler",
    "Handlers",
    "LimiterState",
    "Message",
    "Period",
    "Presence",
    "QueueState",
    "Sample",
    "Schedule",
    "ScheduleLog",
    "ScheduleRun",
    "TaskTotals",
    "Totals",
]

Reply = TypeVar("Reply", covariant=True)
Rate = tuple[int, int]  # So much cost, in any window of this length.
Log = tuple[tuple[int, int], ...]  # When, and what cost.

SCHEDULE = "schedule "  # How the name of a declared item starts, unless it is a limit.


class LimiterState(NamedTuple):
    """The limits of a queue or a group, and how much of them is in use."""

    concurrency: int | None = None
    rate: Rate | None = None
    ordered: bool | None = None
    max_pending: int | None = None
    paused: bool = False
    held: int = 0  # Until when it may start no job.
    spent: Log = ()
    pending: int = 0
    active: int = 0
    holder: str | None = None  # The job that has an ordered group's order.
    holder_rank: int | None = None  # Its rank, while it is pending.
    rest: int = 0  # When its next job will fit its rate.
    turn: int = 0  # With `rank`, its place in `turns`; 0 when it has none.
    rank: int = 0
    weight: int | None = None  # How many turns a group takes before it goes to the back.
    served: int = 0  # How many of those it has taken,
    place: int = 0  # and the `turn` that it keeps for the rest, even while it can start no job.
    throttled: int = 0  # How many of its pending jobs are in subqueues.
    has_sleepers: bool = False  # Some of those subqueues wait for it to have room.

    @property
    def has_limits(self) -> bool:
        return {self.concurrency, self.rate, self.ordered, self.weight, self.max_pending} != {None}


NO_LIMITS = (LimiterState(), LimiterState())  # The queue's, and each group's by default.


class Subqueue(NamedTuple):
    """The pending jobs with the same needs and group. `wait_lists` explains the words."""

    place: str  # The list that it is on.
    rank: int
    turn: int
    size: int


class Shape(NamedTuple):
    clock: int = 0  # The latest turn that was served.
    size: int = 0  # How many subqueues it has.


class Holder(NamedTuple):
    """What a worker, or a `with` block, has of a named limiter."""

    id: str
    number: int
    places: int
    reserved: int
    deadline: int


class Waiter(NamedTuple):
    """One that a named limiter has refused, and sets room aside for."""

    queue: str
    blocker: str
    rank: int
    ticket: int
    cost: int  # Of its first job.
    places: int = 0  # How many jobs it asked for,
    demand: int = 0  # and their cost.
    since: int = 0  # From when room is set aside.
    told: int = 0  # When it will ask again. 0 once it is woken, or if another limiter refused it.
    deadline: int = 0

    @property
    def blocker_at(self) -> tuple[str, str]:
        return self.queue, self.blocker


class SharedLimiter(NamedTuple):
    """A named limiter, or one key of it."""

    concurrency: int | None = None
    rates: tuple[Rate, ...] | None = None  # The shortest window first.
    paused: bool = False
    held: int = 0
    is_defined: bool = False
    declared_concurrency: int | None = None
    declared_rates: tuple[Rate, ...] | None = None
    logs: tuple[tuple[int, Log], ...] = ()  # By window.
    credit: int = 0  # Refunded cost, to take off the next start that is reported.
    part_ends: int = 0  # While it is paced: until then,
    part_left: int = 0  # only so much more cost is granted.
    holders: tuple[Holder, ...] = ()
    waiters: tuple[Waiter, ...] = ()


class LimiterClock(NamedTuple):
    latest: int = 0
    stepped: int = 0  # How far it is ahead of a clock that has stepped back.
    stamp: int = 0
    heard: int = 0  # When a holder or an asker last called.
    grace_from: int = 0  # Leases that end after this
    grace_until: int = 0  # last at least until this.


class DeadLimit(NamedTuple):
    """How many dead jobs a queue keeps, and for how long after they died."""

    count: int | None = None  # type: ignore[assignment]
    age: int | None = None


class Totals(NamedTuple):
    """Lifetime counts."""

    completed: int = 0
    cancelled: int = 0
    failed: int = 0  # Attempts, whether retried or not.
    claimed: int = 0
    waited: int = 0  # Milliseconds that the claimed jobs had been pending.


class TaskTotals(NamedTuple):
    """One task's lifetime counts."""

    completed: int = 0
    """How many jobs completed."""
    cancelled: int = 0
    """How many jobs were cancelled."""
    dead: int = 0
    """How many jobs died."""
    failed: int = 0
    """How many attempts failed, whether retried or not."""


class Period(NamedTuple):
    """What one task did in a span of time. A histogram maps `bin_of` a duration to a count."""

    start: int
    counts: TaskTotals = TaskTotals()
    runs: Mapping[int, int] = {}
    waits: Mapping[int, int] = {}


class Handler(NamedTuple):
    """An outcome handler, as the store knows it."""

    name: str  # Of its task.
    states: tuple[State, ...]
    queue: str = ""  # Empty for that of the job that ended.
    tasks: tuple[str, ...] = ()  # The only ones that it hears of.
    options: Mapping[str, Any] = {}  # Its jobs' `Options`, but for those at their defaults.


class Handlers(NamedTuple):
    """Those of one app, and the names of its tasks."""

    handlers: tuple[Handler, ...] = ()
    tasks: tuple[str, ...] = ()


class Unsent(NamedTuple):
    """A notice that waits to be relayed."""

    number: int
    handler: str
    options: Mapping[str, Any]
    level: int
    head: bytes
    payload: bytes
    unsure: State | None  # How the job ended, if its task has yet to be read.


class FanOut(NamedTuple):
    """An event that one page of links has yet to get."""

    event: LinkEvent
    id: str
    side: Side
    page: int
    cause: str


class Message(NamedTuple):
    """An event for jobs of another queue. Numbers rise, so a repeat is recognised."""

    queue: str
    number: int
    event: LinkEvent
    ids: tuple[str, ...]
    cause: str
    gate: str = OWN_FLOW


class Schedule(NamedTuple):
    name: str
    digest: str  # A new one restarts it. The store does not read `spec`.
    spec: bytes
    due: int = 0
    fresh: bool = True  # `due` is when it was saved: its first tick is not worked out yet.
    declared: bool = False
    shifted: bool = False  # A step of the clock has moved `due`, perhaps off its calendar.


class ScheduleRun(NamedTuple):
    """What became of a tick, or of several in a row that made no job."""

    at: int  # When the first was due.
    outcome: str  # How its job ended, "skipped" or "missed". Empty until it has ended.
    id: str = ""  # Its job or, if it was skipped, the job that was in its way.
    ended: int = 0
    error: str = ""
    ticks: int = 1  # How many were skipped.
    manual: bool = False


class ScheduleLog(NamedTuple):
    """What outlasts a change to a schedule."""

    runs: tuple[ScheduleRun, ...] = ()  # Oldest first.
    failures: int = 0  # How many of its jobs have died since one completed.
    paused: int = 0  # Since when.
    anchor: int = 0  # While it is paused, the time that an interval keeps in step with.


class Declared(NamedTuple):
    """What one app's code declares of a queue, in the version that is in force."""

    id: str  # Empty for the app whose record is where 0.1.0 kept its only one.
    identity: bytes = b""  # How a worker knows its own app. The store does not read it.
    version: str = ""
    schedules: tuple[tuple[str, str], ...] = ()  # Name, digest.
    limits: tuple[LimiterState, LimiterState] = NO_LIMITS
    versions: tuple[str, ...] = ()  # Oldest first.
    waiting: frozenset[str] = frozenset()  # Its items that another app has owned instead.
    dead: DeadLimit = DeadLimit()

    def items(self) -> dict[str, Any]:
        """Each schedule's digest and limit's value, as in "schedule nightly" or "groups rate"."""
        limits = {
            f"{scope} {field}": value
            for scope, limiter in zip(("queue", "groups"), self.limits, strict=True)
            for field in ("concurrency", "rate", "ordered", "max_pending")
            if (value := getattr(limiter, field)) is not None
        }
        limits |= {f"dead {field}": n for field, n in self.dead._asdict().items() if n is not None}
        return limits | {SCHEDULE + name: digest for name, digest in self.schedules}

    def owned(self) -> dict[str, Any]:
        return {item: value for item, value in self.items().items() if item not in self.waiting}


class Presence(NamedTuple):
    """A worker's last heartbeat."""

    id: str
    until: int
    version: str
    info: bytes

    def is_live(self, now: int) -> bool:
        return now < self.until <= now + LONGEST_LISTING

    def is_late(self, now: int) -> bool:
        return now < self.until < now + LATE_WITHIN

    def is_lost(self, now: int) -> bool:
        return self.until <= now < self.until + LOST_FOR


class Sample(NamedTuple):
    at: int
    pending: int
    totals: Totals


class _Fields:
    name: str = "default"
    number: int = 1
    minted: tuple[int, int] = (-1, 0)  # The last id's milliseconds and sequence.
    floor: int = 0  # Where the attempts of an id that a caller brings start.
    latest: int = 0  # About the latest time that it has seen. Equal states may differ in it.
    totals: Totals = Totals()
    returned: Totals = Totals()  # Of the claims whose jobs were given back unstarted.
    suspended: int = 0  # Runs that neither completed nor failed, as with a snooze or a wait.
    kept: int = 0
    keeps: tuple[int, ...] = ()  # For how long recent outcomes are kept: each time once.
    cap: int | None = None
    dead_limit: DeadLimit = DeadLimit()
    share: int = 0  # Of the budget for outcomes, as it was at `shared_at`.
    shared_at: int = 0
    reported: int = 0  # The least that `kept` has been since its growth was last reported.
    leader: tuple[str, int, int] | None = None  # See `Lead`: its id, its progress, and when.

    rows: Champ[str, Job] = Champ()
    pending: SortedSet[tuple[int, str]] = SortedSet()  # Ungrouped: rank, id.
    active: Timeline = Timeline()  # By lease deadline.
    scheduled: Timeline = Timeline()
    blocked: Timeline = Timeline()
    dead: Timeline = Timeline()
    completed: Timeline = Timeline()  # This and the next: by when the outcome lapses.
    cancelled: Timeline = Timeline()
    timers: Timeline = Timeline()

    own: LimiterState = LimiterState()
    defaults: LimiterState = LimiterState()
    groups: Champ[str, LimiterState] = Champ()
    grouped: SortedSet[tuple[bytes, int, str]] = SortedSet()  # Group key, rank, id.
    group_order: SortedSet[tuple[bytes, str]] = SortedSet()  # Group key, id.
    turns: SortedSet[tuple[int, int, str]] = SortedSet()  # Rank, turn, group.
    backlog: SortedSet[tuple[int, str]] = SortedSet()  # Minus its pending jobs, group.
    turn: int = 0
    ungrouped_turn: int = 0
    sweep: bytes | None = None  # Groups after this key have not seen the new defaults.

    subqueues: Champ[str, Subqueue] = Champ()  # Their jobs are in `grouped`.
    wait_lists: SortedSet[tuple[str, int, int, bytes]] = SortedSet()  # List, rank, turn, subqueue.
    ready_counts: Champ[tuple[str, str], int] = Champ()  # By a shape with keys, and a group.
    shapes: Champ[str, Shape] = Champ()
    open_shapes: Timeline = Timeline()  # By turn.
    shape_turn: int = 0
    share_left: int = 0  # What rounding has kept from the subqueues' share of a claim.
    woken_at: int = 0  # The stamp of the latest `Reopen`.

    shared: Champ[str, SharedLimiter] = Champ()  # These four are only in the queue `LIMITERS`.
    shared_ids: SortedSet[tuple[bool, bytes]] = SortedSet()  # Whether it has a key, its id.
    limiter_timers: Timeline = Timeline()  # When all of a limiter's use will have run out.
    limiter_clock: LimiterClock = LimiterClock()

    uniques: Champ[str, tuple[str, int]] = Champ()  # The owner, and the end of a throttle.
    tags: SortedSet[tuple[str, str, str]] = SortedSet()  # Name, value, id.
    faults: Champ[str, tuple[Fault, ...]] = Champ()  # As they are stored: see `faults.expand`.
    texts: Champ[str, str] = Champ()  # The texts that faults share, by key.
    sharers: SortedSet[tuple[str, str]] = SortedSet()  # A key, and a job that uses it.
    text_keys: Champ[str, tuple[tuple[str, int], ...]] = Champ()  # By job: a key, its last fault.
    records: Champ[str, tuple[tuple[str, bytes], ...]] = Champ()
    entries: Champ[tuple[str, Channel], tuple[Entries, ...]] = Champ()  # In pages.

    pages: Champ[tuple[str, Side, int], Page] = Champ()
    gates: Champ[str, int] = Champ()  # How many pages of members each has.
    fan_outs: SortedSet[tuple[int, FanOut]] = SortedSet()
    outbox: SortedSet[Message] = SortedSet()
    last_message: int = 0  # The number of the last message.
    peers: Champ[str, int] = Champ()  # Linked queues, and the last message taken from each.

    receipts: Champ[str, tuple[str, Admission] | None] = Champ()  # None if it went as asked.
    forgotten: SortedSet[tuple[int, tuple[str, ...]]] = SortedSet()  # A mark, and receipts' keys.
    forgotten_count: int = 0
    senders: tuple[str, ...] = ()  # The labels of outboxes, oldest first.
    mark: int = 0  # That of the last `Forget`.
    deleted_mark: int = 0  # That of the last whose receipts were deleted.

    handlers: Mapping[str, Handlers] = {}  # By app.
    is_shared: bool = False  # It has handlers, and several apps.
    unsent: Mapping[str, tuple[Unsent, ...]] = {}  # By the queue that they are for.
    notified: Mapping[str, int] = {}  # The last notice taken from each queue.
    tasks: Mapping[str, TaskTotals] = {}
    open_periods: Mapping[str, Period] = {}  # By task: the counts that `periods` has yet to get.
    periods: Champ[tuple[str, int, int], Period] = Champ()  # By task, length and slot.

    schedules: Champ[str, Schedule] = Champ()
    ticks: Timeline = Timeline()
    schedule_logs: Champ[str, ScheduleLog] = Champ()
    shifting: tuple[int, int] | None = (
        None  # A step back, and the first tick that it has not moved.
    )
    workers: Champ[str, Presence] = Champ()
    lost: Mapping[int, Presence] = {}  # A ring of the workers whose listings ran out.
    losses: int = 0  # How many ever did.
    names: Timeline = Timeline()  # Of workers, by their last heartbeat.
    apps: Champ[str, Declared] = Champ()
    seen: Champ[str, int] = Champ()  # Each app's last heartbeat.
    revision: int = 0  # It rises whenever `apps` changes.
    history: tuple[Sample, ...] = ()
    returns: tuple[Sample, ...] = ()  # Of `returned`.


@dataclass(frozen=True, init=False, repr=False, eq=False)
class QueueState(_Fields):
    """An immutable queue. Versions share their structure, so keeping old ones is cheap.

    Args:
        name: The queue's name.
        number: The queue's number, which is part of each id that it mints.
    """

    def __init__(self, name: str = "default", number: int = 1) -> None:
        self.__dict__.update(name=name, number=number)

    def __eq__(self, other: object) -> bool:
        fields = _Fields.__annotations__.keys() - {"latest"}
        return isinstance(other, QueueState) and all(
            getattr(self, field) == getattr(other, field) for field in fields
        )

    def __repr__(self) -> str:
        return f"<QueueState {self.name!r} with {len(self.rows)} jobs>"


class Draft(_Fields):
    """The next state, while one command works on it. Fields are replaced, never changed."""

    def __init__(self, state: QueueState, now: int) -> None:
        self.__dict__.update(state.__dict__)
        self.now = now
        self.touched: dict[str, None] = {}  # Groups to review, in order.
        self.changed: list[str] = []  # Jobs that ended or made progress.
        self.named: dict[str, str] = {}  # The tasks of the jobs that a worker is settling, by id.
        self.read: dict[str, int] = {}  # The sizes of the long payloads that were read, by id.
        self.wake = False  # An idle worker should look again.

    def freeze(self) -> QueueState:
        state = object.__new__(QueueState)
        fields = state.__dict__
        fields.update(self.__dict__)
        del fields["now"], fields["touched"], fields["changed"], fields["wake"]
        del fields["named"], fields["read"]
        return state

    @property
    def kept_cap(self) -> int:
        if self.cap is not None:
            return self.cap
        is_shared = self.shared_at and abs(self.now - self.shared_at) < SHARE_FOR
        return min(self.share, KEPT_CAP) if is_shared else KEPT_CAP

    @property
    def pending_count(self) -> int:
        return len(self.pending) + len(self.grouped)


class Command(Protocol[Reply]):
    """A transition, with a Lua script of the same name."""

    def apply(self, q: Draft) -> Reply: ...
