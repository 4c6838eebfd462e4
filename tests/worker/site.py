"""The tasks of `jobs`, with real worker processes to run them."""

import contextlib
import json
from pathlib import Path
from types import SimpleNamespace

import psutil

from tests.worker import jobs
from tools.waiting import wait_until
from tools.workers import WorkerProcess

ROOT = Path(__file__).parents[2]
APP = "tests.worker.jobs:app"


class Site(contextlib.ExitStack):
    """While it is entered, `jobs.app` enqueues to `url`."""

    def __init__(self, url, folder):
        super().__init__()
        self.url, self.folder = url, folder
        self._journal = folder / "journal"
        self._journal.touch()

    def __enter__(self):
        self.callback(jobs.app.use, jobs.app.use(self.url))
        self.enter_context(jobs.app)
        self.queue = jobs.app.queue()
        return self

    def start(self, *args, url=None, app=APP, **env):
        env["JOURNAL"] = str(self._journal)
        return self.enter_context(WorkerProcess(app, *args, url=url or self.url, cwd=ROOT, env=env))

    def events(self, what, handle=None):
        """What the handlers and hooks have noted so far, for one job or for all."""
        lines = self._journal.read_text().split("\n")[:-1]
        events = [SimpleNamespace(**json.loads(line)) for line in lines]
        return [e for e in events if e.what == what and (handle is None or e.id == handle.id)]

    def started(self, handle, times=1):
        """Wait for a job's first, second or later start."""
        wait_until(lambda: len(self.events("start", handle)) >= times, f"{handle} to start")
        return self.events("start", handle)[times - 1]

    def release(self, handle):
        """Let a job that is holding return."""
        (self.folder / handle.id).touch()


def wait_for_end(*pids):
    def is_running(pid):
        with contextlib.suppress(psutil.NoSuchProcess):
            return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE

    wait_until(lambda: not any(map(is_running, pids)), f"the processes {pids} to end")
