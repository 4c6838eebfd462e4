"""Every way that a job ends settles its dependants, and a replay takes that back."""

import pytest

from echomq import JobFailed, ReplayRefused, State
from echomq.model.tuning import MAX_LOST


def fail(world, queue, id):
    world.failing = {"leaf"}


def cancel_while_it_runs(world, queue, id):
    job = queue.claim()
    queue.cancel(id)
    queue.complete(id, job.attempts)


def remove_while_it_runs(world, queue, id):
    queue.claim()
    queue.remove(id)


def lose_every_lease(world, queue, id):
    for _ in range(MAX_LOST):
        queue.claim(lease=1)
        world.clock.advance(1)
    queue.reap()


ENDINGS = {  # What ends the leaf, what its dependants say, and what a callback is given.
    "failure": (fail, "failed: RuntimeError: leaf broke", "JobFailed"),
    "lost leases": (lose_every_lease, "failed: its worker lost the lease", "JobFailed"),
    "impossible cost": (lambda _, q, id: q.limit(rate="1/s"), "failed: its cost", "JobFailed"),
    "cancel": (lambda _, q, id: q.cancel(id), "was cancelled", "JobCancelled"),
    "cancel while it runs": (cancel_while_it_runs, "was cancelled", "JobCancelled"),
    "expiry": (lambda world, *_: world.clock.advance(100), "was cancelled", "JobCancelled"),
    "removal": (lambda _, q, id: q.remove(id), "was removed", "ResultExpired"),
    "removal while it runs": (remove_while_it_runs, "was removed", "ResultExpired"),
    "purge": (lambda _, q, id: q.purge("pending"), "was removed", "ResultExpired"),
}


@pytest.mark.parametrize("queue", ["a", "b"], ids=["same queue", "other queue"])
@pytest.mark.parametrize(("end", "cause", "error"), ENDINGS.values(), ids=ENDINGS)
def test_however_a_leaf_ends_each_dependant_follows_its_policy(world, queue, end, cause, error):
    leaf = world.node("leaf", cost=2, expires=100, keep=0)
    child = world.node("child", leaf, queue=queue)
    grandchild = world.node("grandchild", after=child, queue="c")
    callback = world.node("callback", leaf, child, queue=queue, allow_failures=True)
    first, *strict, tolerant = world.app.enqueue_many([leaf, child, grandchild, callback])
    end(world, world.app.queue("a"), first.id)
    world.work()
    for handle in strict:
        with pytest.raises(JobFailed, match=f"dependency {first.id} {cause}"):
            handle.result(0)
    assert tolerant.result(0) == ["callback", error, "JobFailed"]
    assert set(world.ran) <= {"leaf", "callback"}
    world.assert_no_leftovers()


def test_a_result_removed_by_hand_fails_the_job_that_needed_it(world):
    leaf = world.node("leaf")
    calls = [world.node("child", leaf, queue="b", allow_failures=flag) for flag in (False, True)]
    first, strict, tolerant = world.app.enqueue_many([leaf, *calls])
    world.work("a")
    world.app.queue("a").remove(first.id)
    world.work()
    with pytest.raises(JobFailed, match=f"dependency {first.id} was removed"):
        strict.result(0)
    assert tolerant.result(0) == ["child", "ResultExpired"]
    world.assert_no_leftovers()


def test_a_dependant_fails_at_once_but_a_callback_waits_for_all(world):
    world.failing = {"bad"}
    parts = world.node("bad"), world.node("slow", delay=10)
    strict, callback = world.app.enqueue_many(
        [world.node("strict", *parts), world.node("callback", *parts, allow_failures=True)]
    )
    world.work()
    assert (strict.status().state, callback.status().state) == (State.DEAD, State.BLOCKED)
    world.later(10)
    assert callback.result(0) == ["callback", "JobFailed", ["slow"]]


def test_a_callback_is_told_which_job_failed_and_why(world):
    @world.app.task(queue="b", allow_failures=True)
    def report(outcome):
        return outcome.id, outcome.error

    world.failing = {"bad"}
    handle = report.enqueue(world.node("bad").output)
    world.work()
    assert handle.result(0) == (world.only(State.DEAD).id, "RuntimeError: bad broke")


@pytest.mark.parametrize("queues", ["aaa", "abc"])
def test_replaying_the_dead_job_resumes_the_flow(world, queues):
    world.failing = {"bad"}
    good = world.node("good", keep=0)
    bad = world.node("bad", good, queue=queues[0], keep=0)
    last = world.node("last", world.node("next", bad, good, queue=queues[1]), queue=queues[2])
    dead, handle = world.app.enqueue_many([bad, last])
    for _ in range(2):
        world.later(86_400)
        assert handle.flow().counts[State.DEAD] == 3
        with pytest.raises(ReplayRefused, match="replay that one"):
            handle.replay()
        dead.replay()
        assert (handle.status().state, handle.status().last_error) == (State.BLOCKED, None)
    world.failing = set()
    world.work()
    assert handle.result(0) == ["last", ["next", ["bad", ["good"]], ["good"]]]
    assert world.ran == ["good", "bad", "bad", "bad", "next", "last"]
    world.assert_no_leftovers()


def test_a_flow_resumes_only_when_all_its_dead_jobs_are_replayed(world):
    world.failing = {"one", "two"}
    parts = [world.node("one"), world.node("two", queue="b")]
    one, _, last = world.app.enqueue_many([*parts, world.node("last", *parts)])
    world.work()
    world.failing = set()
    one.replay()
    world.work()
    assert last.status().state is State.DEAD
    assert world.app.queue("b").replay_all() == 1
    world.work()
    assert last.result(0) == ["last", ["one"], ["two"]]


def test_a_replay_does_not_run_a_finished_callback_again(world):
    world.failing = {"bad"}
    world.node("callback", world.node("bad"), queue="b", allow_failures=True).enqueue()
    world.work()
    world.failing = set()
    world.only(State.DEAD).replay()
    world.work()
    assert world.ran == ["bad", "callback", "bad"]
    world.assert_no_leftovers()
