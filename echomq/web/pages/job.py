"""One job's page, and the actions on one job."""

from __future__ import annotations

from starlette.exceptions import HTTPException
from starlette.responses import Response

from echomq import inspection
from echomq.inspection import Change
from echomq.inspection.flows import PAGE
from echomq.model import State
from echomq.queue import validation
from echomq.tasks.app import App
from echomq.web import flow_layout, timeline_layout
from echomq.web.rendering import PageRequest

_LAST_LOGS = 200
_DRAWN, _DRAWN_OF_MANY = 60, 9  # How many jobs the graph has, if the flow fits and if it does not.


def job(request: PageRequest) -> Response:
    bus, id = request.bus, request.path_params["id"]
    queue = inspection.find_job(bus, id, request.query.get("queue"))
    last_logs = None if "whole_log" in request.query else _LAST_LOGS
    offset = request.number("cursor") or 0
    status = inspection.flow_status(bus, queue.name, id, offset=offset) if queue else None
    cause = status.cause if status else None
    detail = queue and inspection.job_detail(queue, id, last_logs=last_logs, cause=cause)
    if not queue or not detail:
        if not (home := bus.queue_of(id)) or request.query.get("queue", home.name) != home.name:
            gone = "If there was, it has ended and is not kept, or it was removed."
            raise HTTPException(404, f"There is no job {id}. {gone}")
        return request.render("job_gone", 404, id=id, queue=home.name)
    flow = None
    if detail.in_flow:
        is_large = max(status.total if status else 0, detail.job.dependants) >= _DRAWN
        limit, first = _DRAWN_OF_MANY if is_large else _DRAWN, status.paths if status else ()
        flow = flow_layout.lay_out(inspection.flow_graph(bus, queue.name, id, limit, first))
    timeline = timeline_layout.lay_out(detail)
    return request.render(
        "job",
        detail=detail,
        job=detail.job,
        flow=flow,
        dependencies=status,
        timeline=timeline,
        page_size=PAGE,
    )


def _seen(request: PageRequest) -> State | None:
    return validation.state(request.query["seen"]) if "seen" in request.query else None


def _report(request: PageRequest, change: Change, to: str | None = None) -> Response:
    text = f"{request.path_params['id']} {change.text}."
    return request.done(
        text if change.changed else f"Nothing changed: {text}", changed=change.changed, to=to
    )


def replay(request: PageRequest) -> Response:
    id, token = request.path_params["id"], request.number("token")
    return _report(request, inspection.replay_job(request.queue(), id, token))


def cancel(request: PageRequest) -> Response:
    queue, id = request.queue(), request.path_params["id"]
    change = inspection.cancel_job(queue, id, _seen(request))
    has_no_page = id in request.query.get("back", "") and not queue.get(id)
    return _report(request, change, f"/jobs?queue={queue.name}" if has_no_page else None)


def remove(request: PageRequest) -> Response:
    queue, seen = request.queue(), _seen(request)
    change = inspection.remove_job(queue, request.path_params["id"], seen)
    its_list = f"/jobs?queue={queue.name}&state={seen or ''}"
    return _report(request, change, its_list if change.changed else None)


def run_now(request: PageRequest) -> Response:
    id, token = request.path_params["id"], request.number("token")
    return _report(request, inspection.run_job_now(request.queue(), id, token))


def signal(request: PageRequest) -> Response:
    id, name = request.path_params["id"], request.query.get("name", "")
    value = inspection.parse_json("the value", request.query.get("value", "").strip() or "null")
    change = inspection.signal_job(App(request.bus), request.queue(), id, name, value)
    return _report(request, change)


PAGES = {"/jobs/{id}": job}
ACTIONS = {
    "/jobs/{id}/replay": replay,
    "/jobs/{id}/cancel": cancel,
    "/jobs/{id}/remove": remove,
    "/jobs/{id}/run": run_now,
    "/jobs/{id}/signal": signal,
}
