"""Running one command as its script, on a connection that the Connector has found for it."""

from __future__ import annotations

import time
from collections.abc import Awaitable, Callable, Sequence
from typing import Any

from redis import exceptions

from echomq.backends import confirming, replies, requests
from echomq.backends.connections import Connection
from echomq.backends.packing import Start, pack, pack_after, pack_long, start_of
from echomq.backends.scripts import script
from echomq.backends.senders import Sender
from echomq.backends.traits import FLEETING, READING, no_number_left
from echomq.backends.urls import Target
from echomq.model.job import SECOND

REGISTRY = ""  # Stands where a queue's name would, for the key that numbers the queues.

_TRIES = 5
_MULTI, _EXEC = pack(("MULTI",)), pack(("EXEC",))


class Evaluator:
    def __init__(
        self,
        target: Target,
        clock: Callable[[], float] | None,
        connect: Callable[[Sender, str], Awaitable[Connection]],
    ) -> None:
        self._target, self._clock, self._connect = target, clock, connect
        self._channel = target.channel
        self._remember_ms = b"%d" % round(max(60, target.timeout * 2 + 30) * 1000)

    async def evaluate(
        self,
        sender: Sender,
        connection: Connection,
        queue: str,
        command: Any,
        blocks: float = 0,
        tries: int = _TRIES,
    ) -> Any:
        """With `blocks`, the server first waits so long for the queue's marker."""
        kind = type(command)
        name, arguments, stowed = requests.encode(command, self._channel, connection.kept_cap)
        now = round(self._clock() * SECOND) if self._clock else b""
        arguments = (sender.number, self._remember_ms, now, *arguments)
        if stowed:
            commands = self._stowing(sender, name, queue, arguments, stowed)
        else:
            start = sender.starts.get((name, queue)) or self._start(sender, name, queue)
            commands = [pack_after(start, arguments)]
        if blocks:
            commands.insert(0, pack(("BZPOPMIN", self._target.key(queue, "marker"), blocks)))
        own = len(commands)
        if connection.waits and kind not in FLEETING:
            commands += connection.waits

        was_in_doubt, sender.in_doubt = sender.in_doubt, kind not in READING
        answers = await connection.exchange(b"".join(commands), len(commands), blocks)
        reply = _outcome_of_transaction(*answers[:own]) if stowed else answers[own - 1]
        if blocks and isinstance(answers[0], Exception):
            time.sleep(0.2)  # The wait was refused, and whoever asked will ask again at once.

        if isinstance(reply, Exception):
            sender.in_doubt = was_in_doubt
            await self._remedy(reply, sender, connection, name, queue)
            if tries == 1:
                raise exceptions.TryAgainError("its scripts or keys keep being flushed")
        else:
            if len(answers) > own:
                confirming.check(answers[-1], connection.replicas)
            # A body that has gone went with its job, which the next answer will leave out.
            unread = type(reply) is list and replies.unread_bodies(command, reply)
            if not unread or await self._read(connection, queue, reply, unread) or tries == 1:
                return replies.decode(name, command, reply)
        return await self.evaluate(sender, connection, queue, command, tries=tries - 1)

    def _keys(self, sender: Sender, name: str, queue: str) -> tuple[object, ...]:
        names = [f"sender:{sender.id}" if key == "sender" else key for key in script(name).keys]
        return (len(names), *(self._target.key(queue, name) for name in names))

    def _start(self, sender: Sender, name: str, queue: str) -> Start:
        start = start_of(("EVALSHA", script(name).sha, *self._keys(sender, name, queue)))
        sender.starts[name, queue] = start
        return start

    def _stowing(
        self, sender: Sender, name: str, queue: str, arguments: Sequence[Any], stowed: list[bytes]
    ) -> list[bytes]:
        """Write long payloads with a plain command, as Lua hashes every string that it is given.

        The script deletes those that no job took. So that it always runs, it is in the same
        transaction and is sent whole.
        """
        stow = pack_long([b"HSET", self._target.key(queue, "data"), *stowed])
        call = pack(("EVAL", script(name).source, *self._keys(sender, name, queue), *arguments))
        return [_MULTI, stow, call, _EXEC]

    async def _read(self, connection: Connection, queue: str, reply: Any, at: list[int]) -> bool:
        """Fill in the long bodies of a reply, and say whether all were there."""
        fields = [reply[position - 1] for position in at]
        bodies = await connection.call("HMGET", self._target.key(queue, "data"), *fields)
        for position, body in zip(at, bodies, strict=True):
            reply[position] = body or b""
        return all(bodies)

    async def _remedy(
        self, refusal: Exception, sender: Sender, connection: Connection, name: str, queue: str
    ) -> None:
        """Give the server what it lacked, or raise its refusal."""
        if isinstance(refusal, exceptions.NoScriptError):
            await connection.call("SCRIPT", "LOAD", script(name).source)
        elif str(refusal).startswith("ECHOMQ_UNREGISTERED"):
            number = await self._number(await self._connect(sender, REGISTRY), queue)
            meta = self._target.key(queue, "meta")
            await connection.call("EVAL", script("register").source, 1, meta, queue, number)
        else:
            raise refusal

    async def _number(self, registry: Connection, queue: str) -> int:
        key = self._target.key(REGISTRY, "queues")
        number: int = await registry.call("EVAL", script("number").source, 1, key, queue)
        if not number:
            raise no_number_left(queue)
        if waits := registry.waits:
            confirmed = await registry.exchange(b"".join(waits), len(waits))
            confirming.check(confirmed[-1], registry.replicas)
        return number


def _outcome_of_transaction(opened: Any, *answers: Any) -> Any:
    """The reply of its last command, or why it did not run."""
    if isinstance(opened, Exception):
        raise opened  # The commands ran singly, so the request stays in doubt.
    refusals = [answer for answer in answers if isinstance(answer, Exception)]
    return refusals[0] if refusals else answers[-1][-1]
