"""The thread that keeps a claim standing at the server while a worker's one queue is idle."""

from __future__ import annotations

import time

from echomq.backends.port import StandingClaim
from echomq.errors import StoreError
from echomq.styles import ThreadBell
from echomq.worker.claimer import Claimer
from echomq.worker.run import Line

_RETRY = 0.2
_HEAD_START = 0.0002  # For a job to begin, before the next claim competes with it for the GIL.


class Sentry:
    """It stands in for `Waiters`, which cover several queues but need a second round trip."""

    def __init__(self, claimer: Claimer, claim: StandingClaim) -> None:
        self._claimer, self._claim = claimer, claim
        self._bell = ThreadBell()

    def cover(self, line: Line) -> None:
        self._bell.ring()

    def stand(self) -> None:
        placed = self._claimer.begin_standing()
        if placed is None:
            return self._bell.block(_RETRY)
        try:
            reply = self._claim.place(*placed)
        except StoreError as error:
            return self._claimer.end_standing(error)
        self._claimer.end_standing(reply)
        if reply.jobs:
            time.sleep(_HEAD_START)

    def close(self) -> None:
        self._claim.withdraw()
        self._bell.ring()
