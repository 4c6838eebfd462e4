import pytest
from playwright.sync_api import expect

import echomq
from echomq.web import Site
from tests.browser import shop
from tests.browser.chromium import chromium
from tests.support import working
from tools.waiting import wait_until

expect.set_options(timeout=30_000)


@pytest.fixture(scope="session")
def browser():
    with chromium() as browser:
        yield browser


@pytest.fixture(scope="session")
def site():
    """It shows whichever server the shop's app is using."""
    with Site(shop.app) as site:
        yield site


@pytest.fixture
def app(url):
    with echomq.connect(url) as bus:
        shop.app.use(bus)
        yield shop.app


@pytest.fixture
def jobs(app):
    """The shop's jobs, as a real worker left them."""
    jobs = shop.stock()
    billing, reports = app.queue("billing"), app.queue("reports")
    with working(shop.app):
        wait_until(lambda: billing.counts()[:5] == (0, 0, 0, 1, 15), "the billing jobs")
        wait_until(lambda: reports.counts()[:5] == (0, 0, 0, 0, 3), "the report")
    return jobs


@pytest.fixture
def page(browser, site, app):
    """The test fails if a script throws, the policy blocks anything, or a request leaves."""
    faults = []
    with browser.new_context(base_url=site.url) as context:
        page = context.new_page()
        page.clock.install()
        page.on("pageerror", lambda error: faults.append(error))
        page.on("console", lambda m: "Failed to load" in m.text or faults.append(m.text))
        page.on("request", lambda r: "127.0.0.1:" in r.url or faults.append(r.url))
        yield page
    assert faults == []
