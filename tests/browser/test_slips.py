"""What a hurried hand does: a double click, Back, and a typing mistake."""

from playwright.sync_api import expect

from echomq.inspection.listing import SCAN_JOBS
from tests.inspection.support import bury


def test_a_double_click_does_not_leave_a_bulk_action_by_the_link_that_moves_under_it(page, app):
    bury(app.queue(), "boom", 100)
    held = []
    page.goto("/bulk?do=replay&state=dead")
    page.route("**/change?*", lambda route: held.append(route))
    box = page.locator("#go").bounding_box()
    page.on("dialog", lambda dialog: dialog.accept())
    with page.expect_request("**/change?*"):
        page.mouse.dblclick(box["x"] + box["width"] - 10, box["y"] + 10)
    expect(page.get_by_role("button", name="Stop")).to_be_visible()
    held[0].continue_()
    expect(page.locator("#headline")).to_have_text("Replayed 100 of 100 jobs.", timeout=5000)


def test_an_error_of_several_lines_keeps_its_jobs_through_the_filter(page, app):
    bury(app.queue(), "ValidationError: 1 error for Order\nemail\n  \x1b[1mField required", 3)
    bury(app.queue(), "boom", 1)
    page.goto("/dead")
    page.locator("tr", has_text="Order").get_by_role("link", name="List").click()
    with page.expect_navigation():
        page.get_by_role("button", name="Filter").click()
    assert page.locator("tbody tr").count() == 3


def test_after_back_the_filter_is_that_of_the_list(page, app):
    bury(app.queue(), "boom", 1)
    for path in ("/jobs?state=dead", "/dead", "/tasks"):
        page.goto(path)
        page.locator("select[name=queue]").select_option("default")
        with page.expect_navigation():
            page.locator("main form button").first.click()
        page.go_back()
        assert page.locator("select[name=queue]").input_value() == ""


def test_a_mistyped_time_can_be_mended_without_losing_the_filter(page, app):
    bury(app.queue(), "boom", 2)
    bury(app.queue(), "bang", 1)
    page.goto("/jobs?state=dead&error=boom")
    page.get_by_label("From").fill("yesterday")
    page.keyboard.press("Enter")
    expect(page.locator("#problem")).to_contain_text("From must be an age")
    assert page.get_by_role("link", name="Replay all").count() == 0
    page.get_by_label("From").fill("1d", timeout=5000)
    page.keyboard.press("Enter")
    expect(page.locator("tbody tr")).to_have_count(2)


def test_a_change_to_one_row_of_a_long_search_leaves_each_job_once_and_usable(page, app):
    queue = app.queue()
    ids = bury(queue, "needle", 3)
    bury(queue, "hay", SCAN_JOBS)
    page.goto("/jobs?state=dead&error=needle")
    expect(page.locator("#reach")).to_have_text("The search is complete.")
    for id in ids[:2]:
        with page.expect_response("**/jobs?*more=*"):
            page.locator("tr:not(.gone)").get_by_role("button", name=f"Replay {id}").click()
        expect(page.locator("#reach")).to_have_text("The search is complete.")
        assert page.locator("tbody .id").all_inner_texts() == ids[::-1]
    expect(page.locator("tbody tr:not(.gone) .id")).to_have_text(ids[2:])


def test_paging_back_past_the_newest_match_shows_the_first_page(page, app):
    queue = app.queue()
    ids = bury(queue, "needle", 51)
    bury(queue, "hay", SCAN_JOBS + 1)
    page.goto("/jobs?state=dead&error=needle")
    for link, rows in ((None, 50), ("Older", 1), ("Newer", 50), ("Newer", 50)):
        if link:
            with page.expect_navigation():
                page.get_by_role("link", name=link).click()
        expect(page.locator("tbody tr")).to_have_count(rows, timeout=10_000)
    expect(page.locator("tbody .id").first).to_have_text(ids[-1])
