"""The settings of the Django project in `with_django.py`."""

import os

from tools.chaos.outbox.records import DATABASE_VARIABLE, QUEUES
from tools.postgres import django_database

INSTALLED_APPS = ["echomq.django", "echomq.django.outbox"]
DATABASES = {"default": django_database(os.environ[DATABASE_VARIABLE])}
TASKS = {
    "default": {
        "BACKEND": "echomq.django.Backend",
        "QUEUES": QUEUES,
        "OPTIONS": {"outbox": True, "modules": ["tools.chaos.outbox.django_tasks"]},
    }
}
