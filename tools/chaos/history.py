"""What a run records. Times are the server's, in microseconds."""

import functools
import os
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Literal

import msgspec

FOLDER_VARIABLE = "ECHOMQ_CHAOS_HISTORY"

Answer = Literal["enqueued", "duplicate", "unknown", "not written"]


class _Event(msgspec.Struct, tag=True, array_like=True, gc=False):
    pass


class Sent(_Event):
    """What a producer was told of one call. No two calls have the same `serial`."""

    serial: int
    answer: Answer = "enqueued"
    id: str = ""  # Of a flow, only the last job's is known.
    fatal: bool = False
    delay: int = 0
    unique: str = ""
    parts: tuple[int, ...] = ()  # The serials of the jobs that it depends on.


class Started(_Event):
    """A handler began, under the lease that was granted `at`."""

    id: str
    token: int
    at: int
    lease: int
    tick: int = 0


class Suspended(_Event):
    """A handler gave its lease back to wait for its children."""

    id: str
    token: int


class Joined(_Event):
    """A handler was given its dependencies' results, which named these serials."""

    id: str
    at: int
    parts: tuple[int, ...]


class Nack(msgspec.Struct, array_like=True, gc=False):
    """The server's record of a lease that ended badly."""

    token: int
    at: int
    lost: bool = False
    raised_by: int | None = None  # The token that the handler wrote into its error.


class Stored(_Event):
    """A job as the server had it at the end."""

    id: str
    queue: str
    serial: int | None  # A schedule's jobs have none.
    state: str
    token: int
    at: int
    returned_by: int | None = None  # The token that the handler wrote into its result.
    group: str | None = None
    nacks: tuple[Nack, ...] = ()
    forgotten: int = 0  # Nacks older than the ten that the server keeps.


class Counted(_Event):
    """How many completions a queue has counted in its life."""

    queue: str
    completed: int


class Left(_Event):
    """A key that should have gone."""

    key: str
    when: str


class Injected(_Event):
    fault: str
    seconds: float


class Exited(_Event):
    """A worker ended, and no fault made it."""

    code: int


Event = Sent | Started | Suspended | Joined | Stored | Counted | Left | Injected | Exited

_encoder = msgspec.json.Encoder()


def write(folder: Path, events: Iterable[Event]) -> None:
    """Append to this process's own file, unbuffered, so that SIGKILL loses nothing."""
    os.write(_descriptor(folder, os.getpid()), _encoder.encode_lines(events))


def record(*events: Event) -> None:
    """`write`, for the processes that a run starts."""
    write(_inherited_folder(), events)


def read(folder: Path) -> Iterator[Event]:
    decoder = msgspec.json.Decoder(Event)
    for file in sorted(folder.glob("*.jsonl")):
        whole_lines = file.read_bytes().rpartition(b"\n")[0]  # A kill can tear the last one.
        yield from decoder.decode_lines(whole_lines)


@functools.cache
def _inherited_folder() -> Path:
    return Path(os.environ[FOLDER_VARIABLE])


@functools.cache
def _descriptor(folder: Path, pid: int) -> int:
    return os.open(folder / f"{pid}.jsonl", os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o644)
