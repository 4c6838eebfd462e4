"""Carries out a plan on one server, which is flushed before every run."""

import json
import subprocess
import tempfile
import time
import traceback
from collections.abc import Callable, Iterator
from functools import partial
from typing import NamedTuple

from rich.console import Console

from benchmarks import environments, machine
from benchmarks.errors import BenchmarkError
from benchmarks.figures import Figure, Metric, rounded
from benchmarks.plan import Plan
from benchmarks.processes import Run
from benchmarks.results import Failure, Results
from benchmarks.scenarios import Scenario
from benchmarks.systems import ECHOMQ, System
from benchmarks.workloads import METRICS, Workload
from tools.servers import Server

_MOST_STOLEN = 0.01


class _Turn(NamedTuple):
    system: System
    name: str
    take: Callable[[], dict[Metric, float]]


class _QuietMachine:
    """Repeats a run, whoever's it is, if a hypervisor took CPU from it; for so long in all."""

    def __init__(self, server: Server, results: Results, patience: float) -> None:
        self._server, self._results, self._patience = server, results, patience

    def take(self, measure: Callable[[], dict[Metric, float]]) -> dict[Metric, float]:
        while True:
            self._server.call("FLUSHALL", "SYNC")
            began, stolen = time.monotonic(), machine.stolen()
            figures = measure()
            seconds = time.monotonic() - began
            if machine.stolen() - stolen <= seconds * _MOST_STOLEN:
                return figures
            if self._patience <= 0:
                self._results.disturbed += 1
                return figures
            self._patience -= seconds
            self._results.repeated += 1


def run_plan(plan: Plan, server: Server, console: Console, patience: float) -> Results:
    """A system that fails is reported, and does not cost the others their figures."""
    results = Results()
    quiet = _QuietMachine(server, results, patience)
    for reason in plan.skipped:
        console.print(f"skipping {reason}", style="yellow")
    missing = _install(plan, results, console)
    failed: set[tuple[System, str]] = set()
    for number in range(plan.rounds):
        for system, name, take in _turns(plan, server, number):
            if system in missing or (system, name) in failed:
                continue
            label = f"round {number + 1}/{plan.rounds}  {name:<18}{system.title:<20}"
            try:
                figures = quiet.take(take)
            except Exception as error:
                reason = str(error) if isinstance(error, BenchmarkError) else traceback.format_exc()
                results.failures.append(Failure(system.name, name, reason))
                failed.add((system, name))
                console.print(label, "failed", style="red")
                continue
            for metric, value in figures.items():
                results.add(metric, system, value)
            shown = (f"{rounded(value)} {metric.unit}" for metric, value in figures.items())
            console.print(label, ", ".join(shown), style="dim")
    return results


def _install(plan: Plan, results: Results, console: Console) -> set[System]:
    """Give the systems that could not be installed."""
    missing = set()
    for system in plan.systems:
        if not environments.is_installed(system):
            console.print(f"installing {system.title} {system.version}", style="dim")
            try:
                environments.install(system)
            except BenchmarkError as error:
                results.failures.append(Failure(system.name, "install", str(error)))
                missing.add(system)
    return missing


def _turns(plan: Plan, server: Server, round_number: int) -> Iterator[_Turn]:
    """Rivals run back to back, and a different one goes first each round, to share out drift."""

    def in_order(systems: list[System]) -> list[System]:
        first = round_number * len(systems) // plan.rounds
        return systems[first:] + systems[:first]

    for workload, systems in plan.runs.items():
        for system in in_order(systems):
            run = Run(system, server, plan.seconds, plan.payload_size)
            yield _Turn(system, workload.name, partial(_take_workload, workload, run))
    for name, scenario in plan.scenarios.items():
        for system in in_order([ECHOMQ, *plan.commits]):
            yield _Turn(system, name, partial(_take_scenario, name, scenario, system))


def _take_workload(workload: Workload, run: Run) -> dict[Metric, float]:
    figures = workload.measure(run)
    return {
        metric: figures[metric.name]
        for metric in METRICS
        if metric.name in figures and (run.system.store == "valkey" or not metric.of_valkey)
    }


def _take_scenario(name: str, scenario: Scenario, system: System) -> dict[Metric, float]:
    with tempfile.NamedTemporaryFile("r") as file:
        done = subprocess.run(
            environments.scenario_command(
                system, scenario.__module__, scenario.__name__, file.name
            ),
            cwd=environments.folder(system),
            env=environments.variables(system),
            stderr=subprocess.PIPE,
            text=True,
        )
        if done.returncode:
            raise BenchmarkError(f"it exited with {done.returncode}:\n{done.stderr[-2000:]}")
        figures = [Figure(**fields) for fields in json.load(file)]
    return {
        Metric(f"{name}/{figure.label}", f"{name}: {figure.label}", figure.unit): figure.value
        for figure in figures
    }
