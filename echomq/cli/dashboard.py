"""`echomq dashboard`."""

from __future__ import annotations

import contextlib
import signal
from typing import Any

import click

from echomq.cli.session import Session

_EXTRA = ("starlette", "uvicorn", "jinja2", "markupsafe")


@click.command(context_settings={"show_default": True})
@click.option("--url", help="The server. By default the app's, else ECHOMQ_URL, else localhost.")
@click.option("--host", default="127.0.0.1", help="Any but a loopback address needs a password.")
@click.option("--port", type=click.IntRange(0, 65_535), default=8484, help="0 takes a free one.")
@click.option("--read-only", is_flag=True, help="Show everything, and change nothing.")
@click.option(
    "--password",
    envvar="ECHOMQ_DASHBOARD_PASSWORD",
    show_envvar=True,
    help="Ask for this, with any user name. Prefer the variable: others can see a command line.",
)
@click.option(
    "--token",
    envvar="ECHOMQ_API_TOKEN",
    show_envvar=True,
    help="Also serve the HTTP API under /api, to callers that have this token.",
)
@click.option("--app", metavar="MODULE:APP", help="The API takes only this app's tasks.")
@click.option("--allow-host", "hosts", multiple=True, help="Answer only under these host names.")
@click.option("--root-path", default="", help="The path that a proxy in front strips off.")
def dashboard(url: str | None, app: str | None, **options: Any) -> None:
    """Serve the dashboard, until Ctrl-C."""
    try:
        from echomq.web import Site
    except ModuleNotFoundError as error:
        if str(error.name).partition(".")[0] not in _EXTRA:
            raise
        raise click.ClickException(
            f"the dashboard needs the `dashboard` extra, and {error.name} is missing: "
            'run `pip install ".[dashboard]"` in a clone of EchoMQ'
        ) from None
    from echomq.tasks.app import load_app

    session = Session(url, as_json=False)
    if app:
        session.adopt(load_app(app))
    bus = session.bus  # A bad URL is refused now, and not on the first page.
    site = Site(session.app if app else bus, **options)
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # Uvicorn raises it again when done.
    with contextlib.suppress(KeyboardInterrupt):
        click.echo(f"The dashboard is at {site.url}")
        if options["token"]:
            click.echo(f"The HTTP API is at {site.url}/api")
        site.run()
