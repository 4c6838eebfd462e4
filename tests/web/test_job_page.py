import asyncio
from urllib.parse import parse_qs, urlsplit

import pytest

from echomq import Worker, current
from echomq.web import Dashboard, JobsAPI
from tests.inspection.support import complete_next, kill_next
from tests.web.client import OWN, SECRET, Browser, Page


@pytest.fixture
def queue(app):
    return app.queue()


@pytest.fixture
def echo(app):
    return app.task(lambda *values: None, name="echo")


def test_an_expired_lease_shows_on_the_page_and_in_the_list(browser, queue, clock):
    id = queue.enqueue(b"x").id
    queue.claim(lease=30)
    assert "lease has run out" not in browser.open("/jobs", state="active").text
    clock.advance(31)
    assert "lease has run out" in browser.open("/jobs", state="active").text
    text = browser.open(f"/jobs/{id}").text
    assert "Its lease has run out, and no worker is serving its queue" in text
    assert "unning" not in text


def test_cancel_leaves_a_job_that_died_after_the_page_was_made(browser, queue):
    id = queue.enqueue(b"x").id
    page = browser.open(f"/jobs/{id}")
    kill_next(queue, "boom")
    for label in ("Cancel job", "Remove"):
        after = browser.press(page, f"{label} {id}")
        assert f"Nothing changed: {id} has died meanwhile." in after.text
        assert f"Replay {id}" in after.buttons


def test_a_job_that_is_not_kept_is_said_to_have_ended(browser, queue):
    id = queue.enqueue(b"x", keep=0).id
    complete_next(queue)
    page = browser.open(f"/jobs/{id}")
    assert (page.status, "This job has ended, and is not kept" in page.text) == (404, True)


def test_a_flow_warns_and_links_to_the_cause_in_place_of_replay(app, browser, queue, echo):
    leaf = echo.prepare()
    leaf, root = app.enqueue_many([leaf, echo.using(tags={"customer": "a&b"}).prepare(leaf.output)])
    warnings = browser.open(f"/jobs/{leaf.id}").values("data-confirm")
    assert ["1 job that depends on it will die." in text for text in warnings] == [True, True]
    kill_next(queue, "boom")
    page = browser.open(f"/jobs/{root.id}")
    assert [*page.buttons] == [f"Remove {root.id}"]
    assert f"/jobs/{leaf.id}" in page.values("href")
    [search] = (href for href in page.values("href") if href.startswith("/search"))
    assert parse_qs(urlsplit(search).query) == {"q": ["customer=a&b"]}
    assert f"Replay {root.id}" not in browser.open("/jobs", state="dead").buttons


def test_dependencies_are_paged(browser, echo):
    root = echo.using(after=[echo.prepare(n) for n in range(70)]).enqueue()
    page = browser.open(f"/jobs/{root.id}")
    assert "Depends on 70 jobs 70 pending" in page.text
    assert "26 to 50" in browser.open(page.next).text


def test_each_signal_that_a_job_waits_for_can_be_sent(app, browser):
    @app.task(name="contract")
    async def contract():
        return await asyncio.gather(current().await_for("legal"), current().await_for("finance"))

    handle = contract.enqueue()
    Worker(app).run(burst=True)
    page = browser.open(f"/jobs/{handle.id}")
    finance, legal = (a for a in page.values("action") if "/signal" in a)

    def send(action, value, browser=browser):
        return Page(browser.post(action, data={"value": value}, headers=OWN))

    bad = send(legal, "yes")
    assert (bad.status, "The value is not JSON" in bad.text) == (400, True)
    reader = Browser(Dashboard(app, authorize=lambda request: True, read_only=True))
    assert send(legal, "1", reader).status == 403
    assert "Send a signal" not in reader.open(f"/jobs/{handle.id}").text
    assert "has the signal" in send(legal, '{"ok": true}').text
    assert "Nothing changed" in send(legal, "2").text
    send(finance, "")
    Worker(app).run(burst=True)
    assert handle.result(0) == [{"ok": True}, None]


def test_a_scheduled_job_can_be_run_now(browser, queue):
    id = queue.enqueue(b"x", delay=600).id
    assert "is pending now" in browser.press(browser.open(f"/jobs/{id}"), f"Run now {id}").text
    assert queue.claim().id == id


def test_the_api_gives_the_true_attempts_and_an_expired_lease(app, queue, clock):
    id = queue.enqueue(b"x").id
    queue.release(id, queue.claim().attempts)
    queue.claim(lease=1)
    clock.advance(1)
    api = Browser(JobsAPI(app, token=SECRET * 2), headers={"Authorization": f"Bearer {SECRET * 2}"})
    job = api.get(f"/jobs/{id}").json()
    assert (job["attempts"], job["why"]["code"]) == (1, "lease-expired")
