"""A producer's side after the commit: sending its rows at once, off the caller's thread.

It is only a short cut. Whatever it drops or never gets to is still in the table, for the workers.
"""

from __future__ import annotations

import atexit
import os
import threading
import time
from collections import deque
from collections.abc import Callable, Sequence
from typing import Any

from echomq.errors import EchoMQError, QueueFull
from echomq.forks import start_background_thread
from echomq.outbox.delivery import Result, Sent
from echomq.outbox.relay import Relay, keeps_its_place, logger
from echomq.outbox.rows import Row
from echomq.styles import ThreadEvent
from echomq.tasks.handle import Handle

_MOST_BYTES = 32 << 20
_ROW_BYTES = 600  # What a row takes in memory beside its body.
_FINISH_EVERY = 0.1
_FIRST_LOOK = 0.0005  # For the rows of a commit that is under way. Each wait is then longer.
_LONGEST_PAUSE = 2.0
_IDLE_FOR = 60.0
_AT_EXIT = 2.0


class Written:
    """The rows of one enqueue, from their insert until they are sent."""

    def __init__(self, relay: Relay, rows: list[Row]) -> None:
        self.relay, self.rows = relay, rows
        self.size = sum(len(row.body) + _ROW_BYTES for row in rows)
        self.handles: list[Handle[Any]] = []
        self.results: dict[str, Sent] = {}  # By key.
        self.has_commit = False  # This process saw one, which may yet have failed.
        self.look_until = 0.0
        self.is_queued = False


class _Loop:
    """A thread that runs while there is work. `step` gives the seconds to its next, or None."""

    def __init__(self, step: Callable[[], float | None], release: Callable[[], None]) -> None:
        self._step, self._release = step, release
        self._event, self._running = ThreadEvent(), threading.Lock()

    def wake(self) -> None:
        self._event.set()
        self.start()

    def start(self) -> None:
        if self._running.acquire(blocking=False) and not start_background_thread(self._serve):
            self._running.release()

    def _serve(self) -> None:
        try:
            while True:
                wait = self._step()
                if not self._event.block(_IDLE_FOR if wait is None else wait) and wait is None:
                    break
            self._release()
        finally:
            self._running.release()
        if self._event.block(0):
            self.wake()


class Sender:
    """One process's. A second thread cleans up, so that a slow database delays no job."""

    def __init__(self, relay: Relay) -> None:
        self._relay, self._pid = relay, os.getpid()
        self._lock = threading.Lock()  # For `_inbox`, `_bytes` and `_has_dropped`.
        self._inbox: list[Written] = []
        self._bytes = 0
        self._has_dropped = False
        self._unseen: list[Written] = []  # This and the next five are the sending thread's.
        self._is_behind = False  # Some rows are only in the table, and must go before new ones.
        self._is_for_room = False  # They wait for a cap, which new rows may not be under.
        self._look_after = _FIRST_LOOK
        self._pause = self._retry_at = 0.0
        self._sent: deque[tuple[Sequence[Row], int]] = deque()
        self._finish_at = 0.0
        self._sending = _Loop(self._send_step, relay.table.release)
        self._finishing = _Loop(self._finish_step, relay.table.release)

    def add(self, written: Written) -> None:
        with self._lock:
            if self._bytes + written.size > _MOST_BYTES:
                self._has_dropped = True
            elif not self._has_dropped:
                written.is_queued = True
                self._inbox.append(written)
                self._bytes += written.size
        _busy.add(self)
        self._sending.wake()
        self._finishing.start()  # Now, as an interpreter that is exiting may start no thread.

    def flush(self, timeout: float) -> None:
        """Wait until all is sent and cleaned up, unless a server is known to be away."""
        deadline = time.monotonic() + timeout
        while self._pid == os.getpid() and self._is_busy and time.monotonic() < deadline:
            if self._pause:
                return
            if self._sent:
                self._finish_at = 0
                self._finishing.wake()
            time.sleep(0.002)

    @property
    def _is_busy(self) -> bool:
        return bool(self._bytes or self._has_dropped or self._is_behind)

    def _send_step(self) -> float | None:
        with self._lock:
            new, self._inbox = self._inbox, []
            self._is_behind = self._is_behind or self._has_dropped
            self._has_dropped = False
        if new and new[-1].look_until > 0:  # A look now would find nothing, and slow the commit.
            time.sleep(_FIRST_LOOK)
        taken, self._unseen = self._unseen + new, []
        self._look_after = _FIRST_LOOK if new else self._look_after * 1.5
        try:
            if not self._is_behind:
                self._send(taken)
            elif time.monotonic() >= self._retry_at or (new and self._is_for_room):
                self._catch_up()
                if not self._is_behind:
                    self._send(taken)
        except Exception as error:
            if not self._pause:
                logger.warning("jobs are waiting in %s: %s", self._relay.table.name, error)
            self._is_behind, self._unseen = True, []
            self._is_for_room = isinstance(error, QueueFull)
            self._pause = min(max(self._pause * 2, 0.1), _LONGEST_PAUSE)
            self._retry_at = time.monotonic() + self._pause
        unseen = set(self._unseen)
        done = [written for written in taken if written not in unseen]
        for written in done:
            written.is_queued, written.rows = False, []
        self._free(sum(written.size for written in done))
        if self._is_behind:
            return max(self._retry_at - time.monotonic(), 0)
        return self._look_after if self._unseen else None

    def _catch_up(self) -> None:
        done = self._relay.run_once(early=True)
        if done.error and not (done.sent or done.has_more):
            raise done.error
        self._is_behind, self._pause = done.has_more or bool(done.error), 0
        self._retry_at = time.monotonic() + (_LONGEST_PAUSE if done.was_beaten else 0)

    def _send(self, taken: list[Written]) -> None:
        owners = {row.key: written for written in taken for row in written.rows}
        results: list[tuple[Row, Result | None]] = []
        for keys in _keys_by_number([row for written in taken for row in written.rows]):
            results += ((s.row, result) for s, result in self._relay.read_and_send(keys))
        seen, clock = {owners[row.key] for row, _ in results}, time.monotonic()
        self._unseen += (w for w in taken if w not in seen and clock < w.look_until)
        self._note(results, owners)

    def _note(self, results: list[tuple[Row, Result | None]], owners: dict[str, Written]) -> None:
        """A row that was refused is left to the workers, which record why."""
        sent, error = [], None
        for row, result in results:
            if type(result) is Sent:
                owners[row.key].results[row.key] = result
                sent.append(row if row.is_flow else row._replace(body=b""))
            elif isinstance(result, EchoMQError) and keeps_its_place(result):
                error = result
        if sent:
            size = sum(len(row.body) + _ROW_BYTES for row in sent)
            self._free(-size)
            self._sent.append((sent, size))
            if len(self._sent) == 1:
                self._finish_at = time.monotonic() + _FINISH_EVERY
                self._finishing.wake()
        if error:
            raise error

    def _finish_step(self) -> float | None:
        if self._sent and (wait := self._finish_at - time.monotonic()) > 0:
            return wait
        parts = [self._sent.popleft() for _ in range(len(self._sent))]
        try:
            self._relay.finish([row for rows, _ in parts for row in rows])
        except Exception as error:
            logger.info("workers will clean up %s: %s", self._relay.table.name, error)
        self._free(sum(size for _, size in parts))
        return _FINISH_EVERY if self._sent else None

    def _free(self, size: int) -> None:
        with self._lock:
            self._bytes -= size
            if not (self._is_busy or self._inbox):
                _busy.discard(self)


def _keys_by_number(rows: list[Row]) -> list[dict[int, str]]:
    """In order. On SQLite, a row that was rolled back shares its number with a later one."""
    parts: list[dict[int, str]] = []
    for row in rows:
        if not parts or row.number in parts[-1]:
            parts.append({})
        parts[-1][row.number] = row.key
    return parts


_busy: set[Sender] = set()


@atexit.register
def _flush_all() -> None:
    deadline = time.monotonic() + _AT_EXIT
    for sender in _busy.copy():
        sender.flush(deadline - time.monotonic())
