"""Senders, and the pools that lend them out.

A sender has one numbered request in flight. The server remembers its last reply, which is what
makes a resend safe, so its id outlives its connections but never crosses a fork.
"""

from __future__ import annotations

import asyncio
import secrets
from collections.abc import AsyncGenerator

from echomq.backends.connections import Connection
from echomq.backends.packing import Start
from echomq.backends.urls import Address, Target
from echomq.errors import Unavailable
from echomq.styles import ASYNCIO, BLOCKING, Style

_MAX_IDLE = 64
_MAX_IN_FLIGHT = 32  # For one event loop, which may have any number of callers.


class Sender:
    def __init__(self, style: Style) -> None:
        self.style = style
        self.in_doubt = False  # A send of the current request has gone unanswered.
        self.id = secrets.token_hex(12)
        self.number = 0
        self.used = 0.0
        self.give_up_at = 0.0  # On the current request.
        self.connections: dict[Address, Connection] = {}
        self.routes: dict[str, Connection] = {}  # By queue.
        self.starts: dict[tuple[str, str], Start] = {}  # By script and queue.

    async def hang_up(self) -> None:
        connections, self.connections, self.routes = self.connections, {}, {}
        for connection in connections.values():
            await connection.close()


class Pool:
    """The idle senders of the blocking callers, or of one event loop."""

    def __init__(self, style: Style) -> None:
        self._style = style
        self.idle: list[Sender] = []
        self.closed = False
        self._room = asyncio.Semaphore(_MAX_IN_FLIGHT - 1)
        self.lent = 0  # A loop's lone caller needs no room, and is spared the semaphore.

    async def wait_for_room(self, target: Target) -> asyncio.Semaphore:
        if not self._room.locked():
            await self._room.acquire()
            return self._room
        try:
            async with asyncio.timeout(target.timeout):
                await self._room.acquire()
        except TimeoutError:
            raise Unavailable(f"{target} has not answered the commands before this one") from None
        return self._room

    def take(self) -> Sender:
        self.lent += 1
        try:
            return self.idle.pop()
        except IndexError:
            return Sender(self._style)

    def give_back(self, sender: Sender) -> bool:
        self.lent -= 1
        wanted = not self.closed and len(self.idle) < _MAX_IDLE
        if wanted:
            self.idle.append(sender)
        return wanted

    async def close(self) -> None:
        self.closed = True
        while self.idle:
            await self.take().hang_up()


class Pools:
    def __init__(self) -> None:
        self.blocking = Pool(BLOCKING)
        self.by_loop: dict[asyncio.AbstractEventLoop, Pool] = {}
        self._guards: dict[Pool, AsyncGenerator[None, None]] = {}

    async def open_for(self, loop: asyncio.AbstractEventLoop) -> Pool:
        for old in [old for old in self.by_loop.copy() if old.is_closed()]:
            self._guards.pop(self.by_loop.pop(old), None)
        pool = self.by_loop[loop] = Pool(ASYNCIO)
        guard = self._guards[pool] = self._guard(loop, pool)
        await anext(guard)
        return pool

    async def _guard(self, loop: asyncio.AbstractEventLoop, pool: Pool) -> AsyncGenerator[None]:
        """A loop closes its generators as it ends, which is the only notice that it gives."""
        try:
            yield
        finally:
            self.by_loop.pop(loop, None)
            self._guards.pop(pool, None)
            await pool.close()

    async def close(self, loop: asyncio.AbstractEventLoop | None) -> None:
        """Close the blocking pool and that of `loop`. Other loops close theirs as they end."""
        blocking, self.blocking = self.blocking, Pool(BLOCKING)
        await blocking.close()
        if loop in self.by_loop:
            await self._guards[self.by_loop[loop]].aclose()
