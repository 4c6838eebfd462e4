"""Taking from named limiters, and giving back. `shared_limits` has the rules that this keeps."""

from __future__ import annotations

from bisect import bisect
from collections.abc import Sequence
from itertools import accumulate
from typing import NamedTuple

from echomq.model.job import FOREVER, SECOND
from echomq.model.shared_limits import Store, Usage, Wakes
from echomq.model.state import Draft, Holder, Rate, Waiter
from echomq.model.tuning import (
    ASK_AGAIN,
    ASK_AGAIN_FOR_KEY,
    ASK_AGAIN_FOR_RATE,
    MAX_WAITERS,
    PATIENCE,
    TIDIED_LIMITERS,
)

__all__ = ["Ask", "Declaration", "Holding", "Take", "Taken"]


Needs = Sequence[tuple[Usage, list[int]]]  # Each limiter, and each job's cost there.


class Declaration(NamedTuple):
    """The limits that code gives a limiter. One applies when it differs from the last declared."""

    name: str
    concurrency: int | None = None
    rates: tuple[Rate, ...] | None = None


class Holding(NamedTuple):
    """All that a holder now has of one limiter."""

    id: str
    places: int
    reserved: int
    started: int = 0  # Cost that was reserved, and has started since its last report.


class Ask(NamedTuple):
    """For some jobs with the same needs, in order."""

    ids: Sequence[str]
    costs: Sequence[Sequence[int]]  # For each limiter: that of each job, or one for them all.
    jobs: int
    rank: int
    shape: str  # The blocker to name in a refusal that is for every key,
    needs: str  # and in one that is for these keys.


class Taken(NamedTuple):
    granted: list[int]  # How many jobs, for each ask.
    refused: list[tuple[str, int]]  # A blocker, and how long to wait before asking again.
    too_costly: list[
        tuple[int, str, int]
    ]  # By an ask's first job: its position, a limiter, its most.
    unknown: list[str]  # The names that nobody has given limits to.
    changed: list[str]  # Those whose declarations replaced other limits.
    has_places: bool  # Some limiter that was asked has a concurrency.
    window: int  # The shortest of their windows, or 0.
    wakes: Wakes
    now: int  # By the limiters' clock.


class Take(NamedTuple):
    """Report what a holder has, which renews that, and ask for more."""

    holder: str
    number: int  # It rises, so that a command that was held up does not undo a later one.
    lease: int
    queue: str = ""  # Empty for code outside a job, which starts at once and reports no start.
    holdings: Sequence[Holding] = ()
    asks: Sequence[Ask] = ()
    declarations: Sequence[Declaration] = ()
    grace: int = 0  # How long holders have to renew in, if the store has been silent.
    lag: int = 0  # By when code outside a job will have started.
    paces: bool = False  # Whether it may have a rate given out in parts.

    def apply(self, q: Draft) -> Taken:
        store = Store(q, self.grace, self.paces)
        changed = [each.name for each in self.declarations if _declare(store, each)]
        for id, places, reserved, started in self.holdings:
            limiter = store.load(id)
            credit = min(limiter.own.credit, started)
            limiter.own = limiter.own._replace(credit=limiter.own.credit - credit)
            limiter.spend(started - credit)
            if self._holding(limiter).number <= self.number:
                self._hold(store, limiter, places, reserved)
            if not self.queue:  # It waits no longer. Its blocker is its own id.
                limiter.waiters = [w for w in limiter.waiters if w.blocker_at != ("", self.holder)]
        asking = _Asking(store, self)
        granted = [asking.answer(position, ask) for position, ask in enumerate(self.asks)]
        asked = [store.load(id) for ask in self.asks for id in ask.ids]
        for id in q.limiter_timers.due(store.now, TIDIED_LIMITERS + len(store.loaded)):
            store.load(id)
        return Taken(
            granted=granted,
            refused=[*asking.refused.items()],
            too_costly=asking.too_costly,
            unknown=[*dict.fromkeys(e.base.id for e in asked if not e.base.own.is_defined)],
            changed=changed,
            has_places=any(each.concurrency for each in asked),
            window=min((window for each in asked for _, window in each.rates), default=0),
            wakes=store.save(),
            now=store.now,
        )

    def _holding(self, limiter: Usage) -> Holder:
        return limiter.holders.get(self.holder, Holder(self.holder, 0, 0, 0, 0))

    def _hold(self, store: Store, limiter: Usage, places: int, reserved: int) -> None:
        if places or reserved:
            holder = Holder(self.holder, self.number, places, reserved, store.now + self.lease)
            limiter.holders[self.holder] = holder
        else:
            limiter.holders.pop(self.holder, None)

    def grant(self, store: Store, limiter: Usage, jobs: int, cost: int) -> None:
        old = self._holding(limiter)
        limiter.use_part(cost)
        if self.queue:
            return self._hold(store, limiter, old.places + jobs, old.reserved + cost)
        limiter.spend(cost, self.lag)
        return self._hold(store, limiter, old.places + jobs if limiter.concurrency else 0, 0)


def _declare(store: Store, new: Declaration) -> bool:
    """True if it replaced a limit that was in force."""
    limiter = store.load(new.name)
    old = limiter.own
    declared = {"concurrency": old.declared_concurrency, "rates": old.declared_rates}
    changes = {field: getattr(new, field) for field in declared}
    changes = {field: value for field, value in changes.items() if value != declared[field]}
    limiter.own = old._replace(
        **changes, is_defined=True, declared_concurrency=new.concurrency, declared_rates=new.rates
    )
    limiter.apply_rules()
    return old.is_defined and any(getattr(old, field) != value for field, value in changes.items())


class _Asking:
    """The answers to one `Take`'s asks. After a refusal, a blocker's later asks get nothing."""

    def __init__(self, store: Store, take: Take) -> None:
        self.store, self.take = store, take
        self.refused: dict[str, int] = {}
        self.too_costly: list[tuple[int, str, int]] = []
        self.had: dict[tuple[str, str], tuple[int, int]] = {}  # By limiter and blocker.

    def answer(self, position: int, ask: Ask) -> int:
        store = self.store
        needs = [
            (store.load(id), [*costs] * (ask.jobs // len(costs)))
            for id, costs in zip(ask.ids, ask.costs, strict=True)
        ]
        if ask.shape in self.refused or ask.needs in self.refused:
            self._add_demand(ask, needs)
            return 0
        for limiter, costs in needs:
            if limiter.base.is_stopped or not limiter.base.own.is_defined:
                self._refuse_all(ask, limiter, costs[0])
                return 0
        wanted = ask.jobs  # Only up to a job that can never start.
        for limiter, costs in needs:
            most = min((amount for amount, _ in limiter.rates), default=FOREVER)
            wanted = next((n for n, cost in enumerate(costs[:wanted]) if cost > most), wanted)
            if not wanted:
                self.too_costly.append((position, limiter.id, most))
                return 0
        jobs = wanted
        for (_, costs), (places, cost) in zip(needs, self._rooms(ask, needs), strict=True):
            jobs = min(jobs, places, bisect([*accumulate(costs)], cost))
        for limiter, costs in needs if jobs else ():
            blocker, cost = _blocker(ask, limiter), sum(costs[:jobs])
            places, spent = self.had.get((limiter.id, blocker), (0, 0))
            self.had[limiter.id, blocker] = places + jobs, spent + cost
            self.take.grant(store, limiter, jobs, cost)
            place = self.take.queue, blocker
            limiter.waiters = [each for each in limiter.waiters if each.blocker_at != place]
        if jobs < wanted:
            self._refuse(ask, [(limiter, costs[jobs:wanted]) for limiter, costs in needs])
        return jobs

    def _as_waiter(self, ask: Ask, needs: Needs, limiter: Usage, cost: int) -> Waiter:
        """One ticket holds for all its limiters, so no two waiters are each ahead of the other."""
        place = self.take.queue, _blocker(ask, limiter)
        tickets = (w.ticket for each, _ in needs for w in each.waiters if w.blocker_at == place)
        return Waiter(*place, ask.rank, min(tickets, default=self.store.clock.stamp), cost)

    def _rooms(self, ask: Ask, needs: Needs) -> list[tuple[int, int]]:
        return [
            limiter.room(
                self._as_waiter(ask, needs, limiter, costs[0]),
                self.had.get((limiter.id, _blocker(ask, limiter)), (0, 0)),
            )
            for limiter, costs in needs
        ]

    def _refuse_all(self, ask: Ask, limiter: Usage, cost: int) -> None:
        """Its name is stopped, for every key. A queue is listed there, to be woken."""
        base, now = limiter.base, self.store.now
        told = min(base.own.held or FOREVER, now + ASK_AGAIN)
        self.refused[ask.shape] = told - now
        jobs = int(limiter is base)  # A key takes nothing from its name's budget.
        me = self._as_waiter(ask, [(base, [])], base, cost if jobs else 1)
        me = me._replace(places=jobs, demand=jobs * cost, told=told, deadline=told + PATIENCE)
        others = [each for each in base.waiters if each.blocker_at != me.blocker_at]
        if me.queue and len(others) < MAX_WAITERS:
            base.waiters = [*others, me]

    def _refuse(self, ask: Ask, needs: Needs) -> None:
        """A job that waits for its own key asks nothing of the limiters that others share.

        One that waits for those keeps the turn that it had for a key, or it might never have both.
        """
        now, rooms = self.store.now, self._rooms(ask, needs)
        pairs = [*zip(needs, rooms, strict=True)]
        by_key = any(each.base is not each and not min(room) for (each, _), room in pairs)
        listed = [
            (limiter, self._as_waiter(ask, needs, limiter, costs[0]), room)
            for (limiter, costs), room in pairs
            if limiter.base is not limiter or not by_key
        ]
        parts = [part for part in listed if by_key or part[0].base is part[0]]
        most = MAX_WAITERS if self.take.queue else MAX_WAITERS // 2
        told, opens, is_known = self._forecast(parts, by_key, most)
        for limiter, me, room in listed:
            others = [each for each in limiter.waiters if each.blocker_at != me.blocker_at]
            me = me._replace(deadline=told + PATIENCE)
            if not min(room):
                costs = dict(needs)[limiter]
                me = me._replace(places=len(costs), demand=sum(costs), told=told)
            elif len(others) == len(limiter.waiters):
                continue
            elif is_known:  # It keeps room for one job here, from when that could matter.
                since = opens - max(SECOND, *limiter.logs, 0)
                me = me._replace(places=1, demand=me.cost, since=max(since, 0))
            else:
                me = me._replace(places=1)
            limiter.waiters = [*others, me] if len(others) < most else others
        self.refused[ask.needs if by_key else ask.shape] = told - now

    def _forecast(
        self, parts: Sequence[tuple[Usage, Waiter, tuple[int, int]]], by_key: bool, most: int
    ) -> tuple[int, int, bool]:
        """When to ask again; when the rates and holds open; and whether nothing else is needed."""
        now = self.store.now
        again = now + (ASK_AGAIN_FOR_KEY if by_key else ASK_AGAIN_FOR_RATE)
        opens, is_known, is_unsure = 0, True, not self.take.queue
        for limiter, me, (by_places, by_rates) in parts:
            own, deadlines = limiter.own, [other.deadline for other, *_ in limiter.rivals(me)]
            if not by_rates:
                opens = max(opens, limiter.opens_at(me))
            if own.paused or not (by_places or own.held):
                is_known, is_unsure = False, is_unsure or bool(deadlines) or not by_key
                again = min(again, *map(self.store.end_of, limiter.holders.values()), FOREVER)
            is_full = limiter.places >= (limiter.concurrency or FOREVER)
            is_soon = by_places and (by_rates or limiter.part < FOREVER)  # Paced turns are.
            if deadlines and not (is_full or own.paused or is_soon):
                # What is set aside for them is free if they do not come for it.
                again = min(again, max(min(deadlines), limiter.opens_alone_at(me.cost)))
            is_unsure = is_unsure or len(limiter.waiters) >= most
        again = min(again, now + ASK_AGAIN) if is_unsure else again
        return min(again, opens or now + PATIENCE) if is_known else again, opens, is_known

    def _add_demand(self, ask: Ask, needs: Needs) -> None:
        for limiter, costs in needs:
            place = self.take.queue, _blocker(ask, limiter)
            for n, each in enumerate(limiter.waiters):
                if each.blocker_at == place and each.told and place[1] in self.refused:
                    more = each.places + ask.jobs, each.demand + sum(costs)
                    limiter.waiters[n] = each._replace(places=more[0], demand=more[1])


def _blocker(ask: Ask, limiter: Usage) -> str:
    return ask.shape if limiter.base is limiter else ask.needs
