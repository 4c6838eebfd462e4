"""`echomq top`."""

from __future__ import annotations

import contextlib
import functools
import importlib.util
import itertools
import os
import select
import sys
import time
from collections.abc import Callable, Iterator

import click

from echomq.cli.session import COUNT, Session, operation, queues_option, views
from echomq.errors import StoreError
from echomq.inspection.overview import Overviews


@operation()
@queues_option
@click.option(
    "--interval",
    "-i",
    type=click.FloatRange(0.1, 3600),
    default=1.0,
    help="Seconds between refreshes.",
)
@click.option("--count", "-n", type=COUNT, help="Stop after this many refreshes.")
def top(session: Session, queues: tuple[str, ...], interval: float, count: int | None) -> None:
    """Watch queues, workers and failures, live. Press q to leave."""
    session.queues(queues)
    overviews, server = Overviews(session.bus, queues), str(session.bus.backend)
    with contextlib.suppress(KeyboardInterrupt):
        has_keys = sys.stdin.isatty() and importlib.util.find_spec("termios")  # Not on Windows.
        if session.as_json or not (sys.stdout.isatty() and has_keys):
            for _ in _ticks(count, lambda: time.sleep(interval)):
                overview = overviews.take()
                session.show(overview, functools.partial(views.top, overview, server))
            return
        from rich.console import Console

        overview = overviews.take()
        with _single_keys(), Console().screen() as screen:
            for _ in _ticks(count, lambda: _is_quit(interval)):
                try:
                    overview, outage = overviews.take(), None
                except StoreError as error:  # An outage is when it is most wanted.
                    outage = str(error)
                screen.update(views.top(overview, server, outage, screen.console.height))


def _ticks(count: int | None, wait: Callable[[], bool | None]) -> Iterator[None]:
    """Until `count` is reached, or a `wait` between two of them gives True."""
    for number in range(count) if count else itertools.count():
        if number and wait():
            return
        yield


def _is_quit(seconds: float) -> bool:
    pressed = select.select([sys.stdin], [], [], seconds)[0]
    return bool(pressed) and os.read(sys.stdin.fileno(), 1).lower() in (b"q", b"")


@contextlib.contextmanager
def _single_keys() -> Iterator[None]:
    import termios
    import tty

    before = termios.tcgetattr(sys.stdin)
    try:
        tty.setcbreak(sys.stdin)
        yield
    finally:
        termios.tcsetattr(sys.stdin, termios.TCSAFLUSH, before)
