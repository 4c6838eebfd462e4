"""Writing to a full server. Producers are refused, and accepted work has headroom past the limit.

If half-finished jobs could fill the headroom, all might wait to write and none would end. So:

- The further along a job is, the more of the headroom it may use.
- The rest is a reserve for one job of each queue at a time, which can then finish and free memory.
- A job that is written in the headroom runs before the backlog, so work is done depth first.

Nothing here costs a round trip until the server has refused a write.
"""

from __future__ import annotations

import math
import time
from collections.abc import Awaitable, Callable
from functools import partial
from typing import Any, TypeVar

from echomq import model
from echomq.backends.base import Backend, Headroom, running
from echomq.errors import QueueFull, StoreFull
from echomq.model import Command, Job, Options, State
from echomq.queue import validation
from echomq.queue.backpressure import PAST_CAP, RoomWait, Write
from echomq.queue.budget import giving_way, is_out_of_memory, write_or_give_way
from echomq.styles import Style, running_loop

R = TypeVar("R")

# Shares of the headroom: for a job that has done nothing yet, and where the reserve begins.
_FRESH, _RESERVE = 0.4, 0.7
_HALF_WAY = 4  # The progress at which a job has half of the extra room that progress can earn.
_DEEPEST = 64  # Later jobs of a chain go behind the backlog, or an endless one would starve it.
_LATELY = 5.0
LEAD_AFTER = 10.0  # How long a follow-up job waits before it may use the reserve.


class Writer:
    """An attempt at a job, as the writer of steps, children and follow-up jobs.

    A bare one stands for a job that is not known, which neither waits nor uses the reserve.
    """

    records_added = 0
    has_enqueued = False
    stalled_at = math.inf  # Since when it has waited for room in mid-run.

    def __init__(self) -> None:
        # Not defaults of the class, which would slow down every read of them in every job.
        self.job = Job("", State.ACTIVE, 0, 0, 0, b"")
        self.stop: str | None = None  # Why it was told to stop.
        self.ended = False  # Its outcome is decided, though its thread may live on.

    @property
    def has_unsaved_work(self) -> bool:
        """Whether starting the handler again would repeat a step or a follow-up job."""
        return False

    @property
    def progress_made(self) -> int:
        job = self.job
        return job.depth + job.records + self.records_added + self.has_unsaved_work

    async def lead(self, style: Style) -> bool:
        """Ask for the reserve."""
        return False

    async def stall(self, style: Style, write: Callable[[], Awaitable[R]]) -> R:
        """Try a write that was refused until there is room for it."""
        return await write()

    def room_wait(self, style: Style, backend: Backend, timeout: float) -> RoomWait:
        """How it waits for a full queue."""
        return RoomWait(style, backend, timeout)


_default: Writer | None = None
_restarted: dict[Writer, str] = {}  # Attempts at jobs that a full queue put off, and that queue.


def only_jobs_write() -> None:
    """For a process that does nothing but run jobs: a handler's own threads lack its context."""
    global _default
    _default = Writer()


def current_writer() -> Writer | None:
    run: Writer | None = running.get(_default)
    return _default if run is None or run.ended else run


def note_restart(queue: str) -> None:
    """Until the current attempt ends, threads with no job's context may pass this queue's caps.

    They may be the handler's own, which cannot wait. Each attempt would repeat its first enqueues
    and be refused again.
    """
    for run in [*_restarted]:
        if run.ended:
            _restarted.pop(run, None)
    if current := running.get(None):
        _restarted[current] = queue


def _default_wait(style: Style, run: Writer | None, queue: str) -> float:
    if run is None:
        return 0
    if not run.job.id:
        is_restart = any(name == queue and not r.ended for r, name in _restarted.copy().items())
        return PAST_CAP if is_restart else 0
    # Blocking an event loop would stop the jobs that could make room.
    return PAST_CAP if style.blocking and running_loop() else math.inf


def was_full_lately(backend: Backend) -> bool:
    return time.monotonic() < backend.full_at + _LATELY


async def patiently(
    style: Style, run: Writer | None, write: Callable[[], Awaitable[R]], *, enqueues: bool = False
) -> R:
    """Do a write. If there is no room, a job with unsaved work waits here; others are refused."""
    if run is None:
        return await write()
    try:
        reply = await write()
    except StoreFull as error:
        if not (run.has_unsaved_work and is_out_of_memory(error)):
            raise
        reply = await run.stall(style, write)
    run.has_enqueued |= enqueues
    return reply


async def with_room(
    style: Style, backend: Backend, run: Writer | None, write: Write[R], timeout: float | None
) -> R:
    """Do a write that a cap may refuse. With no `timeout`, a job waits and a producer does not."""
    try:
        return await write(False)
    except QueueFull as error:
        if timeout is None:
            timeout = _default_wait(style, run, error.queue)
        if not timeout:
            raise
        full = error
    if timeout == PAST_CAP:
        return await write(True)
    wait = run.room_wait(style, backend, timeout) if run else RoomWait(style, backend, timeout)
    return await wait.write(full, write)


async def send(
    style: Style, backend: Backend, queue: str, command: Command[R], run: Writer | None
) -> R:
    """Send a command that takes memory, for a job or else for a producer. It never waits."""
    try:
        return await backend.send(style, queue, command)
    except StoreFull as error:
        if not is_out_of_memory(error):
            raise
    backend.full_at = time.monotonic()
    if isinstance(command, model.Signal):  # Whoever sends it, it lets an accepted job go on.
        return await _within(style, backend, queue, Headroom(_RESERVE, command))
    if run is None:
        return await giving_way(style, backend, queue, partial(backend.send, style, queue, command))
    return await use_headroom(style, backend, queue, run, _ahead_of(run, command))  # type: ignore[no-any-return]


async def use_headroom(
    style: Style, backend: Backend, queue: str, run: Writer, command: Any = None
) -> Any:
    """With no command, it only raises `StoreFull` if the job has no room."""
    earned = run.progress_made / (run.progress_made + _HALF_WAY)
    try:
        share = _FRESH + earned * (_RESERVE - _FRESH)
        return await _within(style, backend, queue, Headroom(share, command))
    except StoreFull as error:
        backend.full_at = time.monotonic()
        if not (is_out_of_memory(error) and _may_lead(run, command) and await run.lead(style)):
            raise
    share = _RESERVE + earned * (1 - _RESERVE)
    return await backend.send(style, queue, Headroom(share, command))


async def _within(style: Style, backend: Backend, queue: str, command: Headroom) -> Any:
    write = partial(backend.send, style, queue, command)
    return await write_or_give_way(style, backend, queue, write)


def _may_lead(run: Writer, command: Any) -> bool:
    """Follow-up jobs run while their maker waits, so it would only take the room that they need."""
    is_late = time.monotonic() > run.stalled_at + LEAD_AFTER
    is_first = run.job.full > 0 and not run.has_enqueued
    return type(command) is not model.Enqueue or is_late or is_first


def _ahead_of(run: Writer, command: Any) -> Any:
    """The command, with its jobs marked as further along than their maker and ranked above it."""
    above = min(run.job.priority + 1, validation.MAX_PRIORITY)

    def marked(options: Options) -> Options:
        priority = max(options.priority, above) if run.job.depth < _DEEPEST else options.priority
        return options._replace(priority=priority, depth=run.progress_made + 2)

    if type(command) is model.Enqueue:
        return command._replace(runs=[(marked(each), payloads) for each, payloads in command.runs])
    if type(command) is model.Stage:
        members = [member._replace(options=marked(member.options)) for member in command.members]
        return command._replace(members=members)
    return command
