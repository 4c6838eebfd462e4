"""Tasks for `test_series`, in a worker that makes a series of whatever is next, however slow."""

import logging
import os
import signal
import threading
import time

from echomq import current
from echomq.worker import timeouts
from echomq.worker.executors import processes, series
from echomq.worker.prefetch import Prefetch
from tests.worker import jobs
from tests.worker.jobs import app, note


def _act(action):
    if action == "hold":
        jobs.hold_until_told()
    elif action == "crash":
        os.kill(os.getpid(), signal.SIGKILL)
    elif action == "fail":
        raise ValueError("no")
    elif action == "log":
        logging.getLogger("jobs").warning("from %s", current().id)
    elif action == "wait":
        return jobs.pid.enqueue().result(60)
    elif action == "sleep":
        time.sleep(0.3)
    elif isinstance(action, int):
        return b"x" * action
    return current().id


act = app.task(_act, name="act", executor="process", retries=0, logs=True)
act_briefly = app.task(_act, name="act-briefly", executor="process", retries=0, timeout=1)
timed = app.task(_act, name="timed", executor="process")


def _force_series():
    usual = timeouts.START_WITHIN
    begin = series.Series.__init__

    def begin_and_note(self, runs, *args):
        note("series", [run.id for run in runs])
        if os.environ.get("THEN_AS_USUAL"):
            timeouts.START_WITHIN, Prefetch._prefetch = usual, property(lambda _: 0, _ignore)
        begin(self, runs, *args)

    def die_between_jobs(self, took, run, move_on=series.FarSide.move_on):
        self._tickets = -1  # So it leaves the outcome, and takes no ticket.
        move_on(self, took, run)
        os._exit(3)

    def kill_unless_watching(*args, kill=os.killpg):
        if threading.current_thread().name != "echomq-orphan":
            kill(*args)

    if os.environ.get("DIE_BETWEEN_JOBS"):
        series.FarSide.move_on = die_between_jobs
    if os.environ.get("LATE_TO_NOTICE"):  # A child then hears of it from its pipe.
        os.killpg = kill_unless_watching
    series.Series.__init__ = begin_and_note
    series._SPAN, timeouts.START_WITHIN = 1000, 1000
    processes.RECALL_AFTER = float(os.environ.get("RECALL_AFTER", 1000))
    Prefetch._prefetch = property(lambda _: 64, _ignore)


def _ignore(*_):
    pass


if os.environ.get("JOURNAL"):  # Not in the tests' own process.
    _force_series()
