"""Lists of jobs, and dead jobs by error."""

from __future__ import annotations

import itertools
import shlex
from collections.abc import Sequence
from datetime import datetime

from rich.console import RenderableType

from echomq.cli.formats import (
    Table,
    ago,
    stack,
    state,
    text,
)
from echomq.cli.views.common import call
from echomq.inspection import (
    ErrorGroup,
    JobRow,
)
from echomq.model import State


def jobs(rows: Sequence[JobRow], now: datetime) -> RenderableType:
    queues = {row.queue for row in rows}
    cells = [
        (
            row.id,
            text("lease expired", "yellow") if row.lease_expired else state(row.state),
            ago(row.since, now),
            call(row),
            text(row.last_error or "", "dim" if row.state is State.COMPLETED else "red"),
            row.queue if len(queues) > 1 else None,
            row.group,
            row.progress,
            f"{row.since:%Y-%m-%d %H:%M:%S}",
            " ".join(map("=".join, row.tags.items())) or None,
        )
        for row in rows
    ]
    table = Table("id|state|since>|job~|last error~|queue?|group~?|progress~?|UTC?|tags~?", cells)
    return table if rows else text("No jobs found.")


def error_table(groups: Sequence[ErrorGroup], now: datetime, is_partial: bool = False) -> Table:
    rows = [
        (
            text(f"{group.count:,}{'+' * is_partial}", "red"),
            group.kind,
            ago(group.last, now),
            group.example,
            ", ".join(group.queues),
            ", ".join(group.tasks),
        )
        for group in groups
    ]
    return Table("dead>|error~|latest>|example|queues~?|tasks~?", rows)


def dead_jobs(groups: Sequence[ErrorGroup], now: datetime) -> RenderableType:
    if not groups:
        return text("No dead jobs found.")
    kind, queues = groups[0].kind, groups[0].queues
    start = "".join(itertools.takewhile(str.isprintable, kind))
    place = f"--queue {groups[0].queue} " * (len(queues) == 1)
    command = f"echomq replay {place}--{'kind' if start == kind else 'error'} {shlex.quote(start)}"
    return stack(error_table(groups, now), text(f"→ {command}", "dim"))
