"""The app that the tests' worker processes run. Its handlers note what they do in a journal."""

import asyncio
import contextlib
import json
import logging
import multiprocessing
import os
import signal
import socket
import subprocess
import threading
import time
from pathlib import Path

from echomq import App, QueueFull, Snooze, current
from echomq.worker import timeouts
from echomq.worker.executors import launcher, processes

app = App(timeout=3)
hoard = []

if os.environ.get("IMPATIENT"):
    timeouts.ALL_STUCK_FOR = 0.3
    launcher.START_LIMIT = 1.5
if os.environ.get("IDLE_FOR"):
    processes.Isolation.idle_for = float(os.environ["IDLE_FOR"])


def note(what, id=None):
    with open(os.environ["JOURNAL"], "a") as journal:
        event = {"what": what, "id": id, "pid": os.getpid(), "at": time.time()}
        journal.write(json.dumps(event) + "\n")


def is_released():
    return Path(os.environ["JOURNAL"]).with_name(current().id).exists()


@app.on_startup
async def open_resources():
    if reason := os.environ.get("FAIL_AT_STARTUP"):
        raise RuntimeError(reason)
    if port := os.environ.get("BIND_AT_STARTUP"):
        hoard.append(socket.create_server(("127.0.0.1", int(port))))
    if os.environ.get("HANG_IN_CHILDREN") and multiprocessing.parent_process():
        await asyncio.Event().wait()
    app.state.opened_by = os.getpid()
    note("startup")


@app.on_shutdown
def close_resources():
    note("shutdown")


@app.around_run
def keep_journal(job):
    note("start", job.id)
    try:
        yield
    finally:
        note("end", job.id)


async def hold_until_cancelled():
    while not is_released():
        await asyncio.sleep(0.01)
    return current().attempt


def hold_until_told():
    while not is_released():
        current().raise_if_cancelled()
        time.sleep(0.01)
    return current().attempt


def in_each_executor(name, **options):
    functions = {
        "async": hold_until_cancelled,
        "thread": hold_until_told,
        "process": hold_until_told,
    }
    return {
        executor: app.task(function, name=f"{name}-{executor}", executor=executor, **options)
        for executor, function in functions.items()
    }


hold = in_each_executor("hold")
hold_briefly = in_each_executor("hold-briefly", timeout=0.2, retries=1, backoff=0)


@app.task
def pid():
    return os.getpid()


@app.task
async def block_the_loop(seconds):
    time.sleep(seconds)


@app.task(timeout=0.01, retries=0)
def stick():
    threading.Event().wait()


@app.task
async def outstay_the_loop():
    async def linger():
        while True:
            with contextlib.suppress(asyncio.CancelledError):
                await asyncio.sleep(60)

    hoard.append(asyncio.create_task(linger()))


@app.task
def leak(mebibytes):
    hoard.append(b"x" * (mebibytes << 20))
    return os.getpid()


leak_in_child = app.task(leak.function, name="leak-in-child", executor="process")


def count_down(n):
    return n and 1 + countdowns[current().task.policy.executor].enqueue(n - 1).result(30)


async def acount_down(n):
    return n and 1 + await (await countdowns["async"].aenqueue(n - 1)).aresult(30)


countdowns = {
    "async": app.task(acount_down),
    "thread": app.task(count_down),
    "process": app.task(count_down, name="count-down-in-child", executor="process"),
}


@app.task
def poison():
    os.kill(os.getpid(), signal.SIGKILL)


@app.task(retries=1, backoff=0)
def fail(text):
    raise ValueError(text)


@app.task(executor="process")
def describe_child(value):
    job = current()
    job.progress("halfway")
    logging.getLogger("jobs").info("hello from a child")
    return os.getpid(), app.state.opened_by, job.id, job.group, value, pid.enqueue().id


@app.task(executor="process", retries=0)
async def misbehave_in_child(how):
    if how == "exit":
        os._exit(3)
    if how == "signal":
        os.kill(os.getpid(), signal.SIGKILL)
    raise Snooze(3600) if how == "snooze" else KeyError(how)


@app.task(executor="process")
def run_a_program():
    with subprocess.Popen(["sleep", "60"]) as program:
        current().progress(program.pid)


@app.batch(size=3, wait=60, executor="process", retries=0)
def invert(numbers):
    return [1 / n if n else ValueError("zero") for n in numbers]


@app.task(executor="process", retries=0)
def send_mail(count):
    for _ in range(count):
        app.queue("mail").enqueue(b"x")
    try:
        app.queue("mail").enqueue(b"x", wait_for_room=0)
    except QueueFull as error:
        return [error.queue, error.cap]
