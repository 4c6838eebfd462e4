"""The commands for one job, `job` and `signal`, and changing jobs that are named by id."""

from __future__ import annotations

import sys
from collections.abc import Callable, Sequence

import click

from echomq import inspection
from echomq.cli import Exit, Failure
from echomq.cli.enqueue import json_value
from echomq.cli.session import Session, job_queue_option, no_such_job, operation, views
from echomq.errors import ReplayRefused
from echomq.ids import validate
from echomq.model import State
from echomq.queue import Queue


@operation()
@click.argument("id")
@job_queue_option
@click.option("--tracebacks", is_flag=True, help="Show every traceback, not only the last.")
def job(session: Session, id: str, queue: str | None, tracebacks: bool) -> None:
    """Show a job's arguments, errors and why it is not running."""
    found = session.queue_of(id, queue)
    detail = inspection.job_detail(found, id)
    if detail is None:
        raise no_such_job(id)
    flow = inspection.flow_graph(session.bus, found.name, id, 30) if detail.in_flow else None
    data = {**vars(detail.job), **vars(detail), "flow": flow}
    del data["job"]
    session.show(data, lambda: views.job(detail, flow, tracebacks))


def _each(
    session: Session, ids: Sequence[str], queue: str | None, act: Callable[[Queue, str], str]
) -> None:
    """`act` says what it did, or raises why not. One job's refusal does not stop the others."""
    outcomes = []
    for id in [validate(id) for id in dict.fromkeys(ids)]:
        try:
            outcomes.append({"id": id, "ok": True, "text": act(session.queue_of(id, queue), id)})
        except (Failure, ReplayRefused) as refusal:
            outcomes.append({"id": id, "ok": False, "text": str(refusal)})
            click.echo(f"Error: {refusal}", err=True)
    session.say(outcomes, *(f"{each['id']} {each['text']}" for each in outcomes if each["ok"]))
    if not all(each["ok"] for each in outcomes):
        sys.exit(Exit.NO)


def replay_ids(session: Session, ids: Sequence[str], queue: str | None) -> None:
    def one(found: Queue, id: str) -> str:
        found.replay(id)
        return "is pending again"

    _each(session, ids, queue, one)


def cancel_ids(session: Session, ids: Sequence[str], queue: str | None, flow: bool) -> None:
    def one(found: Queue, id: str) -> str:
        if not session.app.handle(id, found.name).cancel(flow=flow):
            raise Failure(f"{id} has already finished")
        if flow:
            return "is cancelled, with what was left of its flow"
        job = found.get(id)
        return "is asked to stop" if job and job.state is State.ACTIVE else "is cancelled"

    _each(session, ids, queue, one)


def remove_ids(session: Session, ids: Sequence[str], queue: str | None) -> None:
    def one(found: Queue, id: str) -> str:
        if not found.remove(id):
            raise Failure(f"{id} has already gone")
        return "is removed"

    _each(session, ids, queue, one)


@operation(ignore_unknown_options=True)  # So that -1 is a value.
@click.argument("id")
@click.argument("name")
@click.argument("value", default="null")
@job_queue_option
def signal(session: Session, id: str, name: str, value: str, queue: str | None) -> None:
    """Send a job the signal that it waits for. VALUE is JSON."""
    parsed = json_value("the value", value)

    def one(found: Queue, id: str) -> str:
        if not session.app.handle(id, found.name).signal(name, parsed):
            raise Failure(f"{id} has finished, or has already had the signal {name!r}")
        return f"has the signal {name!r}"

    _each(session, [id], queue, one)
