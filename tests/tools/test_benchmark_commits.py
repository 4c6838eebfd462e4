"""The benchmark's comparison with an earlier commit."""

import json
from dataclasses import replace

import pytest

from benchmarks.errors import BenchmarkError
from benchmarks.plan import make_plan
from benchmarks.report import Report
from benchmarks.results import Results
from benchmarks.systems import ECHOMQ, SYSTEMS
from benchmarks.workloads import METRICS


def test_a_commit_runs_the_same_workloads_as_the_working_tree():
    plan = make_plan(["in-turn-blocking", "drain-defaults"], [], ["HEAD"], 1, 1, 100)
    assert {
        workload.name: [system.name for system in systems]
        for workload, systems in plan.runs.items()
    } == {name: ["echomq", "echomq@HEAD"] for name in ("drain-defaults", "in-turn-blocking")}


def test_an_unknown_revision_is_refused():
    with pytest.raises(BenchmarkError, match="git knows no commit 'no-such-branch'"):
        make_plan([], [], ["no-such-branch"], 1, 1, 100)


def test_a_commit_is_compared_round_by_round_and_is_never_the_best_peer():
    old, peer, drain = replace(ECHOMQ, name="old", commit="abc"), SYSTEMS["saq"], METRICS[0]
    samples = {ECHOMQ: [90, 200, 330], old: [100, 400, 300], peer: [10, 10, 10]}
    report = Report(Results({drain: samples}), list(samples), {})
    entry = json.loads(report.to_json())["metrics"][drain.name]
    assert entry["against"] == {"old": {"ratio": 0.9, "samples": [0.9, 0.5, 1.1]}}
    assert entry["ratios"]["best Python peer"] == {"ratio": 20, "rival": "saq"}
    assert "| 0.900 (0.500 to 1.10) |" in report.to_markdown()


def test_a_peer_that_needs_a_newer_python_is_skipped_with_the_reason(monkeypatch):
    monkeypatch.setitem(SYSTEMS, "mayu", replace(SYSTEMS["mayu"], python=(3, 99)))
    plan = make_plan(["bulk"], ["echomq", "mayu"], [], 1, 1, 100)
    assert plan.systems == [ECHOMQ]
    [reason] = plan.skipped
    assert reason.startswith("mayu: it needs Python 3.99 or later")
