"""An idle worker's claim waits at the server. Here it never times out, so only a marker ends it."""

import threading
import time

import pytest

from echomq import App, Worker, WornOut
from echomq.worker import fetcher
from tests.support import PATIENCE, calls_of, claims_of, falls_idle, reaches, working
from tools.waiting import wait_until


@pytest.fixture(autouse=True)
def no_regular_look(monkeypatch):
    monkeypatch.setattr(fetcher, "POLL_EVERY", 3600)


@pytest.fixture
def server(own_server):
    """What `proxy` stands in front of."""
    return own_server


@pytest.fixture
def ran():
    return []


@pytest.fixture
def app(proxy, ran):
    """The worker's, behind the proxy."""
    with App(proxy.url) as app:
        app.task(ran.append, name="note")
        yield app


@pytest.fixture
def note(own_server):
    """A producer's task, which goes around the proxy."""
    with App(own_server.url) as direct:
        yield direct.task(lambda value: None, name="note")


@pytest.mark.parametrize("waited", [0, 0.4], ids=["at once", "later than the timeout"])
def test_a_job_is_leased_with_no_word_from_the_worker_and_outlives_a_lost_reply(
    app, note, ran, proxy, own_server, waited
):
    app.use(f"{proxy.url}?timeout=0.3" if waited else proxy.url)
    with working(app, lease=600):
        falls_idle(own_server)
        time.sleep(waited)  # The timeout is on the real clock.
        proxy.stall()
        handle = note.enqueue("once")
        reaches(handle, "active")
        proxy.resume()
        proxy.cut()
        handle.result(PATIENCE)
    assert (ran, claims_of(handle)) == (["once"], 1)


def test_a_job_that_it_took_unheard_as_the_worker_stopped_is_given_back(
    app, note, ran, proxy, own_server
):
    with working(app):
        falls_idle(own_server)
        proxy.abandon()
        handle = note.enqueue("unheard")
        reaches(handle, "active")
        app.close()  # Its idle connections are half-open too, and would only slow the test.
    status = handle.status()
    assert (ran, status.state, status.lost, status.failures) == ([], "pending", 0, 0)


def test_a_worker_that_has_stopped_claims_nothing(app, note, own_server):
    with working(app):
        falls_idle(own_server)
    handle = note.enqueue("late")
    assert (handle.status().state, claims_of(handle)) == ("pending", 0)


def test_a_worker_that_stopped_in_an_outage_claims_nothing_after_it(app, note, proxy, own_server):
    before = set(threading.enumerate())
    with working(app):
        falls_idle(own_server)
        proxy.refuse()
        proxy.cut()
    handle = note.enqueue("late")
    proxy.accept()
    wait_until(
        lambda: all(t in before or t.name != "echomq-waiter" for t in threading.enumerate()),
        "its last wait to end",
    )
    assert (handle.status().state, claims_of(handle)) == ("pending", 0)


def test_a_worker_that_is_running_a_job_is_not_given_one_unasked(
    app, note, proxy, own_server, gate
):
    app.task(gate.wait, name="hold")
    with working(app):
        reaches(note.app.task(lambda: None, name="hold").enqueue(), "active")
        falls_idle(own_server)
        proxy.stall()  # As if that job held the GIL.
        status = note.enqueue("for another").status()
        proxy.resume()
        proxy.cut()
        gate.set()
    assert status.state == "pending"


def test_it_takes_no_more_jobs_than_there_are_slots(app, note, own_server, gate):
    app.task(gate.wait, name="hold")
    hold = note.app.task(lambda: None, name="hold")
    with working(app, concurrency=2):
        falls_idle(own_server)
        handles = note.app.enqueue_many(hold.using(delay=0.05).prepare() for _ in range(5))
        wait_until(lambda: note.app.queue().counts()[:2] == (3, 2), "the slots to fill")
        gate.set()
        for handle in handles:
            handle.result(PATIENCE)
    assert [claims_of(handle) for handle in handles] == [1] * 5


def test_a_batch_that_is_forming_leaves_no_claim_for_the_slot_that_it_will_take(
    app, note, own_server, gate
):
    started = threading.Event()
    app.batch(size=10, wait=0.05, name="batch")(lambda items: started.set() or gate.wait())
    with working(app, concurrency=1):
        falls_idle(own_server)
        note.app.task(lambda item: None, name="batch").enqueue(0)
        assert started.wait(PATIENCE)
        reaches(note.using(expires=0.1).enqueue("too late"), "cancelled")
        gate.set()


def test_it_counts_towards_max_jobs(app, note, ran, own_server):
    def run():
        with pytest.raises(WornOut, match="it has run 2 jobs"):
            Worker(app, max_jobs=2).run()

    worker = threading.Thread(target=run)
    worker.start()
    falls_idle(own_server)
    note.app.enqueue_many(note.using(delay=0.05).prepare(n) for n in range(4))
    worker.join(PATIENCE)
    assert (worker.is_alive(), sorted(ran)) == (False, [0, 1])


def test_a_server_that_refuses_the_wait_is_polled_and_not_flooded(app, note, own_server, caplog):
    own_server.call("ACL", "SETUSER", "default", "-bzpopmin")
    with working(app):
        note.using(delay=1).enqueue("polled").result(PATIENCE)
    assert calls_of(own_server)["evalsha"] < 100
    assert caplog.text.count("cannot wait for jobs") == 1
    assert "bzpopmin" in caplog.text
