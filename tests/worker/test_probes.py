"""The files of `--health-dir`."""

import pytest

from echomq import StoreFull, Unavailable, model
from echomq.queue import Bus
from echomq.worker import probes, runtime
from echomq.worker.runtime import Host, Runtime
from tests.flows.world import Tap
from tools.waiting import wait_until


@pytest.fixture
def touched(tmp_path, monkeypatch):
    """A function that gives the files that the worker's next whole round touches."""
    rounds, touch = [], Runtime._touch_health_files

    def touch_and_note(self):
        touch(self)
        files = [path for path in tmp_path.iterdir() if path.name in ("live", "ready")]
        rounds.append({path.name for path in files})
        for path in files:
            path.unlink()

    def next_round():
        count = len(rounds)
        wait_until(lambda: len(rounds) > count + 1, "the worker to look at its health")
        return rounds[count + 1]

    monkeypatch.setattr(runtime, "TOUCH_EVERY", 0.01)
    monkeypatch.setattr(Runtime, "_touch_health_files", touch_and_note)
    return next_round


@pytest.fixture
def start(work, tmp_path):
    return lambda **options: work(host=Host(health_dir=tmp_path), **options)


@pytest.mark.parametrize("error", [Unavailable, StoreFull])
@pytest.mark.parametrize("command", [model.Heartbeat, model.Exchange])
def test_the_servers_trouble_leaves_it_live(app, echo, start, touched, monkeypatch, command, error):
    def refuse(queue, given, sent):
        if isinstance(given, command):
            raise error("not today")

    monkeypatch.setattr(probes, "STALLED_AFTER", -1)
    app.use(Bus(tap := Tap(app.bus.backend)))
    tap.hook = refuse
    start()
    wait_until(lambda: touched() == {"live"}, "it to be live and not ready")


def test_claims_that_stop_for_no_reason_fail_both(echo, start, touched, monkeypatch):
    start()
    wait_until(lambda: touched() == {"live", "ready"}, "it to be ready")
    monkeypatch.setattr(probes, "STALLED_AFTER", -1)
    assert touched() == set()


@pytest.mark.parametrize("how", ["blocked loop", "stuck slots"])
def test_a_worker_that_cannot_run_jobs_fails_both(app, start, touched, gate, how):
    async def block():
        gate.wait()

    blocking = app.task(block, name="block")
    hanging = app.task(lambda: gate.wait(), name="hang", timeout=0.01, retries=0)
    (blocking if how == "blocked loop" else hanging).enqueue()
    start(concurrency=1)
    wait_until(lambda: touched() == set(), "the files to be left alone")
    gate.set()
    wait_until(lambda: touched() == {"live", "ready"}, "it to recover")


def test_supervised_workers_touch_the_files(site, tmp_path):
    site.start("--processes", "1", "--health-dir", str(tmp_path / "new/health"))
    wait_until((tmp_path / "new/health/ready").exists, "the worker to be ready")


def test_a_folder_that_cannot_be_written_is_refused(site, tmp_path):
    worker = site.start("--health-dir", str(tmp_path / "journal/health"))
    assert worker.wait() == 2
    assert "cannot write in --health-dir" in worker.log()
