"""Running one command as its script, on a connection that the Connector has found for it."""

from __future__ import annotations

import os
from collections.abc import Awaitable, Callable
from typing import Any

from redis import exceptions

from echomq.backends.base import REGISTRY, Headroom, Outcomes, Queues, no_number_left
from echomq.backends.valkey import commands, usage
from echomq.backends.valkey.connection import Connection, pack, pack_bytes
from echomq.backends.valkey.failures import parse_error
from echomq.backends.valkey.pool import Sender, Start
from echomq.backends.valkey.scripts import script
from echomq.backends.valkey.urls import Target
from echomq.model.job import SECOND

_TRIES = 6
_MULTI, _EXEC = pack(("MULTI",)), pack(("EXEC",))
_TOKEN_SIZE = 16
_NO_TOKEN = bytes(_TOKEN_SIZE)
# `urandom` lets go of the GIL, and a worker's next claim would then wait for its running jobs.
_random: Callable[[int], bytes] = getattr(os, "getrandom", os.urandom)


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
        bound: bytes = b"",
        may_push: bool = True,
    ) -> Any:
        """With `blocks`, the server first waits so long for the queue's marker.

        With `bound`, the script runs on a full server too, if that uses fewer bytes than this.
        """
        if not (entry := commands.COMMANDS.get(type(command))):
            return await self._evaluate_other(sender, connection, queue, command)
        # A full server takes no upload, as that is a plain write.
        own_name, arguments, upload = entry.encode(
            command, self._channel, connection.server.kept_cap, not bound, may_push
        )
        name = own_name
        if bound:
            name, arguments = f"headroom+{name}", (*arguments, bound)
        start, writes = sender.starts.get((name, queue)) or self._start(sender, name, queue)
        tokens = b""
        if writes:
            # From the system each time: a copied process shares any generator or buffer.
            token = sender.token = sender.token or _random(_TOKEN_SIZE)
            tokens = sender.last_tokens.get(queue, _NO_TOKEN) + token
        now = b"%d" % round(self._clock() * SECOND) if self._clock else b""
        parts, own = [_pack_after(start, (tokens, self._remember_ms, now, *arguments))], 1
        if upload:
            parts, own = _with_upload(parts[0], upload, self._target.key(queue, "data")), 5
        elif blocks:
            parts, own = [pack(("BZPOPMIN", self._target.key(queue, "marker"), blocks)), *parts], 2
        waits = connection.server.waits if entry.durable and not entry.reads_only else ()
        parts += waits

        was_in_doubt, sender.in_doubt = sender.in_doubt, not entry.reads_only
        answers = await connection.exchange(b"".join(parts), own + len(waits), blocks)
        reply = reply_in(*answers[:own]) if upload else answers[own - 1]
        if blocks:
            sender.was_refused_a_wait = isinstance(answers[0], Exception)

        if isinstance(reply, Exception):
            sender.in_doubt = was_in_doubt
            if was_in_doubt and not bound and isinstance(reply, exceptions.OutOfMemoryError):
                bound = b"0"  # The first send may be what filled the server, so ask for its reply.
            elif str(reply).startswith("ECHOMQ_FULL"):
                may_push, tries = False, tries + 1  # `enqueue` answers for each job.
            else:
                await self._recover(reply, sender, connection, name, queue)
            if tries == 1:
                raise exceptions.TryAgainError("its scripts or keys keep being flushed")
        else:
            if waits:
                connection.server.confirm(answers[-1])
            # A body that has gone went with its job, which the next answer will leave out.
            unread = type(reply) is list and commands.unread_bodies(command, reply)
            if not unread or await self._read(connection, queue, reply, unread) or tries == 1:
                if writes:
                    sender.last_tokens[queue] = token
                return entry.decode(own_name, command, reply)
        return await self.evaluate(
            sender, connection, queue, command, 0, tries - 1, bound, may_push
        )

    async def _evaluate_other(
        self, sender: Sender, connection: Connection, queue: str, command: Any
    ) -> Any:
        """The commands that are about a server, and not one queue."""
        if type(command) is Queues:
            flat = await connection.call("HGETALL", self._target.key(REGISTRY, "queues"))
            return {name.decode(): int(n) for name, n in zip(flat[::2], flat[1::2], strict=True)}
        if type(command) is Outcomes:
            return await usage.read_kept(connection, self._target, command.queues)
        assert type(command) is Headroom, command
        bound, has_room = await usage.read_bound(connection, command.share)
        if not (has_room or sender.in_doubt):
            raise exceptions.OutOfMemoryError("the headroom is used up")
        if command.command is None:
            return None
        limit = b"%d" % bound if bound else b""  # The server may have no `maxmemory`.
        return await self.evaluate(sender, connection, queue, command.command, bound=limit)

    def _start(self, sender: Sender, name: str, queue: str) -> tuple[Start, bool]:
        """How a script's call begins, and whether the server remembers its reply."""
        _, sha, names = script(name)
        keys = [self._target.key(queue, f"{n}:{sender.id}" if n == "sender" else n) for n in names]
        start = len(keys) + 3, pack(("EVALSHA", sha, len(keys), *keys)).partition(b"\n")[2]
        return sender.starts.setdefault((name, queue), (start, "sender" in names))

    async def _read(self, connection: Connection, queue: str, reply: Any, at: list[int]) -> bool:
        """Fill in the long bodies of a reply, and say whether all were there."""
        fields = [reply[position - 1] for position in at]
        bodies = await connection.call("HMGET", self._target.key(queue, "data"), *fields)
        for position, body in zip(at, bodies, strict=True):
            reply[position] = body or b""
        return all(bodies)

    async def _recover(
        self, refusal: Exception, sender: Sender, connection: Connection, name: str, queue: str
    ) -> None:
        """Give the server what it lacked, or raise its refusal."""
        if isinstance(refusal, exceptions.NoScriptError):
            await connection.call("SCRIPT", "LOAD", script(name).source)
        elif str(refusal).startswith("ECHOMQ_SUPERSEDED"):
            sender.renew_id()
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
        if waits := registry.server.waits:
            confirmed = await registry.exchange(b"".join(waits), len(waits))
            registry.server.confirm(confirmed[-1])
        return number


def _pack_after(start: Start, arguments: tuple[bytes, ...]) -> bytes:
    """A script's keys outnumber its other arguments, and are the same on every call."""
    rest = pack_bytes(arguments).partition(b"\n")[2]
    return b"*%d\r\n%b%b" % (start[0] + len(arguments), start[1], rest)


def _with_upload(call: bytes, upload: commands.Upload, data_key: bytes) -> list[bytes]:
    """A transaction that writes long payloads with `HSET`, as Lua hashes every string it is given.

    The script removes the upload's id if it takes them, and they are deleted if the id is still
    there. So no failure leaves a payload with no job.
    """
    words = [b"HSET", data_key, *(word for pair in upload.items() for word in pair)]
    write = [b"*%d\r\n" % len(words)]
    for word in words:  # `pack` would copy each payload twice.
        write += b"$%d\r\n" % len(word), word, b"\r\n"
    # Sent whole, as it must run though the server has forgotten its scripts.
    clean_up = pack(("EVAL", script("discard_upload").source, 1, data_key, *upload))
    return [_MULTI, *write, call, clean_up, _EXEC]


def reply_in(opened: Any, *answers: Any) -> Any:
    """The script's reply among the transaction's, or why it did not run."""
    if isinstance(opened, Exception):
        raise opened  # The commands ran singly, so the request stays in doubt.
    for answer in answers:
        if isinstance(answer, exceptions.ExecAbortError):  # It wraps the real error.
            cause = str(answer).rpartition("because of: ")[2]
            return parse_error(cause)
        if isinstance(answer, Exception):
            return answer
    return answers[-1][1]
