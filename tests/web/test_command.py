import contextlib
import os
import re
import signal
import socket
import subprocess
import sys
from pathlib import Path

import httpx2
from click.testing import CliRunner

from echomq.cli import main
from echomq.web import Site
from tests.web.client import SECRET

WORDCOUNT = Path(__file__).parents[2] / "examples" / "wordcount.py"


@contextlib.contextmanager
def serving(*arguments, stop, **variables):
    options = {"stdout": subprocess.PIPE, "text": True, "env": {**os.environ, **variables}}
    with subprocess.Popen([sys.executable, *arguments], **options) as process:
        try:
            address = re.search(r"http://127\.0\.0\.1:\d+", process.stdout.readline())[0]
            with httpx2.Client(base_url=address, trust_env=False, timeout=30) as client:
                yield client, process.stdout
            process.send_signal(stop)
            assert process.wait(30) == 0
        finally:
            process.kill()


def test_the_command_serves_the_dashboard_and_the_api_until_sigterm(url, queue):
    command = ["-m", "echomq", "dashboard", "--port", "0", "--url", url]
    with serving(*command, stop=signal.SIGTERM, ECHOMQ_API_TOKEN=SECRET) as (client, _):
        token = {"Authorization": f"Bearer {SECRET}"}
        id = client.post("/api/jobs", json={"task": "add"}, headers=token).json()["id"]
        assert id in client.get("/jobs").text
        rebound = {"Host": "other.example", "Origin": "http://other.example"}
        assert client.post("/pause?queue=default", headers=rebound).status_code == 403
        assert client.get("/", headers={"X-Forwarded-For": "127.0.0.1"}).status_code == 403
    assert queue.claim().id == id


def test_the_demo_keeps_its_dashboard_up_until_ctrl_c(tmp_path):
    (tmp_path / "poem.txt").write_text("so much depends")
    with serving(WORDCOUNT, tmp_path, "--dashboard", stop=signal.SIGINT) as (client, output):
        assert any("seconds" in line for line in output)
        assert "poem.txt" in client.get("/jobs?state=completed").text


def test_behind_a_proxy_links_have_the_root_path(app):
    with Site(app, password=SECRET, root_path="queues/") as site:
        page = httpx2.get(f"{site.url}/jobs", auth=("", SECRET), trust_env=False, timeout=30)
    assert 'href="/queues/jobs?state=dead"' in page.text


def test_a_response_is_not_held_back_for_an_acknowledgement(app):
    with (
        Site(app)._socket as listener,
        socket.create_connection(listener.getsockname()),
        listener.accept()[0] as accepted,
    ):
        assert accepted.getsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY)


def test_a_port_in_use_is_named(url, server):
    result = CliRunner().invoke(main, ["dashboard", "--url", url, "--port", server.port])
    assert result.exit_code
    assert f"port {server.port}: Address already in use" in result.output


def test_without_the_extra_it_says_what_to_install(url, monkeypatch):
    monkeypatch.delitem(sys.modules, "echomq.web")
    monkeypatch.delitem(sys.modules, "echomq.web.dashboard")
    monkeypatch.setitem(sys.modules, "uvicorn", None)
    result = CliRunner().invoke(main, ["dashboard", "--url", url, "--port", "0"])
    assert result.exit_code == 1
    assert 'pip install ".[dashboard]"' in result.output
