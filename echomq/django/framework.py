"""Django's task framework: built in from Django 6, and the `django-tasks` package before that."""

import weakref
from importlib import import_module
from importlib.util import find_spec
from typing import Any

import django

_BUILT_IN = django.VERSION >= (6, 0)
RUNS_CHECKS = _BUILT_IN  # The package runs those of its backends only as an installed app.
_PACKAGE = "django.tasks" if _BUILT_IN else "django_tasks"

if not find_spec(_PACKAGE):
    raise ImportError("Django 5.2 has no task framework of its own: pip install django-tasks")

tasks: Any = import_module(_PACKAGE)
base: Any = import_module(f"{_PACKAGE}.base")
signals: Any = import_module(f"{_PACKAGE}.signals")
exceptions: Any = import_module(f"{_PACKAGE}.exceptions")

BaseTaskBackend: Any = import_module(f"{_PACKAGE}.backends.base").BaseTaskBackend
InvalidTask: Any = exceptions.InvalidTask if _BUILT_IN else exceptions.InvalidTaskError
normalize_json: Any = import_module(
    "django.utils.json" if _BUILT_IN else "django_tasks.utils"
).normalize_json


def is_only_logged(signal: Any) -> bool:
    """Whether its only receivers are the framework's own, which write a line to a log.

    Those may run on an event loop. `asend` would give them a thread, which costs more than a job.
    """
    receivers = (each[1] for each in signal.receivers)
    return all(
        type(each) is weakref.ref and getattr(each(), "__module__", "") == signals.__name__
        for each in receivers
    )
