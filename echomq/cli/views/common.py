"""What every view uses: the console, a call, findings and a progress bar."""

from __future__ import annotations

import contextlib
import itertools
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence

from rich.console import Console, Group, RenderableType
from rich.text import Text

from echomq.cli.formats import (
    text,
)
from echomq.inspection import (
    JobRow,
    QueueSummary,
    WorkerInfo,
)
from echomq.inspection.doctor import (
    Finding,
    Level,
    outbox_findings,
    queue_findings,
    worker_findings,
)
from echomq.inspection.outboxes import outboxes_of

_UNLIMITED = 100_000
_STYLES = {Level.OK: "green", Level.WARN: "yellow", Level.FAIL: "bold red"}
_PROGRESS_STEP = 500


def show(view: RenderableType) -> None:
    """Into a pipe, nothing is cut. Only the terminal wraps lines, so that they can be copied."""
    Console(width=None if sys.stdout.isatty() else _UNLIMITED).print(view, soft_wrap=True)


def call(row: JobRow) -> Text:
    if row.task is None:
        return text(row.arguments)
    return Text.assemble(text(row.task), text(f"({row.arguments})", "dim"))


def problems(queues: Iterable[QueueSummary], workers: Sequence[WorkerInfo]) -> list[Finding]:
    """The worst first."""
    found = [finding for queue in queues for finding in queue_findings(queue, many_dead=1)]
    found += (finding for worker in workers for finding in worker_findings(worker))
    found += (finding for outbox in outboxes_of(workers) for finding in outbox_findings(outbox))
    return [f for level in (Level.FAIL, Level.WARN) for f in found if f.level is level]


def note(finding: Finding) -> Text:
    advice = text(finding.advice and f"  → {finding.advice}", "dim")
    return Text.assemble(
        text(f"! {finding.subject}: {finding.text}", _STYLES[finding.level]), advice
    )


def notes_of(found: Sequence[Finding]) -> Group | None:
    return Group(*map(note, found)) if found else None


def findings(found: Sequence[Finding]) -> RenderableType:
    lines = []
    for finding in found:
        level = text(f"{finding.level:6}", _STYLES[finding.level])
        check = text(f"{finding.check:13}", "bold")
        lines.append(Text.assemble(level, check, text(f"{finding.subject}: {finding.text}")))
        lines += [text(f"{'':19}→ {finding.advice}", "dim")] * bool(finding.advice)
    return Group(*lines)


@contextlib.contextmanager
def progress(label: str, total: int) -> Iterator[Callable[[], None]]:
    """A bar on standard error, if that is a terminal. Gives what counts one more as done."""
    from rich.progress import MofNCompleteColumn, Progress

    console, done = Console(stderr=True), itertools.count(1)
    columns = *Progress.get_default_columns(), MofNCompleteColumn()
    with Progress(
        *columns, console=console, transient=True, disable=not console.is_terminal
    ) as bar:
        task = bar.add_task(label, total=total)

        def advance() -> None:
            if (count := next(done)) % _PROGRESS_STEP == 0:
                bar.update(task, completed=count)

        yield advance
