import contextlib
import json
import os
import shlex
import subprocess
import sys
from pathlib import Path

import pytest
from click.testing import CliRunner

from echomq.cli import main


class Cli:
    def __init__(self, url, stack):
        self._url, self._stack = url, stack

    def __call__(self, line, *words, code=0, input=None):
        arguments, env = [*shlex.split(line), *words], {"ECHOMQ_URL": self._url}
        result = CliRunner().invoke(main, arguments, input, env, catch_exceptions=False, color=True)
        assert result.exit_code == code, result.output
        return result

    def json(self, line, *words, **options):
        return json.loads(self(line, *words, "--json", **options).stdout)

    def start(self, line, env=(), **options):
        """As a process of its own, in the folder of the sample app."""
        process = subprocess.Popen(
            [sys.executable, "-m", "echomq", *shlex.split(line)],
            env={**os.environ, "ECHOMQ_URL": self._url, **dict(env)},
            cwd=Path(__file__).parent,
            **options,
        )
        self._stack.enter_context(process)
        self._stack.callback(process.kill)
        return process


@pytest.fixture
def cli(url):
    with contextlib.ExitStack() as stack:
        yield Cli(url, stack)
