"""Sorting claimed jobs: to an executor, into a forming batch, or straight back."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

from echomq.model import Job, NackKind
from echomq.queue import validation
from echomq.tasks.app import App
from echomq.tasks.envelope import task_name
from echomq.tasks.ownership import short_hash
from echomq.tasks.task import Task, tasks_named
from echomq.worker.run import Line, Run
from echomq.worker.slots import Executor, Slots
from echomq.worker.verdicts import SUSPECT, judge_foreign, judge_unknown

_NO_ROUTE: tuple[Any, Any, Any] = ((), None, None)


class Intake:
    """Only the claimer calls it, under its lock."""

    def __init__(
        self,
        app: App,
        slots: Slots,
        executors: Mapping[str, Executor],
        is_stopping: Callable[[], bool],
    ) -> None:
        self._is_stopping = is_stopping
        self._app, self._slots, self._executors = app, slots, executors
        self._forming: dict[Task[Any, Any, Any], list[Run]] = {}

    def admit(self, line: Line, jobs: list[Job], now: float, costly: bool) -> None:
        hold, ready = line.held.add, []
        prefix, task, executor = _NO_ROUTE
        for job in jobs:
            if not job.payload.startswith(prefix):
                prefix, task, executor = self._route(job.payload, line)
            run = Run(job, task, line, now)
            hold(run)
            if costly:
                run.costly = True
            if task is None:
                self._refuse(run, task_name(job.payload))
                continue
            suspect = job.lost >= SUSPECT
            run.executor = self._executors["process"] if suspect else executor
            if not task.batch:
                ready.append(run)
            elif suspect:
                ready.append(Run.of_batch([run], now))
            else:
                members = self._forming.setdefault(task, [])
                members.append(run)
                if len(members) >= task.batch[0]:
                    ready.append(Run.of_batch(self._forming.pop(task), now))
        self._slots.ready += ready
        if self._is_stopping():
            self._slots.release(self._slots.ready, float("inf"))
            self.release()
        self._slots.dispatch()

    def _route(self, payload: bytes, line: Line) -> tuple[Any, Any, Any]:
        """How the payloads of the same task begin, that task, and its executor."""
        name = task_name(payload) or ""
        if task := self._app.tasks.get(name):
            return task.payload_prefixes, task, self._executors[task.policy.executor]
        found = tasks_named(self._app.tasks, name, line.queue.name)
        if len(found) != 1:
            return _NO_ROUTE
        # On another queue the name may mean another task, so the route is not remembered.
        return (), found[0], self._executors[found[0].policy.executor]

    def _refuse(self, run: Run, name: str | None) -> None:
        if name is None:
            nack = run.nack_as(NackKind.DIE, text="its payload is not a task's, and cannot be read")
        elif short_hash(name) in run.line.tasks_of_others:
            nack = judge_foreign(run)
        elif found := tasks_named(self._app.tasks, name, run.queue.name):
            text = (
                f"its task {name!r} could be {' or '.join(task.name for task in found)}: "
                f"give the right one name={name!r}, and replay it"
            )
            nack = run.nack_as(NackKind.DIE, text=validation.clipped(text, validation.MAX_ERROR))
        else:
            nack = judge_unknown(run, f"does not know the task {name!r}")
        self._slots.end(run, nack, name or "the job")

    def wanted(self) -> int:
        """How many more jobs would fill the batches that are forming."""
        return sum(t.batch[0] - len(runs) for t, runs in self._forming.items() if t.batch)

    def flush(self, now: float, everything: bool = False) -> float:
        """Start the batches that have waited long enough, and say when the next one will have."""
        soonest = float("inf")
        for task, members in list(self._forming.items()):
            due = members[0].claimed + (task.batch or (0, 0))[1]
            if everything or due <= now:
                self._slots.ready.append(Run.of_batch(self._forming.pop(task), now))
                self._slots.dispatch()
            else:
                soonest = min(soonest, due)
        return soonest

    def release(self) -> None:
        while self._forming:
            for run in self._forming.popitem()[1]:
                self._slots.end(run, run.nack_as(NackKind.RELEASE))
