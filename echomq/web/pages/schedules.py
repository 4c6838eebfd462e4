"""Schedules: the list, one schedule's runs, and running, pausing and resuming one."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial

from starlette.exceptions import HTTPException
from starlette.responses import Response

from echomq import inspection
from echomq.inspection import NameKind, QueueSummary, ScheduleChange, ScheduleSummary
from echomq.queue import Queue, validation
from echomq.web.pages.names import named_cards
from echomq.web.rendering import PageRequest

_FAILING_ON_TOP = 5


def _first_tab(
    queue: Queue, summary: QueueSummary, offset: int, limit: int
) -> list[ScheduleSummary]:
    """A page from the next to tick on. The first has some failing ones before those."""
    page = inspection.schedules(queue, offset=offset, limit=limit)
    if offset or not summary.status.failing_schedules:
        return page
    names = inspection.find_names(queue, NameKind.FAILING_SCHEDULES, limit=_FAILING_ON_TOP).names
    return [*inspection.named_schedules(queue, names), *(s for s in page if s.name not in names)]


def schedules(request: PageRequest) -> Response:
    return named_cards(
        request,
        NameKind.SCHEDULES,
        "name",
        {NameKind.FAILING_SCHEDULES: "Failing", NameKind.PAUSED_SCHEDULES: "Paused"},
        lambda queue: queue.schedules,
        _first_tab,
        inspection.named_schedules,
    )


def schedule(request: PageRequest) -> Response:
    queue, name = request.queue(), validation.text("name", request.query.get("name", ""))
    if not (found := inspection.named_schedules(queue, [name])):
        raise HTTPException(404, f"The queue {queue.name} has no schedule named {name}.")
    runs = [(run, inspection.describe_run(found[0], run)) for run in found[0].runs]
    return request.render("schedule", schedule=found[0], runs=runs, queue=inspection.summary(queue))


def _change(change: Callable[[Queue, str], ScheduleChange], request: PageRequest) -> Response:
    result = change(request.queue(), request.query.get("name", ""))
    return request.done(result.text, changed=result.changed)


PAGES = {"/schedules": schedules, "/schedule": schedule}
ACTIONS: dict[str, Callable[[PageRequest], Response]] = {
    "/schedule/run": partial(_change, inspection.run_schedule),
    "/schedule/pause": partial(_change, inspection.pause_schedule),
    "/schedule/resume": partial(_change, inspection.resume_schedule),
}
