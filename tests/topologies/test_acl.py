"""The ACL is read from the docs, so the line that users copy is the one that is tested."""

import re
from pathlib import Path

import pytest

import echomq
from tests.support import calls_of, connected
from tests.topologies.workload import exercise
from tools.servers import Server
from tools.topologies import Cluster, ReplicaSet

ROOT = Path(__file__).parents[2]
[LINE] = re.findall(r"^ACL SETUSER .*", (ROOT / "docs/guides/servers.md").read_text(), re.MULTILINE)
GRANTED = {word[1:] for word in LINE.split() if word.startswith("+")}
LUA = "".join(file.read_text() for file in (ROOT / "lua").rglob("*.lua"))
IN_SCRIPTS = {name.lower() for name in re.findall(r"\b(?:p?call|read|defer)\('([A-Z]+)'", LUA)}


def as_the_user(url, servers, *more):
    for server in servers:
        server.call(*LINE.split(), *more)
    return url.replace("://", "://echomq:PASSWORD@")


def test_everything_works_under_the_documented_acl_and_nothing_in_it_is_spare():
    with ReplicaSet() as pair:
        url = as_the_user(pair.url, [pair.primary])
        pair.primary.call("CONFIG", "RESETSTAT")
        exercise(url)
        assert pair.primary.call("ACL", "LOG") == []
        # A subscriber pings only after seconds of silence.
        assert GRANTED - IN_SCRIPTS - calls_of(pair.primary).keys() <= {"ping"}


def test_the_documented_acl_has_every_command_that_a_script_names():
    assert len(IN_SCRIPTS) > 20
    assert IN_SCRIPTS <= GRANTED


def test_a_cluster_needs_one_grant_more():
    with Cluster() as cluster:
        url = as_the_user(cluster.url, cluster.nodes)
        with connected(url) as bus, pytest.raises(echomq.Misconfigured, match=r"cluster\|slots"):
            bus.queue().counts()
        exercise(as_the_user(cluster.url, cluster.nodes, "+cluster|slots"))


def test_a_prefix_outside_the_acl_is_refused_with_nothing_written():
    with Server() as server:
        with (
            connected(as_the_user(server.url, [server]), prefix="other") as bus,
            pytest.raises(echomq.Misconfigured, match=r"(?i)permission"),
        ):
            bus.queue().enqueue(b"job")
        assert server.call("DBSIZE") == 0


def test_a_user_of_one_queue_needs_one_pattern_more_for_limiters():
    patterns = "resetkeys", "~echomq:{default}:*", "~echomq:{#}:*"
    with Server() as server, echomq.App(as_the_user(server.url, [server], *patterns)) as app:
        api = app.limiter("api", concurrency=1)
        job = app.task(lambda: "ran", name="call", limits=api).enqueue()
        with pytest.raises(echomq.Misconfigured, match=r"(?i)permission"):
            api.status()
        as_the_user(server.url, [server], *patterns, "~echomq:{#limiters}:*")
        echomq.Worker(app).run(burst=True)
        assert job.result(0) == "ran"
