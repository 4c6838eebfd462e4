"""A job's stream as server-sent events. A reader costs a few tasks, and no thread."""

from __future__ import annotations

import asyncio
import contextlib
import json
import math
from collections.abc import AsyncGenerator, Callable, Coroutine
from typing import Any

from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from echomq import inspection
from echomq.errors import ResultExpired, StoreError
from echomq.model import Job, State
from echomq.queue import Bus, Queue
from echomq.styles import ASYNCIO
from echomq.tasks.streams import follow

KEEP_ALIVE = 15.0  # Proxies close a connection that is silent for a minute or so.


async def while_connected(
    receive: Receive, *parts: Callable[[], Coroutine[Any, Any, None]]
) -> bool:
    """Run the parts until one ends, or the client leaves. False if it has left."""

    async def until_it_leaves() -> None:
        while (await receive())["type"] != "http.disconnect":
            pass

    tasks = [asyncio.create_task(part()) for part in (*parts, until_it_leaves)]
    try:
        done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
        for task in done:
            task.result()
        return tasks[-1] not in done
    finally:
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)


class EventStream(Response):
    media_type = "text/event-stream"

    def __init__(self, bus: Bus, queue: Queue, id: str, after: int) -> None:
        super().__init__(headers={"X-Accel-Buffering": "no"})
        del self.headers["content-length"]
        self._bus, self._queue, self._id, self._after = bus, queue, id, after

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        await send({"type": "http.response.start", "status": 200, "headers": self.raw_headers})
        writing = asyncio.Lock()

        async def write(text: str) -> None:
            async with writing:
                await send({"type": "http.response.body", "body": text.encode(), "more_body": True})

        async def send_events() -> None:
            async with contextlib.aclosing(self._events()) as events:
                async for text in events:
                    await write(text)

        async def keep_alive() -> None:
            while True:
                await write(": keep-alive\n\n")
                await asyncio.sleep(KEEP_ALIVE)

        with contextlib.suppress(OSError):  # How some servers say that the client has left.
            if scope["method"] != "HEAD":
                await while_connected(receive, keep_alive, send_events)
            await send({"type": "http.response.body"})

    async def _changes(self) -> AsyncGenerator[Job | None]:
        keys = [(self._queue.name, self._id)]
        changes = self._bus.watcher.changes(ASYNCIO, keys, math.inf, only_latest=True)
        async with contextlib.aclosing(changes):
            async for _, job in changes:
                yield job

    async def _events(self) -> AsyncGenerator[str]:
        items = follow(ASYNCIO, self._queue, self._changes(), self._after, inspection.json_of)
        try:
            async with contextlib.aclosing(items):
                async for item in items:
                    if not isinstance(item, list):
                        yield _end(item)
                        return
                    yield "".join(_event(f"id: {c.position}", c._asdict()) for c in item)
        except ResultExpired:
            yield _end(None)
        except StoreError:  # With no `end`, a client connects again and misses nothing.
            yield ": the server is out of reach\n\n"


def _end(job: Job | None) -> str:
    state = job.state if job else "gone"
    error = job.last_error if job and state is not State.COMPLETED else None
    result = job and inspection.result_of(job)
    return _event("event: end", {"state": state, "error": error, "result": result})


def _event(field: str, data: Any) -> str:
    # JSON in ASCII has no line break of any kind, so no text in it can begin another field.
    return f"{field}\ndata: {json.dumps(data)}\n\n"
