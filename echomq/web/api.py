"""The HTTP API: enqueue tasks, and read, wait for, follow, cancel or signal a job."""

from __future__ import annotations

import contextlib
import json
import re
import time
from typing import Any
from urllib.parse import quote, urlencode

from starlette.concurrency import run_in_threadpool
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from echomq import ids, inspection
from echomq.errors import InvalidInput, PartialEnqueue, QueueFull, ResultExpired, ResultTimeout
from echomq.inspection import previews
from echomq.model import Admission, Receipt, State
from echomq.queue import Bus, Queue, validation
from echomq.styles import ASYNCIO, BLOCKING, block
from echomq.tasks.app import App
from echomq.web import access, batches
from echomq.web.access import SecuredApp
from echomq.web.events import EventStream, while_connected

MAX_WAIT = 60  # Seconds. Proxies close a connection that is silent for much longer.
RETRY_AFTER = 1  # Seconds, for a full queue.
_CODES = {
    400: "invalid",
    401: "unauthorized",
    403: "read_only",
    404: "not_found",
    405: "wrong_method",
    409: "conflict",
    413: "too_large",
    429: "too_many_guesses",
    502: "partly_written",
    503: "not_written",
    504: "outcome_unknown",
}
AppSource = App | Bus | str


def app_of(target: AppSource) -> App:
    """Its `bus` is read for each request, so that it follows `App.use`."""
    return target if isinstance(target, App) else App(target)


class JobsAPI(SecuredApp):
    """The HTTP API as an ASGI app, so that other languages can enqueue and follow jobs.

    Args:
        target: An `App`, a `Bus` or a server URL. With an app, it accepts only calls that fit the
            app's tasks.
        token: The bearer token that every request must have.
        read_only: Refuse every change.
        max_body: The largest request body, in bytes.
    """

    def __init__(
        self, target: AppSource, *, token: str, read_only: bool = False, max_body: int = 1 << 20
    ) -> None:
        self._source = app_of(target)
        self._declared = target if isinstance(target, App) else None
        self._max_body = validation.whole("max_body", max_body, 1, validation.MAX_BODY)
        routes = [
            Route("/jobs", self._enqueue, methods=["POST"]),
            Route("/jobs/batch", self._enqueue_batch, methods=["POST"]),
            Route("/jobs/{id}", self._read),
            Route("/jobs/{id}/cancel", self._cancel, methods=["POST"]),
            Route("/jobs/{id}/signal", self._signal, methods=["POST"]),
            Route("/jobs/{id}/stream", self._stream),
        ]
        super().__init__(routes, [access.by_token(token), *[access.only_reading] * read_only])

    def problem(self, request: Request, status: int, message: str) -> Response:
        return _json(_error(status, message), status)

    async def failed(self, request: Request, error: Exception) -> Response:
        if isinstance(error, QueueFull):
            return _queue_full(error)
        return await super().failed(request, error)

    async def _enqueue(self, request: Request) -> Response:
        body = await access.body_of(request, self._max_body)
        queue, (id, admission) = await run_in_threadpool(self._submit, body)
        status = 201 if admission is Admission.ENQUEUED else 200
        response = _json({"id": id, "queue": queue, "admission": admission}, status)
        root = quote(request.scope.get("root_path", ""))
        response.headers["Location"] = f"{root}/jobs/{id}?{urlencode({'queue': queue})}"
        return response

    def _submit(self, body: bytes) -> tuple[str, Receipt]:
        job = batches.JobReader(self._declared).read(_parsed(body), "the body")
        try:
            return job.queue, inspection.submit(self._source.bus, [job])[0]
        except PartialEnqueue as error:
            if isinstance(error.__cause__, QueueFull):
                raise error.__cause__ from None
            raise HTTPException(504 if error.unknown else 503, str(error.__cause__)) from None

    async def _enqueue_batch(self, request: Request) -> Response:
        body = await access.body_of(request, self._max_body)
        return await run_in_threadpool(self._submit_batch, body)

    def _submit_batch(self, body: bytes) -> Response:
        jobs = batches.JobReader(self._declared).read_batch(_parsed(body))
        answers, failure = batches.submit(self._source.bus, jobs)
        if not failure:
            return _json({"jobs": answers})
        if isinstance(failure, QueueFull):
            return _queue_full(failure, jobs=answers)
        status = 502 if any(answer["id"] for answer in answers) else 504 if failure.unknown else 503
        return _json({**_error(status, str(failure)), "jobs": answers}, status)

    def _queue_of(self, request: Request) -> Queue:
        """That of the job in the path."""
        id, named = request.path_params["id"], request.query_params.get("queue")
        if self._source.outboxes and ids.is_from_outbox(ids.validate(id)):
            with contextlib.suppress(ResultExpired):  # A handle sends a row that is still waiting.
                block(self._source.handle(id, named).locate(BLOCKING))
        if not (queue := inspection.find_job(self._source.bus, id, named)):
            raise _no_job(id)
        return queue

    def _cancel(self, request: Request) -> Response:
        queue, id = self._queue_of(request), request.path_params["id"]
        return _changed(queue, id, inspection.cancel_job(queue, id))

    async def _signal(self, request: Request) -> Response:
        body = await access.body_of(request, self._max_body)
        return await run_in_threadpool(self._send_signal, request, body)

    def _send_signal(self, request: Request, body: bytes) -> Response:
        given = _parsed(body)
        if not isinstance(given, dict) or given.keys() - {"value"} != {"name"}:
            raise InvalidInput('the body must be as in {"name": "approval", "value": true}')
        queue, id = self._queue_of(request), request.path_params["id"]
        name = validation.text("a signal name", given["name"])
        change = inspection.signal_job(self._source, queue, id, name, given.get("value"))
        return _changed(queue, id, change)

    def _stream(self, request: Request) -> Response:
        bus, id = self._source.bus, request.path_params["id"]
        after = request.headers.get("last-event-id") or request.query_params.get("after") or "0"
        if not re.fullmatch(r"[0-9]{1,12}", after):
            raise InvalidInput("Last-Event-ID and after must be the position of a chunk")
        return EventStream(bus, self._queue_of(request), id, int(after))

    async def _read(self, request: Request) -> Response:
        id, wait = request.path_params["id"], request.query_params.get("wait", "0")
        if not re.fullmatch(r"[0-9]{1,2}(\.[0-9]{1,9})?", wait) or float(wait) > MAX_WAIT:
            raise InvalidInput(
                f"wait must be 0 to {MAX_WAIT} seconds, not {validation.shown(wait)}"
            )
        deadline = time.monotonic() + float(wait)
        queue = await run_in_threadpool(self._queue_of, request)

        async def until_it_ends() -> None:
            changes = self._source.bus.watcher.changes(ASYNCIO, [(queue.name, id)], deadline)
            with contextlib.suppress(ResultTimeout):  # The read that follows says what is wrong.
                async with contextlib.aclosing(changes):
                    async for _ in changes:
                        pass

        if float(wait) and not await while_connected(request.receive, until_it_ends):
            return Response(status_code=204)  # Nobody will read it.
        return await run_in_threadpool(self._view, queue, id)

    def _view(self, queue: Queue, id: str) -> Response:
        if not (job := queue.get(id)):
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


def _changed(queue: Queue, id: str, change: inspection.Change) -> Response:
    if not change.changed:
        raise HTTPException(409, f"{id} {change.text}")
    return _json({"id": id, "queue": queue.name, "message": f"{id} {change.text}"})


def _error(status: int, message: str) -> dict[str, Any]:
    return {"error": {"code": _CODES.get(status, "failed"), "message": message}}


def _queue_full(full: QueueFull, **more: Any) -> Response:
    facts = {name: getattr(full, name) for name in ("queue", "group", "cap", "pending")}
    response = _json({"error": {"code": "queue_full", "message": str(full), **facts}, **more}, 429)
    response.headers["Retry-After"] = str(RETRY_AFTER)
    return response


def _parsed(body: bytes) -> Any:
    try:
        return json.loads(body)
    except RecursionError:
        raise InvalidInput("the body nests too deeply") from None
    except ValueError as error:
        raise InvalidInput(f"the body is not JSON: {error}") from None


def _json(value: Any, status: int = 200) -> Response:
    # In ASCII, as users' text may hold half a surrogate pair, which UTF-8 cannot carry.
    return Response(json.dumps(value), status, media_type="application/json")
