"""Named limiters: their use against their limits, who waits for them, and changing them."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta

from echomq import model
from echomq.inspection.demand import demand_and_waits
from echomq.inspection.limited_jobs import LimiterWait, read_uses
from echomq.inspection.queues import QueueSummary
from echomq.inspection.settings import LIMITER_SETTINGS, SettingValue, parse_settings
from echomq.model import LIMITERS, LimiterUse
from echomq.model.job import SECOND
from echomq.model.tuning import BATCH
from echomq.queue import Bus, validation
from echomq.queue.limiters import wake
from echomq.queue.needs import Need
from echomq.queue.reasons import rate_text
from echomq.styles import BLOCKING, block

__all__ = [
    "KeyPage",
    "LimiterSummary",
    "RateUse",
    "change_limiter",
    "limiter",
    "limiter_keys",
    "limiter_settings",
    "limiters",
]


@dataclass(frozen=True)
class RateUse:
    rate: str  # Such as "500/min".
    amount: int
    window: float
    used: int  # The cost in the window now, with what is reserved for jobs about to start.


@dataclass(frozen=True)
class LimiterSummary:
    """A limiter or one of its keys. A limiter's use leaves out that of its keys."""

    name: str
    key: str | None
    is_defined: bool  # If not, nobody has given its name limits, and its jobs wait.
    concurrency: int | None
    active: int  # How many places are held.
    rates: list[RateUse]
    has_own_limits: bool
    paused: bool  # A key is also stopped while its name is.
    held_until: datetime | None
    keys: int  # Those that are in use, or have limits or a pause of their own.
    queues: list[LimiterWait]  # Those with pending jobs that need it. Empty for a key.
    refused: list[str]  # The queues that it has just refused.
    outside: int  # How many callers outside a job it has just refused.

    @property
    def pending(self) -> int:
        return sum(wait.pending for wait in self.queues)

    @property
    def exists(self) -> bool:
        """False for a name that nothing is known of, as after a typing mistake."""
        return bool(self.is_defined or self.paused or self.held_until or self.keys or self.queues)

    @property
    def is_full(self) -> bool:
        has_no_place = self.concurrency is not None and self.active >= self.concurrency
        return has_no_place or any(rate.used >= rate.amount for rate in self.rates)

    @property
    def status(self) -> str:
        """One of undefined, paused, held, full and open."""
        if not self.is_defined:
            return "undefined"
        stopped = "paused" if self.paused else "held" if self.held_until else ""
        return stopped or ("full" if self.is_full else "open")

    @property
    def limits(self) -> str:
        """Empty if there are none."""
        places = [f"{self.concurrency:,} at once"] if self.concurrency else []
        return ", ".join(places + [rate.rate for rate in self.rates])


@dataclass(frozen=True)
class KeyPage:
    keys: list[LimiterSummary]
    cursor: str | None  # Pass it back as `after` for more.


def _summary(bus: Bus, use: LimiterUse, waits: Sequence[LimiterWait] = ()) -> LimiterSummary:
    name, _, key = use.id.partition(" ")
    now = datetime.fromtimestamp(bus.backend.clock(), UTC)
    return LimiterSummary(
        name=name,
        key=key or None,
        is_defined=use.is_defined,
        concurrency=use.concurrency,
        active=use.places,
        rates=[
            RateUse(rate_text(rate), rate[0], rate[1] / SECOND, used)
            for rate, used in zip(use.rates, use.used, strict=True)
        ],
        has_own_limits=any(use.own),
        paused=use.paused,
        held_until=now + timedelta(microseconds=use.held_for) if use.held_for else None,
        keys=use.keys,
        queues=[wait for wait in waits if wait.limiter == use.id],
        refused=sorted({*use.waiting} - {""}),
        outside=use.waiting.count(""),
    )


def _waits(bus: Bus) -> list[LimiterWait]:
    return [wait for name in bus.queue_names() for wait in demand_and_waits(bus.queue(name))[1]]


def _stored(bus: Bus) -> Iterator[LimiterUse]:
    after = ""
    while True:
        yield from (page := bus.backend.run(LIMITERS, model.ReadLimiters(after=after)))
        if len(page) < BATCH:
            return
        after = page[-1].id


def limiters(bus: Bus, queues: Sequence[QueueSummary] | None = None) -> list[LimiterSummary]:
    """By name: those that are stored, and those that pending jobs need, of `queues` or of all."""
    waits = _waits(bus) if queues is None else [w for queue in queues for w in queue.limiters]
    uses = {use.id: use for use in _stored(bus)}
    uses |= read_uses(bus.backend, {w.limiter: 1 for w in waits if w.limiter not in uses})
    found = (_summary(bus, uses[name], waits) for name in sorted(uses))
    return [each for each in found if each.exists]


def _id(name: str, key: str | None) -> str:
    checked = None if key is None else validation.text("key", key)
    return Need(validation.plain_name("a limiter's name", name), checked).id


def _read(bus: Bus, id: str) -> LimiterUse:
    return bus.backend.run(LIMITERS, model.ReadLimiters([id]))[0]


def limiter(bus: Bus, name: str, key: str | None = None) -> LimiterSummary:
    """One limiter, or one of its keys, whether or not it `exists`."""
    return _summary(bus, _read(bus, _id(name, key)), _waits(bus) if key is None else ())


def limiter_keys(bus: Bus, name: str, *, after: str | None = None, limit: int = 50) -> KeyPage:
    """A page of up to 255 of a limiter's stored keys, in order."""
    most = validation.whole("limit", limit, 1, BATCH - 1)
    start = "" if after is None else _id(name, after)
    command = model.ReadLimiters(keys_of=_id(name, None), after=start, limit=most + 1)
    keys = [_summary(bus, use) for use in bus.backend.run(LIMITERS, command)]
    return KeyPage(keys[:most], keys[most - 1].key if len(keys) > most else None)


def limiter_settings(bus: Bus, name: str, key: str | None = None) -> list[SettingValue]:
    """The limits that a limiter, or one of its keys, has of its own."""
    use = _read(bus, _id(name, key))
    defaults = model.Rules(None, None) if key is None else _read(bus, name).own
    return [
        SettingValue(s, *(s.text(getattr(r, s.field)) for r in (use.own, use.declared, defaults)))
        for s in LIMITER_SETTINGS
    ]


def change_limiter(bus: Bus, name: str, texts: Mapping[str, str], key: str | None = None) -> None:
    """Set each limit that is named in `texts`; "none" lifts one. A bad value changes no other."""
    if changes := parse_settings(LIMITER_SETTINGS, texts):
        wakes = bus.backend.run(LIMITERS, model.ChangeLimiter(_id(name, key), changes))
        block(wake(BLOCKING, bus.backend, wakes))
