"""Jobs that stay running through a server's fault or a change of topology."""

import threading

import echomq
from tests.support import PATIENCE
from tools.waiting import wait_until


class Holds:
    """An app whose jobs run until the test lets them end, and the record of their starts."""

    def __init__(self, url, starts=None, **options):
        self.app = echomq.App(url, **options)
        self.starts = [] if starts is None else starts
        self.ends = {}
        self.hold = self.app.task(self._hold, name="hold")

    def _hold(self, name):
        self.starts.append(name)
        self._end_of(name).wait(2 * PATIENCE)
        return name

    def _end_of(self, name):
        return self.ends.setdefault(name, threading.Event())

    def start(self, name, queue="default"):
        handle = self.hold.using(queue=queue).enqueue(name)
        wait_until(lambda: name in self.starts, f"{name} to start")
        return handle

    def end(self, name):
        self._end_of(name).set()

    def run(self, name, queue="default"):
        self.end(name)
        assert self.start(name, queue).result(PATIENCE) == name


def assert_ran_once(handle):
    handle.result(PATIENCE)
    assert (handle.status().attempts, handle.status().lost) == (1, 0)
