"""Groups, and the pauses and limits of a queue or a group."""

from __future__ import annotations

from urllib.parse import quote

from starlette.responses import Response

from echomq import inspection
from echomq.errors import InvalidInput
from echomq.inspection import NameKind
from echomq.model import Scope
from echomq.queue import Group, Queue
from echomq.web.pages.common import edited
from echomq.web.pages.names import named_cards
from echomq.web.rendering import PageRequest
from echomq.wording import many

_SUBJECTS = {
    Scope.QUEUE: "",
    Scope.GROUP: "",
    Scope.GROUPS: "each group of ",
    Scope.DEAD: "the dead jobs of ",
}


def groups(request: PageRequest) -> Response:
    return named_cards(
        request,
        NameKind.GROUPS,
        "group",
        {NameKind.STOPPED_GROUPS: "Paused or held", NameKind.LIMITED_GROUPS: "With own limits"},
        lambda queue: queue.groups,
        lambda queue, _, offset, limit: inspection.groups(queue, offset=offset, limit=limit),
        inspection.groups,
    )


def _queue_or_group(request: PageRequest) -> Queue | Group:
    queue = request.queue()
    return queue.group(request.query["group"]) if "group" in request.query else queue


def _named(request: PageRequest) -> str:
    queue, group = request.query["queue"], request.query.get("group")
    return f"the group {group} on {queue}" if group else f"the queue {queue}"


def pause(request: PageRequest) -> Response:
    _queue_or_group(request).pause()
    return request.done(f"Paused {_named(request)}. Running jobs go on, and no more start.")


def resume(request: PageRequest) -> Response:
    _queue_or_group(request).resume()
    return request.done(f"Resumed {_named(request)}.")


def pause_by_name(request: PageRequest) -> Response:
    """An empty name must not pause the whole queue."""
    if "group" not in request.query:
        raise InvalidInput("give the exact name of the group to pause")
    queue = request.queue()
    _queue_or_group(request).pause()
    [group] = inspection.groups(queue, [request.query["group"]])
    notice = f"Paused {_named(request)}, which has {many(group.pending, 'pending job')}."
    return request.done(notice, to=f"/groups?queue={quote(queue.name)}&show=stopped")


def limits(request: PageRequest) -> Response:
    queue, group = request.queue(), request.query.get("group")
    scopes = inspection.settings(queue, group)
    return request.render("limits", queue=inspection.summary(queue), group=group, scopes=scopes)


def change_limits(request: PageRequest) -> Response:
    queue, group, given = request.queue(), request.query.get("group"), request.query
    if given.get("scope") not in _SUBJECTS or (given["scope"] == Scope.GROUP) != bool(group):
        raise InvalidInput("scope is queue, groups or dead, or else group with a group's name")
    scope = Scope(given["scope"])
    if not (texts := edited(request, inspection.SETTINGS[scope])):
        return request.done("No limit was changed.", changed=False)
    inspection.change_settings(queue, {scope: texts}, group)
    values = [v for v in inspection.settings(queue, group)[scope] if v.setting.name in texts]
    changes = ", ".join(f"{v.setting.name} is {v.text or 'lifted'}" for v in values)
    return request.done(f"For {_SUBJECTS[scope]}{_named(request)}, {changes}.")


PAGES = {"/groups": groups, "/limits": limits}
ACTIONS = {
    "/pause": pause,
    "/resume": resume,
    "/groups/pause": pause_by_name,
    "/limits/change": change_limits,
}
