"""What the pages' script drives: a long search, and bulk actions."""

from concurrent.futures import ThreadPoolExecutor

from playwright.sync_api import expect

from echomq import Worker, current
from echomq.inspection.listing import SCAN_JOBS
from tests.inspection.support import bury


def test_one_errors_jobs_are_replayed_after_their_number_is_shown(page, jobs, app):
    page.goto("/dead")
    page.get_by_role("link", name="Replay PermissionError").click()
    expect(page.locator("#headline")).to_have_text("12 jobs will be replayed.")
    assert app.queue("billing").counts().dead == 15
    page.get_by_role("button", name="Replay 12 jobs").dblclick()
    expect(page.locator("#headline")).to_have_text("Replayed 12 of 12 jobs.")
    page.get_by_role("link", name="Go back").click()
    expect(page.get_by_role("heading", name="Dead jobs")).to_be_visible()
    assert app.queue("billing").counts().dead == 3


def test_a_long_action_counts_all_can_be_stopped_and_spares_later_jobs(page, app):
    queue, held = app.queue(), []
    queue.enqueue_many([b"x"] * (SCAN_JOBS + 500))
    page.goto("/jobs")
    page.get_by_role("link", name="Cancel all").click()
    expect(page.locator("#headline")).to_have_text("3,500 jobs will be cancelled.")
    late = queue.enqueue(b"x").id
    page.route("**/change?*", lambda route: held.append(route), times=1)
    with page.expect_request("**/change?*"):
        page.get_by_role("button", name="Cancel 3,500 jobs").click()
    page.get_by_role("button", name="Stop").click()
    held[0].continue_()
    expect(page.locator("#headline")).to_have_text("Stopped. Cancelled 1,000 of 3,500 jobs.")
    assert queue.counts().pending == 2501
    queue.remove(queue.jobs("pending")[0].id)
    page.get_by_role("button", name="Cancel the other 2,500 jobs").click()
    expect(page.locator("#headline")).to_have_text("Cancelled 3,499 of 3,500 jobs.")
    expect(page.locator("#notes")).to_have_text("1 already gone.")
    assert [job.id for job in queue.jobs("pending")] == [late]


def test_ticked_rows_are_removed(page, app):
    ids = bury(app.queue(), "boom", 3)
    page.goto("/jobs?state=dead")
    for id in ids[:2]:
        page.get_by_label(f"Tick {id}").check()
    page.get_by_role("button", name="Remove ticked").click()
    page.get_by_role("button", name="Remove 2 jobs").click()
    expect(page.locator("#headline")).to_have_text("Removed 2 of 2 jobs.")
    assert [job.id for job in app.queue().jobs("dead")] == ids[2:]


def test_a_search_shows_what_it_finds_and_can_stop_and_go_on(page, app):
    queue, held = app.queue(), []
    old = queue.enqueue(b"old needle", keep=60).id
    queue.enqueue_many([b"x"] * SCAN_JOBS * 2)
    queue.enqueue(b"new needle")
    page.goto("/")
    page.route("**/jobs?*more=*", lambda route: held.append(route), times=1)
    page.get_by_role("searchbox").fill("Needle")
    page.keyboard.press("Enter")
    expect(page.locator("tbody code")).to_have_text(["new needle"])
    expect(page.locator("#reach")).to_contain_text("of 6,002 jobs so far")
    page.get_by_role("button", name="Stop").click()
    held[0].continue_()
    page.get_by_role("button", name="Go on").click()
    expect(page.locator("#reach")).to_have_text("The search is complete.")
    page.clock.run_for(5000)
    expect(page.locator("tbody code")).to_have_text(["new needle", "old needle"])
    page.get_by_role("button", name=f"Cancel job {old}").click()
    page.get_by_role("dialog").get_by_role("button", name="Cancel job").click()
    expect(page.locator("#notice")).to_contain_text("ancelled")
    expect(page.locator("#reach")).to_have_text("The search is complete.")
    expect(page.locator("tbody .pill")).to_have_count(2)
    expect(page.locator("tbody .cancelled")).to_have_count(1)


def test_dependants_are_cancelled_first_over_all_the_batches(page, app):
    @app.task(name="child")
    async def child(n: int):
        await current().await_for("go")

    @app.task(name="parent")
    def parent():  # It is older than the jobs that it depends on.
        current().gather("children", map(child.prepare, range(1001)))

    parent.enqueue()
    with ThreadPoolExecutor() as pool:  # This thread has the browser's event loop.
        pool.submit(Worker(app).run, burst=True).result()
    page.goto("/jobs?state=blocked")
    page.get_by_role("link", name="Cancel all").click()
    page.get_by_role("button", name="Cancel 1,002 jobs").click()
    expect(page.locator("#headline")).to_have_text("Cancelled 1,002 of 1,002 jobs.")
    assert app.queue().counts().dead == 0
