import re

import pytest
from playwright.sync_api import expect

import echomq
from echomq.testing import FakeClock
from echomq.web import Site
from tests.browser import shop
from tests.browser.support import next_update, updated
from tests.inspection.support import bury, limited
from tests.support import working
from tests.web.client import SECRET, SECTIONS
from tools.servers import Server


def test_a_failing_job_is_found_read_and_replayed(page, jobs):
    page.goto("/")
    page.get_by_role("navigation", name="Sections").get_by_text("Dead").click()
    page.get_by_role("link", name="no exchange rate").first.click()
    expect(page.locator("details[open] pre")).to_contain_text("raise LookupError")
    page.get_by_role("button", name="Replay").click()
    expect(page.get_by_role("status")).to_contain_text("is pending again.")
    expect(page.locator("#why")).to_have_text("No worker is serving its queue")
    with working(shop.app):
        next_update(page)
        expect(page.locator("details")).to_have_count(4)
        expect(page.locator("#why")).to_contain_text("It is dead")


def test_the_flow_leads_to_the_job_that_failed(page, jobs):
    page.goto(f"/jobs/{jobs.report.id}")
    expect(page.locator(".flow .node")).to_have_count(7)
    page.locator(".flow .dead", has_text="extract").click()
    expect(page.get_by_role("region", name="Arguments")).to_contain_text("'apac'")


def test_jobs_that_died_of_a_dependency_lead_to_it_and_offer_no_replay(page, jobs):
    page.goto("/dead")
    row = page.get_by_role("row", name="dependency <id> failed")
    expect(row.locator(".button")).to_have_text(["List", "Cause"])
    row.get_by_role("link", name="Cause").click()
    expect(page.get_by_role("region", name="Held up by")).to_contain_text("reports.extract")


def test_a_job_is_found_and_cancelled_by_keyboard_alone(page, app):
    handle = shop.refund.enqueue(1)
    page.goto("/")
    page.keyboard.press("/")
    page.keyboard.type(f"{handle.id}\n")
    page.wait_for_url(f"**/{handle.id}")
    for key in ("Tab", "Enter", "Tab", "Tab", "Tab"):  # The skip link, and past two crumbs.
        page.keyboard.press(key)
    expect(page.get_by_role("button", name="Cancel job")).to_be_focused()
    for key in ("Enter", "Tab", "Enter"):
        page.keyboard.press(key)
    expect(page.get_by_role("status")).to_contain_text("is cancelled")
    assert handle.status().state == "cancelled"


def test_an_update_keeps_typing_and_the_row_under_the_pointer(page, app):
    first, second = shop.refund.enqueue(1), shop.refund.enqueue(2)
    page.goto("/jobs")
    page.get_by_label("Task").fill("half a na")
    page.get_by_role("button", name=f"Cancel job {first.id}").hover()
    first.cancel()
    updated(page)
    expect(page.get_by_role("link", name="Pending")).to_have_text("Pending 1")
    expect(page.locator("tbody .id")).to_have_text([first.id, second.id])
    page.mouse.move(0, 0)
    updated(page)
    expect(page.locator("tbody .id")).to_have_text([second.id])
    expect(page.get_by_label("Task")).to_have_value("half a na")
    expect(page.get_by_label("Task")).to_be_focused()


def test_updates_can_be_stopped(page, app):
    page.goto("/jobs")
    page.get_by_role("button", name="Live").click()
    handle = shop.refund.enqueue(1)
    page.evaluate("window.calls = 0; { const f = fetch; fetch = (...a) => (calls++, f(...a)) } 0")
    next_update(page)
    assert page.evaluate("calls") == 0
    page.get_by_role("button", name="Live").click()
    next_update(page)
    expect(page.get_by_text(handle.id)).to_be_visible()


def test_a_chart_is_read_by_pointer_and_by_arrow_keys(page, app, url):
    clock = FakeClock()
    clock.advance(-clock() % 10)
    with echomq.connect(url, clock=clock) as bus:
        app.use(bus)
        queue = bus.queue()
        for failures in (0, 10, 30):
            bury(queue, "boom", failures)
            clock.advance(10)
        page.goto("/")
        value, plot = page.locator(".chart.bad .value"), page.locator(".chart.bad .plot")
        expect(value).to_have_text("0.8/s")
        for expected in ("3/s", "1/s"):
            plot.press("ArrowLeft")
            expect(value).to_have_text(expected)
        plot.hover(position={"x": plot.bounding_box()["width"] - 2, "y": 20})
        expect(value).to_have_text("3/s")


def test_an_outage_is_shown_and_the_page_comes_back_by_itself(page, app):
    with Server() as server, echomq.connect(server.url, timeout=0.2) as bus:
        app.use(bus)
        handle = shop.refund.enqueue(1)
        page.goto("/jobs")
        server.kill()
        next_update(page)
        expect(page.get_by_role("alert")).to_contain_text(f"Cannot reach {server.address}")
        expect(page.get_by_text(handle.id)).to_be_visible()
        page.reload()
        expect(page.get_by_role("heading")).to_have_text("The server is not available")
        server.start()
        next_update(page)
        expect(page.get_by_text("No pending jobs")).to_be_visible()


def test_the_theme_follows_the_system_until_one_is_chosen(page):
    light, dark = "rgb(245, 246, 249)", "rgb(13, 16, 23)"
    page.emulate_media(color_scheme="dark")
    page.goto("/")
    expect(page.locator("body")).to_have_css("background-color", dark)
    page.get_by_role("button", name="light and dark").click()
    page.reload()
    expect(page.locator("body")).to_have_css("background-color", light)


CLIPPED = """() => [...document.querySelectorAll("html, .card")]
    .filter((box) => box.scrollWidth > box.clientWidth).map((box) => box.innerText.slice(0, 40))"""


@pytest.mark.parametrize("width", [360, 1010])
def test_no_page_is_wider_than_a_phone_or_the_narrowest_desktop(page, jobs, app, width):
    long = "W" * 200
    [dead] = bury(app.queue(long), long, payload=f'["{long}"]'.encode(), group=long, traceback=long)
    app.queue(long).enqueue(b"", group=long)
    app.bus.limiter(long).limit(concurrency=10**6, rate=["1000000/s", "1000000000/7d"])
    app.bus.limiter(long).using(key=long).pause()
    page.set_viewport_size({"width": width, "height": 700})
    ids = [dead, jobs.declined.id, jobs.report.id, *limited(app.queue(long), long, long)]
    limiters = f"/limiter?name={long}", f"/limiter?name={long}&key={long}"
    for path in [
        *SECTIONS,
        *limiters,
        f"/?queue={long}",
        "/jobs?state=dead",
        *(f"/jobs/{id}" for id in ids),
    ]:
        assert page.goto(path).ok
        assert page.evaluate(CLIPPED) == [], path


def test_markup_stays_text_through_an_update_and_a_question(page, app):
    markup = "<b id=made>'\"</b>"
    page.goto("/dead")
    bury(app.queue(), markup)
    updated(page)
    page.get_by_role("link", name=f"Replay {markup}").click()
    expect(page.locator("#bulk")).to_contain_text(markup)
    expect(page.locator("#made")).to_have_count(0)


def test_a_form_on_another_origin_changes_nothing(page, site, app):
    id = app.queue().enqueue(b"").id
    form = f'<form method=post action="{site.url}/pause?queue=default"><button>Go</button></form>'
    page.set_content(form)
    page.get_by_role("button").click()
    expect(page.get_by_text("only from the dashboard's own pages")).to_be_visible()
    assert app.queue().claim().id == id


def test_with_a_password_pages_update_and_take_changes(page, app):
    with Site(app, password=SECRET) as site:
        page.goto(site.url.replace("//", f"//me:{SECRET}@"))
        app.queue().enqueue(b"")
        next_update(page)
        page.get_by_role("button", name="Pause default").click()
        expect(page.get_by_role("status")).to_have_text(re.compile("^Paused"))
        page.close()
