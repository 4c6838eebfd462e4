"""What a worker holds of named limiters, for one of its queues.

An exchange names the jobs that are next. The fetcher takes permits for those, and the next exchange
claims with them. So a job is claimed only when it may start, and one that must wait is not touched.

Each report says all that is held of a limiter, so a lost reply or a failover leaves no wrong count.
"""

from __future__ import annotations

import contextlib
import math
import secrets
import threading
import time
from collections import Counter, defaultdict
from collections.abc import Sequence
from itertools import repeat
from operator import attrgetter
from typing import TypeVar

from echomq.backends.base import Request
from echomq.errors import StoreError
from echomq.model import (
    LIMITERS,
    Answer,
    Ask,
    Command,
    Declaration,
    Holding,
    Permit,
    Take,
    Taken,
    Wakes,
)
from echomq.model.job import SECOND
from echomq.model.tuning import BATCH, WINDOW_PER_LAG
from echomq.queue import limiters
from echomq.queue.needs import ask_for, costs_of
from echomq.styles import BLOCKING, ThreadEvent, block
from echomq.tasks.app import App
from echomq.tasks.context import Stop
from echomq.worker.lifecycle import Lifecycle
from echomq.worker.logs import logger
from echomq.worker.run import Grant, Grants, Run, ServedQueue
from echomq.worker.slots import Slots

R = TypeVar("R")

NOTHING = Answer()

_ANSWER_WITHIN = 1.0  # A fetcher waits no longer for the limiters, as other jobs may need none.
_RENEW_EVERY = 1.0  # Often enough for the store to tell an outage from a quiet spell.
_RETRY_AFTER = 0.2
_QUICK = 0.01
# Every idle worker learns of a refusal's timer, and one is enough to ask. So one that asked in vain
# lets the others go first, by so long and at most a tenth of the wait, for so many seconds.
_GIVE_WAY, _GIVE_WAY_FOR = 0.03, 30.0
_ONE_OPENING = 0.25  # A refusal this soon after a grant only ends the same opening.
_OUTAGE_GRACE = 12 * SECOND  # Other holders may be waiting out a timeout.
_MOST_HOLDINGS = 4 * BATCH  # In one command.
_NO_GRANTS: Grants = {}
_costs = attrgetter("job.costs")


class Permits:
    """The fetcher asks, and reports when jobs end. A thread reports starts, renews and wakes."""

    def __init__(
        self, app: App, queue: ServedQueue, slots: Slots, lease: int, lifecycle: Lifecycle
    ) -> None:
        self._app, self._queue, self._slots, self._lease = app, queue, slots, lease
        self._backend, self._lifecycle = queue.queue.backend, lifecycle
        self.event = ThreadEvent()
        self._started = threading.Lock()  # Taken once, and never released.
        self._is_polling = False  # The thread will look again within the lag.
        self.is_used = False
        self.delivered_at = 0.0  # When it last woke a queue.

        self._sending = threading.Lock()  # Held for a whole report, and for what follows.
        self._id, self._number = secrets.token_hex(8), 0
        self._stored: dict[str, tuple[int, int] | None] = {}  # By limiter. None is not known.
        self._starts: Counter[str] = Counter()  # Cost that has started and is not reported.
        self._has_declared = False
        self._granted_at = self._gives_way_until = 0.0
        self._renewed_at = self._down_since = self._round_trip = 0.0
        self._lag = limiters.LAG / SECOND

        self._lock = threading.Lock()  # For the rest. Nobody holds it during I/O.
        self._grants: list[Grant] = []
        self._answer = NOTHING  # For the next exchange.
        self._unclaimed: dict[str, Grant] = {}  # Its permits.
        self._wakes: list[Wakes] = []

    @property
    def is_busy(self) -> bool:
        has_work = self._stored or self._wakes or not self._has_declared
        return self.is_used and bool(has_work) and not self._down_since

    @property
    def has_news(self) -> bool:
        return self._answer is not NOTHING

    @property
    def is_quick(self) -> bool:
        """Whether the limiters' last answer came soon enough for claimed jobs to wait for one."""
        return self._round_trip < _QUICK and not self._down_since

    def delayed(self, wait: float, now: float) -> float:
        """How long this worker waits for a timer of the queue that is due in `wait`."""
        return wait + min(_GIVE_WAY, wait / 10) if now < self._gives_way_until else wait

    def start(self) -> None:
        self.is_used = True
        if self._started.acquire(blocking=False):
            self._lifecycle.start_thread("permits", self._serve)

    @property
    def empty_answer(self) -> Answer | None:
        """None while the limiters are out of reach, so that an exchange names no jobs."""
        return None if self._down_since else NOTHING

    def next_answer(self) -> Answer | None:
        if not self.is_used:
            return NOTHING
        with self._lock:
            answer, self._answer = self._answer, NOTHING
        return self.empty_answer if answer is NOTHING else answer

    def grants_for(self, answer: Answer | None) -> Grants:
        """Those that the jobs of an exchange with this answer may have."""
        return self._unclaimed if answer and answer.permits else _NO_GRANTS

    def end_claim(self, answer: Answer | None) -> None:
        """Once that exchange has failed, or its jobs are admitted. Unused permits go back."""
        if grants := self.grants_for(answer):
            with self._lock:
                for grant in grants.values():
                    grant.unstarted, grant.claimed, grant.unclaimed = grant.claimed, [], []
                self._unclaimed = {}

    def ask(self, wanted: Sequence[Permit]) -> None:
        """On the fetcher's thread, after an exchange."""
        self.start()
        # An exchange that was made meanwhile has the permits for these already.
        wanted = () if self._unclaimed else wanted
        if (wanted or self._grants) and not self._down_since:
            within = max(_ANSWER_WITHIN, 3 * self._round_trip)
            if self._sending.acquire(timeout=within):
                try:
                    self._report(wanted, within, is_fetcher=True)
                finally:
                    self._sending.release()
        if (self._stored and not self._is_polling) or self._wakes or self._down_since:
            self.event.set()

    def _serve(self) -> None:
        wait: float | None = 0
        while not self._lifecycle.over.is_set():
            self.event.block(wait)
            self._is_polling = False
            if self._is_report_due():
                with self._sending:
                    self._report((), self._backend.timeout, is_fetcher=False)
                self._queue.event.set()  # A burst may be waiting for that.
            self._wake_queues()
            if self._down_since:
                self._stop_lapsed()
                self._lifecycle.over.wait(_RETRY_AFTER)
                wait = 0
            elif any(grant.unstarted for grant in self._grants.copy()):
                wait, self._is_polling = max(self._lag / 2, 0.0005), True
            else:
                wait = self._renew_every / 2 if self._stored else None

    @property
    def _renew_every(self) -> float:
        return min(_RENEW_EVERY, self._lease / SECOND / 4)

    def _is_report_due(self) -> bool:
        now = time.monotonic()
        if self._down_since or not self._has_declared:
            return True
        if self._stored and now > self._renewed_at + self._renew_every:
            return True
        firsts = (run for grant in self._grants.copy() for run in grant.unstarted[:1])
        return any(0 < (run.batch or run).started < now - self._lag for run in firsts)

    def _count(self, now: float) -> dict[str, list[int]]:
        """The places and the reserved cost of each limiter. It adds new starts to `_starts`."""
        totals: dict[str, list[int]] = defaultdict(lambda: [0, 0])
        with self._lock:
            for grant in self._grants:
                started = _sum_costs(grant, [*map(_costs, self._advance(grant, now - self._lag))])
                reserved = _sum_costs(grant, [*grant.unclaimed, *map(_costs, grant.unstarted)])
                places = len(grant.unclaimed) + len(grant.unstarted) + len(grant.running)
                for id, start, reservation in zip(grant.ids, started, reserved, strict=True):
                    totals[id][0] += places
                    totals[id][1] += reservation
                    if start:
                        self._starts[id] += start
            self._grants = [g for g in self._grants if g.unclaimed or g.unstarted or g.running]
        return totals

    def _advance(self, grant: Grant, started_by: float) -> list[Run]:
        """Drop the runs that are over, and give those that have started since the last time."""
        held, started, unstarted = self._queue.held, [], []
        for run in grant.unstarted:
            # A handler that was given up on keeps its place until its job is settled.
            if run not in held or (run.ended and not run.unstuck):
                # One that went back for more limiters never reached its handler.
                if (run.batch or run).started and not (run.nack and run.nack.needs):
                    started.append(run)
            elif 0 < (run.batch or run).started <= started_by:
                started.append(run)
                grant.running.append(run)
            else:
                unstarted.append(run)
        grant.unstarted = unstarted
        grant.running = [r for r in grant.running if r in held and (r.unstuck or not r.ended)]
        return started

    def _report(self, wanted: Sequence[Permit], within: float, is_fetcher: bool) -> None:
        now = time.monotonic()
        totals, stored = self._count(now), self._stored
        is_renewal = now > self._renewed_at + self._renew_every or bool(self._down_since)
        holdings = [
            Holding(id, totals[id][0], totals[id][1], self._starts[id])
            for id in {**stored, **totals}
            if is_renewal
            or id in self._starts
            or not any(totals[id])
            or stored.get(id) != tuple(totals[id])
        ]
        if not (holdings or wanted or self._down_since) and self._has_declared:
            return
        asks = [*map(ask_for, wanted)]
        try:
            while len(holdings) > _MOST_HOLDINGS:
                self._send(holdings[:_MOST_HOLDINGS], (), within)
                del holdings[:_MOST_HOLDINGS]
            taken = self._send(holdings, asks, within)
        except StoreError as error:
            stored.update((id, None) for ask in asks for id in ask.ids)
            if not self._down_since:
                logger.warning("the limiters are out of reach; their jobs wait: %s", error)
            self._down_since = self._down_since or now
            return
        answered = time.monotonic()
        self._round_trip = answered - now
        if is_renewal:
            self._renewed_at = now
            for grant in self._grants:
                if grant.until > answered:  # Else others may have been given its room.
                    grant.until = now + self._lease / SECOND
        self._keep(self._note_grants(wanted, asks, taken, now), taken, is_fetcher)
        if self._down_since:
            logger.info("the limiters are back")
            self._down_since = 0.0
            self._queue.recheck()

    def _send(self, holdings: Sequence[Holding], asks: Sequence[Ask], within: float) -> Taken:
        self._number += 1
        declared = [] if self._has_declared else self._declarations()
        grace = limiters.grace_on(self._backend)
        grace = _OUTAGE_GRACE if grace and self._down_since else grace
        holder = self._id, self._number, self._lease, self._queue.name
        paces = self._backend.has_real_clock  # A test that moves the clock wants a whole window.
        command = Take(*holder, holdings, asks, declared, grace, paces=paces)
        taken = self._run(LIMITERS, command, within)
        for id, places, reserved, _ in holdings:
            self._starts.pop(id, None)
            self._stored[id] = places, reserved
            if not (places or reserved):
                del self._stored[id]
        # The server may have lost its data.
        names = self._app.limiters.keys()
        self._has_declared = names.isdisjoint(taken.unknown)
        limiters.log_changes(taken)
        if taken.wakes.waiters:
            with self._lock:
                self._wakes.append(taken.wakes)
        return taken

    def _declarations(self) -> list[Declaration]:
        return [each.declaration for each in self._app.limiters.values() if each.declaration]

    def _run(self, queue: str, command: Command[R], within: float) -> R:
        now = time.monotonic()
        request = Request(now, now + within, fail_fast=True)
        return block(self._backend.send_request(BLOCKING, queue, command, request))

    def _note_grants(
        self, wanted: Sequence[Permit], asks: Sequence[Ask], taken: Taken, asked_at: float
    ) -> list[Permit]:
        """Gives the permits to claim with."""
        if not wanted:
            return []
        self._lag = min(limiters.LAG, (taken.window or math.inf) / WINDOW_PER_LAG) / SECOND
        if any(taken.granted):
            self._granted_at, self._gives_way_until = asked_at, 0.0
        elif asked_at > self._granted_at + _ONE_OPENING:  # Or none might be left to go first.
            self._gives_way_until = asked_at + _GIVE_WAY_FOR
        too_costly = {position: (id, most) for position, id, most in taken.too_costly}
        permits, grants, until = [], dict[str, Grant](), asked_at + self._lease / SECOND
        for position, (permit, ask, jobs) in enumerate(
            zip(wanted, asks, taken.granted, strict=True)
        ):
            if not (jobs or position in too_costly):
                continue
            if not (grant := grants.get(ask.needs)):
                grant = grants[ask.needs] = Grant(ask.ids, taken.now, until, taken.has_places)
            if jobs:
                permits.append(permit := permit.first(jobs))
                grant.unclaimed += permit.each_cost()
            else:  # It is claimed only to be told so.
                id, most = too_costly[position]
                cost = ask.costs[ask.ids.index(id)][0]
                grant.errors[permit.costs[0]] = limiters.too_costly(cost, id, most)
                permits.append(permit.first(1) if permit.costs[1:] else permit)
        for grant in grants.values():
            grant.left = Counter(grant.unclaimed)
            for id, cost in zip(grant.ids, _sum_costs(grant, grant.unclaimed), strict=True):
                places, reserved = self._stored.get(id) or (0, 0)
                self._stored[id] = places + len(grant.unclaimed), reserved + cost
        with self._lock:
            self._grants += grants.values()
            self._unclaimed = grants
        return permits

    def _keep(self, permits: Sequence[Permit], taken: Taken, is_fetcher: bool) -> None:
        """Put what was granted and refused into the answer for the next exchange."""
        with self._lock:
            answer = self._answer
            opened = self._own_wakes() if is_fetcher else []
            if permits or taken.refused or opened:
                self._answer = Answer(
                    [*answer.permits, *permits],
                    [*answer.refused, *taken.refused],
                    [*answer.reopened, *opened],
                    taken.wakes.stamp,
                )

    def _own_wakes(self) -> list[str]:
        """Those for its own queue go with the next exchange, which saves a round trip."""
        name = self._queue.name
        own = [blocker for _, waiters in self._wakes for queue, blocker in waiters if queue == name]
        others = (Wakes(stamp, [w for w in each if w[0] != name]) for stamp, each in self._wakes)
        self._wakes = [wakes for wakes in others if wakes.waiters]
        return own

    def _wake_queues(self) -> None:
        with self._lock:
            wakes = self._wakes.copy()
        for queue, command in limiters.reopenings(wakes).items():
            with contextlib.suppress(StoreError):  # It asks again in time.
                self._run(queue, command, max(_ANSWER_WITHIN / 2, 3 * self._round_trip))
            self.delivered_at = time.monotonic()
        if wakes:
            with self._lock:
                self._wakes = [each for each in self._wakes if each not in wakes]
            self._queue.event.set()

    def _stop_lapsed(self) -> None:
        """Their jobs' leases are still being renewed, but others may have their places."""
        now, queue = time.monotonic(), self._queue
        if queue.is_up and queue.fetched_at > self._down_since + _ANSWER_WITHIN:
            for grant in self._grants.copy():
                for run in grant.running if grant.has_places and now > grant.until else ():
                    self._slots.tell_to_stop(run.batch or run, Stop.LEASE_LOST)


def _sum_costs(grant: Grant, costs: list[str]) -> list[int]:
    """For each of its limiters."""
    count, ones = len(grant.ids), costs.count("")
    if ones == len(costs):
        return [ones] * count
    if count == 1:
        return [ones + sum(map(int, filter(None, costs)))]
    return [*map(sum, zip(*map(costs_of, costs, repeat(count)), strict=True))]
