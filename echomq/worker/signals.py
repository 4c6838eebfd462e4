"""The worker's signal handlers, which the processes that its jobs fork do not inherit."""

from __future__ import annotations

import asyncio
import contextlib
import os
import signal
import threading
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

_DEFAULTS: dict[int, Any] = {
    signal.SIGTERM: signal.SIG_DFL,
    signal.SIGINT: signal.default_int_handler,
}
STOP_SIGNALS = tuple(_DEFAULTS)


class _Installed(NamedTuple):
    number: int
    handler: Callable[[int, Any], object]
    previous: Any


_installed: list[_Installed] = []
_workers: list[object] = []
_forking = threading.local()


@contextlib.contextmanager
def handling(handler: Callable[[int, Any], object], *numbers: int) -> Iterator[None]:
    """Handle these signals until the block ends. Off the main thread it does nothing."""
    is_main = threading.current_thread() is threading.main_thread()
    entries = [_Installed(n, handler, signal.getsignal(n)) for n in numbers if is_main]
    _installed.extend(entries)
    try:
        for entry in entries:
            signal.signal(entry.number, handler)
        yield
    finally:
        for entry in entries:
            if entry in _installed:  # Else this is a forked child.
                signal.signal(entry.number, entry.previous or signal.SIG_DFL)
                _installed.remove(entry)


def reinstall() -> list[int]:
    """Take back the signals that other code has taken, and give their numbers."""
    if threading.current_thread() is not threading.main_thread():
        return []
    wanted = {entry.number: entry.handler for entry in _installed}
    taken = [number for number in wanted if signal.getsignal(number) != wanted[number]]
    for number in taken:
        signal.signal(number, wanted[number])
    return taken


@contextlib.contextmanager
def hidden_from_forks() -> Iterator[None]:
    """While a worker runs, a signal to a forked child does not reach this process's event loop."""
    _workers.append(token := object())
    try:
        yield
    finally:
        _workers.remove(token)


def _block() -> None:
    """A signal that comes just after the fork waits until the child has the right handlers."""
    _forking.mask = None
    if _installed or _workers:
        numbers = {*STOP_SIGNALS, *(entry.number for entry in _installed)}
        _forking.mask = signal.pthread_sigmask(signal.SIG_BLOCK, numbers)


def _unblock() -> None:
    if _forking.mask is not None:
        signal.pthread_sigmask(signal.SIG_SETMASK, _forking.mask)


def _restore_in_child() -> None:
    if _forking.mask is None:
        return
    signal.set_wakeup_fd(-1)  # The parent's loop would read the child's signals as its own.
    while _installed:
        number, handler, previous = _installed.pop()
        if signal.getsignal(number) == handler:
            signal.signal(number, previous or signal.SIG_DFL)
    for number, default in _DEFAULTS.items():
        if _needs_a_loop(signal.getsignal(number)):
            signal.signal(number, default)
    _unblock()


def _needs_a_loop(handler: Any) -> bool:
    """Whether an event loop installed it. That loop does not run in a child."""
    handler = getattr(handler, "func", handler)
    is_method = isinstance(getattr(handler, "__self__", None), asyncio.AbstractEventLoop)
    return is_method or str(getattr(handler, "__module__", "")).startswith("asyncio.")


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_block, after_in_parent=_unblock, after_in_child=_restore_in_child)
