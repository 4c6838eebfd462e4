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
    is_for_all = "queue" not in request.query
    with_workers = [queue.name for queue in queues if queue.workers]
    return request.render(
        "overview" if is_for_all else "queue",
        queues=queues,
        outboxes=inspection.outboxes(request.bus, with_workers)
        if is_for_all and with_workers
        else [],
        totals=totals(queues),
        charts=[charts.chart(measure, history, recent) for measure in charts.QUEUE_MEASURES],
        spans=charts.SPANS,
        span=span,
    )


PAGES = {"/": overview}
