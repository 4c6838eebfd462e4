"""`echomq worker`."""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import click

from echomq.tasks.app import App, load_app

_COUNT = click.IntRange(min=1)
_FOLDER = click.Path(resolve_path=True, path_type=Path)
_LEVELS = click.Choice(["debug", "info", "warning", "error", "critical"], case_sensitive=False)


@click.command(context_settings={"show_default": True})
@click.argument("app", metavar="MODULE:APP")
@click.option("--queue", "-q", "queues", multiple=True, help="Serve this queue; repeat for more.")
@click.option("--strict", is_flag=True, help="Serve the queues in the order given, not fairly.")
@click.option("--concurrency", "-c", type=_COUNT, default=16, help="Jobs at once, in each process.")
@click.option("--processes", "-p", type=_COUNT, help="Supervise this many worker processes.")
@click.option("--lease", default=15.0, help="Seconds until a dead worker's jobs run elsewhere.")
@click.option("--grace", default=25.0, help="Seconds that running jobs get after SIGTERM.")
@click.option("--burst", is_flag=True, help="Exit when nothing is left to run now.")
@click.option("--max-jobs", type=_COUNT, help="Start a fresh process after this many jobs.")
@click.option("--max-memory", type=_COUNT, metavar="MIB", help="The same, past this much memory.")
@click.option("--max-jobs-per-child", type=_COUNT, help="Replace a job process after this many.")
@click.option("--health-dir", type=_FOLDER, help="Touch `live` and `ready` here, for probes.")
@click.option("--log-level", type=_LEVELS, help="By default the app's own, else info.")
@click.option("--log-json", "--json", is_flag=True, help="Log one JSON object a line.")
@click.option("--url", help="Use this server, not the app's own.")
def worker(app: str, **options: Any) -> None:
    """Run an app's tasks. With no --queue, it serves every queue that they declare."""

    launch(functools.partial(load_app, app), **options)


def launch(load: Callable[[], App], max_memory: int | None, **options: Any) -> None:
    from echomq.worker.environment import require_unix

    require_unix("a worker")
    from echomq.worker.launch import Launch

    names = "url", "processes", "burst", "log_level", "log_json", "health_dir"
    own = {name: options.pop(name) for name in names}
    sys.exit(Launch(load, {**options, "max_memory": max_memory and max_memory << 20}, **own).run())
