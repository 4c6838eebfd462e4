"""`connect`, and the bus of queues that it gives."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any

from echomq import ids
from echomq.backends.base import REGISTRY, Backend, Queues
from echomq.backends.memory import Broker
from echomq.errors import InvalidInput
from echomq.model import Get
from echomq.queue import validation
from echomq.queue.limiters import Limiter
from echomq.queue.queue import Queue
from echomq.queue.watching import Watcher
from echomq.styles import Closing, Style, twins

if TYPE_CHECKING:
    from echomq.backends.valkey.credentials import Provider
    from echomq.backends.valkey.urls import Durability


class Bus(Closing):
    """A connection to the queues of one server. `connect` returns it.

    Threads, event loops and forked processes can all share it. Close it with `close`, `with` or
    `async with`.
    """

    def __init__(self, backend: Backend) -> None:
        self.backend = backend
        self.watcher = Watcher(backend)
        self._queues: dict[str, Queue] = {}

    def queue(self, name: str = "default") -> Queue:
        """Return the `Queue` with this `name`. The first write to a queue creates it.

        Raises:
            InvalidInput: The name has a character other than letters, digits and `._:-/@+=`.
        """
        queue = self._queues.get(name) if isinstance(name, str) else None
        if queue is None:
            name = validation.queue_name(name)
            queue = self._queues.setdefault(name, Queue(self.backend, name))
        return queue

    def limiter(self, name: str) -> Limiter:
        """Return the `Limiter` with this `name`, with whatever limits it has been given."""
        return Limiter(lambda: self.backend, name)

    async def list_queues(self, style: Style) -> list[str]:
        """Return the sorted names of all the queues that have ever been written to."""
        return sorted(await self.backend.send(style, REGISTRY, Queues()))

    queue_names, aqueue_names = twins(list_queues, "queue_names")

    async def _queue_of(self, style: Style, id: str) -> Queue | None:
        """Return the `Queue` that minted an `id` or, for an outbox's id, that has its job.

        Returns:
            The queue, or None if there is none. It does not work for an id that you chose yourself.
        """
        found = await self.find_queue(style, id)
        if found or not ids.is_from_outbox(id):
            return found
        return self._minter(id, await self.backend.send(style, REGISTRY, Queues()))

    def _minter(self, id: str, numbers: Mapping[str, int]) -> Queue | None:
        node = ids.node_of(id)
        return next((self.queue(name) for name, n in numbers.items() if n == node), None)

    async def find_queue(self, style: Style, id: str, deadline: float = math.inf) -> Queue | None:
        """Where an id's job is, or None. It gives up at `deadline`."""
        ids.validate(id)
        numbers = await self.watcher.read(style, REGISTRY, Queues(), deadline)
        if not ids.is_from_outbox(id):
            return self._minter(id, numbers)
        return await self.search_queues(style, id, numbers, deadline)

    async def search_queues(
        self, style: Style, id: str, numbers: Mapping[str, int], deadline: float = math.inf
    ) -> Queue | None:
        """The one of these queues that has the job, trying first the one that the id names."""
        minter, found = self._minter(id, numbers), []
        for name in sorted(numbers, key=lambda name: (not minter or name != minter.name, name)):
            command = Get([id], payloads=False, results=False)
            if (await self.watcher.read(style, name, command, deadline))[0]:
                if minter and name == minter.name:
                    return minter
                found.append(name)
        if len(found) > 1:
            raise InvalidInput(f"{id} is on several queues; name one of {', '.join(found)}")
        return self.queue(found[0]) if found else None

    queue_of, aqueue_of = twins(_queue_of)

    async def _close(self, style: Style) -> None:
        await self.backend.shut(style)

    def __repr__(self) -> str:
        return f"<Bus on {self.backend!r}>"


def connect(
    url: str | Backend,
    *,
    prefix: str | None = None,
    durability: Durability | None = None,
    timeout: validation.Duration | None = None,
    max_connections: int | None = None,
    credential_provider: Provider | None = None,
    clock: Callable[[], float] | None = None,
) -> Bus:
    """Return a `Bus`, to use queues without an `App`. Nothing is sent until you use it.

    Every option except `clock` can also be a query parameter of the URL.

    Args:
        url: A server URL such as `valkey://host:6379`, or `memory://` for a new store inside this
            process, or a `Connector` or `Broker`.
        prefix: The start of every key. Apps with different prefixes share nothing. The default is
            "echomq".
        durability: What a write waits for. "off" waits for the primary only, "replica" also for one
            replica if any is online, and "fsync" also for the disk. The default is "replica", if
            the server allows it.
        timeout: For how long a call to the server is retried. The default is 8 seconds.
        max_connections: How many connections all threads share. Each event loop gets as many again.
            The default is 4.
        credential_provider: A redis-py `CredentialProvider`, or the import path of one, for
            credentials that change.
        clock: A function that returns Unix seconds. It replaces the server's clock, so that tests
            can skip ahead.

    Raises:
        InvalidInput: The URL or an option is not valid.

    Example:
        >>> with connect("memory://") as bus:
        ...     receipt = bus.queue("builds").enqueue(b"build 42")
        ...     bus.queue_names()
        ['builds']
    """
    options: dict[str, Any] = {
        "prefix": prefix,
        "durability": durability,
        "max_connections": max_connections,
        "credential_provider": credential_provider,
        "clock": clock,
    }
    if isinstance(url, Backend):
        if any(option is not None for option in (timeout, *options.values())):
            raise InvalidInput("with a backend and not a URL, give the options to the backend")
        return Bus(url)
    if not isinstance(url, str):
        raise InvalidInput(f"connect takes a URL or a backend, not {type(url).__name__}")
    if not (clock is None or callable(clock)):
        raise InvalidInput("clock must be a function that gives Unix seconds")
    if not isinstance(prefix, str | None):
        raise InvalidInput(f"prefix must be a string, not {type(prefix).__name__}")
    if url.strip().lower().startswith("memory://"):
        return Bus(Broker(clock=clock))
    from echomq.backends.valkey.connector import Connector  # Importing redis-py takes 100 ms.

    seconds = None if timeout is None else validation.seconds("timeout", timeout, positive=True)
    return Bus(Connector(url.strip(), timeout=seconds, **options))
