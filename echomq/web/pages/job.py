"""One job's page, and the actions on one job."""

from __future__ import annotations

from starlette.exceptions import HTTPException
from starlette.responses import Response

from echomq import inspection
from echomq.web import flow_layout
from echomq.web.rendering import PageRequest

_LATE = "Nothing changed: the job had already finished or gone."


def job(request: PageRequest) -> Response:
    id = request.path_params["id"]
    queue = inspection.find_job(request.bus, id, request.query.get("queue"))
    detail = queue and inspection.job_detail(queue, id)
    if not queue or not detail:
        raise HTTPException(404, f"There is no job {id}. It was removed, or is no longer kept.")
    flow = inspection.flow_graph(request.bus, queue.name, id) if detail.in_flow else None
    return request.render(
        "job", detail=detail, job=detail.job, flow=flow and flow_layout.lay_out(flow)
    )


def replay(request: PageRequest) -> Response:
    request.queue().replay(request.path_params["id"])
    return request.done("Replayed 1 job.")


def cancel(request: PageRequest) -> Response:
    queue, id = request.queue(), request.path_params["id"]
    if not queue.cancel(id):
        return request.done(_LATE, changed=False)
    return request.done(
        "Cancelled. A job that is running has been asked to stop.",
        to=None if queue.get(id) else "/jobs",
    )


def remove(request: PageRequest) -> Response:
    was_there = request.queue().remove(request.path_params["id"])
    return request.done("Removed the job." if was_there else _LATE, changed=was_there)


PAGES = {"/jobs/{id}": job}
ACTIONS = {"/jobs/{id}/replay": replay, "/jobs/{id}/cancel": cancel, "/jobs/{id}/remove": remove}
