"""Workers' heartbeats, which also carry what their code declares."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from echomq.model.declarations import declare, listed_version
from echomq.model.job import SECOND
from echomq.model.state import Declared, Draft, LimiterState, Presence, Sample, Schedule

SAMPLE_EVERY = 10 * SECOND
MAX_SAMPLES = 2160  # Six hours.


class Listed(NamedTuple):
    peers: list[str]  # The queues that this one has links to.
    revision: int  # Of the queue's apps.


class Heartbeat(NamedTuple):
    """Be listed for `ttl`; 0 signs off.

    A worker finds its `app` among the queue's apps, as they were at `revision`. If they changed
    before it is listed, it may have chosen wrongly: nothing is written, and the reply is None.
    """

    worker: str
    ttl: int
    info: bytes = b""
    version: str = ""
    schedules: Sequence[Schedule] = ()
    limits: tuple[LimiterState, LimiterState] = (
        LimiterState(),
        LimiterState(),
    )  # The queue's, and each group's by default.
    app: str = ""
    identity: bytes = b""
    revision: int | None = None

    def apply(self, q: Draft) -> Listed | None:
        if not self.ttl:
            q.workers = q.workers.delete(self.worker)
            q.timers = q.timers.drop("k" + self.worker)
            return None
        is_first = self.worker not in q.workers or self.app not in q.apps
        if is_first and self.revision not in (None, q.revision):
            return None
        version = listed_version(self.app, self.version)
        presence = Presence(self.worker, q.now + self.ttl, version, self.info)
        q.workers = q.workers.set(self.worker, presence)
        q.timers = q.timers.put("k" + self.worker, presence.until)
        if self.version:
            digests = tuple((schedule.name, schedule.digest) for schedule in self.schedules)
            sent = Declared(self.app, self.identity, self.version, digests, self.limits)
            declare(q, sent, self.schedules, is_first)
            q.seen = q.seen.set(self.app, q.now)
        if not q.history or q.history[-1].at + SAMPLE_EVERY <= q.now:
            q.history = (*q.history, Sample(q.now, q.pending_count, q.totals))[-MAX_SAMPLES:]
        return Listed(sorted(q.peers), q.revision)
