"""The installed app, which brings the management command and the system checks."""

from django.apps import AppConfig, apps
from django.core import checks

from echomq.django.backend import check_backends
from echomq.django.checks import check_tables
from echomq.django.framework import RUNS_CHECKS


class EchoMQConfig(AppConfig):  # type: ignore[misc]
    name = "echomq.django"
    label = "echomq"
    verbose_name = "EchoMQ"

    def ready(self) -> None:
        checks.register(check_tables, checks.Tags.database)
        if not (RUNS_CHECKS or apps.is_installed("django_tasks")):
            checks.register(check_backends)
