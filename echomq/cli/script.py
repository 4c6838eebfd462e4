"""`echomq script`."""

from __future__ import annotations

import json

import click

_KEYS = {"registry": "<prefix>:{#}:queues", "sender": "<prefix>:{<queue>}:sender:<sender>"}


@click.command()
@click.argument("name", type=click.Choice(["push", "enqueue", "number", "register"]))
@click.option("--json", "as_json", is_flag=True, help="Print its source, SHA-1 and keys as JSON.")
def script(name: str, as_json: bool) -> None:
    """Print a Lua script and the order of its keys, for a producer in another language."""
    from echomq.backends.valkey import rows, scripts

    source, sha, names = scripts.script(name)
    keys = [_KEYS.get(key, f"<prefix>:{{<queue>}}:{key}") for key in names]
    if as_json:
        described = {"name": name, "format": rows.FORMAT, "keys": keys, "sha": sha.decode()}
        click.echo(json.dumps({**described, "source": source.decode()}, indent=2))
    else:
        click.echo(source.decode().rstrip())
        for number, key in enumerate(keys, 1):  # Comments, so that the output loads as it is.
            click.echo(f"-- KEYS[{number}] {key}")
