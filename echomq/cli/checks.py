"""`echomq health` and `doctor`."""

from __future__ import annotations

import socket
import sys
from dataclasses import replace

import click

from echomq import inspection
from echomq.cli import Exit
from echomq.cli.session import COUNT, Session, operation, queues_option, views
from echomq.inspection.doctor import Level, diagnose
from echomq.inspection.workers import STALLED_AFTER
from echomq.wording import many


@operation()
@queues_option
@click.option("--host", help="Look at this host's workers, not those of the one it runs on.")
@click.option("--any-host", is_flag=True, help="Look at every worker.")
@click.option("--at-least", type=COUNT, default=1, help="How many workers there must be.")
@click.option(
    "--within",
    type=click.FloatRange(min=2),
    default=STALLED_AFTER,
    help="Seconds for which a worker may make no progress.",
)
def health(
    session: Session,
    queues: tuple[str, ...],
    host: str | None,
    any_host: bool,
    at_least: int,
    within: float,
) -> None:
    """For probes: are this host's workers there, and making progress?"""
    host = host or socket.gethostname()
    known = inspection.workers(session.bus, queues, lost=True)
    known = [worker for worker in known if any_host or worker.host == host]
    # A probe may restart a worker, so one that is only a little late gets a warning.
    found = [replace(worker, presence="live") for worker in known if worker.may_be_alive]
    where = "" if any_host else f" on {host}"
    problems = [f"{worker.id}: {why}" for worker in found if (why := worker.problem(within))]
    if len(found) < at_least:
        problems.append(f"{many(len(found), 'live worker')}{where}, of {at_least} needed")
    served = {name for worker in found for name in worker.queues if name not in worker.unserved}
    problems += [f"no worker{where} serves {name}" for name in queues if name not in served]
    warnings = [f"{worker.id}: {text}" for worker in found for text in worker.warnings(within)]
    warnings += [f"{w.id}: {w.presence}: {w.problem()}" for w in known if w.presence != "live"]
    lines = [f"unhealthy: {problem}" for problem in problems]
    lines = lines or [f"healthy: {many(len(found), 'worker')}{where}"]
    data = {"healthy": not problems, "problems": problems, "warnings": warnings, "workers": found}
    session.say(data, *lines, *(f"warning: {warning}" for warning in warnings))
    if problems:
        sys.exit(Exit.NO)


@operation()
@click.option("--strict", is_flag=True, help="Fail on warnings too.")
def doctor(session: Session, strict: bool) -> None:
    """Check the server's set-up, and look for neglected queues."""
    findings = diagnose(session.bus)
    passing = {Level.OK} if strict else {Level.OK, Level.WARN}
    passed = all(finding.level in passing for finding in findings)
    session.show({"ok": passed, "findings": findings}, lambda: views.findings(findings))
    if not passed:
        sys.exit(Exit.NO)
