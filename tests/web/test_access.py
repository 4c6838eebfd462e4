import pytest
from starlette.applications import Starlette
from starlette.responses import RedirectResponse
from starlette.routing import Mount

import echomq
from echomq.web import Dashboard, Site, access, pages
from tests.inspection.support import bury
from tests.web.client import OWN, SECRET, SECTIONS, Browser, Page


@pytest.mark.parametrize(
    ("options", "complaint"),
    [
        ({}, "needs authentication"),
        ({"password": None}, "needs authentication"),
        ({"token": SECRET}, "needs authentication"),
        ({"read_only": True}, "needs authentication"),
        ({"password": SECRET, "authorize": bool}, "either"),
        ({"password": ""}, "at least 8"),
        ({"authorize": True}, "must be a function"),
        ({"password": SECRET, "token": ""}, "at least 8"),
        ({"password": SECRET, "token": "with a space"}, "no spaces"),
        ({"password": SECRET, "hosts": "localhost"}, "list of names"),
    ],
)
def test_it_cannot_be_left_open_by_accident(options, complaint):
    with pytest.raises(echomq.InvalidInput, match=complaint):
        Dashboard("memory://", **options)


@pytest.mark.parametrize("host", ["0.0.0.0", "::", "", "localhost.example"])
def test_off_loopback_it_refuses_to_listen_without_a_password(host, monkeypatch):
    monkeypatch.setattr("socket.create_server", lambda *_, **__: pytest.fail("it listened"))
    with pytest.raises(echomq.InvalidInput, match="ECHOMQ_DASHBOARD_PASSWORD"):
        Site("memory://", host=host)


def test_every_path_needs_the_password(app, server):
    browser = Browser(Dashboard(app, password="pässword:1"))
    wrong = [{}, {"auth": ("me", "pässword")}, {"headers": {"Authorization": "Basic %"}}]
    for path in [*SECTIONS, "/static/live.js", "/nowhere", "/api/jobs"]:
        for credentials in wrong:
            response = browser.get(path, **credentials)
            assert response.status_code == 401
            assert response.headers["WWW-Authenticate"].startswith("Basic")
            assert server.address not in response.text
    assert browser.get("/", auth=("anyone", "pässword:1")).status_code == 200


async def admit_later(request):
    return True


async def refuse_later(request):
    return False


@pytest.mark.parametrize(
    ("authorize", "status"),
    [
        (admit_later, 200),
        (refuse_later, 403),
        (lambda request: None, 403),
        (lambda request: "anonymous", 403),
        (lambda request: RedirectResponse("/login"), 307),
        (lambda request: 1 / 0, 500),
    ],
)
def test_only_true_from_the_hosts_callback_admits(app, authorize, status):
    site = Dashboard(app, authorize=authorize)
    browser = Browser(site, follow_redirects=False, raise_server_exceptions=False)
    assert browser.get("/").status_code == status


@pytest.mark.parametrize(
    ("client", "headers", "status"),
    [
        ("127.0.0.1", {}, 200),
        ("::1", {"Host": "[::1]:8484"}, 200),
        ("127.0.0.1", {"Host": "127.0.0.1:8484"}, 200),
        ("127.0.0.1", {"Host": "other.example:8484"}, 403),
        ("127.0.0.1", {"Host": "127.0.0.1.example"}, 403),
        ("127.0.0.1", {"X-Forwarded-For": "127.0.0.1"}, 403),
        ("192.0.2.7", {}, 403),
    ],
)
def test_with_no_password_it_answers_only_as_localhost(app, client, headers, status):
    browser = Browser(Dashboard(app, authorize=access.is_local), client=(client, 1))
    assert browser.get("/", headers=headers).status_code == status


def test_it_answers_only_under_the_host_names_given(app):
    browser = Browser(Dashboard(app, authorize=admit_later, hosts=["Queues.example"]))
    assert browser.get("/", headers={"Host": "queues.example:443"}).status_code == 200
    assert browser.get("/").status_code == 403


def changes(id):
    return [f"{path.format(id=id)}?queue=default" for path in pages.ACTIONS]


@pytest.mark.parametrize(
    "headers",
    [
        {},
        {"Origin": "null"},
        {"Origin": "http://other.example"},
        {"Origin": "http://localhost:8000"},
        {"Sec-Fetch-Site": "cross-site", **OWN},
        {"Sec-Fetch-Site": "same-site"},
    ],
)
def test_a_change_from_another_origin_is_refused(browser, queue, headers):
    [id] = bury(queue, "boom")
    assert {browser.post(path, headers=headers).status_code for path in changes(id)} == {403}
    assert queue.get(id).state == "dead"


def test_a_change_by_get_is_refused(browser, queue):
    [id] = bury(queue, "boom")
    assert {browser.get(path, headers=OWN).status_code for path in changes(id)} == {405}
    assert queue.get(id).state == "dead"


def test_a_change_passes_a_proxy_that_rewrites_the_host(browser, queue):
    [id] = bury(queue, "boom")
    headers = {"Origin": "https://queues.example", "Sec-Fetch-Site": "same-origin"}
    browser.post(f"/change?do=replay&jobs={id}:dead:default", headers=headers)
    assert queue.get(id).state == "pending"


@pytest.mark.parametrize("back", ["//other.example", "https://other.example", "/\\other.example"])
def test_a_change_never_leads_to_another_site(browser, queue, back):
    queue.enqueue(b"")
    query = {"queue": "default", "back": back}
    response = browser.post("/pause", params=query, headers=OWN, follow_redirects=False)
    assert response.headers["Location"] == "/"


def test_read_only_shows_no_button_and_takes_no_change(app, queue):
    [id] = bury(queue, "boom")
    queue.enqueue(b"", group="acme")
    browser = Browser(Dashboard(app, authorize=admit_later, read_only=True, token=SECRET))
    for page in map(browser.open, [*SECTIONS, f"/jobs/{id}", "/jobs?state=dead"]):
        assert (page.status, page.buttons) == (200, {})
    headers = {**OWN, "Authorization": f"Bearer {SECRET}"}
    for path in [*changes(id), "/api/jobs"]:
        assert browser.post(path, headers=headers, json={"task": "add"}).status_code == 403
    assert browser.get(f"/api/jobs/{id}", headers=headers).json()["state"] == "dead"


def test_every_response_has_a_strict_policy_and_no_page_has_inline_code(browser, queue):
    [id] = bury(queue, "boom")
    pages = [*map(browser.open, [*SECTIONS, f"/jobs/{id}", "/nowhere"]), Page(browser.post("/"))]
    for page in pages:
        policy = page.response.headers["Content-Security-Policy"]
        assert "default-src 'none'" in policy
        assert "unsafe" not in policy
        for tag, attributes in page.elements:
            assert tag != "style"
            assert tag != "script" or "src" in attributes
            assert not [name for name in attributes if name == "style" or name.startswith("on")]


def test_mounted_it_keeps_every_link_under_its_path(app, queue):
    [id] = bury(queue, "boom")
    dashboard = Dashboard(app, authorize=lambda request: request.app is host)
    host = Starlette(routes=[Mount("/ops", routes=[Mount("/job queues", dashboard)])])
    browser, root = Browser(host), "/ops/job%20queues"
    for path in ["", *SECTIONS, f"/search?id={id}"]:
        page = browser.open(root + path)
        links = {*page.values("href"), *page.values("src"), *page.values("action")} - {"#main"}
        assert page.status == 200
        assert {link[: len(root) + 1] for link in links} == {root + "/"}
    assert {browser.get(link).status_code for link in page.values("src")} == {200}
    assert browser.press(page, f"Replay {id}").response.url.path == f"/ops/job queues/jobs/{id}"
    assert queue.get(id).state == "pending"
