"""How the figures for enqueuing in a PostgreSQL transaction are taken.

An adapter's clients have `commit(payload, with_job)`, which inserts an order, perhaps with a job,
and returns the time at which it began to commit. Its blocking one also has `enqueue_many`, which
leaves a backlog in the database, and `unfinished`.
"""

import statistics
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import psycopg

from benchmarks.measures import WARM_UP_SAMPLES, idle_moments
from benchmarks.processes import Processes, Run
from tools.postgres import Postgres
from tools.servers import Server
from tools.topologies import SYNCED

_BLOCK, _BLOCKS = 50, 10  # Transactions that are timed together, and how many times a second.
_RELAY_PACE = 30_000  # As `System.pace`, for EchoMQ's outbox.
_BACKLOG_SECONDS = 2


def commit_to_start(run: Run, way: str) -> list[float]:
    """Time single jobs on an idle worker, from before the commit until the handler begins."""
    with _processes(run, way, latency=True, report_from=1) as (processes, _):
        processes.ask("commit_without_job")  # By then the tables exist.
        processes.start_worker()
        samples = []
        for number in idle_moments(replace(run, seconds=2 * run.seconds)):
            began = processes.ask("commit", linger=0.003).value
            samples.append(processes.next_report(number).time - began)
        processes.expect_no_more_reports()
    return samples[WARM_UP_SAMPLES:]


def added_by_enqueue(run: Run, way: str) -> float:
    """Give the seconds that a job adds to each of one caller's transactions, with no worker."""
    with _processes(run, way) as (processes, _):
        added = [
            processes.ask("commit", _BLOCK).seconds
            - processes.ask("commit_without_job", _BLOCK).seconds
            for _ in range(max(3, int(_BLOCKS * run.seconds)))
        ]
        processes.start_worker()
        processes.next_report(1)
        processes.wait_until_settled()
    return statistics.median(added) / _BLOCK


def backlog(run: Run) -> float:
    """Give the jobs a second of a new worker, from its first until nothing is left to do."""
    pace = run.system.pace if run.system.is_peer else _RELAY_PACE
    jobs = min(int(pace * run.seconds * _BACKLOG_SECONDS), 200_000_000 // run.payload_size)
    with _processes(run, "blocking", report_from=jobs) as (processes, database):
        processes.ask("enqueue_many", jobs)
        processes.expect("the backlog", processes.ask("unfinished").value, jobs)
        database.execute("VACUUM ANALYZE")
        processes.start_worker()
        began = processes.next_report(1).time
        processes.next_report(jobs)
        ended = processes.wait_until_settled()
        processes.expect_no_more_reports()
    return jobs / (ended - began)


@contextmanager
def _processes(
    run: Run, way: str, **options: Any
) -> Iterator[tuple[Processes, psycopg.Connection]]:
    """Both servers sync each write to disk, as a job that must outlast a crash needs."""
    system = run.system
    if not system.is_peer:
        system = replace(system, adapter=f"echomq_{'django' if way == 'django' else 'sqlalchemy'}")
    with (
        Server(*SYNCED) as server,
        Postgres(fsync="on") as postgres,
        psycopg.connect(postgres.url, autocommit=True) as database,
    ):
        database.execute("CREATE TABLE orders (id bigserial PRIMARY KEY, note text)")
        run = replace(run, system=system, server=server, database_url=postgres.url)
        caller = "asyncio" if way == "asyncio" else "blocking"
        with run.processes(caller=caller, **options) as processes:
            yield processes, database
