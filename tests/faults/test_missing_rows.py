import pytest

import echomq
from tests.support import connected


@pytest.fixture
def queue(url, clock):
    with connected(url, clock=clock) as bus:
        bus.queue().limit_groups(ordered=True)
        yield bus.queue()


@pytest.mark.parametrize("group", [None, "tenant"])
@pytest.mark.parametrize("state", ["pending", "active", "scheduled"])
def test_a_row_deleted_by_hand_is_reported_once_and_skipped(
    server, prefix, queue, clock, caplog, state, group
):
    lost = queue.enqueue(bytes(1000), group=group, delay=5 if state == "scheduled" else None)
    if state == "active":
        held = queue.claim(lease=5)
    survivor = queue.enqueue(b"survivor", group=group)
    assert server.call("HDEL", f"{prefix}:{{default}}:rows", lost.id) == 1
    if state == "active":
        with pytest.raises(echomq.Gone):
            queue.complete(held.id, held.attempts)
    clock.advance(6)

    [job] = queue.claim_many(5)
    queue.complete(job.id, job.attempts)

    assert job.id == survivor.id
    assert queue.claim() is None
    assert caplog.text.count(f"skipped {lost.id}") == 1
    assert queue.counts()[:5] == (0, 0, 0, 0, 0)
    assert not server.call("EXISTS", f"{prefix}:{{default}}:data", f"{prefix}:{{default}}:groups")


def test_a_unique_key_is_freed_with_its_missing_owner(server, prefix, queue):
    owner = queue.enqueue(b"first", unique="key")
    server.call("HDEL", f"{prefix}:{{default}}:rows", owner.id)
    assert queue.enqueue(b"second", unique="key").admission is echomq.Admission.ENQUEUED
