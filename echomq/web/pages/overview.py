"""The overview, of all queues or of one."""

from __future__ import annotations

from starlette.responses import Response

from echomq.errors import InvalidInput
from echomq.web import charts
from echomq.web.pages.common import chosen, totals
from echomq.web.rendering import PageRequest


def overview(request: PageRequest) -> Response:
    span = request.query.get("span", "5m")
    if span not in charts.SPANS:
        raise InvalidInput(f"span must be one of {', '.join(charts.SPANS)}")
    queues = chosen(request)
    return request.render(
        "queue" if "queue" in request.query else "overview",
        queues=queues,
        totals=totals(queues),
        charts=charts.charts(request.bus, queues, charts.SPANS[span]) if queues else [],
        charted=min(len(queues), charts.MAX_QUEUES),
        spans=charts.SPANS,
        span=span,
    )


PAGES = {"/": overview}
