"""Standard output and error in a worker: what a job prints is written by the time that it ends."""

from __future__ import annotations

import io
import os
import select
import sys
from typing import Any


class _Descriptor(io.FileIO):
    """Output that no job can fail on, or close for the others.

    It has no buffer, and so no lock that a fork could copy while another thread holds it.
    """

    def write(self, data: Any) -> int:
        left = view = memoryview(data).cast("B")
        while left:
            try:
                left = left[os.write(self.fileno(), left) :]
            except BlockingIOError:  # Some other program has made the pipe non-blocking.
                select.select([], [self], [])
            except OSError as error:
                if error.errno is None:  # A signal's handler raised it.
                    raise
                break
        return len(view)

    def close(self) -> None:
        """It stays open."""


def unbuffer(*, whole_lines: bool) -> None:
    """Write each line as it ends or, in a process that may be killed, each piece at once."""
    for name in ("stdout", "stderr"):
        stream = getattr(sys, name)
        if stream is None or stream is not getattr(sys, f"__{name}__") or stream.closed:
            continue
        flush()
        raw = _Descriptor(stream.fileno(), "w", closefd=False)
        raw.name = stream.name
        at_once = stream.write_through or not whole_lines
        text = io.TextIOWrapper(
            raw, stream.encoding, stream.errors, line_buffering=True, write_through=at_once
        )
        text.mode = "w"  # type: ignore[misc]
        setattr(sys, name, text)
        setattr(sys, f"__{name}__", text)


def flush() -> None:
    """Write what is pending, if the streams will take it."""
    for stream in (sys.stdout, sys.stderr):
        try:  # noqa: SIM105 - it runs for each batch of outcomes.
            stream.flush()
        except Exception:
            pass
