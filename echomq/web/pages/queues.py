"""Groups, and changes to a queue or a group."""

from __future__ import annotations

from starlette.responses import Response

from echomq import inspection
from echomq.queue import Group, Queue
from echomq.web.pages.common import ROWS, by_queue
from echomq.web.rendering import PageRequest


def groups(request: PageRequest) -> Response:
    offset = request.number("cursor") or 0
    names = [request.query["group"]] if "group" in request.query else []

    def read(queue: Queue, cards: int) -> list[inspection.GroupSummary]:
        return inspection.groups(queue, names, offset=offset, limit=ROWS // cards)

    # A group with no backlog is listed only by name, which is the way to resume an empty one.
    return by_queue(request, "groups", lambda queue: queue.groups + len(names), read, offset=offset)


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


PAGES = {"/groups": groups}
ACTIONS = {"/pause": pause, "/resume": resume}
