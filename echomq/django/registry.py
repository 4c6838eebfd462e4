"""What one entry of TASKS stands for: an app, and the Django tasks that are declared on it."""

from __future__ import annotations

import threading
from collections.abc import Mapping
from importlib import import_module
from typing import Any, NamedTuple

from django.apps import apps
from django.core.exceptions import ImproperlyConfigured
from django.utils.module_loading import module_has_submodule

from echomq.django.database import manage_connections
from echomq.django.framework import InvalidTask, base, tasks
from echomq.django.running import handler_for
from echomq.errors import InvalidInput
from echomq.forks import ProcessLocal
from echomq.tasks.app import App
from echomq.tasks.options import TaskOptions
from echomq.tasks.task import Task

_OWN = {"url", "name", "modules", "on_commit", "tasks"}
_SHARED = {"retries", "backoff", "retry_on", "timeout", "keep"}
_PER_TASK = TaskOptions.__optional_keys__ - {"name", "queue", "priority", "allow_failures"}


class Declared(NamedTuple):
    django: Any
    native: Task[Any, Any, Any]


class Registry:
    """A payload's task name is only ever looked up here, never imported."""

    def __init__(self, backend: Any) -> None:
        self.alias, self.options, self._sender = backend.alias, backend.options, type(backend)
        self._check(self.options, _OWN | _SHARED)
        for options in self.options.get("tasks", {}).values():
            self._check(options, _PER_TASK)
        if isinstance(self.options.get("modules"), str):
            raise self._misconfigured("'modules' is a list of module names")
        self.app = App(self.options.get("url"), name=self.options.get("name"))
        manage_connections(self.app)
        self.declared: dict[str, Declared] = {}
        self._declaring = ProcessLocal(lambda: threading.RLock())
        self._discovered = False

    def _check(self, options: Mapping[str, Any], known: Any) -> None:
        if unknown := options.keys() - known:
            raise self._misconfigured(f"{min(unknown)!r} is not one of {', '.join(sorted(known))}")

    def _misconfigured(self, why: str) -> Any:
        return ImproperlyConfigured(f"in TASKS[{self.alias!r}]['OPTIONS'], {why}")

    def declare(self, task: Any) -> None:
        name = task.module_path
        if name not in self.declared:
            with self._declaring.get():
                if name not in self.declared:
                    self.declared[name] = Declared(task, self._native(task))
        if self.declared[name].django.func is not task.func:
            raise InvalidTask(f"two task functions are named {name!r}: rename one")

    def _native(self, task: Any) -> Task[Any, Any, Any]:
        options: Any = {
            "retries": 0,  # As on Django's own backends.
            **{name: value for name, value in self.options.items() if name in _SHARED},
            **self.options.get("tasks", {}).get(task.module_path, {}),
            "name": task.module_path,
            "queue": task.queue_name,
            "priority": int(task.priority),
        }
        try:
            return self.app.task(handler_for(task, self._sender), **options)
        except InvalidInput as error:
            raise InvalidTask(f"{task.module_path}: {error}") from None

    def discover(self) -> None:
        """Load the installed apps' `tasks` modules, and those that the settings add."""
        if self._discovered:
            return
        configs = [c for c in apps.get_app_configs() if module_has_submodule(c.module, "tasks")]
        for name in [*(f"{c.name}.tasks" for c in configs), *self.options.get("modules", ())]:
            for value in [*vars(import_module(name)).values()]:
                # Those of other backends too, since `using(backend=...)` can send them here.
                if issubclass(type(value), base.Task) and value.module_path not in self.declared:
                    self._adopt(value)
        self._discovered = True

    def check_named_tasks(self) -> None:
        """A misspelt name would leave a task without its retries, and nobody would know."""
        if unknown := self.options.get("tasks", {}).keys() - self.declared.keys():
            raise self._misconfigured(f"'tasks' names {min(unknown)!r}, which no module declares")

    def _adopt(self, task: Any) -> None:
        queues = tasks.task_backends[self.alias].queues
        queue = task.queue_name if not queues or task.queue_name in queues else min(queues)
        self.declare(task.using(backend=self.alias, queue_name=queue))


_registries: list[Registry] = []
_creating = ProcessLocal(lambda: threading.RLock())


def registry_of(backend: Any) -> Registry:
    """Django makes a backend for each thread and context. Those of like settings share this."""
    with _creating.get():
        for registry in _registries:
            if (registry.alias, registry.options) == (backend.alias, backend.options):
                return registry
        _registries.append(Registry(backend))
        return _registries[-1]
