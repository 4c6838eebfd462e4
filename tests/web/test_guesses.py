"""Guesses at the password or the token are slowed down, and those who know it still get in."""

import pytest
from starlette.responses import PlainTextResponse
from starlette.routing import Route

from echomq.web import Dashboard, access
from tests.web.client import SECRET, Browser


class Door(access.SecuredApp):
    def __init__(self, check):
        super().__init__([Route("/", lambda request: PlainTextResponse("in"))], [check])

    def problem(self, request, status, message):
        return PlainTextResponse(message, status)


@pytest.fixture
def door(clock):
    return Door(access.by_password(SECRET, clock))


def sign_in(site, password, address="192.0.2.1"):
    return Browser(site, client=(address, 1)).get("/", auth=("me", password))


def statuses(site, count, address="192.0.2.1"):
    return [sign_in(site, f"{address} {n}", address).status_code for n in range(count)]


def test_after_five_guesses_an_address_gets_one_in_30_seconds(door, clock, caplog):
    assert statuses(door, 7) == [401] * 5 + [429] * 2
    refused = sign_in(door, SECRET)
    assert (refused.status_code, refused.headers["Retry-After"]) == (429, "30")
    assert sign_in(door, SECRET, "192.0.2.2").status_code == 200
    clock.advance(30)
    assert [sign_in(door, guess).status_code for guess in ("one", "two")] == [401, 429]
    clock.advance(30)
    assert sign_in(door, SECRET).status_code == 200
    assert set(caplog.messages) == {"Too many wrong guesses from 192.0.2.1: slowing them down"}


def test_signing_in_from_the_same_address_earns_a_guesser_nothing(door):
    statuses(door, 4)
    assert sign_in(door, SECRET).status_code == 200
    assert [sign_in(door, guess).status_code for guess in ("one", "two")] == [401, 429]


def test_many_addresses_share_one_limit(door, clock):
    answers = [status for n in range(52) for status in statuses(door, 1, f"192.0.2.{n}")]
    assert answers == [401] * 50 + [429] * 2
    clock.advance(2)
    assert sign_in(door, SECRET, "198.51.100.1").status_code == 200


def test_an_ipv6_network_counts_as_one_address(door):
    assert [statuses(door, 1, f"2001:db8::{n}")[0] for n in range(6)] == [401] * 5 + [429]
    assert sign_in(door, SECRET, "2001:db8:1::1").status_code == 200


def test_an_old_password_that_is_sent_again_and_again_locks_nobody_out(door):
    assert {sign_in(door, "last year's").status_code for _ in range(10)} == {401}
    assert {Browser(door, client=("192.0.2.1", 1)).get("/").status_code for _ in range(10)} == {401}
    assert sign_in(door, SECRET).status_code == 200


def test_a_browser_that_has_signed_in_to_any_process_is_not_locked_out(door, clock):
    cookies = sign_in(Door(access.by_password(SECRET, clock)), SECRET).cookies
    assert statuses(door, 6)[-1] == 429
    known = Browser(door, client=("192.0.2.1", 1), cookies=cookies)
    assert known.get("/", auth=("me", SECRET)).status_code == 200
    assert known.get("/").status_code == 401
    assert SECRET not in str(dict(cookies))
    made_up = Browser(door, client=("192.0.2.1", 1), cookies=dict.fromkeys(cookies, "1"))
    assert made_up.get("/", auth=("me", SECRET)).status_code == 429


@pytest.mark.parametrize(("token", "status"), [("x" * 19, 429), ("x" * 20, 400)])
def test_guesses_never_stop_producers_that_have_a_long_token(token, status):
    browser = Browser(Dashboard("memory://", password=SECRET, token=token))
    for guess in [*"abcde", token]:
        response = browser.post("/api/jobs", headers={"Authorization": f"Bearer {guess}"})
    assert response.status_code == status


def test_the_dashboard_limits_guesses_by_default():
    assert statuses(Dashboard("memory://", password=SECRET), 6) == [401] * 5 + [429]
