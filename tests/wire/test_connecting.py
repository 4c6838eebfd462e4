"""URLs, passwords, and servers that are not there."""

import asyncio
import logging
import traceback
from urllib.parse import quote

import pytest

import echomq
from tests.contract.moves import started
from tools.servers import Server
from tools.waiting import wait_until

SECRET = "hunter2"
PASSWORD = f"{SECRET} p@ss:/?#%[]&=é"

BAD_URLS = {  # `topologies/test_urls.py` has the advice for each part of a URL.
    "": "must start with",
    "127.0.0.1:1": "must start with",
    "valkey://127.0.0.1:65536": "host or port",
    "valkey://[::1:1": "malformed",
    None: "NoneType",
    b"memory://": "bytes",
}


def told(error):
    """All that a report of the error could show, its causes included even if suppressed."""
    text = "".join(traceback.format_exception(error, limit=0)) + repr(error)
    return text + (told(error.__context__) if error.__context__ else "")


@pytest.fixture(scope="module")
def guarded():
    with Server(password=PASSWORD) as server:
        yield server


@pytest.mark.parametrize(("url", "cause"), BAD_URLS.items())
def test_a_bad_url_is_refused_at_once_with_its_cause(url, cause):
    with pytest.raises(echomq.InvalidInput, match=cause):
        echomq.connect(url)


@pytest.mark.parametrize(
    ("option", "value"),
    [("prefix", "a b"), ("prefix", 5), ("durability", "high"), ("timeout", 0), ("clock", 5)],
)
def test_a_bad_option_is_refused_at_once_by_name(server, option, value):
    with pytest.raises(echomq.InvalidInput, match=option):
        echomq.connect(server.url, **{option: value})


def test_the_redis_scheme_and_a_connector_reach_the_same_queue(url):
    with echomq.connect(url.replace("valkey://", "redis://")) as bus:
        id = bus.queue().enqueue(b"").id
    with echomq.connect(echomq.Connector(url)) as bus:
        assert bus.queue().claim().id == id
    with pytest.raises(echomq.InvalidInput, match="give the options to the backend"):
        echomq.connect(echomq.Connector(url), prefix="other")


def test_a_refused_connection_is_an_error_that_names_the_server_and_is_not_final(
    open_queue, proxy, prefix
):
    proxy.refuse()
    # The timeout is for outages. A server that was never reached is given up on in seconds.
    queue = open_queue(proxy.url, prefix=prefix, timeout=9000)
    with pytest.raises(echomq.Unavailable, match=f"cannot reach {proxy.address}"):
        queue.enqueue(b"never")
    proxy.accept()
    assert started(queue, b"later").payload == b"later"


def test_a_server_that_accepts_and_says_nothing_is_unavailable(open_queue, proxy):
    proxy.stall()
    with pytest.raises(echomq.Unavailable, match=proxy.address):
        open_queue(proxy.url, timeout=0.2).enqueue(b"")


def test_closing_a_bus_closes_its_connections_and_it_can_be_used_again(own_server):
    def all_closed():
        return own_server.info("clients")["connected_clients"] == 1

    async def main():
        async with bus:
            await bus.queue().aenqueue(b"")
            assert not all_closed()
        await asyncio.to_thread(wait_until, all_closed, "the asyncio connection to close")

    with echomq.connect(own_server.url) as bus:
        bus.queue().enqueue(b"")
    wait_until(all_closed, "the blocking connection to close")
    asyncio.run(main())


def test_an_encoded_password_works_and_shows_in_no_repr_or_log(open_queue, guarded, prefix, caplog):
    caplog.set_level(logging.DEBUG)
    for url in (guarded.url, f"valkey://{guarded.address}?password={quote(PASSWORD, safe='')}"):
        queue = open_queue(url, prefix=prefix)
        assert started(queue).attempts == 1
        bus = echomq.connect(url)
        shown = [bus, bus.queue(), bus.backend, bus.backend.target, echomq.App(url)]
        assert SECRET not in f"{shown} {[*map(str, shown)]} {caplog.text}"
        assert guarded.address in repr(bus)


@pytest.mark.parametrize("credentials", ["", ":@", f":{SECRET}@", f"nobody:{SECRET}@"])
def test_a_wrong_or_missing_password_is_refused_without_being_repeated(
    open_queue, guarded, credentials
):
    with pytest.raises(echomq.Misconfigured, match=r"(?i)password|authentication") as caught:
        open_queue(f"valkey://{credentials}{guarded.address}").enqueue(b"")
    assert SECRET not in told(caught.value)


def test_a_failed_connection_does_not_repeat_the_password(open_queue, proxy):
    proxy.refuse()
    with pytest.raises(echomq.Unavailable) as caught:
        open_queue(f"valkey://:{SECRET}@{proxy.address}", timeout=0.05).counts()
    assert SECRET not in told(caught.value)


@pytest.mark.parametrize(
    "template",
    [
        *(f"valkey://:{{0}}{reserved}{{0}}@127.0.0.1:1" for reserved in "/?#[]\N{ACCOUNT OF}"),
        "valkey://user:{0}",
        "vakley://:{0}@127.0.0.1:1",
        ":{0}@127.0.0.1:1",
        "valkey://127.0.0.1:1?pasword={0}",
        "valkey://127.0.0.1:1?password=a&{0}=b",
        "valkey://127.0.0.1:1/{0}",
    ],
)
def test_a_url_that_cannot_be_parsed_is_not_repeated(template):
    with pytest.raises(echomq.InvalidInput) as caught:
        echomq.connect(template.format(SECRET))
    assert SECRET not in told(caught.value)
