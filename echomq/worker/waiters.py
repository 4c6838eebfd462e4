"""Threads that block on idle queues' wake-up markers, so that nothing has to poll."""

from __future__ import annotations

import threading
from collections import Counter
from collections.abc import Callable

from echomq.backends.base import Backend
from echomq.errors import StoreError
from echomq.styles import BLOCKING, block
from echomq.worker.run import Line

_BLOCK_FOR = 1.0
_BRIEFLY = 0.1  # So that a claim can stand soon after the last job ends.
_MOST_THREADS = 8


class Waiters:
    """For lines that one wait can cover.

    A wait leaves out busy lines, whose markers are for other workers. When such a line falls idle,
    the wait cannot be changed, so a second thread starts another.
    """

    def __init__(
        self,
        backend: Backend,
        lines: list[Line],
        on_marker: Callable[[Line], object],
        stand: Callable[[], object] | None,
    ) -> None:
        self._backend, self._on_marker, self._stand = backend, on_marker, stand
        self._lines = {line.queue.name: line for line in lines}
        self._changed = threading.Condition(threading.Lock())
        self._covered: Counter[str] = Counter()
        self._threads = 0
        self._spare = 0  # Threads that are not in a wait.
        self._closed = threading.Event()

    def cover(self, line: Line) -> None:
        """See that someone waits on a line that has fallen idle."""
        if self._covered[line.queue.name]:
            return
        with self._changed:
            if self._spare:
                self._changed.notify()
            elif self._threads < _MOST_THREADS:
                self._threads += 1
                self._spare += 1
                threading.Thread(target=self._serve, name="echomq-waiter", daemon=True).start()

    def _idle(self) -> list[str]:
        idle = [name for name, line in self._lines.items() if line.is_up and not line.more]
        return idle if any(not self._covered[name] for name in idle) else []

    def _serve(self) -> None:
        while True:
            with self._changed:
                while not self._closed.is_set() and not (names := self._idle()):
                    self._changed.wait()
                if self._closed.is_set():
                    return
                self._spare -= 1
                self._covered.update(names)
            name = None
            try:
                name = self._wait(names)
            except StoreError:
                self._closed.wait(0.2)
            with self._changed:
                self._spare += 1
                self._covered.subtract(names)
                if name:  # The first with a marker wins a wait, so this one goes last.
                    line = self._lines[name] = self._lines.pop(name)
            if name:
                self._on_marker(line)

    def _wait(self, names: list[str]) -> str | None:
        if self._stand and self._stand():
            return None
        return block(self._backend.wait(BLOCKING, names, _BRIEFLY if self._stand else _BLOCK_FOR))

    def close(self) -> None:
        self._closed.set()
        with self._changed:
            self._changed.notify_all()
