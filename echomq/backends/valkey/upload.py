"""Writing long payloads with a plain command, as Lua hashes every string that it is given.

One transaction puts them in the data hash with a ticket, runs the script that takes the ticket,
and deletes them if the ticket is still there. So no failure leaves a payload with no job.
"""

from __future__ import annotations

import secrets
from typing import Any

from redis.connection import DefaultParser
from redis.exceptions import ExecAbortError

from echomq.backends.valkey.packing import pack, parts_of
from echomq.backends.valkey.scripts import script

REPLIES = 5

_MULTI, _EXEC = pack(("MULTI",)), pack(("EXEC",))


class Stowage:
    """Each send has names of its own, so a resend's copies are never those of a job."""

    def __init__(self) -> None:
        self.ticket = b"~" + secrets.token_urlsafe(12).encode()
        self._payloads: dict[bytes, bytes] = {}

    def add(self, payload: bytes) -> bytes:
        """Gives its field."""
        field = b"%b%d" % (self.ticket, len(self._payloads))
        self._payloads[field] = payload
        return field

    def around(self, call: bytes, data_key: bytes) -> list[bytes]:
        """The parts of the transaction that holds a script's packed call."""
        pairs = [part for pair in self._payloads.items() for part in pair]
        stow = parts_of([b"HSET", data_key, self.ticket, b"", *pairs])
        # Sent whole, as it must run though the server has forgotten its scripts.
        unstow = pack(("EVAL", script("unstow").source, 1, data_key, self.ticket, *self._payloads))
        return [_MULTI, *stow, call, unstow, _EXEC]


def reply_in(opened: Any, *answers: Any) -> Any:
    """The script's reply among the transaction's, or why it did not run."""
    if isinstance(opened, Exception):
        raise opened  # The commands ran singly, so the request stays in doubt.
    for answer in answers:
        if isinstance(answer, ExecAbortError):  # It wraps the error that says what to do.
            cause = str(answer).rpartition("because of: ")[2]
            return DefaultParser.parse_error(cause)  # type: ignore[no-untyped-call]
        if isinstance(answer, Exception):
            return answer
    return answers[-1][1]
