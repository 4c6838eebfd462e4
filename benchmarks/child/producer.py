"""The producer process: does what the harness asks, and says when it began and ended.

A request is a line of JSON on stdin, and its reply a line on stdout. Times are taken here, so
talking to the harness is never part of one.
"""

import json
import sys
import time
from collections.abc import Iterator
from types import ModuleType
from typing import Any

from benchmarks.child.clients import AsyncClient
from benchmarks.child.handlers import arguments, settings


def _requests() -> Iterator[tuple[dict[str, Any], list[Any]]]:
    for line in sys.stdin:
        request = json.loads(line)
        yield request, arguments(request["jobs"])


def _reply(request: dict[str, Any], began: float, value: float | None) -> None:
    ended = time.monotonic()
    if request["linger"]:
        time.sleep(request["linger"])
    print(json.dumps({"began": began, "ended": ended, "value": value}), flush=True)


def _serve_blocking(adapter: ModuleType) -> None:
    client = adapter.Blocking()
    for request, payloads in _requests():
        began, value = time.monotonic(), None
        match request["verb"]:
            case "enqueue":
                for payload in payloads:
                    client.enqueue(payload)
            case "enqueue_many":
                client.enqueue_many(payloads)
            case "call":
                value = client.call(payloads[0])
            case "fan_in":
                value = client.fan_in(payloads)
            case "unfinished":
                value = client.unfinished()
            case "kept":
                value = client.kept()
            case "commit" | "commit_without_job" as verb:
                for payload in payloads:
                    value = client.commit(payload, with_job=verb == "commit")
        _reply(request, began, value)


async def _serve_asyncio(adapter: ModuleType) -> None:
    client: AsyncClient
    async with adapter.connect() as client:
        for request, payloads in _requests():
            began, value = time.monotonic(), None
            match request["verb"]:
                case "enqueue" if request["callers"] == 1:
                    for payload in payloads:
                        await client.enqueue(payload)
                case "enqueue":
                    await client.enqueue_concurrently(payloads, request["callers"])
                case "enqueue_many":
                    await client.enqueue_many(payloads)
                case "call":
                    value = await client.call(payloads[0])
                case "call_many":
                    value = await client.call_many(payloads, request["callers"])
                case "unfinished":
                    value = await client.unfinished()
                case "kept":
                    value = await client.kept()
                case "commit" | "commit_without_job" as verb:
                    for payload in payloads:
                        value = await client.commit(payload, with_job=verb == "commit")
            _reply(request, began, value)


def produce(adapter: ModuleType) -> None:
    if settings.caller == "blocking":
        _serve_blocking(adapter)
    else:
        import uvloop  # absent from the environments of blocking systems

        uvloop.run(_serve_asyncio(adapter))
