"""What is wrong with an entry of TASKS, for Django's system checks and for its first use."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any

from django import db
from django.apps import apps
from django.conf import settings
from django.core import checks

from echomq.django.outbox import table
from echomq.errors import EchoMQError, InvalidInput
from echomq.queue import validation
from echomq.tasks.app import App
from echomq.tasks.options import TaskOptions

APP = {"url", "name", "max_connections", "credential_provider"}
SHARED = {"retries", "backoff", "retry_on", "timeout", "keep"}
_OWN = APP | SHARED | {"modules", "on_commit", "outbox", "outbox_destination", "tasks"}
_PER_TASK = TaskOptions.__optional_keys__ - {"name", "queue", "priority", "allow_failures"}


def aliases(value: Any) -> list[Any]:
    """The databases that `on_commit` or `outbox` names."""
    if not value or value is True:
        return [db.DEFAULT_DB_ALIAS] if value else []
    return [*dict.fromkeys(map(str, value))] if isinstance(value, list | tuple) else [str(value)]


def shared_options(options: Mapping[str, Any]) -> dict[str, Any]:
    """There are no retries by default, as on Django's own backends."""
    return {"retries": 0, **{name: value for name, value in options.items() if name in SHARED}}


def option_problems(options: Any) -> Iterator[str]:
    """Those that keep the backend from being used."""
    if not isinstance(options, Mapping):
        yield "the options must be a dict"
        return
    yield from _unknown(options, _OWN)
    modules, tasks = options.get("modules", ()), options.get("tasks", {})
    if isinstance(modules, str) or not hasattr(modules, "__iter__"):
        yield "'modules' is a list of module names"
    for name in ("name", "outbox_destination"):
        try:
            if options.get(name) is not None:
                validation.text(repr(name), options[name])
        except InvalidInput as error:
            yield str(error)
    yield from (shared := [*_refusal(shared_options(options))])
    if not isinstance(tasks, Mapping) or not all(isinstance(o, Mapping) for o in tasks.values()):
        yield "'tasks' is a dict from a task's dotted path to a dict of its options"
    else:
        for path, own in tasks.items():
            found = [*_unknown(own, _PER_TASK)]
            if not (found or shared):
                found += _refusal({**shared_options(options), **own})
            yield from (f"for the task {path!r}, {why}" for why in found)
    for name in ("on_commit", "outbox"):
        for alias in aliases(options.get(name)):
            if alias not in db.connections:
                yield f"{name!r} names the database {alias!r}, which is not in DATABASES"
    if options.get("outbox") and not any(e.startswith(table.APP) for e in settings.INSTALLED_APPS):
        yield f"'outbox' needs {table.APP!r} in INSTALLED_APPS, and then `manage.py migrate`"


def _unknown(options: Mapping[str, Any], known: Any) -> Iterator[str]:
    for name in sorted(options.keys() - known, key=str):
        yield f"{name!r} is not one of {', '.join(sorted(known))}"


def _refusal(options: Any) -> Iterator[str]:
    """What declaring a task with these options raises. Keys are checked with its parameters."""
    keys = ("group", "cost", "unique", "tags")
    options = {**options, **{name: None for name in keys if name in options}}
    if any(options.get(name) is not None for name in ("throttle", "debounce")):
        options["unique"] = "key"
    try:
        App("memory://").task(lambda *args, **kwargs: None, name="check", **options)
    except InvalidInput as error:
        yield str(error)


def check_backend(backend: Any) -> Iterator[Any]:
    """It reaches neither the server nor a database."""
    registry, place = backend.registry, f"TASKS[{backend.alias!r}]"
    for why in registry.problems:
        yield checks.Error(why, obj=f"{place}['OPTIONS']", id="echomq.E001")
    for queue in sorted(backend.queues, key=str):
        try:
            validation.queue_name(queue)
        except InvalidInput as error:
            yield checks.Error(str(error), obj=f"{place}['QUEUES']", id="echomq.E002")
    if registry.problems:
        return
    try:
        registry.app.bus  # noqa: B018 - it reads the URL.
    except EchoMQError as error:
        yield checks.Error(str(error), obj=f"{place}['OPTIONS']", id="echomq.E001")
    try:
        registry.discover()
        registry.check_named_tasks()
    except Exception as error:  # Importing runs the project's code.
        yield checks.Error(f"{type(error).__name__}: {error}", obj=place, id="echomq.E003")
    for alias in aliases(backend.options.get("outbox")):
        if not db.router.allow_migrate_model(alias, apps.get_model(table.LABEL, "Row")):
            text = f"a router keeps the outbox's table out of the database {alias!r}"
            hint = f"Have allow_migrate give True for the app {table.LABEL!r} there."
            yield checks.Error(text, hint, place, "echomq.E004")


def check_tables(databases: Any = None, **_: Any) -> Iterator[Any]:
    """Only a warning, as `migrate` runs it too."""
    entries = getattr(settings, "TASKS", {}).values()
    options = [e.get("OPTIONS") for e in entries if isinstance(e.get("OPTIONS"), Mapping)]
    used = {alias for each in options for alias in aliases(each.get("outbox"))}
    for alias in sorted(used.intersection(databases or ())):
        if table.ModelTable.name not in db.connections[alias].introspection.table_names():
            yield checks.Warning(table.missing_table(alias), id="echomq.W001")
