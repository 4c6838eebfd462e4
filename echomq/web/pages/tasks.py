"""Every task's figures, and one task's charts."""

from __future__ import annotations

from starlette.exceptions import HTTPException
from starlette.responses import Response

from echomq import inspection
from echomq.web import charts
from echomq.web.pages.common import ROWS
from echomq.web.rendering import PageRequest


def tasks(request: PageRequest) -> Response:
    span, names, name = (
        charts.span_of(request),
        request.bus.queue_names(),
        request.query.get("task"),
    )
    queues = [request.queue()] if "queue" in request.query else [*map(request.bus.queue, names)]
    if name:
        if not (found := inspection.tasks(queues, span, name=name)):
            raise HTTPException(404, f"No task named {name} has run here.")
        [task] = found
        drawn = [charts.chart(each, task.history, task.recent) for each in charts.TASK_MEASURES]
        return request.render("task", task=task, charts=drawn, spans=charts.SPANS, span=span)
    offset, sort = request.number("cursor") or 0, request.query.get("sort", "change")
    page = slice(offset, offset + ROWS)
    found = inspection.tasks(queues, span, sort=sort, histories=page)
    return request.render(
        "tasks",
        tasks=found[page],
        count=len(found),
        offset=offset,
        sort=sort,
        names=names,
        sparkline=charts.sparkline,
        measures=charts.TASK_MEASURES,
        spans=charts.SPANS,
        span=span,
    )


PAGES = {"/tasks": tasks}
