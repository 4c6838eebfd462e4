"""The queue commands: `stats` and `purge`."""

from __future__ import annotations

from typing import Any

import click

from echomq import inspection
from echomq.cli import Failure
from echomq.cli.session import STATES, Session, operation, queues_option, views
from echomq.inspection.outboxes import outboxes_of
from echomq.model import State
from echomq.model.tuning import BATCH
from echomq.wording import many


@operation()
@queues_option
@click.option("--groups", is_flag=True, help="List groups instead, the longest backlog first.")
@click.option("--limit", "-n", type=click.IntRange(1, BATCH), default=20, help="Groups a queue.")
def stats(session: Session, queues: tuple[str, ...], groups: bool, limit: int) -> None:
    """Show each queue's depth, rates, limits, memory and problems."""
    chosen = session.queues(queues)
    if groups:
        limiters = [group for queue in chosen for group in inspection.groups(queue, limit=limit)]
        session.show(limiters, lambda: views.groups(limiters))
    else:
        found = [inspection.summary(queue) for queue in chosen]
        servers = inspection.server_memory(session.bus)
        memory = _memory_by_queue(servers)
        workers = inspection.workers(session.bus, queues)
        outboxes = outboxes_of(workers)
        data = [{**vars(summary), "memory": memory[summary.name]} for summary in found]
        for entry in data:
            relayed = {o["id"] for w in workers if entry["name"] in w.queues for o in w.outboxes}
            entry["outboxes"] = [outbox for outbox in outboxes if outbox.id in relayed]
        session.show(data, lambda: views.stats(found, servers, outboxes))


def _memory_by_queue(servers: list[inspection.ServerMemory]) -> dict[str, Any]:
    """Each with its server's figures, as the JSON is a list of queues."""
    found: dict[str, Any] = {}
    for server in servers:
        figures = {field: value for field, value in vars(server).items() if field != "queues"}
        found |= {name: {**vars(parts), "server": figures} for name, parts in server.queues.items()}
    return found


@operation()
@click.argument("queue")
@click.option("--state", "-s", "states", type=STATES, multiple=True, help="Repeatable. Else all.")
@click.option("--yes", "-y", is_flag=True, help="Do not ask.")
def purge(session: Session, queue: str, states: tuple[str, ...], yes: bool) -> None:
    """Delete a queue's jobs for good, after asking."""
    found = session.queues([queue])[0]
    counts = inspection.summary(found).counts
    to_delete = {s: counts[s] for s in State if counts[s] and (not states or s in states)}
    if to_delete and not yes:
        parts = ", ".join(f"{count:,} {state}" for state, count in to_delete.items())
        question = f"Delete {many(sum(to_delete.values()), 'job')} ({parts}) from {queue}"
        if not click.confirm(f"{question} on {session.bus.backend}?", err=True):
            raise Failure("nothing was deleted")
    removed = found.purge(*(states if yes else to_delete)) if to_delete else 0
    session.say({"queue": queue, "removed": removed}, f"Deleted {many(removed, 'job')}.")
