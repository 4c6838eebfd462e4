"""Schedules: when their ticks fall, and what each tick enqueues."""

from __future__ import annotations

import hashlib
import re
from datetime import datetime, timedelta, timezone
from typing import Any, Literal, NamedTuple
from zoneinfo import ZoneInfo

import msgpack
from cronsim import CronSim, CronSimError

from echomq import model
from echomq.errors import InvalidInput
from echomq.model import Options
from echomq.model.job import FOREVER, SECOND, moment
from echomq.queue import validation
from echomq.queue.validation import Duration
from echomq.tasks import envelope
from echomq.tasks.call import Call
from echomq.tasks.options import KEEP

MAX_PAYLOAD = 64 << 10
_HOUR = 3600 * SECOND
_LATE = 60 * SECOND  # With missed="skip", a tick later than this is missed.

Missed = Literal["latest", "skip", "all"]
Overlap = Literal["allow", "skip"]
_ALIASES = {
    "@yearly": "0 0 1 1 *",
    "@annually": "0 0 1 1 *",
    "@monthly": "0 0 1 * *",
    "@weekly": "0 0 * * 0",
    "@daily": "0 0 * * *",
    "@midnight": "0 0 * * *",
    "@hourly": "0 * * * *",
}


class Spec(NamedTuple):
    """What is stored of a schedule, as a msgpack map."""

    cron: str | None
    every: int
    tz: str
    missed: Missed
    overlap: Overlap
    options: dict[str, Any]
    payload: bytes
    headers: dict[str, Any]

    @classmethod
    def of(cls, schedule: model.Schedule) -> Spec:
        return cls(**msgpack.unpackb(schedule.spec))

    def first(self, schedule: model.Schedule) -> int:
        """Its next tick. Cron keeps to the calendar, wherever a step of the clock has put `due`."""
        due = schedule.due
        if schedule.fresh:
            return self.after(due, due)
        return self.after(due - 1, due) if schedule.shifted and self.cron else due

    def job(self, tick: int) -> tuple[Options, bytes]:
        """What it enqueues for a tick."""
        headers = {**self.headers, envelope.TICK: tick}
        tags = tuple(map(tuple, headers.pop(envelope.TAGS, ())))
        needs, costs = headers.pop(envelope.NEEDS, ("", ""))
        options = Options(**self.options, tags=tags, needs=needs, costs=costs)
        return options, envelope.with_headers(self.payload, headers)

    def after(self, time: int, anchor: int) -> int:
        """The first tick later than `time`. An interval keeps in step with `anchor`."""
        if self.cron is None:
            return anchor + ((time - anchor) // self.every + 1) * self.every
        local = moment(time).astimezone(ZoneInfo(self.tz))
        ticks = CronSim(self.cron, local)
        tick = _first_after(ticks, time)
        if tick > time + _HOUR and len(ticks.hours) == 24:
            # Where clocks move by half an hour, an hourly schedule would wait for one and a half.
            unmoved = local.astimezone(timezone(local.utcoffset() or timedelta()))
            if (sooner := _first_after(CronSim(self.cron, unmoved), time)) <= time + _HOUR:
                return sooner
        return tick


def _first_after(ticks: CronSim, time: int) -> int:
    """Asked within the hour that repeats when clocks go back, cronsim can answer with the past."""
    stamps = (round(tick.timestamp()) * SECOND for tick in ticks)
    return next((stamp for stamp in stamps if stamp > time), FOREVER)


class Recurring:
    """A schedule: a call to enqueue again and again. Give either `cron` or `every`.

    Pass it to `App.declare` in code, or to `App.schedule` at run time.

    Args:
        name: Identifies the schedule within the call's queue.
        call: A call from `Task.prepare`, with no id, dependency or fixed time. Its encoded
            arguments may take 64 KiB.
        cron: Five cron fields, six with seconds first, or an alias such as "@daily".
        every: The time between ticks.
        tz: The time zone of `cron`.
        missed: What runs after a time with no worker. "latest" runs the last missed tick, and "all"
            runs each one. "skip" runs the last one only if it is at most a minute late.
        overlap: With "skip", a tick is dropped while an earlier tick's job is unfinished.

    Raises:
        InvalidInput: The call, the timing or the time zone is not valid.

    Example:
        >>> weekly = Recurring("weekly", add.prepare(1, 2), cron="0 8 * * MON", tz="Asia/Tokyo")
        >>> app.schedule(weekly)
    """

    def __init__(
        self,
        name: str,
        call: Call[Any],
        *,
        cron: str | None = None,
        every: Duration | None = None,
        tz: str | ZoneInfo = "UTC",
        missed: Missed = "latest",
        overlap: Overlap = "allow",
    ) -> None:
        if not isinstance(call, Call) or call.parents or call.options.id:
            raise InvalidInput(
                "a schedule takes a call from task.prepare, with no id or dependency"
            )
        if call.options.at or call.options.expires_at:
            raise InvalidInput(
                "a schedule's call cannot name a fixed time: give delay= and expires= as durations"
            )
        if (cron is None) == (every is None):
            raise InvalidInput("a schedule takes either cron= or every=")
        if missed not in ("latest", "skip", "all") or overlap not in ("allow", "skip"):
            raise InvalidInput("missed is 'latest', 'skip' or 'all', and overlap 'allow' or 'skip'")
        self.name, self.queue = validation.text("a schedule's name", name), call.queue
        self.is_remote = call.task.is_remote
        # A 0.1.0 worker cannot fire a schedule with an option that it does not know.
        options = call.options._replace(tags=(), needs="", costs="")
        newer: dict[str, Any] = {envelope.TAGS: call.options.tags} if call.options.tags else {}
        if call.options.needs:
            newer[envelope.NEEDS] = call.options.needs, call.options.costs
        if overlap == "skip" and options.unique is None:
            options = options._replace(unique=f"@schedule {name}")
        spec = Spec(
            cron=None if cron is None else checked_cron(cron),
            every=0
            if every is None
            else max(validation.micros("every", every, positive=True), 1000),
            tz=_checked_zone(tz),
            missed=missed,
            overlap=overlap,
            options={k: v for k, v in options._asdict().items() if v != Options._field_defaults[k]},
            payload=validation.body("a schedule's payload", call.payload, MAX_PAYLOAD),
            headers={**(call.wiring.headers if call.wiring else {}), **newer},
        )
        self.has_default_keep = options.keep == KEEP
        # A new digest restarts a schedule, and the default was an hour when 0.1.0 made it.
        hashed = spec.options | {"keep": 3600} if self.has_default_keep else spec.options
        digest = hashlib.blake2b(
            msgpack.packb(spec._replace(options=hashed)._asdict()), digest_size=8
        )
        self.stored = model.Schedule(name, digest.hexdigest(), msgpack.packb(spec._asdict()))


def _checked_zone(zone: str | ZoneInfo) -> str:
    try:
        return ZoneInfo(str(zone)).key
    except (KeyError, ValueError, OSError):
        raise InvalidInput(
            f"unknown time zone {validation.shown(zone)}; try 'Europe/Berlin'"
        ) from None


def tick_of(schedule: model.Schedule, now: int) -> model.Tick:
    """What to do about a schedule that is due."""
    spec, due = Spec.of(schedule), schedule.due
    if (first := spec.first(schedule)) != due:
        return model.Tick(schedule.name, schedule.digest, due, first, None)
    following, tick = spec.after(due, due), due
    if following <= now and spec.missed != "all":
        following, tick = spec.after(now, due), _latest(spec, due, now)
    job = spec.job(tick) if spec.missed != "skip" or now - tick <= _LATE else None
    missed = tick != due or job is None
    return model.Tick(schedule.name, schedule.digest, due, following, job, tick, missed)


def _latest(spec: Spec, due: int, now: int) -> int:
    """The last tick up to `now`, by halving: a long gap may hold millions."""
    low, high = due, now
    while (following := spec.after(low, due)) <= now:
        low = following
        middle = (low + high) // 2
        if (tick := spec.after(middle, due)) <= now:
            low = tick
        else:
            high = middle
    return low


class ScheduleInfo(NamedTuple):
    """A stored schedule, as `App.schedules` lists it."""

    name: str
    """The schedule's name."""
    queue: str
    """The name of its queue."""
    task: str | None
    """The name of the task that it enqueues."""
    cron: str | None
    """Its cron expression, or None if it has an interval."""
    every: float | None
    """Its interval in seconds, or None if it has a cron expression."""
    tz: str
    """The name of its time zone."""
    missed: Missed
    """What it does about missed ticks. See `Recurring`."""
    overlap: Overlap
    """Whether a tick runs while an earlier job is unfinished. See `Recurring`."""
    next: datetime
    """When its next tick is due."""
    declared: bool
    """True if it is declared in code, and False if it was saved at run time."""

    @property
    def paused(self) -> bool:
        """Whether it is paused. If so, `next` is centuries away."""
        return self.next >= moment(FOREVER)

    @classmethod
    def of(cls, queue: str, schedule: model.Schedule) -> ScheduleInfo:
        spec = Spec.of(schedule)
        timing = spec.cron, spec.every / SECOND or None, spec.tz, spec.missed, spec.overlap
        task = envelope.task_name(spec.payload)
        return cls(
            schedule.name, queue, task, *timing, moment(spec.first(schedule)), schedule.declared
        )


class _Field(NamedTuple):
    name: str  # As cronsim's errors have it.
    unit: str
    values: range
    words: tuple[str, ...] = ()

    def position(self, text: str) -> int | None:
        """The place of a number or word among the values."""
        if text in self.words:
            return self.words.index(text)
        if self.name == "day-of-week" and text == "7":
            return 0
        return int(text) - self.values[0] if text.isdecimal() and int(text) in self.values else None

    def usage(self) -> str:
        words = f" or {self.words[0]} to {self.words[-1]}" if self.words else ""
        return (
            f"the {self.name} field takes {self.values[0]} to {self.values[-1]}{words}, "
            "or *, in lists (a,b), ranges (a-b) and steps (*/n)"
        )


_FIELDS = (
    _Field("second", "seconds", range(60)),
    _Field("minute", "minutes", range(60)),
    _Field("hour", "hours", range(24)),
    _Field("day-of-month", "days", range(1, 32)),
    _Field(
        "month",
        "months",
        range(1, 13),
        ("JAN", "FEB", "MAR", "APR", "MAY", "JUN", "JUL", "AUG", "SEP", "OCT", "NOV", "DEC"),
    ),
    _Field("day-of-week", "days", range(7), ("SUN", "MON", "TUE", "WED", "THU", "FRI", "SAT")),
)


def checked_cron(expression: str) -> str:
    """The expression to store. It is the one given, unless it is an alias or a range wraps."""
    cron = _ALIASES.get(validation.text("cron", expression).strip().lower(), expression)
    try:
        return _checked(cron)
    except ValueError as error:
        raise InvalidInput(f"bad cron expression {expression!r}: {error}") from None


def _checked(cron: str) -> str:
    given = cron.upper().split()
    if len(given) not in (5, 6):
        raise ValueError(
            "Wrong number of fields: write five (minute, hour, day of month, month, day of week), "
            f"six with seconds first, or one of {', '.join(_ALIASES)}"
        )
    fields = [
        ",".join(_term(field, term) for term in text.split(","))
        for field, text in zip(_FIELDS[-len(given) :], given, strict=True)
    ]
    cron = cron if fields == given else " ".join(fields)
    try:
        next(CronSim(cron, datetime.now()))
    except StopIteration:
        raise ValueError("it is never due") from None
    except CronSimError as error:
        usage = next((f.usage() for f in _FIELDS if str(error) == f"Bad {f.name}"), "")
        if "day-of-month" in usage:
            usage += ", and the month must have that day"
        raise ValueError(f"{error}: {usage}") from None
    return cron


def _term(field: _Field, term: str) -> str:
    """One item of a list. What is malformed is left for cronsim to refuse."""
    if not (parts := re.fullmatch(r"(\*|\w+)(?:-(\w+))?(?:/([0-9]+))?", term)):
        return term
    size, step = len(field.values), int(parts[3] or 1)
    if parts[3] and parts[1] in ("L", "LW"):
        raise ValueError(f"{parts[1]} is one day, and takes no step")
    if step > size:
        interval = "..." if field.unit == "months" else f"{field.unit}={step}"
        raise ValueError(
            f"the {field.name} field starts again after {size} {field.unit}, so it cannot count "
            f"to {step}: for an interval, use every=timedelta({interval}) or app.every"
        )
    first, last = field.position(parts[1]), field.position(parts[2] or "")
    if first is None or last is None or not step:
        return term
    if parts[2] == "7" and field.name == "day-of-week":
        return term  # Sunday, at the end of the week.
    if first <= last and not (parts[1] == "7" and field.name == "day-of-week"):
        return term
    places = range(first, first + (last - first) % size + 1, step)
    return ",".join(str(field.values[place % size]) for place in places)
