"""One body of code for blocking and asyncio callers.

Anything that waits is written once, as a coroutine that takes a `Style`. Under `ASYNCIO` it is
awaited as usual. Under `BLOCKING` each wait blocks the thread and nothing ever suspends, so
`block` runs the coroutine to its end with no event loop.
"""

from __future__ import annotations

import asyncio
import contextlib
import functools
import inspect
import threading
import time
from abc import ABC, abstractmethod
from collections.abc import AsyncGenerator, Callable, Coroutine, Iterator
from typing import Any, Concatenate, ParamSpec, Protocol, Self, TypeVar

from echomq.interrupts import is_interrupt

P = ParamSpec("P")
S = TypeVar("S")
T = TypeVar("T")

NEEDS_A_LOOP = "blocking code awaited something that needs an event loop"


class Event(Protocol):
    """Any thread may set it. It stays set until the next wait."""

    def set(self) -> None: ...
    async def wait(self, timeout: float | None) -> None: ...


class ThreadEvent:
    """A bare lock, which is several times quicker than an `Event`."""

    __slots__ = ("_lock",)

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._lock.acquire()

    def set(self) -> None:
        if self._lock.locked():
            try:
                self._lock.release()
            except RuntimeError as error:  # Another thread set it first.
                if is_interrupt(error):
                    raise

    def block(self, timeout: float | None = None) -> bool:
        """False if the time ran out."""
        return self._lock.acquire(True, -1 if timeout is None else min(max(timeout, 0), 86_400))

    async def wait(self, timeout: float | None) -> None:
        self.block(timeout)


class LoopEvent:
    def __init__(self) -> None:
        self._loop = asyncio.get_running_loop()
        self._event = asyncio.Event()

    def set(self) -> None:
        if not self._event.is_set():
            with contextlib.suppress(RuntimeError):  # The loop has closed.
                self._loop.call_soon_threadsafe(self._event.set)

    async def wait(self, timeout: float | None) -> None:
        timer = None if timeout is None else self._loop.call_later(timeout, self._event.set)
        try:
            await self._event.wait()
        finally:
            self._event.clear()
            if timer:
                timer.cancel()


class Style:
    def __init__(self, blocking: bool) -> None:
        self.blocking = blocking

    def event(self) -> Event:
        return ThreadEvent() if self.blocking else LoopEvent()

    async def sleep(self, seconds: float) -> None:
        if self.blocking:
            time.sleep(seconds)
        else:
            await asyncio.sleep(seconds)

    async def offload(self, function: Callable[[], T]) -> T:
        """Call a function that blocks."""
        return function() if self.blocking else await asyncio.to_thread(function)


BLOCKING = Style(blocking=True)
ASYNCIO = Style(blocking=False)


def block(coroutine: Coroutine[Any, Any, T]) -> T:
    try:
        coroutine.send(None)
    except StopIteration as stop:
        return stop.value  # type: ignore[no-any-return]
    coroutine.close()
    raise RuntimeError(NEEDS_A_LOOP)


def iterate(items: AsyncGenerator[T, None]) -> Iterator[T]:
    """`block`, for a generator."""
    try:
        while True:
            yield block(items.asend(None))
    except StopAsyncIteration:
        return
    finally:
        block(items.aclose())


def twins(
    method: Callable[Concatenate[S, Style, P], Coroutine[Any, Any, T]],
    name: str = "",
) -> tuple[Callable[Concatenate[S, P], T], Callable[Concatenate[S, P], Coroutine[Any, Any, T]]]:
    """The blocking and the asyncio form of a method whose first argument is a style."""

    def blocking(self: S, /, *args: P.args, **kwargs: P.kwargs) -> T:
        return block(method(self, BLOCKING, *args, **kwargs))

    async def awaiting(self: S, /, *args: P.args, **kwargs: P.kwargs) -> T:
        return await method(self, ASYNCIO, *args, **kwargs)

    signature = inspect.signature(method)
    first, _, *rest = signature.parameters.values()
    for twin, prefix in ((blocking, ""), (awaiting, "a")):
        functools.update_wrapper(twin, method)
        twin.__name__ = prefix + (name or method.__name__.lstrip("_"))
        twin.__signature__ = signature.replace(parameters=[first, *rest])  # type: ignore[union-attr]
    return blocking, awaiting


def twin_of(blocking: Callable[P, object]) -> Callable[[Callable[P, T]], Callable[P, T]]:
    """Give an asyncio form that is written by hand the docstring of its blocking form.

    Editors find the docstring through `P`, as they do for `twins`.
    """

    def document(twin: Callable[P, T]) -> Callable[P, T]:
        twin.__doc__ = blocking.__doc__
        return twin

    return document


class Closing(ABC):
    """`close`, `aclose`, `with` and `async with`, from one `_close`."""

    @abstractmethod
    async def _close(self, style: Style) -> None: ...

    def close(self) -> None:
        """Close the connections. They are opened again if you use this object again."""
        block(self._close(BLOCKING))

    @twin_of(close)
    async def aclose(self) -> None:
        await self._close(ASYNCIO)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.aclose()


def running_loop() -> asyncio.AbstractEventLoop | None:
    """The event loop that is running on this thread, if there is one."""
    try:
        return asyncio.get_running_loop()
    except RuntimeError:
        return None
