"""`echomq schedules` and `schedule`."""

from __future__ import annotations

import sys
from datetime import UTC, datetime

import click

from echomq import inspection
from echomq.cli import Exit, Failure
from echomq.cli.session import COUNT, Session, operation, queues_option, views
from echomq.errors import InvalidInput
from echomq.inspection import NameKind, ScheduleSummary
from echomq.queue import Queue, validation

_CHANGES = {
    "run": inspection.run_schedule,
    "pause": inspection.pause_schedule,
    "resume": inspection.resume_schedule,
}


@operation()
@click.argument("text", required=False)
@queues_option
@click.option("--failing", is_flag=True, help="Only those whose last job to end died.")
@click.option("--paused", is_flag=True, help="Only those that are paused.")
@click.option("--limit", "-n", type=COUNT, default=100, help="Schedules a queue.")
def schedules(
    session: Session,
    text: str | None,
    queues: tuple[str, ...],
    failing: bool,
    paused: bool,
    limit: int,
) -> None:
    """List the schedules, or those with TEXT in their names."""
    if bool(text) + failing + paused > 1:
        raise InvalidInput("give only one of TEXT, --failing and --paused")
    kind = NameKind("failing" if failing else "paused" if paused else "schedules")
    is_filtered = bool(text or failing or paused)

    def read(queue: Queue) -> list[ScheduleSummary]:
        if not is_filtered:
            return inspection.schedules(queue, limit=limit)
        names = inspection.find_names(queue, kind, text or "", limit=limit).names
        return inspection.named_schedules(queue, names)

    chosen = session.queues(queues)
    pages = [read(queue) for queue in chosen]
    found = sorted((s for page in pages for s in page), key=lambda s: (not s.next, s.next))
    session.show(found, lambda: views.schedules(found, datetime.now(UTC), is_filtered))
    if any(len(page) == limit for page in pages):
        click.echo("There may be more: raise --limit.", err=True)
        counts = (inspection.find_names(q, NameKind.FAILING_SCHEDULES, limit=0) for q in chosen)
        if not is_filtered and (count := sum(names.count for names in counts)):
            click.echo(f"Failing in all: {count:,}. List them with --failing.", err=True)


@operation()
@click.argument("name")
@click.option("--queue", "-q", metavar="NAME", help="Where it is, if several queues have its name.")
@click.option("--run", is_flag=True, help="Enqueue its job now. Its next tick stays.")
@click.option("--pause", is_flag=True, help="Stop its ticks, through deploys too.")
@click.option("--resume", is_flag=True, help="Go on from its next tick.")
def schedule(session: Session, name: str, queue: str | None, **flags: bool) -> None:
    """Show a schedule's latest runs, or run, pause or resume it."""
    wanted = [flag for flag, is_given in flags.items() if is_given]
    if len(wanted) > 1:
        raise InvalidInput("give only one of --run, --pause and --resume")
    names = [validation.text("a schedule's name", name)]
    chosen = session.queues([queue] if queue else [])
    found = [each for q in chosen for each in inspection.named_schedules(q, names)]
    if not found:
        raise Failure(
            f"there is no schedule {name!r}: `echomq schedules TEXT` finds part of a name"
        )
    if len(found) > 1:
        queues = " and ".join(each.queue for each in found)
        raise InvalidInput(f"{queues} each have a schedule {name!r}: add --queue")
    if not wanted:
        return session.show(found[0], lambda: views.schedule(found[0], datetime.now(UTC)))
    change = _CHANGES[wanted[0]](session.bus.queue(found[0].queue), name)
    session.say(change, change.text)
    if flags["run"] and not change.changed:
        sys.exit(Exit.NO)
