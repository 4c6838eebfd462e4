"""The blocking and the asyncio connection.

redis-py connects, with TLS and a login. From then on bytes go straight to hiredis: on a core that
was idle, the layers in between took a fifth of a round trip.
"""

from __future__ import annotations

import asyncio
import contextlib
import os
import select
import socket
import struct
import threading
import time
from collections.abc import Awaitable
from typing import Any

import redis
import redis.asyncio

from echomq.backends.connections import Connection
from echomq.backends.urls import Address, Target

_READ_SIZE = 1 << 17
_LATE = 0.5  # A server ends a blocking command on a coarse timer.
_CLOSED = "the server closed the connection"
_SILENT = "the server did not answer"


def _client_for(module: Any, target: Target, address: Address, timeout: float | None) -> Any:
    """A connection from `redis` or `redis.asyncio`, not yet connected."""
    options = {
        "db": target.db,
        "username": target.username,
        "password": target.password,
        "protocol": 2,
        "driver_info": None,
        "socket_timeout": timeout,
        "socket_connect_timeout": target.silence,
    }
    if target.kind == "unix":
        return module.UnixDomainSocketConnection(path=address[0], **options)
    options.update(host=address[0], port=address[1], socket_keepalive=True)
    if target.tls:
        return module.SSLConnection(**options, **target.tls)
    return module.Connection(**options)


class BlockingConnection(Connection):
    """Off the main thread, the kernel times the socket.

    Python would poll before each call and retake the GIL in between, so a worker's next request
    would wait for its running jobs. But each signal restarts the kernel's count, and signals go to
    the main thread.
    """

    _socket: socket.socket

    def __init__(self, target: Target, address: Address) -> None:
        super().__init__(target)
        self._client = _client_for(redis, target, address, self.silence)
        self._buffer = bytearray(_READ_SIZE)
        self._is_plain = False  # A POSIX socket, with neither TLS nor gevent around it.
        self._thread = 0  # The one that used it last.

    async def connect(self) -> None:
        self._client.connect()
        raw = self._socket = self._client._get_socket()
        self._is_plain = os.name == "posix" and type(raw).__module__ == "socket"
        if self._is_plain:
            timeval = struct.pack("ll", int(self.silence), int(self.silence % 1 * 1_000_000))
            for option in (socket.SO_RCVTIMEO, socket.SO_SNDTIMEO):
                raw.setsockopt(socket.SOL_SOCKET, option, timeval)
            self._poller = select.poll()
            self._poller.register(raw, select.POLLIN)

    def _choose_timer(self) -> None:
        self._thread = threading.get_ident()
        python_times = self._thread == threading.main_thread().ident or not self._is_plain
        if python_times is (self._socket.gettimeout() is None):
            self._socket.settimeout(self.silence if python_times else None)

    async def exchange(self, packed: bytes, replies: int = 1, blocks: float = 0) -> list[Any]:
        if self._thread != threading.get_ident():
            self._choose_timer()
        sent = 0
        while sent < len(packed):  # Each part has its own time, as a network may be slow.
            sent += self._socket.send(memoryview(packed)[sent:] if sent else packed)
        quiet_until = blocks and time.monotonic() + blocks + _LATE
        reader, buffer = self._reader, self._buffer
        answers: list[Any] = []
        while len(answers) < replies:
            try:
                size = self._socket.recv_into(buffer)
            except (BlockingIOError, TimeoutError):
                if time.monotonic() < quiet_until:
                    continue
                raise redis.TimeoutError(_SILENT) from None
            if not size:
                raise redis.ConnectionError(_CLOSED)
            reader.feed(buffer, 0, size)  # type: ignore[arg-type]
            while (answer := reader.gets()) is not False:
                answers.append(answer)
        return answers

    def interrupt(self) -> None:
        """From any thread, make an exchange fail as if the server had hung up."""
        with contextlib.suppress(OSError):
            socket.socket.shutdown(self._socket, socket.SHUT_RDWR)  # Beneath any TLS.

    def raise_if_stale(self) -> None:
        try:
            is_stale = self._poller.poll(0) if self._is_plain else self._client.can_read()
        except redis.ConnectionError:
            is_stale = True
        if is_stale:
            raise redis.ConnectionError(_CLOSED)

    async def close(self) -> None:
        self._client.disconnect()


class LoopConnection(Connection, asyncio.Protocol):
    """One lazy timer watches for silence, which is cheaper than a timeout around each call."""

    _transport: asyncio.Transport

    def __init__(self, target: Target, address: Address) -> None:
        super().__init__(target)
        self._client = _client_for(redis.asyncio, target, address, None)
        self._loop = asyncio.get_running_loop()
        self._timer: asyncio.TimerHandle | None = None
        self._answered: asyncio.Future[list[Any]] | None = None
        self._answers: list[Any] = []
        self._wanted = 0
        self._deadline = 0.0
        self._is_lost = False

    async def connect(self) -> None:
        async with asyncio.timeout(max(self.silence, self._target.timeout / 4)):
            await self._client.connect()
        self._transport = self._client._writer.transport
        self._transport.set_protocol(self)

    def exchange(self, packed: bytes, replies: int = 1, blocks: float = 0) -> Awaitable[list[Any]]:
        self.raise_if_stale()
        self._transport.write(packed)
        self._answered, self._wanted = self._loop.create_future(), replies
        # Nothing is heard while a request is on its way, so each MiB of it is given more time.
        self._deadline = time.monotonic() + self.silence * (1 + len(packed) / 2**20)
        if blocks:
            self._deadline += blocks + _LATE
        if self._timer is None:
            self._timer = self._loop.call_later(self.silence, self._check_silence)
        return self._answered

    def data_received(self, data: bytes) -> None:
        reader, answers, answered = self._reader, self._answers, self._answered
        reader.feed(data)
        while (answer := reader.gets()) is not False:
            answers.append(answer)
        if len(answers) < self._wanted:
            self._deadline = max(self._deadline, time.monotonic() + self.silence)
        elif answered and not answered.done():
            self._answered, self._answers = None, []
            answered.set_result(answers)

    def connection_lost(self, error: Exception | None) -> None:
        self._fail(redis.ConnectionError(str(error or _CLOSED)))

    def _fail(self, error: Exception) -> None:
        self._is_lost = True
        if self._answered and not self._answered.done():
            self._answered.set_exception(error)

    def _check_silence(self, confirming: bool = False) -> None:
        self._timer = None
        if not self._answered or self._answered.done():
            return
        left = self._deadline - time.monotonic()
        if left <= 0 and confirming:
            self._fail(redis.TimeoutError(_SILENT))
        else:
            # A loop that was blocked gets a moment to read the reply that is waiting for it.
            wait = min(max(left, 0.05), self.silence)
            self._timer = self._loop.call_later(wait, self._check_silence, left <= 0)

    def raise_if_stale(self) -> None:
        if self._is_lost or self._transport.is_closing():
            raise redis.ConnectionError(_CLOSED)

    async def close(self) -> None:
        if self._timer:
            self._timer.cancel()
        await self._client.disconnect(nowait=True)
