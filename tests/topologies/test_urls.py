"""Parsing only: nothing here connects."""

import traceback

import pytest

from echomq import InvalidInput
from echomq.backends.valkey.urls import parse


@pytest.mark.parametrize(
    ("url", "expected"),
    [
        ("valkey://", {"kind": "single", "addresses": (("localhost", 6379),), "tls": None}),
        ("redis://db.test:7000/2", {"addresses": (("db.test", 7000),), "db": 2}),
        ("VALKEY://[::1]:7000", {"addresses": (("::1", 7000),)}),
        ("valkey://me:p%40%2F%23@db.test", {"username": "me", "password": "p@/#"}),
        ("rediss://db.test", {"tls": {"ssl_check_hostname": True}}),
        ("valkeys://db.test?ssl_check_hostname=no", {"tls": {"ssl_check_hostname": False}}),
        ("unix://:pw@/run/a%20b.sock?db=1", {"addresses": (("/run/a b.sock", 0),), "db": 1}),
        ("valkeys+cluster://a:1,b:2", {"kind": "cluster", "addresses": (("a", 1), ("b", 2))}),
        ("redis+sentinel://a/main/3", {"addresses": (("a", 26379),), "service": "main", "db": 3}),
        ("valkey://a?durability=fsync&timeout=2.5", {"durability": "fsync", "timeout": 2.5}),
    ],
)
def test_a_url_means_what_it_says(url, expected):
    target = parse(url)
    assert {name: getattr(target, name) for name in expected} == expected


def test_an_argument_wins_over_the_url():
    target = parse("valkey://a?prefix=url&timeout=3", prefix="argument", timeout=None)
    assert (target.prefix, target.timeout) == ("argument", 3)


@pytest.mark.parametrize(
    ("url", "advice"),
    [
        ("http://:hunter2@a", "must start with"),
        ("valkey://:hunter2#@a", "percent-encode"),
        ("valkey://:hunter2/x@a", "percent-encode"),
        ("valkey://:[hunter2@a", "percent-encode"),
        ("valkey://me:hunter2", "host or port"),
        ("valkey://:hunter2@a..b", "host or port"),
        ("valkey://:hunter2@a:70000", "host or port"),
        ("valkey://:hunter2@a,b", "several hosts"),
        ("valkey://a/hunter2", "database must be a number"),
        ("valkey://a?hunter2=1", "unknown option"),
        ("valkey://a?ssl_ca_certs=hunter2", "with valkeys://"),
        ("valkeys://a?ssl_ca_certs=hunter2", "ssl_ca_certs is not the path of a file"),
        ("valkeys://a?ssl_cert_reqs=hunter2", "none, optional or required"),
        ("valkey://a?durability=hunter2", "off, replica or fsync"),
        ("valkey://a?timeout=hunter2", "number of seconds"),
        ("valkey://a?prefix={hunter2}", "prefix must be"),
        ("valkey+cluster://:hunter2@a/1", "only database 0"),
        ("valkey+sentinel://:hunter2@a", "names its service"),
        ("unix://hunter2/run/server.sock", "absolute path"),
    ],
)
def test_a_bad_url_gets_advice_that_repeats_none_of_it(url, advice):
    with pytest.raises(InvalidInput, match=advice) as caught:
        parse(url)
    assert "hunter2" not in "".join(traceback.format_exception(caught.value))
