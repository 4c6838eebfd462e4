"""What EchoMQ costs when it has nothing to do."""

import os
import statistics
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import ExitStack

import psutil

from benchmarks.figures import Figure
from benchmarks.scenarios import breadth, scenario
from benchmarks.scenarios.support import cpu_seconds, using, worker
from tools.proxy import Proxy
from tools.servers import Server


@scenario
def start_up(server: Server) -> Iterator[Figure]:
    commands = {
        "python alone": ["-c", "pass"],
        "import echomq": ["-c", "import echomq"],
        "echomq --help": ["-m", "echomq", "--help"],
        "echomq stats": ["-m", "echomq", "stats", "--url", server.url],
    }
    # As in an installed package, where the bytecode is ready.
    environment = {**os.environ, "PYTHONDONTWRITEBYTECODE": ""}
    for label, arguments in commands.items():
        samples = []
        for _ in range(7):
            began = time.perf_counter()
            subprocess.run(
                [sys.executable, *arguments], check=True, env=environment, stdout=subprocess.DEVNULL
            )
            samples.append(time.perf_counter() - began)
        yield Figure(label, statistics.median(samples) * 1e3, "ms")


@scenario
def idle_workers(server: Server) -> Iterator[Figure]:
    arguments = ("--processes", 50)
    with ExitStack() as stack:
        workers = stack.enter_context(worker(breadth.__name__, server.url, *arguments))
        workers.wait_for_log(" serves ", 50, timeout=120)
        time.sleep(2)
        watched = {"server": [psutil.Process(server.pid)], "workers": workers.descendants()}
        before = {name: cpu_seconds(processes) for name, processes in watched.items()}
        time.sleep(5)
        for name, processes in watched.items():
            share = (cpu_seconds(processes) - before[name]) / 5
            yield Figure(f"50 idle workers, CPU of the {name}", share * 100, "% of a core")
        stack.enter_context(using(breadth.app, server.url))
        samples = []
        for _ in range(300):
            began = time.perf_counter()
            breadth.plain.using(keep=1).enqueue("").result(timeout=10)
            samples.append(time.perf_counter() - began)
            time.sleep(0.002)
        yield Figure(
            "50 idle workers, enqueue to result p50", statistics.median(samples) * 1e3, "ms"
        )


@scenario
def idle_commands(server: Server) -> Iterator[Figure]:
    """What a host that bills for each command sees of one worker, once it has been idle a while."""
    with Proxy(server) as proxy, worker(breadth.__name__, proxy.url, "--queue", "default"):
        time.sleep(65)
        before = proxy.requests
        time.sleep(60)
        yield Figure(
            "One idle worker", (proxy.requests - before) * 60 * 24 * 30, "commands a month"
        )
