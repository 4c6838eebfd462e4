"""Passwords that change, as IAM and Entra tokens do."""

import asyncio
import itertools
import json
import logging
import os
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
from redis.credentials import CredentialProvider

import echomq
from echomq import inspection
from echomq.backends.valkey import credentials
from echomq.worker import heartbeat
from tests.support import PATIENCE, both_styles, claims_of, connected, working
from tests.topologies.hosts import at_once, refusal
from tests.wire.test_connecting import told
from tools.proxy import Proxy
from tools.topologies import Cluster, SentinelSet
from tools.waiting import wait_until
from tools.workers import WorkerProcess

SECRET = "hunter2"
_numbers = itertools.count()


class Tokens(CredentialProvider):
    """It issues the tokens too: `rotate` ends the last one, and its connections."""

    def __init__(self, *servers):
        self.servers, self.asked, self.fault = servers, 0, None
        self.rotate()

    def rotate(self):
        self.token = f"{SECRET}-{next(_numbers)}-" + "x" * 200
        for server in self.servers:
            grants = "on", "resetpass", f">{self.token}", "~*", "&*", "+@all"
            server.call("ACL", "SETUSER", "app", *grants)
            server.call("CLIENT", "KILL", "USER", "app")

    def get_credentials(self):
        self.asked += 1
        return self.fault() if self.fault else ("app", self.token)


class AsyncTokens(Tokens):
    get_credentials = CredentialProvider.get_credentials

    async def get_credentials_async(self):
        self.asked += 1
        return await asyncio.to_thread(self.fault) if self.fault else ("app", self.token)


@pytest.fixture(autouse=True)
def quick_retries(monkeypatch):
    monkeypatch.setattr(credentials, "_RETRY_AFTER", 0.05)


@pytest.fixture
def guarded(own_server):
    own_server.call("CONFIG", "SET", "requirepass", "admin")
    own_server.password = "admin"
    return own_server


@pytest.fixture
def url(guarded):
    return f"valkey://{guarded.address}"


@pytest.fixture(params=[Tokens, AsyncTokens])
def tokens(request, guarded):
    return request.param(guarded)


@both_styles
def test_calls_go_on_across_rotations_with_one_question_for_each(url, tokens, style):
    with connected(url, style, credential_provider=tokens) as bus:
        for _ in range(3):
            bus.queue().enqueue(b"job")
            tokens.rotate()
        assert bus.queue().counts().pending == 3
    assert tokens.asked == 4


def test_connections_that_open_together_share_one_answer(url, guarded):
    with echomq.connect(url, credential_provider=(tokens := Tokens(guarded))) as bus:
        at_once("asyncio", 20, None, bus.queue().acounts)
    assert tokens.asked == 1


@both_styles
@pytest.mark.parametrize("payload", [b"short", bytes(100_000)], ids=["short", "long"])
def test_a_server_that_answers_noauth_is_signed_in_to_again(guarded, style, payload):
    def lapse(words):
        if words[0] == b"AUTH":
            proxy.substitute = None
            return words
        return refusal("NOAUTH Authentication required.")

    with (
        Proxy(guarded) as proxy,
        connected(f"valkey://{proxy.address}", style, credential_provider=Tokens(guarded)) as bus,
    ):
        bus.queue().enqueue(b"before")
        proxy.substitute = lapse
        bus.queue().enqueue(payload)
        assert not proxy.substitute
        assert bus.queue().counts().pending == 2


def fail():
    raise RuntimeError(f"could not renew {SECRET}")


@both_styles
@pytest.mark.parametrize("fault", ["raises", "hangs", "gives a string", "gives a wrong token"])
def test_a_faulty_provider_is_named_and_nothing_is_written_until_it_recovers(
    url, tokens, style, fault, gate, caplog
):
    caplog.set_level(logging.DEBUG)
    tokens.fault, cause = {
        "raises": (fail, r"provider raised RuntimeError at .*test_credentials.py:\d+"),
        "hangs": (gate.wait, "provider has not answered"),
        "gives a string": (lambda: SECRET, r"provider gave a str that is not \(password,\)"),
        "gives a wrong token": (lambda: ("app", f"{SECRET}?"), "cannot sign in to .*invalid"),
    }[fault]

    def is_enqueued():
        try:
            return bus.queue().enqueue(b"job")
        except echomq.Unavailable:
            return False

    with connected(url, style, credential_provider=tokens, timeout=0.2) as bus:
        with pytest.raises(echomq.Unavailable, match=cause) as caught:
            bus.queue().enqueue(b"refused")
        assert SECRET not in told(caught.value) + caplog.text + repr(bus.backend.target)
        tokens.fault = None
        wait_until(is_enqueued, "the provider to be asked again")
        assert [job.payload for job in bus.queue().jobs("pending")] == [b"job"]
        gate.set()


def test_a_server_that_repeats_the_start_of_a_token_is_not_quoted(guarded):
    with Proxy(guarded) as proxy:
        proxy.substitute = lambda words: (b"NO" + words[0], *words[1:])
        options = {"credential_provider": Tokens(guarded), "timeout": 0.1}
        with (
            connected(f"valkey://{proxy.address}", **options) as bus,
            pytest.raises(echomq.Unavailable, match="unknown command") as caught,
        ):
            bus.queue().counts()
    assert SECRET not in told(caught.value)


@pytest.mark.parametrize(
    ("source", "error", "cause"),
    [
        (5, echomq.InvalidInput, "get_credentials"),
        (SECRET, echomq.InvalidInput, "import path"),
        ("no.such:provider", echomq.Misconfigured, "no.such:provider raised ModuleNotFoundError"),
        ("os:no_such", echomq.Misconfigured, "AttributeError"),
        ("os.sep", echomq.Misconfigured, "names nothing with get_credentials"),
    ],
)
def test_what_is_not_a_provider_is_refused(server, source, error, cause):
    with pytest.raises(error, match=cause) as caught:
        echomq.connect(server.url, credential_provider=source).queue().counts()
    assert SECRET not in told(caught.value)


def test_a_result_is_pushed_after_a_rotation(url, guarded, monkeypatch):
    monkeypatch.setattr("echomq.queue.watching._RECHECK", 3600)
    tokens = Tokens(guarded)
    with echomq.App(url, credential_provider=tokens) as app, ThreadPoolExecutor(1) as pool:
        result = pool.submit(app.task(lambda: 7, name="task").enqueue().result, PATIENCE)
        for _ in range(2):
            wait_until(lambda: guarded.call("PUBSUB", "CHANNELS"), "a subscription")
            tokens.rotate()
        wait_until(app.bus.backend.is_listening, "a subscription")
        with working(app):
            assert result.result(PATIENCE) == 7


def test_a_worker_that_cannot_sign_in_is_unlisted_and_keeps_its_outcome(
    url, guarded, gate, monkeypatch, caplog
):
    monkeypatch.setattr(heartbeat, "EVERY", 0.1)
    monkeypatch.setattr(heartbeat, "_LISTED_FOR", 500_000)
    tokens, began = Tokens(guarded), threading.Event()
    tokens.fault = fail  # Not even at its start does it give up.
    app = echomq.App(url, credential_provider=tokens)
    task = app.task(lambda: began.set() or gate.wait(), name="task")
    with app, working(app), echomq.connect(guarded.url) as admin:
        wait_until(lambda: "provider raised RuntimeError" in caplog.text, "a warning")
        tokens.fault = None
        handle = task.enqueue()
        assert began.wait(PATIENCE)
        tokens.fault = fail
        tokens.rotate()
        gate.set()
        wait_until(lambda: not inspection.workers(admin), "it to leave the list")
        monkeypatch.undo()  # So short a listing is always late.
        tokens.fault = None
        assert handle.result(PATIENCE) is True
        assert claims_of(handle) == 1
        wait_until(lambda: [w for w in inspection.workers(admin) if not w.problem()], "its health")
    assert SECRET not in caplog.text


def test_each_node_of_a_cluster_is_signed_in_to():
    with Cluster() as cluster:
        tokens = Tokens(*cluster.nodes)
        for node in cluster.nodes:
            node.call("ACL", "SETUSER", "default", "-@scripting", "-cluster|slots")
        with connected(cluster.url, credential_provider=tokens) as bus:
            for name in "abcabc":
                tokens.rotate()
                bus.queue(name).enqueue(b"job")
            assert [bus.queue(name).counts().pending for name in "abc"] == [2, 2, 2]


def test_sentinels_that_ask_for_a_password_are_given_the_providers():
    with SentinelSet(password="admin") as servers:
        tokens = Tokens(servers.primary, *servers.sentinels)
        with connected(servers.url.replace(":admin@", ""), credential_provider=tokens) as bus:
            for _ in range(2):
                bus.queue().enqueue(b"job")
                tokens.rotate()
            assert bus.queue().counts().pending == 2


def test_an_import_path_serves_supervised_workers_their_children_and_the_command_line(
    url, guarded, tmp_path
):
    (tmp_path / "auth.py").write_text(
        "import pathlib\n"
        "class FromFile:\n"
        "    def get_credentials(self): return 'app', pathlib.Path('token').read_text()\n"
    )
    (tmp_path / "shop.py").write_text(
        "import echomq\n"
        "app = echomq.App()\n"
        "@app.task(executor='process')\n"
        "def child(): return echomq.current().step('count', lambda: 7)\n"
    )
    tokens, url = Tokens(guarded), f"{url}?credential_provider=auth:FromFile"

    def rotate():
        tokens.rotate()
        (tmp_path / "token").write_text(tokens.token)

    def cli(*words):
        command = [sys.executable, "-P", "-m", "echomq", *words]  # As the script, with no "." path.
        env = {**os.environ, "ECHOMQ_URL": url}
        return json.loads(subprocess.check_output(command, cwd=tmp_path, env=env, timeout=PATIENCE))

    rotate()
    with WorkerProcess("shop:app", "--processes", 1, url=url, cwd=tmp_path) as worker:
        worker.ready()
        rotate()
        assert cli("enqueue", "shop.child", "--wait") == 7
        assert SECRET not in worker.log()
