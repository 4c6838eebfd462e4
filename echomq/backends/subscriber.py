"""The thread that hears of watched jobs' changes, on one connection however many there are."""

from __future__ import annotations

import threading
from typing import Any

import redis

from echomq.backends import failures
from echomq.backends.packing import pack
from echomq.backends.port import Listener
from echomq.backends.replies import decode_changes
from echomq.backends.sockets import BlockingConnection
from echomq.backends.topology import Topology
from echomq.backends.urls import Target
from echomq.styles import BLOCKING, block


class Subscriber(threading.Thread):
    def __init__(self, target: Target, topology: Topology) -> None:
        super().__init__(name="echomq-subscriber", daemon=True)
        self.listeners: list[Listener] = []
        self._target, self._topology = target, topology
        self._stopping = threading.Event()
        self._connection: BlockingConnection | None = None

    def stop(self) -> None:
        self._stopping.set()
        if connection := self._connection:
            connection.interrupt()

    def run(self) -> None:
        while not self._stopping.is_set():
            try:
                block(self._listen())
            except Exception as error:  # Anyone may publish on the channel, and anything.
                self._topology.forget()
                if isinstance(error, redis.RedisError) and not failures.is_passing(error):
                    self._report_gap(failures.explain(error, self._target, unanswered=False))
            self._stopping.wait(0.2)

    async def _listen(self) -> None:
        channel = self._target.channel
        connection = BlockingConnection(
            self._target, await self._topology.locate(BLOCKING, channel)
        )
        try:
            await connection.connect()
            self._connection = connection
            await connection.call("SUBSCRIBE", channel)
            self._report_gap(None)
            while not self._stopping.is_set():
                try:
                    messages = await connection.exchange(b"")
                except redis.TimeoutError:
                    messages = await connection.exchange(pack(("PING",)))
                for message in messages:
                    self._pass_on(message)
        finally:
            await connection.close()

    def _pass_on(self, message: Any) -> None:
        if isinstance(message, Exception):
            raise message
        if message[0] == b"message":
            for change in decode_changes(message[2]):
                for listener in self.listeners:
                    listener.on_change(*change)

    def _report_gap(self, error: Exception | None) -> None:
        for listener in self.listeners:
            listener.on_gap(error)
