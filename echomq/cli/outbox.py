"""`echomq outbox`: the rows that have not become jobs yet. It needs the app, for its database."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import click

from echomq.cli import Failure
from echomq.cli.session import COUNT, Session, operation
from echomq.errors import InvalidInput
from echomq.outbox.core import BaseOutbox
from echomq.wording import many, stamp


@click.group()
def outbox() -> None:
    """List, retry or discard the rows of an app's outbox."""


def _command(name: str) -> Callable[[Callable[..., None]], None]:
    def declare(function: Callable[..., None]) -> None:
        @functools.wraps(function)
        def run(session: Session, app: str, table: str | None, **options: Any) -> None:
            session.load_app(app)
            function(session, _choose(session, table), **options)

        table = click.option("--table", help="Which outbox, if the app has several.")
        command = operation()(click.argument("app", metavar="MODULE:APP")(table(run)))
        outbox.add_command(command, name)

    return declare


def _choose(session: Session, table: str | None) -> BaseOutbox:
    known: list[BaseOutbox] = session.app.outboxes
    if not known:
        raise InvalidInput("this app has no outbox: importing its module must make one")
    found = [each for each in known if table in (None, each.storage.name, each.storage.identity)]
    if len(found) != 1:
        names = " or ".join(repr(each.storage.identity) for each in known)
        raise InvalidInput(f"choose an outbox with --table: {names}")
    return found[0]


@_command("list")
@click.option("--failing", is_flag=True, help="Only the rows that were refused.")
@click.option("--limit", "-n", type=COUNT, default=50)
def _list(session: Session, chosen: BaseOutbox, failing: bool, limit: int) -> None:
    """List the oldest rows that have not been sent."""
    rows = chosen.waiting(failing=failing, limit=limit)
    lines = [
        f"{row.number}  {row.id}  {stamp(row.created)}  {row.queue}  {row.task}"
        + f"  refused {many(row.failures, 'time')}: {row.error}" * bool(row.failures)
        for row in rows
    ]
    none = f"No rows for {chosen.destination} are {'failing' if failing else 'waiting'}."
    session.say([row._asdict() for row in rows], *(lines or [none]))


@_command("retry")
@click.argument("numbers", type=COUNT, nargs=-1)
def _retry(session: Session, chosen: BaseOutbox, numbers: tuple[int, ...]) -> None:
    """Have workers try these failing rows now, or all of them."""
    count = chosen.retry(*numbers)
    session.say({"retried": count}, f"Workers will try {many(count, 'row')} again now.")
    if count < len({*numbers}):
        raise Failure("some of those rows are not failing")


@_command("discard")
@click.argument("numbers", type=COUNT, nargs=-1, required=True)
def _discard(session: Session, chosen: BaseOutbox, numbers: tuple[int, ...]) -> None:
    """Delete rows, so that they make no job."""
    count = chosen.discard(*numbers)
    session.say({"discarded": count}, f"Discarded {many(count, 'row')}.")
    if count < len({*numbers}):
        raise Failure("some of those rows are not waiting")


@_command("adopt")
@click.argument("destination")
def _adopt(session: Session, chosen: BaseOutbox, destination: str) -> None:
    """Take over the rows that were written for another address."""
    count = chosen.adopt(destination)
    session.say({"adopted": count}, f"Moved {many(count, 'row')} to {chosen.destination}.")
