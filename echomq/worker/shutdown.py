"""Stopping, in stages. Claiming has stopped before the first.

1. Unstarted jobs go back at once, as other workers can run them now.
2. Running jobs get the grace.
3. The rest are told to stop, get a moment to clean up, and are released with no retry spent.
4. The last outcomes are settled, if the server answers.
"""

from __future__ import annotations

import logging
import threading
import time
from collections.abc import Callable
from typing import TYPE_CHECKING

from echomq.tasks.context import Stop

if TYPE_CHECKING:
    from echomq.worker.crew import Crew
    from echomq.worker.worker import Worker

logger = logging.getLogger("echomq.worker")

_CLEAN_UP = 1.0
_LAST_WORDS = 2.0


def shut_down(worker: Worker, crew: Crew) -> None:
    slots = crew.slots
    if crew.sentry:
        crew.sentry.withdraw()
    if count := len(slots.running):
        logger.info("stopping; the running jobs (%d) have %g s to finish", count, worker.grace)
    _wait(worker.grace, lambda: _is_quiet(crew) or worker.is_hurried)
    for run in slots.running.copy():
        slots.tell_to_stop(run, Stop.SHUTDOWN)
    _wait(0.2 if worker.is_hurried else _CLEAN_UP, lambda: _is_quiet(crew))
    for run in slots.running.copy():
        run.stop = run.stop or Stop.SHUTDOWN
        slots.finish(run)
    _wait(_LAST_WORDS, lambda: _is_quiet(crew) and _is_settled(crew))
    if unsettled := sum(len(line.held) for line in crew.lines):
        logger.warning("%d jobs are unsettled, and will run again when their leases end", unsettled)
    # On a thread, so that a silent server cannot hold up the exit.
    farewell = threading.Thread(target=crew.sign_off, daemon=True)
    farewell.start()
    crew.executors["thread"].close()
    crew.executors["process"].close()
    farewell.join(0 if unsettled else 1)


def _is_quiet(crew: Crew) -> bool:
    """Also gives back whatever has not started."""
    slots, lock = crew.slots, crew.claimer.lock
    slots.release(slots.ready, float("inf"))
    if lock.acquire(timeout=0.01):
        crew.intake.release()
        lock.release()
    for executor in crew.executors.values():
        slots.release(executor.inbox, float("inf"), have_slots=True)
    return len(slots.free) == slots.concurrency and not slots.ready


def _is_settled(crew: Crew) -> bool:
    is_busy = crew.claimer.standing or crew.claimer.lock.locked() or crew.courier.is_busy
    return not is_busy and not any(line.held for line in crew.lines)


def _wait(seconds: float, is_done: Callable[[], bool]) -> None:
    deadline = time.monotonic() + seconds
    while not is_done() and time.monotonic() < deadline:
        time.sleep(0.002)
