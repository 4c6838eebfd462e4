"""Named limiters, which any queue's jobs may need. All are in the state of the queue `LIMITERS`.

So one command takes from several limiters at once, or from none, and there can be no deadlock.
A limiter's id is its name, or its name, a space and a key. Each key has the limits of its name.

Rates hold for when jobs really start. Cost that is granted is `reserved`, and counts in every
window until its holder reports the start. Only then does it begin to age.

A queue that is refused is listed as a waiter. Room is set aside for waiters in the order of their
tickets, an equal share for each, and whoever frees room is told which of them to wake.

While any wait, a short rate is paced: given out in parts, so that each queue's turn comes round
more than once in a window.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from itertools import islice
from typing import Any, NamedTuple

from echomq.model import limits
from echomq.model.job import FOREVER
from echomq.model.state import Draft, Holder, LimiterState, Log, Rate, SharedLimiter, Waiter
from echomq.model.tuning import (
    BATCH,
    LONGEST_PACED,
    MOST_PACED,
    OUTAGE,
    PACED_PARTS,
    PARTS_PER_WINDOW,
    PATIENCE,
    SHORT_OUTAGE,
    SHORTEST_PACED,
)

__all__ = ["LIMITERS", "ChangeLimiter", "LimiterUse", "ReadLimiters", "Rules", "Spend", "Wakes"]

LIMITERS = "#limiters"  # No queue can have this name.
UNUSED = SharedLimiter()


class Wakes(NamedTuple):
    stamp: int  # It rises with each command, so a queue can tell which of two replies is later.
    waiters: list[tuple[str, str]]  # A queue, and the blocker to reopen there.


class Usage:
    """One limiter while a command works on it, with the limits that are in force for it."""

    def __init__(self, id: str, stored: SharedLimiter, base: Usage | None, now: int) -> None:
        self.id, self.base, self.now = id, base or self, now
        self.own = stored._replace(held=stored.held if stored.held > now else 0)
        if stored.part_ends <= now:
            self.own = self.own._replace(part_ends=0, part_left=0)
        self.may_pace = False
        self.holders = {holder.id: holder for holder in stored.holders}
        self.waiters = [waiter for waiter in stored.waiters if waiter.deadline > now]
        self.logs = {window: LimiterState(spent=spent) for window, spent in stored.logs}
        self.apply_rules()

    def apply_rules(self) -> None:
        """A new window starts from the log that covers it best, so that nothing is forgotten."""
        self.concurrency = self.own.concurrency or self.base.own.concurrency
        self.rates = self.own.rates or self.base.own.rates or ()
        old, self.logs = self.logs, {}
        for rate in self.rates:
            covering = min((w for w in old if w >= rate[1]), default=max(old, default=0))
            spent = limits.unexpired(old.get(covering, limits.IDLE), rate, self.now)
            self.logs[rate[1]] = LimiterState(spent=spent)

    @property
    def places(self) -> int:
        return sum(holder.places for holder in self.holders.values())

    @property
    def reserved(self) -> int:
        return sum(holder.reserved for holder in self.holders.values())

    @property
    def is_stopped(self) -> bool:
        return self.own.paused or bool(self.own.held)

    @property
    def part(self) -> int:
        """How much cost one part has, if it is paced."""
        amount, window = self.rates[0] if self.rates else (0, 0)
        is_paced = self.may_pace and SHORTEST_PACED <= window <= LONGEST_PACED
        return -(-amount // PACED_PARTS) if is_paced and amount <= MOST_PACED else FOREVER

    @property
    def part_left(self) -> int:
        return self.own.part_left if self.own.part_ends else self.part

    def part_left_for(self, me: Waiter) -> int:
        """One that needs two limiters might never find a part open in both."""
        return self.part_left if self.now < me.ticket + LONGEST_PACED else FOREVER

    def use_part(self, cost: int) -> None:
        """One that fills the window is shorter, or a late one would hold up the next opening."""
        if (left := self.part_left) == FOREVER:
            return
        if not (ends := self.own.part_ends):
            amount, window = rate = self.rates[0]
            is_last = self.used(rate) + cost >= amount
            ends = self.now + window // PARTS_PER_WINDOW // (2 if is_last else 1)
        self.own = self.own._replace(part_ends=ends, part_left=max(left - cost, 0))

    def used(self, rate: Rate) -> int:
        return self.reserved + sum(cost for _, cost in self.logs[rate[1]].spent)

    def spend(self, cost: int, lag: int = 0) -> None:
        for rate in self.rates if cost else ():
            self.logs[rate[1]] = limits.spend(self.logs[rate[1]], rate, cost, self.now, lag)

    def rivals(self, me: Waiter) -> Iterator[tuple[Waiter, bool, bool]]:
        """Those with room set aside; whether each is ahead; and whether it is more urgent."""
        for other in self.waiters:
            is_mine = other.queue == me.queue
            if other.since <= self.now and other.blocker_at != me.blocker_at:
                is_urgent = is_mine and other.rank < me.rank
                if not (is_mine and other.rank > me.rank):
                    yield other, is_urgent or other.ticket < me.ticket, is_urgent

    def set_aside(self, me: Waiter, capacity: int, is_rate: bool) -> tuple[int, int, int]:
        """An equal share; and how much is set aside for the waiters ahead, and for those behind."""
        rivals = [*self.rivals(me)]
        share, aside = max(capacity // (len(rivals) + 1), 1), [0, 0]
        share = min(share, self.part) if is_rate else share
        for other, is_ahead, is_urgent in rivals:
            first, demand = (other.cost, other.demand) if is_rate else (1, other.places)
            aside[is_ahead] += demand if is_urgent else min(demand, max(share, first))
        return share, aside[True], aside[False]

    def allowance(self, me: Waiter, capacity: int, used: int, is_rate: bool, had: int) -> int:
        share, ahead, behind = self.set_aside(me, capacity, is_rate)
        first, free = me.cost if is_rate else 1, capacity - used - ahead
        return max(min(free, max(share, first) - had), free - behind, 0)

    def room(self, me: Waiter, had: tuple[int, int] = (0, 0)) -> tuple[int, int]:
        """How many places and how much cost it allows one that has just `had` some of each.

        The cost is 0 if it is too little for the first job.
        """
        places = cost = FOREVER
        if self.is_stopped or not self.base.own.is_defined:
            return 0, 0
        if (left := self.part_left_for(me)) < FOREVER:  # Its last job may overdraw it.
            cost = left and left + me.cost - 1
        if self.concurrency:
            places = self.allowance(me, self.concurrency, self.places, False, had[0])
        for rate in self.rates:
            cost = min(cost, self.allowance(me, rate[0], self.used(rate), True, had[1]))
        return places, cost if cost >= me.cost else 0

    def opens_at(self, me: Waiter) -> int:
        """When its hold and its rates should let a job start. Reserved cost counts as from now."""
        time = max(self.own.held, 0 if self.part_left_for(me) else self.own.part_ends)
        for amount, window in self.rates:
            wanted = me.cost + self.set_aside(me, amount, True)[1]
            if self.used((amount, window)) + wanted > amount:
                log = self.logs[window]
                log = log._replace(spent=(*log.spent, (self.now, self.reserved)))
                fits = limits.fits_at(log, (amount, window), min(wanted, amount))
                time = max(time, fits or self.now + window)
        return time

    def opens_alone_at(self, cost: int) -> int:
        """`opens_at`, for one that is ahead of every waiter."""
        return self.opens_at(Waiter("", "", 0, 0, cost))

    def record(self) -> SharedLimiter:
        return self.own._replace(
            logs=tuple((window, log.spent) for window, log in self.logs.items() if log.spent),
            credit=self.own.credit if self.reserved else 0,
            holders=tuple(self.holders.values()),
            waiters=tuple(self.waiters),
        )


class Store:
    """The limiters that one command has loaded. Its clock never goes back."""

    def __init__(self, q: Draft, grace: int | None = None, paces: bool = False) -> None:
        self.q, self.paces, clock = q, paces, q.limiter_clock
        self.now = now = max(q.now + clock.stepped, clock.latest)
        clock = clock._replace(latest=now, stepped=now - q.now, stamp=max(clock.stamp + 1, now))
        if grace is not None:
            # After a silence, holders may have been unable to renew: they get time to.
            silence = now - clock.heard
            if silence > SHORT_OUTAGE and now >= clock.grace_until:
                grace = grace if silence > OUTAGE else min(grace, silence)
                clock = clock._replace(grace_from=clock.heard, grace_until=now + grace)
            clock = clock._replace(heard=now)
        self.clock = clock
        self.loaded: dict[str, Usage] = {}

    def end_of(self, holder: Holder) -> int:
        is_excused = holder.deadline > self.clock.grace_from
        return max(holder.deadline, self.clock.grace_until) if is_excused else holder.deadline

    def load(self, id: str) -> Usage:
        if id not in self.loaded:
            name = id.partition(" ")[0]
            base = None if name == id else self.load(name)
            limiter = self.loaded[id] = Usage(id, self.q.shared.get(id, UNUSED), base, self.now)
            limiter.may_pace = self.paces and not base and bool(limiter.waiters)
            for holder in [*limiter.holders.values()]:
                if self.end_of(holder) <= self.clock.heard:  # It may have started its jobs.
                    limiter.spend(limiter.holders.pop(holder.id).reserved)
        return self.loaded[id]

    def save(self) -> Wakes:
        q, woken = self.q, list[tuple[str, str]]()
        for id, limiter in self.loaded.items():
            woken += self._wake(limiter)
            record = limiter.record()
            ends = [record.held, record.part_ends, *(waiter.deadline for waiter in record.waiters)]
            ends += [self.end_of(holder) for holder in record.holders]
            ends += [spent[-1][0] + window for window, spent in record.logs]
            timers, is_unused = q.limiter_timers, record == UNUSED
            q.limiter_timers = timers.put(id, max(ends)) if max(ends) else timers.drop(id)
            q.shared = q.shared.delete(id) if is_unused else q.shared.set(id, record)
            entry = " " in id, id.encode()
            q.shared_ids = q.shared_ids.discard(entry) if is_unused else q.shared_ids.add(entry)
        q.limiter_clock = self.clock
        return Wakes(self.clock.stamp, woken)

    def _wake(self, limiter: Usage) -> Iterator[tuple[str, str]]:
        for n, waiter in enumerate(limiter.waiters):
            if waiter.queue and waiter.told > self.now and min(limiter.room(waiter)):
                limiter.waiters[n] = waiter._replace(told=0, deadline=self.now + PATIENCE)
                yield waiter.queue, waiter.blocker


class ChangeLimiter(NamedTuple):
    """Apply `changes` to a `SharedLimiter`; None clears a limit. `hold` only lengthens a hold."""

    id: str
    changes: Mapping[str, Any]
    hold: int = 0

    def apply(self, q: Draft) -> Wakes:
        store = Store(q)
        limiter = store.load(self.id)
        own = limiter.own._replace(**self.changes)
        if self.hold:
            own = own._replace(held=max(own.held, store.now + self.hold))
        if limiter.base is limiter and self.changes.keys() & {"concurrency", "rates"}:
            own = own._replace(is_defined=True)
        limiter.own = own
        limiter.apply_rules()
        return store.save()


class Spend(NamedTuple):
    """Correct the cost of something that has started. A refund is negative."""

    id: str
    change: int
    granted_at: int  # The `now` of its `Taken`.

    def apply(self, q: Draft) -> Wakes:
        store = Store(q)
        limiter = store.load(self.id)
        limiter.spend(max(self.change, 0))
        left = 0
        for window, log in limiter.logs.items():
            if self.change < 0 and store.now < self.granted_at + window:
                spent, left = _refund(log.spent, -self.change, self.granted_at)
                limiter.logs[window] = log._replace(spent=spent)
        # Its start may not have been reported yet.
        limiter.own = limiter.own._replace(credit=min(limiter.own.credit + left, limiter.reserved))
        return store.save()


def _refund(log: Log, amount: int, since: int) -> tuple[Log, int]:
    """From the oldest entries that it may be in, which errs towards keeping cost for longer."""
    kept = []
    for stamp, cost in log:
        back = min(cost, amount) if stamp >= since else 0
        amount -= back
        if cost > back:
            kept.append((stamp, cost - back))
    return tuple(kept), amount


class Rules(NamedTuple):
    concurrency: int | None
    rates: tuple[Rate, ...] | None


class LimiterUse(NamedTuple):
    """A limiter as it is now. Times are from now."""

    id: str
    is_defined: bool  # Its name has been given limits.
    concurrency: int | None  # This and the next are in force.
    rates: tuple[Rate, ...]
    paused: bool
    held_for: int
    places: int
    used: tuple[int, ...]  # For each rate.
    opens_in: int  # When its hold and its rates allow the cost that was asked about.
    waiting: tuple[str, ...]  # The queues that it has just refused; "" for code outside a job.
    own: Rules  # A key has its name's limits in place of those that it lacks here.
    declared: Rules  # By code.
    keys: int  # How many of its keys are stored.


class ReadLimiters(NamedTuple):
    """Those of `ids` or, with none, a page of the limiters or of one's keys that are in use."""

    ids: Sequence[str] = ()
    costs: Sequence[int] = ()  # For each of `ids`, or 1 for all.
    keys_of: str = ""
    after: str = ""  # An id.
    limit: int = BATCH

    def apply(self, q: Draft) -> list[LimiterUse]:
        store, is_keyed = Store(q, 0), bool(self.keys_of)
        prefix, after = f"{self.keys_of} ".encode() * is_keyed, self.after.encode()
        entries = q.shared_ids.iter_from((is_keyed, after + b"\0" if after else prefix))
        page = islice(entries, min(self.limit, BATCH))
        ids = self.ids or [id.decode() for k, id in page if k == is_keyed and id.startswith(prefix)]
        costs = self.costs or [1] * len(ids)
        return [_use(q, store.load(id), cost) for id, cost in zip(ids, costs, strict=True)]


def _use(q: Draft, limiter: Usage, cost: int) -> LimiterUse:
    own, now = limiter.own, limiter.now
    first, end = (q.shared_ids.rank((True, (limiter.id + after).encode())) for after in " !")
    return LimiterUse(
        id=limiter.id,
        is_defined=limiter.base.own.is_defined,
        concurrency=limiter.concurrency,
        rates=limiter.rates,
        paused=own.paused,
        held_for=max(own.held - now, 0),
        places=limiter.places,
        used=tuple(map(limiter.used, limiter.rates)),
        opens_in=max(limiter.opens_alone_at(cost) - now, 0),
        waiting=tuple(waiter.queue for waiter in limiter.waiters if waiter.told),
        own=Rules(own.concurrency, own.rates),
        declared=Rules(own.declared_concurrency, own.declared_rates),
        keys=end - first if limiter.base is limiter else 0,
    )
