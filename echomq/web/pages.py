"""The dashboard's pages. Each reads a bounded amount, however many jobs there are."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from starlette.exceptions import HTTPException
from starlette.responses import Response

from echomq import ids, inspection
from echomq.errors import InvalidInput
from echomq.inspection import QueueSummary
from echomq.inspection.scanning import SCAN_JOBS
from echomq.model import State
from echomq.queue import Queue, validation
from echomq.web import charts, drawing
from echomq.web.visit import Visit

ROWS = 50
MAX_CARDS = 10


def _chosen(visit: Visit) -> list[QueueSummary]:
    """The queue that the address names, or else all."""
    if "queue" in visit.query:
        return [inspection.summary(visit.queue())]
    return inspection.summaries(visit.bus)


def _totals(queues: list[QueueSummary]) -> dict[State, int]:
    return {state: sum(queue.counts[state] for queue in queues) for state in State}


def _by_queue(
    visit: Visit,
    template: str,
    size: Callable[[QueueSummary], int],
    read: Callable[[Queue, int], object],
    **values: Any,
) -> Response:
    """A card for each of the fullest queues. `read` is told how many of them share the page."""
    queues = _chosen(visit)
    filled = sorted(filter(size, queues), key=size, reverse=True)
    shown = sorted(filled[:MAX_CARDS], key=lambda queue: queue.name)
    return visit.render(
        template,
        cards=[(queue, read(visit.bus.queue(queue.name), len(shown))) for queue in shown],
        left_out=len(filled) - len(shown),
        names=visit.bus.queue_names(),
        totals=_totals(queues),
        **values,
    )


def overview(visit: Visit) -> Response:
    span = visit.query.get("span", "5m")
    if span not in charts.SPANS:
        raise InvalidInput(f"span must be one of {', '.join(charts.SPANS)}")
    queues = _chosen(visit)
    return visit.render(
        "queue" if "queue" in visit.query else "overview",
        queues=queues,
        totals=_totals(queues),
        charts=charts.charts(visit.bus, queues, charts.SPANS[span]) if queues else [],
        charted=min(len(queues), charts.MAX_QUEUES),
        spans=charts.SPANS,
        span=span,
    )


def jobs(visit: Visit) -> Response:
    state, where = validation.state(visit.query.get("state", "pending")), visit.filter()

    def read(queue: Queue, cards: int) -> inspection.JobPage:
        cursor, limit, scan = visit.number("cursor"), ROWS // cards, SCAN_JOBS // cards
        return inspection.jobs(queue, state, where, cursor=cursor, limit=limit, scan=scan)

    return _by_queue(visit, "jobs", lambda q: q.counts[state], read, state=state, where=where)


def dead(visit: Visit) -> Response:
    def read(queue: Queue, cards: int) -> inspection.Deaths:
        cursor = visit.number("cursor")
        return inspection.dead_by_error(queue, cursor=cursor, scan=SCAN_JOBS // cards)

    return _by_queue(visit, "dead", lambda queue: queue.counts[State.DEAD], read, rows=ROWS)


def groups(visit: Visit) -> Response:
    offset = visit.number("cursor") or 0
    names = [visit.query["group"]] if "group" in visit.query else []

    def read(queue: Queue, cards: int) -> list[inspection.GroupSummary]:
        return inspection.groups(queue, names, offset=offset, limit=ROWS // cards)

    # A group with no backlog is listed only by name, which is the way to resume an empty one.
    return _by_queue(visit, "groups", lambda queue: queue.groups + len(names), read, offset=offset)


def schedules(visit: Visit) -> Response:
    offset = visit.number("cursor") or 0

    def read(queue: Queue, cards: int) -> list[inspection.ScheduleInfo]:
        return inspection.schedules(queue, offset=offset, limit=ROWS // cards)

    return _by_queue(visit, "schedules", lambda queue: queue.schedules, read, offset=offset)


def workers(visit: Visit) -> Response:
    queues = _chosen(visit)
    staff = inspection.workers(visit.bus, [queue.name for queue in queues])
    return visit.render("workers", workers=staff, queues=queues, names=visit.bus.queue_names())


def job(visit: Visit) -> Response:
    id = visit.request.path_params["id"]
    queue = inspection.find_job(visit.bus, id, visit.query.get("queue"))
    detail = queue and inspection.job_detail(queue, id)
    if not queue or not detail:
        raise HTTPException(404, f"There is no job {id}. It was removed, or is no longer kept.")
    flow = inspection.flow_graph(visit.bus, queue.name, id) if detail.in_flow else None
    return visit.render("job", detail=detail, job=detail.job, flow=flow and drawing.draw(flow))


def search(visit: Visit) -> Response:
    return visit.redirect(f"/jobs/{ids.validate(visit.query.get('id', '').strip())}")


ROUTES = {
    "/": overview,
    "/jobs": jobs,
    "/jobs/{id}": job,
    "/search": search,
    "/dead": dead,
    "/groups": groups,
    "/schedules": schedules,
    "/workers": workers,
}
