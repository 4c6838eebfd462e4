"""The client under real web servers and green threads. `make test-hosts` installs them."""

import contextlib
import json
import os
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from urllib.request import ProxyHandler, build_opener

import pytest

from tests.wire.programs import run_python
from tools.waiting import wait_until

UWSGI = "uwsgi --http-socket fd://{fd} --module shop:wsgi --master --die-on-term --need-app"
UWSGI += " --home {venv} --processes 4"
GUNICORN = "gunicorn shop:wsgi --bind fd://{fd} --preload --workers 4 --graceful-timeout 1"
HOSTS = {
    "uwsgi-prefork": UWSGI,
    "uwsgi-threads": f"{UWSGI} --threads 4",
    "gunicorn-sync": GUNICORN,
    "gunicorn-gthread": f"{GUNICORN} -k gthread --threads 4",
    "gunicorn-gevent": f"{GUNICORN} -k gevent",
    "uvicorn": "uvicorn shop:asgi --fd {fd} --workers 3 --lifespan off",
}


@pytest.fixture(autouse=True)
def worker(app, work):
    app.task(lambda word: word, name="echo")
    work()


@contextlib.contextmanager
def serving(host, url, home):
    """Gives the port of a host, which is handed a socket that is already listening."""
    with socket.create_server(("127.0.0.1", 0), backlog=128) as listener:
        fd = listener.fileno()
        program, *arguments = HOSTS[host].format(fd=fd, venv=sys.prefix).split()
        process = subprocess.Popen(
            [Path(sys.executable).with_name(program), *arguments],
            cwd=Path(__file__).parent,
            env={**os.environ, "ECHOMQ_URL": url, "HOME": str(home)},
            stdin=subprocess.DEVNULL,
            pass_fds=[fd],
        )
        try:
            yield listener.getsockname()[1]
        finally:
            process.terminate()
            process.wait(70)


@pytest.mark.parametrize("host", HOSTS)
def test_acknowledged_jobs_are_the_stored_ones_and_each_request_gets_its_own_result(
    host, url, app, tmp_path
):
    answers = {}

    def get(word):
        with build_opener(ProxyHandler({})).open(f"http://127.0.0.1:{port}/?{word}", None, 25) as r:
            answers[word] = json.load(r)

    def several_processes_have_served():
        list(pool.map(get, [f"order-{len(answers) + n}" for n in range(200)]))
        return len({answer["pid"] for answer in answers.values()}) > 1

    with serving(host, url, tmp_path) as port, ThreadPoolExecutor(16) as pool:
        wait_until(several_processes_have_served, "a second process to serve a request")
    assert [answer["result"] for answer in answers.values()] == list(answers)
    queue = app.queue()
    stored = queue.jobs("completed", limit=100_000)
    assert sum(queue.counts()) == len(stored)
    acknowledged = sorted(answer["id"] for answer in answers.values())
    assert sorted(job.id for job in stored if b"at import" not in job.payload) == acknowledged


PRELUDE = """
    import warnings
    warnings.simplefilter("ignore")
    import echomq
    app = echomq.App()
    echo = app.task(lambda word: word, name="echo")
    def call(word):
        return echo.enqueue(word).result(timeout=20)
    assert call("before") == "before"
"""
PATCHES = {
    "gevent": "from gevent import monkey, pool; monkey.patch_all(); pool = pool.Pool()",
    "eventlet": "import eventlet; eventlet.monkey_patch(); pool = eventlet.GreenPool()",
}


@pytest.mark.parametrize("library", PATCHES)
def test_threads_may_be_patched_after_use_with_no_fork(url, library):
    code = f"""{PRELUDE}
    {PATCHES[library]}
    assert list(pool.imap(call, range(100))) == list(range(100))
    app.close()
    """
    run_python(code, url)


@pytest.mark.parametrize("error", ["None", "TimeoutError('too slow')"])
def test_a_greenlet_that_times_out_in_mid_call_takes_no_other_with_it(proxy, prefix, queue, error):
    code = f"""{PRELUDE}
    {PATCHES["gevent"]}
    import gevent
    def hasty(n):
        try:
            with gevent.Timeout(0.001 + n % 10 * 0.004, {error}):
                while True:
                    app.queue("hasty").enqueue(b"hasty")
        except (gevent.Timeout, TimeoutError) as error:
            assert not isinstance(error, echomq.EchoMQError)
    def patient(n):
        return [app.queue("hasty").enqueue(b"patient").id for _ in range(3)]
    ids = []
    for _ in range(10):
        greenlets = [gevent.spawn(job, n) for n in range(10) for job in (hasty, patient)]
        ids += [id for greenlet in greenlets for id in greenlet.get(timeout=20) or ()]
    stored = app.queue("hasty").jobs("pending", limit=10_000)
    assert sorted(ids) == sorted(job.id for job in stored if job.payload == b"patient")
    """
    proxy.delay = 0.01
    run_python(code, f"{proxy.url}?prefix={prefix}")
