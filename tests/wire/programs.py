"""Running a short program in an interpreter of its own."""

import os
import subprocess
import sys
import textwrap


def run_python(code, url, *flags):
    """Run `code` with ECHOMQ_URL set, and give its output. It must succeed, with no stderr."""
    run = subprocess.run(
        [sys.executable, *flags, "-c", textwrap.dedent(code)],
        env={**os.environ, "ECHOMQ_URL": url},
        capture_output=True,
        text=True,
        timeout=100,
    )
    assert (run.returncode, run.stderr) == (0, ""), run.stderr
    return run.stdout
