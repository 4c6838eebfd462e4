"""What the commands that change many jobs share: counting, asking, progress and the report."""

from __future__ import annotations

import contextlib
import sys
from collections import Counter
from collections.abc import Callable, Iterator, Sequence

import click

from echomq import inspection
from echomq.cli import Failure
from echomq.cli.session import Session
from echomq.errors import StoreError
from echomq.inspection import Action, Filter, Match, Report
from echomq.model import State, Verdict
from echomq.queue import Queue
from echomq.wording import many, suggest

yes_option = click.option("--yes", "-y", is_flag=True, help="Do not ask.")


@contextlib.contextmanager
def status() -> Iterator[Callable[[str], None]]:
    """Gives what rewrites one line of standard error, if that is a terminal."""

    def say(line: str) -> None:
        if sys.stderr.isatty():
            click.echo(f"\r{line}\x1b[K", err=True, nl=False)

    try:
        yield say
    finally:
        say("")


def select(queues: Sequence[Queue], states: Sequence[State], where: Filter) -> list[Match]:
    """Every job that matches, once."""
    matches: dict[tuple[str, str], Match] = {}
    with status() as say:
        for part in inspection.select(queues, states, where):
            matches.update((match[:2], match) for match in part.matches)
            say(f"Looked at {part.scanned:,} of {part.total:,}, and {len(matches):,} match")
    return [*matches.values()]


def task_hint(typed: str | None, queues: Sequence[Queue]) -> str:
    """The end of an error, for a part of a name that a list would have taken."""
    if not typed:
        return ""
    loose, strict = Filter(task=typed, task_match="part"), Filter(task=typed)
    names = inspection.task_names(queues)
    return suggest([n for n in names if loose.accepts_task(n) and not strict.accepts_task(n)][:5])


def change(session: Session, action: Action, matches: list[Match], yes: bool) -> Report:
    """Say how many there are, ask, and change them. If it is stopped, it says how far it got."""
    states = Counter(match.state for match in matches)
    parts = ", ".join(f"{count:,} {state}" for state, count in sorted(states.items()))
    plan = f"{action.capitalize()} {many(len(matches), 'job')} ({parts}) on {session.bus.backend}"
    if yes:
        click.echo(f"{plan}.", err=True)
    elif not click.confirm(f"{plan}?", err=True):
        raise Failure(f"nothing was {action.done}")
    report = Report()
    try:
        with status() as say:
            for step in inspection.change(session.bus, action, matches):
                report.add(step)
                say(f"{report.verdicts.total():,} of {len(matches):,}")
    except (KeyboardInterrupt, StoreError):
        done = f"{action.done} {report.changed:,} of {many(len(matches), 'job')}"
        click.echo(f"Stopped. It had {done}, and perhaps one more batch.", err=True)
        raise
    return report


def summary(matches: list[Match], report: Report) -> dict[str, object]:
    """For --json."""
    changes = Verdict.OK, Verdict.CANCELLING
    refused = {verdict: n for verdict, n in report.verdicts.items() if verdict not in changes}
    return {"matched": len(matches), **({"refused": refused} if refused else {})}


def change_and_report(
    session: Session, action: Action, matches: list[Match], yes: bool, hint: str
) -> None:
    if not matches:
        session.say({"matched": 0, action.done: 0})
        raise Failure(f"no job that matches can be {action.done}{hint}")
    report = change(session, action, matches, yes)
    line = f"{action.done.capitalize()} {report.changed:,} of {many(len(matches), 'job')}."
    session.say({**summary(matches, report), action.done: report.changed}, line, *report.notes())
