"""EchoMQ in Django: a `django.tasks` backend, `manage.py echomq_worker`, and native tasks."""

from echomq.django.backend import Backend, get_app
from echomq.django.database import manage_connections
from echomq.django.transactions import enqueue_on_commit

__all__ = ["Backend", "enqueue_on_commit", "get_app", "manage_connections"]
