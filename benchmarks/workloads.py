"""The workloads: who takes part in each, and which figures it gives."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

from benchmarks import measures, transactions
from benchmarks.child.settings import SLEEP, SLEEP_CONCURRENCY, STEPS, Caller, Handler
from benchmarks.figures import Metric
from benchmarks.processes import Run, Verb
from benchmarks.systems import Kind, System

_DRAINS = ("drain-async", "drain-def")
_IN_TURN = ("in-turn-blocking", "in-turn-asyncio")
_WAYS = {"blocking": "blocking", "asyncio": "asyncio", "django": "Django"}
_SEVERAL_QUEUES = 4


def _for_a_drain(name: str, title: str, each: str = "job") -> list[Metric]:
    return [
        Metric(name, title, f"{each}s/s"),
        Metric(f"{name}-worker-cpu", f"{title}: worker CPU per {each}", "µs", lower_is_better=True),
        Metric(
            f"{name}-server-cpu",
            f"{title}: server CPU per {each}",
            "µs",
            lower_is_better=True,
            of_valkey=True,
        ),
    ]


def _for_each_way(name: str, title: str) -> list[Metric]:
    """Each is set against the peer's best way."""
    names = tuple(f"transaction-{name}-{way}" for way in _WAYS)
    return [
        Metric(own, f"{title}, {way}", "ms", lower_is_better=True, rivals=names)
        for own, way in zip(names, _WAYS.values(), strict=True)
    ]


METRICS = (
    Metric("ordinary-bulk", "ordinary job, bulk enqueue", "jobs/s"),
    Metric("ordinary-in-turn", "ordinary job, one caller", "jobs/s"),
    *_for_a_drain("ordinary-drain", "ordinary job, drain"),
    *_for_a_drain("drain-async", "drain, async handler"),
    *_for_a_drain("drain-def", "drain, def handler"),
    Metric("drain-defaults", "drain, every default", "jobs/s", rivals=_DRAINS),
    *_for_a_drain("drain-defaults", "drain, every default")[1:],
    Metric("drain-10ms", "10 ms jobs, 500 at once", "% of ideal"),
    *_for_a_drain("drain-10ms", "10 ms jobs, 500 at once")[1:],
    *_for_a_drain("steps", "steps, in 100 jobs at once", each="step"),
    *_for_a_drain("progress", "one progress report"),
    *_for_a_drain("fail-once", "one failure, then success"),
    *_for_a_drain("process", "two job processes"),
    Metric("django-enqueue", "Django, one caller", "jobs/s"),
    *_for_a_drain("django-drain", "Django, results kept"),
    Metric("bulk", "bulk enqueue", "jobs/s"),
    Metric("callers", "100 concurrent callers", "jobs/s"),
    Metric("in-turn-blocking", "one caller, blocking", "jobs/s", rivals=_IN_TURN),
    Metric("in-turn-asyncio", "one caller, asyncio", "jobs/s", rivals=_IN_TURN),
    Metric("pickup-p50", "pickup p50", "ms", lower_is_better=True),
    Metric("pickup-p99", "pickup p99", "ms", lower_is_better=True),
    *(
        Metric(
            f"pickup-queues-p{rank}",
            f"pickup p{rank}, {_SEVERAL_QUEUES} queues",
            "ms",
            lower_is_better=True,
            rivals=(f"pickup-p{rank}",),
        )
        for rank in (50, 99)
    ),
    Metric("result", "enqueue to result p50", "ms", lower_is_better=True),
    Metric(
        "server-memory",
        "server memory per waiting job",
        "bytes",
        lower_is_better=True,
        of_valkey=True,
    ),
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


def _drain_figures(name: str, drained: measures.Drained, parts: int = 1) -> dict[str, float]:
    return {
        name: drained.jobs_per_second * parts,
        f"{name}-worker-cpu": drained.worker_cpu_per_job / parts * 1e6,
        f"{name}-server-cpu": drained.server_cpu_per_job / parts * 1e6,
    }


def _drain(name: str, handler: Handler) -> Workload:
    def measure(run: Run) -> dict[str, float]:
        slower = handler in run.system.handlers[1:]
        drained = measures.drain(run, handler, share=0.7 if slower else 1)
        return _drain_figures(name, drained, STEPS if handler == "steps" else 1)

    return Workload(name, _gives(name), measure, _handles(handler))


def _drain_defaults(run: Run) -> dict[str, float]:
    return _drain_figures("drain-defaults", measures.drain(run, "async", tuned=False, share=0.6))


def _drain_sleeping(run: Run) -> dict[str, float]:
    ideal = SLEEP_CONCURRENCY / SLEEP
    drained = measures.drain(run, "sleep", share=ideal / run.system.pace)
    share = 100 * drained.jobs_per_second / ideal
    return _drain_figures("drain-10ms", drained) | {"drain-10ms": share}


def _enqueue(name: str, verb: Verb, handler: Handler) -> Workload:
    def measure(run: Run) -> dict[str, float]:
        return {name: measures.enqueue(run, verb, handler=handler).jobs_per_second}

    return Workload(name, (name,), measure, _handles(handler))


def _bulk(run: Run) -> dict[str, float]:
    enqueued = measures.enqueue(run, "enqueue_many")
    return {"bulk": enqueued.jobs_per_second, "server-memory": enqueued.server_bytes_per_job}


def _callers(run: Run) -> dict[str, float]:
    return {"callers": measures.enqueue(run, "enqueue", "asyncio", callers=100).jobs_per_second}


def _in_turn(caller: Caller, run: Run) -> dict[str, float]:
    return {f"in-turn-{caller}": measures.enqueue(run, "enqueue", caller).jobs_per_second}


def _pickup(name: str, queues: int, run: Run) -> dict[str, float]:
    samples = measures.pickup(run, queues)
    return {f"{name}-p{rank}": measures.percentile(samples, rank) * 1e3 for rank in (50, 99)}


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
    return lambda system: handler in system.handlers or handler in system.features


def _calls(caller: Caller) -> Callable[[System], bool]:
    return lambda system: caller in system.callers and _holds_backlog(system)


def _holds_backlog(system: System) -> bool:
    return system.store != "restate"  # It takes no job until it has reached a worker.


def _only_ours(system: System) -> bool:
    return not system.is_peer


def _gives(drain: str) -> tuple[str, ...]:
    return tuple(metric.name for metric in _for_a_drain(drain, ""))


WORKLOADS = (
    _enqueue("ordinary-bulk", "enqueue_many", "ordinary"),
    _enqueue("ordinary-in-turn", "enqueue", "ordinary"),
    _drain("ordinary-drain", "ordinary"),
    _drain("drain-async", "async"),
    _drain("drain-def", "def"),
    Workload("drain-defaults", _gives("drain-defaults"), _drain_defaults, _only_ours),
    Workload("drain-10ms", _gives("drain-10ms"), _drain_sleeping, _handles("sleep")),
    _drain("steps", "steps"),
    _drain("progress", "progress"),
    _drain("fail-once", "fail-once"),
    _drain("process", "process"),
    _enqueue("django-enqueue", "enqueue", "django"),
    _drain("django-drain", "django"),
    Workload("bulk", ("bulk", "server-memory"), _bulk, _holds_backlog),
    Workload("callers", ("callers",), _callers, _calls("asyncio")),
    Workload(
        "in-turn-blocking", ("in-turn-blocking",), partial(_in_turn, "blocking"), _calls("blocking")
    ),
    Workload(
        "in-turn-asyncio", ("in-turn-asyncio",), partial(_in_turn, "asyncio"), _calls("asyncio")
    ),
    Workload("pickup", ("pickup-p50", "pickup-p99"), partial(_pickup, "pickup", 1)),
    Workload(
        "pickup-queues",
        ("pickup-queues-p50", "pickup-queues-p99"),
        partial(_pickup, "pickup-queues", _SEVERAL_QUEUES),
        _only_ours,
    ),
    Workload("result", ("result",), _result),
    Workload("fan-in", ("fan-in",), _fan_in, lambda system: system.fans_in),
    *(workload for way in _WAYS for workload in _transactional(way)),
    Workload("backlog", ("transaction-backlog",), _backlog, kind="transactional"),
)
