"""`echomq limiters` and `limiter`."""

from __future__ import annotations

import difflib

import click

from echomq import inspection
from echomq.cli import Failure
from echomq.cli.session import Session, operation, views
from echomq.errors import InvalidInput
from echomq.model.tuning import BATCH
from echomq.queue import validation
from echomq.wording import suggest

_STOPPED = "undefined", "paused", "held"


@operation()
@click.argument("text", required=False)
def limiters(session: Session, text: str | None) -> None:
    """List named limiters, or those with TEXT in their names."""
    part = (text or "").lower()
    found = [each for each in inspection.limiters(session.bus) if part in each.name.lower()]
    session.show(found, lambda: views.limiters(found, bool(text)))


@operation()
@click.argument("name")
@click.option("--key", "-k", help="Show or change only this key.")
@click.option("--concurrency", "-c", metavar="N|none", help="Jobs at once, across all queues.")
@click.option("--rate", "-r", multiple=True, metavar="RATE|none", help="Such as 100/s; repeatable.")
@click.option("--pause", is_flag=True, help="Start no more jobs that need it.")
@click.option("--hold", type=float, metavar="SECONDS", help="Pause it, and resume by itself.")
@click.option("--resume", is_flag=True, help="End a pause or a hold.")
@click.option("--create", is_flag=True, help="Allow a limiter that is not there yet.")
@click.option("--limit", "-n", type=click.IntRange(1, BATCH - 1), default=50, help="Keys to list.")
@click.option("--cursor", metavar="KEY", help="List the keys after this one.")
def limiter(
    session: Session,
    name: str,
    key: str | None,
    concurrency: str | None,
    rate: tuple[str, ...],
    pause: bool,
    hold: float | None,
    resume: bool,
    create: bool,
    limit: int,
    cursor: str | None,
) -> None:
    """Show a named limiter, change its limits, or pause it.

    A limit that is left out stays, and `none` clears one. The rates that are given replace all
    that it had.
    """
    bus = session.bus
    target = bus.limiter(name).using(key=key)
    if pause + resume + (hold is not None) > 1:
        raise InvalidInput("give only one of --pause, --hold and --resume")
    if hold is not None:
        validation.micros("--hold", hold)
    if cursor is not None:
        validation.text("--cursor", cursor)
    if not (create or inspection.limiter(bus, name).exists):
        hint = suggest(difflib.get_close_matches(name, [e.name for e in inspection.limiters(bus)]))
        raise Failure(f"there is no limiter {name!r} on {bus.backend}{hint}")
    given = {"concurrency": concurrency, "rate": ",".join(rate) if rate else None}
    inspection.change_limiter(bus, name, {n: t for n, t in given.items() if t is not None}, key)
    if pause:
        target.pause()
    elif resume:
        target.resume()
    elif hold is not None:
        target.hold(hold)
    _report(session, name, key, cursor, limit)


def _report(session: Session, name: str, key: str | None, cursor: str | None, limit: int) -> None:
    found, page = inspection.limiter(session.bus, name, key), inspection.KeyPage([], None)
    if key is None:
        page = inspection.limiter_keys(session.bus, name, after=cursor, limit=limit)
    data = {"limiter": found, "keys": page.keys, "cursor": page.cursor}
    session.show(data, lambda: views.limiter(found, page))
    for value in inspection.limiter_settings(session.bus, name, key):
        if value.declared and value.declared != value.text:
            click.echo(f"{value.setting.name}: {value.note}", err=True)
    if key is not None and (status := inspection.limiter(session.bus, name).status) in _STOPPED:
        click.echo(f"The whole limiter is {status}, so this key's jobs wait too.", err=True)
