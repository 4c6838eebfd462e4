"""What the pages share: which queues they show, and how many rows."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from starlette.responses import Response

from echomq import inspection
from echomq.inspection import QueueSummary, Setting
from echomq.model import State
from echomq.queue import Queue
from echomq.web.rendering import PageRequest

ROWS = 50
MAX_CARDS = 10


def chosen(request: PageRequest) -> list[QueueSummary]:
    """The queue that the address names, or else all."""
    if "queue" in request.query:
        return [inspection.summary(request.queue())]
    return inspection.summaries(request.bus)


def totals(queues: list[QueueSummary]) -> dict[State, int]:
    return {state: sum(queue.counts[state] for queue in queues) for state in State}


def edited(request: PageRequest, settings: Sequence[Setting]) -> dict[str, str]:
    """Only the fields of a form of limits that the user edited. An emptied one lifts its limit."""
    given = request.query
    return {
        setting.name: text or "none"
        for setting in settings
        if (text := given.get(setting.name, "").strip()) != given.get(f"was-{setting.name}", "")
    }


def by_queue(
    request: PageRequest,
    template: str,
    size: Callable[[QueueSummary], int],
    read: Callable[[Queue, int], object],
    **values: Any,
) -> Response:
    """A card for each of the fullest queues. `read` is told how many of them share the page."""
    queues = chosen(request)
    filled = sorted(filter(size, queues), key=size, reverse=True)
    shown = sorted(filled[:MAX_CARDS], key=lambda queue: queue.name)
    return request.render(
        template,
        cards=[(queue, read(request.bus.queue(queue.name), len(shown))) for queue in shown],
        left_out=len(filled) - len(shown),
        names=request.bus.queue_names(),
        **values,
    )
