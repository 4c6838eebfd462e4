"""Schedules, groups and workers, as the commands and the metrics tell of them."""

import signal
import socket
from pathlib import Path

import pytest
from prometheus_client import CollectorRegistry

from echomq import App, Recurring, inspection
from echomq.prometheus import QueueCollector
from tests.inspection.support import kill_next
from tools.waiting import wait_until
from tools.workers import WorkerProcess


@pytest.fixture
def app(url):
    with App(url) as app:
        yield app


def gauges(app, *names):
    registry = CollectorRegistry()
    registry.register(QueueCollector(app.bus))
    return [registry.get_sample_value(f"echomq_{name}", {"queue": "default"}) for name in names]


def test_a_schedule_is_run_found_failing_paused_and_resumed(cli, app, queue, echo):
    app.schedule(
        Recurring("acme", echo.prepare(), cron="0 9 * * *", tz="Asia/Tokyo", overlap="skip"),
        Recurring("globex", echo.prepare(), every=25 * 3600),
    )
    id = cli.json("schedule acme --run")["job"]
    assert f"{id} is unfinished" in cli("schedule acme --run", code=1).stdout
    kill_next(queue, "no such tenant")
    text = cli("schedules").stdout
    assert all(part in text for part in ("every 25 h", "09:00:00 JST", "row: no such tenant"))
    assert [s["runs"][0]["job"] for s in cli.json("schedules --failing")] == [id]
    assert id in cli("schedule acme").stdout
    assert "'acme' has had 1 dead run in a row: no such" in cli("doctor", code=1).stdout
    cli("schedule globex --pause")
    assert [s["next"] for s in cli.json("schedules --paused") + cli.json("schedules LOB")] == [
        None
    ] * 2
    assert gauges(app, "failing_schedules", "paused_schedules") == [1, 1]
    assert cli.json("schedule globex --resume")["changed"]
    assert "no schedule 'acm'" in cli("schedule acm --pause", code=1).stderr


def test_paused_groups_are_mentioned_and_listed(cli, app, queue):
    queue.enqueue(b"", group="acme")
    cli("pause default -g globex")
    assert "1 paused group" in cli("stats").stdout
    assert gauges(app, "paused_groups") == [1]
    for line, names in {"": ["acme"], "--paused": ["globex"], "CM": ["acme"], "no": []}.items():
        assert [group["name"] for group in cli.json(f"groups {line}")] == names


@pytest.mark.timeout(120)
def test_stopped_and_killed_workers_are_late_then_lost(cli, app, queue, url, tmp_path):
    # Quicker heartbeats, listed for as long beyond the five seconds in which they are late.
    Path(tmp_path, "brisk.py").write_text(
        "import time, echomq\n"
        "from echomq.worker import heartbeat\n"
        "heartbeat.EVERY, heartbeat._LISTED_FOR = 0.5, 7_000_000\n"
        "app = echomq.App()\n"
        "app.task(lambda: time.sleep(60), name='slow')\n"
    )

    def start():
        return WorkerProcess("brisk:app", url=url, cwd=tmp_path)

    def statuses():
        return {w["pid"]: w["status"] for w in cli.json("workers --lost")}

    def wait_for(expected):
        wait_until(lambda: statuses() == expected, expected)

    id = queue.enqueue(b'["slow"]').id
    with start() as killed:
        wait_until(lambda: id in cli("workers").stdout, "its job to be reported")
        with start() as stopped:
            wait_for({killed.pid: "healthy", stopped.pid: "healthy"})
            killed.kill_all()
            stopped.signal(signal.SIGSTOP)
            wait_for({killed.pid: "late", stopped.pid: "late"})
            assert gauges(app, "workers", "late_workers") == [0, 2]
            assert "late: no heartbeat" in cli("health").stdout
            wait_for({killed.pid: "lost", stopped.pid: "lost"})
            assert f"0 live workers on {socket.gethostname()}" in cli("health", code=1).stdout
            assert cli.json("workers") == []
            queue.remove(id)
            stopped.signal(signal.SIGCONT)
            [back] = wait_until(lambda: inspection.workers(app.bus), "it to come back")
            assert back.problem(within=2) is None
            assert "never signed off" in cli("health").stdout
            assert "never signed off" in cli("doctor").stdout
            assert gauges(app, "workers", "lost_workers") == [1, 1]
            stopped.signal()
            stopped.wait()
    assert statuses() == {killed.pid: "lost"}
    assert id in cli("workers").stdout
