"""Short jobs that are sent to a child together keep what each would have alone."""

import signal
import time
from collections import Counter
from types import SimpleNamespace

import pytest

from echomq import JobCancelled, JobFailed, current, gather, inspection
from echomq.model import State
from echomq.worker import fetcher, timeouts
from echomq.worker.executors import processes, series
from echomq.worker.executors.series import Planner
from echomq.worker.prefetch import Prefetch
from echomq.worker.slots import Slots
from tests.support import PATIENCE, reaches
from tests.worker import jobs
from tests.worker.short import act, act_briefly, timed
from tests.worker.site import wait_for_end
from tools.waiting import wait_until


def start_series(site, calls, *args, slots=1, **env):
    """Have the jobs claimed while others hold every slot, and then let those end."""
    site.worker = site.start("--concurrency", slots, *args, app="tests.worker.short:app", **env)
    gates = []
    for _ in range(slots):
        gates.append(act.enqueue("hold"))
        site.started(gates[-1])
    calls = [act.prepare(call) if isinstance(call, str | int) else call for call in calls]
    handles = jobs.app.enqueue_many(calls)
    for handle in handles:
        reaches(handle, State.ACTIVE)
    # The server has them as active before the worker has its reply, and this is claimed after that.
    reaches(act.enqueue("ok"), State.ACTIVE)
    for gate in gates:
        site.release(gate)
    wait_until(lambda: site.events("series"), "a series")
    return handles


def assert_ran_once(site, handles):
    assert gather(handles, PATIENCE) == [handle.id for handle in handles]
    starts = Counter(start.id for start in site.events("start"))
    for handle in handles:
        assert (starts[handle.id], handle.status().failures) == (1, 0)


def ids(handles):
    return [handle.id for handle in handles]


def test_each_job_has_its_own_outcome_and_log_in_order(site):
    actions = ["ok", "fail", "log", "ok", 900_000, "ok", "log", 10, "wait", "ok"]
    handles = start_series(site, actions)
    results = gather(handles, PATIENCE, return_exceptions=True)
    assert site.events("series")[0].id[:10] == ids(handles)
    assert "ValueError: no" in str(results[1])
    assert (results[4], results[7], results[8]) == (b"x" * 900_000, b"x" * 10, site.worker.pid)
    assert_ran_once(site, [handles[n] for n in (0, 2, 3, 5, 6, 9)])
    assert [e.id for e in site.events("start") if e.id in ids(handles)] == ids(handles)
    for action, handle in zip(actions, handles, strict=True):
        expected = [f"from {handle.id}"] if action == "log" else []
        assert [entry.message for entry in handle.logs()] == expected


def test_no_more_handlers_run_at_once_than_the_concurrency(site):
    assert_ran_once(site, start_series(site, ["ok"] * 30, slots=2, RECALL_AFTER=0.001))
    spans = [(e.at, 1) for e in site.events("start")] + [(e.at, -1) for e in site.events("end")]
    running = [sum(step for _, step in sorted(spans)[:n]) for n in range(len(spans))]
    assert max(running) == 2


@pytest.mark.parametrize("place", [0, 2])
def test_a_crash_costs_only_the_job_that_was_running(site, place):
    handles = start_series(site, ["ok"] * place + ["crash", "ok", "ok"])
    with pytest.raises(JobFailed, match="killed by signal 9"):
        handles.pop(place).result(PATIENCE)
    assert_ran_once(site, handles)


def test_a_death_between_jobs_costs_none_of_them(site):
    assert_ran_once(site, start_series(site, ["ok"] * 2, DIE_BETWEEN_JOBS=1))


@pytest.mark.parametrize(("place", "recall_after"), [(0, 1000), (2, 0.01)])
def test_a_timeout_kills_only_its_job(site, place, recall_after):
    calls = ["ok"] * place + [act_briefly.prepare("hold"), "ok", "ok"]
    handles = start_series(site, calls, RECALL_AFTER=recall_after)
    with pytest.raises(JobFailed, match="JobTimeout"):
        handles.pop(place).result(PATIENCE)
    assert_ran_once(site, handles)


def test_the_deadline_of_a_job_that_has_ended_kills_nothing(site):
    handles = start_series(site, [act_briefly.prepare("ok"), "hold", "ok"])
    site.started(handles[1])
    time.sleep(1.2)  # The worker has not heard that the first has ended.
    site.release(handles[1])
    assert_ran_once(site, handles)


@pytest.mark.parametrize(("place", "recall_after"), [(0, 1000), (2, 0.01)])
def test_cancelling_kills_only_its_job(site, place, recall_after):
    handles = start_series(site, ["ok"] * place + ["hold", "ok", "ok"], RECALL_AFTER=recall_after)
    start = site.started(held := handles.pop(place))
    assert held.cancel()
    with pytest.raises(JobCancelled):
        held.result(PATIENCE)
    wait_for_end(start.pid)
    assert_ran_once(site, handles)


def test_the_jobs_behind_a_slow_one_are_given_back(site):
    handles = start_series(site, ["hold", "ok", "ok"], RECALL_AFTER=0.01, THEN_AS_USUAL=1)
    for handle in handles[1:]:
        reaches(handle, State.PENDING)
    site.release(handles[0])
    assert_ran_once(site, handles)


def test_outcomes_are_recorded_while_a_later_job_runs(site):
    handles = start_series(site, ["ok", "ok", "hold"], RECALL_AFTER=0.5)
    assert_ran_once(site, handles[:2])


def test_a_shutdown_gives_back_the_jobs_that_have_not_started(site):
    handles = start_series(site, ["hold", "ok", "ok"], "--grace", 0.1)
    site.started(handles[0])
    site.worker.signal()
    assert site.worker.wait() == 0
    for handle in handles:
        assert (handle.status().state, handle.status().failures) == (State.PENDING, 0)
    assert not site.events("start", handles[1])


@pytest.mark.parametrize("recall_after", [0.2, 1000])
def test_a_job_is_timed_by_its_own_run(site, recall_after):
    calls = ["ok", timed.prepare("sleep"), "ok"]
    assert_ran_once(site, start_series(site, calls, RECALL_AFTER=recall_after))

    def median():
        found = inspection.tasks([site.queue], name=timed.name)
        return found and found[0].recent.run_p50

    wait_until(median, "the timings")
    assert median() > 0.2


def test_a_job_that_loses_its_lease_takes_no_other_with_it(site):
    handles = start_series(site, ["hold", "ok", "ok"])
    start = site.started(handles[0])
    site.queue.complete(handles[0].id, 1)
    wait_for_end(start.pid)
    assert_ran_once(site, handles[1:])


def test_a_child_runs_no_more_than_its_most_jobs(site):
    assert_ran_once(site, start_series(site, ["ok"] * 6, "--max-jobs-per-child", 4))
    assert max(Counter(start.pid for start in site.events("start")).values()) == 4


def test_the_worker_learns_how_many_steps_each_job_saved(app, drain, monkeypatch):
    """That bounds how many records one exchange deletes."""
    used, take = {}, fetcher._take_outcomes

    def note(queue):
        outcomes = take(queue)
        used.update((run.id, run.records_used) for run in outcomes[0])
        return outcomes

    monkeypatch.setattr(fetcher, "_take_outcomes", note)
    monkeypatch.setattr(series, "_SPAN", 1000)
    monkeypatch.setattr(processes, "RECALL_AFTER", 1000)
    monkeypatch.setattr(timeouts, "START_WITHIN", 1000)
    monkeypatch.setattr(Prefetch, "_prefetch", property(lambda _: 64, lambda *_: None), False)

    @app.task(executor="process", keep=0)
    def take_steps(count):
        for n in range(count):
            current().step(str(n), int)

    handles = app.enqueue_many(map(take_steps.prepare, range(1, 6)))
    drain(concurrency=1)
    assert [used[id] for id in ids(handles)] == [1, 2, 3, 4, 5]


def test_children_end_in_silence_when_their_worker_is_killed(site):
    worker = site.start(app="tests.worker.short:app", LATE_TO_NOTICE=1)
    busy = site.started(held := act.enqueue("hold"))
    handle = act.enqueue("ok")
    handle.result(PATIENCE)
    worker.signal(signal.SIGKILL)
    worker.wait()
    site.release(held)
    wait_for_end(busy.pid, site.started(handle).pid)
    assert "Traceback" not in worker.log()


class TestPlanner:
    @pytest.fixture
    def slots(self):
        return Slots(1, [], None)

    @pytest.fixture
    def planner(self, slots):
        planner = Planner(slots)
        for _ in range(100):
            planner.note(self.run(), 1e-6)
            planner.note(self.run(task="slow"), 0.1)
        return planner

    @staticmethod
    def run(payload=b"", priority=0, **fields):
        job = SimpleNamespace(payload=payload, priority=priority)
        usual = dict.fromkeys(["costly", "grant", "stop", "members", "source", "executor"])
        return SimpleNamespace(**{**usual, "task": "short", "result": b"", **fields}, job=job)

    @pytest.mark.parametrize(
        "odd",
        [
            {"task": "slow"},
            {"task": "new"},
            {"payload": bytes(200_000)},
            *({field: 1} for field in ("costly", "grant", "stop", "members", "source", "executor")),
        ],
        ids=lambda odd: next(iter(odd)),
    )
    def test_a_series_ends_before_a_job_that_must_go_alone(self, slots, planner, odd):
        first, second, *rest = self.run(), self.run(), self.run(**odd), self.run()
        slots.free.clear()
        slots.ready += [second, *rest]
        assert planner.take(first, 100) == [first, second]
        assert list(slots.ready) == rest

    def test_jobs_go_alone_while_a_lower_priority_waits(self, slots, planner):
        slots.ready += [self.run(priority=1), self.run()]
        assert planner.take(self.run(priority=1), 100) == []
        assert len(slots.ready) == 2
