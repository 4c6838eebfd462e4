"""The example shops, each with a real web server and worker. .ci/run names this file."""

import contextlib
import shutil
import subprocess
import sys
from pathlib import Path
from urllib.parse import urlsplit

import httpx2
import pytest

from echomq import connect
from tools.endpoint import HOST, free_port
from tools.process import Child
from tools.servers import Server
from tools.topologies import SYNCED
from tools.waiting import wait_until

EXAMPLES = Path(__file__).parents[2] / "examples"


class FastAPIShop:
    body = "json"
    worker = "-m", "echomq", "worker", "fastapi_shop:jobs"

    def __init__(self, folder, database_url, monkeypatch):
        shutil.copy(EXAMPLES / "fastapi_shop.py", folder)
        if database_url:
            monkeypatch.setenv("DATABASE_URL", database_url.replace(":", "+asyncpg:", 1))

    def web(self, port):
        return "-m", "uvicorn", "fastapi_shop:api", f"--host={HOST}", f"--port={port}"


class DjangoShop:
    body = "data"
    worker = "manage.py", "echomq_worker"

    def __init__(self, folder, database_url, monkeypatch):
        fresh = shutil.ignore_patterns("shop.sqlite3*")
        shutil.copytree(EXAMPLES / "django_shop", folder, ignore=fresh, dirs_exist_ok=True)
        if database_url:
            url = urlsplit(database_url)
            parts = {"HOST": HOST, "PORT": url.port, "USER": url.username, "DATABASE": url.path[1:]}
            for name, value in parts.items():
                monkeypatch.setenv(f"PG{name}", str(value))
        for command in (["migrate"], ["makemigrations", "--check"]):
            subprocess.run([sys.executable, "manage.py", *command], cwd=folder, check=True)

    def web(self, port):
        return "manage.py", "runserver", "--noreload", f"{HOST}:{port}"


@pytest.fixture
def valkey(monkeypatch):
    with Server(*SYNCED) as server:
        monkeypatch.setenv("ECHOMQ_URL", server.url)
        yield server


@pytest.fixture
def start(tmp_path):
    with contextlib.ExitStack() as stack:
        stack.callback(lambda: print((tmp_path / "log").read_text()))

        def start(arguments):
            child = Child([sys.executable, "-u", *arguments], tmp_path / "log", cwd=tmp_path)
            stack.callback(child.kill)
            return child

        yield start


@pytest.mark.parametrize("database", ["sqlite", "postgresql"])
@pytest.mark.parametrize("kind", [FastAPIShop, DjangoShop])
def test_an_order_and_its_job_commit_together(
    kind, database, valkey, start, request, tmp_path, monkeypatch
):
    for name in ("DATABASE_URL", "PGDATABASE"):
        monkeypatch.delenv(name, raising=False)
    url = request.getfixturevalue("database_url") if database == "postgresql" else None
    shop, port = kind(tmp_path, url, monkeypatch), free_port()

    def show(id):
        with contextlib.suppress(httpx2.TransportError):
            return httpx2.get(f"http://{HOST}:{port}/orders/{id}", trust_env=False)

    def order(quantity):
        basket = {shop.body: {"product": "tea", "quantity": quantity}}
        return httpx2.post(f"http://{HOST}:{port}/orders", trust_env=False, **basket)

    def start_web():
        web = start(shop.web(port))
        wait_until(lambda: show(0) is not None, "the shop to open")
        return web

    web, worker = start_web(), start(shop.worker)
    first = order(2).json()
    wait_until(lambda: show(first["id"]).json()["confirmed"], "the first order's job")
    assert [order(quantity).status_code for quantity in (9, 0)] == [409, 422]

    # The shop takes an order while Valkey is down, and crashes before it is back.
    assert worker.alive()
    worker.stop()
    valkey.kill()
    second = order(8).json()
    web.kill()
    valkey.start()
    start(shop.worker)

    with connect(valkey.url) as bus:
        queue = bus.queue("default")
        wait_until(lambda: queue.counts().completed == 2, "the second order's job")
        assert {job.id for job in queue.jobs("completed")} == {first["job"], second["job"]}
        counts = queue.counts()
        assert (counts.pending, counts.active, counts.scheduled, counts.dead) == (0, 0, 0, 0)
    assert (tmp_path / "log").read_text().count("Thank you for order") == 2
    assert (tmp_path / "shop.sqlite3").exists() == (database == "sqlite")
