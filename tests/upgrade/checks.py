"""What the upgrade tests ask of the ledger and of the server."""

import json
import time

from echomq import connect, model
from tests.upgrade.shop import QUEUES

LASTING_KEYS = {"meta", "marker", "peers", "sender", "queues", "names"}
LASTING_KEYS |= {"history", "returns", "tasks"}


def ledger(folder, kind):
    """The release and the details of each entry of a kind."""
    path = folder / "ledger"
    lines = path.read_text().split("\n")[:-1] if path.exists() else []
    return [(release, *rest) for release, what, *rest in map(json.loads, lines) if what == kind]


def assert_nothing_is_left(server):
    """For when every job is deleted, and no worker runs: after some upkeep, nothing may remain."""
    with connect(server.url, clock=lambda: time.time() + 60) as bus:
        for name in QUEUES * 2:
            schedules = bus.backend.run(name, model.Schedules())[1]
            bus.backend.run(name, model.SaveSchedules(drop=[s.name for s in schedules]))
            assert bus.queue(name).claim() is None
        assert [bus.backend.run(name, model.Stats()).kept for name in QUEUES] == [0] * len(QUEUES)
    keys = [key.decode() for key in server.call("KEYS", "*")]
    assert [key for key in keys if key.split(":")[2] not in LASTING_KEYS] == []
