"""Tasks' rates and timings."""

from __future__ import annotations

from collections.abc import Sequence

from rich.console import RenderableType

from echomq.cli.formats import Cell, Table, number, rate, sparkline, stack, text, timing
from echomq.inspection import TaskRates, TaskSummary
from echomq.wording import percent

_RATES = "done>|done/s>|failed>|died>?|run p50>|run p95>|wait p50>?|wait p95>"


def tasks(found: Sequence[TaskSummary]) -> RenderableType:
    rows = [
        (
            text(task.name or "(other tasks)", "bold"),
            *_rates(task.recent),
            text(_change(task), "red"),
            text(sparkline([rates.throughput for rates in task.history]), "green"),
            ",".join(task.queues),
        )
        for task in found
    ]
    table = Table(f"task~|{_RATES}|change|trend?|queues~?", rows)
    return table if found else text("No task has run yet.")


def task(found: TaskSummary) -> RenderableType:
    rows = [(f"{rates.at:%H:%M:%S}", *_rates(rates)) for rates in found.history]
    return stack(tasks([found]), Table(f"until (UTC)|{_RATES}", rows))


def _change(task: TaskSummary) -> str:
    return ", ".join(["failing more"] * task.is_failing_more + ["slower"] * task.is_slower)


def _rates(rates: TaskRates) -> list[Cell]:
    none, share = text("-", "dim"), rates.failure_rate
    times = rates.run_p50, rates.run_p95, rates.wait_p50, rates.wait_p95
    return [
        number(rates.completed),
        rate(rates.throughput),
        none if share is None else text(percent(share), "red" if share else "dim"),
        number(rates.dead, "red"),
        *(none if seconds is None else timing(seconds) for seconds in times),
    ]
