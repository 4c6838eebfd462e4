import contextlib
import os
import secrets
import signal
import threading

import pytest

from echomq import App, Worker
from echomq.testing import FakeClock
from tests.support import on_a_thread
from tools.postgres import Postgres
from tools.proxy import Proxy
from tools.servers import Server, any_server
from tools.topologies import Cluster, SentinelSet

pytest_plugins = ["tests.hangs"]
TOPOLOGIES = {"cluster": Cluster, "sentinel": SentinelSet}

# A shell's background job ignores Ctrl-C, and the programs that tests start would inherit that.
if signal.getsignal(signal.SIGINT) is signal.SIG_IGN:
    signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.fixture(scope="session")
def server():
    """The shared throwaway server."""
    with any_server() as server:
        yield server


@pytest.fixture(scope="session")
def deployment(request):
    """The shared server, or the topology that ECHOMQ_TEST_TOPOLOGY names."""
    name = os.environ.get("ECHOMQ_TEST_TOPOLOGY")
    if not name:
        yield request.getfixturevalue("server")
        return
    if name not in TOPOLOGIES:
        pytest.exit(f"ECHOMQ_TEST_TOPOLOGY must be {' or '.join(TOPOLOGIES)}, not {name!r}")
    with TOPOLOGIES[name]() as topology:
        yield topology


@pytest.fixture
def prefix():
    return f"t{secrets.token_hex(6)}"


@pytest.fixture
def url(request, prefix):
    """The shared server, under a prefix that no other test uses."""
    # Some modules have a `server` of their own, which the session's `deployment` cannot use.
    source = "deployment" if os.environ.get("ECHOMQ_TEST_TOPOLOGY") else "server"
    return f"{request.getfixturevalue(source).url}?prefix={prefix}"


@pytest.fixture
def own_server():
    """For a test that stops, flushes or counts what a whole server does."""
    with Server() as server:
        yield server


@pytest.fixture
def proxy(server):
    with Proxy(server) as proxy:
        yield proxy


@pytest.fixture(scope="session")
def postgres():
    """The shared throwaway PostgreSQL."""
    with Postgres() as postgres:
        yield postgres


@pytest.fixture
def database_url(postgres):
    """An empty database that no other test uses."""
    return postgres.create_database()


@pytest.fixture
def clock():
    return FakeClock()


@pytest.fixture
def app(url):
    with App(url) as app:
        yield app


@pytest.fixture
def queue(app):
    return app.queue()


@pytest.fixture
def echo(app):
    return app.task(lambda *args, **kwargs: args, name="shop.echo")


@pytest.fixture
def gate():
    """An event for handlers to wait on. It opens when the test ends, so that no thread is left."""
    event = threading.Event()
    yield event
    event.set()


@pytest.fixture
def work(app):
    """`work(**options)` runs a worker of `app` on a thread, until the test ends."""
    with contextlib.ExitStack() as stack:

        def start(*queues, **options):
            worker = Worker(app, queues, **options)
            stack.enter_context(on_a_thread(worker))
            return worker

        yield start


@pytest.fixture
def drain(app):
    """`drain(**options)` runs what is due on `app`."""
    return lambda *queues, **options: Worker(app, queues, **options).run(burst=True)
