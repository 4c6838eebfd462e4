"""`Limiter`: a budget with a name, which jobs of any queue and code outside a job can share."""

from __future__ import annotations

import asyncio
import contextlib
import copy
import itertools
import logging
import os
import secrets
import threading
import time
import weakref
from collections.abc import Callable, Iterable, Mapping, Sequence
from datetime import UTC, datetime, timedelta
from types import EllipsisType
from typing import Any, NamedTuple, Self

from echomq import model
from echomq.backends.base import Backend, running
from echomq.errors import InvalidInput, LimiterTimeout, StoreError, Unavailable
from echomq.model import LIMITERS, Ask, Declaration, Holding, LimiterUse, Take, Taken, Wakes
from echomq.model.job import SECOND
from echomq.queue import validation
from echomq.queue.groups import Pausable
from echomq.queue.needs import Need, describe, read_needs
from echomq.queue.reasons import rate_text
from echomq.queue.validation import Duration, Rates
from echomq.styles import ASYNCIO, BLOCKING, Style, block, twins

logger = logging.getLogger("echomq")

LEASE = 30 * SECOND  # Of a place that is held outside a job.
GRACE = 5 * SECOND  # For holders to renew in, after the limiters' store has been silent.
LAG = 20_000  # By when the first line of a handler, or of a `with` block, has run.
LATE = 0.1  # A permit that takes longer to come was counted in too early a window.
_FIRST_POLL, _LAST_POLL = 0.005, 0.1  # For a place, which nothing tells outside code of.


class LimiterStatus(NamedTuple):
    """A limiter, or one of its keys, as it is now."""

    name: str
    """The limiter's name."""
    key: str | None
    """The key, or None."""
    is_defined: bool
    """Whether it has been given limits. Until then, its jobs wait."""
    concurrency: int | None
    """Its concurrency limit, or None."""
    active: int
    """How many places under that limit are taken."""
    used: dict[str, int]
    """For each rate, such as "500/min", the total cost in its current window."""
    paused: bool
    """Whether it is paused."""
    held_until: datetime | None
    """When its hold ends, or None if it is not held."""
    waiting: tuple[str, ...]
    """The names of the queues that it has just refused."""

    @classmethod
    def of(cls, use: LimiterUse, now: float) -> LimiterStatus:
        name, _, key = use.id.partition(" ")
        used = dict(zip(map(rate_text, use.rates), use.used, strict=True))
        until = datetime.fromtimestamp(now, UTC) + timedelta(microseconds=use.held_for)
        stopped = use.paused, until if use.held_for else None
        waiting = tuple(sorted({*use.waiting} - {""}))
        return cls(
            name, key or None, use.is_defined, use.concurrency, use.places, used, *stopped, waiting
        )


class Limiter(Pausable):
    """A rate or concurrency limit that queues and apps share. `App.limiter` returns it.

    Jobs use it through the `limits` option of their task, and other code through `acquire`.
    `pause`, `hold` and `resume` apply to all its keys or, after `using(key=...)`, to that key.

    Attributes:
        name: The limiter's name.
    """

    def __init__(
        self,
        backend: Callable[[], Backend],
        name: str,
        concurrency: int | None = None,
        rate: Rates | None = None,
    ) -> None:
        self._backend, self.name = backend, validation.plain_name("a limiter's name", name)
        limits = validation.shared_limits(concurrency=concurrency, rate=rate)
        self.declaration = Declaration(self.name, **limits) if any(limits.values()) else None
        self._declared_on: weakref.WeakSet[Backend] = weakref.WeakSet()
        self.key: str | Callable[..., object] | None = None
        self.cost: int | Callable[..., int] = 1

    def using(
        self,
        *,
        cost: int | Callable[..., int] | EllipsisType = ...,
        key: str | int | Callable[..., object] | EllipsisType | None = ...,
    ) -> Self:
        """Return the same limiter with a cost or a key.

        In the `limits` of a task, each may be a function. It is called with those of the task's
        arguments that it names.

        Args:
            cost: How much each attempt takes from the rates. The default is 1.
            key: Each key, such as a customer, has a budget of its own with the limiter's limits.

        Example:
            >>> tokens = app.limiter("tokens", rate="10000/min")
            >>> budget = tokens.using(key=lambda user: user, cost=lambda prompt: len(prompt))
            >>> @app.task(limits=[budget])
            ... def ask(user: str, prompt: str) -> None: ...
        """
        used = copy.copy(self)
        if cost is not ...:
            used.cost = cost if callable(cost) else validation.whole("cost", cost, 1)
        if key is not ...:
            key = str(key) if type(key) is int else key
            used.key = key if key is None or callable(key) else validation.text("key", key)
        return used

    def acquire(self, timeout: Duration | None = None) -> Permit:
        """Use the limiter for a `with` or `async with` block, in any code.

        Entering the block waits until the limiter has room, and takes the cost from its rates. The
        block holds one place under the concurrency limit until it ends.

        Args:
            timeout: The longest time to wait. By default there is no limit.

        Raises:
            LimiterTimeout: On entering the block, if there was no room in time.

        Example:
            >>> api = app.limiter("api", rate="100/min")
            >>> with api.using(cost=5).acquire(timeout=10):
            ...     api.status().used
            {'100/min': 5}
        """
        if callable(self.cost):
            raise InvalidInput(f"acquire needs a number as the cost of {self.name!r}")
        seconds = None if timeout is None else validation.seconds("timeout", timeout)
        return Permit(self, Need(self.name, self._key(), self.cost), seconds)

    def _key(self) -> str | None:
        if not callable(self.key):
            return self.key
        job = run.job if (run := running.get(None)) else None
        for need in read_needs(job.needs, job.costs) if job else ():
            if need.name == self.name:
                return need.key
        raise InvalidInput(
            f"the key of {self.name!r} is a function, and no job that uses it is running here"
        )

    @property
    def backend(self) -> Backend:
        return self._backend()

    async def take(self, style: Style, command: Take) -> Taken:
        """Send a command, with its declaration if the store may lack that."""
        backend = self.backend
        if self.declaration and backend not in self._declared_on:
            command = command._replace(declarations=[self.declaration])
        taken = await backend.send(style, LIMITERS, command)
        self._declared_on.add(backend)
        if taken.unknown and self.declaration:  # The server has lost its data.
            self._declared_on.discard(backend)
        log_changes(taken)
        await wake(style, backend, taken.wakes)
        return taken

    async def _declare(self, style: Style) -> None:
        if self.declaration and self.backend not in self._declared_on:
            await self.take(style, Take("", 0, 0, grace=grace_on(self.backend)))

    async def _change(self, style: Style, changes: Mapping[str, Any], hold: int = 0) -> None:
        command = model.ChangeLimiter(Need(self.name, self._key()).id, changes, hold)
        if changes.keys() & {"concurrency", "rates"}:
            await self._declare(style)  # Or that would later undo this.
        await wake(style, self.backend, await self.backend.send(style, LIMITERS, command))

    async def _limit(
        self,
        style: Style,
        *,
        concurrency: int | EllipsisType | None = ...,
        rate: Rates | EllipsisType | None = ...,
    ) -> None:
        """Change the limits at run time or, after `using(key=...)`, give one key its own.

        A limit that you leave out stays as it is, and None removes one. The change lasts until the
        code changes the same limit.

        Args:
            concurrency: The most jobs and `acquire` blocks that run at once.
            rate: One rate such as "500/min", or a list of rates.
        """
        await self._change(style, validation.shared_limits(concurrency=concurrency, rate=rate))

    limit, alimit = twins(_limit)

    async def _status(self, style: Style) -> LimiterStatus:
        """Return the limits, and how much of them is in use."""
        command = model.ReadLimiters([Need(self.name, self._key()).id])
        [use] = await self.backend.send(style, LIMITERS, command)
        if self.declaration and not use.is_defined:  # Reading must not change limits that it has.
            self._declared_on.discard(self.backend)
            await self._declare(style)
            [use] = await self.backend.send(style, LIMITERS, command)
        return LimiterStatus.of(use, self.backend.clock())

    status, astatus = twins(_status)

    def __repr__(self) -> str:
        return f"<Limiter {self.name}>"


class Charge:
    """What was taken from one limiter for something that has started."""

    def __init__(self, backend: Backend, need: Need, granted_at: int) -> None:
        self._backend, self._id, self._cost, self._at = backend, need.id, need.cost, granted_at

    async def correct(self, style: Style, cost: int) -> None:
        change = validation.whole("the cost", cost, 0) - self._cost
        if change:
            self._cost = cost  # First: if the reply is lost, a second call must not refund twice.
            command = model.Spend(self._id, change, self._at)
            wakes = await self._backend.send(style, LIMITERS, command)
            await wake(style, self._backend, wakes)


class Permit:
    """The context manager that `Limiter.acquire` returns. Use it for one block only."""

    def __init__(self, limiter: Limiter, need: Need, timeout: float | None) -> None:
        self._limiter, self._need, self._timeout = limiter, need, timeout
        self._id, self._numbers = secrets.token_hex(8), itertools.count(1)
        self._charge: Charge | None = None
        self._released: threading.Event | None = None  # While it holds a place.
        self._pid = 0
        self._sending = threading.Lock()  # So that no renewal follows the release.

    async def _send(self, style: Style, places: int | None, *asks: Ask) -> Taken:
        holdings = [] if places is None else [Holding(self._need.id, places, 0)]
        grace = grace_on(self._limiter.backend)
        command = Take(self._id, next(self._numbers), LEASE, "", holdings, asks, (), grace, LAG)
        return await self._limiter.take(style, command)

    async def _enter(self, style: Style) -> Self:
        if self._charge:
            raise InvalidInput("a permit is for one `with` block; call acquire again")
        try:
            taken = await self._wait_for_room(style)
        except BaseException as error:
            if not isinstance(error, Unavailable):  # It may have a place, or room set aside.
                with contextlib.suppress(StoreError):
                    await self._release(style)
            raise
        self._charge = Charge(self._limiter.backend, self._need, taken.now)
        if taken.has_places:
            self._released, self._pid = threading.Event(), os.getpid()
            _start_thread(self._renew)
        return self

    async def _wait_for_room(self, style: Style) -> Taken:
        need, began, pause = self._need, time.monotonic(), _FIRST_POLL
        ask = Ask([need.id], [[need.cost]], 1, 0, self._id, self._id)
        late = LATE
        while True:
            asked_at = time.monotonic()
            taken = await self._send(style, None, ask)
            if taken.granted[0]:
                took = time.monotonic() - asked_at
                if took <= late or not taken.window:
                    return taken
                late = 2 * took  # A store that is always slow delays every start alike.
                await self._send(style, 0)
                await Charge(self._limiter.backend, need, taken.now).correct(style, 0)
                continue
            if taken.too_costly:
                raise InvalidInput(too_costly(need.cost, *taken.too_costly[0][1:]))
            wait = taken.refused[0][1] / SECOND
            if taken.has_places:
                wait, pause = min(wait, pause), min(pause * 2, _LAST_POLL)
            if self._timeout is not None:
                if (left := began + self._timeout - time.monotonic()) <= 0:
                    why = "has been given no limits" if taken.unknown else "had no room"
                    raise LimiterTimeout(f"{describe(need.id)} {why} within {self._timeout:g} s")
                wait = min(wait, left)
            await style.sleep(wait)

    def _renew(self) -> None:
        assert self._released
        wait = LEASE / SECOND / 6
        while not self._released.wait(wait):
            with self._sending:
                try:
                    if not self._released.is_set():
                        block(self._send(BLOCKING, 1))
                    wait = LEASE / SECOND / 6
                except StoreError:
                    wait = 0.5

    async def _release(self, style: Style) -> None:
        try:
            if self._sending.locked():
                await style.offload(self._wait_for_renewal)
            await self._send(style, 0)
        except asyncio.CancelledError:  # Or the place would stay taken for a whole lease.
            _start_thread(self._release_again)
            raise

    def _wait_for_renewal(self) -> None:
        with self._sending:
            pass

    def _release_again(self) -> None:
        with contextlib.suppress(StoreError):
            block(self._release(BLOCKING))

    async def _exit(self, style: Style) -> None:
        if not self._released or self._pid != os.getpid():  # A forked child holds no place.
            return
        self._released.set()
        try:
            await self._release(style)
        except StoreError as error:  # The block's work is done, and must not seem to have failed.
            text = "a place of %s stays taken until its lease ends: %s"
            logger.warning(text, describe(self._need.id), error)

    async def _spend(self, style: Style, cost: int) -> None:
        """Replace the cost that was taken with the true `cost`, once you know it.

        Raises:
            InvalidInput: The permit's block has not been entered.
        """
        if not self._charge:
            raise InvalidInput("nothing has been taken yet: use the permit in a `with` block")
        await self._charge.correct(style, cost)

    spend, aspend = twins(_spend)

    def __enter__(self) -> Self:
        return block(self._enter(BLOCKING))

    def __exit__(self, *_: object) -> None:
        block(self._exit(BLOCKING))

    async def __aenter__(self) -> Self:
        return await self._enter(ASYNCIO)

    async def __aexit__(self, *_: object) -> None:
        await self._exit(ASYNCIO)


def _start_thread(target: Callable[[], None]) -> None:
    threading.Thread(target=target, name="echomq-permit", daemon=True).start()


def grace_on(backend: Backend) -> int:
    """A test that moves the clock has caused no outage."""
    return GRACE if backend.has_real_clock else 0


def too_costly(cost: int, id: str, most: int) -> str:
    return f"a cost of {cost:,} is more than the {most:,} that {describe(id)} ever allows"


def log_changes(taken: Taken) -> None:
    for name in taken.changed:
        logger.warning("this app's code has changed the limits of %s", describe(name))


def reopenings(wakes: Iterable[Wakes]) -> dict[str, model.Reopen]:
    """By queue."""
    blockers: dict[str, dict[str, None]] = {}
    stamps = {}
    for stamp, waiters in wakes:
        for queue, blocker in waiters:
            blockers.setdefault(queue, {})[blocker], stamps[queue] = None, stamp
    return {queue: model.Reopen([*each], stamps[queue]) for queue, each in blockers.items()}


async def wake(style: Style, backend: Backend, wakes: Wakes) -> None:
    for queue, command in reopenings([wakes]).items():
        with contextlib.suppress(StoreError):  # It asks again in time.
            await backend.send(style, queue, command, True)


def checked_limiters(given: object) -> Sequence[Limiter]:
    """For the option `limits`."""
    listed = [given] if isinstance(given, Limiter) else given or ()
    if not (isinstance(listed, list | tuple) and all(isinstance(e, Limiter) for e in listed)):
        raise InvalidInput(
            f"limits takes a list of limiters, from app.limiter, not {validation.shown(given)}"
        )
    if len({each.name for each in listed}) < len(listed):
        raise InvalidInput(
            "limits names a limiter twice; for one budget in all and one for each key, use two"
        )
    return listed
