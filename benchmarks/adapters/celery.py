"""Celery on its solo pool, or prefork for job processes, acknowledging after the job has run."""

from collections.abc import Sequence

from celery import Celery, chord
from redis import Redis

from benchmarks.child import handlers
from benchmarks.child.clients import BlockingClient
from benchmarks.child.handlers import settings
from benchmarks.child.settings import PROCESSES, RESULT_TIMEOUT

app = Celery("bench", broker=settings.url, backend=settings.url if settings.results else None)
app.conf.update(
    task_acks_late=True,
    task_ignore_result=not settings.results,
    worker_prefetch_multiplier=100,
    worker_enable_remote_control=False,
)
task = app.task(handlers.job)
total = app.task(handlers.total)


def work() -> None:
    quiet = ["--loglevel=WARNING", "--without-gossip", "--without-mingle", "--without-heartbeat"]
    pool = ["--pool=solo", "--concurrency=1"]
    if settings.handler == "process":
        pool = ["--pool=prefork", f"--concurrency={PROCESSES}"]
    app.worker_main(["--quiet", "worker", *pool, *quiet])


class Blocking(BlockingClient):
    def __init__(self) -> None:
        self.redis = Redis.from_url(settings.url)
        # Holding one producer saves taking it from the pool for every job.
        self.producer = app.producer_pool.acquire()

    def enqueue(self, payload: str) -> None:
        task.apply_async((payload,), producer=self.producer)

    def call(self, payload: str) -> int:
        return task.apply_async((payload,), producer=self.producer).get(timeout=RESULT_TIMEOUT)

    def fan_in(self, payloads: Sequence[str]) -> int:
        return chord([task.s(payload) for payload in payloads])(total.s()).get(RESULT_TIMEOUT)

    def unfinished(self) -> int:
        return sum(self.redis.pipeline().llen("celery").hlen("unacked").execute())
