"""Commands from job processes, which the worker runs: so they share its backend, whichever it is.

A connection carries one command at a time, for one caller. To open another, a process sends one end
of a new pipe to the proxy's socket. Each datagram arrives whole, so any number of forks can share
that socket with no lock.
"""

from __future__ import annotations

import contextlib
import functools
import multiprocessing
import os
import pickle
import socket
from multiprocessing.connection import Connection
from typing import Any, TypeVar

from echomq.backends.base import Backend, running
from echomq.errors import OutcomeUnknown, Unavailable
from echomq.forks import ProcessLocal, keep_from_children
from echomq.model import Command
from echomq.queue.headroom import Writer
from echomq.styles import Style
from echomq.worker.lifecycle import CANNOT_START, Lifecycle

R = TypeVar("R")


class Proxy:
    """The worker's side. Children are given `address`."""

    def __init__(self, backend: Backend, lifecycle: Lifecycle) -> None:
        self._backend, self._lifecycle = backend, lifecycle
        self._listener, self.address = socket.socketpair(socket.AF_UNIX, socket.SOCK_DGRAM)
        for end in (self._listener, self.address):
            end.setblocking(True)  # Whatever default the app has set.
        keep_from_children(self._listener, self._listener.fileno())
        lifecycle.start_thread("proxy", self._accept)

    def _accept(self) -> None:
        with self._listener, self.address:
            while True:
                message, descriptors, *_ = socket.recv_fds(self._listener, 8, 1)
                if message == b"close":
                    return
                for descriptor in descriptors:
                    os.set_inheritable(descriptor, False)
                    pipe: Connection[Any, Any] = Connection(descriptor)
                    keep_from_children(pipe, descriptor)
                    try:
                        self._lifecycle.start_thread("proxy", self._serve, pipe)
                    except CANNOT_START:  # That one call fails.
                        pipe.close()

    def _serve(self, pipe: Connection[Any, Any]) -> None:
        running.set(Writer())  # These are a job's commands.
        with pipe, contextlib.suppress(EOFError, OSError):
            while True:
                pipe.send_bytes(self._answer(pipe.recv_bytes()))

    def _answer(self, request: bytes) -> bytes:
        try:
            return pickle.dumps((self._backend.run(*pickle.loads(request)), None))
        except Exception as error:
            return pickle.dumps((None, error))

    def close(self) -> None:
        """Take no new connections. Each open one ends with its process."""
        self.address.send(b"close")


class ProxyBackend(Backend):
    """The backend of a job process, and of whatever that forks."""

    def __init__(self, address: socket.socket, server: str, is_private: bool) -> None:
        self._address = address
        self.address, self.is_private = server, is_private  # The worker's, for an outbox's rows.
        address.setblocking(True)
        address.set_inheritable(False)
        self._idle: ProcessLocal[list[Connection[Any, Any]]] = ProcessLocal(list)

    async def send(
        self, style: Style, queue: str, command: Command[R], fail_fast: bool = False
    ) -> R:
        request = pickle.dumps((queue, command, fail_fast))
        reply, error = await style.offload(functools.partial(self._exchange, request))
        if error:
            raise error
        return reply  # type: ignore[no-any-return]

    def _exchange(self, request: bytes) -> Any:
        idle = self._idle.get()
        try:
            pipe = idle.pop()
        except IndexError:
            pipe = self._connect()
        try:
            pipe.send_bytes(request)
            answer = pipe.recv_bytes()
        except (EOFError, ConnectionError):
            raise OutcomeUnknown("the worker that started this process did not answer") from None
        idle.append(pipe)  # Only now: after an interruption, its reply would go to the next caller.
        return pickle.loads(answer)

    def _connect(self) -> Connection[Any, Any]:
        pipe, far_end = multiprocessing.Pipe()
        with far_end:
            try:
                socket.send_fds(self._address, [b"open"], [far_end.fileno()])
            except OSError as error:
                if error.errno is None:  # A signal's handler raised it.
                    raise
                text = f"the worker that started this process is out of reach: {error}"
                raise Unavailable(text) from None
        return pipe
