"""Release 0.1.0, from this repository's history, in an environment of its own."""

import contextlib
import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from tests.upgrade import shop
from tools.process import Child
from tools.waiting import wait_until
from tools.workers import WorkerProcess

COMMIT = "e35723c"
HERE = Path(__file__).parent
ROOT = HERE.parents[1]


def run(*command, **options):
    done = subprocess.run([*map(str, command)], capture_output=True, text=True, **options)
    assert done.returncode == 0, f"{command} failed:\n{done.stdout}\n{done.stderr}"
    return done.stdout


@pytest.fixture(scope="session")
def old_python():
    home = ROOT / ".cache" / f"release-{COMMIT}-{sys.implementation.cache_tag}"
    python, archive, stamp = home / "bin" / "python", home / "echomq.tar", home / "has-extras"
    if not stamp.exists():
        run(sys.executable, "-m", "venv", "--clear", home)
        try:
            run("git", "archive", "--prefix=echomq/", f"--output={archive}", COMMIT, cwd=ROOT)
        except (AssertionError, FileNotFoundError) as error:
            pytest.fail(
                f"These tests install 0.1.0 from commit {COMMIT}, so they need git and a clone "
                f"with its history. In a shallow one, run `git fetch --unshallow`.\n{error}",
                pytrace=False,
            )
        run(python, "-m", "pip", "install", "--quiet", f"{archive}[dashboard,prometheus]")
        stamp.touch()
    return python


class Release:
    """Runs a program, the command line and workers on one version of EchoMQ."""

    def __init__(self, python, program, url, folder, stack):
        self._python, self._program, self._url, self._stack = python, program, url, stack
        self._folder = folder
        self._own = {"SHOP_FOLDER": str(folder), "PYTHONPATH": ""}
        self._options = {"cwd": HERE, "env": os.environ | self._own | {"ECHOMQ_URL": url}}

    def call(self, function, *arguments):
        """Call a function of the program in a new process."""
        code = f"import shop, {self._program}; shop.main({self._program})"
        command = self._python, "-c", code, function, json.dumps(arguments)
        return json.loads(run(*command, **self._options))

    def cli(self, *arguments):
        return run(self._python, "-m", "echomq", *arguments, **self._options)

    def dashboard(self):
        """Gives its address."""
        log = self._folder / "dashboard.log"
        command = [str(self._python), "-m", "echomq", "dashboard", "--port", "0"]
        self._stack.callback(Child(command, log, **self._options).kill)
        wait_until(lambda: "\n" in log.read_text(), "the dashboard")
        return re.search(r"http://127.0.0.1:\d+", log.read_text())[0]

    def worker(self, *arguments):
        options = {"url": self._url, "cwd": HERE, "env": self._own, "python": self._python}
        arguments += "--lease", 3, "--log-level", "info"
        worker = WorkerProcess(f"{self._program}:app", *arguments, **options)
        return self._stack.enter_context(worker).ready()


@pytest.fixture
def program():
    return "shop"


@pytest.fixture
def release(program, own_server, tmp_path):
    with contextlib.ExitStack() as stack:
        yield lambda python: Release(python, program, own_server.url, tmp_path, stack)


@pytest.fixture
def old(release, old_python):
    old = release(old_python)
    assert old.call("release") == "old"
    return old


@pytest.fixture
def new(release):
    return release(sys.executable)


@pytest.fixture
def app(own_server):
    """The shop's app in this process, which runs today's code."""
    shop.app.use(own_server.url)
    with shop.app:
        yield shop.app
