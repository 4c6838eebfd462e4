"""`echomq enqueue`, and reading its JSON arguments from the command line or from JSON Lines."""

from __future__ import annotations

import contextlib
import json
import sys
import time
from collections import Counter
from collections.abc import Sequence
from typing import Any, BinaryIO

import click

from echomq import inspection
from echomq.cli import Exit, Failure
from echomq.cli.session import Session, operation, tags_option, views
from echomq.errors import (
    InvalidInput,
    JobCancelled,
    JobFailed,
    PartialEnqueue,
    QueueFull,
    ResultExpired,
)
from echomq.inspection import JobBuilder, NewJob, parse_json
from echomq.model import Admission, Receipt
from echomq.queue import validation
from echomq.queue.backpressure import timeout_of
from echomq.queue.validation import shown
from echomq.tasks.app import App
from echomq.tasks.codec import PreviewCodec
from echomq.wording import escaped, many


def _seconds_or_time(text: str) -> float | str:
    with contextlib.suppress(ValueError):
        return float(text)
    return text


@operation(ignore_unknown_options=True)  # So that -1 is an argument.
@click.argument("task")
@click.argument("argv", metavar="[JSON | NAME=JSON]...", nargs=-1)
@click.option("--file", "-f", type=click.File("rb"), help="JSON Lines, or - for standard input.")
@click.option("--app", metavar="MODULE:APP", help="Check against the task, and use its options.")
@click.option("--queue", "-q", metavar="NAME", help="Else the task's with --app, else `default`.")
@click.option("--delay", type=float, metavar="SECONDS", help="Start no sooner than this.")
@click.option("--at", metavar="TIME", help="The same, as in 2030-01-31T09:00Z.")
@click.option("--expires", type=_seconds_or_time, metavar="SECONDS|TIME", help="Or never start.")
@click.option("--priority", type=int, help="Higher runs first.")
@click.option("--group", "-g", help="The tenant or key that it belongs to.")
@tags_option
@click.option("--cost", type=int, help="How much of a rate limit it uses.")
@click.option("--unique", metavar="KEY", help="Skip it while a job of this task has the key.")
@click.option("--throttle", type=float, metavar="SECONDS", help="Hold the key for this long.")
@click.option("--debounce", type=float, metavar="SECONDS", help="Wait for quiet on the key.")
@click.option("--max-wait", type=float, metavar="SECONDS", help="The longest debounce.")
@click.option("--keep", type=float, metavar="SECONDS", help="Keep the outcome. Else a day.")
@click.option("--id", help="Your own id, which makes a repeat harmless.")
@click.option("--wait-for-room", type=float, metavar="SECONDS", help="If the queue is full.")
@click.option("--wait", "-w", is_flag=True, help="Wait for the results, and print them.")
@click.option("--timeout", type=float, metavar="SECONDS", help="Wait, for this long at most.")
def enqueue(
    session: Session,
    task: str,
    argv: tuple[str, ...],
    file: BinaryIO | None,
    app: str | None,
    wait_for_room: float | None,
    wait: bool,
    timeout: float | None,
    **options: Any,
) -> None:
    """Enqueue a task, once or for each line of a file.

    Each argument is a JSON value: `enqueue tasks.resize '"a.png"' width=200`. Each line is an array
    of positional arguments or an object of keywords.
    """
    if file and (argv or options["id"]):
        raise InvalidInput("with --file, give no other arguments and no --id")
    if app is not None:
        session.load_app(app)
    builder = JobBuilder(task, options, None if app is None else session.app)
    new_jobs = _read(builder, file) if file else {0: builder.make(*_from_argv(argv))}
    if timeout is not None:
        wait, timeout = True, validation.seconds("--timeout", timeout)
    if wait and not all(job.options.keep for job in new_jobs.values()):
        raise InvalidInput("with a keep of 0 there is no result to wait for: give --keep")
    receipts = _write(session, new_jobs, file is not None, timeout_of(wait_for_room))
    jobs = [
        {"id": id, "queue": job.queue, "admission": admission}
        for (id, admission), job in zip(receipts, new_jobs.values(), strict=True)
    ]
    code = _wait(session, jobs, timeout) if wait else 0
    session.say(jobs if file else jobs[0], *(() if wait else (job["id"] for job in jobs)))
    if code:
        sys.exit(code)


def _read(builder: JobBuilder, file: BinaryIO) -> dict[int, NewJob]:
    """By line number. All are checked before any is written."""
    new_jobs = {}
    for number, line in enumerate(file.read().splitlines(), 1):
        try:
            text = line.decode("utf-8-sig").rstrip()
        except UnicodeDecodeError:
            raise InvalidInput(f"line {number} is not UTF-8: save the file as UTF-8") from None
        if not text:
            continue
        value = parse_json(f"line {number}", text, "")
        if not isinstance(value, list | dict):
            raise InvalidInput(
                f"line {number} must be an array of arguments or an object of keywords, "
                f"not {shown(text.strip())}"
            )
        args, kwargs = (value, {}) if isinstance(value, list) else ([], value)
        try:
            new_jobs[number] = builder.make(args, kwargs)
        except InvalidInput as error:
            raise InvalidInput(f"line {number}: {error}") from None
    return new_jobs


def _write(
    session: Session, new_jobs: dict[int, NewJob], bulk: bool, wait: float | None
) -> list[Receipt]:
    if not bulk:
        [receipt] = _submit(session, new_jobs, wait)
        if receipt.admission is not Admission.ENQUEUED:
            click.echo(f"{receipt.admission}: the job was there already", err=True)
        return [receipt]
    with views.progress("Enqueueing", len(new_jobs)) as advance:
        receipts = _submit(session, new_jobs, wait, advance)
    counts = Counter(receipt.admission for receipt in receipts)
    enqueued = many(counts.pop(Admission.ENQUEUED, 0), "job")
    others = "".join(f", {count:,} {admission}" for admission, count in counts.items())
    click.echo(f"Enqueued {enqueued}{others}.", err=True)
    return receipts


def _submit(
    session: Session,
    new_jobs: dict[int, NewJob],
    wait: float | None,
    on_written: Any = lambda: None,
) -> list[Receipt]:
    try:
        return inspection.submit(session.bus, [*new_jobs.values()], on_written, wait)
    except PartialEnqueue as error:
        lines, doubt = [*new_jobs], error.unknown
        code = Exit.NO if isinstance(error.__cause__, QueueFull) else Exit.NO_STORE
        if not lines[0]:
            raise Failure(str(error.__cause__), code) from None
        fate = "no line from there on was written"
        if doubt:
            fate = f"lines up to {lines[doubt[-1]]} may have been written, and none after"
        stop = f"stopped at line {lines[len(error.receipts)]}; {fate}"
        raise Failure(f"{stop}: {error.__cause__}", code) from None


def _wait(session: Session, jobs: list[dict[str, Any]], timeout: float | None) -> int:
    """Adds each job's outcome to it, and gives the exit code."""
    viewer = App(session.bus)
    viewer.codec = PreviewCodec()  # The result's classes may not be here.
    deadline, code = None if timeout is None else time.monotonic() + timeout, 0
    for job in jobs:
        left = None if deadline is None else max(deadline - time.monotonic(), 0)
        try:
            job["result"] = viewer.handle(job["id"], job["queue"]).result(left)
        except (JobFailed, JobCancelled, ResultExpired) as error:
            job["error"], code = str(error), code or Exit.NO
        except TimeoutError:
            why = session.bus.queue(job["queue"]).why(job["id"])
            job["error"], code = f"{job['id']} has not finished: {why}", Exit.TIMED_OUT
        if "error" in job:
            click.echo(f"Error: {escaped(job['error'])}", err=True)
        elif not session.as_json:
            click.echo(escaped(json.dumps(inspection.to_json(job["result"]), ensure_ascii=False)))
    return code


def json_value(what: str, text: str) -> Any:
    if text.startswith("-") and not text[1:2].isdigit():
        raise InvalidInput(f"there is no option {shown(text)}")
    return parse_json(what, text)


def _from_argv(argv: Sequence[str]) -> tuple[list[Any], dict[str, Any]]:
    """Each item is one argument: JSON, or NAME=JSON."""
    args: list[Any] = []
    kwargs: dict[str, Any] = {}
    for position, text in enumerate(argv, 1):
        name, equals, value = text.partition("=")
        if not (equals and name.isidentifier()):
            args.append(json_value(f"argument {position}", text))
        elif name in kwargs:
            raise InvalidInput(f"the argument {name!r} is given twice")
        else:
            kwargs[name] = json_value(f"the argument {name!r}", value)
    return args, kwargs
