"""A limit on how fast a password or a token can be guessed.

Past the limit a secret is refused unread. Were only wrong ones delayed, a guesser would send many
at once and watch for the one prompt answer.
"""

from __future__ import annotations

import hmac
import ipaddress
import logging
import math
import time
from collections import deque
from collections.abc import Callable
from typing import NamedTuple

from starlette.exceptions import HTTPException
from starlette.requests import Request

log = logging.getLogger("echomq.web")


class _Rate(NamedTuple):
    burst: int
    seconds: float  # For each guess after those.


_EACH = _Rate(5, 30)
_ALL = _Rate(50, 2)
_EVERYONE = "all addresses"


class Guesses:
    """Counts wrong guesses, from each address and from all. One event loop owns it."""

    def __init__(self, secret: bytes, clock: Callable[[], float] = time.monotonic) -> None:
        self._secret, self._clock = secret, clock
        self._clear_at: dict[str, float] = {}  # When each source's guesses stop counting.
        self._wrong: deque[int] = deque(maxlen=100)

    def is_right(self, request: Request, given: bytes) -> bool:
        """Raises a 429 if there have been too many wrong ones."""
        if not given:
            return False
        now, rates = self._clock(), {_source(request): _EACH, _EVERYONE: _ALL}
        if (wait := max(self._wait(*each, now) for each in rates.items())) > 0:
            seconds = math.ceil(wait)
            message = f"There were too many wrong guesses. Try again in {seconds} s."
            raise HTTPException(429, message, {"Retry-After": str(seconds)})
        if hmac.compare_digest(given, self._secret):
            return True
        # A tab or a program that repeats an old secret is not guessing.
        if hash(given) not in self._wrong:
            self._wrong.append(hash(given))
            self._count(rates, now)
        return False

    def _wait(self, source: str, rate: _Rate, now: float) -> float:
        return self._clear_at.get(source, now) - now - (rate.burst - 1) * rate.seconds

    def _count(self, rates: dict[str, _Rate], now: float) -> None:
        # The limit on all keeps this to a few hundred.
        self._clear_at = {source: at for source, at in self._clear_at.items() if at > now}
        for source, rate in rates.items():
            self._clear_at[source] = self._clear_at.get(source, now) + rate.seconds
            if self._wait(source, rate, now) > 0:
                log.warning("Too many wrong guesses from %s: slowing them down", source)


def _source(request: Request) -> str:
    try:
        address = ipaddress.ip_address(request.client.host if request.client else "")
    except ValueError:  # A Unix socket, or what a proxy's header said.
        return "an unknown address"
    if isinstance(address, ipaddress.IPv4Address):
        return str(address)
    # One IPv6 host commonly has a whole /64.
    return str(address.ipv4_mapped or ipaddress.IPv6Network((int(address), 64), strict=False))
