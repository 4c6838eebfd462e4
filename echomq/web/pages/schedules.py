"""Schedules."""

from __future__ import annotations

from starlette.responses import Response

from echomq import inspection
from echomq.queue import Queue
from echomq.web.pages.common import ROWS, by_queue
from echomq.web.rendering import PageRequest


def schedules(request: PageRequest) -> Response:
    offset = request.number("cursor") or 0

    def read(queue: Queue, cards: int) -> list[inspection.ScheduleInfo]:
        return inspection.schedules(queue, offset=offset, limit=ROWS // cards)

    return by_queue(request, "schedules", lambda queue: queue.schedules, read, offset=offset)


PAGES = {"/schedules": schedules}
