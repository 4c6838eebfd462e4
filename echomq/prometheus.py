"""Prometheus metrics: the queues as the store sees them, and tasks as a worker times them."""

from __future__ import annotations

import itertools
import json
import logging
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from datetime import timedelta
from urllib.parse import parse_qs
from wsgiref.types import StartResponse, WSGIApplication, WSGIEnvironment

from prometheus_client import REGISTRY, CollectorRegistry, Histogram
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from echomq import inspection
from echomq.errors import InvalidInput, StoreError
from echomq.inspection import LimiterSummary, OutboxInfo, QueueMemory, QueueSummary, TaskSummary
from echomq.inspection.memory import PARTS
from echomq.queue import Bus
from echomq.tasks.app import App
from echomq.tasks.context import Context

logger = logging.getLogger("echomq.prometheus")

BUCKETS = (0.001, 0.005, 0.025, 0.1, 0.25, 1, 2.5, 10, 30, 60, 300, 900, 3600)
_ESTIMATE_FOR = timedelta(minutes=1)

_GAUGES: dict[str, tuple[str, Callable[[QueueSummary], float]]] = {
    "oldest_pending_seconds": ("Age of the oldest pending job.", lambda q: q.oldest_age or 0),
    "startable_jobs": ("Jobs that could start now.", lambda q: q.demand.startable),
    "demand_slots": ("Worker slots that the queue could use now.", lambda q: q.demand.slots),
    "workers": ("Workers that serve the queue.", lambda q: q.workers),
    "late_workers": ("Workers that have missed a heartbeat.", lambda q: q.status.late_workers),
    "lost_workers": ("Workers lost in the last hour.", lambda q: q.status.lost_workers),
    "paused_groups": ("Groups that are paused.", lambda q: q.status.paused_groups),
    "paused_schedules": ("Schedules that are paused.", lambda q: q.status.paused_schedules),
    "failing_schedules": ("Schedules whose last job died.", lambda q: q.status.failing_schedules),
    "paused": ("1 while the queue is paused.", lambda q: q.limits.paused),
    "max_pending": ("The cap on pending jobs, or 0.", lambda q: q.limits.max_pending or 0),
    "full": ("1 while the queue is at that cap.", lambda q: q.is_full),
    "full_groups": ("Groups that are at their caps.", lambda q: q.full_groups),
    "groups": ("Groups that have pending jobs.", lambda q: q.groups),
    "kept_bytes": ("Size of the outcomes that are kept.", lambda q: q.kept_bytes),
}
_OUTBOX_GAUGES: dict[str, tuple[str, Callable[[OutboxInfo], float]]] = {
    "up": ("1 if some worker can use the outbox's table.", lambda o: o.is_reachable),
    "rows": ("Rows that have not been sent.", lambda o: o.waiting),
    "oldest_seconds": ("Age of the oldest of those.", lambda o: o.oldest),
    "failing_rows": ("Rows that were refused.", lambda o: o.failing),
}
_LIMITER_GAUGES: dict[str, tuple[str, Callable[[LimiterSummary], float]]] = {
    "defined": ("1 once the limiter has been given limits.", lambda e: e.is_defined),
    "paused": ("1 while it is paused.", lambda e: e.paused),
    "held": ("1 while it is held.", lambda e: bool(e.held_until)),
    "concurrency": ("Its concurrency limit, or 0.", lambda e: e.concurrency or 0),
    "active": ("Places that are held, without those of its keys.", lambda e: e.active),
    "keys": ("Keys that are in use or have settings of their own.", lambda e: e.keys),
}
_COUNTERS: dict[str, tuple[str, Callable[[QueueSummary], float]]] = {
    "claimed": ("Jobs handed to workers.", lambda q: q.claimed_total),
    "waited_seconds": ("Time that the claimed jobs had been pending.", lambda q: q.waited_total),
    "given_back": ("Claimed jobs that never started.", lambda q: q.claimed_total - q.started_total),
    "given_back_waited_seconds": (
        "Time that those had been pending.",
        lambda q: round(q.waited_total - q.started_waited_total, 3),
    ),
    "suspended": ("Runs that ended in a snooze or a wait.", lambda q: q.suspended_total),
}


class QueueCollector(Collector):
    """A Prometheus collector that reads the queues from the server at each scrape.

    One is enough for a whole deployment.

    Args:
        bus: The connection, such as `app.bus`.
        queues: The names of the queues to report. The default is all of them.

    Example:
        >>> from prometheus_client import CollectorRegistry
        >>> from echomq.prometheus import QueueCollector
        >>> CollectorRegistry().register(QueueCollector(app.bus))
    """

    def __init__(self, bus: Bus, queues: Sequence[str] = ()) -> None:
        self._bus, self._names = bus, [bus.queue(name).name for name in dict.fromkeys(queues)]
        self._estimates: dict[str, tuple[QueueSummary, QueueMemory]] = {}

    def describe(self) -> list[Metric]:
        """So that registering it needs no server."""
        of_tasks = _task_outcomes({}), *_task_times({})
        return [*_families([], {}, up=False), *of_tasks, *_outboxes([]), *_limiters([])]

    def collect(self) -> list[Metric]:
        try:
            queues = inspection.summaries(self._bus, self._names)
            memory = {q.name: self._memory(q) for q in queues}
            tasks = {
                q.name: inspection.tasks([self._bus.queue(q.name)], sort="name", histories=slice(0))
                for q in queues
            }
            outboxes = _outboxes(inspection.outboxes(self._bus, self._names))
            of_tasks = _task_outcomes(tasks), *_task_times(tasks)
            limiters = inspection.limiters(self._bus, queues)
            return [*_families(queues, memory, up=True), *of_tasks, *outboxes, *_limiters(limiters)]
        except StoreError as error:  # Raising would hide the registry's other metrics too.
            logger.warning("cannot read the queues: %s", error)
            return self.describe()

    def _memory(self, queue: QueueSummary) -> QueueMemory:
        """An estimate reads thousands of rows, so it stands until it is old or the counts move."""
        if known := self._estimates.get(queue.name):
            before, memory = known
            moved = sum(abs(count - before.counts[state]) for state, count in queue.counts.items())
            is_fresh = abs(queue.now - before.now) < _ESTIMATE_FOR
            if is_fresh and moved <= sum(before.counts.values()) / 10:
                return memory
        memory = inspection.queue_memory(self._bus.queue(queue.name))
        self._estimates[queue.name] = queue, memory
        return memory


def _families(
    queues: list[QueueSummary], memory: dict[str, QueueMemory], up: bool
) -> Iterator[Metric]:
    yield GaugeMetricFamily("echomq_up", "1 if the store answered this scrape.", int(up))
    jobs = GaugeMetricFamily("echomq_jobs", "Jobs stored, by state.", labels=["queue", "state"])
    outcomes = CounterMetricFamily(
        "echomq_outcomes", "Jobs that ended, and attempts that failed.", labels=["queue", "outcome"]
    )
    used = GaugeMetricFamily(
        "echomq_memory_bytes", "Estimated memory, by what it holds.", labels=["queue", "part"]
    )
    for queue in queues:
        for part in PARTS:
            used.add_metric([queue.name, part], getattr(memory[queue.name], part))
        for state, count in queue.counts.items():
            jobs.add_metric([queue.name, state.value], count)
        outcomes.add_metric([queue.name, "completed"], queue.completed_total)
        outcomes.add_metric([queue.name, "cancelled"], queue.cancelled_total)
        outcomes.add_metric([queue.name, "failed"], queue.failed_total)
    yield from (jobs, outcomes, used)
    for kind, readings in ((GaugeMetricFamily, _GAUGES), (CounterMetricFamily, _COUNTERS)):
        for name, (text, read) in readings.items():
            family = kind(f"echomq_{name}", text, labels=["queue"])
            for queue in queues:
                family.add_metric([queue.name], float(read(queue)))
            yield family


def _outboxes(outboxes: list[OutboxInfo]) -> Iterator[Metric]:
    for name, (text, read) in _OUTBOX_GAUGES.items():
        family = GaugeMetricFamily(f"echomq_outbox_{name}", text, labels=["outbox", "id"])
        for outbox in outboxes:
            if outbox.is_reachable or name == "up":
                family.add_metric([outbox.name, outbox.id], float(read(outbox)))
        yield family


def _limiters(limiters: list[LimiterSummary]) -> Iterator[Metric]:
    """No label is a key: there can be any number of those."""

    def gauge(name: str, text: str, *labels: str) -> GaugeMetricFamily:
        return GaugeMetricFamily(f"echomq_limiter_{name}", text, labels=["limiter", *labels])

    for name, (text, read) in _LIMITER_GAUGES.items():
        family = gauge(name, text)
        for limiter in limiters:
            family.add_metric([limiter.name], float(read(limiter)))
        yield family
    amount = gauge("rate_limit", "The cost that one window allows.", "window_seconds")
    used = gauge("rate_used", "The cost in it now, without that of keys.", "window_seconds")
    pending = gauge("pending_jobs", "Pending jobs that need the limiter.", "queue")
    waiting = gauge("waiting_jobs", "Those that it would not let start now.", "queue")
    for limiter in limiters:
        for rate in limiter.rates:
            labels = [limiter.name, f"{rate.window:.12g}"]
            amount.add_metric(labels, rate.amount)
            used.add_metric(labels, rate.used)
        for wait in limiter.queues:
            pending.add_metric([limiter.name, wait.queue], wait.pending)
            waiting.add_metric([limiter.name, wait.queue], wait.waiting)
    yield from (amount, used, pending, waiting)


def _task_outcomes(queues: dict[str, list[TaskSummary]]) -> Metric:
    text = "Each task's jobs that ended, and its attempts that failed."
    family = CounterMetricFamily("echomq_task_outcomes", text, labels=["queue", "task", "outcome"])
    for queue, tasks in queues.items():
        for task in tasks:
            for outcome, count in task.totals._asdict().items():
                family.add_metric([queue, task.name, outcome], count)
    return family


def _task_times(queues: dict[str, list[TaskSummary]]) -> Iterator[Metric]:
    for phase in ("run", "wait"):
        name, text = f"echomq_task_recent_{phase}_seconds", f"Each task's {phase}s, over 5 minutes."
        family = GaugeMetricFamily(name, text, labels=["queue", "task", "quantile"])
        for queue, tasks in queues.items():
            for task, n in itertools.product(tasks, (50, 95)):
                if (seconds := getattr(task.recent, f"{phase}_p{n}")) is not None:
                    family.add_metric([queue, task.name, str(n / 100)], seconds)
        yield family


def with_demand(metrics: WSGIApplication, bus: Bus, queues: Sequence[str] = ()) -> WSGIApplication:
    """Add `/demand?queue=NAME` to a WSGI app. It gives JSON, summed over the queues named."""

    def read(query: str) -> dict[str, object]:
        given = parse_qs(query, keep_blank_values=True)
        if unknown := given.keys() - {"queue"}:
            raise InvalidInput(f"the only parameter is queue, not {min(unknown)!r}")
        names = dict.fromkeys(given.get("queue") or queues or bus.queue_names())
        if queues and (others := names.keys() - queues):
            raise InvalidInput(f"this exporter does not serve the queue {min(others)!r}")
        found = {name: vars(inspection.demand(bus.queue(name))) for name in names}
        fields = "slots", "startable", "running"
        return {**{f: sum(each[f] for each in found.values()) for f in fields}, "queues": found}

    def serve(environ: WSGIEnvironment, start_response: StartResponse) -> Iterable[bytes]:
        if environ["PATH_INFO"] != "/demand":
            return metrics(environ, start_response)
        try:
            status, body = "200 OK", read(environ.get("QUERY_STRING", ""))
        except InvalidInput as error:
            status, body = "400 Bad Request", {"error": str(error)}
        except StoreError as error:  # A zero would have the workers taken away.
            logger.warning("cannot read the demand: %s", error)
            status, body = "503 Service Unavailable", {"error": "the server cannot be read"}
        start_response(status, [("Content-Type", "application/json")])
        return [json.dumps(body).encode()]

    return serve


def instrument(
    app: App, registry: CollectorRegistry = REGISTRY, buckets: Sequence[float] = BUCKETS
) -> None:
    """Record histograms of how long each attempt waited and ran, in the process that runs it.

    Args:
        app: The app.
        registry: The Prometheus registry to add them to.
        buckets: The upper bounds of the buckets, in seconds.
    """

    def histogram(name: str, text: str) -> Histogram:
        return Histogram(name, text, ["queue", "task"], registry=registry, buckets=buckets)

    waiting = histogram("echomq_task_waiting_seconds", "Time from pending to claimed.")
    running = histogram("echomq_task_running_seconds", "Time in the handler, however it ended.")

    @app.around_run
    def measure(context: Context) -> Iterator[None]:
        labels, began = (context.queue.name, context.task.name), time.perf_counter()
        for member in getattr(context, "members", None) or [context]:  # A batch has many jobs.
            waiting.labels(*labels).observe(member.waited)
        try:
            yield
        finally:
            running.labels(*labels).observe(time.perf_counter() - began)
