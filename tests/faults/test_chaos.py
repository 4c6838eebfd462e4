import re
import shutil
import subprocess
import sys
from pathlib import Path

import echomq
from tests.lua.planting import plant
from tools.chaos import audit
from tools.chaos.deployments import Deployment

ROOT = Path(__file__).parents[2]

# Each function gives a wrong answer before it does anything else.
PLANTED = {
    "function holds_lease(state, attempts, token)": "state == ACTIVE",
    "function rules_of(r)": "nil, nil, nil",
    "function tell_handlers(job, state)": "nil",
    "function free_key(job)": "nil",
    "function delete_pages(job)": "nil",
    "function room_of(limiter, me, had_places, had_cost)": "FOREVER, FOREVER",
}


# The isolated faults take ten seconds each, and are left to `make chaos`.
QUICK_FAULTS = [
    *("worker killed", "worker frozen", "server killed", "server frozen"),
    *("replies dropped", "sockets stalled", "scripts flushed", "connections cut"),
]


def chaos(folder, *options):
    command = [sys.executable, "-m", "tools.chaos", "--topology=single", "--seed=1", *options]
    run = subprocess.run(command, cwd=folder, capture_output=True, text=True, timeout=110)
    print(run.stdout, run.stderr)
    return run


def test_a_short_run_with_the_quick_faults_of_one_server_breaks_no_promise(monkeypatch, tmp_path):
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    run = chaos(ROOT, "--jobs=2000", *(f"--only={fault}" for fault in QUICK_FAULTS))
    assert run.returncode == 0
    assert "violations: 0" in run.stdout
    assert re.search(r"limited starts: .*jobs \d", run.stdout)
    assert re.search(r"faults: 8 \((?:[a-z ]+ 1(?:, |\))){8}", run.stdout)
    assert int(re.search(r"enqueued ([\d,]+)", run.stdout)[1].replace(",", "")) >= 2000


def test_the_audit_finds_a_place_a_key_and_a_subqueue_that_are_left(own_server, monkeypatch):
    monkeypatch.setattr(audit, "PATIENCE", 0)
    deployment = Deployment(own_server.url, lambda: [own_server], [])
    with echomq.App(own_server.url) as app:
        seats = app.limiter("seats", concurrency=1)
        with seats.acquire():
            [left] = audit.holdings(deployment)
        assert (left.key, audit.holdings(deployment)) == ("a place or a reservation of seats", [])
        seats.using(key="a").pause()
        app.task(lambda serial: None, name="call", queue="mail", limits=[seats]).enqueue(1)
    found = [getattr(event, "key", "") for events in audit.take(deployment) for event in events]
    assert {"the limiter seats a", "echomq:{mail}:subqueues"} <= {*found}


def test_faults_planted_in_the_lua_are_found(monkeypatch, tmp_path):
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    for source, copy in (("echomq", "echomq"), ("lua", "echomq/lua"), ("tools", "tools")):
        shutil.copytree(ROOT / source, tmp_path / copy)
    for head, answer in PLANTED.items():
        plant(tmp_path / "echomq/lua", head, f"{head} do return {answer} end")
    run = chaos(tmp_path, "--jobs=200", "--only=scripts flushed")
    assert run.returncode == 1
    assert re.search(r"fencing: \w+ took the result of token 1 under 2", run.stdout)
    assert "got 0 notices" in run.stdout
    assert "limits: group" in run.stdout
    assert re.search(r"named limiters: seats \(6 at once\) reached", run.stdout)
    assert re.search(r"named limiters: tokens \(.*\) reached", run.stdout)
    assert re.search(r"leftovers: \S+:uniques", run.stdout)
    assert re.search(r"leftovers: \S+:data", run.stdout)
