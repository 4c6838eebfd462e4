"""A small web app, as WSGI and ASGI. Each request enqueues a job and waits for its result."""

import json
import os
import sys
import time

import echomq

jobs = echomq.App()
served = set()


@jobs.task(name="echo")
def echo(word):
    return word


def report(handle, result):
    return json.dumps({"id": handle.id, "result": result, "pid": os.getpid()}).encode()


def wsgi(environ, start_response):
    if os.getpid() not in served:  # A process's first requests begin to wait at the same moment.
        time.sleep(0.2 - time.time() % 0.2)
        first.result(timeout=20)
        served.add(os.getpid())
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
# uWSGI's children hang if another thread has the GIL when it forks.
assert "uwsgi" not in sys.modules or len(sys._current_frames()) == 1
