"""The server backend: one script a command, with the server as the single writer."""

from __future__ import annotations

import asyncio
import functools
import random
import time
from collections.abc import Callable, Coroutine, Sequence
from typing import Any, TypeVar

from redis import exceptions

from echomq.backends.base import Backend, Headroom, Listener, Request, running
from echomq.backends.valkey import failures, urls
from echomq.backends.valkey.blocking import ServerWaiter, pop_marker
from echomq.backends.valkey.commands import COMMANDS
from echomq.backends.valkey.connection import Connection, new_connection
from echomq.backends.valkey.credentials import Provider
from echomq.backends.valkey.evaluator import Evaluator
from echomq.backends.valkey.pool import WAITS, WORKER, Pool, Pools, Sender
from echomq.backends.valkey.pubsub import Subscriber
from echomq.backends.valkey.server import RECHECK_RARELY, Server, Servers
from echomq.backends.valkey.topology import Topology
from echomq.backends.valkey.urls import Address
from echomq.errors import Unavailable
from echomq.forks import ProcessLocal
from echomq.interrupts import is_interrupt
from echomq.model import Apps, Command, Exchange, Extend, Heartbeat, Take
from echomq.styles import Style

R = TypeVar("R")

_FIRST_CONTACT = 2.0  # A server that was never reached is more likely a wrong URL than an outage.
_IDLE = 0.002  # After this long, a connection is checked before anything is written to it.
_POLL = 0.2
_WORKERS_OWN = {Apps, Exchange, Extend, Heartbeat, Take}
_BUSY = exceptions.TimeoutError("it has not answered the commands before this one")


class _State:
    """What one process has of a connector."""

    def __init__(self, target: urls.Target) -> None:
        self.topology = Topology(target)
        self.servers = Servers(target, self.topology.confirm)
        self.pools = Pools(target.max_connections)
        self.nodes: dict[str, Address] = {}  # On a cluster, where each queue was last found.
        self.subscriber = Subscriber(target, self.topology)


class Connector(Backend):
    """The backend for Valkey and Redis. `connect` makes one from a URL for you.

    It connects on first use, from any thread, event loop or forked process. `url`, `prefix`,
    `durability`, `timeout`, `max_connections`, `credential_provider` and `clock` mean the same as
    in `connect`.
    """

    def __init__(
        self,
        url: str = "valkey://localhost:6379",
        *,
        prefix: str | None = None,
        durability: urls.Durability | None = None,
        timeout: float | None = None,
        max_connections: int | None = None,
        credential_provider: Provider | None = None,
        clock: Callable[[], float] | None = None,
    ) -> None:
        self.target = urls.parse(
            url,
            prefix=prefix,
            durability=durability,
            timeout=timeout,
            max_connections=max_connections,
            credential_provider=credential_provider,
        )
        self.has_real_clock, self.clock = clock is None, clock or time.time
        self.address = self.target.address
        self._evaluator = Evaluator(self.target, clock, self._connection)
        self._reached = False
        self.timeout = self.target.timeout
        self._state = ProcessLocal(functools.partial(_State, self.target))

    def send(
        self, style: Style, queue: str, command: Command[R], fail_fast: bool = False
    ) -> Coroutine[Any, Any, R]:
        return self._with_retries(style, fail_fast, self._evaluator.evaluate, queue, command)

    def send_request(
        self, style: Style, queue: str, command: Command[R], request: Request
    ) -> Coroutine[Any, Any, R]:
        evaluate = self._evaluator.evaluate
        return self._with_retries(style, request.fail_fast, evaluate, queue, command, request)

    async def wait(self, style: Style, queues: Sequence[str], timeout: float) -> str | None:
        try:
            return await self._with_retries(style, True, self._pop, queues[0], (queues, timeout))
        except Unavailable as error:
            if is_interrupt(error):
                raise
        # The server may only lack a place for one more connection, so the caller polls.
        await style.sleep(min(timeout, _POLL))
        return None

    def waiter(self) -> ServerWaiter:
        return ServerWaiter(self, self.target, self._with_retries, self._evaluator)

    def wait_groups(self, queues: Sequence[str]) -> list[list[str]]:
        return [[queue] for queue in queues] if self.target.kind == "cluster" else [list(queues)]

    async def call(self, style: Style, queue: str, *arguments: Any) -> Any:
        """Send a plain command that changes nothing to the server that holds `queue`."""
        return await self._with_retries(style, False, self._call, queue, arguments)

    def listen(self, listener: Listener) -> None:
        self._state.get().subscriber.add(listener)

    def is_listening(self) -> bool:
        return self._state.get().subscriber.is_subscribed

    async def shut(self, style: Style) -> None:
        state = self._state.get()
        subscriber, state.subscriber = state.subscriber, Subscriber(self.target, state.topology)
        subscriber.stop()
        await state.pools.close(None if style.blocking else asyncio.get_running_loop())

    async def _with_retries(
        self,
        style: Style,
        fail_fast: bool,
        action: Callable[[Sender, Connection, str, Any], Coroutine[Any, Any, R]],
        queue: str,
        argument: Any,
        request: Request | None = None,
    ) -> R:
        """Do `action` on a connection to the queue's primary, and retry transient failures.

        A sender goes back to its pool only when its request has ended in an orderly way. After an
        interrupt, at whatever step, nobody else can read its reply or inherit its state.
        """
        if request and request.reply is not None:  # Its sender has gone on to other commands.
            return request.reply  # type: ignore[no-any-return]
        state, now = self._state.get(), time.monotonic()
        began, deadline = (
            (request.began, request.deadline) if request else (now, now + self.timeout)
        )
        pools = state.pools.blocking
        if not style.blocking:
            loop = asyncio.get_running_loop()
            pools = state.pools.by_loop.get(loop) or await state.pools.open_for(loop)
        node = state.nodes.get(queue)
        pool = pools[self._pool_for(action, argument, node) if fail_fast else node]
        call, sender, pause = object(), None, 0.0
        unconfirmed = None  # It says more than the timeout of a last try that is cut short.
        try:
            if not pool.enter(call):
                while not await pool.wait_for_turn(call, deadline):
                    if request or (deadline := self._own_deadline(began)) <= time.monotonic():
                        in_doubt = bool(request and request.in_doubt)
                        raise failures.explain(_BUSY, self.target, in_doubt)
                now, deadline = time.monotonic(), deadline if request else self._own_deadline(began)
            if request and request.in_doubt:  # A resend, which needs its first token.
                sender = request.sender
                sender.disconnect()
            else:
                sender = pool.get()
                sender.in_doubt, sender.token = False, b""
                if request:
                    request.sender, request.in_doubt = sender, True
            sender.give_up_at = sender.deadline = deadline
            while True:
                try:
                    connection = sender.routes.get(queue)
                    if connection and now > sender.used + _IDLE:
                        connection.raise_if_stale()
                    if not connection or (
                        now > connection.server.recheck_at
                        and self._needs_check(connection.server, argument)
                    ):
                        pool.start_sweeping()
                        connection = await self._connection(sender, queue)
                    connection.deadline = deadline
                    reply = await action(sender, connection, queue, argument)
                    break
                except failures.FAILURES as error:
                    if is_interrupt(error):
                        raise
                    error.__traceback__ = None  # Its frames may refer to it, and hold buffers.
                    if is_full := type(error) is failures.TooManyClients:
                        self._reached = True
                        sender.disconnect()
                    elif not isinstance(error, exceptions.OutOfMemoryError):  # A whole reply.
                        sender.disconnect()
                        state.topology.forget()
                        if connection:
                            connection.server.expire()
                    if type(error) is failures.Unconfirmed:
                        self.unconfirmed_at = time.monotonic()
                    if not (request or fail_fast):
                        sender.give_up_at = sender.deadline = deadline = self._own_deadline(began)
                    left = self._time_left(error, sender, began, fail_fast and pause > 0)
                    if type(error) is not exceptions.TimeoutError:
                        unconfirmed = error if type(error) is failures.Unconfirmed else None
                    if left <= 0:
                        spent, sender = sender, None
                        failure = [self._give_up(unconfirmed or error, pool, spent, request)]
                if not sender:
                    raise failure.pop()  # With no context, whose text may hold a password.
                await style.sleep(min(pause * random.uniform(0.5, 1), left))
                pause = min(pause * 2 or 0.02, 0.4)
                if is_full:
                    await pool.share(call, sender)
                    if not sender.connections and pool is pools[WORKER]:  # Leases come first.
                        sender.connections = pools[node].get().connections
            if request:
                request.reply = reply
            sender.used = time.monotonic()
            spent, sender = sender, None
            pool.put(spent)
            pool.leave(call)
        except BaseException:
            pool.leave(call)
            if sender:
                sender.disconnect()  # A cancelled command's reply may still arrive.
            raise
        return reply

    def _own_deadline(self, began: float) -> float:
        return self.deadline_of(began, running.get(None))

    def _pool_for(self, action: object, argument: Any, node: Address | None) -> Any:
        """Which pool a call that fails fast is to use."""
        if action != self._evaluator.evaluate:
            return WAITS
        return WORKER if type(argument) in _WORKERS_OWN else node

    def _needs_check(self, server: Server, command: Any) -> bool:
        """Asked only when what is known of the server is too old for a durable write."""
        entry = COMMANDS.get(type(command.command if type(command) is Headroom else command))
        if entry and entry.durable and not entry.reads_only:
            return True
        if type(command) is Extend and self.target.kind == "sentinel":
            return True  # A primary that was replaced would renew leases in vain.
        return time.monotonic() > server.checked_at + RECHECK_RARELY

    def _time_left(self, error: Exception, sender: Sender, began: float, fail_fast: bool) -> float:
        deadline = sender.give_up_at
        if not sender.in_doubt and (fail_fast or not self._reached):
            deadline = 0 if fail_fast else min(deadline, began + _FIRST_CONTACT)
        return deadline - time.monotonic() if failures.is_transient(error) else 0

    def _give_up(
        self, error: Exception, pool: Pool, sender: Sender, request: Request | None
    ) -> Exception:
        """The error for the caller. A request that is in doubt keeps its sender, for a resend."""
        in_doubt = sender.in_doubt
        if request:
            request.in_doubt = in_doubt
        if not (request and in_doubt):
            pool.put(sender)
        return failures.explain(error, self.target, in_doubt)

    async def _connection(self, sender: Sender, queue: str) -> Connection:
        style, deadline, state = sender.style, sender.deadline, self._state.get()
        address = await state.topology.locate(style, self.target.key(queue, "meta"), deadline)
        if self.target.kind == "cluster":
            state.nodes[queue] = address
        connection = sender.connections.get(address)
        if connection:
            connection.deadline = deadline
            connection.raise_if_stale()
            if time.monotonic() > connection.server.recheck_at:
                await state.servers.check(connection)
        else:
            connection = new_connection(style, self.target, address, deadline)
            sender.connections[address] = connection
            await connection.connect()
            await state.servers.check(connection)
        self._reached = True
        sender.routes[queue] = connection
        return connection

    async def _pop(
        self, sender: Sender, connection: Connection, queue: str, argument: Any
    ) -> str | None:
        return await pop_marker(connection, self.target, *argument)

    async def _call(self, sender: Sender, connection: Connection, queue: str, words: Any) -> Any:
        return await connection.call(*words)

    def __repr__(self) -> str:
        return str(self.target)
