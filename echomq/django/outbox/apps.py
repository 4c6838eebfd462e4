"""The installed app that brings the outbox's table."""

from django.apps import AppConfig


class OutboxConfig(AppConfig):  # type: ignore[misc]
    name = "echomq.django.outbox"
    label = "echomq_outbox"
    verbose_name = "EchoMQ outbox"
