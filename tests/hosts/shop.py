"""A small web app, as WSGI and ASGI. Each request enqueues a job and waits for its result."""

import json
import os

import echomq

jobs = echomq.App()


@jobs.task(name="echo")
def echo(word):
    return word


def report(handle, result):
    return json.dumps({"id": handle.id, "result": result, "pid": os.getpid()}).encode()


def wsgi(environ, start_response):
    first.result(timeout=20)  # So that a new process's first requests all begin to wait at once.
    handle = echo.enqueue(environ["QUERY_STRING"])
    body = report(handle, handle.result(timeout=20))
    start_response("200 OK", [("Content-Length", str(len(body)))])
    return [body]


async def asgi(scope, receive, send):
    handle = await echo.aenqueue(scope["query_string"].decode())
    body = report(handle, await handle.aresult(timeout=20))
    await send({"type": "http.response.start", "status": 200})
    await send({"type": "http.response.body", "body": body})


# The host forks, or patches threads, after this has made connections, locks and a thread.
jobs.queue().limit(concurrency=100)
first = echo.enqueue("at import")
assert first.result(timeout=20) == "at import"
