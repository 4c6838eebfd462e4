"""The HTTP API: enqueue a task, read a job, and follow its stream."""

from __future__ import annotations

import json
import re
from typing import Any
from urllib.parse import quote, urlencode

from starlette.concurrency import run_in_threadpool
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from echomq import inspection
from echomq.errors import InvalidInput, PartialEnqueue
from echomq.inspection import previews
from echomq.model import Admission, Receipt, State
from echomq.queue import Bus, validation
from echomq.styles import BLOCKING, block
from echomq.tasks.app import App
from echomq.web import access
from echomq.web.access import SecuredApp
from echomq.web.events import EventStream

_CODES = {
    400: "invalid",
    401: "unauthorized",
    403: "read_only",
    404: "not_found",
    405: "wrong_method",
    413: "too_large",
    429: "too_many_guesses",
    503: "not_written",
    504: "outcome_unknown",
}
AppSource = App | Bus | str


def app_of(target: AppSource) -> App:
    """Its `bus` is read for each request, so that it follows `App.use`."""
    return target if isinstance(target, App) else App(target)


class JobsAPI(SecuredApp):
    """Every request needs the `token`. Given an `App`, it takes only calls that fit its tasks."""

    def __init__(
        self, target: AppSource, *, token: str, read_only: bool = False, max_body: int = 1 << 20
    ) -> None:
        self._source = app_of(target)
        self._declared = target if isinstance(target, App) else None
        self._max_body = validation.whole("max_body", max_body, 1, validation.MAX_BODY)
        routes = [
            Route("/jobs", self._enqueue, methods=["POST"]),
            Route("/jobs/{id}", self._read),
            Route("/jobs/{id}/stream", self._stream),
        ]
        super().__init__(routes, [access.by_token(token), *[access.only_reading] * read_only])

    def problem(self, request: Request, status: int, message: str) -> Response:
        return _json({"error": {"code": _CODES.get(status, "failed"), "message": message}}, status)

    async def _enqueue(self, request: Request) -> Response:
        queue, (id, admission) = await run_in_threadpool(
            self._submit, await access.body_of(request, self._max_body)
        )
        status = 201 if admission is Admission.ENQUEUED else 200
        response = _json({"id": id, "queue": queue, "admission": admission}, status)
        root = quote(request.scope.get("root_path", ""))
        response.headers["Location"] = f"{root}/jobs/{id}?{urlencode({'queue': queue})}"
        return response

    def _submit(self, body: bytes) -> tuple[str, Receipt]:
        options = _object_in(body)
        task, args, kwargs = (options.pop(name, None) for name in ("task", "args", "kwargs"))
        job = inspection.JobBuilder(task, options, self._declared).make(args, kwargs)
        try:
            return job.queue, inspection.submit(self._source.bus, [job])[0]
        except PartialEnqueue as error:
            raise HTTPException(504 if error.unknown else 503, str(error.__cause__)) from None

    def _stream(self, request: Request) -> Response:
        bus, id = self._source.bus, request.path_params["id"]
        after = request.headers.get("last-event-id") or request.query_params.get("after") or "0"
        if not re.fullmatch(r"[0-9]{1,12}", after):
            raise InvalidInput("Last-Event-ID and after must be the position of a chunk")
        if not (queue := inspection.find_job(bus, id, request.query_params.get("queue"))):
            raise _no_job(id)
        return EventStream(bus, queue, id, int(after))

    def _read(self, request: Request) -> Response:
        id = request.path_params["id"]
        queue = inspection.find_job(self._source.bus, id, request.query_params.get("queue"))
        job = queue and queue.get(id)
        if not queue or not job:
            raise _no_job(id)
        job = block(queue.with_cause(BLOCKING, job))
        row, why = inspection.JobRow.of(queue.name, job), queue.why(id)
        shown = ("id", "queue", "task", "state", "created", "since", "group", "failures", "tags")
        view = {
            **{name: getattr(row, name) for name in shown},
            "attempts": row.attempts,
            "why": {"code": why.code, "text": why.text},
            "progress": previews.of_value(job.progress).data if job.progress else None,
            "error": None if job.state is State.COMPLETED else job.last_error,
            "result": inspection.result_of(job) if row.task else job.result or None,
        }
        return _json(inspection.to_json(view))


def _no_job(id: str) -> HTTPException:
    return HTTPException(404, f"there is no job {id}, or its outcome is no longer kept")


def _object_in(body: bytes) -> dict[str, Any]:
    try:
        value = json.loads(body)
    except RecursionError:
        raise InvalidInput("the body nests too deeply") from None
    except ValueError as error:
        raise InvalidInput(f"the body is not JSON: {error}") from None
    if not isinstance(value, dict) or "task" not in value:
        raise InvalidInput('the body must be a JSON object, as in {"task": "add", "args": [1, 2]}')
    return value


def _json(value: Any, status: int = 200) -> Response:
    # In ASCII, as users' text may hold half a surrogate pair, which UTF-8 cannot carry.
    return Response(json.dumps(value), status, media_type="application/json")
