"""Named limiters, weights and caps arrive while release 0.1.0 is still running."""

import itertools
import json

import httpx2
import msgpack
import pytest
import redis

from echomq import App, QueueFull, gather, model
from tests.support import PATIENCE
from tests.upgrade.checks import ledger
from tools.waiting import wait_until

REFUSAL = "stored in format version 2"


@pytest.fixture
def program():
    return "vendor"


@pytest.fixture
def app(own_server):
    with App(own_server.url) as app:
        yield app


@pytest.fixture
def format_of(own_server):
    return lambda queue: int(own_server.call("HGET", f"echomq:{{{queue}}}:meta", "format"))


def test_a_backlog_drains_under_the_limiter_that_its_task_has_gained(
    old, new, app, format_of, tmp_path
):
    ids = old.call("backlog", 200)
    app.queue("calls").pause()
    new.worker(), new.worker()
    assert format_of("calls") == 1
    app.queue("calls").resume()
    assert gather([*map(app.handle, ids)], timeout=2 * PATIENCE) == [*range(200)]
    calls = ledger(tmp_path, "call")
    started = [n for _, n, change in calls if change == 1]
    assert sorted(started) == [*range(201)]
    assert [n for n in started if n % 5 == 3 and n < 198] == [*range(3, 198, 5)]  # The ordered.
    assert max(itertools.accumulate(change for *_, change in calls)) <= 2
    assert format_of("calls") == 2


def test_the_old_release_goes_on_with_the_queues_that_need_no_limiter(old, new, app, format_of):
    worker, plain = old.worker(), app.queue("plain")
    new.call("enqueue", "call", {}, 0)
    worker.wait_for_log(REFUSAL)
    new.cli("worker", "vendor:app", "--burst")  # It declares the caps and the outcome handler.
    plain.group("heavy").limit(weight=3, max_pending=100)
    new.worker("--queue", "calls")

    groups = [{}, {"group": "heavy"}, {"group": "light"}]
    ids = [each.call("enqueue", "echo", options, 7) for each in (old, new) for options in groups]
    assert gather([*map(app.handle, ids)], timeout=PATIENCE) == [["old", 7]] * 6
    assert app.handle(new.call("across")).result(PATIENCE) == 1

    assert json.loads(old.cli("stats", "--queue", "plain", "--json"))[0]["counts"]["completed"] == 7
    assert ids[1] in old.cli("jobs", "--queue", "plain", "--state", "completed")
    assert "heavy" in old.cli("job", ids[1])
    old.cli("limit", "plain", "--group", "heavy", "--concurrency", 2)
    old.cli("limit", "plain", "--rate", "1000/s")
    [(_, heavy)] = app.bus.backend.run("plain", model.Groups(["heavy"]))
    assert (heavy.concurrency, heavy.weight, heavy.max_pending) == (2, 3, 100)
    assert (format_of("plain"), format_of("calls")) == (1, 2)
    assert "Traceback" not in worker.log()


def test_the_old_release_is_refused_by_name_and_writes_nothing(old, new, app, own_server):
    def stored():
        return {key: own_server.call("DUMP", key) for key in own_server.call("KEYS", "*{calls}*")}

    def send(name, fourth):
        script = json.loads(old.cli("script", name, "--json"))
        keys = [key.replace("<prefix>", "echomq") for key in script["keys"]]
        keys = [key.replace("<queue>", "calls") for key in keys]
        argv = next(numbers), 60_000, "", fourth, '["call", [0]]'
        return own_server.call("EVAL", script["source"], len(keys), *keys, *argv)

    numbers = itertools.count(1)
    scripts = {"push": 60, "enqueue": msgpack.packb(["echomq:events:0", 0, [[{"keep": 60}, 1]]])}
    old.call("enqueue", "call", {}, 0)
    assert all(b"JOB" in send(*each) for each in scripts.items())
    new.call("enqueue", "call", {"delay": 3600}, 0)
    before = stored()

    assert [REFUSAL in error for error in old.call("refusals")] == [True] * 8
    for each in scripts.items():
        with pytest.raises(redis.ResponseError, match="ECHOMQ_FORMAT 2"):
            send(*each)
    assert stored() == before
    assert app.queue("plain").claim() is None  # The half of a flow that it could write.


def test_the_old_tools_name_the_format_and_work_for_the_other_queues(old, new, app):
    app.limiter("idle", rate="5/h").limit(concurrency=1)
    app.queue("plain").limit(max_pending=9)
    app.queue("plain").group("heavy").limit(weight=3, max_pending=5)
    new.call("enqueue", "echo", {"group": "heavy"}, 0)
    site = old.dashboard()
    assert [each["name"] for each in json.loads(old.cli("stats", "--json"))] == ["plain"]
    assert "heavy" in old.cli("stats", "--groups")
    assert "heavy" in httpx2.get(f"{site}/groups", timeout=PATIENCE, trust_env=False).text

    old.worker("--queue", "plain")
    id = new.call("enqueue", "call", {}, 0)
    for command in ("stats", "jobs", "workers", "schedules", "health"):
        with pytest.raises(AssertionError, match=REFUSAL) as raised:
            old.cli(command)
        assert "Traceback" not in str(raised.value)
        old.cli(command, "--queue", "plain")
    assert "echomq_up 0" in old.cli("metrics", "--once")
    assert "echomq_up 1" in old.cli("metrics", "--once", "--queue", "plain")
    for command in (["doctor"], ["job", id], ["cancel", id]):
        with pytest.raises(AssertionError, match=REFUSAL):
            old.cli(*command)
    assert REFUSAL in httpx2.get(site, timeout=PATIENCE, trust_env=False).text
    assert httpx2.get(f"{site}/jobs?queue=plain", timeout=PATIENCE, trust_env=False).is_success


@pytest.mark.parametrize("processes", [1, 2])
def test_an_old_worker_that_starts_on_such_a_queue_exits_and_says_why(old, new, app, processes):
    limited = new.call("enqueue", "call", {}, 0)
    worker = old.worker("--processes", processes)
    assert worker.wait() == 1
    assert REFUSAL in worker.log()
    assert "Traceback" not in worker.log()
    assert app.queue("calls").get(limited).attempts == 0


def test_old_producers_pass_a_cap_and_old_workers_leave_it_and_a_weight_in_force(old, app):
    plain = app.queue("plain")
    plain.limit(max_pending=2)
    plain.group("heavy").limit(weight=3, max_pending=1)
    ids = [old.call("enqueue", "echo", {"group": "heavy"}, n) for n in range(3)]
    with pytest.raises(QueueFull, match="3 pending"):
        plain.enqueue(b"job")
    old.cli("worker", "vendor:app", "--burst")
    assert gather([*map(app.handle, ids)], timeout=0) == [["old", n] for n in range(3)]
    [(_, heavy)] = app.bus.backend.run("plain", model.Groups(["heavy"]))
    assert (heavy.weight, heavy.max_pending) == (3, 1)
    for group, refused_by in (("heavy", "heavy"), (None, None)):
        plain.enqueue(b"job", group=group)
        with pytest.raises(QueueFull) as raised:
            plain.enqueue(b"job", group=group)
        assert raised.value.group == refused_by


@pytest.mark.parametrize(("runs", "cancels"), [("old", "new"), ("new", "old"), ("new", "new")])
def test_only_the_new_release_cancels_children_and_the_old_reads_them(old, new, app, runs, cancels):
    releases, state = {"old": old, "new": new}, "cancelled" if runs == cancels else "pending"
    parent = old.call("enqueue", "fan_out", {})
    releases[runs].cli("worker", "vendor:app", "--burst", "--queue", "plain")
    releases[cancels].cli("cancel", parent)
    assert getattr(app.queue("calls").counts(), state) == 2
    assert old.cli("jobs", "--queue", "calls", "--state", state).count("linger()") == 2


def test_a_tick_that_an_old_worker_fired_waits_for_its_schedules_own_limiter(
    old, new, app, format_of
):
    plain = app.queue("plain")
    plain.pause()
    new.call("schedule_with_own_limiter")
    worker = old.worker()
    wait_until(lambda: plain.counts().pending, "a tick")
    worker.stop()
    app.bus.backend.run("plain", model.SaveSchedules(drop=["own"]))
    ticks = plain.counts().pending
    plain.resume()
    api = app.limiter("api")
    api.pause()
    new.worker()
    wait_until(lambda: format_of("plain") == 2 or plain.counts().completed, "a tick to be claimed")
    assert plain.counts().completed == 0
    api.resume()
    wait_until(lambda: plain.counts().completed == ticks, "the ticks to run")


def test_a_job_that_an_old_worker_was_running_is_run_again(old, new, app, tmp_path):
    worker = old.worker()
    lingering = app.handle(old.call("enqueue", "linger", {}))
    wait_until(lambda: ledger(tmp_path, "linger"), "the old worker to start it")
    limited = app.handle(new.call("enqueue", "call", {}, 1))
    (tmp_path / "go on").touch()
    worker.wait_for_log(REFUSAL)
    new.worker()
    assert gather([lingering, limited], timeout=PATIENCE) == ["new", 1]
    assert {by for by, *_ in ledger(tmp_path, "call")} == {"new"}


def test_an_old_worker_fires_a_schedule_whose_task_has_gained_a_limiter(
    old, new, app, format_of, tmp_path
):
    new.call("schedule", "saved")
    worker = old.worker()
    wait_until(lambda: ("old", "saved", -1) in ledger(tmp_path, "call"), "a tick")
    assert format_of("calls") == 1
    worker.stop()
    assert "Traceback" not in worker.log()
    app.queue("calls").pause()
    assert app.queue("calls").get(app.run_schedule("saved", queue="calls").id).needs == "api"


def test_an_unsent_notice_that_needs_a_limiter_leaves_its_queue_open_to_the_old_release(
    old, new, app, format_of, tmp_path
):
    new.cli("worker", "vendor:app", "--burst")
    id = new.call("enqueue", "echo", {}, 0)
    nack = model.Nack(id, app.queue("plain").claim().attempts, model.NackKind.DIE, text="bad")
    app.bus.backend.run("plain", model.Exchange(nacks=[nack]))
    later = app.handle(old.call("enqueue", "echo", {}, 1))
    old.cli("worker", "vendor:app", "--burst")
    assert later.result(0) == ["old", 1]
    assert (format_of("plain"), format_of("calls")) == (1, 1)
    new.worker()
    wait_until(lambda: ledger(tmp_path, "mourn") == [("new", id)], "the notice")
    assert (format_of("plain"), format_of("calls")) == (1, 2)
