"""Workers."""

from __future__ import annotations

from starlette.responses import Response

from echomq import inspection
from echomq.web.pages.common import chosen
from echomq.web.rendering import PageRequest


def workers(request: PageRequest) -> Response:
    queues = chosen(request)
    found = inspection.workers(request.bus, [queue.name for queue in queues])
    return request.render("workers", workers=found, queues=queues, names=request.bus.queue_names())


PAGES = {"/workers": workers}
