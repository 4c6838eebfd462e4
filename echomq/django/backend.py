"""The `django.tasks` backend, and the app and tasks that each entry of TASKS stands for."""

from __future__ import annotations

import threading
from functools import partial
from importlib import import_module
from typing import Any, NamedTuple

import django
from asgiref.sync import sync_to_async
from django import db
from django.apps import apps
from django.core.exceptions import ImproperlyConfigured
from django.utils import timezone
from django.utils.module_loading import module_has_submodule

from echomq import ids, model
from echomq.django import checks, results
from echomq.django.database import manage_connections
from echomq.django.framework import (
    BaseTaskBackend,
    InvalidTask,
    base,
    exceptions,
    is_only_logged,
    signals,
    tasks,
)
from echomq.django.running import handler_for
from echomq.django.testcase import OnCommit
from echomq.django.transactions import HeldHandle, Outbox, OutboxApp, with_connections
from echomq.errors import OUTAGES, InvalidInput
from echomq.forks import ProcessLocal
from echomq.model import Job, State
from echomq.queue import Queue
from echomq.styles import ASYNCIO, BLOCKING, Style, block, twins
from echomq.tasks import envelope
from echomq.tasks.app import App, load_app
from echomq.tasks.call import Call
from echomq.tasks.handle import Handle, outcome_of
from echomq.tasks.task import Task


class Declared(NamedTuple):
    django: Any
    native: Task[Any, Any, Any]


class Registry:
    """A payload's task name is only ever looked up here, never imported."""

    def __init__(self, backend: Any) -> None:
        self.alias, self.options, self._sender = backend.alias, backend.options, type(backend)
        self.problems = [*checks.option_problems(self.options)]
        self._app = None if self.problems else self._make_app()
        self.declared: dict[str, Declared] = {}
        self._declaring = ProcessLocal(lambda: threading.RLock())
        self._discovered = False

    def _make_app(self) -> App:
        databases = checks.aliases(self.options.get("outbox"))
        kind = OutboxApp if databases else App
        manage_connections(app := kind(**{name: self.options.get(name) for name in checks.APP}))
        for alias in databases:
            Outbox(app, alias, self.options.get("outbox_destination"))
        return app

    @property
    def app(self) -> App:
        """Bad options are raised here and not at import, so that the system checks can run."""
        if self._app is None:
            raise self._misconfigured("; ".join(self.problems))
        return self._app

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
            **checks.shared_options(self.options),
            **self.options.get("tasks", {}).get(task.module_path, {}),
            "name": task.module_path,
            "queue": task.queue_name,
            "priority": int(task.priority),
        }
        try:
            native: Task[Any, Any, Any] = self.app.task(handler_for(task, self._sender), **options)
        except InvalidInput as error:
            raise InvalidTask(f"{task.module_path}: {error}") from None
        native.start_record = results.record_at_claim
        return native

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


class Backend(BaseTaskBackend):  # type: ignore[misc]
    """The backend for Django's task framework. Name it as the `BACKEND` of an entry of `TASKS`.

    Django creates it and calls its methods. Use Django's own `@task` and `enqueue` in your code.
    """

    supports_defer = True
    supports_priority = True
    supports_async_task = True
    supports_get_result = True

    def __init__(self, alias: str, params: dict[str, Any]) -> None:
        super().__init__(alias, params)
        self.registry = registry_of(self)

    @property
    def app(self) -> App:
        """The `App` behind this backend."""
        return self.registry.app

    def check(self, **kwargs: Any) -> list[Any]:
        """Django's system checks call this."""
        return [*checks.check_backend(self)]

    def validate_task(self, task: Any) -> None:
        """Django's decorator calls this, which is how a task comes to be known."""
        super().validate_task(task)
        if not self.registry.problems:
            self.registry.declare(task)

    def enqueue(self, task: Any, args: Any, kwargs: Any) -> Any:
        result, call = self._prepare(task, args, kwargs)
        if not (self._waits and self._join_transaction(result, call)):
            self._announce(result, block(App.submit_one(self.app, BLOCKING, call)))
        return result

    async def aenqueue(self, task: Any, args: Any, kwargs: Any) -> Any:
        result, call = self._prepare(task, args, kwargs)
        if not (self._waits and await sync_to_async(self._join_transaction)(result, call)):
            _mark_enqueued(result, (await App.submit_one(self.app, ASYNCIO, call)).id)
            if is_only_logged(signals.task_enqueued):
                signals.task_enqueued.send(type(self), task_result=result)
            else:
                await signals.task_enqueued.asend(type(self), task_result=result)
        return result

    @property
    def _waits(self) -> bool:
        return bool(self.options.get("on_commit") or self.options.get("outbox"))

    def _join_transaction(self, result: Any, call: Call[Any]) -> bool:
        """False if none is open. The result gets its id now, as the caller may save it."""
        if isinstance(self.app, OutboxApp) and (outbox := self.app.open_outbox()):
            [handle] = outbox.enqueue_many([call])
            results.set_fields(result, id=handle.id)
            if (connection := db.connections[outbox.alias]).in_atomic_block:
                OnCommit(connection, lambda: self._announce(result, handle), result)
            else:  # Django does not tell of such a commit.
                self._announce(result, handle)
            return True
        for alias in checks.aliases(self.options.get("on_commit")):
            if db.connections[alias].in_atomic_block:
                results.set_fields(result, id=(held := HeldHandle(call)).id)
                OnCommit(db.connections[alias], partial(self._release, result, held), result)
                return True
        return False

    def _release(self, result: Any, held: HeldHandle[Any]) -> None:
        held.enqueue_committed()
        self._announce(result, held)

    def _announce(self, result: Any, handle: Handle[Any]) -> None:
        _mark_enqueued(result, handle.id)
        signals.task_enqueued.send(type(self), task_result=result)

    def _prepare(self, task: Any, args: Any, kwargs: Any) -> tuple[Any, Call[Any]]:
        self.app  # noqa: B018 - it raises if the options are bad.
        self.validate_task(task)
        result = results.new_result(task, args, kwargs)
        declared, native = self.registry.declared[task.module_path]
        options: Any = {}
        if (task.queue_name, task.priority) != (declared.queue_name, declared.priority):
            options.update(queue=task.queue_name, priority=int(task.priority))
        if at := task.run_after:
            at = at if timezone.is_aware(at) else timezone.make_aware(at)
            options.update(at=at, headers={results.RUN_AFTER: at.isoformat()})
        enqueuer = native.using(**options) if options else native
        return result, enqueuer.prepare(*result.args, **result.kwargs)

    async def _stored(self, style: Style, id: str) -> tuple[Queue, Job] | None:
        queue = await self.app.bus.find_queue(style, id)
        job = (await queue.send(style, model.Get([id])))[0] if queue else None
        return (queue, job) if queue and job else None

    async def _find(self, style: Style, id: str) -> tuple[Queue, Job] | None:
        """A row that is still in the outbox stands for its job, even while the server is away."""
        app = self.app
        if not (isinstance(app, OutboxApp) and ids.is_from_outbox(id)):
            return await self._stored(style, id)
        outage = None
        try:
            if found := await self._stored(style, id):
                return found
        except OUTAGES as error:
            outage = error
        if row := await with_connections(style, lambda: app.unsent_job(id)):
            job = Job(id, State.PENDING, 0, 0, 0, row.payload, priority=row.options.priority)
            return app.queue(row.queue), job
        if outage:
            raise outage
        return await self._stored(style, id)  # It may have been sent between the two reads.

    async def _get_result(self, style: Style, result_id: str) -> Any:
        if self._waits and (held := await with_connections(style, partial(_held, result_id))):
            return results.new_result(held.task, held.args, held.kwargs, held.id)
        found = await self._find(style, result_id) if ids.is_valid(result_id) else None
        queue, job = found or (None, None)
        name = envelope.task_name(job.payload) if job else None
        if name and name not in self.registry.declared:
            await style.offload(self.registry.discover)
        if not (queue and job and name and name in self.registry.declared):
            raise exceptions.TaskResultDoesNotExist(result_id)
        task = results.as_enqueued(self.registry.declared[name].django, queue.name, job)
        _, args, kwargs, _ = envelope.read(job.payload, self.app.codec)
        result = results.new_result(task, args, kwargs, job.id)
        results.update(result, job, *await results.read_history(style, queue, job))
        if job.state is State.COMPLETED:
            results.set_fields(result, _return_value=outcome_of(self.app.codec, job.id, job))
        return result

    get_result, aget_result = twins(_get_result)


def _held(id: str) -> Any:
    """The result, if it waits for a transaction of this thread."""
    connections = db.connections.all(initialized_only=True)
    waiting = (each.result for connection in connections for each in OnCommit.waiting(connection))
    return next((result for result in waiting if result and result.id == id), None)


def _mark_enqueued(result: Any, id: str) -> None:
    results.set_fields(result, id=id, enqueued_at=results.local(ids.time_of(id)))


def check_backends(**_: Any) -> list[Any]:
    backends = (each for each in tasks.task_backends.all() if isinstance(each, Backend))
    return [message for backend in backends for message in backend.check()]


def get_backend(alias: str) -> Backend:
    backend = tasks.task_backends[alias]
    if not isinstance(backend, Backend):
        raise ImproperlyConfigured(f"TASKS[{alias!r}]['BACKEND'] is not 'echomq.django.Backend'")
    return backend


def get_app(alias: str = "default") -> App:
    """Return the `App` behind an entry of Django's `TASKS` setting.

    Use it to declare EchoMQ's own tasks, schedules, limits and middleware.

    Args:
        alias: The entry's key in `TASKS`.
    """
    return get_backend(alias).app


def load(alias: str = "default", path: str | None = None) -> App:
    """The app behind an entry of TASKS or, given `MODULE:APP`, one of the project's own.

    It is for a worker process, which may be a fresh interpreter.
    """
    if not apps.ready:
        django.setup()
    if path:
        manage_connections(app := load_app(path))
    else:
        backend = get_backend(alias)
        app = backend.app
        backend.registry.discover()
        backend.registry.check_named_tasks()
    db.connections.close_all()  # Those that imports opened: no job runs on this thread.
    return app
