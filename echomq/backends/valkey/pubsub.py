"""The thread that hears of watched jobs' changes, on one connection however many there are."""

from __future__ import annotations

import _thread
import math
import sys
import threading
import time
from collections.abc import Callable
from typing import Any

import redis

from echomq.backends.base import Listener
from echomq.backends.valkey import failures
from echomq.backends.valkey.connection import BlockingConnection, pack
from echomq.backends.valkey.rows import read_changes
from echomq.backends.valkey.topology import Topology
from echomq.backends.valkey.urls import Target
from echomq.forks import ProcessLocal
from echomq.interrupts import is_interrupt
from echomq.styles import BLOCKING, block


class Subscriber:
    def __init__(self, target: Target, topology: Topology) -> None:
        self.is_subscribed = False
        self._listeners: dict[Listener, None] = {}
        self._target, self._topology = target, topology
        self._is_started = self._is_stopped = False
        self._running = threading.Lock()
        self._connection: BlockingConnection | None = None

    def add(self, listener: Listener) -> None:
        self._listeners[listener] = None
        # uWSGI forks without taking the GIL. If a thread had it just then, the child would hang.
        uwsgi_worker_id = getattr(sys.modules.get("uwsgi"), "worker_id", None)
        if self._is_started or (uwsgi_worker_id and uwsgi_worker_id() == 0):
            return
        process = ProcessLocal(object)
        started_in = process.get()
        try:
            # `Thread.start` waits for the thread, which some hosts never run.
            _thread.start_new_thread(self._run, (lambda: process.get() is started_in,))
        except RuntimeError as error:  # There are no threads to be had, so listeners poll.
            if is_interrupt(error):
                raise
        else:
            self._is_started = True

    def stop(self) -> None:
        self._is_stopped, self.is_subscribed = True, False
        if connection := self._connection:
            connection.interrupt()

    def _run(self, is_same_process: Callable[[], bool]) -> None:
        """A greenlet lives on in a forked child, where it must end."""
        if not self._running.acquire(blocking=False):
            return  # Two callers each started a thread.

        def is_wanted() -> bool:
            return not self._is_stopped and is_same_process()

        while is_wanted():
            try:
                block(self._listen(is_wanted))
            except Exception as error:  # Anyone may publish on the channel, and anything.
                error.__traceback__ = None  # Its frames may refer to it.
                self._topology.forget()
                if isinstance(error, redis.RedisError) and not failures.is_transient(error):
                    self._report_gap(failures.explain(error, self._target, unanswered=False))
            time.sleep(0.2)

    async def _listen(self, is_wanted: Callable[[], bool]) -> None:
        channel = self._target.channel
        address = await self._topology.locate(BLOCKING, channel, math.inf)
        connection = BlockingConnection(self._target, address, math.inf)
        try:
            await connection.connect()
            self._connection = connection
            await connection.call("SUBSCRIBE", channel)
            self.is_subscribed = True
            self._report_gap(None)
            while is_wanted():
                try:
                    messages = await connection.exchange(b"")
                except redis.TimeoutError:
                    messages = await connection.exchange(pack(("PING",)))
                for message in messages:
                    self._dispatch(message)
        finally:
            self.is_subscribed, self._connection = False, None
            connection.close()

    def _dispatch(self, message: Any) -> None:
        if isinstance(message, Exception):
            raise message
        if message[0] == b"message":
            for change in read_changes(message[2]):
                for listener in [*self._listeners]:
                    listener.on_change(*change)

    def _report_gap(self, error: Exception | None) -> None:
        for listener in [*self._listeners]:
            listener.on_gap(error)
