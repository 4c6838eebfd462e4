"""For a backlog of short jobs, a worker has two exchanges in flight."""

import threading
from collections import Counter

import pytest

from echomq import App, OutcomeUnknown, Worker, model
from echomq.backends.valkey.connector import Connector
from echomq.queue import Bus
from echomq.worker import fetcher
from echomq.worker.dispatcher import Dispatcher

JOBS = 6000


class Pairing(Connector):
    """It holds each exchange's reply for a moment, or until a second exchange has had its own."""

    def __init__(self, url, on_pair):
        super().__init__(url)
        self.on_pair, self.pairs, self.claims = on_pair, 0, []
        self._lock, self._held = threading.Lock(), None

    async def send_request(self, style, queue, command, request):
        if type(command) is not model.Exchange:
            return await super().send_request(style, queue, command, request)
        with self._lock:
            reply = await super().send_request(style, queue, command, request)
            self.claims += [(request.began, job.id) for job in reply.jobs[:1]]
            first, own = self._held, threading.Event()
            self._held = None if first else own
        if first:
            self.pairs += 1
            first.set()
            self.on_pair(self.pairs)
        elif not own.wait(0.02):
            with self._lock:
                self._held = None
        return reply


@pytest.fixture
def drain(url):
    def drain(on_pair=lambda worker, count: None, concurrency=8):
        backend, ran = Pairing(url, lambda count: on_pair(worker, count)), []
        with App() as app:
            app.use(Bus(backend))
            task = app.task(lambda n: ran.append(n), name="note", keep=0)
            app.enqueue_many(map(task.prepare, range(JOBS)))
            worker = Worker(app, concurrency=concurrency)
            worker.run(burst=True)
            return backend, ran, app.queue("default").counts()

    return drain


def test_each_job_runs_once_and_replies_are_taken_in_the_order_of_their_claims(drain, monkeypatch):
    admitted, admit = [], Dispatcher.admit

    def note(self, queue, jobs, *rest):
        admitted.append(jobs[0].id)
        admit(self, queue, jobs, *rest)

    monkeypatch.setattr(Dispatcher, "admit", note)
    monkeypatch.setattr(fetcher, "SLOW", 60)
    backend, ran, counts = drain()
    assert backend.pairs
    assert admitted == [id for _, id in sorted(backend.claims)]
    assert sorted(ran) == [*range(JOBS)]
    assert counts.completed == sum(counts) == JOBS


def test_a_lost_reply_to_the_second_loses_and_repeats_no_job(drain):
    def lose_the_first(worker, count):
        if count == 1:
            raise OutcomeUnknown("injected")

    backend, ran, counts = drain(lose_the_first)
    assert backend.pairs
    assert Counter(ran) == Counter(range(JOBS))
    assert counts.completed == sum(counts) == JOBS


def test_a_stop_gives_back_the_jobs_of_both(drain):
    _, ran, counts = drain(lambda worker, count: worker.stop())
    assert (counts.active, counts.pending) == (0, JOBS - len(ran))
    assert counts.pending


def test_a_worker_with_one_slot_has_one_in_flight(drain):
    backend, ran, _ = drain(concurrency=1)
    assert (backend.pairs, len(ran)) == (0, JOBS)


def test_both_name_a_job_that_needs_a_limiter_in_mid_backlog(url):
    """Else such a job waits for as long as the exchanges go on overlapping."""
    ran, answers = [], []

    class Noting(Pairing):
        async def send_request(self, style, queue, command, request):
            if type(command) is model.Exchange:
                answers.append(command.answer)
            return await super().send_request(style, queue, command, request)

    with App() as app:
        app.use(Bus(Noting(url, lambda count: count == 1 and urgent.enqueue(JOBS))))
        task = app.task(lambda n: ran.append(n), name="note", keep=0)
        urgent = task.using(priority=1, limits=[app.limiter("one", concurrency=1)])
        app.enqueue_many(map(task.prepare, range(JOBS)))
        Worker(app, ["first", "default"], concurrency=8).run(burst=True)
    assert sorted(ran) == [*range(JOBS + 1)]
    assert None not in answers
