"""Short chaos runs of the outbox, sound and with planted faults. .ci/run names this file."""

import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tests.lua.planting import plant

ROOT = Path(__file__).parents[2]

SEND_BEFORE_THE_COMMIT = """
_write = BaseOutbox.write

def _write_and_send(self, calls, insert):
    written = _write(self, calls, insert)
    written.relay.send(written.rows, written.relay.delivery.marks())
    return written

BaseOutbox.write = _write_and_send
"""


@pytest.fixture
def copy(tmp_path):
    for source, target in (("echomq", "echomq"), ("lua", "echomq/lua"), ("tools", "tools")):
        shutil.copytree(ROOT / source, tmp_path / target)
    (ROOT / ".cache").mkdir(exist_ok=True)
    (tmp_path / ".cache").symlink_to(ROOT / ".cache")  # Servers may be unpacked there.
    with (tmp_path / "tools/chaos/rules.py").open("a") as rules:
        rules.write("PATIENCE = 15")  # A planted fault leaves flows that never end.
    return tmp_path


def chaos(folder, *options):
    command = [sys.executable, "-m", "tools.chaos", "--topology=outbox", "--seed=1", *options]
    run = subprocess.run(command, cwd=folder, capture_output=True, text=True, timeout=110)
    print(run.stdout, run.stderr)
    return run


def found_in(copy, fault):
    run = chaos(copy, "--rows=1000", "--faults=3", f"--only={fault}")
    shutil.rmtree(re.search(r"logs in (\S+)", run.stdout)[1], ignore_errors=True)
    assert run.returncode == 1
    return run.stdout


def test_a_short_run_with_every_fault_breaks_no_promise():
    run = chaos(ROOT, "--rows=4000")
    assert run.returncode == 0
    assert "rows committed: 4,000" in run.stdout
    assert "violations: 0" in run.stdout


def test_a_store_that_keeps_no_receipts_is_found(copy):
    plant(copy / "echomq/lua", "defer('HSET', K.receipts, keys[n], receipt)", "")
    found = found_in(copy, "producer killed after sending")
    assert re.search(r"second job: \S+ ran as \w+ and \w+", found)
    assert "totals: orders completed" in found


def test_sending_before_the_commit_is_found(copy):
    with (copy / "echomq/outbox/core.py").open("a") as source:
        source.write(SEND_BEFORE_THE_COMMIT)
    found = found_in(copy, "worker frozen")
    assert "not committed: " in found
    assert "will never be deleted" in found
