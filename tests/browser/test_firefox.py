"""A short run in Firefox. Playwright drives only a build of its own, so this uses Marionette."""

import shutil

import pytest
from marionette_driver import By, Wait, errors
from marionette_driver.keys import Keys
from marionette_driver.marionette import Marionette

from tests.web.client import SECTIONS

# Firefox looks up no name, and so reaches nothing but the dashboard.
OFFLINE = {"network.dns.disabled": True}


@pytest.fixture(scope="module")
def firefox(tmp_path_factory):
    path = shutil.which("firefox-esr") or shutil.which("firefox")
    assert path, "Firefox is not on PATH: `apt install firefox-esr`"
    folder = tmp_path_factory.mktemp("firefox")
    log = str(folder / "log")
    firefox = Marionette(bin=path, port=0, headless=True, prefs=OFFLINE, gecko_log=log)
    try:
        firefox.start_session()
        firefox.timeout.implicit = 30
        yield firefox
    finally:
        firefox.cleanup()


def find(firefox, selector):
    return firefox.find_element(By.CSS_SELECTOR, selector)


def wait_for_text(firefox, selector, text):
    wait = Wait(firefox, 30, ignored_exceptions=errors.StaleElementException)
    wait.until(lambda _: text in find(firefox, selector).text, message=f"{text} in {selector}")


def test_every_page_is_styled_and_fits(firefox, site, jobs):
    firefox.set_window_rect(width=1010, height=800)
    for path in [*SECTIONS, f"/jobs/{jobs.declined.id}", f"/jobs/{jobs.report.id}"]:
        firefox.navigate(site.url + path)
        assert find(firefox, "#live").is_displayed(), path  # Its script shows it.
        colour = find(firefox, ".bar").value_of_css_property("background-color")
        assert colour in ("rgb(255, 255, 255)", "rgb(22, 26, 35)"), path
        assert firefox.execute_script("return document.body.scrollWidth <= innerWidth"), path


def test_a_page_updates_and_takes_changes(firefox, site, app):
    firefox.navigate(site.url)
    id = app.queue().enqueue(b"", keep=60).id
    find(firefox, '[aria-label="Pause default"]').click()
    wait_for_text(firefox, "#notice", "Paused the queue default")
    find(firefox, "#search").send_keys(id, Keys.ENTER)
    find(firefox, f'[aria-label="Cancel job {id}"]').click()
    find(firefox, "dialog[open] [value=yes]").click()
    wait_for_text(firefox, "#notice", "is cancelled")
    assert app.queue().get(id).state == "cancelled"
