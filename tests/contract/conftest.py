"""Each test here runs on both backends and, through `bus` or `queue`, in both calling styles.

ECHOMQ_TEST_TOPOLOGY=cluster or sentinel puts the wire half on that topology.
"""

from datetime import UTC, datetime

import pytest

import echomq
from echomq.model.persistent.champ import Champ
from echomq.model.persistent.sortedset import SortedSet
from echomq.model.persistent.timeline import Timeline
from echomq.testing import FakeClock
from tests.flows.world import World
from tests.support import STYLES, connected
from tools.topologies import Cluster, SentinelSet


@pytest.fixture
def primary(deployment):
    """The server that holds the keys of the queue "jobs"."""
    if isinstance(deployment, Cluster):
        return deployment.owner(deployment.slot_of("jobs"))
    return deployment.primary if isinstance(deployment, SentinelSet) else deployment


@pytest.fixture(params=["memory", "wire"])
def backend_url(request, prefix):
    if request.param == "memory":
        return "memory://"
    return f"{request.getfixturevalue('deployment').url}?prefix={prefix}"


@pytest.fixture
def clock():
    return FakeClock(datetime(2030, 1, 1, tzinfo=UTC))


@pytest.fixture(params=STYLES)
def bus(request, backend_url, clock):
    with connected(backend_url, request.param, clock=clock) as bus:
        yield bus


@pytest.fixture
def world(backend_url, clock):
    with echomq.connect(backend_url, clock=clock) as bus:
        yield World(bus.backend, clock)


@pytest.fixture
def queue(bus):
    return bus.queue("jobs")


@pytest.fixture
def stored(request, backend_url, bus, prefix):
    """A function that names the structures in which the `queue` fixture's queue holds anything."""

    def in_memory():
        fields = vars(bus.backend.snapshot("jobs")).items()
        names = {name for name, v in fields if isinstance(v, Champ | SortedSet | Timeline) and v}
        return names - {"periods"}

    def on_the_wire():
        keys = request.getfixturevalue("primary").call("KEYS", f"{prefix}:{{jobs}}:*")
        lasting = {"meta", "marker", "sender", "history", "returns", "tasks"}
        return {key.decode().split(":")[2] for key in keys} - lasting

    return in_memory if backend_url == "memory://" else on_the_wire
