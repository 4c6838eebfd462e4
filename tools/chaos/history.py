"""What a run records. Times are in microseconds: `at` by the server, others by this machine."""

import functools
import os
import time
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Literal, Self

import msgspec

from echomq import Job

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
    failures: int = 0  # How many times its handler is told to fail.
    called: int = 0
    answered: int = 0
    group: str | None = None  # The one that a child must end up in.
    doomed: bool = False  # It is cancelled, or a job that it is a child of is.
    capped: bool = False  # It needs room under its queue's caps, and is pending at once.
    full: bool = False  # It was refused with `QueueFull`.


class Started(_Event):
    """A handler began, under the lease that was granted `at`."""

    id: str
    token: int
    at: int
    lease: int
    tick: int = 0
    began: int = 0
    failures: int = 0  # Retries that the job had spent by then.
    queue: str = ""
    group: str | None = None
    serial: int | None = None

    @classmethod
    def of(cls, job: Job, queue: str, serial: int | None, lease: int, tick: int = 0) -> Self:
        return cls(
            job.id, job.attempts, job.at, lease, tick, now(), job.failures, queue, job.group, serial
        )


class Took(_Event):
    """A handler or a `with` block began to use named limiters, by this machine's clock.

    It began between `since` and `began`. A busy machine can stop a process between the two.
    """

    use: str  # A job's id and token, or a name of its own.
    pid: int
    costs: dict[str, int]  # By limiter: its name, or its name, a space and a key.
    since: int
    began: int
    serial: int | None = None


class Refunded(_Event):
    """A use was about to lower its cost."""

    use: str
    limiter: str
    cost: int
    called: int


class Released(_Event):
    """The last line of a use ran. With `stopped`, a worker had told it that its lease was lost."""

    use: str
    ended: int
    stopped: bool = False


class Closed(_Event):
    """A job held its key, or spent all of its budget, and the store confirmed it."""

    id: str
    token: int
    how: str
    called: int


class Halted(_Event):
    """A worker was frozen or, with no `ended`, killed."""

    pid: int
    began: int
    ended: int | None = None


class Suspended(_Event):
    """A handler gave its lease back to wait for its children."""

    id: str
    token: int


class Joined(_Event):
    """A handler was given its dependencies' results, which named these serials."""

    id: str
    token: int
    parts: tuple[int, ...]


class Heard(_Event):
    """What a reader got of a job's stream, over all its connections, and how that ended."""

    id: str
    ending: str
    chunks: tuple[tuple[int, int, int, int], ...]  # Position, attempt, and the token and number.


class Told(_Event):
    """An outcome handler ran. `notice` is the id of its own job, which is on `queue`."""

    handler: str
    notice: str
    queue: str
    id: str
    state: str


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
    """A fault, which moved a primary's clock by `step`. The run's own last step has no name."""

    fault: str
    began: int
    ended: int
    step: int = 0


class Watched(_Event):
    """The round of an isolated fault: every worker was healthy from `opened` to `closed`.

    From `since` to `until` the servers could work, and jobs came steadily.
    """

    fault: str
    opened: int
    since: int
    until: int
    closed: int


class Stuck(_Event):
    """The run waited in vain, and injected no more faults."""

    fault: str
    error: str


class Trimmed(_Event):
    """The server was small, so it was free to drop the outcomes of completed jobs."""


class Exited(_Event):
    """A worker ended, and no fault made it."""

    code: int


Event = (
    (Sent | Heard | Started | Suspended | Joined | Told)  # From producers and handlers.
    | (Took | Refunded | Released | Closed)  # From those that use named limiters.
    | (Injected | Watched | Stuck | Exited | Halted)  # From the runner.
    | (Stored | Counted | Left | Trimmed)  # From the audit.
)

_encoder = msgspec.json.Encoder()


def now() -> int:
    return time.time_ns() // 1000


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
