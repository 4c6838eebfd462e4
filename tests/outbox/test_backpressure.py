"""Rows wait in the table for a full queue or group, in order, and hold up no others."""

import pytest
from sqlalchemy.orm import Session

from echomq import QueueFull, ResultTimeout
from echomq.outbox import relay
from echomq.tasks import envelope
from tests.outbox.support import leave, rows_in
from tests.support import PATIENCE, working


def relay_what_fits(outbox):
    with pytest.raises(QueueFull):
        outbox.relay()


def started(app, echo):
    jobs = app.queue().claim_many(100)
    return [envelope.read(job.payload, echo.codec).args[0] for job in jobs]


@pytest.mark.parametrize("group", [None, "a"])
def test_rows_go_in_order_as_room_appears(app, outbox, echo, group):
    (app.queue().group(group) if group else app.queue()).limit(max_pending=2)
    leave(outbox, [echo.using(group=group).prepare(n) for n in range(5)])
    for expected in ([0, 1], [2, 3]):
        relay_what_fits(outbox)
        assert started(app, echo) == expected
    assert outbox.relay() == 1
    assert started(app, echo) == [4]


def test_a_full_group_neither_holds_up_others_nor_is_overtaken(app, outbox, echo, monkeypatch):
    monkeypatch.setattr(relay, "BATCH", 10)
    app.queue().limit_groups(max_pending=1)
    leave(outbox, [echo.using(group="a").prepare(n) for n in range(90)])
    leave(outbox, [echo.using(group="b").prepare("b")])
    order = []
    while "b" not in order:
        assert outbox.current_relay.run_once(early=True).has_more or app.queue().counts().pending
        order += started(app, echo)
    assert order == [0, "b"]
    relay_what_fits(outbox)
    assert started(app, echo) == [1]
    assert rows_in(outbox) == 88


def test_a_handle_waits_for_its_row(app, outbox, echo):
    app.queue().limit(max_pending=1)
    echo.enqueue(0)
    with Session(outbox.engine) as session, session.begin():
        handle = outbox.enqueue(session, echo.prepare(1))
    with pytest.raises(ResultTimeout):
        handle.result(0.05)
    with working(app):
        assert handle.result(PATIENCE)[0] == 1
