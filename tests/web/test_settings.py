"""The pages of schedules, groups, limits and workers."""

from datetime import UTC, datetime

import pytest

from echomq import App, Recurring, Worker, inspection
from echomq.testing import FakeClock
from echomq.web import Dashboard
from tests.inspection.support import beat, kill_next
from tests.web.client import OWN, Browser, Page


@pytest.fixture
def clock():
    return FakeClock(datetime(2030, 1, 1, tzinfo=UTC))


def test_times_are_exact_and_in_the_schedules_zone(browser, app, echo, clock):
    app.schedule(
        Recurring("slow", echo.prepare(), every=25 * 3600),
        Recurring("tokyo", echo.prepare(), cron="0 17 * * *", tz="Asia/Tokyo"),
    )
    text = browser.open("/schedules").text
    assert "Every 25 h 2030-01-02 01:00:00 UTC" in text
    assert "Asia/Tokyo 2030-01-01 17:00:00 JST in 8 h" in text
    clock.advance(8 * 3600 + 120)
    assert "2 min ago No worker" in browser.open("/schedules").text


def test_a_failing_schedule_stands_out_and_links_to_its_own_job(browser, app, queue, echo):
    app.schedule(*(Recurring(f"tenant {n}", echo.prepare(n), every=60 + n) for n in range(120)))
    page = browser.open("/schedules", name="T 119")
    assert [*page.buttons] == ["Run now tenant 119", "Pause tenant 119"]
    assert "Its next tick has not moved" in browser.press(page, "Run now tenant 119").text
    id = kill_next(queue, "no such tenant")
    page = browser.open("/schedules")
    assert next(iter(page.buttons)) == "Run now tenant 119"
    assert "tenant 119 Failing no such tenant" in page.text
    assert len(browser.open("/schedules", show="failing").buttons) == 2
    assert "1 failing schedule" in browser.open("/").text
    own = browser.open("/schedule", queue="default", name="tenant 119")
    assert f"/jobs/{id}?queue=default" in own.values("href")
    assert id not in browser.open("/schedule", queue="default", name="tenant 1").text
    assert "No schedule matches" in browser.open("/schedules", name="nobody").text
    assert browser.open("/schedule", queue="default", name="nobody").status == 404


def test_a_schedule_is_paused_and_resumed_and_a_refused_run_says_why(browser, app, echo):
    app.schedule(Recurring("a&b/c", echo.prepare(), every=60, overlap="skip"))
    page = browser.press(browser.open("/schedules"), "Pause a&b/c")
    assert "Paused since 2030-01-01 00:00:00 UTC" in page.text
    id = app.run_schedule("a&b/c").id
    assert f"the job {id} is unfinished" in browser.press(page, "Run now a&b/c").text
    page = browser.press(browser.open("/schedules", show="paused"), "Resume a&b/c")
    assert "Its next tick is at 2030-01-01 00:01:00 UTC" in page.text


def test_part_of_a_groups_name_gives_matches_or_none(browser, queue):
    for group in ("acme-eu", "acme-us", "globex"):
        queue.enqueue(b"", group=group)
    assert [*browser.open("/groups", group="Acme ").buttons] == ["Pause acme-eu", "Pause acme-us"]
    page = browser.open("/groups", group="acne")
    assert ("No group matches" in page.text, page.buttons) == (True, {})
    assert browser.open("/groups", group="a", start="x").status == 400


def test_a_group_with_no_jobs_is_paused_by_name_and_then_shows(browser, queue):
    queue.enqueue(b"")
    assert browser.post("/groups/pause?queue=default", headers=OWN).status_code == 400
    fields = {"queue": "default", "group": "new"}
    page = Page(browser.post("/groups/pause", data=fields, headers=OWN))
    assert "which has 0 pending jobs" in page.text
    assert [*page.buttons] == ["Resume new"]
    assert "1 paused group" in browser.open("/").text
    assert queue.claim()


def save(browser, scope, group=None, **fields):
    address = {"queue": "default", "scope": scope, "group": group or ""}
    fields = {name.replace("_", "-"): text for name, text in fields.items()}
    return Page(browser.post("/limits/change", params=address, data=fields, headers=OWN))


def test_only_edited_limits_change_and_a_bad_value_changes_none(browser, queue):
    queue.limit(concurrency=8, rate="100/s")
    assert {"8", "100/s"} <= {*browser.open("/limits", queue="default").values("value")}
    queue.limit(rate="5/s")  # Someone else, while the form is open.
    form = {"was_concurrency": "8", "was_rate": "100/s"}
    assert save(browser, "queue", **form, concurrency="2", rate="fast").status == 400
    assert str(inspection.summary(queue).limits) == "8 at once, 5/s"
    page = save(browser, "queue", **form, concurrency="", rate="100/s")
    assert "For the queue default, concurrency is lifted." in page.text
    assert str(inspection.summary(queue).limits) == "5/s"


def test_the_limits_of_groups_and_dead_jobs_change(browser, queue):
    queue.enqueue(b"", group="acme")
    save(browser, "groups", ordered="yes")
    save(browser, "group", "acme", ordered="no", concurrency="3")
    save(browser, "dead", dead_count="0", dead_age="36h")
    summary = inspection.summary(queue)
    assert str(summary.group_limits) == "ordered"
    assert str(summary.dead_limit) == "at most 0, kept for 36 h"
    assert "3 at once Own" in browser.open("/groups", show="limited").text
    assert save(browser, "group", concurrency="1").status == 400


def test_a_group_s_weight_changes(browser, queue):
    queue.enqueue(b"", group="acme")
    save(browser, "group", "gold", weight="3")
    assert "weight 3 Own" in browser.open("/groups", show="limited").text
    save(browser, "group", "gold", was_weight="3", weight="")
    assert inspection.groups(queue, ["gold"])[0].limits.weight is None


def test_a_change_lasts_until_a_deploy_changes_that_declaration(browser, app, queue):
    def deploy(**limits):
        deployed = App(app.bus, name="shop")
        deployed.task(lambda: None, name="job")
        deployed.limit(**limits)
        Worker(deployed).run(burst=True)
        return inspection.summary(queue).limits.concurrency

    deploy(concurrency=8)
    save(browser, "queue", was_concurrency="8", concurrency="2")
    text = browser.open("/limits", queue="default").text
    assert "Code declares 8. The value set here lasts through restarts and deploys" in text
    assert [deploy(concurrency=8), deploy(concurrency=8, rate="1/s")] == [2, 2]
    assert deploy(concurrency=9) == 9
    save(browser, "queue", was_concurrency="9", concurrency="2")
    assert deploy() is None


def test_read_only_offers_and_allows_no_change(app, queue, echo):
    app.schedule(Recurring("s", echo.prepare(), every=60))
    browser = Browser(Dashboard(app, authorize=lambda request: True, read_only=True))
    for path in ("/schedules", "/schedule", "/groups", "/limits"):
        page = browser.open(path, queue="default", name="s")
        assert (page.status, "post" in page.values("method")) == (200, False)
    for path in ("/schedule/run", "/schedule/pause", "/groups/pause", "/limits/change"):
        assert browser.post(f"{path}?queue=default&name=s", headers=OWN).status_code == 403


def test_workers_in_trouble_come_first_among_many(browser, queue, clock):
    job = queue.enqueue(b"").id
    beat(queue, "z", host="zed", listed_for=60, jobs=[(job, "default", "shop.slow", 40)])
    clock.advance(56)
    assert "Late No heartbeat for 56 s" in browser.open("/workers").text
    assert "with no worker on: default" in browser.open("/workers").text
    clock.advance(64)
    for n in range(60):
        beat(queue, f"w{n}", host="web", pid=n)
    page = browser.open("/workers")
    assert page.text.index("zed pid 0 Lost") < page.text.index("web pid 0 Healthy")
    assert "Was running shop.slow for 40 s 2 min ago" in page.text
    assert "51 to 61 of 61" in browser.open(page.next).text
    assert "web pid" not in browser.open("/workers", show="lost").text


def test_the_last_tick_of_a_schedule_that_keeps_skipping_is_the_latest(
    browser, app, queue, echo, clock, drain
):
    app.schedule(Recurring("s", echo.prepare(), every=60, overlap="skip"))
    queue.pause()
    for _ in range(3):
        clock.advance(60)
        drain()
    assert "2030-01-01 00:03:00 UTC just now skipped" in browser.open("/schedules").text
