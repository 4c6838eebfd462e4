"""`echomq pause`, `resume` and `limit`."""

from __future__ import annotations

import click

from echomq import inspection
from echomq.cli.session import Session, operation
from echomq.errors import InvalidInput
from echomq.model import Scope
from echomq.queue import Group, Queue

_group_option = click.option("--group", "-g", help="Only this group of the queue.")
_create_option = click.option("--create", is_flag=True, help="Allow a queue that is not there yet.")


def _queue(session: Session, name: str, create: bool = False) -> Queue:
    """A misspelt name would otherwise make a new queue, and leave the real one as it was."""
    return session.bus.queue(name) if create else session.queues([name])[0]


def _queue_or_group(queue: Queue, group: str | None) -> Queue | Group:
    return queue if group is None else queue.group(group)


def _report(session: Session, queue: Queue, group: str | None) -> None:
    if group is not None:
        [limiter] = inspection.groups(queue, [group])
        limits = str(limiter.limits) or "no limits"
        text = f"{queue.name}, group {group!r} ({limiter.pending:,} pending): {limits}"
        return session.say({"queue": queue.name, "group": group, "limits": limiter.limits}, text)
    found = inspection.summary(queue)
    data = {"queue": queue.name, "limits": found.limits, "group_limits": found.group_limits}
    lines = [f"{queue.name}: {str(found.limits) or 'no limits'}"]
    lines += [f"{queue.name}, each group: {found.group_limits}"] * bool(str(found.group_limits))
    lines += [f"{queue.name}, dead jobs: {found.dead_limit}"] * bool(str(found.dead_limit))
    session.say(data | {"dead_limit": found.dead_limit}, *lines)


@operation()
@click.argument("queue")
@_group_option
@click.option("--for", "seconds", type=float, metavar="SECONDS", help="Resume by itself.")
@_create_option
def pause(
    session: Session, queue: str, group: str | None, seconds: float | None, create: bool
) -> None:
    """Start no more of a queue's jobs. Running ones go on, and enqueues still work."""
    found = _queue(session, queue, create)
    if seconds is None:
        _queue_or_group(found, group).pause()
    else:
        _queue_or_group(found, group).hold(seconds)
    _report(session, found, group)


@operation()
@click.argument("queue")
@_group_option
def resume(session: Session, queue: str, group: str | None) -> None:
    """End a pause or a hold."""
    found = _queue(session, queue)
    _queue_or_group(found, group).resume()
    _report(session, found, group)


@operation()
@click.argument("queue")
@_group_option
@click.option("--each-group", is_flag=True, help="Set the default for every group.")
@click.option("--concurrency", "-c", metavar="N|none", help="Jobs at once, across all workers.")
@click.option("--rate", "-r", metavar="RATE|none", help="Such as 100/s, 600/min or 5/10s.")
@click.option("--ordered", metavar="yes|no|none", help="For groups: one at a time, in order.")
@click.option("--max-pending", metavar="N|none", help="Refuse enqueues at this many pending jobs.")
@click.option("--weight", metavar="N|none", help="For one group: its turns to another's one.")
@click.option("--dead-count", metavar="N|none", help="Keep only this many dead jobs, the newest.")
@click.option("--dead-age", metavar="TIME|none", help="Keep dead jobs this long: 7d, 12h, 30min.")
@_create_option
def limit(
    session: Session,
    queue: str,
    group: str | None,
    each_group: bool,
    create: bool,
    **given: str | None,
) -> None:
    """Show or change limits. One that is left out stays, and `none` clears one."""
    texts = {name.replace("_", "-"): text for name, text in given.items() if text is not None}
    scope = Scope.GROUPS if each_group else Scope.QUEUE if group is None else Scope.GROUP
    if scope is not Scope.QUEUE and any(name.startswith("dead") for name in texts):
        raise InvalidInput("--dead-count and --dead-age are for a whole queue, not for groups")
    if each_group and group is not None:
        raise InvalidInput("give --group or --each-group, not both")
    if "ordered" in texts and scope is Scope.QUEUE:
        raise InvalidInput("--ordered is for groups: add --group or --each-group")
    if "weight" in texts and scope is not Scope.GROUP:
        raise InvalidInput("--weight is for one group: name it with --group")
    found = _queue(session, queue, create)
    inspection.change_settings(found, {scope: texts, Scope.DEAD: texts}, group)
    _report(session, found, group)
    for values in inspection.settings(found, group).values():
        for value in values:
            if value.declared and value.declared != value.text:
                click.echo(f"{value.setting.name}: {value.note}", err=True)
