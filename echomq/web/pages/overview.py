"""The overview, of all queues or of one."""

from __future__ import annotations

from starlette.responses import Response

from echomq import inspection
from echomq.web import charts
from echomq.web.pages.common import chosen, totals
from echomq.web.rendering import PageRequest


def overview(request: PageRequest) -> Response:
    span, queues = charts.span_of(request), chosen(request)
    served = {queue.name: queue.recent for queue in queues if queue.recent}
    history = inspection.total_history([*map(request.bus.queue, served)], *charts.SPANS[span])
    recent = inspection.Rates.total([*served.values()]) if served else None
    return request.render(
        "queue" if "queue" in request.query else "overview",
        queues=queues,
        totals=totals(queues),
        charts=[charts.chart(measure, history, recent) for measure in charts.QUEUE_MEASURES],
        spans=charts.SPANS,
        span=span,
    )


PAGES = {"/": overview}
