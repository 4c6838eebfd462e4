"""What must work on Windows, in a Python that mimics it."""

import os
import re
import subprocess
import sys
import urllib.request
from pathlib import Path

import pytest

PYTHON = [sys.executable, str(Path(__file__).with_name("like_windows.py"))]

TASKS = """
import echomq

app = echomq.App()

@app.task(executor="process", retries=0)
def double(n):
    return 2 * n
"""

PROGRAM = """
import asyncio
import click.testing, echomq, echomq.cli, echomq.testing
from tasks import app, double

id = double.enqueue(1).id
asyncio.run(double.aenqueue(2))
for command in (
    "--help", "enqueue tasks.double 3 --app tasks:app", "stats", "workers", "schedules", "top -n 1",
    "jobs", f"job {id}", f"cancel {id}", "pause default", "resume default", "doctor", "script push",
):
    result = click.testing.CliRunner().invoke(echomq.cli.main, command, catch_exceptions=False)
    assert result.exit_code == 0 or command == "doctor", (command, result.output)
assert app.queue().counts().pending == 2

with echomq.testing.Kit(app) as kit:
    handle = double.enqueue(4)
    kit.drain()
    assert handle.result(0) == 8

app.use("memory://")
handle = double.enqueue(5)
echomq.Worker(app).run(burst=True)
assert handle.status().state == "dead"
"""


@pytest.fixture
def python(url, tmp_path):
    (tmp_path / "tasks.py").write_text(TASKS)
    (tmp_path / "program.py").write_text(PROGRAM)
    (tmp_path / "settings.py").write_text("INSTALLED_APPS = ['echomq.django']")
    variables = {**os.environ, "ECHOMQ_URL": url, "DJANGO_SETTINGS_MODULE": "settings"}
    options = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    return lambda *args: subprocess.Popen([*PYTHON, *args], cwd=tmp_path, env=variables, **options)


def test_producers_commands_and_the_test_kit_work(python):
    output = (program := python("program")).communicate()[0]
    assert program.returncode == 0, output
    assert "a job in a child process needs Linux or another Unix" in output.splitlines()[-1]


def test_the_dashboard_works(python):
    with python("echomq", "dashboard", "--port", "0", "--app", "tasks:app") as site:
        try:
            [address] = re.findall(r"http://127\.0\.0\.1:\d+", site.stdout.readline())
            opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
            with opener.open(address, timeout=30) as page:
                assert page.status == 200
        finally:
            site.kill()


@pytest.mark.parametrize("command", ["echomq worker tasks:app", "django echomq_worker"])
def test_the_worker_says_that_it_needs_unix(python, command):
    [line] = (worker := python(*command.split())).communicate()[0].splitlines()
    assert "a worker needs Linux or another Unix" in line
    assert worker.returncode == 1
