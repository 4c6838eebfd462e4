"""Workers."""

from __future__ import annotations

from collections import Counter

from starlette.responses import Response

from echomq import inspection
from echomq.web.pages.common import ROWS, chosen
from echomq.web.rendering import PageRequest


def workers(request: PageRequest) -> Response:
    queues = chosen(request)
    found = inspection.workers(request.bus, [queue.name for queue in queues], lost=True)
    text, show = request.query.get("host", "").strip().lower(), request.query.get("show")
    found = [worker for worker in found if text in (worker.host + worker.id).lower()]
    counts = Counter(worker.status for worker in found)
    found = [worker for worker in found if show in (None, worker.status)]
    offset = request.number("cursor") or 0
    return request.render(
        "workers",
        workers=found[offset : offset + ROWS],
        total=len(found),
        offset=offset,
        rows=ROWS,
        counts=counts,
        show=show,
        queues=queues,
        names=request.bus.queue_names(),
    )


PAGES = {"/workers": workers}
