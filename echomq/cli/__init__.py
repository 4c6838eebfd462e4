"""The `echomq` command, and its exit codes."""

from __future__ import annotations

import importlib
import io
import sys
from enum import IntEnum
from typing import Any

import click

from echomq.errors import EchoMQError, InvalidInput
from echomq.wording import escaped

# Headings, modules and their commands. A command's module is imported only when it is needed.
_SECTIONS = {
    "Run": {"worker": "worker", "enqueue": "enqueue"},
    "Inspect": {
        "queues": "stats",
        "tasks": "tasks",
        "workers": "workers",
        "groups": "groups",
        "limiters": "limiters limiter",
        "schedules": "schedules schedule",
        "top": "top",
        "jobs": "jobs",
        "job": "job",
        "find": "find",
    },
    "Manage": {
        "jobs": "replay cancel remove",
        "job": "promote signal",
        "limits": "pause resume limit",
        "queues": "purge",
        "outbox": "outbox",
    },
    "Monitor": {"checks": "health doctor", "monitoring": "metrics dashboard"},
    "Integrate": {"script": "script"},
}
_HOMES = {
    name: (heading, module)
    for heading, modules in _SECTIONS.items()
    for module, names in modules.items()
    for name in names.split()
}


class Exit(IntEnum):
    NO = 1  # Not found, refused, failed or unhealthy.
    BAD_INPUT = 2
    NO_STORE = 3
    TIMED_OUT = 4


class Failure(click.ClickException):
    def __init__(self, message: str, code: Exit = Exit.NO) -> None:
        super().__init__(escaped(message))
        self.exit_code = int(code)  # type: ignore[misc]


class _Commands(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return [*_HOMES]

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in _HOMES:
            return None
        module = importlib.import_module(f"echomq.cli.{_HOMES[cmd_name][1]}")
        return getattr(module, cmd_name)  # type: ignore[no-any-return]

    def format_commands(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        rows: dict[str, list[tuple[str, str]]] = {heading: [] for heading in _SECTIONS}
        for name, (heading, _) in _HOMES.items():
            if command := self.get_command(ctx, name):
                rows[heading].append((f"{name:9}", command.get_short_help_str(64)))
        for heading, commands in rows.items():
            with formatter.section(heading):
                formatter.write_dl(commands)

    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except EchoMQError as error:
            code = Exit.BAD_INPUT if isinstance(error, InvalidInput) else Exit.NO
            raise Failure(str(error), code) from None


@click.group(cls=_Commands, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(package_name="echomq")
def main() -> None:
    """Run and operate EchoMQ's queues."""
    if isinstance(sys.stdout, io.TextIOWrapper):  # Users' text may not fit the locale's encoding.
        sys.stdout.reconfigure(errors="backslashreplace")
