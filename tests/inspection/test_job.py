"""What is said of one job: why it waits, how often it ran, and how each run ended."""

import asyncio
import logging
from datetime import timedelta

import pytest

from echomq import Snooze, State, Worker, current, inspection, model
from tests.inspection.support import beat, kill_next


def work(app):
    Worker(app).run(burst=True)


def test_an_expired_lease_is_not_called_running_nor_blamed_on_a_limit(app, queue, clock):
    queue.limit(concurrency=1)
    held, behind = (queue.enqueue(b"x").id for _ in range(2))
    queue.claim(lease=30)
    assert (queue.why(held).code, queue.why(behind).code) == ("active", "queue-concurrency")
    clock.advance(30)
    assert queue.why(held)[:2] == (
        "lease-expired",
        "its lease has run out, and no worker is serving its queue",
    )
    assert queue.why(behind).code == "no-worker"
    assert held in queue.why(behind).text
    assert app.handle(held).status().lease_expired
    assert inspection.job_detail(queue, held).timeline[0].outcome == "lease expired"
    beat(queue)
    assert queue.why(held).text.endswith("the next claim will take it back")


@pytest.mark.parametrize("expired", [1, 4])
def test_only_the_leases_that_have_run_out_are_marked(queue, clock, expired):
    queue.enqueue_many([b"x"] * 5)
    queue.claim_many(expired, lease=1)
    queue.claim_many(5, lease=9)
    clock.advance(1)
    marks = [job.lease_expired for job in queue.jobs("active")]
    assert marks == [True] * expired + [False] * (5 - expired)


def test_claims_that_were_given_back_are_not_attempts(app, queue):
    handle = app.handle(queue.enqueue(b"x", keep=60).id)
    for _ in range(3):
        job = queue.claim()
        queue.backend.run(queue.name, model.Extend([(job.id, job.attempts)], 10**6, 7))
        queue.release(job.id, job.attempts)
    assert handle.status().attempts == 0
    kill_next(queue, "boom")
    detail = inspection.job_detail(queue, handle.id)
    assert (detail.attempts, detail.job.attempts, handle.status().attempts) == (1, 1, 1)
    assert [(error.attempt, error.token) for error in detail.errors] == [(1, 4)]
    assert [run.outcome for run in detail.timeline] == ["failed"]


def test_a_timeline_tells_each_ending_and_waits_are_not_new_runs(app, queue, echo, clock):
    snoozed = []

    @app.task(name="order", backoff=5)
    def order():
        job = current()
        if job.attempt == 1:
            raise ConnectionError("no route")
        if not snoozed:
            snoozed.append(1)
            raise Snooze(7)
        job.sleep("cool off", 60)
        job.wait_for("approval", timeout=600)
        job.gather("parts", [echo.prepare(1)])

    def after(seconds):
        clock.advance(seconds)
        work(app)
        return handle.why().text.partition(" 20")[0], handle.status().attempts

    def steps():
        return {(s.kind, s.done) for s in inspection.job_detail(queue, handle.id).steps}

    handle = order.enqueue()
    assert after(2) == ("it failed; it runs again at", 1)
    assert after(8) == ("it snoozed; it runs again at", 2)
    assert after(7) == ("it sleeps until", 3)
    assert steps() == {("sleep", False)}
    assert "durable sleep" in inspection.run_job_now(queue, handle.id).text
    assert after(60) == ("it waits for the signal 'approval', until", 3)
    assert steps() == {("sleep", True), ("wait", False)}
    handle.signal("approval")
    assert after(1) == ("it is completed", 3)
    assert steps() == {("sleep", True), ("wait", True), ("signal", True), ("gather", True)}
    runs = inspection.job_detail(queue, handle.id).timeline
    assert [(run.attempt, run.resumed, run.outcome) for run in runs] == [
        (1, False, "failed"),
        (2, False, "snoozed"),
        (2, False, "slept"),
        (2, True, "waited"),
        (2, True, "gathered"),
        (2, True, "completed"),
    ]
    assert runs[0].error == "ConnectionError: no route"
    assert [(run.started - run.ready).total_seconds() for run in runs[:4]] == [2, 3, 0, 0]
    assert runs[2].due == runs[2].ended + timedelta(seconds=60)
    assert all(run.worker for run in runs)


def test_a_timeline_tells_a_timeout_a_lost_lease_and_a_replay(app, queue, clock):
    @app.task(name="slow", timeout=0.01, retries=0)
    async def slow():
        await asyncio.Event().wait()

    handle = slow.enqueue()
    queue.claim(lease=1)
    clock.advance(5)
    queue.reap()
    work(app)
    clock.advance(100)
    handle.replay()
    queue.claim()
    detail = inspection.job_detail(queue, handle.id)
    lost, timed_out, running = detail.timeline
    assert [run.outcome for run in detail.timeline] == ["lost", "timed out", "running"]
    assert (lost.ended - lost.started, timed_out.attempt) == (timedelta(seconds=5), 2)
    assert (running.ready, running.attempt, detail.attempts) == (None, 1, 3)


def test_a_wait_that_has_timed_out_needs_only_a_worker(app, clock):
    handle = app.task(lambda: current().wait_for("go", timeout=5), name="waits").enqueue()
    work(app)
    clock.advance(5)
    assert handle.why().code == "no-worker"


def test_a_job_that_runs_once_stores_no_ending(app, queue, echo):
    id = echo.enqueue().id
    work(app)
    assert (queue.get(id).state, queue.get(id).ends) == (State.COMPLETED, ())


def test_a_stream_reads_as_text_and_only_its_end_is_read(app, queue):
    @app.task(name="talk", backoff=0, logs=True)
    def talk(words):
        for n in range(words):
            current().emit(f"w{n} ")
        current().emit({"done": current().attempt})
        for n in range(3):
            logging.getLogger("shop").warning("line %d", n)
        assert current().attempt > 1

    short, long = talk.enqueue(2), talk.enqueue(3000)
    work(app)
    detail = inspection.job_detail(queue, short.id, last_logs=2)
    parts = [(part.attempt, part.text) for part in detail.stream]
    assert parts == [(1, "w0 w1 {'done': 1}\n"), (2, "w0 w1 {'done': 2}\n")]
    assert [(entry.attempt, entry.message) for entry in detail.logs] == [
        (2, "line 1"),
        (2, "line 2"),
    ]
    detail = inspection.job_detail(queue, long.id)
    assert (detail.chunks, detail.stream_skipped) == (6002, 4002)
    assert detail.stream[-1].text.endswith("w2999 {'done': 2}\n")


@pytest.mark.parametrize("count", [2, 1200])
def test_a_gather_and_a_fan_in_are_counted(app, queue, echo, count):
    parts = [echo.using(queue="idle").prepare(n) for n in range(count)]
    fan_in = echo.enqueue([part.output for part in parts])
    text = inspection.job_detail(queue, fan_in.id).arguments.text
    assert text == f"[<outputs of {count:,} dependencies>]"
    calls = [echo.using(queue="idle").prepare(n) for n in range(count)]
    parent = app.task(lambda: current().gather("parts", calls), name="parent").enqueue()
    Worker(app, queues=["default"]).run(burst=True)
    [step] = inspection.job_detail(queue, parent.id).steps
    assert step.value.startswith(f"{count:,} jobs: JOB")
    assert not step.done


def test_cancel_and_remove_apply_to_the_state_that_was_seen(queue):
    died, started = (queue.enqueue(b"x", keep=60).id for _ in range(2))
    kill_next(queue, "boom")
    queue.claim()
    for act in (inspection.cancel_job, inspection.remove_job):
        assert act(queue, died, State.PENDING) == inspection.Change(False, "has died meanwhile")
    assert inspection.cancel_job(queue, started, State.PENDING).text == "is asked to stop"
    queue.replay(died)
    change = inspection.remove_job(queue, died, State.DEAD)
    assert change == inspection.Change(False, "was replayed meanwhile, and is now pending")


def test_a_second_replay_changes_nothing_even_if_the_job_has_died_again(queue):
    id = queue.enqueue(b"x").id
    kill_next(queue, "boom")
    assert inspection.replay_job(queue, id, 1).changed
    assert inspection.replay_job(queue, id, 1).text == "was already replayed, and is now pending"
    kill_next(queue, "boom")
    assert inspection.replay_job(queue, id, 1).text == "was already replayed, and has died again"
    assert queue.get(id).state is State.DEAD


def test_run_now_ends_only_the_delay_that_was_seen(queue):
    id = queue.enqueue(b"x", delay=60).id
    assert inspection.run_job_now(queue, id, 0).changed
    queue.fail(id, queue.claim().attempts, retry_in=60)
    assert not inspection.run_job_now(queue, id, 0).changed
    assert queue.get(id).state is State.SCHEDULED
