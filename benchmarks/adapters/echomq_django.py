"""EchoMQ's outbox, through Django's ORM and a native task."""

import time

import django
from django.conf import settings as django_settings
from django.core.management import call_command
from django.db import connection, transaction

from benchmarks.child import handlers
from benchmarks.child.handlers import settings
from echomq.django import get_app
from tools.postgres import django_database

django_settings.configure(
    INSTALLED_APPS=["echomq.django", "echomq.django.outbox"],
    DATABASES={"default": django_database(settings.database_url)},
    TASKS={
        "default": {
            "BACKEND": "echomq.django.Backend",
            "OPTIONS": {"url": settings.url, "outbox": True},
        }
    },
)
django.setup()
app = get_app()
task = app.task(handlers.job, name="job", keep=0)


def work() -> None:
    call_command("echomq_worker", "--concurrency=100", "--log-level=warning")


class Blocking:
    def __init__(self) -> None:
        call_command("migrate", verbosity=0)

    def commit(self, payload: str, with_job: bool) -> float:
        with transaction.atomic(), connection.cursor() as cursor:
            cursor.execute("INSERT INTO orders (note) VALUES (%s)", [payload])
            if with_job:
                task.enqueue(payload)
            return time.monotonic()

    def unfinished(self) -> int:
        counts = app.queue().counts()
        return (
            sum(len(outbox.waiting()) for outbox in app.outboxes) + counts.pending + counts.active
        )
