"""A queue's verbs for looking. None of them changes anything."""

from __future__ import annotations

from collections.abc import AsyncGenerator, Sequence
from typing import NamedTuple

from echomq import ids, model
from echomq.model import Fault, Job, State, Summary
from echomq.model.tuning import BATCH
from echomq.queue import checks
from echomq.queue.base import QueueBase
from echomq.queue.reasons import Reason, explain
from echomq.styles import Style, twins


class Counts(NamedTuple):
    """How many jobs are in each state now; but `completed` and `cancelled` are lifetime totals."""

    pending: int
    active: int
    scheduled: int
    blocked: int
    dead: int
    completed: int
    cancelled: int

    @classmethod
    def of(cls, summary: Summary) -> Counts:
        live = {name: summary.sizes[State(name)] for name in cls._fields[:5]}
        return cls(**live, completed=summary.totals.completed, cancelled=summary.totals.cancelled)


class Reading(QueueBase):
    async def _counts(self, style: Style) -> Counts:
        return Counts.of(await self._send(style, model.Stats()))

    counts, acounts = twins(_counts)

    async def _get(self, style: Style, id: str) -> Job | None:
        return (await self._send(style, model.Get([ids.validate(id)])))[0]

    get, aget = twins(_get)

    async def fetch(
        self, style: Style, wanted: Sequence[str], *, payloads: bool, results: bool
    ) -> AsyncGenerator[list[Job | None]]:
        """Pages that together hold a job, or None, for each id."""
        done = 0
        while done < len(wanted):
            page = await self._send(
                style, model.Get(wanted[done : done + BATCH], payloads, results)
            )
            done += len(page)
            yield page

    async def _jobs(
        self, style: Style, state: State | str, *, offset: int = 0, limit: int = 100
    ) -> list[Job]:
        """A page of the jobs in one state.

        Pending jobs come in claim order, the ungrouped first and then group by group. The others
        come by their time: due, lease deadline, blocking, death or lapse.
        """
        state = checks.state(state)
        end = checks.whole("offset", offset, 0) + checks.whole("limit", limit, 0)
        jobs: list[Job] = []
        while offset < end and (
            page := await self._send(style, model.List(state, offset, end - offset))
        ):
            jobs += filter(None, page)
            offset += len(page)
        return jobs

    jobs, ajobs = twins(_jobs)

    async def _errors(self, style: Style, id: str) -> list[Fault]:
        """The job's last ten failures and lost leases, oldest first."""
        return await self._send(style, model.Faults(ids.validate(id)))

    errors, aerrors = twins(_errors)

    async def _records(self, style: Style, id: str) -> dict[str, bytes]:
        """What the job's steps and signals have saved, oldest first."""
        records: dict[str, bytes] = {}
        while page := await self._send(style, model.Records(ids.validate(id), len(records))):
            records.update(page)
        return records

    records, arecords = twins(_records)

    async def _why(self, style: Style, id: str) -> Reason:
        """Why the job is not running."""
        [job] = await self._send(style, model.Get([ids.validate(id)], False, False))
        summary = await self._send(style, model.Stats())
        workers = await self._send(style, model.Workers())
        limiter = model.LimiterState()
        if job and job.group:
            [(_, limiter)] = await self._send(style, model.Groups([job.group]))
        return explain(job, summary, limiter, bool(workers))

    why, awhy = twins(_why)
