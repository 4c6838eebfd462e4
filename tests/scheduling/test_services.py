"""Real services that share a queue, each with its own `tasks.py`, on this release and on 0.1.0."""

import itertools
import subprocess
import sys
from pathlib import Path

import pytest

from tools.workers import WorkerProcess

ROOT = Path(__file__).parents[2]
RELEASE = "e35723c"

LIBRARY = "def register(app):\n    app.task(ping)\ndef ping(): ...\n"
START = "import echomq, library\napp = echomq.App()\nlibrary.register(app)\n"


def task(name):
    return f"@app.task\ndef {name}(): ...\n"


def cron(name):
    return f"@app.cron('@yearly')\ndef {name}(): ...\n"


@pytest.fixture(scope="module")
def released(tmp_path_factory):
    """A folder from which Python imports EchoMQ 0.1.0."""
    folder = tmp_path_factory.mktemp("released")
    archive = ["git", "archive", "--output", folder / "code.tar", RELEASE, "echomq", "lua"]
    if subprocess.run(archive, cwd=ROOT, capture_output=True).returncode:
        pytest.skip("the checkout does not have the release in its history")
    subprocess.run(["tar", "-xf", "code.tar"], cwd=folder, check=True)
    (folder / "lua").rename(folder / "echomq" / "lua")
    code = "import echomq; assert not hasattr(echomq.App(), 'name')"
    subprocess.run([sys.executable, "-c", code], cwd=folder, check=True)
    return folder


@pytest.fixture
def deploy(app, url, tmp_path):
    """Runs a worker in a folder of its own, and gives the names of the queue's schedules."""
    numbers = itertools.count()

    def deploy(*parts, echomq=None, module="tasks"):
        folder = tmp_path / f"release-{next(numbers)}"
        file = folder / f"{module.replace('.', '/')}.py"
        file.parent.mkdir(parents=True)
        file.write_text(START + "".join(parts))
        (folder / "library.py").write_text(LIBRARY)
        env = {"PYTHONPATH": str(echomq)} if echomq else {}
        with WorkerProcess(f"{module}:app", "--burst", url=url, cwd=folder, env=env) as worker:
            assert worker.wait() == 0, worker.log()
        return sorted(schedule.name.rpartition(".")[2] for schedule in app.schedules())

    return deploy


def test_two_services_with_one_module_name_and_a_shared_library_are_two_apps(deploy):
    assert deploy(task("charge"), cron("invoices")) == ["invoices"]
    assert deploy(task("send")) == ["invoices"]
    assert deploy(task("send"), cron("digest")) == ["digest", "invoices"]
    assert deploy(task("charge"), task("refund")) == ["digest"]


def test_an_app_on_the_last_release_upgrades_and_rolls_back_beside_another(deploy, released):
    assert deploy(task("charge"), cron("old"), cron("kept"), echomq=released) == ["kept", "old"]
    assert deploy(task("send"), cron("digest")) == ["digest", "kept", "old"]
    assert deploy(task("charge"), cron("kept"), cron("new")) == ["digest", "kept", "new"]
    rolled_back = deploy(task("charge"), cron("old"), cron("kept"), echomq=released)
    assert rolled_back == ["digest", "kept", "old"]


def test_a_cron_whose_default_name_has_grown_since_the_last_release_fires_once(deploy, released):
    assert deploy(cron("invoices"), module="billing.tasks", echomq=released) == ["invoices"]
    assert deploy(cron("invoices"), module="billing.tasks") == ["invoices"]


def test_a_schedule_that_the_last_release_wrote_over_is_put_back(deploy, released, app):
    def library_cron(expression):
        return f"app.declare(echomq.Recurring('tidy', tidy.prepare(), cron={expression!r}))\n"

    tidy = "@app.task(name='common.tidy')\ndef tidy(): ...\n"
    mail = task("send"), task("bounce"), tidy, library_cron("@yearly")
    deploy(*mail)
    deploy(task("charge"), task("refund"), tidy, library_cron("@monthly"), echomq=released)
    deploy(*mail)
    assert [schedule.cron for schedule in app.schedules()] == ["0 0 1 1 *"]
