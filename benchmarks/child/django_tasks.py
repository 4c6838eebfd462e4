"""The job as a task of Django's own framework, for any backend."""

from collections.abc import Sequence
from importlib import import_module
from typing import Any

import django
from django.conf import settings as django_settings

from benchmarks.child import handlers
from benchmarks.child.clients import BlockingClient


def job(payload: str) -> int:
    return handlers.blocking_job(payload)


def set_up(app: str, backend: dict[str, Any]) -> None:
    """A task can be declared only once Django has its settings."""
    global job
    django_settings.configure(INSTALLED_APPS=[app], TASKS={"default": backend})
    django.setup()
    job = import_module("django.tasks" if django.VERSION >= (6, 0) else "django_tasks").task(job)


class DjangoClient(BlockingClient):
    def enqueue(self, payload: str) -> None:
        job.enqueue(payload)

    def enqueue_many(self, payloads: Sequence[str]) -> None:
        for payload in payloads:
            self._last = job.enqueue(payload)

    def call(self, payload: str) -> int:
        self._last = job.enqueue(payload)
        while not self._last.is_finished:  # The framework has no way to wait.
            self._last.refresh()
        return self._last.return_value

    def kept(self) -> int:
        self._last.refresh()
        return self._last.return_value
