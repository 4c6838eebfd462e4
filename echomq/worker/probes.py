"""Files whose times tell a probe how the worker is, with no help from the server."""

from __future__ import annotations

import contextlib
import tempfile
from collections.abc import Sequence
from pathlib import Path

from echomq.errors import InvalidInput
from echomq.worker.run import ServedQueue

TOUCH_EVERY = 1.0
STALLED_AFTER = 30.0


def prepare_folder(folder: Path) -> None:
    """A folder that cannot be written would fail every probe, so it is refused at the start."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
    except OSError as error:
        raise InvalidInput(f"cannot write in --health-dir {folder}: {error.strerror}") from None


def touch_files(folder: Path, queues: Sequence[ServedQueue], silent_for: float) -> None:
    """For a worker that can run jobs. A restart would not mend a server that is down or refuses."""
    working = [q for q in queues if not (q.listing_error or q.fetch_errors)]
    if silent_for > STALLED_AFTER and len(working) == len(queues):
        return
    with contextlib.suppress(OSError):  # The probes fail, and the jobs go on.
        (folder / "live").touch()
        if any(queue.is_up for queue in working):
            (folder / "ready").touch()
