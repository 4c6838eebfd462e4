"""The job as a task of Django's own framework, for any backend."""

import logging
from collections.abc import Sequence
from contextlib import suppress
from importlib import import_module
from typing import Any

import django
from django.conf import settings as django_settings

from benchmarks.child import handlers
from benchmarks.child.clients import BlockingClient

_FRAMEWORK = "django.tasks" if django.VERSION >= (6, 0) else "django_tasks"


def job(payload: str) -> int:
    return handlers.blocking_job(payload)


def set_up(app: str, backend: dict[str, Any]) -> None:
    """A task can be declared only once Django has its settings."""
    global job
    django_settings.configure(INSTALLED_APPS=[app], TASKS={"default": backend})
    django.setup()
    logging.getLogger("django.tasks").setLevel(logging.WARNING)  # It would log each job twice.
    job = import_module(_FRAMEWORK).task(job)


class DjangoClient(BlockingClient):
    def enqueue(self, payload: str) -> None:
        job.enqueue(payload)

    def enqueue_many(self, payloads: Sequence[str]) -> None:
        for payload in payloads:
            self._last = job.enqueue(payload)

    def call(self, payload: str) -> int:
        missing = import_module(f"{_FRAMEWORK}.exceptions").TaskResultDoesNotExist
        result = job.enqueue(payload)
        while not result.is_finished:  # The framework has no way to wait.
            with suppress(missing):  # Threadmill finds only the tasks that have ended.
                result.refresh()
        return result.return_value

    def kept(self) -> int:
        self._last.refresh()
        return self._last.return_value
