"""What the pages of groups and of schedules share: tabs, a search, and a card for each queue."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from starlette.responses import Response

from echomq import inspection
from echomq.errors import InvalidInput
from echomq.inspection import NameKind, Names, QueueSummary
from echomq.queue import Queue
from echomq.web.pages.common import MAX_CARDS, ROWS, chosen
from echomq.web.rendering import PageRequest

# Steps of searching, for all queues together. A tab that has no index yet reads more than names.
_NAME_STEPS, _TAB_STEPS = 60, 10


def named_cards(
    request: PageRequest,
    kind: NameKind,
    field: str,
    tabs: dict[NameKind, str],
    size: Callable[[QueueSummary], int],
    first: Callable[[Queue, QueueSummary, int, int], Sequence[Any]],
    named: Callable[[Queue, list[str]], Sequence[Any]],
) -> Response:
    """`first` reads the first tab, by offset and limit, and `named` what a search or a tab found.

    `field` is that of the search box. The template is named for `kind`.
    """
    text, show = request.query.get(field, ""), request.query.get("show")
    if show is not None and show not in tabs:
        raise InvalidInput(f"show is one of {', '.join(tabs)}")
    wanted = kind if text else NameKind(show) if show else None
    queues, offset = chosen(request), request.number("cursor") or 0
    found, steps = {}, _NAME_STEPS if text else _TAB_STEPS
    for done, queue in enumerate(sorted(queues, key=size)):  # So that the large get what is left.
        if wanted is None:
            found[queue.name] = Names([], size(queue))
            continue
        found[queue.name] = names = inspection.find_names(
            request.bus.queue(queue.name),
            wanted,
            text,
            offset=offset,
            limit=ROWS,
            start=request.query.get("start", ""),
            steps=max(steps // (len(queues) - done), 1),
        )
        steps -= names.steps
    filled = [queue for queue in queues if found[queue.name].count or found[queue.name].resume]
    filled.sort(key=lambda queue: found[queue.name].count, reverse=True)
    shown = sorted(filled[:MAX_CARDS], key=lambda queue: queue.name)

    rows = ROWS // max(len(shown), 1)

    def read(summary: QueueSummary) -> Sequence[Any]:
        queue = request.bus.queue(summary.name)
        if wanted is None:
            return first(queue, summary, offset, rows)
        names = found[queue.name].names[:rows]
        return named(queue, names) if names else []

    return request.render(
        kind,
        cards=[(queue, read(queue)) for queue in shown],
        found=found,
        rows=rows,
        left_out=len(filled) - len(shown),
        names=request.bus.queue_names(),
        offset=offset,
        field=field,
        text=text,
        show=None if text else show,
        tabs=[
            (tab, label, sum(inspection.count_of(tab, queue.status) for queue in queues))
            for tab, label in tabs.items()
        ],
    )
