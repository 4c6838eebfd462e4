"""Restate, whose server calls the worker over HTTP/2. Granian serves the worker."""

import asyncio
import os
import sys
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager
from typing import Any

import aiohttp
import restate

from benchmarks.child import handlers
from benchmarks.child.clients import AsyncClient
from benchmarks.child.handlers import settings
from benchmarks.child.settings import STEPS

_HOST = "127.0.0.1"
_URLS = {name: f"http://{_HOST}:{port}" for name, port in settings.ports.items()}
_UNFINISHED = "SELECT count(*) AS jobs FROM sys_invocation WHERE status <> 'completed'"

service = restate.Service("bench")


@service.handler()
async def job(context: restate.Context, payload: str) -> int:
    if settings.handler != "steps":
        return handlers.blocking_job(payload)
    for number in range(STEPS):
        size = await context.run_typed(str(number), handlers.async_job, payload=payload)
    return size


app = restate.app([service], protocol="bidi")


def work() -> None:
    options = [f"--host={_HOST}", f"--port={settings.ports['service']}", "--interface=asginl"]
    options += ["--http=2", "--loop=uvloop", "--log-level=warning", "--no-ws"]
    os.execv(sys.executable, [sys.executable, "-m", "granian", *options, f"{__name__}:app"])


class Async(AsyncClient):
    def __init__(self, session: aiohttp.ClientSession) -> None:
        self._session = session
        self._registered = False

    async def enqueue(self, payload: str) -> None:
        await self._register()
        await self._post("ingress", "bench/job/send", payload)

    async def call(self, payload: str) -> int:
        await self._register()
        return await self._post("ingress", "bench/job", payload)

    async def call_many(self, payloads: Sequence[str], callers: int) -> int:
        await self._register()
        remaining = iter(payloads)

        async def caller() -> int:
            return sum([await self.call(payload) for payload in remaining])

        return sum(await asyncio.gather(*(caller() for _ in range(callers))))

    async def unfinished(self) -> int:
        return (await self._post("admin", "query", {"query": _UNFINISHED}))["rows"][0]["jobs"]

    async def _register(self) -> None:
        """Tell the server of the worker, once that listens. The harness limits the wait."""
        while not self._registered:
            try:
                await self._post("admin", "deployments", {"uri": _URLS["service"]})
                self._registered = True
            except aiohttp.ClientError as error:
                print(error, file=sys.stderr)
                await asyncio.sleep(0.1)

    async def _post(self, server: str, path: str, body: Any) -> Any:
        async with self._session.post(f"{_URLS[server]}/{path}", json=body) as response:
            return await response.json()


@asynccontextmanager
async def connect() -> AsyncIterator[Async]:
    headers = {"Accept": "application/json"}
    async with aiohttp.ClientSession(headers=headers, raise_for_status=True) as session:
        yield Async(session)
