"""What the operators' commands share: `--url`, `--json`, and finding queues and jobs."""

from __future__ import annotations

import difflib
import functools
import importlib
import json
import os
import sys
from collections.abc import Callable, Sequence
from datetime import UTC, datetime
from typing import TYPE_CHECKING, Any, cast

import click

from echomq import ids, inspection
from echomq.backends.memory import Broker
from echomq.cli import Exit, Failure
from echomq.errors import InvalidInput, StoreError
from echomq.model import State
from echomq.queue import Bus, Queue
from echomq.tasks.app import App, load_app
from echomq.wording import escaped, suggest

if TYPE_CHECKING:
    from rich.console import RenderableType

    from echomq.backends.valkey.connector import Connector

Decorator = Callable[[Callable[..., Any]], Any]

COUNT = click.IntRange(min=1)
STATES = click.Choice([state.value for state in State], case_sensitive=False)
queues_option = click.option(
    "--queue", "-q", "queues", multiple=True, metavar="NAME", help="Only this queue; repeatable."
)
job_queue_option = click.option(
    "--queue", "-q", metavar="NAME", help="Where the job is, if several queues have its id."
)


def _read_tags(_: click.Context, __: click.Parameter, given: Sequence[str]) -> Any:
    tags: dict[str, str] = {}
    for text in given:
        name, equals, value = text.partition("=")
        if not equals or tags.setdefault(name, value) != value:
            raise InvalidInput(f"--tag takes NAME=VALUE, with one value for a name, not {text!r}")
    return tags or None


tags_option = click.option(
    "--tag", "tags", multiple=True, metavar="NAME=VALUE", callback=_read_tags, help="Repeatable."
)


def read_time(_: click.Context, option: click.Parameter, text: str | None) -> datetime | None:
    if text is None:
        return None
    return inspection.parse_bound(f"--{option.name}", text, datetime.now(UTC))


def filter_options(function: Callable[..., Any]) -> Any:
    """They reach the command as one `where`."""

    @click.option("--task", "-t", help="This task. A list also takes any part of a name.")
    @click.option("--group", "-g", help="This group.")
    @click.option("--error", "-e", help="With this text in the last error, in any case.")
    @click.option("--kind", help="With exactly this kind of error, as --by-error shows it.")
    @click.option("--since", callback=read_time, metavar="TIME", help="2h or 2030-01-31T09:00Z.")
    @click.option("--until", callback=read_time, metavar="TIME", help="Before this.")
    @functools.wraps(function)
    def command(*args: Any, **options: Any) -> Any:
        names = "task", "group", "error", "kind", "since", "until"
        parts = {name: options.pop(name) for name in names}
        parts["task"] = parts["task"] and parts["task"].strip()
        if "" in parts.values():  # As from an unset variable, which must not choose every job.
            raise InvalidInput("--task, --group, --error and --kind cannot be empty")
        return function(*args, where=inspection.Filter(**parts), **options)

    return command


class Session:
    def __init__(self, url: str | None, as_json: bool) -> None:
        self.app = App(url)
        self._url, self.as_json = url, as_json

    def load_app(self, path: str) -> None:
        """Use a user's app and, unless `--url` names another, its server."""
        self.app = load_app(path)
        if self._url is not None:
            self.app.use(self._url)

    @property
    def bus(self) -> Bus:
        if isinstance(self.app.bus.backend, Broker):
            raise InvalidInput("memory:// lives inside one process: give a server's URL")
        credentials = cast("Connector", self.app.bus.backend).target.credentials
        if credentials and os.getcwd() not in sys.path:
            sys.path.append(os.getcwd())  # A provider's import path may name a module here.
        return self.app.bus

    def queues(self, names: Sequence[str]) -> list[Queue]:
        """The named queues, which must exist; or all."""
        known = self.bus.queue_names()
        queues = [self.bus.queue(name) for name in dict.fromkeys(names or known)]
        for name in (name for name in names if name not in known):
            hint = suggest(difflib.get_close_matches(name, known))
            raise Failure(f"there is no queue {name!r} on {self.bus.backend}{hint}")
        return queues

    def queue_of(self, id: str, queue: str | None) -> Queue:
        if found := inspection.find_job(self.bus, id, queue):
            return found
        raise no_such_job(id)

    def show(self, data: Any, view: Callable[[], RenderableType]) -> None:
        if self.as_json:
            click.echo(json.dumps(inspection.to_json(data)))
        else:
            views.show(view())

    def say(self, data: Any, *lines: str) -> None:
        """The same for plain lines, which need no Rich."""
        if self.as_json:
            self.show(data, str)
        elif lines:
            click.echo("\n".join(map(escaped, lines)))


def no_such_job(id: str) -> Failure:
    text = f"there is no job {id}: it was removed, or its outcome is no longer kept"
    if ids.is_from_outbox(id):
        text += ". Or its row was rolled back, or is still waiting: see `echomq outbox list`"
    return Failure(text)


def operation(**settings: Any) -> Decorator:
    """Make a command of a function that takes a `Session` first."""

    def declare(function: Callable[..., Any]) -> click.Command:
        @functools.wraps(function)
        def run(url: str | None, as_json: bool, **options: Any) -> None:
            session = Session(url, as_json)
            try:
                function(session, **options)
            except StoreError as error:
                raise Failure(str(error), Exit.NO_STORE) from None
            finally:
                session.app.close()

        command = click.command(context_settings={"show_default": True, **settings})(run)
        command.params += [
            click.Option(["--url"], help="The server. Else ECHOMQ_URL, else one on localhost."),
            click.Option(["--json", "as_json"], is_flag=True, help="Print JSON."),
        ]
        return command

    return declare


if TYPE_CHECKING:
    from echomq.cli import views as views
else:

    class _Views:
        """Importing Rich would slow down `--help`, `--json` and probes, which do not need it."""

        def __getattr__(self, name: str) -> Any:
            return getattr(importlib.import_module("echomq.cli.views"), name)

    views = _Views()
