"""The Jobs and Dead pages, the search box and bulk actions, without JavaScript."""

import re

import pytest

from echomq.inspection.listing import SCAN_JOBS
from echomq.web import Dashboard
from tests.inspection.support import bury, complete_next, kill_next
from tests.web.client import OWN, Browser, Page


def listed(page):
    return [label.removeprefix("Tick ") for label in page.values("aria-label") if "Tick " in label]


def link(page, pattern):
    return next(href for href in page.values("href") if re.search(pattern, href))


def fields(page):
    inputs = [a for tag, a in page.elements if tag == "input" and "value" in a]
    return {a["name"]: a["value"] for a in inputs if a["name"] != "ticked"}


def confirm(browser, page, label):
    assert label in page.values("aria-label")
    return Page(browser.post(page.values("action")[-1], data=fields(page), headers=OWN))


def test_errors_are_grouped_and_totalled_across_queues_with_one_replay(browser, app):
    a, b = app.queue("a"), app.queue("b")
    bury(a, "HTTP 503", 4), bury(a, "HTTP 404", 2), bury(a, "no customer 'u#@example.com'", 3)
    bury(b, "no customer 'v#@example.com'", 2)
    page = browser.open("/dead")
    kinds = [label[7:] for label in page.values("aria-label") if label.startswith("Replay ")]
    assert kinds == ["no customer '<value>'", "HTTP 503", "HTTP 404"]
    assert "a (3), b (2) 5" in page.text
    plan = browser.open(link(page, "/bulk.*customer"))
    assert "Replayed 5 of 5 jobs." in confirm(browser, plan, "Replay 5 jobs").text
    assert (a.counts().dead, b.counts().dead) == (6, 0)


def test_no_control_drops_a_filter(browser, queue):
    bury(queue, "HTTP 503", 3, group="g", tags={"a": 1}), bury(queue, "HTTP 404", 9)
    page = browser.open("/jobs", state="dead", kind="HTTP 503", since="1h")
    page = browser.open("/jobs", **fields(page))
    for href in page.values("href"):
        if re.search("/bulk|state=(all|pending)|group=|q=", href):
            assert "kind=HTTP+503" in href
            assert "since=1h" in href
    assert "3 jobs will be replayed" in browser.open(link(page, "do=replay")).text


def test_an_action_touches_only_the_jobs_that_it_counted_and_reports_refusals(browser, queue):
    ids = bury(queue, "boom", 3) + bury(queue, "boom", unique="key")
    plan = browser.open("/bulk", do="replay", state="dead")
    [late] = bury(queue, "boom")
    queue.remove(ids[0]), queue.replay(ids[1]), queue.enqueue(b"x", unique="key")
    text = confirm(browser, plan, "Replay 4 jobs").text
    assert re.search("Replayed 1 of 4 jobs. 1 left alone.* 1 already gone. 1 refused", text)
    assert {job.id for job in queue.jobs("dead")} == {late, ids[3]}


def test_a_job_that_died_after_it_was_counted_is_not_cancelled(browser, queue):
    queue.enqueue_many([b"x"] * 2)
    plan = browser.open("/bulk", do="cancel", state="pending")
    dead = kill_next(queue, "boom")
    assert "Cancelled 1 of 2 jobs." in confirm(browser, plan, "Cancel 2 jobs").text
    assert queue.get(dead).state == "dead"


def test_a_task_matches_by_a_part_but_a_full_name_means_only_that_task(browser, app, queue):
    receipt, reminder = (
        app.task(lambda: None, name=name).enqueue().id
        for name in ("shop.receipt", "shop.receipt_reminder")
    )
    assert listed(browser.open("/jobs", task='"shop.receipt"')) == [receipt]
    complete_next(queue, 2)
    for typed in ("Receipt", "rece", "receipt "):
        assert {*listed(browser.open("/jobs", task=typed))} == {receipt, reminder}
    assert listed(browser.open("/jobs", task="shop.receipt ")) == [receipt]


def test_the_box_takes_an_id_a_tag_or_text(browser, app):
    task = app.task(lambda *args, **kwargs: None, name="shop.mail", queue="mail")
    tagged = task.using(tags={"customer": 4711, "plan": "pro"}).enqueue("ada@example.com").id
    other = task.enqueue("https://a.io/?customer=4711", order=9).id
    [dead] = bury(app.queue(), "KeyError: 'email'")
    wanted = {
        **dict.fromkeys(["customer=4711", "customer: 4711", "tag:customer = '4711'"], tagged),
        **dict.fromkeys(["customer=4711 plan=pro", "pro", " ADA@ ", tagged[3:]], tagged),
        **dict.fromkeys(["https://a.io", "order=9"], other),
        "KeyError: 'email'": dead,
    }
    for typed, id in wanted.items():
        assert listed(browser.open("/search", q=typed)) == [id], typed
    assert {*listed(browser.open("/search", q='"customer=4711"'))} == {tagged, other}
    assert browser.open("/search", q=f" '{dead}' ").response.url.path == f"/jobs/{dead}"
    assert "No jobs match" in browser.open("/search", q="JOB0NbAb1xcFCy").text


def test_a_search_of_a_long_queue_says_how_far_it_got_and_goes_on(browser, queue):
    queue.enqueue_many([b"x"] * SCAN_JOBS)
    needle = queue.enqueue(b"needle").id
    first = browser.open("/jobs", state="pending", q="needle")
    assert f"Searched {SCAN_JOBS:,} of {SCAN_JOBS + 1:,} jobs so far" in first.text
    assert listed(browser.open(first.next)) == [needle]


def test_all_queues_are_one_list_which_time_narrows(browser, app, clock):
    ids = [clock.advance(60) or bury(app.queue(f"q{n}"), "boom")[0] for n in range(12)]
    assert listed(browser.open("/jobs", state="dead")) == ids[::-1]
    page = browser.open("/jobs", state="dead", since="5.5 min", until="90s")
    assert listed(page) == ids[6:10][::-1]


@pytest.mark.parametrize(
    ("address", "message"),
    [
        ("/jobs?since=whenever", "must be an age such as 2h"),
        ("/jobs?until=9999-01-01", "before the year 2200"),
        ("/bulk?do=explode", "must be one of replay"),
        ("/bulk?do=replay&state=pending", "jobs cannot be replayed"),
        ("/bulk?do=remove&ticked=1&a:b:c=on", "14 characters"),
    ],
)
def test_bad_input_is_explained(browser, queue, address, message):
    page = browser.open(address)
    assert (page.status, message in page.text) == (400, True)


def test_read_only_offers_no_bulk_action(app, queue):
    bury(queue, "boom")
    browser = Browser(Dashboard(app, authorize=lambda request: True, read_only=True))
    assert "/bulk" not in browser.get("/dead").text + browser.get("/jobs?state=dead").text
    assert browser.get("/bulk?do=replay&state=dead").status_code == 403
