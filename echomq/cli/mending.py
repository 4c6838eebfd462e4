"""`echomq replay`, `cancel`, `remove` and `signal`: what can be done to jobs."""

from __future__ import annotations

import sys
from collections.abc import Callable, Sequence

import click

from echomq import inspection
from echomq.cli.arguments import json_value
from echomq.cli.exits import Exit, Failure
from echomq.cli.session import Session, filter_options, home_option, operation
from echomq.errors import InvalidInput, ReplayRefused
from echomq.ids import validate
from echomq.inspection import Filter
from echomq.model import State
from echomq.queue import Queue
from echomq.wording import many


def _each(
    session: Session, ids: Sequence[str], queue: str | None, act: Callable[[Queue, str], str]
) -> None:
    """`act` says what it did, or raises why not. One job's refusal does not stop the others."""
    outcomes = []
    for id in [validate(id) for id in dict.fromkeys(ids)]:
        try:
            outcomes.append({"id": id, "ok": True, "text": act(session.home_of(id, queue), id)})
        except (Failure, ReplayRefused) as refusal:
            outcomes.append({"id": id, "ok": False, "text": str(refusal)})
            click.echo(f"Error: {refusal}", err=True)
    session.say(outcomes, *(f"{each['id']} {each['text']}" for each in outcomes if each["ok"]))
    if not all(each["ok"] for each in outcomes):
        sys.exit(Exit.NO)


@operation()
@click.argument("ids", metavar="[ID]...", nargs=-1)
@click.option("--queue", "-q", metavar="NAME", help="Only in this queue.")
@filter_options
@click.option("--all", "everything", is_flag=True, help="Every dead job.")
def replay(
    session: Session, ids: tuple[str, ...], queue: str | None, where: Filter, everything: bool
) -> None:
    """Run dead jobs again, by id or by filter."""
    if bool(ids) == (bool(where) or everything):
        raise InvalidInput("give either ids, or some of --task, --group and --error, or --all")

    def one(home: Queue, id: str) -> str:
        home.replay(id)
        return "is pending again"

    if ids:
        return _each(session, ids, queue, one)
    homes = session.queues([] if queue is None else [queue])
    counts = {home.name: inspection.replay(home, where) for home in homes}
    if not (total := sum(counts.values())):
        session.say({"replayed": 0, "queues": counts})
        raise Failure("no dead job fits, or none that fits can be replayed")
    lines = (f"Replayed {many(count, 'job')} on {name}." for name, count in counts.items() if count)
    session.say({"replayed": total, "queues": counts}, *lines)


@operation()
@click.argument("ids", metavar="ID...", nargs=-1, required=True)
@home_option
@click.option("--flow", is_flag=True, help="Also cancel all that it depends on.")
def cancel(session: Session, ids: tuple[str, ...], queue: str | None, flow: bool) -> None:
    """Cancel jobs, or ask running ones to stop."""

    def one(home: Queue, id: str) -> str:
        if not session.app.handle(id, home.name).cancel(flow=flow):
            raise Failure(f"{id} has already finished")
        if flow:
            return "is cancelled, with what was left of its flow"
        job = home.get(id)
        return "is asked to stop" if job and job.state is State.ACTIVE else "is cancelled"

    _each(session, ids, queue, one)


@operation()
@click.argument("ids", metavar="ID...", nargs=-1, required=True)
@home_option
def remove(session: Session, ids: tuple[str, ...], queue: str | None) -> None:
    """Delete jobs, in any state."""

    def one(home: Queue, id: str) -> str:
        if not home.remove(id):
            raise Failure(f"{id} has already gone")
        return "is removed"

    _each(session, ids, queue, one)


@operation(ignore_unknown_options=True)  # So that -1 is a value.
@click.argument("id")
@click.argument("name")
@click.argument("value", default="null")
@home_option
def signal(session: Session, id: str, name: str, value: str, queue: str | None) -> None:
    """Send a job the signal that it waits for. VALUE is JSON."""
    parsed = json_value("the value", value)

    def one(home: Queue, id: str) -> str:
        if not session.app.handle(id, home.name).signal(name, parsed):
            raise Failure(f"{id} has finished, or has already had the signal {name!r}")
        return f"has the signal {name!r}"

    _each(session, [id], queue, one)
