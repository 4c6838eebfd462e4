"""Caps on pending jobs. tests/worker has the jobs that wait for room."""

import pickle

import pytest

import echomq
from echomq import QueueFull, model
from echomq.model import Full, NackKind, Options, WhenFull
from echomq.model.job import SECOND
from tests.contract.moves import started


@pytest.fixture
def run(bus):
    return lambda command: bus.backend.run("jobs", command)


def refusal(queue, payload=b"x", **options):
    with pytest.raises(QueueFull) as caught:
        queue.enqueue(payload, **options)
    error = caught.value
    return error.queue, error.group, error.cap, error.pending


@pytest.mark.parametrize(
    "options", [{}, {"priority": 1}, {"group": "a"}, {"delay": 5}, {"unique": "new"}], ids=str
)
def test_a_full_queue_refuses_new_jobs_until_one_starts(queue, options):
    queue.limit(max_pending=2)
    queue.enqueue(b"x")
    queue.enqueue(b"x", group="b")
    assert refusal(queue, **options) == ("jobs", None, 2, 2)
    assert queue.counts()[:3] == (2, 0, 0)
    queue.claim()
    assert queue.enqueue(b"x", **options).admission == "enqueued"


def test_the_error_names_the_cap_and_pickles():
    error = pickle.loads(pickle.dumps(QueueFull("jobs", "a", 1000, 1001)))
    assert isinstance(error, echomq.NotWritten)
    assert str(error) == (
        "the group 'a' of the queue 'jobs' is full: it has 1,001 pending, and its max_pending is "
        "1,000"
    )


def test_a_groups_own_cap_stands_in_for_the_default_and_each_can_be_lifted(queue, run):
    queue.limit_groups(max_pending=1)
    queue.group("gold").limit(max_pending=2, weight=3)
    for group in ("a", "b", "gold", "gold", None, None):
        queue.enqueue(b"x", group=group)
    assert refusal(queue, group="a") == ("jobs", "a", 1, 1)
    assert refusal(queue, group="gold") == ("jobs", "gold", 2, 2)
    queue.group("gold").limit(weight=None)
    assert run(model.ListNames(model.NameKind.LIMITED_GROUPS)) == ["gold"]
    queue.group("gold").limit(max_pending=None)
    assert refusal(queue, group="gold") == ("jobs", "gold", 1, 2)
    queue.limit_groups(max_pending=None)
    queue.enqueue(b"x", group="gold")


@pytest.mark.parametrize("bad", [0, -1, 1.5, True, "3"])
def test_a_cap_is_a_whole_number(queue, bad):
    with pytest.raises(echomq.InvalidInput, match="max_pending"):
        queue.limit(max_pending=bad)


def test_duplicates_and_debounces_need_no_room(queue):
    queue.limit(max_pending=1)
    later = queue.enqueue(b"old", unique="d", debounce=5).id
    first = queue.enqueue(b"x", unique="u").id
    assert queue.enqueue(b"x", unique="u") == (first, "duplicate")
    assert queue.enqueue(b"x", id=first) == (first, "duplicate")
    assert queue.enqueue(b"new", unique="d", debounce=5) == (later, "replaced")


def test_accepted_jobs_become_pending_whatever_the_cap(queue, clock):
    retried, dead = started(queue), started(queue)
    queue.enqueue(b"x", delay=1)
    queue.limit(max_pending=1)
    queue.enqueue(b"x")
    queue.fail(retried.id, retried.attempts, retry_in=0)
    queue.fail(dead.id, dead.attempts)
    queue.replay(dead.id)
    clock.advance(1)
    queue.promote()
    assert refusal(queue) == ("jobs", None, 1, 4)


def test_jobs_that_share_a_command_are_refused_one_by_one(queue, run):
    queue.limit_groups(max_pending=1)
    runs = [(Options(group="a"), [b"1", b"2"]), (Options(group="b"), [b"3"])]
    reply = run(model.Enqueue(runs))
    assert reply.refused == {1: Full("a", 1, 1)}
    assert [queue.get(id).payload for id in reply.ids[::2]] == [b"1", b"3"]
    assert run(model.Enqueue(runs, WhenFull.ADMIT)).refused == {}


@pytest.mark.parametrize("size", [1, 20_000], ids=["short", "uploaded"])
def test_a_list_stops_at_the_cap_and_leaves_nothing_else(queue, stored, size):
    queue.limit(max_pending=3)
    payloads = [bytes([n]) * size for n in range(5)]
    with pytest.raises(echomq.PartialEnqueue) as caught:
        queue.enqueue_many(payloads)
    error = caught.value
    assert (type(error.__cause__), error.unknown) == (QueueFull, range(3, 3))
    assert [queue.get(receipt.id).payload for receipt in error.receipts] == payloads[:3]
    refusal(queue, payloads[0])
    assert queue.purge() == 3
    assert not stored()


def test_a_wait_for_room_ends_at_its_timeout(queue):
    queue.limit(max_pending=1)
    queue.enqueue(b"x", wait_for_room=60)
    assert refusal(queue, wait_for_room=0.02) == ("jobs", None, 1, 1)
    with pytest.raises(echomq.InvalidInput, match="wait_for_room"):
        queue.enqueue(b"x", wait_for_room=True)


def test_a_flow_is_refused_whole_unless_it_could_never_fit(bus, queue, stored):
    app = echomq.App(bus.backend)
    part = app.task(name="part", queue="jobs")(lambda: None)

    def flow(width):
        return part.using(after=[part.prepare() for _ in range(width)]).prepare()

    queue.limit(max_pending=3)
    flow(2).enqueue()
    with pytest.raises(QueueFull, match="no room for 2 jobs"):
        flow(2).enqueue()
    assert queue.counts()[:4] == (2, 0, 0, 1)
    flow(4).enqueue()
    with pytest.raises(QueueFull, match="6 pending"):
        flow(4).enqueue()
    assert queue.counts()[:4] == (6, 0, 0, 2)


def test_a_flow_is_discarded_if_its_room_is_taken_before_its_commit(queue, run, clock):
    queue.limit(max_pending=1)
    gate, id = run(model.Mint(2))
    now = run(model.Gate(gate, [model.Page("jobs", (id,))], SECOND))
    needs = [(None, 1)]
    assert run(model.Stage("jobs", now, [model.Member(id, Options(), b"x")], needs)) == "ok"
    queue.enqueue(b"x")
    assert run(model.Commit(gate, needs=needs)).verdicts == [Full(None, 1, 1)]
    assert queue.get(id) is None


def test_a_write_that_is_refused_leaves_no_receipt(queue, run):
    queue.limit(max_pending=1)
    members = [model.Member(id, Options(), b"x") for id in run(model.Mint(3))]
    writes = [model.Write(m.id, m, staged=m is members[2]) for m in members]
    command = model.WriteOnce(run(model.Forget([])), writes)
    assert [*run(command).refused] == [1, 2]
    queue.claim()
    assert [*run(command).refused] == [2]
    assert queue.counts()[:4] == (1, 1, 0, 0)


def test_a_job_says_which_queue_it_waits_for(queue, run, clock):
    job = started(queue)
    run(model.Stall(job.id, job.attempts, True, "mail big co"))
    assert queue.why(job.id)[:2] == (
        "queue-full",
        "it has started, and waits for room in the group 'big co' of the queue 'mail'",
    )
    run(model.Exchange(nacks=[model.Nack(job.id, job.attempts, NackKind.FULL, SECOND, "mail")]))
    assert queue.why(job.id).text.startswith("the queue 'mail' had no room")
    assert (queue.get(job.id).failures, queue.get(job.id).last_end.how) == (0, "queue-full")
    clock.advance(1)
    job = queue.claim()
    run(model.Exchange(nacks=[model.Nack(job.id, job.attempts, NackKind.FULL, SECOND)]))
    assert queue.why(job.id).code == "server-full"
