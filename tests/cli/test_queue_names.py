"""A name with a slash, or in another script, works wherever a queue's name goes."""

import html
import re

import pytest
from prometheus_client import CollectorRegistry, generate_latest
from starlette.testclient import TestClient

from echomq import Worker
from echomq.prometheus import QueueCollector
from echomq.web import Dashboard


@pytest.mark.parametrize("name", ["mail/eu", "ops@eu+v=2", "voilà/डाक"])
def test_a_name_goes_through_links_commands_pages_and_metrics(app, cli, name):
    add = app.task(lambda a, b: a + b, name="add", queue=name, retries=0)
    elsewhere = add.using(queue="default").prepare(add.prepare(1, 2).output, 3)
    last, dead = add.enqueue(elsewhere.output, 4), add.enqueue(1, None)
    Worker(app, [name, "default"]).run(burst=True)
    assert app.handle(last.id).result(0) == 10

    assert dead.id in cli("jobs --state dead --queue", name).stdout
    cli("pause", name)
    assert f"echomq resume {name}" in cli("doctor").stdout

    (registry := CollectorRegistry()).register(QueueCollector(app.bus))
    assert f'queue="{name}"' in generate_latest(registry).decode()

    client = TestClient(Dashboard(app, authorize=lambda request: True))
    links = {
        html.unescape(each)
        for each in re.findall('href="(/[^"]*queue=[^"]*)"', client.get("/").text)
    }
    pages = [client.get(link) for link in links]
    assert {page.status_code for page in pages} == {200}
    assert any(dead.id in page.text for page in pages)
