"""Sorting claimed jobs: to an executor, into a batch that is forming, or straight back."""

from __future__ import annotations

import contextlib
import math
import threading
import time
from collections.abc import Mapping
from typing import Any

from echomq.backends.base import Request
from echomq.errors import StoreError
from echomq.model import Job, SaveRecords, Verdict
from echomq.styles import BLOCKING, block
from echomq.tasks.app import App
from echomq.tasks.envelope import task_name
from echomq.worker.lifecycle import Lifecycle
from echomq.worker.retries import SUSPECT, classify_unknown
from echomq.worker.run import AnyTask, Executor, Grants, Run, ServedQueue
from echomq.worker.slots import Slots

_SAVE_WITHIN = 1.0  # For how long start records may hold up a fetcher.
_NO_ROUTE: tuple[Any, Any, Any] = ((), None, None)


class Dispatcher:
    """`executors` has one for each of a task's choices, and "isolated" for suspect jobs."""

    def __init__(
        self, app: App, slots: Slots, executors: Mapping[str, Executor], lifecycle: Lifecycle
    ) -> None:
        self._app, self._slots, self._executors, self._lifecycle = app, slots, executors, lifecycle
        self._lock = threading.Lock()  # For the next two.
        self._forming: dict[AnyTask, list[Run]] = {}
        self.wanted = 0  # How many more jobs would fill those batches.

    def admit(
        self, queue: ServedQueue, jobs: list[Job], now: float, costly: bool, grants: Grants
    ) -> None:
        hold, ready, has_records = queue.held.add, [], False
        prefix, task, executor = _NO_ROUTE
        for job in jobs:
            if not job.payload.startswith(prefix):
                prefix, task, executor = self._route(job.payload, queue)
                has_records = has_records or bool(task and task.start_record)
            run = Run(job, task, queue, executor, now)
            hold(run)
            if costly:
                run.costly = True
            if job.needs and not (job.needs in grants and grants[job.needs].cover(run)):
                self._slots.give_back(run)  # Its exchange was sent again, after an outage.
                continue
            if task is None:
                name = task_name(job.payload)
                self._slots.end(run, classify_unknown(run, self._app, name), name or "the job")
            elif job.lost >= SUSPECT:
                if task.policy.executor != "process":
                    run.executor = self._executors["isolated"]
                ready.append(Run.of_batch([run], now) if task.batch else run)
            elif task.batch:
                ready += self._add_to_batch(run, task.batch[0], now)
            else:
                ready.append(run)
        if has_records:
            self._save_start_records(queue, ready)
        self._slots.ready += ready
        if self._lifecycle.is_stopping:
            self.release()

    def dispatch(self) -> None:
        """Start what has been admitted."""
        self._slots.dispatch()

    def _save_start_records(self, queue: ServedQueue, runs: list[Run]) -> None:
        """Else each would wait for its own, and switching threads costs more than a short job.

        A run that is left without one, such as in a child process, saves it when it starts.
        """
        records = {
            run: record
            for run in runs
            if run.task.start_record
            and run.task.policy.executor != "process"
            and (record := run.task.start_record(run.job))
        }
        if not records:
            return
        command, now = SaveRecords([*records.values()]), time.monotonic()
        request = Request(now, now + _SAVE_WITHIN, fail_fast=True)
        with contextlib.suppress(StoreError):
            sending = queue.queue.backend.send_request(BLOCKING, queue.name, command, request)
            for run, verdict in zip(records, block(sending), strict=True):
                run.has_start_record = verdict is Verdict.OK

    def _route(self, payload: bytes, queue: ServedQueue) -> tuple[Any, Any, Any]:
        """How the payloads of the same task begin, that task, and its executor."""
        found = self._app.remotes.to_run(task_name(payload) or "", queue.name)
        if len(found) != 1:
            return _NO_ROUTE
        return found[0].payload_prefixes, found[0], self._executors[found[0].policy.executor]

    def _add_to_batch(self, run: Run, size: int, now: float) -> list[Run]:
        """Gives the batch, if that has filled it."""
        with self._lock:
            members = self._forming.setdefault(run.task, [])
            self.wanted += size * (not members) - 1
            members.append(run)
            return [self._close_batch(run.task, now)] if len(members) == size else []

    def _close_batch(self, task: AnyTask, now: float) -> Run:
        assert task.batch
        members = self._forming.pop(task)
        self.wanted -= task.batch[0] - len(members)
        return Run.of_batch(members, now)

    def flush(self, now: float, everything: bool = False) -> float:
        """Start the batches that have waited long enough, and say when the next one will have."""
        soonest = math.inf
        if self._forming:
            with self._lock:
                for task, members in list(self._forming.items()):
                    due = members[0].claimed + (task.batch or (0, 0))[1]
                    if everything or due <= now:
                        self._slots.ready.append(self._close_batch(task, now))
                    else:
                        soonest = min(soonest, due)
            self._slots.dispatch()
        return soonest

    def release(self) -> None:
        """Give back every job that has no slot."""
        with self._lock:
            batches = [self._close_batch(task, 0) for task in list(self._forming)]
        for batch in batches:
            self._slots.give_back(batch)
        self._slots.release(self._slots.ready)
