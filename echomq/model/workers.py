"""Workers' heartbeats, and the schedules and limits that their apps declare in them.

A version names one set of an app's declarations. Of the versions that the app's live workers run,
the one first seen most recently is in force, so an old worker cannot undo a deploy.

An item is one schedule or one limit. An app either owns an item that it declares, or waits for it
while a live app owns it with another value. Apps that own the same item agree on its value.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

from echomq.model.history import take_sample
from echomq.model.limits import Limit, Scope
from echomq.model.notices import set_handlers
from echomq.model.runs import note_worker
from echomq.model.schedules import drop_schedules, put_schedules
from echomq.model.state import (
    NO_LIMITS,
    SCHEDULE,
    DeadLimit,
    Declared,
    Draft,
    Handlers,
    LimiterState,
    Presence,
    Schedule,
)
from echomq.model.status import forget_loss
from echomq.model.task_counts import Timing, add_timings
from echomq.model.tuning import HANDLERS_FOR, MAX_APPS, MAX_VERSIONS

__all__ = ["Apps", "Heartbeat", "KnownApp", "KnownApps", "Listed"]


class Listed(NamedTuple):
    peers: list[str]  # The queues that this one has links to.
    revision: int  # Of the queue's apps.


class Heartbeat(NamedTuple):
    """Be listed for `ttl`, which is `LONGEST_LISTING` at most; 0 signs off.

    A worker finds its `app` among the queue's apps, as they were at `revision`. If they changed
    before it is listed, it may have chosen wrongly: nothing is written, and the reply is None.
    """

    worker: str
    ttl: int
    info: bytes = b""
    version: str = ""
    schedules: Sequence[Schedule] = ()
    limits: tuple[LimiterState, LimiterState] = NO_LIMITS
    app: str = ""
    identity: bytes = b""
    revision: int | None = None
    dead: DeadLimit = DeadLimit()
    handlers: Handlers = Handlers()
    timings: Sequence[Timing] = ()

    def apply(self, q: Draft) -> Listed | None:
        if not self.ttl:
            add_timings(q, self.timings)
            q.workers = q.workers.delete(self.worker)
            forget_loss(q, self.worker)
            q.timers = q.timers.drop("k" + self.worker)
            q.wake = True  # It may have been the only one that knew of the next deadline.
            return None
        is_first = self.worker not in q.workers or self.app not in q.apps
        if is_first and self.revision not in (None, q.revision):
            return None
        if is_first:
            forget_loss(q, self.worker)
        version = listed_version(self.app, self.version)
        presence = Presence(self.worker, q.now + self.ttl, version, self.info)
        q.workers = q.workers.set(self.worker, presence)
        q.timers = q.timers.put("k" + self.worker, presence.until)
        note_worker(q, self.worker)
        if self.version:
            digests = tuple((schedule.name, schedule.digest) for schedule in self.schedules)
            sent = Declared(
                self.app, self.identity, self.version, digests, self.limits, dead=self.dead
            )
            before = q.apps.get(self.app, Declared(self.app)).version
            _declare(q, sent, self.schedules, is_first)
            q.seen = q.seen.set(self.app, q.now)
            if q.apps[self.app].version == self.version and (is_first or self.version != before):
                recent = (id for id, seen in q.seen.items() if seen + HANDLERS_FOR > q.now)
                set_handlers(q, self.app, self.handlers, {id: q.apps[id].identity for id in recent})
        add_timings(q, self.timings)
        take_sample(q, q.totals)
        return Listed(sorted(q.peers), q.revision)


def listed_version(app: str, version: str) -> str:
    """As a worker's presence has it, so that no app takes another's workers for its own."""
    return f"{app}/{version}" if app else version


def _live_versions(q: Draft) -> set[str]:
    return {worker.version for worker in q.workers.values() if worker.is_live(q.now)}


def _live_apps(q: Draft) -> set[str]:
    return {version.rpartition("/")[0] for version in _live_versions(q)}


def _save(q: Draft, app: Declared) -> None:
    q.apps = q.apps.set(app.id, app)


def _declare(q: Draft, sent: Declared, schedules: Sequence[Schedule], is_first: bool) -> None:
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
            _drop_items(q, old, old.owned().keys() - app.items().keys())
    elif is_first:
        app = app._replace(identity=sent.identity)
    if sent.version == app.version and app.waiting:
        app = _take_items(q, old, app, schedules)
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


def _drop_items(q: Draft, old: Declared, items: set[str]) -> None:
    live = _live_apps(q)
    owned = {item for other in _others(q, old.id) for item in other.owned()}
    for item in sorted(items - owned):
        if item.startswith(SCHEDULE):
            schedule = q.schedules.get(item.removeprefix(SCHEDULE))
            if schedule and schedule.declared:  # Else it has been saved again at run time.
                drop_schedules(q, [schedule.name])
            continue
        # Handed over at once, so that the queue is never without the limit.
        successor = next(
            (a for a in _others(q, old.id) if a.id in live and item in a.waiting), None
        )
        _set_limit(q, item, successor.items()[item] if successor else None)
        if successor:
            _save(q, successor._replace(waiting=successor.waiting - {item}))


def _take_items(q: Draft, old: Declared, app: Declared, schedules: Sequence[Schedule]) -> Declared:
    """Put in force each item that `app` waits for, unless a live app owns another value."""
    live, wanted, before = _live_apps(q), app.items(), old.owned()
    others = [(other.id, other.owned()) for other in _others(q, app.id)]
    taken = set()
    for item in sorted(app.waiting):
        value = wanted[item]
        conflicting = [id for id, owned in others if owned.get(item, value) != value]
        if not live.isdisjoint(conflicting):
            continue
        taken.add(item)
        for id in conflicting:
            _save(q, q.apps[id]._replace(waiting=q.apps[id].waiting | {item}))
        # Only a limit that the code changed, so that a deploy leaves an operator's changes alone.
        is_same = before.get(item) == value or any(owned.get(item) == value for _, owned in others)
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
