from datetime import date
from decimal import Decimal

import pytest
from starlette.routing import Mount, Router

import echomq
from echomq.web import Dashboard, JobsAPI
from tests.inspection.support import bury
from tests.web.client import SECRET, Browser
from tools.proxy import Proxy
from tools.servers import Server


def client_of(site):
    return Browser(site, headers={"Authorization": f"Bearer {SECRET}"})


@pytest.fixture
def api(app):
    @app.task(name="bill", queue="billing")
    def bill(amount: Decimal, day: date):
        return {"due": amount * 2, "weekday": day.isoweekday(), "pad": "x" * 9000}

    return client_of(Router([Mount("/v1", JobsAPI(app, token=SECRET, max_body=20_000))]))


BILL = {"task": "bill", "args": ["1.50"], "kwargs": {"day": "2030-01-31"}}


def test_a_task_is_enqueued_run_and_read(api, app):
    response = api.post("/v1/jobs", json=BILL)
    receipt, address = response.json(), response.headers["Location"]
    assert (response.status_code, receipt["queue"]) == (201, "billing")
    assert api.get(address).json()["why"]["code"] == "no-worker"
    echomq.Worker(app).run(burst=True)
    job = api.get(f"/v1/jobs/{receipt['id']}").json()
    assert (job["state"], job["task"], job["error"]) == ("completed", "bill", None)
    assert job["result"] == {"due": "3.00", "weekday": 4, "pad": "x" * 9000}


def test_a_job_takes_tags_and_shows_them(api, app):
    response = api.post("/v1/jobs", json={**BILL, "tags": {"customer": 4711}})
    assert api.get(response.headers["Location"]).json()["tags"] == {"customer": "4711"}
    assert [job.id for job in app.find(tags={"customer": "4711"})] == [response.json()["id"]]
    for tags in (["customer"], {"customer": {}}, "customer"):
        assert api.post("/v1/jobs", json={**BILL, "tags": tags}).status_code == 400


def test_a_repeat_with_a_unique_key_gives_the_first_job(api):
    first, second = (api.post("/v1/jobs", json={**BILL, "unique": "k", "delay": 9}) for _ in "12")
    assert second.status_code == 200
    assert second.json() == {**first.json(), "admission": "duplicate"}
    assert api.get(second.headers["Location"]).json()["state"] == "scheduled"


def test_given_only_a_bus_it_takes_any_task_and_reads_any_job(app, queue):
    api = client_of(JobsAPI(app.bus, token=SECRET))
    [dead] = bury(queue, "boom")
    assert api.get(f"/jobs/{dead}").json()["error"] == "boom"
    id = api.post("/jobs", json={"task": "anything"}).json()["id"]
    queue.complete(id, queue.claim().attempts, b"\xc1")
    assert api.get(f"/jobs/{id}").json()["result"] == "wQ=="


def test_only_the_token_opens_the_api_and_it_opens_nothing_else(app):
    browser = Browser(Dashboard(app, password="the-password", token=SECRET))
    wrong = [{}, {"auth": ("", "the-password")}, {"headers": {"Authorization": "Bearer other"}}]
    for credentials in wrong:
        response = browser.post("/api/jobs", json=BILL, **credentials)
        assert (response.status_code, response.json()["error"]["code"]) == (401, "unauthorized")
        assert browser.get("/api/jobs/JOB0NbAb1xcFCy", **credentials).status_code == 401
    assert client_of(browser.app).get("/").status_code == 401


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ({"content": b""}, "not JSON"),
        ({"content": b"\xff\xfe\xfd"}, "not JSON"),
        ({"content": b"[" * 19_000}, "nests too deeply"),
        ({"content": b'{"task": "bill", "args": [NaN]}'}, "not plain JSON"),
        ({"content": b'{"task": "\\ud800"}'}, "not valid Unicode"),
        ({"json": ["bill"]}, "must be a JSON object"),
        ({"json": {"task": 7}}, "must be a string"),
        ({"json": {"task": "bil"}}, "did you mean bill?"),
        ({"json": {**BILL, "args": "1"}}, "args must be a JSON array"),
        ({"json": {**BILL, "args": ["many"]}}, "argument 'amount'"),
        ({"json": {**BILL, "dealy": 1}}, "'dealy' is not an option"),
        ({"json": {**BILL, "delay": "soon"}}, "delay must be seconds"),
        ({"json": {**BILL, "queue": "a b"}}, "a queue's name"),
    ],
)
def test_a_bad_body_is_explained_and_writes_nothing(api, app, body, message):
    response = api.post("/v1/jobs", **body)
    assert (response.status_code, response.json()["error"]["code"]) == (400, "invalid")
    assert message in response.json()["error"]["message"]
    assert app.bus.queue_names() == []


def test_a_body_past_the_limit_is_refused_though_it_gives_no_length(api):
    response = api.post("/v1/jobs", content=iter([b" " * 10_001] * 2))
    assert response.status_code == 413
    assert "20,000 bytes" in response.json()["error"]["message"]


@pytest.mark.parametrize(
    ("path", "code"),
    [
        ("/jobs/JOB0NbAb1xcFCy", "not_found"),
        ("/jobs/7", "invalid"),
        ("/jobs", "wrong_method"),
        ("/other", "not_found"),
    ],
)
def test_every_error_is_json(api, path, code):
    assert api.get(f"/v1{path}").json()["error"]["code"] == code


def test_while_the_server_is_down_it_says_that_nothing_was_written():
    with Server() as server, echomq.connect(server.url, timeout=0.05) as bus:
        server.kill()
        response = client_of(JobsAPI(bus, token=SECRET)).post("/jobs", json=BILL)
    assert (response.status_code, response.json()["error"]["code"]) == (503, "not_written")


def test_when_the_reply_is_lost_it_does_not_say_that_nothing_was_written(server, prefix):
    with (
        Proxy(server) as proxy,
        echomq.connect(proxy.url, prefix=prefix, timeout=1) as bus,
        client_of(JobsAPI(bus, token=SECRET)) as api,
    ):
        api.post("/jobs", json={"task": "first"})
        proxy.refuse()
        proxy.drop_reply(b"second")
        response = api.post("/jobs", json={"task": "second"})
    assert (response.status_code, response.json()["error"]["code"]) == (504, "outcome_unknown")
    with echomq.connect(server.url, prefix=prefix) as bus:
        assert bus.queue().counts().pending == 2


def test_a_full_group_gets_429_and_holds_back_only_its_own_jobs(api, app):
    app.queue("billing").limit_groups(max_pending=1)
    first, other = {**BILL, "group": "a"}, {**BILL, "group": "b"}
    batch = api.post("/v1/jobs/batch", json={"jobs": [first, first, other, first]})
    fates = [job["admission"] for job in batch.json()["jobs"]]
    assert fates == ["enqueued", "not_written", "enqueued", "not_written"]
    for response in (batch, api.post("/v1/jobs", json=first)):
        assert (response.status_code, response.headers["Retry-After"]) == (429, "1")
        error = response.json()["error"]
        assert (error["code"], error["group"], error["cap"]) == ("queue_full", "a", 1)
