"""OpenTelemetry spans for enqueuing and running jobs, by the messaging conventions."""

from __future__ import annotations

import weakref
from collections.abc import Iterator
from typing import Any, cast

from opentelemetry import context, propagate, trace
from opentelemetry.trace import Link, Span, SpanKind, StatusCode, TracerProvider

from echomq.queue import validation
from echomq.tasks import envelope
from echomq.tasks.app import App
from echomq.tasks.context import Context
from echomq.tasks.enqueue import Outgoing
from echomq.worker.retries import predict_outcome
from echomq.worker.run import Run

_instrumented: weakref.WeakSet[App] = weakref.WeakSet()


def instrument(
    app: App, *, tracer_provider: TracerProvider | None = None, same_trace: bool = False
) -> None:
    """Trace enqueues and attempts with OpenTelemetry. A second call changes nothing.

    Call it in both producers and workers. An attempt's span links to the span that enqueued it.

    Args:
        app: The app.
        tracer_provider: The provider to use. The default is the global one.
        same_trace: Also make the attempt's span a child of the span that enqueued it.
    """
    if app not in _instrumented:
        _instrumented.add(app)
        spans = _Spans(app, trace.get_tracer("echomq", tracer_provider=tracer_provider), same_trace)
        app.around_enqueue(spans.send)
        app.around_run(spans.process)


class _Spans:
    def __init__(self, app: App, tracer: trace.Tracer, same_trace: bool) -> None:
        self._app, self._tracer, self._same_trace = app, tracer, same_trace

    def send(self, outgoing: Outgoing) -> Iterator[None]:
        calls = outgoing.calls
        queue, task = _only({c.queue for c in calls}), _only({c.task.name for c in calls})
        attributes = {} if len(calls) == 1 else {"messaging.batch.message_count": len(calls)}
        parent = context.get_current()
        span = self._start("send", SpanKind.PRODUCER, parent, queue, task, attributes)
        token = context.attach(trace.set_span_in_context(span, parent))
        try:
            propagate.inject(outgoing.headers)
            yield
        except Exception as error:
            _mark_failed(span, error)
            raise
        else:
            if len(outgoing.handles) == 1:
                [handle] = outgoing.handles
                span.set_attribute("messaging.message.id", handle.id)
                if handle.admission is not None:  # An outbox learns it after the commit.
                    span.set_attribute("messaging.echomq.admission", str(handle.admission))
        finally:
            context.detach(token)
            span.end()

    def process(self, job: Context) -> Iterator[None]:
        run, raised = cast(Run, job), None
        links = []
        for member in run.members or [run]:
            origin = _origin_of(member)
            if (sender := trace.get_current_span(origin).get_span_context()).is_valid:
                links.append(Link(sender, {"messaging.message.id": member.id}))
        attributes: dict[str, Any] = {"messaging.batch.message_count": len(run.members)}
        if run.members:
            origin = context.Context()  # A batch belongs to none of its senders.
        else:
            attributes = {"messaging.message.id": run.id, "messaging.echomq.attempt": run.attempt}
        if not self._same_trace:
            origin = trace.set_span_in_context(trace.INVALID_SPAN, origin)  # Baggage stays.
        names = run.queue.name, run.task.name
        span = self._start("process", SpanKind.CONSUMER, origin, *names, attributes, links)
        token = context.attach(trace.set_span_in_context(span, origin))
        try:
            yield
        except BaseException as error:
            raised = error
            raise
        finally:
            try:
                if span.is_recording():
                    kind, failure = predict_outcome(run, raised)
                    span.set_attribute("messaging.echomq.outcome", str(kind or "complete"))
                    if failure:
                        _mark_failed(span, failure)
            finally:
                context.detach(token)
                span.end()

    def _start(
        self,
        operation: str,
        kind: SpanKind,
        parent: context.Context,
        queue: str | None,
        task: str | None,
        attributes: dict[str, Any],
        links: list[Link] | None = None,
    ) -> Span:
        """The caller makes it current and ends it: the tracer's way of doing so is much slower."""
        attributes = {
            # The conventions have renamed the first to the second; tools read one or the other.
            "messaging.system": "echomq",
            "messaging.system.name": "echomq",
            "messaging.operation.name": operation,
            "messaging.operation.type": operation,
            **attributes,
        }
        if queue:
            attributes["messaging.destination.name"] = queue
        if task:
            attributes["messaging.echomq.task"] = task
        if target := getattr(self._app.bus.backend, "target", None):
            attributes["server.address"], port = target.addresses[0]
            if port:
                attributes["server.port"] = port
        name = f"{operation} {queue}" if queue else operation
        return self._tracer.start_span(name, parent, kind, attributes, links)


def _only(values: set[str]) -> str | None:
    return values.pop() if len(values) == 1 else None


def _origin_of(run: Run) -> context.Context:
    """Headers may come from any producer, and a bad one must not fail the job."""
    try:
        headers = envelope.headers_of(run.job.payload)
    except (ValueError, TypeError):
        headers = {}
    return propagate.extract({k: v for k, v in headers.items() if isinstance(v, str)})


def _mark_failed(span: Span, error: BaseException) -> None:
    kind = type(error)
    name = f"{kind.__module__}.{kind.__qualname__}".removeprefix("builtins.")
    span.set_attribute("error.type", name)
    span.set_status(StatusCode.ERROR, validation.clipped(str(error), validation.MAX_ERROR))
    span.record_exception(error)
