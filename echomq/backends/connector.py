"""The server backend: one script a command, with the server as the single writer."""

from __future__ import annotations

import asyncio
import random
import threading
import time
from collections.abc import Callable, Coroutine, Sequence
from typing import Any, TypeVar

from redis import exceptions

from echomq.backends import failures, urls
from echomq.backends.connections import Connection
from echomq.backends.evaluating import REGISTRY, Evaluator
from echomq.backends.port import Backend, Listener, Queues
from echomq.backends.senders import Pools, Sender
from echomq.backends.sockets import BlockingConnection, LoopConnection
from echomq.backends.standing import Standing
from echomq.backends.subscriber import Subscriber
from echomq.backends.topology import Topology
from echomq.forks import reset_after_fork
from echomq.model import Command
from echomq.styles import Style

R = TypeVar("R")

_FIRST_CONTACT = 2.0  # A server that was never reached is more likely a wrong URL than an outage.
_IDLE = 0.002  # After this long, a connection is checked before anything is written to it.


class Connector(Backend):
    """Queues on Valkey or Redis. It connects on first use, from any thread, loop or fork.

    `timeout` is for how many seconds a command is retried. `durability` is what a write waits
    for: "off", "replica" (where one is online) or "fsync". Each can also be given in the URL.
    """

    def __init__(
        self,
        url: str = "valkey://localhost:6379",
        *,
        prefix: str | None = None,
        durability: urls.Durability | None = None,
        timeout: float | None = None,
        clock: Callable[[], float] | None = None,
    ) -> None:
        self.target = urls.parse(url, prefix=prefix, durability=durability, timeout=timeout)
        self._clock = clock
        self._evaluator = Evaluator(self.target, clock, self._connection)
        self._reached = False
        reset_after_fork(self)

    def reset(self) -> None:
        self._topology = Topology(self.target)
        self._pools = Pools()
        self._subscriber: Subscriber | None = None
        self._subscribing = threading.Lock()

    def send(
        self, style: Style, queue: str, command: Command[R], hurry: bool = False
    ) -> Coroutine[Any, Any, R]:
        if type(command) is Queues:  # type: ignore[comparison-overlap]
            return self._persist(style, hurry, self._list_queues, REGISTRY, None)
        return self._persist(style, hurry, self._evaluator.evaluate, queue, command)

    async def wait(self, style: Style, queues: Sequence[str], timeout: float) -> str | None:
        markers = {self.target.key(queue, "marker"): queue for queue in queues}
        popped = await self._persist(style, True, self._pop, queues[0], (markers, timeout))
        return markers[popped[0]] if popped else None

    def standing_claim(self, queue: str) -> Standing | None:
        # An injected clock is read before the wait, and would be out of date after it.
        return None if self._clock else Standing(self._persist, self._evaluator, queue)

    def wait_groups(self, queues: Sequence[str]) -> list[list[str]]:
        return [[queue] for queue in queues] if self.target.kind == "cluster" else [list(queues)]

    async def call(self, style: Style, queue: str, *arguments: Any) -> Any:
        """Send a plain command that changes nothing to the server that holds `queue`."""
        return await self._persist(style, False, self._call, queue, arguments)

    def listen(self, listener: Listener) -> None:
        with self._subscribing:
            subscriber = self._subscriber or Subscriber(self.target, self._topology)
            if listener not in subscriber.listeners:
                subscriber.listeners.append(listener)
            if self._subscriber is None:
                self._subscriber = subscriber
                subscriber.start()

    async def shut(self, style: Style) -> None:
        with self._subscribing:
            subscriber, self._subscriber = self._subscriber, None
        if subscriber:
            subscriber.stop()
        await self._pools.close(None if style.blocking else asyncio.get_running_loop())

    async def _persist(
        self,
        style: Style,
        hurry: bool,
        action: Callable[[Sender, Connection, str, Any], Coroutine[Any, Any, R]],
        queue: str,
        argument: Any,
    ) -> R:
        """Do `action` on a connection to the queue's primary, again and again until it works."""
        pool, room, began = self._pools.blocking, None, time.monotonic()
        if not style.blocking:
            loop = asyncio.get_running_loop()
            pool = self._pools.by_loop.get(loop) or await self._pools.open_for(loop)
            # A wait for work must not keep commands from their turns.
            if pool.lent and action != self._pop:
                room = await pool.wait_for_room(self.target)
        sender = pool.take()
        sender.number += 1
        sender.in_doubt, sender.give_up_at, pause = False, began + self.target.timeout, 0.0
        try:
            while True:
                try:
                    connection = sender.routes.get(queue)
                    if connection and began > sender.used + _IDLE:
                        connection.raise_if_stale()
                    if not connection or began > connection.check_at:
                        connection = await self._connection(sender, queue)
                    return await action(sender, connection, queue, argument)
                except failures.FAILURES as error:
                    await sender.hang_up()
                    self._topology.forget()
                    failure = self._give_up(error, sender, began, hurry and pause > 0)
                if failure:
                    raise failure
                await style.sleep(pause * random.uniform(0.5, 1))
                pause = min(pause * 2 or 0.02, 0.4)
        except BaseException:
            await sender.hang_up()  # A cancelled command's reply may still arrive.
            raise
        finally:
            sender.used = time.monotonic()
            if room:
                room.release()
            if not pool.give_back(sender):
                await sender.hang_up()

    def _give_up(
        self, error: Exception, sender: Sender, began: float, hurry: bool
    ) -> Exception | None:
        deadline = sender.give_up_at
        if not sender.in_doubt and (hurry or not self._reached):
            deadline = 0 if hurry else min(deadline, began + _FIRST_CONTACT)
        if failures.is_passing(error) and time.monotonic() < deadline:
            return None
        return failures.explain(error, self.target, sender.in_doubt)

    async def _connection(self, sender: Sender, queue: str) -> Connection:
        style = sender.style
        address = await self._topology.locate(style, self.target.key(queue, "meta"))
        connection = sender.connections.get(address)
        if connection:
            connection.raise_if_stale()
        else:
            kind = BlockingConnection if style.blocking else LoopConnection
            connection = sender.connections[address] = kind(self.target, address)
            await connection.connect()
        if time.monotonic() > connection.check_at:
            replicas = connection.replicas
            await connection.check()
            if connection.replicas < replicas:
                raise exceptions.ConnectionError("a replica left, perhaps to become the primary")
            if not connection.replicas:
                await self._topology.confirm(style, self.target.key(queue, "meta"), address)
        self._reached = True
        sender.routes[queue] = connection
        return connection

    async def _list_queues(self, sender: Sender, connection: Connection, *_: Any) -> Any:
        flat = await connection.call("HGETALL", self.target.key(REGISTRY, "queues"))
        return {name.decode(): int(n) for name, n in zip(flat[::2], flat[1::2], strict=True)}

    async def _pop(self, sender: Sender, connection: Connection, queue: str, argument: Any) -> Any:
        markers, timeout = argument
        return await connection.call("BZPOPMIN", *markers, max(timeout, 0.001), blocks=timeout)

    async def _call(
        self, sender: Sender, connection: Connection, queue: str, arguments: Any
    ) -> Any:
        return await connection.call(*arguments)

    def __repr__(self) -> str:
        return str(self.target)
