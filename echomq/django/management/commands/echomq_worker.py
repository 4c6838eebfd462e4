"""`manage.py echomq_worker`. Its options are read from `echomq worker`, so the two cannot drift."""

from __future__ import annotations

import functools
from argparse import ArgumentParser
from typing import Any

import click
from django.core.exceptions import ImproperlyConfigured
from django.core.management.base import BaseCommand, CommandError

from echomq.cli.worker import launch, worker
from echomq.django.backend import get_backend, load
from echomq.errors import EchoMQError, InvalidInput
from echomq.worker.environment import require_unix

_OPTIONS = {str(p.name): p for p in worker.params if isinstance(p, click.Option)}


class Command(BaseCommand):  # type: ignore[misc]
    help = "Run the project's tasks. With no --queue, it serves all of the backend's queues."
    # The checks import every view, so this process would know tasks that its children do not.
    requires_system_checks = ()

    def add_arguments(self, parser: ArgumentParser) -> None:
        source = parser.add_mutually_exclusive_group()
        source.add_argument("--backend", default="default", help="The entry of TASKS to serve.")
        source.add_argument("--app", metavar="MODULE:APP", help="Serve this echomq.App instead.")
        for name, option in _OPTIONS.items():
            action = "store_true" if option.is_flag else "append" if option.multiple else "store"
            parser.add_argument(
                *option.opts, dest=name, action=action, default=None, help=option.help
            )

    def handle(self, *, backend: str, app: str | None, **given: Any) -> None:
        values = {name: given[name] for name in _OPTIONS if given[name] is not None}
        try:
            require_unix("a worker")
            options = worker.make_context("worker", ["unused"], default_map=values).params
            options = {name: options[name] for name in _OPTIONS}
            loader = functools.partial(load, backend, app)
            if not (app or options["queues"]):
                declared = loader().declared_queues()
                options["queues"] = sorted({*get_backend(backend).queues, *declared})
            launch(loader, **options)
        except click.UsageError as error:
            raise CommandError(error.format_message(), returncode=2) from None
        except (InvalidInput, ImproperlyConfigured) as error:
            raise CommandError(error, returncode=2) from None
        except EchoMQError as error:
            raise CommandError(error) from None
