"""Tasks that treat the worker's process as their own. `python -m` runs a worker in a program."""

import asyncio
import atexit
import multiprocessing
import os
import signal
import sys
import tempfile
import threading
import time
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor

from echomq import App, Worker, current

EXECUTORS = ("thread", "async", "process")

app = App()
STARTED_WITH = os.getcwd(), os.environ.get("FLAVOUR"), sys.argv[1:]
atexit.register(lambda: os.environ.get("SAY_GOODBYE") and print("goodbye"))


def everywhere(function):
    """The function as a task of each executor."""

    async def awaiting(*args):
        return function(*args)

    def blocking(*args):
        return function(*args)

    return {
        executor: app.task(
            awaiting if executor == "async" else blocking,
            name=f"{function.__name__}-{executor}",
            executor=executor,
            retries=0,
        )
        for executor in EXECUTORS
    }


def exit_code(pid):
    return os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])


@app.task
async def echo(value):
    return value


def report_and_sleep(pipe):
    pipe.send(None)
    time.sleep(600)


@everywhere
def use_pools(method):
    context = multiprocessing.get_context(method)
    with context.Pool(1) as pool:  # Leaving it sends SIGTERM to a busy child, and waits.
        first = pool.map(abs, [-1])
        reader, writer = context.Pipe()
        pool.apply_async(report_and_sleep, [writer])
        reader.recv()
    with ProcessPoolExecutor(1, context) as pool:
        return [*first, pool.submit(abs, -2).result()]


@everywhere
def signal_new_children():
    codes = set()
    for number in (signal.SIGTERM, signal.SIGUSR1) * 10:
        if not (pid := os.fork()):
            time.sleep(1)
            os._exit(0)
        os.kill(pid, number)
        codes.add(-exit_code(pid))
    return sorted(codes)


def signal_state():
    numbers = signal.SIGTERM, signal.SIGINT, signal.SIGUSR1
    handlers = [signal.getsignal(number) for number in numbers]
    names = [getattr(handler, "name", None) or handler.__name__ for handler in handlers]
    return (
        names,
        [*map(int, signal.pthread_sigmask(signal.SIG_BLOCK, []))],
        signal.set_wakeup_fd(-1),
    )


@everywhere
def describe_fork():
    with multiprocessing.get_context("fork").Pool(1) as pool:
        return pool.apply(signal_state)


@everywhere
def start_method():
    return multiprocessing.get_start_method()


@everywhere
def fork_and(how):
    if pid := os.fork():
        return exit_code(pid)
    if how == "exit":
        sys.exit(7)
    if how == "raise":
        raise KeyError(how)
    return "the child's"


@app.task(retries=0)
def fork_in_a_step():
    return current().step("fork", lambda: exit_code(pid) if (pid := os.fork()) else "the child's")


@everywhere
def fork_a_thread():
    def start():
        threading.Timer(0.01, os._exit, [9]).start()

    (process := multiprocessing.get_context("fork").Process(target=start)).start()
    process.join()
    return process.exitcode


@app.task(retries=0)
async def fork_and_await():
    if pid := os.fork():
        return exit_code(pid)
    await asyncio.sleep(0)
    os._exit(0)


@app.task(retries=0)
async def run_a_program():
    program = await asyncio.create_subprocess_exec("sleep", "60")
    program.terminate()
    return await program.wait()


def call_echo(value):
    return echo.enqueue(value).result(20)


def call_from_threads(child):
    current().progress(child)
    with ThreadPoolExecutor(4) as threads:
        return [*threads.map(call_echo, range(child * 8, child * 8 + 8))]


@everywhere
def call_from_forks():
    call_echo(None)  # So that there are connections and threads to inherit.
    with multiprocessing.get_context("fork").Pool(3) as pool:
        return [value for values in pool.map(call_from_threads, range(3), 1) for value in values]


@app.task(executor="process", retries=0)
def leave_a_child(path):
    """Its child enqueues until the file exists, and then writes whether all was right."""
    if not os.fork():
        count = 0
        while not os.path.exists(path) and call_echo(count) == count:
            count += 1
        with open(path, "a") as file:
            file.write("right" if call_echo(-1) == -1 else "wrong")
        os._exit(0)


@app.task(executor="process", retries=0)
def call_under_alarms():
    class Alarm(Exception): ...

    alarms = []

    def ring(*_):
        alarms.append(None)
        raise Alarm

    signal.signal(signal.SIGALRM, ring)
    for n in range(50):
        try:
            signal.setitimer(signal.ITIMER_REAL, 0.00002 * (n + 1))
            while len(alarms) <= n:  # Python swallows an error that is raised in a finalizer.
                current().progress(n)
        except Alarm:
            pass
    return [call_echo(n) for n in range(3)]


@everywhere
def say(text):
    print(text, end="")
    print(text.upper(), end="", file=sys.stderr)


@everywhere
def close_streams():
    for stream in (sys.stdin, sys.stdout, sys.stderr):
        stream.close()


@everywhere
def say_much():
    print("x" * 100_000, flush=True)


@app.task(executor="process", retries=0)
def say_and_die(text):
    print(text, end="")
    os.kill(os.getpid(), signal.SIGKILL)


@app.task
def disturb():
    os.environ["FLAVOUR"] = "changed"
    sys.argv[:] = ["changed"]
    sys.stdin.close()
    with tempfile.TemporaryDirectory() as folder:
        os.chdir(folder)


@everywhere
def started_with():
    return STARTED_WITH


@app.task
async def take_sigterm():
    signal.signal(signal.SIGTERM, signal.SIG_IGN)


@app.task
async def leave_a_thread():
    threading.Thread(target=threading.Event().wait, name="endless").start()


@app.task(executor="process")
def own_pid():
    return os.getpid()


@app.task
def leave_a_sleeper():
    return os.fork() or time.sleep(60)


async def embed():
    worker = Worker(app)
    asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, worker.stop)
    await worker.arun()


if __name__ == "__main__":
    if sys.argv[1] == "run":
        Worker(app).run()
    else:
        asyncio.run(embed())
