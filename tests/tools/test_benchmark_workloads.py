"""The benchmark's workloads run on a real worker, and notice work that was not done."""

from dataclasses import replace

import pytest

from benchmarks.errors import BenchmarkError
from benchmarks.processes import Processes, Run
from benchmarks.systems import ECHOMQ
from benchmarks.workloads import METRICS, WORKLOADS
from tools.servers import Server

BY_NAME = {workload.name: workload for workload in WORKLOADS}


def measure(name):
    system = replace(ECHOMQ, features=dict.fromkeys(ECHOMQ.features, 1))
    with Server() as server:
        return BY_NAME[name].measure(Run(system, server, seconds=1, payload_size=100))


@pytest.mark.parametrize(
    "name", ["ordinary-drain", "steps", "progress", "fail-once", "process", "django-drain"]
)
def test_a_drain_gives_its_rate_and_both_costs(name):
    figures = measure(name)
    assert figures.keys() == {name, f"{name}-worker-cpu", f"{name}-server-cpu"}
    assert figures[name] > 0
    assert figures[f"{name}-server-cpu"] > 0


def test_a_drain_fails_if_a_job_runs_that_was_not_counted(monkeypatch):
    start_worker = Processes.start_worker

    def start_with_another_job(processes):
        processes.ask("enqueue")
        start_worker(processes)

    monkeypatch.setattr(Processes, "start_worker", start_with_another_job)
    with pytest.raises(BenchmarkError, match="more jobs ran than were enqueued"):
        measure("fail-once")


def test_each_metric_comes_from_one_workload():
    given = [name for workload in WORKLOADS for name in workload.gives]
    assert sorted(given) == sorted(metric.name for metric in METRICS)
