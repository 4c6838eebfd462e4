"""What every page does: changes without a reload, notices, Live and outages."""

import re

import pytest
from playwright.sync_api import expect

import echomq
from echomq import inspection
from tests.browser.support import next_update, updated
from tests.inspection.support import bury
from tools.servers import Server

RED, GREEN = "rgb(192, 38, 60)", "rgb(11, 116, 80)"
DOT = "getComputedStyle(document.querySelector('#live'), '::before').backgroundColor"


def many_queues(app):
    names = [f"queue-{n:02}" for n in range(30)]
    for name in names:
        app.queue(name).enqueue(b"")


def paused(app):
    return [queue.name for queue in inspection.summaries(app.bus) if queue.limits.paused]


def middle(button):
    button.scroll_into_view_if_needed()
    box = button.bounding_box()
    return box["x"] + box["width"] / 2, box["y"] + box["height"] / 2


@pytest.mark.parametrize("width", [390, 1280])
def test_a_second_click_on_the_same_spot_is_on_the_same_queue(page, app, width):
    many_queues(app)
    page.set_viewport_size({"width": width, "height": 720})
    page.goto("/")
    spot = middle(page.get_by_role("button", name="Pause queue-20"))
    page.mouse.click(*spot)
    expect(page.get_by_role("status")).to_contain_text("Paused the queue queue-20")
    assert paused(app) == ["queue-20"]
    assert middle(page.get_by_role("button", name="Resume queue-20")) == pytest.approx(spot, abs=1)
    page.mouse.click(*spot)
    expect(page.get_by_role("status")).to_contain_text("Resumed the queue queue-20")
    expect(page.get_by_role("status")).to_be_in_viewport()
    assert paused(app) == []


def test_a_slow_double_click_is_one_change(page, app):
    app.queue().enqueue(b"")
    page.goto("/")
    page.mouse.move(*middle(page.get_by_role("button", name="Pause default")))
    page.evaluate("window.submits = 0; addEventListener('submit', () => submits++)")
    for count in (1, 2):
        page.mouse.down(click_count=count)
        page.mouse.up(click_count=count)
        expect(page.get_by_role("button", name="Resume default")).to_be_visible()
    assert (page.evaluate("submits"), paused(app)) == (1, ["default"])


def test_the_next_job_does_not_slide_under_the_pointer(page, app):
    queue = app.queue()
    first = bury(queue, "boom", 3)[1]
    page.goto("/jobs?state=dead")
    spot = middle(page.get_by_role("button", name=f"Replay {first}"))
    page.mouse.click(*spot)
    expect(page.locator("tr.gone")).to_contain_text(first)
    page.mouse.click(*spot)
    page.mouse.move(0, 0)
    updated(page)
    expect(page.locator("tbody tr")).to_have_count(2)
    assert queue.counts().dead == 2


def test_live_stays_off_through_a_change_and_on_the_next_page(page, app):
    app.queue().enqueue(b"")
    page.goto("/")
    live = page.get_by_role("button", name="Live")
    live.click()
    page.get_by_role("button", name="Pause default").click()
    expect(page.get_by_role("button", name="Resume default")).to_be_visible()
    expect(live).to_have_attribute("aria-pressed", "false")
    page.goto("/jobs")
    expect(live).to_be_visible()
    expect(live).to_have_attribute("aria-pressed", "false")


def test_an_outage_is_plain_to_see_on_a_scrolled_page(browser, site, app):
    with (
        Server() as server,
        echomq.connect(server.url, timeout=0.2) as bus,
        browser.new_context(base_url=site.url, timezone_id="Asia/Tokyo") as context,
    ):
        app.use(bus)
        many_queues(app)
        page = context.new_page()
        page.clock.install(time="2030-01-01T10:20:00Z")
        page.goto("/")
        button = page.get_by_role("button", name="Pause queue-29")
        button.scroll_into_view_if_needed()
        assert page.evaluate(DOT) == GREEN
        server.kill()
        next_update(page)
        alert = page.get_by_role("alert")
        expect(alert).to_contain_text(re.compile(r"Cannot reach.* at 10:20:\d\d UTC"))
        expect(alert).to_be_in_viewport(ratio=1)
        assert page.evaluate(DOT) == RED
        button.click()
        expect(page.get_by_role("status")).to_contain_text("Cannot reach")
        server.start()
        updated(page)
        expect(alert).to_have_count(0)
        assert page.evaluate(DOT) == GREEN


def test_a_page_that_gets_no_answer_soon_says_so(page, app):
    page.goto("/")
    page.route("**/", lambda route: None)
    with page.expect_request("**/"):
        page.clock.fast_forward(2_000)
    page.clock.fast_forward(5_000)
    expect(page.get_by_role("alert")).to_contain_text("No answer has come yet")


def test_a_change_works_without_scripts(browser, site, app):
    app.queue().enqueue(b"")
    with browser.new_context(base_url=site.url, java_script_enabled=False) as context:
        page = context.new_page()
        page.goto("/")
        page.get_by_role("button", name="Pause default").click()
        expect(page.get_by_role("status")).to_contain_text("Paused the queue default")
        page.reload()
        expect(page.get_by_role("status")).to_have_count(0)
