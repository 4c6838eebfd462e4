"""What scenarios share: timing, checking, workers and the slow log."""

import io
import statistics
import time
from bisect import bisect_left
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, redirect_stdout
from typing import Any

import psutil

import echomq
from benchmarks.errors import BenchmarkError
from tools.servers import Server
from tools.workers import WorkerProcess


def timed(action: Callable[..., object], *arguments: object) -> float:
    began = time.perf_counter()
    action(*arguments)
    return time.perf_counter() - began


def cpu_seconds(processes: list[psutil.Process]) -> float:
    return sum(sum(process.cpu_times()[:2]) for process in processes)


def busiest_second(starts: list[float]) -> int:
    """The most of these sorted times in any window of one second."""
    return max(bisect_left(starts, start + 1) - n for n, start in enumerate(starts))


def expect(what: str, found: object, wanted: object) -> None:
    if found != wanted:
        raise BenchmarkError(f"{what} is {found}, not {wanted}")


def interleaved(rivals: Mapping[str, Callable[[], float]], rounds: int = 3) -> dict[str, float]:
    """The median of each, taken in turns so that drift is shared."""
    samples = [{name: take() for name, take in rivals.items()} for _ in range(rounds)]
    return {name: statistics.median(sample[name] for sample in samples) for name in rivals}


@contextmanager
def using(app: echomq.App, url: str, **options: Any) -> Iterator[None]:
    app.use(echomq.connect(url, **options))
    with app:
        yield


def drain(app: echomq.App, jobs: int, queue: str = "default") -> float:
    """The seconds that a worker in this process takes over a queue, its own start included."""
    before = app.queue(queue).counts().completed
    seconds = timed(lambda: echomq.Worker(app, [queue], concurrency=100).run(burst=True))
    expect("the count of completed jobs", app.queue(queue).counts().completed - before, jobs)
    return seconds


@contextmanager
def worker(module: str, url: str, *arguments: object) -> Iterator[WorkerProcess]:
    process = WorkerProcess(f"{module}:app", *arguments, url=url)
    try:
        yield process.ready()
    finally:
        with redirect_stdout(io.StringIO()):  # It prints its log as it ends.
            process.__exit__()


@contextmanager
def slow_log(server: Server) -> Iterator[Callable[[], float]]:
    """Gives a function for the longest script since it was last called, in ms."""

    def longest() -> float:
        entries = server.call("SLOWLOG", "GET", -1)
        server.call("SLOWLOG", "RESET")
        return float(max(entry[2] for entry in entries if entry[3][0] == b"EVALSHA")) / 1000

    usual = server.call("CONFIG", "GET", "slowlog-*")
    server.call("CONFIG", "SET", "slowlog-log-slower-than", 100, "slowlog-max-len", 1_000_000)
    server.call("SLOWLOG", "RESET")
    try:
        yield longest
    finally:
        server.call("CONFIG", "SET", *usual)
        server.call("SLOWLOG", "RESET")
