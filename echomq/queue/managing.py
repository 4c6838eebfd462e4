"""A queue's verbs for operators: ending, replaying and removing jobs."""

from __future__ import annotations

from collections.abc import Callable

from echomq import ids, model
from echomq.errors import ReplayRefused
from echomq.model import Job, State, Verdict
from echomq.model.tuning import BATCH
from echomq.queue import checks
from echomq.queue.base import QueueBase
from echomq.queue.batching import chunks
from echomq.styles import Style, twins

_NOT_REPLAYED = {
    Verdict.GONE: "there is no such job",
    Verdict.STALE: "it is not dead",
    Verdict.TAKEN: "another job holds its unique key",
    Verdict.STRANDED: "a job that it depends on did not complete; replay that one",
}
# Dependants go before what they wait on, so that they are removed and not failed.
_PURGE_ORDER = (State.BLOCKED, *(state for state in State if state is not State.BLOCKED))


class Managing(QueueBase):
    async def _cancel(self, style: Style, id: str) -> bool:
        """Cancel a job, or ask a running one to stop. False if it was too late."""
        reply = await self._send_and_relay(style, model.Cancel([ids.validate(id)]))
        return reply.verdicts[0] is not Verdict.GONE

    cancel, acancel = twins(_cancel)

    async def _remove(self, style: Style, id: str) -> bool:
        """Delete a job in any state. False if there was none."""
        reply = await self._send_and_relay(style, model.Remove([ids.validate(id)]))
        return reply.verdicts[0] is Verdict.OK

    remove, aremove = twins(_remove)

    async def _replay(self, style: Style, id: str) -> None:
        """Run a dead job again, with its retries refilled, or raise `ReplayRefused`."""
        [verdict], _ = await self._send_and_relay(style, model.Replay([ids.validate(id)]))
        if verdict is not Verdict.OK:
            raise ReplayRefused(f"cannot replay {id}: {_NOT_REPLAYED[verdict]}")

    replay, areplay = twins(_replay)

    async def _replay_all(self, style: Style, where: Callable[[Job], bool] | None = None) -> int:
        """Replay the dead jobs that `where` accepts and that can be. Gives how many."""
        summary = await self._send(style, model.Stats())
        replayed, end = 0, summary.sizes[State.DEAD]
        chosen: list[str] = []
        # All are read first, as replaying one can take its dependants out of the list too.
        offset = 0
        while offset < end:
            command = model.List(State.DEAD, offset, BATCH, where is not None, False)
            page = await self._send(style, command)
            offset += len(page) or end
            chosen += [job.id for job in page if job and (where is None or where(job))]
        for chunk in chunks(chosen):
            reply = await self._send_and_relay(style, model.Replay(chunk))
            replayed += reply.verdicts.count(Verdict.OK)
        return replayed

    replay_all, areplay_all = twins(_replay_all)

    async def _purge(self, style: Style, *states: State | str) -> int:
        """Remove every job in `states` or, with none given, in any. Gives how many."""
        wanted = {checks.state(state) for state in states} or set(State)
        while (await self._send_and_relay(style, model.Exchange())).trim_due:
            pass  # Lapsed outcomes are in no count, so they go first.
        removed = 0
        for state in filter(wanted.__contains__, _PURGE_ORDER):
            # Counted first, so that it ends though producers go on.
            left = (await self._send(style, model.Stats())).sizes[state]
            while left > 0:
                verdicts, _ = await self._send_and_relay(style, model.Purge(state))
                left -= len(verdicts) or left
                removed += verdicts.count(Verdict.OK)
        return removed

    purge, apurge = twins(_purge)

    async def _keep_at_most(self, style: Style, size: int | None) -> None:
        """Cap the bytes of outcomes that the queue keeps. None is the default."""
        await self._send(style, model.Cap(None if size is None else checks.whole("size", size, 0)))

    keep_at_most, akeep_at_most = twins(_keep_at_most)
