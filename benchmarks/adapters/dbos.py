"""DBOS, with a workflow for each job. It always keeps results, and its worker polls."""

import threading
from collections.abc import Sequence

import sqlalchemy
from dbos import DBOS, DBOSClient, run_dbos_database_migrations

from benchmarks.child import handlers
from benchmarks.child.clients import BlockingClient
from benchmarks.child.handlers import settings
from benchmarks.child.settings import STEPS

_URL = settings.database_url.replace("postgresql:", "postgresql+psycopg:")
_THREADS = 2  # It claims 100 jobs, but more threads only compete for the GIL.
_OPTIONS = {"workflow_name": "job", "queue_name": "jobs"}
_UNFINISHED = "SELECT count(*) FROM dbos.workflow_status WHERE status <> 'SUCCESS'"

step = DBOS.step()(handlers.blocking_job)


def stepping_job(payload: str) -> None:
    for _ in range(STEPS):
        step(payload)


DBOS.workflow(name="job")(stepping_job if settings.handler == "steps" else handlers.job)


def work() -> None:
    DBOS(
        config={
            "name": "bench",
            "system_database_url": _URL,
            "log_level": "WARNING",
            "max_executor_threads": _THREADS,
        }
    )
    DBOS.launch()
    interval = 0.001 if settings.latency else 0.05
    DBOS.register_queue("jobs", worker_concurrency=100, polling_interval_sec=interval)
    threading.Event().wait()


class Blocking(BlockingClient):
    def __init__(self) -> None:
        run_dbos_database_migrations(_URL)
        self._client = DBOSClient(system_database_url=_URL)
        self._engine = sqlalchemy.create_engine(_URL)

    def enqueue(self, payload: str) -> None:
        self._client.enqueue(_OPTIONS, payload)

    def enqueue_many(self, payloads: Sequence[str]) -> None:
        with self._engine.begin() as connection:
            for payload in payloads:
                self._client.enqueue_in_transaction(connection, _OPTIONS, payload)

    def call(self, payload: str) -> int:
        return self._client.enqueue(_OPTIONS, payload).get_result(polling_interval_sec=0.001)

    def unfinished(self) -> int:
        with self._engine.connect() as connection:
            return connection.exec_driver_sql(_UNFINISHED).scalar_one()
