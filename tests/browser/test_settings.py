"""The forms for limits, groups and schedules."""

from playwright.sync_api import expect

from echomq import Recurring, inspection
from tests.browser import shop
from tests.browser.support import updated
from tests.inspection.support import limited


def test_a_limit_form_changes_only_what_was_typed_while_it_refreshes(page, app):
    queue = app.queue("emails")
    queue.limit(concurrency=8, rate="100/s")
    page.goto("/limits?queue=emails")
    form = page.get_by_role("region", name="The whole queue")
    form.get_by_label("Concurrency").fill("2")
    queue.limit(rate="5/s")
    updated(page)
    expect(form.get_by_label("Rate")).to_have_value("5/s")
    queue.limit(rate="7/s")
    form.get_by_role("button").click()
    expect(page.locator("#notice")).to_contain_text("concurrency is 2.")
    assert str(inspection.summary(queue).limits) == "2 at once, 7/s"

    form.get_by_label("Rate").fill("fast")
    form.get_by_role("button").click()
    expect(page.locator("#notice")).to_contain_text("'fast'")
    expect(form.get_by_label("Rate")).to_have_value("fast")


def test_a_group_with_no_jobs_is_paused_and_limited_by_its_name(page, app):
    app.queue("webhooks").enqueue(b"")
    for button, heading in (("Set its limits", "Limits of new"), ("Pause this name", "Groups")):
        page.goto("/groups")
        page.get_by_text("Pause or limit a group").click()
        page.get_by_label("Its exact name").fill("new")
        page.get_by_role("button", name=button).click()
        expect(page.locator("h1")).to_have_text(heading)
    expect(page.get_by_role("button", name="Resume new")).to_be_visible()


def test_a_schedule_is_run_after_a_question_and_links_to_that_job(page, app):
    app.schedule(Recurring("totals", shop.publish.prepare(), every=3600))
    page.goto("/schedule?queue=reports&name=totals")
    page.get_by_role("button", name="Run now totals").click()
    page.locator("dialog [value=yes]").click()
    expect(page.locator("tbody")).to_contain_text("By hand")
    [run] = app.schedule_runs("totals", queue="reports")
    page.get_by_role("link", name=run.job).click()
    expect(page.locator("h1")).to_contain_text("reports.publish")


def test_a_jobs_limiter_is_opened_changed_and_held(page, app):
    limiter = app.bus.limiter("provider")
    limiter.limit(concurrency=4)
    [id] = limited(app.queue(), "provider", "acme")
    page.goto(f"/jobs/{id}")
    page.get_by_role("link", name="acme").click()
    page.get_by_label("Rate").fill("2/s, 50/min")
    page.get_by_role("button", name="Save limits").click()
    expect(page.get_by_role("region", name="Use")).to_contain_text("0 of 50/min")
    page.get_by_label("For how long").fill("1h")
    page.get_by_role("button", name="Hold").click()
    expect(page.get_by_role("button", name="Resume acme")).to_be_visible()
    assert limiter.using(key="acme").status().held_until
    assert (limiter.status().held_until, limiter.status().used) == (None, {})
