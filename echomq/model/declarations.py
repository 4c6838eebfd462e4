"""The schedules and limits that code declares, which belong to the app that declared them.

An edition names one version of what an app declares. Of the editions that the app's live workers
run, the one first seen most recently is in force, so an old worker cannot undo a deploy.

An item is one schedule or one limit. An app either holds an item that it declares, or waits for
it while a live app holds it with another value. Apps that hold the same item agree on its value.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

from echomq.model.limits import Limit, Scope
from echomq.model.schedules import drop_schedules, put_schedules
from echomq.model.state import SCHEDULE, Declared, Draft, Schedule

MAX_VERSIONS = 32
MAX_APPS = 32


def listed_version(app: str, version: str) -> str:
    """As a worker's presence has it, so that no app takes another's workers for its own."""
    return f"{app}/{version}" if app else version


def _live_versions(q: Draft) -> set[str]:
    return {worker.version for worker in q.workers.values() if worker.until > q.now}


def _live_apps(q: Draft) -> set[str]:
    return {version.rpartition("/")[0] for version in _live_versions(q)}


def _save(q: Draft, app: Declared) -> None:
    q.apps = q.apps.set(app.id, app)


def declare(q: Draft, sent: Declared, schedules: Sequence[Schedule], is_first: bool) -> None:
    """Take in what a worker's code declares. `is_first` says that the worker has just come."""
    if sent.id not in q.apps:
        _make_room(q)
    old = app = q.apps.get(sent.id, Declared(sent.id))
    if sent.version != app.version:
        if sent.version not in app.versions:
            app = app._replace(versions=(*app.versions, sent.version)[-MAX_VERSIONS:])
        newer = app.versions[app.versions.index(sent.version) + 1 :]
        if _live_versions(q).isdisjoint(listed_version(app.id, version) for version in newer):
            app = sent._replace(versions=app.versions, waiting=frozenset(sent.items()))
            _give_up(q, old, old.held().keys() - app.items().keys())
    elif is_first:
        app = app._replace(identity=sent.identity)
    if sent.version == app.version and app.waiting:
        app = _take(q, old, app, schedules)
    if app != old:  # Other apps change only when this one does.
        _save(q, app)
        q.revision = max(q.now, q.revision + 1)  # Not a count, which would repeat after data loss.


def _make_room(q: Draft) -> None:
    """Forget an app that has no worker: one that declares nothing, else the longest gone."""
    live = _live_apps(q)
    idle = [app for app in q.apps.values() if app.id and app.id not in live]
    if idle and len(q.apps) - ("" in q.apps) >= MAX_APPS:
        app = min(idle, key=lambda app: (bool(app.items()), q.seen[app.id], app.id))
        q.apps, q.seen = q.apps.delete(app.id), q.seen.delete(app.id)


def _others(q: Draft, id: str) -> list[Declared]:
    return [q.apps[other] for other in sorted(q.apps) if other != id]


def _set_limit(q: Draft, item: str, value: Any) -> None:
    scope, field = item.split()
    Limit(Scope(scope), {field: value}).apply(q)


def _give_up(q: Draft, old: Declared, items: set[str]) -> None:
    live = _live_apps(q)
    held = {item for other in _others(q, old.id) for item in other.held()}
    for item in sorted(items - held):
        if item.startswith(SCHEDULE):
            schedule = q.schedules.get(item.removeprefix(SCHEDULE))
            if schedule and schedule.declared:  # Else it has been saved again at run time.
                drop_schedules(q, [schedule.name])
            continue
        # Handed over at once, so that the queue is never without the limit.
        heir = next((a for a in _others(q, old.id) if a.id in live and item in a.waiting), None)
        _set_limit(q, item, heir.items()[item] if heir else None)
        if heir:
            _save(q, heir._replace(waiting=heir.waiting - {item}))


def _take(q: Draft, old: Declared, app: Declared, schedules: Sequence[Schedule]) -> Declared:
    """Put in force each item that `app` waits for, unless a live app holds another value."""
    live, wanted, before = _live_apps(q), app.items(), old.held()
    others = [(other.id, other.held()) for other in _others(q, app.id)]
    taken = set()
    for item in sorted(app.waiting):
        value = wanted[item]
        rivals = [id for id, held in others if held.get(item, value) != value]
        if not live.isdisjoint(rivals):
            continue
        taken.add(item)
        for id in rivals:
            _save(q, q.apps[id]._replace(waiting=q.apps[id].waiting | {item}))
        # Only a limit that the code changed, so that a deploy leaves an operator's changes alone.
        is_same = before.get(item) == value or any(held.get(item) == value for _, held in others)
        if not item.startswith(SCHEDULE) and not is_same:
            _set_limit(q, item, value)
    put_schedules(q, [s for s in schedules if SCHEDULE + s.name in taken], declared=True)
    return app._replace(waiting=app.waiting - taken)


class KnownApp(NamedTuple):
    declared: Declared
    is_live: bool
    seen: int  # Its last heartbeat; 0 if only workers of 0.1.0 have run it.


class KnownApps(NamedTuple):
    now: int
    revision: int  # It changes whenever a declaration does.
    apps: list[KnownApp]


class Apps(NamedTuple):
    """Read the apps whose workers have served the queue, in the order of their ids."""

    def apply(self, q: Draft) -> KnownApps:
        live = _live_apps(q)
        apps = [KnownApp(q.apps[id], id in live, q.seen[id]) for id in sorted(q.apps)]
        return KnownApps(q.now, q.revision, apps)
