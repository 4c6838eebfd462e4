"""A flow is admitted whole or not at all, and its events arrive once, whoever dies and when."""

import threading
from itertools import count

import pytest

from echomq import JobFailed, NotWritten, OutcomeUnknown, State, Unavailable, model
from echomq.worker.scheduler import Relay
from tests.flows.world import QUEUES, Died

GATE_GIVES_UP = 300


def diamond(world, **options):
    top = world.node("top", keep=0, **options)
    sides = [world.node(queue, top, queue=queue, keep=0) for queue in "bc"]
    return world.node("bottom", *sides, keep=0)


def failing(kind, error, *, sent):
    """A hook that raises around each command of one kind."""

    def hook(queue, command, was_sent):
        if type(command) is kind and was_sent == sent:
            raise error

    return hook


def crashes(world, action):
    """Do `action` with a death at each moment in turn, until it gets through."""
    for step in count():
        try:
            with world.die_at(step):
                action()
        except Died:
            yield step
        else:
            return


def test_a_producer_that_dies_at_any_step_leaves_a_whole_flow_or_none(world):
    outcomes = []
    for _ in crashes(world, diamond(world).enqueue):
        world.work()
        outcomes.append(sorted(world.ran))
        world.ran.clear()
        world.later(GATE_GIVES_UP)
        assert (world.ran, world.leftovers()) == ([], {})
    whole = ["b", "bottom", "c", "top"]
    decided = outcomes.index(whole)
    assert decided > 10
    assert outcomes == [[]] * decided + [whole] * (len(outcomes) - decided)


def test_a_half_written_flow_is_discarded_though_its_last_queue_has_no_worker(world):
    parts = [world.node(n, queue="b") for n in range(600)]
    with world.hooked(failing(model.Commit, Died, sent=False)), pytest.raises(Died):
        world.node("last", *parts).enqueue()
    world.work("b")
    assert len(world.jobs(State.BLOCKED)) == 601
    world.later(GATE_GIVES_UP, "b")
    assert (world.ran, world.leftovers()) == ([], {})


@pytest.mark.parametrize("kind", [model.Stage, model.Commit], ids=["staging", "committing"])
def test_a_producer_that_stalls_past_the_gate_is_told_and_leaves_nothing(world, kind):
    def stall(queue, command, sent):
        if type(command) is kind and not sent:
            world.clock.advance(GATE_GIVES_UP)
            world.direct.queue("a").promote()

    with world.hooked(stall), pytest.raises(NotWritten, match="took too long"):
        diamond(world).enqueue()
    world.work()
    assert (world.ran, world.leftovers()) == ([], {})


def test_a_refusal_by_one_queue_takes_back_what_the_others_got(world):
    def refuse(queue, command, sent):
        if queue == "c" and type(command) is model.Stage:
            raise Unavailable("c is away")

    with world.hooked(refuse), pytest.raises(NotWritten, match="c is away"):
        diamond(world).enqueue()
    assert world.leftovers() == {}


def test_only_a_lost_reply_to_the_commit_leaves_the_outcome_in_doubt(world):
    lost = OutcomeUnknown("no reply")
    with world.hooked(failing(model.Stage, lost, sent=True)), pytest.raises(NotWritten):
        diamond(world).enqueue()
    with world.hooked(failing(model.Commit, lost, sent=True)), pytest.raises(OutcomeUnknown):
        diamond(world).enqueue()
    world.later(GATE_GIVES_UP)
    assert (len(world.ran), world.leftovers()) == (4, {})


@pytest.mark.parametrize("victim", ["a", "b"], ids=["parent", "dependant"])
@pytest.mark.parametrize("verb", ["promote", "purge"], ids=["expires", "is purged"])
def test_a_member_that_ends_while_the_flow_is_written_strands_nobody(world, victim, verb):
    def end_it(queue, command, sent):
        if type(command) is model.Stage and sent and queue == victim:
            world.clock.advance(2)
            getattr(world.direct.queue(queue), verb)()

    def node(queue, *parents):
        return world.node(queue, *parents, queue=queue, expires=1 if queue == victim else None)

    with world.hooked(end_it):
        world.node("last", node("b", node("a"), node("c")), queue="c").enqueue()
    world.work()
    assert victim not in world.ran
    assert len(world.jobs(State.DEAD)) == (2 if victim == "a" else 1)
    world.assert_no_leftovers()


def complete_unannounced(world):
    queue = world.app.queue("a")
    job = queue.claim()
    with world.hooked(failing(model.Relay, Died, sent=False)), pytest.raises(Died):
        queue.complete(job.id, job.attempts)


def ended_unannounced(world):
    """A flow in which one of two parents has ended, and only its own queue knows."""
    handle = world.node(
        "last", world.node("one"), world.node("two", queue="c"), queue="b"
    ).enqueue()
    complete_unannounced(world)
    assert waiting(world, handle) == 2
    return handle


def waiting(world, handle):
    return world.direct.queue("b").get(handle.id).waiting


@pytest.mark.parametrize("queue", ["a", "b"], ids=["the sender's", "the receiver's"])
def test_a_worker_of_either_queue_delivers_what_a_dead_process_left(world, queue):
    handle = ended_unannounced(world)
    world.work(queue)
    assert waiting(world, handle) == 1


def test_a_burst_runs_a_job_that_a_notice_freed_just_after_its_queue_was_found_empty(
    world, monkeypatch
):
    handle = world.node("last", world.node("first"), queue="b").enqueue()
    complete_unannounced(world)
    found_empty, delivered, relay = threading.Event(), threading.Event(), Relay._work
    monkeypatch.setattr(Relay, "_work", lambda *args: (relay(*args), delivered.set()))

    def deliver_between_a_look_and_its_reply(queue, command, sent):
        if isinstance(command, model.Deliver):
            assert found_empty.wait(10)
        elif queue == "b" and isinstance(command, model.Exchange) and sent:
            found_empty.set()
            assert delivered.wait(10)

    with world.hooked(deliver_between_a_look_and_its_reply):
        world.work("a", "b")
    assert handle.status().state is State.COMPLETED


def test_a_notice_that_is_delivered_again_counts_once(world):
    handle = ended_unannounced(world)
    for _ in range(3):
        with world.hooked(failing(model.Deliver, OutcomeUnknown("no reply"), sent=True)):
            world.app.queue("a").promote()
        assert waiting(world, handle) == 1
    assert "outbox" in world.leftovers()["a"]
    world.work()
    assert handle.result(0) == ["last", None, ["two"]]
    world.assert_no_leftovers()


def test_a_queue_that_is_away_gets_its_notice_later_and_delays_no_other(world):
    def b_is_away(queue, command, sent):
        if queue == "b":
            raise Unavailable("b is away")

    diamond(world).enqueue()
    with world.hooked(b_is_away):
        world.work("a", "c")
    assert world.ran == ["top", "c"]
    world.work()
    assert (world.ran, world.leftovers()) == (["top", "c", "b", "bottom"], {})


def test_whoever_ends_a_job_tells_its_dependants_with_no_worker(world):
    first = world.node("first")
    last = world.node("last", world.node("next", first, queue="b"), queue="c")
    leaf, handle = world.app.enqueue_many([first, last])
    leaf.cancel()
    with pytest.raises(JobFailed, match=f"dependency {leaf.id} was cancelled"):
        handle.result(0)


def test_a_death_at_any_step_of_telling_loses_no_notice_and_repeats_none(world):
    queue, deaths = world.app.queue("a"), 0
    for step in count(1):
        top, slow = world.node("top", keep=0), world.node("slow", delay=5, keep=0)
        world.app.enqueue_many(world.node(q, top, slow, queue=q, keep=0) for q in QUEUES)
        job = queue.claim()
        try:
            with world.die_at(step):
                queue.complete(job.id, job.attempts)
            break
        except Died:
            deaths += 1
        world.work()
        assert [job.waiting for job in world.jobs(State.BLOCKED)] == [1, 1, 1]
        world.later(5)
        assert (sorted(world.ran), world.leftovers()) == ([*QUEUES, "slow"], {})
        world.ran.clear()
    assert deaths > 6
