import contextlib
import http.client
import json
import re
import socket
import subprocess
import time
import urllib.request
from importlib import resources

import pytest

from echomq import App, Worker, connect
from echomq.inspection.doctor import NEEDED
from tests.inspection.support import beat, kill_next
from tests.support import working
from tools.servers import Server
from tools.topologies import Cluster, ReplicaSet
from tools.waiting import wait_until


def troubles(cli, line="doctor", *words, code):
    findings = cli.json(line, *words, code=code)["findings"]
    return {f["check"]: (f["level"], f["text"]) for f in findings if f["level"] != "ok"}


def test_a_real_worker_is_healthy_until_it_stops(cli, app, echo):
    with working(app) as worker:
        [found] = wait_until(lambda: cli.json("workers"), "the worker's heartbeat")
        assert (found["id"], found["concurrency"]) == (worker.id, 16)
        assert cli("health").stdout.startswith("healthy: 1 worker")
    assert "0 live workers" in cli("health", code=1).stdout


def test_health_counts_only_this_host_unless_told_otherwise(cli, queue):
    beat(queue, host="elsewhere")
    assert not cli.json("health", code=1)["healthy"]
    cli("health --any-host")
    cli("health --host elsewhere --at-least 2", code=1)
    assert "serves other" in cli("health --any-host -q default -q other", code=1).stdout


@pytest.mark.parametrize(
    ("said", "cause"),
    [({"silent_for": 45}, "got through for 45 s"), ({"loop_blocked": True}, "blocking")],
)
def test_one_worker_that_has_stopped_claiming_makes_the_host_unhealthy(cli, queue, said, cause):
    beat(queue, "good", host=socket.gethostname())
    beat(queue, "bad", host=socket.gethostname(), **said)
    assert cause in cli("health", code=1).stdout
    assert cause in troubles(cli, code=1)["worker"][1]


def test_doctor_finds_neglected_queues(cli, app, queue):
    queue.enqueue_many([b"x"] * 101)
    for _ in range(100):
        kill_next(queue, "boom")
    found = troubles(cli, code=1)
    assert found["workers"] == ("fail", "no worker for its 1 job")
    assert found["dead"] == ("warn", "100 dead jobs")
    beat(queue)
    cli("doctor")
    cli("doctor --strict", code=1)


def test_doctor_judges_the_servers_settings(cli):
    with Server("--appendonly", "yes") as server:
        line = f"doctor --url {server.url}"
        assert troubles(cli, f"{line} --strict", code=0) == {}
        server.call("CONFIG", "SET", "appendonly", "no", "maxmemory-policy", "allkeys-lru")
        assert troubles(cli, line, code=0).keys() == {"persistence", "eviction"}
        server.call("CONFIG", "SET", "maxmemory", "100mb")
        assert "allkeys-lru" in troubles(cli, line, code=1)["access"][1]
        server.call("CONFIG", "SET", "maxmemory-policy", "noeviction", "maxmemory", "1")
        assert troubles(cli, line, code=1)["memory"][0] == "fail"


def test_doctor_names_a_replication_backlog_that_fills_the_server(cli):
    with ReplicaSet("--repl-backlog-size", "4mb") as pair:
        for _ in range(50):
            pair.primary.call("SET", "other data", bytes(100_000))
        pair.primary.call("CONFIG", "SET", "maxmemory", "4mb")
        found = troubles(cli, f"doctor --url {pair.url}", code=1)
        assert "4.0 for the replication backlog" in found["memory"][1]


def test_doctor_names_what_a_user_lacks(cli):
    with Server() as server:
        server.call("ACL", "SETUSER", "app", "on", ">pw", "~echomq:*", "+@all", "-time", "-zadd")
        found = troubles(cli, f"doctor --url valkey://app:pw@{server.address}", code=1)
        assert found["acl"][1] == "the user 'app' may not use TIME, ZADD"
        assert "without PUBLISH, SUBSCRIBE" in found["pubsub"][1]
        assert "access" in troubles(cli, f"doctor --url valkey://app:no@{server.address}", code=1)


def test_doctor_asks_about_every_command_that_the_scripts_call():
    folder = resources.files("echomq.lua")
    files = [*folder.iterdir(), *folder.joinpath("lib").iterdir()]
    source = "".join(file.read_text() for file in files if file.name.endswith(".lua"))
    called = set(re.findall(r"(?:call|read|defer)\(\s*'([A-Z]+)'", source))
    assert {"HSET"} < called <= {command.split()[0] for command in NEEDED} | {"PUBLISH"}


def test_metrics_are_served_on_loopback_until_it_is_told_to_stop(cli, queue):
    queue.enqueue(b"x")
    sample = 'echomq_jobs{queue="default",state="pending"} 1.0'
    process = cli.start("metrics --port 0 --json", stdout=subprocess.PIPE)
    url = json.loads(process.stdout.readline())["url"]
    assert url.startswith("http://127.0.0.1:")
    with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(url) as reply:
        assert sample in reply.read().decode()
    port = url.removesuffix("/metrics").rpartition(":")[2]
    assert "cannot listen" in cli("metrics --port", port, code=2).stderr
    process.terminate()
    assert process.wait(30) == 0
    assert sample in cli("metrics --once").stdout
    assert {"name": "echomq_up", "value": 1} in cli.json("metrics --once")


def test_the_exporter_tells_an_autoscaler_the_demand_and_never_a_false_zero(cli, own_server):
    def get(query):
        with contextlib.closing(http.client.HTTPConnection(address)) as connection:
            connection.request("GET", f"/demand{query}")
            reply = connection.getresponse()
            return reply.status, json.load(reply)

    url = f"{own_server.url}?timeout=1"
    with connect(url) as bus:
        bus.queue("a").limit(rate="1/h")
        for name in "ab":
            bus.queue(name).enqueue_many([b""] * 50)
        bus.queue("b").claim()
    line = "metrics --port 0 --json -q a -q b -q unused"
    process = cli.start(line, {"ECHOMQ_URL": url}, stdout=subprocess.PIPE)
    address = json.loads(process.stdout.readline())["url"].split("/")[2]
    status, found = get("")
    assert (status, found["slots"], found["startable"], found["running"]) == (200, 51, 50, 1)
    assert get("?queue=a&queue=a&queue=unused")[1]["slots"] == 1
    assert get("?queue=c") == (400, {"error": "this exporter does not serve the queue 'c'"})
    assert get("?queues=a") == (400, {"error": "the only parameter is queue, not 'queues'"})
    assert 'echomq_startable_jobs{queue="b"} 49.0' in cli("metrics --once --url", url).stdout
    assert 'echomq_demand_slots{queue="b"} 50.0' in cli("metrics --once --url", url).stdout
    assert "a: 1 job could start now" in cli("stats --url", url).stdout
    assert cli.json("stats --url", url)[0]["demand"] == found["queues"]["a"]
    own_server.kill()
    assert get("")[0] == 503


def test_metrics_include_the_histograms_of_a_workers_child_processes(cli, tmp_path):
    shared = {"PROMETHEUS_MULTIPROC_DIR": str(tmp_path)}
    cli("enqueue apart")
    assert cli.start("worker timed_app:app --burst", shared).wait(60) == 0
    text = cli.start("metrics --once", shared, stdout=subprocess.PIPE).communicate()[0].decode()
    for name in ("waiting", "running"):
        assert f'echomq_task_{name}_seconds_count{{queue="default",task="apart"}} 1.0' in text


def test_doctor_checks_each_node_of_a_cluster_that_holds_a_queue(cli):
    with Cluster() as cluster, connect(cluster.url) as bus:
        for name in "abc":  # These hash to the three thirds of the slots.
            beat(bus.queue(name))
        findings = cli.json("doctor --url", cluster.url)["findings"]
    assert [f["level"] for f in findings if f["check"] == "acl"] == ["ok"] * 3


def test_doctor_shows_conflicts_between_apps_and_what_a_gone_app_has_left(cli, url):
    def serve(name, seconds_ago, concurrency):
        with App(url, name=name, clock=lambda: time.time() - seconds_ago) as app:
            app.every(10**6, name=f"{name}.report")(lambda: None)
            app.limit(concurrency=concurrency)
            Worker(app).run(burst=True)
        return app

    gone = serve("gone", 3600, None)
    serve("billing", 0, 5)
    serve("mail", 0, 9)
    found = troubles(cli, code=1)  # No worker is left to fire the schedules.
    assert "declared differently by" in found["conflict"][1]
    assert "'gone.report' is declared by the app 'gone'" in found["abandoned"][1]
    shown = " ".join(cli("doctor", code=1).stdout.split())
    assert "app.unschedule('gone.report', queue='default')" in shown
    with gone:
        gone.unschedule("gone.report")
    serve("mail", 0, 5)
    assert troubles(cli, code=1).keys().isdisjoint({"conflict", "abandoned"})
