"""Keeping a claim standing at the server, while a worker with one queue has nothing to run.

A worker that runs anything does without: a handler can hold the GIL, and a job that the server
gave it meanwhile would wait though another worker is idle.
"""

from __future__ import annotations

import time

from echomq.backends.base import BlockingFetch
from echomq.errors import StoreError
from echomq.worker.claimer import Claimer

_HEAD_START = 0.0002  # For a job to begin, with no rival for the GIL.
_TINY_JOB = 0.0005  # One that ends this soon is waited for.


class Sentry:
    def __init__(self, claimer: Claimer, claim: BlockingFetch) -> None:
        self._claimer, self._claim = claimer, claim
        self.withdraw = claim.cancel

    def stand(self) -> bool:
        """Wait for work with a claim, and hand that work on. False if the worker is not idle."""
        placed = self._claimer.begin_standing()
        if placed is None:
            time.sleep(_TINY_JOB)
            placed = self._claimer.begin_standing()
        if placed is None:
            return False
        try:
            self._claimer.end_standing(self._claim.fetch(*placed))
        except StoreError as error:
            self._claimer.end_standing(error)
        time.sleep(_HEAD_START)
        return True
