"""The pages of named limiters."""

import pytest

from echomq import inspection
from echomq.web import Dashboard
from tests.inspection.support import limited
from tests.web.client import OWN, Browser, Page


@pytest.fixture
def api(app):
    limiter = app.limiter("api", concurrency=2, rate="10/h")
    limiter.status()  # Which stores what the code declares.
    return limiter


def post(browser, path, **form):
    return Page(browser.post(path, data=form, headers=OWN))


def test_a_limiter_its_queue_and_its_job_link_to_each_other(browser, queue, api):
    [id, *_] = limited(queue, "api", count=5, cost=2)
    with api.using(cost=3).acquire():
        page = browser.open("/limiters")
    assert "api 1 of 2 at once 3 of 10/h 4 jobs on default" in page.text
    assert "/?queue=default" in page.values("href")
    own, job = browser.open("/", queue="default"), browser.open(f"/jobs/{id}")
    assert "3 jobs wait for the limiter api , which has no room now" in own.text
    assert "Limiter api , cost 2" in job.text
    assert all("/limiter?name=api" in each.values("href") for each in (page, own, job))
    assert "Waits for" not in browser.open("/").text
    assert "Paused the limiter api" in browser.press(page, "Pause api").text
    assert "Waits for api" in browser.open("/").text
    browser.press(browser.open("/limiter", name="api"), "Resume api")
    assert not api.status().paused


def test_the_form_changes_only_what_was_edited(browser, api):
    form = {"concurrency": "2", "was-concurrency": "2", "rate": "5/s,9/min", "was-rate": "10/h"}
    api.limit(concurrency=4)
    assert "rate is 5/s, 9/min." in post(browser, "/limiter/change?name=api", **form).text
    assert (api.status().concurrency, [*api.status().used]) == (4, ["5/s", "9/min"])
    assert "Code declares 10/h. The value set here" in browser.open("/limiter", name="api").text
    assert post(browser, "/limiter/change?name=api", concurrency="1", rate="x").status == 400
    assert api.status().concurrency == 4


def test_one_that_jobs_need_is_shown_and_can_be_given_limits(browser, app, queue):
    limited(queue, "new")
    assert "new Not defined" in browser.open("/limiters").text
    post(browser, "/limiter/change?name=new", concurrency="3")
    assert inspection.demand(queue).startable == 1
    assert browser.open("/limiter", name="typo").status == 404
    assert post(browser, "/limiter/pause?name=typo").status == 404
    assert [each.name for each in inspection.limiters(app.bus)] == ["new"]


def test_a_hold_needs_a_unit_and_ends_by_itself(browser, api, clock):
    assert post(browser, "/limiter/hold?name=api", **{"for": "5"}).status == 400
    assert (
        "Held the limiter api until"
        in post(browser, "/limiter/hold?name=api", **{"for": "5min"}).text
    )
    assert "It is held until" in browser.open("/limiter", name="api").text
    clock.advance(300)
    assert "It is held until" not in browser.open("/limiter", name="api").text


def test_keys_come_in_pages_and_stay_text(browser, api):
    markup = "<b id=made>&key='\""
    for key in [markup, *(f"k{n:02}" for n in range(60))]:
        api.using(key=key).pause()
    first = browser.open("/limiter", name="api")
    rest = browser.open(first.next)
    assert "61 keys in use" in first.text
    assert "made" not in first.values("id")
    assert len({*first.buttons, *rest.buttons} - {"Pause api"}) == 61
    assert rest.next is None
    browser.press(first, f"Resume {markup}")
    assert (api.using(key=markup).status().paused, api.using(key="k00").status().paused) == (
        False,
        True,
    )


def test_a_read_only_dashboard_shows_limits_and_refuses_changes(app, api):
    browser, before = (
        Browser(Dashboard(app, authorize=lambda _: True, read_only=True)),
        api.status(),
    )
    page = browser.open("/limiter", name="api")
    assert "Concurrency 2 Code declares 2." in page.text
    assert "post" not in page.values("method") + browser.open("/limiters").values("method")
    for action in ("pause", "resume", "hold", "change"):
        assert post(browser, f"/limiter/{action}?name=api&for=1h&concurrency=9").status == 403
    assert api.status() == before
