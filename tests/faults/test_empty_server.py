import threading

import pytest

import echomq
from echomq import ids
from tests.faults.held_jobs import Holds
from tests.support import PATIENCE, both_styles, connected, working
from tools.servers import Server


@both_styles
@pytest.mark.parametrize("wipe", [Server.restart, lambda server: server.call("FLUSHALL")])
def test_queues_are_numbered_afresh_and_ids_lead_to_the_right_one(own_server, wipe, style):
    with connected(own_server.url, style) as bus:
        before = {name: bus.queue(name).enqueue(b"old").id for name in ("a", "b")}
        assert bus.queue_of(before["a"]).name == "a"
        wipe(own_server)
        assert bus.queue("a").counts().pending == 0
        assert bus.queue_names() == []
        after = {name: bus.queue(name).enqueue(b"new").id for name in ("b", "a")}
        assert ids.node_of(after["b"]) == ids.node_of(before["a"])
        assert {name: bus.queue_of(id).name for name, id in after.items()} == {"a": "a", "b": "b"}


def test_a_running_worker_declares_its_schedules_and_limits_again(own_server):
    holds, ticked = Holds(own_server.url), threading.Semaphore(0)
    app = holds.app
    app.limit(concurrency=7)

    @app.every(0.05)
    def tick():
        ticked.release()

    with app, working(app):
        orphan = holds.start("orphan")
        own_server.kill()
        while ticked.acquire(timeout=0.1):
            pass
        own_server.start()
        assert ticked.acquire(timeout=PATIENCE)
        assert [schedule.name for schedule in app.schedules()] == [tick.name]
        assert app.bus.backend.run("default", echomq.model.Stats()).own.concurrency == 7
        holds.end("orphan")
        holds.run("new")
        with pytest.raises(echomq.ResultExpired):
            orphan.result(PATIENCE)
