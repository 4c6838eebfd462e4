"""Placing a job's runs, and the waits around them, on one axis of time."""

from __future__ import annotations

from dataclasses import dataclass
from datetime import datetime

from echomq.inspection import JobDetail, JobRun

_TONES = {
    "completed": "good",
    "running": "active",
    "failed": "bad",
    "timed out": "bad",
    "lost": "warn",
    "lease expired": "warn",
    "slept": "scheduled",
    "snoozed": "scheduled",
    "waited": "blocked",
    "gathered": "blocked",
}


@dataclass(frozen=True)
class Bar:
    kind: str  # "before", "ran" or "after".
    start: float  # This and `end` are percentages.
    end: float


@dataclass(frozen=True)
class Row:
    run: JobRun
    tone: str
    bars: list[Bar]


@dataclass(frozen=True)
class Layout:
    start: datetime
    end: datetime
    rows: list[Row]


def lay_out(detail: JobDetail) -> Layout | None:
    if not (runs := detail.timeline):
        return None
    first, last = runs[0].ready or runs[0].started, detail.job.ended or detail.now
    length = max((last - first).total_seconds(), 1e-6)

    def share(time: datetime) -> float:
        return round(min(max((time - first).total_seconds() / length, 0), 1) * 100, 2)

    rows = []
    for run, then in zip(runs, [*(r.ready or r.started for r in runs[1:]), last], strict=True):
        ended = run.ended or last
        bars = [Bar("before", share(run.ready), share(run.started))] if run.ready else []
        if run.due or run.outcome in ("waited", "gathered"):
            bars.append(Bar("after", share(ended), share(min(run.due or then, then))))
        bars.append(Bar("ran", share(run.started), share(ended)))
        rows.append(Row(run, _TONES.get(run.outcome, "absent"), bars))
    return Layout(first, last, rows)
