"""The command line."""

import signal
import sys
from pathlib import Path

import click
from rich.console import Console

from benchmarks import machine, runner
from benchmarks.chart import drain_chart
from benchmarks.errors import BenchmarkError
from benchmarks.plan import make_plan
from benchmarks.report import Report
from benchmarks.systems import QUICK, SYSTEMS
from benchmarks.workloads import METRICS
from tools.binaries import NoServer
from tools.servers import Server

_OUTPUT = click.Path(dir_okay=False, writable=True, path_type=Path)
_NAMES = f"""
Workloads: {", ".join(metric.name for metric in METRICS)}. The first words of a name select all
that share them (drain, in-turn, transaction). Scenarios run only when named, or all as "scenarios".

Systems: {", ".join(SYSTEMS)}.
"""


@click.command(epilog=_NAMES)
@click.option("--quick", is_flag=True, help="One round with the fastest peers: about two minutes.")
@click.option("--only", metavar="WORKLOAD,...", default="", help="Run just these workloads.")
@click.option("--systems", metavar="SYSTEM,...", default="", help="Run just these systems.")
@click.option(
    "--against",
    metavar="REVISION,...",
    multiple=True,
    help="Also run EchoMQ as it was at these git revisions. Other queues then run only if named.",
)
@click.option("--rounds", type=click.IntRange(1, 100), help="Default: 3, or 1 with --quick.")
@click.option(
    "--seconds",
    type=click.FloatRange(0.05, 30),
    default=1.0,
    show_default=True,
    help="About how long each run lasts.",
)
@click.option(
    "--payload",
    type=click.IntRange(1, 15_000_000),
    default=100,
    show_default=True,
    help="The size of the job's argument, in bytes.",
)
@click.option(
    "--patience",
    type=click.FloatRange(0, 600),
    default=0,
    metavar="MINUTES",
    help="Spend up to this long repeating runs that lost over 1% of the CPU to a hypervisor.",
)
@click.option("--json", "json_path", type=_OUTPUT, help="Write every sample to this file.")
@click.option("--markdown", "markdown_path", type=_OUTPUT, help="Write the tables to this file.")
@click.option("--chart", "chart_path", type=_OUTPUT, help="Draw the drains in this SVG file.")
def main(
    quick: bool,
    only: str,
    systems: str,
    against: tuple[str, ...],
    rounds: int | None,
    seconds: float,
    payload: int,
    patience: float,
    json_path: Path | None,
    markdown_path: Path | None,
    chart_path: Path | None,
) -> None:
    """Measure EchoMQ beside other job queues, on a throwaway server.

    Peers and commits are installed under .cache/bench/ when first needed. Exits with 1 if any run
    failed.
    """
    revisions = _split(",".join(against))
    names = _split(systems) or (() if revisions else QUICK if quick else tuple(SYSTEMS))
    rounds = rounds or (1 if quick else 3)
    try:
        plan = make_plan(_split(only), names, revisions, rounds, seconds, payload)
    except BenchmarkError as error:
        raise click.UsageError(str(error)) from None
    for path in filter(None, (json_path, markdown_path, chart_path)):
        path.parent.mkdir(parents=True, exist_ok=True)

    # Unwind as for Ctrl-C, so that no worker or server is left running.
    for signum in (signal.SIGTERM, signal.SIGHUP):
        signal.signal(signum, signal.default_int_handler)
    try:
        server = Server()
    except NoServer as error:
        raise click.ClickException(str(error)) from None
    with server:
        facts = machine.describe(plan, server)
        results = runner.run_plan(plan, server, _console(stderr=True), patience * 60)
    facts["Runs that lost CPU"] = f"{results.repeated} repeated, {results.disturbed} kept"

    report = Report(results, plan.systems, facts)
    report.show(_console(stderr=False))
    if json_path:
        json_path.write_text(report.to_json(), encoding="utf-8")
    if markdown_path:
        markdown_path.write_text(report.to_markdown(), encoding="utf-8")
    if chart_path:
        chart_path.write_text(drain_chart(results), encoding="utf-8")
    sys.exit(1 if results.failures else 0)


def _split(words: str) -> tuple[str, ...]:
    return tuple(words.replace(",", " ").split())


def _console(*, stderr: bool) -> Console:
    console = Console(stderr=stderr, markup=False, highlight=False)
    if not console.is_terminal:
        console.width = 160
    return console


if __name__ == "__main__":
    main(prog_name="python -m benchmarks")
