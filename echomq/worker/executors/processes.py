"""The executors that run jobs in reusable child processes, which can be killed."""

from __future__ import annotations

import contextlib
import math
import random
import signal
import threading
import time

from echomq.errors import EchoMQError
from echomq.model import Channel, Ending, NackKind
from echomq.model.job import SECOND
from echomq.styles import BLOCKING, ThreadEvent, block
from echomq.tasks.context import Stop
from echomq.tasks.retries import Fail
from echomq.worker.appends import BUFFER_BYTES
from echomq.worker.execution import close_buffers
from echomq.worker.executors.coroutines import Coroutines
from echomq.worker.executors.launcher import Child, Launcher, is_local_function
from echomq.worker.executors.series import RECALL_AFTER, Planner, Series
from echomq.worker.executors.threads import Threads
from echomq.worker.lifecycle import CANNOT_START
from echomq.worker.logs import logger
from echomq.worker.retries import SUSPECT, classify
from echomq.worker.run import Run

MOST_ISOLATED = 4

_EXIT_TIMEOUT = 2.0
_HOOKS_TIMEOUT = 10.0  # For the shutdown hooks of a child that is being replaced.
_MOST_LOST_HERE = 5  # With no child to run it in, a job is dead once it has lost this many leases.


class ProcessDied(EchoMQError):
    """The process that was running the job ended, or could not start."""


def _reap_broken(process: Child, reason: str) -> ProcessDied:
    process.is_ready = False
    process.reap(_EXIT_TIMEOUT)
    return ProcessDied(f"its process could not start: {reason}")


class Processes(Threads):
    """Each running job has a thread here, which waits on its child."""

    idle_for = 300.0
    most_lent = 16
    longest_series = 256

    def __init__(
        self, coroutines: Coroutines, launcher: Launcher, max_jobs_per_child: int | None = None
    ) -> None:
        super().__init__(coroutines)
        self._launcher, self._max_jobs = launcher, max_jobs_per_child or math.inf
        # By whether they were forked. Whoever pops a child owns it.
        self._idle: dict[bool, list[Child]] = {True: [], False: []}
        # Each is set when a child has been replaced. Whoever pops one waits for that.
        self._replacing: dict[bool, list[threading.Event]] = {True: [], False: []}
        self._spent: set[Child] = set()  # Those that are running their shutdown hooks.
        self._planners = {is_local: Planner(self.slots) for is_local in (True, False)}

    def execute(self, run: Run) -> Run | None:
        run, error, _ = self._run_in_child(run)
        self._fail(run, error)
        return run

    def _fail(self, run: Run, error: Exception | None) -> None:
        if error and not run.stop:
            for member in run.members or (run,):
                member.nack = classify(member, error)

    def _run_in_child(self, run: Run) -> tuple[Run, Exception | None, bool]:
        """Gives the last run to start, what went wrong with the child, and whether it was ready."""
        is_local = is_local_function(run.task.function)
        run.started = math.inf  # Starting a child is not the job's time.
        try:
            process = self._take(is_local)
        except (OSError, EchoMQError, *CANNOT_START) as error:
            run.started = time.monotonic()
            return run, ProcessDied(f"its process could not start: {error}"), False
        run.interrupt = process.kill
        planner, room = self._planners[is_local], self._max_jobs - process.jobs
        may_follow = process.is_ready and not self.lifecycle.is_stopping
        if may_follow and (runs := planner.take(run, int(min(self.longest_series, room)))):
            run, failure = self._run_series(runs, process, planner)
        else:
            failure = self._send_and_wait(run, process, planner)
        run.started, run.interrupt = min(run.started, time.monotonic()), None
        process.jobs += len(run.members) or 1
        is_alive = not process.is_reaped
        if is_alive and (run.stop or self.is_closed):
            process.reap()
        elif is_alive and process.jobs >= self._max_jobs:
            self._recycle(process, is_local)
        elif is_alive:
            process.idle_since = time.monotonic()
            self._idle[is_local].append(process)
        if run.buffers:
            block(close_buffers(run, BLOCKING))
        return run, failure, process.is_ready

    def _take(self, is_local: bool) -> Child:
        while True:
            with contextlib.suppress(IndexError):
                while not (idle := self._idle[is_local].pop()).process.is_alive():
                    idle.reap()
                return idle
            with contextlib.suppress(IndexError):
                self._replacing[is_local].pop(0).wait()
                continue
            if not self._idle[is_local]:  # Else one has just been replaced.
                return self._launcher.start(is_local)

    def _recycle(self, spent: Child, is_local: bool) -> None:
        """On another thread, so that the outcome of its last job does not wait."""
        self._spent.add(spent)
        self._replacing[is_local].append(replaced := threading.Event())
        with contextlib.suppress(*CANNOT_START):
            self.lifecycle.start_thread("recycle", self._replace, spent, is_local, replaced)
            return
        self._replace(spent, is_local, replaced)  # Not in an `except`, which a fork would inherit.

    def _replace(self, spent: Child, is_local: bool, replaced: threading.Event) -> None:
        """The new child starts once the old one has gone, as it may need its memory or its port."""
        try:
            if not (has_closed := spent.run_shutdown_hooks(_HOOKS_TIMEOUT)):
                text = "a job process is killed, as its shutdown hooks have taken %g s"
                logger.warning(text, _HOOKS_TIMEOUT)
            spent.reap(_EXIT_TIMEOUT * has_closed)
            if not self.lifecycle.is_stopping:
                # If it cannot start, the next job tries again and reports why.
                with contextlib.suppress(OSError, EchoMQError, *CANNOT_START):
                    fresh = self._launcher.start(is_local)
                    fresh.idle_since = time.monotonic()
                    self._idle[is_local].append(fresh)
        finally:
            self._spent.discard(spent)
            with contextlib.suppress(ValueError):
                self._replacing[is_local].remove(replaced)
            replaced.set()

    def _run_series(
        self, runs: list[Run], process: Child, planner: Planner
    ) -> tuple[Run, Exception | None]:
        """When the child has news or has taken too long, the job that it is on goes on alone."""
        series = Series(runs, process.side, process.kill)
        runs[0].started, runs[0].interrupt = time.monotonic(), series.stop_first
        with contextlib.suppress(OSError):  # Waiting will show that it has died.
            if not runs[0].stop:
                names, jobs = [run.task.name for run in runs], [run.job for run in runs]
                process.send((runs[0].queue.name, names, jobs, [run.granted_at for run in runs]))
                process.poll(RECALL_AFTER)
        count = series.recall()
        process.jobs += count - 1
        self.slots.put_back(runs[count:], self.lifecycle.is_stopping)
        run = series.finish_all_but_last(self.slots, planner)
        runs.clear()  # The last may run for long, and must not keep their payloads alive.
        run.interrupt = process.kill
        failure = self._wait(run, process, planner, [run], series)
        if not process.is_reaped:
            process.side.read_outcomes()  # The last may have come both ways.
        return run, failure

    def _send_and_wait(self, run: Run, process: Child, planner: Planner) -> Exception | None:
        members = [member for member in run.members if not member.stop] or [run]
        with contextlib.suppress(EOFError, OSError):  # Waiting will show that it has died.
            if not (process.is_ready or run.stop):
                kind, *body = process.receive()
                if kind == "broken":
                    return _reap_broken(process, *body)
                process.is_ready = True
            if not run.stop:
                run.started = time.monotonic()
                jobs = [each.job for each in members]
                process.send((run.queue.name, [run.task.name], jobs, [run.granted_at]))
        return self._wait(run, process, planner, members)

    def _wait(
        self,
        run: Run,
        process: Child,
        planner: Planner,
        members: list[Run],
        series: Series | None = None,
    ) -> Exception | None:
        """Serve the job that the child is running, until it ends."""
        has_asked = False
        with contextlib.suppress(EOFError, OSError):
            while not run.stop:
                kind, *body = process.receive()
                if kind == "done":
                    took, *outcomes = body
                    for member, outcome in zip(members, outcomes, strict=True):
                        member.result, member.nack, member.records_used = outcome
                    run.started = max(run.started, time.monotonic() - took)
                    planner.note(run, math.inf if has_asked else took)
                    return None
                has_asked = True
                if kind == "lend":
                    process.send(block(self.lend_slot(run, BLOCKING, *body)))
                elif kind == "reclaim":
                    self.slots.reclaim(run, ThreadEvent())
                elif kind == "extend":
                    seconds, is_server_full = body
                    self.extend_timeout(run, seconds)
                    # With no slot free, nothing might make room.
                    if is_server_full and run not in self.slots.lent:
                        run.stop = Stop.SHUTDOWN
                elif kind == "append":
                    self._append_for_child(run, Channel(body[0]), body[1])
                elif kind == "flush":
                    run.is_closing |= body[0]
                    process.send(self._flush_for_child(run))
                elif kind == "broken":
                    return _reap_broken(process, *body)
        if series and not run.stop and (outcome := series.last_outcome()):
            _, run.result, run.nack, run.records_used = outcome  # It died between two jobs.
            process.reap()
            return None
        ending = process.reap(0 if run.stop else 1)
        if not process.is_ready and process.process.exitcode in (-signal.SIGTERM, -signal.SIGINT):
            run.stop = run.stop or Stop.SHUTDOWN  # It was still in the worker's process group.
        if process.is_ready and run.job.lost >= SUSPECT:
            return Fail(f"it lost {run.job.lost} workers, and then its own process {ending}")
        return ProcessDied(f"its process {ending}")

    def _append_for_child(self, run: Run, channel: Channel, entry: bytes) -> None:
        with contextlib.suppress(EchoMQError):  # The buffer keeps it, for the next flush.
            if self.append(run, channel, entry):
                block(self.flush(run, BLOCKING, BUFFER_BYTES))

    def _flush_for_child(self, run: Run) -> EchoMQError | None:
        try:
            block(self.flush(run, BLOCKING))
        except EchoMQError as error:
            return error
        return None

    def on_idle(self) -> None:
        self._end_children(time.monotonic() - self.idle_for)

    def _end_children(self, idle_before: float) -> None:
        """Each is given a moment for its shutdown hooks."""
        leaving = []
        for idle in self._idle.values():
            for process in [each for each in idle if each.idle_since <= idle_before]:
                with contextlib.suppress(ValueError, OSError):  # A job has just taken it.
                    idle.remove(process)
                    leaving.append(process)
                    process.send(None)
        deadline = time.monotonic() + _EXIT_TIMEOUT
        for process in leaving:
            process.reap(max(deadline - time.monotonic(), 0))

    def close(self) -> None:
        super().close()
        deadline = time.monotonic() + _EXIT_TIMEOUT
        while self._spent and time.monotonic() < deadline:
            time.sleep(0.005)
        for spent in self._spent.copy():
            spent.kill()
        self._end_children(math.inf)


class Isolation(Processes):
    """For jobs whose workers keep dying. Most only shared a worker with the one that kills it.

    A few run at a time, each in a child. If children cannot start, as when a start-up hook binds a
    port, the jobs run in the worker itself: one at a time, so that a death is that job's alone.
    """

    idle_for = 5.0
    longest_series = 1

    def __init__(self, coroutines: Coroutines, launcher: Launcher) -> None:
        super().__init__(coroutines, launcher)
        self._children = threading.Semaphore(MOST_ISOLATED)
        self._here = threading.Lock()  # Held by the job that runs in the worker.
        self._cannot_start = False

    def execute(self, run: Run) -> None:
        run.started = math.inf
        if not self._cannot_start and self._children.acquire(timeout=1):
            try:
                _, error, was_ready = self._run_in_child(run)
            finally:
                self._children.release()
            if was_ready or run.stop:
                return self._fail(run, error)
            self._cannot_start = True
            text = "%s %s has lost %d workers, and will run in this one, because %s"
            logger.warning(text, run.task.name, run.id, run.job.lost, error)
        if self._cannot_start and self._here.acquire(blocking=False):
            try:
                return self._run_here(run)
            finally:
                self._here.release()
        run.started, delay = time.monotonic(), random.uniform(0.1, 1)
        run.source.due_back_at = run.started + 1.1
        for member in run.members or (run,):
            member.nack = member.nack_as(NackKind.RELEASE, round(delay * SECOND), Ending.DEFERRED)

    def _run_here(self, run: Run) -> None:
        mine, deadline = {run, *run.members}, time.monotonic() + _EXIT_TIMEOUT
        while time.monotonic() < deadline and any(  # Until the others have been given back.
            other.executor is self for queue in self.slots.queues for other in queue.held - mine
        ):
            time.sleep(0.005)
        run.started = time.monotonic()
        if run.job.lost < _MOST_LOST_HERE:
            Threads.execute(self, run)
        else:
            self._fail(run, Fail(f"it lost {run.job.lost} workers, and no child process can start"))
