"""Keeping a claim standing at the server, while a worker with one queue has nothing to run.

A worker that runs anything does without: a handler can hold the GIL, and a job that the server
gave it meanwhile would wait though another worker is idle.
"""

from __future__ import annotations

import time

from echomq.backends.port import StandingClaim
from echomq.errors import StoreError
from echomq.worker.claimer import Claimer

# For a job that was just claimed to start with no rival for the GIL and, if it is tiny, to end.
_PAUSES = (0.0002, 0.0004)


class Sentry:
    def __init__(self, claimer: Claimer, claim: StandingClaim) -> None:
        self._claimer, self._claim = claimer, claim
        self.withdraw = claim.withdraw

    def stand(self) -> bool:
        """Wait for work with a claim, and hand that work on. False if the worker is not idle."""
        for pause in _PAUSES:
            time.sleep(pause)
            if placed := self._claimer.begin_standing():
                break
        else:
            return False
        try:
            self._claimer.end_standing(self._claim.place(*placed))
        except StoreError as error:
            self._claimer.end_standing(error)
        return True
