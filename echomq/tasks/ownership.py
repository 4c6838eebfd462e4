"""Which of a queue's apps a worker runs, and where those apps disagree."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, NamedTuple

from echomq import model
from echomq.model.job import SECOND
from echomq.model.state import SCHEDULE
from echomq.queue import Queue
from echomq.tasks.envelope import task_name
from echomq.tasks.identity import Identity, describe_module, module_of, short_hash
from echomq.tasks.schedules import Spec
from echomq.tasks.task import tasks_named

if TYPE_CHECKING:
    from echomq.tasks.app import App

GONE_AFTER = 300 * SECOND  # Longer than a restart or a deploy leaves an app with no worker.
_PAGE = 16  # Schedules: each may take 64 KiB.


def find_app(app: App, queue: Queue, known: model.KnownApps) -> tuple[str, Identity]:
    """The id that the app has on a queue, or a new one; and the identity to store there."""
    mine = Identity.of(app)
    records = [found.declared for found in known.apps]
    others = {r.id: Identity.unpack(r.identity) for r in records if r.identity}
    likeness = {}
    for id, other in others.items():
        if mine.name and mine.name == other.name:
            return id, mine
        # A name may have been added by a deploy, or be taken away by its rollback.
        if not other.name or (not mine.name and id != short_hash(other.name)):
            likeness[id] = mine.likeness(other)
    if any(likeness.values()):
        id = max(likeness, key=likeness.__getitem__)
        return id, mine._replace(name=mine.name or others[id].name)
    if any(not record.identity and _was_declared_by(app, queue, record) for record in records):
        return "", mine
    return short_hash(mine.name or f"{mine} {known.revision}"), mine


def _was_declared_by(app: App, queue: Queue, record: model.Declared) -> bool:
    """0.1.0 stored no identity, so only the declarations themselves can tell."""
    version, _, limits = app.version(queue.name)
    if not record.schedules:
        return not record.items().keys().isdisjoint(model.Declared("", limits=limits).items())
    stored = stored_schedules(queue, [name for name, _ in record.schedules])
    names = {task_name(Spec.of(s).payload) or "" for s in stored if s.declared}
    found = [
        [app.tasks[n]] if n in app.tasks else tasks_named(app.tasks, n, queue.name) for n in names
    ]
    if version == record.version or (found and all(found)):
        return True
    # Knowing only some of them counts if one is the app's own, and not a library's.
    origins = {m: describe_module(app, m)[1] for m in {*map(module_of, app.tasks.values())}}
    return any(origins[module_of(t)] == max(origins.values()) for tasks in found for t in tasks)


def tasks_of_others(known: model.KnownApps, id: str) -> set[str]:
    """The hashes of the tasks that live workers of the queue's other apps run."""
    others = [app.declared for app in known.apps if app.is_live and app.declared.id != id]
    return {t for app in others if app.identity for t in Identity.unpack(app.identity).tasks()}


def stored_schedules(queue: Queue, names: Sequence[str]) -> Iterator[model.Schedule]:
    """Those of the named schedules that exist."""
    for start in range(0, len(names), _PAGE):
        command = model.Schedules(names=names[start : start + _PAGE])
        yield from queue.backend.run(queue.name, command, fail_fast=True)[1]


def is_gone(app: model.KnownApp, now: int) -> bool:
    return not app.is_live and now - app.seen >= GONE_AFTER


def describe_app(app: model.Declared) -> str:
    if not app.identity:
        return "an app on EchoMQ 0.1.0"
    identity = Identity.unpack(app.identity)
    if identity.name:
        return f"the app {identity.name!r}"
    return f"the app in {identity.module}" + f" ({app.id})" * bool(app.id)


def describe_item(item: str) -> str:
    if item.startswith(SCHEDULE):
        return f"the schedule {item.removeprefix(SCHEDULE)!r}"
    scope, field = item.split()
    return f"the {field} limit" + " of each group" * (scope == model.Scope.GROUPS)


class Conflict(NamedTuple):
    item: str
    apps: tuple[str, ...]  # Their ids.
    text: str


def conflicts(known: model.KnownApps) -> Iterator[Conflict]:
    """The schedules and limits that apps declare differently, but for apps that are gone."""
    declarers: dict[str, list[tuple[model.Declared, object]]] = {}
    for app in known.apps:
        if not is_gone(app, known.now):
            for item, value in app.declared.items().items():
                declarers.setdefault(item, []).append((app.declared, value))
    for item, found in declarers.items():
        if len({value for _, value in found}) > 1:
            names = " and ".join(describe_app(app) for app, _ in found)
            text = f"{describe_item(item)} is declared differently by {names}"
            if holder := next((app for app, _ in found if item not in app.waiting), None):
                text += f"; that of {describe_app(holder)} is in force"
            yield Conflict(item, tuple(app.id for app, _ in found), text)
