"""The commands `job`, `promote` and `signal`, and changing jobs that are named by id."""

from __future__ import annotations

import sys
from collections.abc import Callable, Sequence
from functools import partial

import click

from echomq import inspection
from echomq.cli import Exit, Failure
from echomq.cli.enqueue import json_value
from echomq.cli.session import Session, job_queue_option, no_such_job, operation, views
from echomq.ids import validate
from echomq.inspection import Change
from echomq.queue import Queue


@operation()
@click.argument("id")
@job_queue_option
@click.option("--tracebacks", is_flag=True, help="Show every traceback, not only the last.")
@click.option("--cursor", type=click.IntRange(min=0), help="Go on listing what it depends on.")
def job(session: Session, id: str, queue: str | None, tracebacks: bool, cursor: int | None) -> None:
    """Show a job's arguments, errors and why it is not running."""
    found = session.queue_of(id, queue)
    detail = inspection.job_detail(found, id)
    if detail is None:
        raise no_such_job(id)
    status = inspection.flow_status(session.bus, found.name, id, offset=cursor or 0)
    first = status.paths if status else ()
    flow = inspection.flow_graph(session.bus, found.name, id, 30, first) if detail.in_flow else None
    data = {**vars(detail.job), **vars(detail), "flow": flow, "dependencies": status}
    del data["job"]
    session.show(data, lambda: views.job(detail, flow, status, tracebacks))


def _each(
    session: Session, ids: Sequence[str], queue: str | None, act: Callable[[Queue, str], Change]
) -> None:
    """One job's refusal does not stop the others."""
    outcomes = []
    for id in [validate(id) for id in dict.fromkeys(ids)]:
        try:
            change = act(session.queue_of(id, queue), id)
            if not change.changed:
                raise Failure(f"{id} {change.text}")
            outcomes.append({"id": id, "ok": True, "text": change.text})
        except Failure as refusal:
            outcomes.append({"id": id, "ok": False, "text": str(refusal)})
            click.echo(f"Error: {refusal}", err=True)
    session.say(outcomes, *(f"{each['id']} {each['text']}" for each in outcomes if each["ok"]))
    if not all(each["ok"] for each in outcomes):
        sys.exit(Exit.NO)


def replay_ids(session: Session, ids: Sequence[str], queue: str | None) -> None:
    _each(session, ids, queue, inspection.replay_job)


def cancel_ids(session: Session, ids: Sequence[str], queue: str | None, flow: bool) -> None:
    def one(found: Queue, id: str) -> Change:
        if not flow:
            return inspection.cancel_job(found, id)
        if not session.app.handle(id, found.name).cancel(flow=True):
            return Change(False, "has already finished")
        return Change(True, "is cancelled, with what was left of its flow")

    _each(session, ids, queue, one)


def remove_ids(session: Session, ids: Sequence[str], queue: str | None) -> None:
    _each(session, ids, queue, inspection.remove_job)


@operation()
@click.argument("ids", metavar="ID...", nargs=-1, required=True)
@job_queue_option
def promote(session: Session, ids: tuple[str, ...], queue: str | None) -> None:
    """Run scheduled jobs now, ending their delay or backoff."""
    _each(session, ids, queue, inspection.run_job_now)


@operation(ignore_unknown_options=True)  # So that -1 is a value.
@click.argument("id")
@click.argument("name")
@click.argument("value", default="null")
@job_queue_option
def signal(session: Session, id: str, name: str, value: str, queue: str | None) -> None:
    """Send a job the signal that it waits for. VALUE is JSON."""
    parsed = json_value("the value", value)
    send = partial(inspection.signal_job, session.app, name=name, value=parsed)
    _each(session, [id], queue, send)
