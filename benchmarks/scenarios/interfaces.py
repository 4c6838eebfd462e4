"""The command line's import, small and ten times larger, and the HTTP API."""

import json
import re
import secrets
import subprocess
import sys
from collections.abc import Callable, Iterator
from functools import partial

import httpx2

import echomq
from benchmarks.child.settings import PAYLOAD
from benchmarks.figures import Figure
from benchmarks.scenarios import scenario
from benchmarks.scenarios.support import expect, timed
from tools.servers import Server
from tools.waiting import wait_until

_ECHOMQ = [sys.executable, "-m", "echomq"]
_POSTS = 1000
_BATCHES, _BATCH = 100, 1000


@scenario
def http_api(server: Server) -> Iterator[Figure]:
    token = secrets.token_hex(12)
    serve = [*_ECHOMQ, "dashboard", "--port", "0", "--url", server.url, "--token", token]
    with subprocess.Popen(serve, stdout=subprocess.PIPE, text=True) as site:
        try:
            assert site.stdout
            [address, *_] = re.findall(r"http://127\.0\.0\.1:\d+", site.stdout.readline())
            with httpx2.Client(base_url=address, trust_env=False) as client:
                client.headers["Authorization"] = f"Bearer {token}"
                job = {"task": "job", "args": [PAYLOAD]}
                post = partial(client.post, "/api/jobs", json=job)
                wait_until(partial(_answers, post), "the dashboard to listen")
                seconds = timed(lambda: [post().raise_for_status() for _ in range(_POSTS)])
                yield Figure("one caller in turn", _POSTS / seconds, "jobs/s")
                yield from _batches(server, client, job)
        finally:
            site.terminate()


def _answers(post: Callable[[], object]) -> bool:
    try:
        post()
    except httpx2.ConnectError:
        return False
    return True


def _batches(server: Server, client: httpx2.Client, job: object) -> Iterator[Figure]:
    post = partial(client.post, "/api/jobs/batch", json={"jobs": [job] * _BATCH})
    if post().status_code in (404, 405):
        return  # Release 0.1.0 takes no batches, and so has no figure.
    server.call("FLUSHALL", "SYNC")
    seconds = timed(lambda: [post().raise_for_status() for _ in range(_BATCHES)])
    with echomq.connect(server.url) as bus:
        expect("the count of posted jobs", bus.queue().counts().pending, _BATCHES * _BATCH)
    yield Figure(f"batches of {_BATCH:,} in turn", _BATCHES * _BATCH / seconds, "jobs/s")


@scenario
def import_file(server: Server) -> Iterator[Figure]:
    for lines in (20_000, 200_000):
        yield from _import(server, lines)


def _import(server: Server, lines: int) -> Iterator[Figure]:
    server.call("FLUSHALL", "SYNC")
    command = [*_ECHOMQ, "enqueue", "job", "--file", "-", "--url", server.url]
    text = (json.dumps([PAYLOAD]) + "\n") * lines
    seconds = timed(partial(subprocess.run, input=text, text=True, capture_output=True), command)
    with echomq.connect(server.url) as bus:
        expect("the count of imported jobs", bus.queue().counts().pending, lines)
    yield Figure(f"import of {lines:,} lines, with start-up", lines / seconds, "jobs/s")
