"""Whether a worker is stopping and why, and the guard that starts each of its threads."""

from __future__ import annotations

import multiprocessing
import os
import threading
import time
from collections.abc import Callable

from echomq.styles import ThreadEvent

CANNOT_START = (RuntimeError, MemoryError)  # A limit on processes or memory refused a thread.


class Lifecycle:
    """For one run of a worker. Any thread, or a signal's handler, may call it."""

    def __init__(self) -> None:
        self.is_stopping = self.is_hurried = False
        self.stopped_at = 0.0
        self.worn_out = ""  # Why a fresh process should take its place.
        self.failure: BaseException | None = None
        self.changed = ThreadEvent()
        self.over = threading.Event()  # Shutdown has ended, and so must every thread.

    def stop(self, *, hurry: bool = False) -> None:
        """Whoever asks for a stop does not want a fresh start."""
        self.worn_out, self.is_hurried = "", self.is_hurried or hurry
        self._begin_to_stop()

    def retire(self, reason: str) -> None:
        if not self.is_stopping:
            self.worn_out = reason
            self._begin_to_stop()

    def fail(self, error: BaseException, *, hurry: bool = True) -> None:
        if not self.over.is_set():
            self.failure = self.failure or error
            self.stop(hurry=hurry)

    def _begin_to_stop(self) -> None:
        if not self.is_stopping:
            self.stopped_at, self.is_stopping = time.monotonic(), True
        self.changed.set()

    def start_thread(
        self, name: str, work: Callable[..., object], *args: object
    ) -> threading.Thread:
        """A worker with a part missing would hold jobs for ever, so a thread's death stops it."""

        def guarded() -> None:
            try:
                work(*args)
            except BaseException as error:
                self.fail(error)

        thread = threading.Thread(target=guarded, name=f"echomq-{name}", daemon=True)
        thread.start()
        return thread


def when_parent_dies(action: Callable[[], object]) -> None:
    """For a process that `multiprocessing` started."""
    parent = multiprocessing.parent_process()
    assert parent

    def watch() -> None:
        try:
            # A process that the parent has forked holds its pipe open, so the pid is watched too.
            while parent.is_alive() and os.getppid() == parent.pid:
                parent.join(1)
        finally:
            action()

    Lifecycle().start_thread("orphan", watch)
