import asyncio
import logging
import threading

from playwright.sync_api import expect

import echomq
from tests.browser.support import next_update
from tests.inspection.support import complete_next, kill_next
from tests.support import working
from tools.waiting import wait_until


def test_a_watched_job_that_is_not_kept_is_said_to_have_ended(page, app):
    queue = app.queue()
    page.goto(f"/jobs/{queue.enqueue(b'x', keep=0).id}")
    complete_next(queue)
    next_update(page)
    expect(page.get_by_role("heading", level=1)).to_have_text("This job has ended, and is not kept")


def test_cancel_that_is_confirmed_after_the_job_died_changes_nothing(page, app):
    queue = app.queue()
    id = queue.enqueue(b"x").id
    page.goto(f"/jobs/{id}")
    page.get_by_role("button", name="Cancel job").click()
    kill_next(queue, "boom")
    page.get_by_role("dialog").get_by_role("button", name="Cancel job").click()
    expect(page.get_by_role("status")).to_contain_text("has died meanwhile")
    expect(page.get_by_role("button", name="Replay")).to_be_visible()


def test_a_signal_with_bad_json_is_kept_to_be_mended(page, jobs):
    page.goto(f"/jobs/{jobs.refund.id}")
    value = page.get_by_label("Value of approval")
    value.fill("yes")
    value.press("Enter")
    expect(page.locator("#notice")).to_contain_text("The value is not JSON")
    expect(value).to_have_value("yes")
    value.fill('"yes"')
    value.press("Enter")
    expect(page.locator("#notice")).to_contain_text("has the signal 'approval'")
    expect(value).to_have_count(0)


def test_the_stream_and_the_log_follow_the_job(page, app):
    own, go_on = echomq.App(app.bus), threading.Event()

    @own.task(name="talk", logs=True)
    async def talk():
        for part in ("first", "second"):
            for n in range(100):
                await echomq.current().aemit(f"{part} {n}\n")
            logging.getLogger("shop").warning("sent the %s", part)
            await asyncio.to_thread(go_on.wait, 30)

    handle = talk.enqueue()
    with working(own):
        wait_until(handle.logs, "the first record")
        page.goto(f"/jobs/{handle.id}")
        go_on.set()
        handle.result(30)
    next_update(page)
    chunks = page.get_by_role("group", name="Chunks")
    expect(chunks).to_contain_text("second 99")
    expect(page.get_by_role("region", name="Log")).to_contain_text("sent the second")
    frame, text = chunks.bounding_box(), chunks.locator("pre").bounding_box()
    assert text["y"] < frame["y"]
    assert text["y"] + text["height"] <= frame["y"] + frame["height"]
