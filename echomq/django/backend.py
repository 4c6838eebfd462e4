"""The `django.tasks` backend."""

from __future__ import annotations

from typing import Any

import django
from django import db
from django.apps import apps
from django.core.exceptions import ImproperlyConfigured
from django.db import transaction
from django.utils import timezone

from echomq import ids, model
from echomq.django import results
from echomq.django.database import manage_connections
from echomq.django.framework import BaseTaskBackend, exceptions, signals, tasks
from echomq.django.registry import registry_of
from echomq.model import State
from echomq.styles import BLOCKING, Style, block, twins
from echomq.tasks import envelope
from echomq.tasks.app import App, load_app
from echomq.tasks.call import Call
from echomq.tasks.handle import outcome_of


class Backend(BaseTaskBackend):  # type: ignore[misc]
    supports_defer = True
    supports_priority = True
    supports_async_task = True
    supports_get_result = True

    def __init__(self, alias: str, params: dict[str, Any]) -> None:
        super().__init__(alias, params)
        self.registry = registry_of(self)
        self.app = self.registry.app
        on_commit = self.options.get("on_commit")
        self._database = "default" if on_commit is True else on_commit

    def validate_task(self, task: Any) -> None:
        """Django's decorator calls this, which is how a task comes to be known."""
        super().validate_task(task)
        self.registry.declare(task)

    def enqueue(self, task: Any, args: Any, kwargs: Any) -> Any:
        result, call = self._prepare(task, args, kwargs)

        def write() -> None:
            _mark_enqueued(result, call.enqueue().id)
            signals.task_enqueued.send(type(self), task_result=result)

        if self._database and transaction.get_connection(self._database).in_atomic_block:
            # The caller needs an id now, perhaps to save it in this very transaction.
            [id] = block(self.app.queue(call.queue).send(BLOCKING, model.Mint(1)))
            results.set_fields(result, id=id)
            call.options = call.options._replace(id=id)
            transaction.on_commit(write, using=self._database)
        else:
            write()
        return result

    async def aenqueue(self, task: Any, args: Any, kwargs: Any) -> Any:
        if self._database:  # Only the database's thread can see whether a transaction is open.
            return await super().aenqueue(task, args, kwargs)
        result, call = self._prepare(task, args, kwargs)
        _mark_enqueued(result, (await call.aenqueue()).id)
        await signals.task_enqueued.asend(type(self), task_result=result)
        return result

    def _prepare(self, task: Any, args: Any, kwargs: Any) -> tuple[Any, Call[Any]]:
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

    async def _get_result(self, style: Style, result_id: str) -> Any:
        queue = await self.app.bus.find_queue(style, result_id) if ids.is_valid(result_id) else None
        job = (await queue.send(style, model.Get([result_id])))[0] if queue else None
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


def _mark_enqueued(result: Any, id: str) -> None:
    results.set_fields(result, id=id, enqueued_at=results.local(ids.time_of(id)))


def get_backend(alias: str) -> Backend:
    backend = tasks.task_backends[alias]
    if not isinstance(backend, Backend):
        raise ImproperlyConfigured(f"TASKS[{alias!r}]['BACKEND'] is not 'echomq.django.Backend'")
    return backend


def get_app(alias: str = "default") -> App:
    """The app behind an entry of TASKS: for native tasks, schedules, limits and middleware."""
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
        backend.registry.discover()
        backend.registry.check_named_tasks()
        app = backend.app
    db.connections.close_all()  # Those that imports opened: no job runs on this thread.
    return app
