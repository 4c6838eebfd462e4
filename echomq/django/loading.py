"""Getting a project's app ready in a worker process, which may be a fresh interpreter."""

from __future__ import annotations

import django
from django import db
from django.apps import apps

from echomq.django.backend import get_backend
from echomq.django.database import manage_connections
from echomq.tasks.app import App, load_app


def load(alias: str = "default", path: str | None = None) -> App:
    """The app behind an entry of TASKS or, given `MODULE:APP`, one of the project's own."""
    if not apps.ready:
        django.setup()
    if path:
        manage_connections(app := load_app(path))
    else:
        backend = get_backend(alias)
        backend.registry.discover()
        backend.registry.check_named_tasks()
        app = backend.app
    db.connections.close_all()  # Those that imports opened: no job runs on this thread.
    return app
