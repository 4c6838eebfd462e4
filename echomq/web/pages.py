"""The dashboard's pages, and the actions that their forms post to.

A page reads a bounded amount, however many jobs there are. An action redirects back to its page.
"""

from __future__ import annotations

import re
from collections.abc import Callable
from typing import Any
from urllib.parse import parse_qsl

from starlette.exceptions import HTTPException
from starlette.responses import Response

from echomq import ids, inspection
from echomq.errors import InvalidInput
from echomq.inspection import QueueSummary
from echomq.inspection.listing import SCAN_JOBS
from echomq.model import State
from echomq.queue import Group, Queue, validation
from echomq.web import charts, flow_layout
from echomq.web.rendering import PageRequest

ROWS = 50
MAX_CARDS = 10
_OWN_PAGE = re.compile(r"/[a-z]+(/\w+)?", re.ASCII)


def _chosen(request: PageRequest) -> list[QueueSummary]:
    """The queue that the address names, or else all."""
    if "queue" in request.query:
        return [inspection.summary(request.queue())]
    return inspection.summaries(request.bus)


def _totals(queues: list[QueueSummary]) -> dict[State, int]:
    return {state: sum(queue.counts[state] for queue in queues) for state in State}


def _by_queue(
    request: PageRequest,
    template: str,
    size: Callable[[QueueSummary], int],
    read: Callable[[Queue, int], object],
    **values: Any,
) -> Response:
    """A card for each of the fullest queues. `read` is told how many of them share the page."""
    queues = _chosen(request)
    filled = sorted(filter(size, queues), key=size, reverse=True)
    shown = sorted(filled[:MAX_CARDS], key=lambda queue: queue.name)
    return request.render(
        template,
        cards=[(queue, read(request.bus.queue(queue.name), len(shown))) for queue in shown],
        left_out=len(filled) - len(shown),
        names=request.bus.queue_names(),
        totals=_totals(queues),
        **values,
    )


def overview(request: PageRequest) -> Response:
    span = request.query.get("span", "5m")
    if span not in charts.SPANS:
        raise InvalidInput(f"span must be one of {', '.join(charts.SPANS)}")
    queues = _chosen(request)
    return request.render(
        "queue" if "queue" in request.query else "overview",
        queues=queues,
        totals=_totals(queues),
        charts=charts.charts(request.bus, queues, charts.SPANS[span]) if queues else [],
        charted=min(len(queues), charts.MAX_QUEUES),
        spans=charts.SPANS,
        span=span,
    )


def jobs(request: PageRequest) -> Response:
    state, where = validation.state(request.query.get("state", "pending")), request.filter()

    def read(queue: Queue, cards: int) -> inspection.JobPage:
        cursor, limit, scan = request.number("cursor"), ROWS // cards, SCAN_JOBS // cards
        return inspection.jobs(queue, state, where, cursor=cursor, limit=limit, scan=scan)

    return _by_queue(request, "jobs", lambda q: q.counts[state], read, state=state, where=where)


def dead(request: PageRequest) -> Response:
    def read(queue: Queue, cards: int) -> inspection.DeadJobs:
        cursor = request.number("cursor")
        return inspection.dead_by_error(queue, cursor=cursor, scan=SCAN_JOBS // cards)

    return _by_queue(request, "dead", lambda queue: queue.counts[State.DEAD], read, rows=ROWS)


def groups(request: PageRequest) -> Response:
    offset = request.number("cursor") or 0
    names = [request.query["group"]] if "group" in request.query else []

    def read(queue: Queue, cards: int) -> list[inspection.GroupSummary]:
        return inspection.groups(queue, names, offset=offset, limit=ROWS // cards)

    # A group with no backlog is listed only by name, which is the way to resume an empty one.
    return _by_queue(
        request, "groups", lambda queue: queue.groups + len(names), read, offset=offset
    )


def schedules(request: PageRequest) -> Response:
    offset = request.number("cursor") or 0

    def read(queue: Queue, cards: int) -> list[inspection.ScheduleInfo]:
        return inspection.schedules(queue, offset=offset, limit=ROWS // cards)

    return _by_queue(request, "schedules", lambda queue: queue.schedules, read, offset=offset)


def workers(request: PageRequest) -> Response:
    queues = _chosen(request)
    found = inspection.workers(request.bus, [queue.name for queue in queues])
    return request.render("workers", workers=found, queues=queues, names=request.bus.queue_names())


def job(request: PageRequest) -> Response:
    id = request.path_params["id"]
    queue = inspection.find_job(request.bus, id, request.query.get("queue"))
    detail = queue and inspection.job_detail(queue, id)
    if not queue or not detail:
        raise HTTPException(404, f"There is no job {id}. It was removed, or is no longer kept.")
    flow = inspection.flow_graph(request.bus, queue.name, id) if detail.in_flow else None
    return request.render(
        "job", detail=detail, job=detail.job, flow=flow and flow_layout.lay_out(flow)
    )


def search(request: PageRequest) -> Response:
    return request.redirect(f"/jobs/{ids.validate(request.query.get('id', '').strip())}")


PAGES = {
    "/": overview,
    "/jobs": jobs,
    "/jobs/{id}": job,
    "/search": search,
    "/dead": dead,
    "/groups": groups,
    "/schedules": schedules,
    "/workers": workers,
}


def _back(request: PageRequest, did: str, count: int | None = None) -> Response:
    path, _, query = request.query.get("back", "").partition("?")
    path = path if _OWN_PAGE.fullmatch(path) else "/"
    return request.redirect(path, **{**dict(parse_qsl(query)), "did": did, "count": count})


def _queue_or_group(request: PageRequest) -> Queue | Group:
    queue = request.queue()
    return queue.group(request.query["group"]) if "group" in request.query else queue


def pause(request: PageRequest) -> Response:
    _queue_or_group(request).pause()
    return _back(request, "pause")


def resume(request: PageRequest) -> Response:
    _queue_or_group(request).resume()
    return _back(request, "resume")


def replay_many(request: PageRequest) -> Response:
    count = inspection.replay(request.queue(), request.filter())
    return _back(request, "replay" if count else "refuse", count)


def replay(request: PageRequest) -> Response:
    request.queue().replay(request.path_params["id"])
    return _back(request, "replay", 1)


def cancel(request: PageRequest) -> Response:
    queue, id = request.queue(), request.path_params["id"]
    did = "cancel" if queue.cancel(id) else "late"
    if id in request.query.get("back", "") and queue.get(id) is None:  # Its own page went with it.
        return request.redirect("/jobs", queue=queue.name, did=did)
    return _back(request, did)


def remove(request: PageRequest) -> Response:
    was_there = request.queue().remove(request.path_params["id"])
    return _back(request, "remove" if was_there else "late")


ACTIONS = {
    "/pause": pause,
    "/resume": resume,
    "/replay": replay_many,
    "/jobs/{id}/replay": replay,
    "/jobs/{id}/cancel": cancel,
    "/jobs/{id}/remove": remove,
}
