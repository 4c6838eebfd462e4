"""`echomq dashboard` and `metrics`, which serve until they are stopped."""

from __future__ import annotations

import contextlib
import os
import signal
from typing import Any

import click

from echomq.cli import Exit, Failure
from echomq.cli.session import Session, operation, queues_option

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

    session = Session(url, as_json=False)
    if app:
        session.load_app(app)
    bus = session.bus  # A bad URL is refused now, and not on the first page.
    site = Site(session.app if app else bus, **options)
    with _until_stopped():
        click.echo(f"The dashboard is at {site.url}")
        if options["token"]:
            click.echo(f"The HTTP API is at {site.url}/api")
        site.run()


@operation()
@queues_option
@click.option("--host", default="127.0.0.1", help="Listen here. There is no authentication.")
@click.option("--port", type=click.IntRange(0, 65535), default=9808, help="0 takes a free one.")
@click.option("--once", is_flag=True, help="Print the metrics and exit.")
def metrics(session: Session, queues: tuple[str, ...], host: str, port: int, once: bool) -> None:
    """Serve the queues' metrics to Prometheus and autoscalers."""
    try:
        from prometheus_client import CollectorRegistry, generate_latest, start_http_server
    except ModuleNotFoundError:
        raise Failure('this needs an extra: pip install ".[prometheus]", from a clone') from None
    from prometheus_client.multiprocess import MultiProcessCollector

    from echomq.prometheus import QueueCollector, with_demand

    registry = CollectorRegistry()
    registry.register(QueueCollector(session.bus, queues))
    if folder := os.environ.get("PROMETHEUS_MULTIPROC_DIR"):
        if not os.path.isdir(folder):
            raise Failure(f"PROMETHEUS_MULTIPROC_DIR is not a folder: {folder}", Exit.BAD_INPUT)
        MultiProcessCollector(registry)  # type: ignore[no-untyped-call]
    if once:
        session.queues(queues)  # A script should hear of an outage by the exit code.
        samples = (sample for family in registry.collect() for sample in family.samples)
        if session.as_json:
            return session.say([{"name": s.name, **s.labels, "value": s.value} for s in samples])
        return click.echo(generate_latest(registry), nl=False)
    try:
        server, thread = start_http_server(port, host, registry)
    except OSError as error:
        raise Failure(f"cannot listen on {host}:{port}: {error}", Exit.BAD_INPUT) from None
    server.set_app(with_demand(server.get_app(), session.bus, queues))  # type: ignore[arg-type]
    url = f"http://{f'[{host}]' if ':' in host else host}:{server.server_port}/metrics"
    with _until_stopped():
        session.say({"url": url}, f"Serving {url}")
        thread.join()


def _until_stopped() -> contextlib.suppress:
    """SIGTERM acts as Ctrl-C: PID 1 would ignore it, and uvicorn raises it again when done."""
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    return contextlib.suppress(KeyboardInterrupt)
