"""`python -m tools.chaos`."""

import secrets
import shutil
import sys
import tempfile
import time
from pathlib import Path

import click

from tools.chaos import history
from tools.chaos.checker import History, check
from tools.chaos.deployments import DEPLOYMENTS
from tools.chaos.runner import run_rounds
from tools.chaos.summary import summarise

_COUNT = click.IntRange(min=1)


@click.command(context_settings={"show_default": True})
@click.option("--seed", type=int, help="Fixes the jobs and the faults.  [default: a new one]")
@click.option("--jobs", type=_COUNT, default=30_000, help="At least this many are acknowledged.")
@click.option("--faults", type=_COUNT, default=30)
@click.option(
    "--topology",
    "topologies",
    type=click.Choice(list(DEPLOYMENTS)),
    multiple=True,
    default=list(DEPLOYMENTS),
    help="Repeat for more. They share the jobs and faults.",
)
@click.option("--keep", is_flag=True, help="Keep the history and logs of a run that passes.")
def main(seed: int | None, jobs: int, faults: int, topologies: list[str], keep: bool) -> None:
    """Run a workload under injected faults, and exit with 1 if a promise was broken."""
    seed = secrets.randbelow(10**6) if seed is None else seed
    root, passed = Path(tempfile.mkdtemp(prefix="echomq-chaos-")), True
    click.echo(f"seed {seed}; history and logs in {root}")
    shares = [-(-total // len(set(topologies))) for total in (jobs, faults)]
    for name in dict.fromkeys(topologies):
        began, folder = time.monotonic(), root / name
        folder.mkdir()
        with DEPLOYMENTS[name]() as deployment:
            run_rounds(deployment, folder, seed, shares[0], shares[1], _show_progress)
        recorded = History(history.read(folder))
        violations = check(recorded)
        click.echo(f"\n{name}, {time.monotonic() - began:.0f} s")
        for line in summarise(recorded, violations):
            click.echo(f"  {line}")
        passed = passed and not violations
    if passed and not keep:
        shutil.rmtree(root)
    sys.exit(0 if passed else 1)


def _show_progress(text: str) -> None:
    click.echo(text, err=True)


if __name__ == "__main__":
    main()
