"""Threadmill, a backend for Django's tasks. It always keeps results, and its worker polls."""

import multiprocessing

from django.core.management import call_command
from redis import Redis

from benchmarks.child import django_tasks
from benchmarks.child.handlers import settings

_BACKEND = {"BACKEND": "threadmill.backends.redis.RedisTaskBackend", "REDIS_URL": settings.url}
django_tasks.set_up("threadmill", _BACKEND)


def work() -> None:
    multiprocessing.set_start_method("fork")  # Its child needs the settings that are made above.
    options = ["--workers=1", "--threads=1", "--prefetch-count=1024"]
    if settings.latency:
        options += ["--poll-interval=0.0001", "--poll-max-interval=0.0001"]
    call_command("threadmill", "worker", *options)


class Blocking(django_tasks.DjangoClient):
    def __init__(self) -> None:
        self._redis = Redis.from_url(settings.url)

    def unfinished(self) -> int:
        counts = self._redis.pipeline()
        for state in ("ready", "running", "failed"):
            counts.zcard(f"threadmill:{{default}}:default:{state}")
        return sum(counts.execute())
