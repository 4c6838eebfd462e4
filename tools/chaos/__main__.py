"""`python -m tools.chaos`."""

import secrets
import shutil
import sys
import tempfile
import time
from pathlib import Path

import click

from tools.chaos import history
from tools.chaos.checker import check
from tools.chaos.deployments import DEPLOYMENTS
from tools.chaos.outbox import checker as outbox_checker
from tools.chaos.outbox import runner as outbox_runner
from tools.chaos.runner import UnknownFault, run_rounds
from tools.chaos.summary import summarise, summarise_outbox
from tools.chaos.timeline import History

_COUNT = click.IntRange(min=1)
_OUTBOX = "outbox"


@click.command(context_settings={"show_default": True})
@click.option("--seed", type=int, help="Fixes the jobs and the faults.  [default: a new one]")
@click.option("--jobs", type=_COUNT, default=30_000, help="At least this many are acknowledged.")
@click.option("--rows", type=_COUNT, default=100_000, help="The outbox has this many committed.")
@click.option("--faults", type=_COUNT, help="How many to inject.  [default: each kind once]")
@click.option("--only", multiple=True, metavar="FAULT", help="Use this kind. Repeat for more.")
@click.option(
    "--topology",
    "topologies",
    type=click.Choice([*DEPLOYMENTS, _OUTBOX]),
    multiple=True,
    default=[*DEPLOYMENTS, _OUTBOX],
    help="Repeat for more. All but the outbox share the jobs and faults.",
)
@click.option("--keep", is_flag=True, help="Keep the history and logs of a run that passes.")
def main(
    seed: int | None,
    jobs: int,
    rows: int,
    faults: int | None,
    only: list[str],
    topologies: list[str],
    keep: bool,
) -> None:
    """Run a workload under injected faults, and exit with 1 if a promise was broken."""
    seed = secrets.randbelow(10**6) if seed is None else seed
    root, passed = Path(tempfile.mkdtemp(prefix="echomq-chaos-")), True
    click.echo(f"seed {seed}; history and logs in {root}")
    sharers = len({*topologies} - {_OUTBOX}) or 1
    shares = [total and -(-total // sharers) for total in (jobs, faults)]
    for name in dict.fromkeys(topologies):
        began, folder = time.monotonic(), root / name
        folder.mkdir()
        try:
            if name == _OUTBOX:
                found, injected = outbox_runner.run(
                    folder, seed, rows, faults, only, _show_progress
                )
                violations = outbox_checker.check(found)
                summary = summarise_outbox(found, injected, violations)
            else:
                with DEPLOYMENTS[name]() as deployment:
                    run_rounds(deployment, folder, seed, *shares, only, _show_progress)
                recorded = History(history.read(folder))
                violations = check(recorded)
                summary = summarise(recorded, violations)
        except UnknownFault as error:
            raise click.UsageError(f"{name} has {error}") from None
        click.echo(f"\n{name}, {time.monotonic() - began:.0f} s")
        for line in summary:
            click.echo(f"  {line}")
        passed = passed and not violations
    if passed and not keep:
        shutil.rmtree(root)
    sys.exit(0 if passed else 1)


def _show_progress(text: str) -> None:
    click.echo(text, err=True)


if __name__ == "__main__":
    main()
