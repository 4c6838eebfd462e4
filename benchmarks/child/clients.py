"""What an adapter offers to the producer, in either calling style."""

import asyncio
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence

_CHUNK = 1000


def chunks(payloads: Sequence[str]) -> Iterator[Sequence[str]]:
    """For bulk calls that would otherwise put everything into one transaction."""
    for start in range(0, len(payloads), _CHUNK):
        yield payloads[start : start + _CHUNK]


class BlockingClient(ABC):
    @abstractmethod
    def enqueue(self, payload: str) -> None:
        """Return once the server has the job."""

    @abstractmethod
    def call(self, payload: str) -> int:
        """Enqueue a job and wait for its result."""

    @abstractmethod
    def unfinished(self) -> int:
        """Count the jobs on the server that have not succeeded, running ones included."""

    def kept(self) -> int:
        """Read what the last job of `enqueue_many` left on the server: its argument's size."""
        raise NotImplementedError

    def enqueue_many(self, payloads: Sequence[str]) -> None:
        for payload in payloads:
            self.enqueue(payload)


class AsyncClient(ABC):
    """The twin of `BlockingClient`."""

    @abstractmethod
    async def enqueue(self, payload: str) -> None: ...

    @abstractmethod
    async def call(self, payload: str) -> int: ...

    @abstractmethod
    async def unfinished(self) -> int: ...

    async def kept(self) -> int:
        raise NotImplementedError

    async def enqueue_many(self, payloads: Sequence[str]) -> None:
        # Without a bulk call, overlapping round trips is the quickest way in.
        await self.enqueue_concurrently(payloads, callers=20)

    async def enqueue_concurrently(self, payloads: Sequence[str], callers: int) -> None:
        remaining = iter(payloads)

        async def caller() -> None:
            for payload in remaining:
                await self.enqueue(payload)

        await asyncio.gather(*(caller() for _ in range(callers)))
