"""The workloads: who takes part in each, and which figures it gives."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

from benchmarks import measures, transactions
from benchmarks.child.settings import SLEEP, SLEEP_CONCURRENCY, Caller, Handler
from benchmarks.figures import Metric
from benchmarks.processes import Run
from benchmarks.systems import Kind, System

_DRAINS = ("drain-async", "drain-def")
_IN_TURN = ("in-turn-blocking", "in-turn-asyncio")
_WAYS = {"blocking": "blocking", "asyncio": "asyncio", "django": "Django"}


def _for_each_way(name: str, title: str) -> list[Metric]:
    """Each is set against the peer's best way."""
    names = tuple(f"transaction-{name}-{way}" for way in _WAYS)
    return [
        Metric(own, f"{title}, {way}", "ms", lower_is_better=True, rivals=names)
        for own, way in zip(names, _WAYS.values(), strict=True)
    ]


METRICS = (
    Metric("drain-async", "drain, async handler", "jobs/s"),
    Metric("drain-def", "drain, def handler", "jobs/s"),
    Metric("drain-defaults", "drain, every default", "jobs/s", rivals=_DRAINS),
    Metric("drain-10ms", "10 ms jobs, 500 at once", "% of ideal"),
    Metric("bulk", "bulk enqueue", "jobs/s"),
    Metric("callers", "100 concurrent callers", "jobs/s"),
    Metric("in-turn-blocking", "one caller, blocking", "jobs/s", rivals=_IN_TURN),
    Metric("in-turn-asyncio", "one caller, asyncio", "jobs/s", rivals=_IN_TURN),
    Metric("pickup-p50", "pickup p50", "ms", lower_is_better=True),
    Metric("pickup-p99", "pickup p99", "ms", lower_is_better=True),
    Metric("result", "enqueue to result p50", "ms", lower_is_better=True),
    Metric("server-cpu", "server CPU per drained job", "µs", lower_is_better=True),
    Metric("server-memory", "server memory per waiting job", "bytes", lower_is_better=True),
    Metric("fan-in", "fan-in", "parts/s"),
    *_for_each_way("start-p50", "commit to start p50"),
    *_for_each_way("start-p99", "commit to start p99"),
    *_for_each_way("cost", "added to a transaction"),
    Metric("transaction-backlog", "backlog in PostgreSQL, drained", "jobs/s"),
)


@dataclass(frozen=True)
class Workload:
    name: str
    gives: tuple[str, ...]
    measure: Callable[[Run], dict[str, float]]
    suits: Callable[[System], bool] = lambda system: True
    kind: Kind = "plain"


def _drain(handler: Handler, run: Run) -> dict[str, float]:
    usual = handler == run.system.handlers[0]
    drained = measures.drain(run, handler, share=1 if usual else 0.7)
    figures = {f"drain-{handler}": drained.jobs_per_second}
    if usual:
        figures["server-cpu"] = drained.server_cpu_per_job * 1e6
    return figures


def _drain_defaults(run: Run) -> dict[str, float]:
    return {"drain-defaults": measures.drain(run, "async", tuned=False, share=0.6).jobs_per_second}


def _drain_sleeping(run: Run) -> dict[str, float]:
    ideal = SLEEP_CONCURRENCY / SLEEP
    drained = measures.drain(run, "sleep", share=ideal / run.system.pace)
    return {"drain-10ms": 100 * drained.jobs_per_second / ideal}


def _bulk(run: Run) -> dict[str, float]:
    enqueued = measures.enqueue(run, "enqueue_many")
    return {"bulk": enqueued.jobs_per_second, "server-memory": enqueued.server_bytes_per_job}


def _callers(run: Run) -> dict[str, float]:
    return {"callers": measures.enqueue(run, "enqueue", "asyncio", callers=100).jobs_per_second}


def _in_turn(caller: Caller, run: Run) -> dict[str, float]:
    return {f"in-turn-{caller}": measures.enqueue(run, "enqueue", caller).jobs_per_second}


def _pickup(run: Run) -> dict[str, float]:
    samples = measures.pickup(run)
    return {f"pickup-p{rank}": measures.percentile(samples, rank) * 1e3 for rank in (50, 99)}


def _result(run: Run) -> dict[str, float]:
    return {"result": measures.percentile(measures.round_trip(run), 50) * 1e3}


def _fan_in(run: Run) -> dict[str, float]:
    return {"fan-in": measures.fan_in(run)}


def _commit_to_start(way: str, run: Run) -> dict[str, float]:
    samples = transactions.commit_to_start(run, way)
    return {
        f"transaction-start-p{rank}-{way}": measures.percentile(samples, rank) * 1e3
        for rank in (50, 99)
    }


def _transaction_cost(way: str, run: Run) -> dict[str, float]:
    return {f"transaction-cost-{way}": transactions.added_by_enqueue(run, way) * 1e3}


def _backlog(run: Run) -> dict[str, float]:
    return {"transaction-backlog": transactions.backlog(run)}


def _transactional(way: str) -> list[Workload]:
    def suits(system: System) -> bool:
        return way in system.callers or not system.is_peer

    starts = tuple(f"transaction-start-p{rank}-{way}" for rank in (50, 99))
    costs = (f"transaction-cost-{way}",)
    return [
        Workload(f"commit-{way}", starts, partial(_commit_to_start, way), suits, "transactional"),
        Workload(f"cost-{way}", costs, partial(_transaction_cost, way), suits, "transactional"),
    ]


def _handles(handler: Handler) -> Callable[[System], bool]:
    return lambda system: handler in system.handlers


def _calls(caller: Caller) -> Callable[[System], bool]:
    return lambda system: caller in system.callers


WORKLOADS = (
    Workload(
        "drain-async", ("drain-async", "server-cpu"), partial(_drain, "async"), _handles("async")
    ),
    Workload("drain-def", ("drain-def", "server-cpu"), partial(_drain, "def"), _handles("def")),
    Workload("drain-defaults", ("drain-defaults",), _drain_defaults, lambda it: not it.is_peer),
    Workload("drain-10ms", ("drain-10ms",), _drain_sleeping, _handles("sleep")),
    Workload("bulk", ("bulk", "server-memory"), _bulk),
    Workload("callers", ("callers",), _callers, _calls("asyncio")),
    Workload(
        "in-turn-blocking", ("in-turn-blocking",), partial(_in_turn, "blocking"), _calls("blocking")
    ),
    Workload(
        "in-turn-asyncio", ("in-turn-asyncio",), partial(_in_turn, "asyncio"), _calls("asyncio")
    ),
    Workload("pickup", ("pickup-p50", "pickup-p99"), _pickup),
    Workload("result", ("result",), _result),
    Workload("fan-in", ("fan-in",), _fan_in, lambda system: system.fans_in),
    *(workload for way in _WAYS for workload in _transactional(way)),
    Workload("backlog", ("transaction-backlog",), _backlog, kind="transactional"),
)
