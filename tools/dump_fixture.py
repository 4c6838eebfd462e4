"""`python -m tools.dump_fixture` writes the stored-format fixture for this format version.

The dump is plain JSON, and not RDB, so that any server can load it. Bytes are Latin-1 text.
"""

import json
from pathlib import Path
from typing import Any

from echomq.backends.valkey.rows import FORMAT
from tests.storage import sample
from tools.endpoint import Endpoint
from tools.servers import Server

FOLDER = Path(sample.__file__).parent

_READ: dict[str, tuple[Any, ...]] = {
    "hash": ("HGETALL",),
    "zset": ("ZRANGE", 0, -1, "WITHSCORES"),
    "list": ("LRANGE", 0, -1),
    "set": ("SMEMBERS",),
}


def generate() -> dict[str, Any]:
    with Server() as server:
        jobs = sample.populate(server.url)
        names = sorted(key.decode() for key in server.call("KEYS", "*") if b":sender:" not in key)
        return {"jobs": jobs, "keys": {name: _dump(server, name) for name in names}}


def load(dump: dict[str, Any], server: Endpoint) -> None:
    for name, key in dump["keys"].items():
        [(kind, content)] = key.items()
        if kind == "hash":
            command, values = "HSET", [part for pair in content.items() for part in pair]
        elif kind == "zset":
            command, values = "ZADD", [part for pair in content.items() for part in pair[::-1]]
        else:
            command, values = "RPUSH" if kind == "list" else "SADD", content
        server.call(command, name, *(value.encode("latin-1") for value in values))


def _dump(server: Endpoint, name: str) -> dict[str, Any]:
    kind = server.call("TYPE", name).decode()
    command, *arguments = _READ[kind]
    values = [value.decode("latin-1") for value in server.call(command, name, *arguments)]
    if kind in ("hash", "zset"):
        return {kind: dict(sorted(zip(values[::2], values[1::2], strict=True)))}
    return {kind: values}


if __name__ == "__main__":
    path = FOLDER / f"format-{FORMAT}.json"
    path.write_text(json.dumps(generate(), indent=1) + "\n")
    print(f"wrote {path}")
