"""The thread that hears of watched jobs' changes, on one connection however many there are."""

from __future__ import annotations

import contextlib
import threading
from typing import Any

import redis

from echomq.backends import failures
from echomq.backends.connections import silence_for
from echomq.backends.port import Listener
from echomq.backends.replies import decode_changes
from echomq.backends.sockets import open_socket
from echomq.backends.topology import Topology
from echomq.backends.urls import Target
from echomq.styles import BLOCKING, block


class Subscriber(threading.Thread):
    def __init__(self, target: Target, topology: Topology) -> None:
        super().__init__(name="echomq-subscriber", daemon=True)
        self.listeners: list[Listener] = []
        self._target, self._topology, self._channel = target, topology, target.channel
        self._stopping = threading.Event()
        self._socket: Any = None

    def stop(self) -> None:
        self._stopping.set()
        if socket := self._socket:
            socket.disconnect()

    def run(self) -> None:
        while not self._stopping.is_set():
            try:
                self._listen()
            except Exception as error:  # `stop` closes the socket under it, in any state.
                self._topology.forget()
                if isinstance(error, redis.RedisError) and not failures.is_passing(error):
                    self._report_gap(failures.explain(error, self._target, unanswered=False))
            finally:
                with contextlib.suppress(AttributeError):
                    self._socket.disconnect()
            self._stopping.wait(0.2)

    def _listen(self) -> None:
        silence = silence_for(self._target)
        address = block(self._topology.locate(BLOCKING, self._channel))
        socket = self._socket = open_socket(redis, self._target, address, silence)
        socket.send_command("SUBSCRIBE", self._channel)
        socket.read_response()
        self._report_gap(None)
        while not self._stopping.is_set():
            if not socket.can_read(silence):
                socket.send_command("PING")
            kind, *_, message = socket.read_response()
            if kind == b"message":
                for change in decode_changes(message):
                    for listener in self.listeners:
                        listener.on_change(*change)

    def _report_gap(self, error: Exception | None) -> None:
        for listener in self.listeners:
            listener.on_gap(error)
