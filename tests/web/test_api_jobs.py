"""The HTTP API's batches, cancelling, signals and waits."""

import asyncio
from concurrent.futures import ThreadPoolExecutor
from datetime import date

import anyio.to_thread
import httpx2
import pytest

import echomq
from echomq.web import JobsAPI
from tests.support import PATIENCE
from tests.web.client import SECRET
from tests.web.test_api import client_of
from tools.proxy import Proxy
from tools.servers import Server

ADD = {"task": "add", "args": [1, 2]}


@pytest.fixture
def add(app):
    @app.task(name="add")
    def add(a: int, b: int):
        return a + b

    return add


@pytest.fixture
def api(app, add):
    return client_of(JobsAPI(app, token=SECRET))


def test_a_batch_is_answered_in_its_order(api, app, drain):
    jobs = [{**ADD, "args": [n, n], "queue": f"q{n % 2}"} for n in range(5)]
    response = api.post("/jobs/batch", json={"jobs": jobs + [{**ADD, "unique": "k"}] * 2})
    *answers, first, second = response.json()["jobs"]
    assert (response.status_code, second) == (200, {**first, "admission": "duplicate"})
    drain("q0", "q1")
    assert [app.handle(a["id"], a["queue"]).result(0) for a in answers] == [0, 2, 4, 6, 8]
    assert api.post("/jobs/batch", json={"jobs": []}).json() == {"jobs": []}


@pytest.mark.parametrize(
    ("body", "status", "message"),
    [
        ([ADD], 400, "the body must be"),
        ({"jobs": [ADD], "queue": "q"}, 400, "the body must be"),
        ({"jobs": [ADD, 7]}, 400, "jobs[1]: a job must be a JSON object"),
        ({"jobs": [ADD, ADD, {**ADD, "args": [1, "x"]}]}, 400, "jobs[2]: add: argument 'b'"),
        ({"jobs": [ADD, {**ADD, "args": [1]}]}, 400, "jobs[1]: add: missing"),
        ({"jobs": [{**ADD, "cost": 1}, {**ADD, "cost": True}]}, 400, "jobs[1]: cost must be"),
        ({"jobs": [ADD, {**ADD, "group": "g" * 300}]}, 413, "jobs[1]: group is longer"),
        ({"jobs": [ADD] * 10_001}, 413, "limit of 10,000"),
    ],
)
def test_a_bad_batch_writes_nothing(api, app, body, status, message):
    response = api.post("/jobs/batch", json=body)
    assert response.status_code == status
    assert message in response.json()["error"]["message"]
    assert app.bus.queue_names() == []


def test_each_job_has_its_fate_when_the_server_fails_midway(server, prefix):
    jobs = [{"task": task, "queue": task[0]} for task in ("c-unsent", "a-written", "b-in-doubt")]
    with Proxy(server) as proxy, echomq.connect(proxy.url, prefix=prefix, timeout=1) as bus:
        api = client_of(JobsAPI(bus, token=SECRET))
        api.post("/jobs/batch", json={"jobs": [{"task": "first", "queue": q} for q in "abc"]})
        proxy.refuse()
        proxy.drop_reply(b"b-in-doubt")
        response = api.post("/jobs/batch", json={"jobs": jobs})
    assert (response.status_code, response.json()["error"]["code"]) == (502, "partly_written")
    fates = [(job["admission"], bool(job["id"])) for job in response.json()["jobs"]]
    assert fates == [("not_written", False), ("enqueued", True), ("unknown", False)]
    with echomq.connect(server.url, prefix=prefix) as bus:
        assert [bus.queue(name).counts().pending for name in "abc"] == [2, 2, 1]


def test_a_batch_that_reached_no_server_is_safe_to_send_again():
    with Server() as server, echomq.connect(server.url, timeout=0.05) as bus:
        server.kill()
        response = client_of(JobsAPI(bus, token=SECRET)).post("/jobs/batch", json={"jobs": [ADD]})
    assert (response.status_code, response.json()["jobs"][0]["admission"]) == (503, "not_written")


def test_a_remote_task_is_checked_by_its_stub(api, app):
    @app.remote("gpu.report", queue="gpu")
    def report(day: date): ...

    assert api.post("/jobs", json={"task": "gpu.report", "args": ["soon"]}).status_code == 400
    assert "did you mean gpu.report?" in api.post("/jobs", json={"task": "report"}).text
    receipt = api.post("/jobs", json={"task": "gpu.report", "args": ["2030-01-31"]}).json()
    assert receipt["queue"] == "gpu"


def test_a_job_is_cancelled_once(api, add):
    handle = add.enqueue(1, 2)
    first, second = (api.post(f"/jobs/{handle.id}/cancel") for _ in "12")
    assert first.json()["message"] == f"{handle.id} is cancelled"
    assert handle.status().state == "cancelled"
    assert (second.status_code, second.json()["error"]["code"]) == (409, "conflict")
    assert api.post("/jobs/JOB0NbAb1xcFCy/cancel").status_code == 404


def test_a_job_gets_its_signal(api, app, drain):
    @app.task
    def approve():
        return echomq.current().wait_for("approval")

    handle = approve.enqueue()
    drain()
    path = f"/jobs/{handle.id}/signal"
    for body in ([], {"value": 1}, {"name": 1}, {"name": "approval", "vaule": 1}):
        assert api.post(path, json=body).status_code == 400
    sent = [api.post(path, json={"name": "approval", "value": {"by": n}}) for n in (1, 2)]
    assert [response.status_code for response in sent] == [200, 409]
    drain()
    assert handle.result(0) == {"by": 1}


def test_read_only_refuses_every_change(app, add):
    api, id = client_of(JobsAPI(app, token=SECRET, read_only=True)), add.enqueue(1, 2).id
    bodies = {"batch": {"jobs": [ADD]}, f"{id}/cancel": None, f"{id}/signal": {"name": "go"}}
    for path, body in bodies.items():
        assert api.post(f"/jobs/{path}", json=body).json()["error"]["code"] == "read_only"
    assert api.get(f"/jobs/{id}?wait=0.01").json()["state"] == "pending"
    for wait in ("61", "-1", "nan", "soon", ""):
        assert "wait must be" in api.get(f"/jobs/{id}?wait={wait}").text


async def waiters(app, count):
    async with asyncio.timeout(PATIENCE):
        while len(app.bus.watcher._waiters.get().by_key) != count:
            await asyncio.sleep(0.005)


def test_waits_hold_no_thread_and_end_with_their_jobs(app, add):
    handles = app.enqueue_many(add.prepare(n, n) for n in range(20))

    async def main():
        anyio.to_thread.current_default_thread_limiter().total_tokens = 1
        transport = httpx2.ASGITransport(JobsAPI(app, token=SECRET))
        options = {"base_url": "http://localhost", "headers": {"Authorization": f"Bearer {SECRET}"}}
        async with httpx2.AsyncClient(transport=transport, **options) as client:
            waits = asyncio.gather(*(client.get(f"/jobs/{h.id}?wait=60") for h in handles))
            await waiters(app, len(handles))
            await echomq.Worker(app).arun(burst=True)
            return [reply.json()["result"] for reply in await asyncio.wait_for(waits, PATIENCE)]

    assert asyncio.run(main()) == [*range(0, 40, 2)]


def test_a_wait_for_a_job_that_is_not_kept_ends_with_it(api, add, app):
    handle = add.using(keep=0).enqueue(1, 2)
    with ThreadPoolExecutor(1) as pool:
        wait = pool.submit(api.get, f"/jobs/{handle.id}?wait=60")
        asyncio.run(waiters(app, 1))
        echomq.Worker(app).run(burst=True)
        assert wait.result(PATIENCE).status_code == 404


def test_a_wait_ends_when_its_client_leaves(app, add):
    scope = {"type": "http", "method": "GET", "path": f"/jobs/{add.enqueue(1, 2).id}"}
    scope |= {"query_string": b"wait=60", "client": ("127.0.0.1", 1)}
    scope |= {"headers": [(b"authorization", f"Bearer {SECRET}".encode())]}

    async def main():
        messages = asyncio.Queue()
        site = JobsAPI(app, token=SECRET)
        request = asyncio.create_task(site(scope, messages.get, asyncio.Queue().put))
        await waiters(app, 1)
        messages.put_nowait({"type": "http.disconnect"})
        await asyncio.wait_for(request, PATIENCE)
        await waiters(app, 0)

    asyncio.run(main())
