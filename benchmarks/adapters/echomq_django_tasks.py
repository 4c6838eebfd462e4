"""EchoMQ as a backend of Django's task framework, with results kept."""

from django.core.management import call_command

from benchmarks.child import django_tasks
from benchmarks.child.handlers import settings
from echomq.django import get_app

_OPTIONS = {"url": settings.url, "modules": [django_tasks.__name__]}
django_tasks.set_up("echomq.django", {"BACKEND": "echomq.django.Backend", "OPTIONS": _OPTIONS})


def work() -> None:
    call_command("echomq_worker", "--concurrency=100", "--log-level=warning")


class Blocking(django_tasks.DjangoClient):
    def unfinished(self) -> int:
        counts = get_app().queue().counts()
        return counts.pending + counts.active + counts.dead
