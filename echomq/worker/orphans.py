"""Making a child process end with its parent."""

from __future__ import annotations

import multiprocessing
import os
import threading
from collections.abc import Callable


def when_parent_dies(action: Callable[[], object]) -> None:
    """For a process that `multiprocessing` started."""
    parent = multiprocessing.parent_process()
    assert parent

    def watch() -> None:
        # A process that the parent has forked holds its pipe open, so the pid is watched too.
        while parent.is_alive() and os.getppid() == parent.pid:
            parent.join(1)
        action()

    threading.Thread(target=watch, name="echomq-orphan", daemon=True).start()
