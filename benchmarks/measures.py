"""How each figure is taken, alike for every system. Each checks that the work was done."""

import random
import statistics
import time
from collections.abc import Callable, Iterator
from typing import NamedTuple

from benchmarks.child.settings import STEPS, Caller, Handler
from benchmarks.processes import Processes, Reply, Run, Verb

_MOST_JOBS = 1_000_000
_MOST_BYTES = 200_000_000
_FEWEST_SAMPLES, _MOST_SAMPLES = 20, 10_000
WARM_UP_SAMPLES = 10
_CALLS_PER_JOB: dict[Handler, int] = {"steps": STEPS, "fail-once": 2}
_KEEP_RESULTS = ("ordinary", "django")


class Drained(NamedTuple):
    jobs_per_second: float
    worker_cpu_per_job: float
    server_cpu_per_job: float
    """Valkey's, and so no figure for a system with another store."""


class Enqueued(NamedTuple):
    jobs_per_second: float
    server_bytes_per_job: float


def drain(run: Run, handler: Handler, *, tuned: bool = True, share: float = 1) -> Drained:
    """Time a new worker on a backlog, from its first job until the server has the last outcome.

    `share` shrinks the backlog for a workload that is slower than the system's usual pace.
    """
    jobs = _bounded(run, run.system.features.get(handler, run.system.pace) * run.seconds * share)
    calls = jobs * _CALLS_PER_JOB.get(handler, 1)
    if run.system.store == "restate":
        return _push(run, handler, jobs, _CALLS_PER_JOB.get(handler, 1))
    results = not tuned or handler in _KEEP_RESULTS
    with run.processes(
        handler=handler, results=results, tuned=tuned, report_from=calls
    ) as processes:
        processes.ask("enqueue_many", jobs)
        processes.expect("the backlog", processes.ask("unfinished").value, jobs)
        server_cpu = _server_cpu(run)
        processes.start_worker()
        began = processes.next_report(1).time
        worker_cpu = processes.worker_cpu()
        processes.next_report(calls)
        ended = processes.wait_until_settled()
        server_cpu = _server_cpu(run) - server_cpu
        worker_cpu = processes.worker_cpu() - worker_cpu
        processes.expect_no_more_reports()
        if handler in (*_KEEP_RESULTS, "progress"):
            processes.expect(
                "what the last job left", processes.ask("kept").value, run.payload_size
            )
    return Drained(jobs / (ended - began), worker_cpu / jobs, server_cpu / jobs)


def _push(run: Run, handler: Handler, jobs: int, calls_per_job: int) -> Drained:
    """For a server that calls its worker, and so holds no backlog: keep 100 jobs running."""
    untimed = 100
    calls = (untimed + jobs) * calls_per_job
    with run.processes(handler=handler, report_from=calls) as processes:
        processes.start_worker()
        _results(run, processes, "call_many", untimed, callers=100)
        processes.next_report(1)
        worker_cpu = processes.worker_cpu()
        seconds = _results(run, processes, "call_many", jobs, callers=100).seconds
        worker_cpu = processes.worker_cpu() - worker_cpu
        processes.next_report(calls)
        processes.expect_no_more_reports()
    return Drained(jobs / seconds, worker_cpu / jobs, server_cpu_per_job=0)


def enqueue(
    run: Run,
    verb: Verb,
    caller: Caller | None = None,
    callers: int = 1,
    handler: Handler | None = None,
) -> Enqueued:
    """Time a producer with no worker running."""
    results = handler in _KEEP_RESULTS
    with run.processes(handler=handler, caller=caller, results=results) as processes:
        sent, jobs = _warm_up(run, lambda jobs: processes.ask(verb, jobs, callers=callers))
        reply = processes.ask(verb, jobs, callers=callers)
        processes.expect("the backlog", processes.ask("unfinished").value, sent + jobs)
    return Enqueued(jobs / reply.seconds, _bytes_freed_by_flush(run) / (sent + jobs))


def pickup(run: Run, queues: int = 1) -> list[float]:
    """Time single jobs on an idle worker, from before the enqueue until the handler begins."""
    untimed = run.system.jit_jobs
    with run.processes(latency=True, queues=queues, report_from=untimed + 1) as processes:
        _start_warm_worker(run, processes)
        samples = []
        for number in idle_moments(run):
            # The producer lingers so that the harness does not wake and take a core meanwhile.
            began = processes.ask("enqueue", linger=0.001).began
            samples.append(processes.next_report(untimed + number).time - began)
        processes.wait_until_settled()
        processes.expect_no_more_reports()
    return samples[WARM_UP_SAMPLES:]


def round_trip(run: Run) -> list[float]:
    """Time single jobs on an idle worker, from before the enqueue until the result is back."""
    with run.processes(latency=True, results=True) as processes:
        _start_warm_worker(run, processes)
        samples = [_results(run, processes, "call", 1).seconds for _ in idle_moments(run)]
    return samples[WARM_UP_SAMPLES:]


def fan_in(run: Run) -> float:
    """Give the parts a second of one flow, from building it until the caller has its total."""
    parts = _bounded(run, run.system.pace * run.seconds / 2)
    with run.processes(results=True) as processes:
        processes.start_worker()
        _results(run, processes, "fan_in", 10)
        return parts / _results(run, processes, "fan_in", parts).seconds


def percentile(samples: list[float], rank: int) -> float:
    return statistics.quantiles(samples, n=100, method="inclusive")[rank - 1]


def _results(run: Run, processes: Processes, verb: Verb, jobs: int, callers: int = 1) -> Reply:
    reply = processes.ask(verb, jobs, callers=callers)
    processes.expect("the result", reply.value, jobs * run.payload_size)
    return reply


def _start_warm_worker(run: Run, processes: Processes) -> None:
    processes.start_worker()
    if run.system.jit_jobs:
        processes.ask("enqueue", run.system.jit_jobs, callers=100)
        processes.next_report(1)
        processes.wait_until_settled()


def _warm_up(run: Run, send: Callable[[int], Reply]) -> tuple[int, int]:
    """Connect and find the pace. Give the jobs sent, and how many would fill the run's time."""
    jobs = min(100, _bounded(run, _MOST_JOBS) // 10)
    sent = _bounded(run, jobs + run.system.jit_jobs)
    send(sent)
    while True:
        seconds = send(jobs).seconds
        sent += jobs
        if seconds > run.seconds / 15 or sent > _bounded(run, _MOST_JOBS) / 10:
            return sent, _bounded(run, jobs / seconds * run.seconds)
        jobs *= 2


def idle_moments(run: Run) -> Iterator[int]:
    """Count from 1, pausing so that the worker is idle again, until the run's time is up."""
    deadline = float("inf")
    for number in range(1, _MOST_SAMPLES):
        if number == WARM_UP_SAMPLES:
            deadline = time.monotonic() + run.seconds
        if number > WARM_UP_SAMPLES + _FEWEST_SAMPLES and time.monotonic() > deadline:
            return
        # Uneven, so as not to fall into step with a worker that polls.
        time.sleep(random.uniform(0.001, 0.003))
        yield number


def _bounded(run: Run, jobs: float) -> int:
    return min(max(100, int(jobs)), _MOST_JOBS, _MOST_BYTES // run.payload_size)


def _server_cpu(run: Run) -> float:
    info = run.server.info("cpu")
    return float(info["used_cpu_user"] + info["used_cpu_sys"])


def _bytes_freed_by_flush(run: Run) -> int:
    with run.server.client() as client:
        # The producer's connection buffers are large, and are not the jobs' cost.
        client.client_kill_filter(_type="normal", skipme=True)
        before = client.info("memory")["used_memory"]
        client.execute_command("FLUSHALL", "SYNC")
        return int(before - client.info("memory")["used_memory"])
