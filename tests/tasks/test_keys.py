"""Equal arguments give equal unique keys in every process, and unequal ones give others."""

import dataclasses
import enum
import itertools
import os
import subprocess
import sys
from collections import OrderedDict, defaultdict, deque
from datetime import UTC, datetime
from decimal import Decimal
from fractions import Fraction
from uuid import UUID
from zoneinfo import ZoneInfo

import numpy
import pydantic
import pytest

from echomq import App, InvalidArguments, InvalidInput

Size = enum.Enum("Size", "SMALL", module="shop")
Box = dataclasses.make_dataclass("Box", ["size"])
NOON = datetime(2030, 1, 2, 12, tzinfo=UTC)
UNSET = object()


class Open(pydantic.BaseModel, extra="allow"):
    pass


def keys_of(unique=True):
    app = App("memory://")
    for cls in (Size, Box, Open, deque, Fraction, OrderedDict, pydantic.SecretStr):
        app.register(cls)
    task = app.task(lambda a, b=None, **more: None, name="t", unique=unique)
    return lambda *args, **kwargs: task.prepare(*args, **kwargs).options.unique


EQUAL = [
    [1, 1.0, Decimal("1.00"), Fraction(1), 1 + 0j, numpy.int8(1), numpy.float64(1)],
    [0, -0.0, Decimal("-0")],
    [1.5, Decimal("1.50"), Fraction(3, 2)],
    [Decimal("0.1"), Decimal("0.100")],
    [Decimal("0.1" + "0" * 40 + "1")],
    [NOON, NOON.astimezone(ZoneInfo("Asia/Tokyo"))],
    [NOON.replace(tzinfo=None), NOON.replace(tzinfo=None, fold=1)],
    [{"a": 1, "b": 2}, {"b": 2.0, "a": 1}],
    [{0, 8}, {8, 0}, frozenset([8, 0])],
    [b"a", bytearray(b"a")],
    [("a", 1), (numpy.str_("a"), 1.0)],
    [deque([{0, 8}]), deque([{8, 0}])],
    [Box({0, 8}), Box({8, 0})],
    [OrderedDict(a=1, c=2)],
    [OrderedDict(c=2, a=1)],
    [Open(a=1)],
    [Open(a=2)],
    [pydantic.SecretStr("a"), pydantic.SecretStr("a")],
    [pydantic.SecretStr("b")],
]


@pytest.mark.parametrize("unique", [True, lambda a: a], ids=["all", "derived"])
def test_keys_are_equal_just_where_values_are(unique):
    key = keys_of(unique)
    keys = [{*map(key, values)} for values in EQUAL]
    assert [len(found) for found in keys] == [1] * len(EQUAL)
    assert len({*itertools.chain(*keys)}) == len(EQUAL)


def test_how_the_arguments_are_passed_does_not_matter():
    key = keys_of()
    assert key({}, x=1, y=2) == key(defaultdict(list), None, y=2, x=1) == key(a={}, x=1, y=2)


def test_a_default_need_not_be_something_that_can_be_sent(app):
    task = app.task(lambda user, since=UNSET: None, unique=True)
    ids = [task.enqueue(*args).id for args in ([1], [1], [1, None], [2])]
    assert ids[0] == ids[1]
    assert len({*ids}) == 3


def test_a_key_is_never_made_from_an_address(app):
    task = app.task(lambda user, since=UNSET: None, unique=lambda user, since: (user, since))
    with pytest.raises(InvalidArguments, match=r"unique= of .* does not identify it"):
        task.enqueue(1)


def test_the_keys_of_ordinary_arguments_are_those_that_are_in_stores_already():
    key = keys_of()
    plain = [1, "a", 1.5, True, b"x", {"k": (1, 2)}, {3}]
    standard = [Decimal("19.99"), UUID(int=1), datetime(2030, 1, 2, tzinfo=UTC)]
    assert [key(value, c=1) for value in (plain, standard, Box(Size.SMALL))] == [
        "t dc5696e66e3bee483aa50a1c5b18deea",
        "t 8e3d18f94d0ae42fc5a0bb3a2834e99d",
        "t 6e4111f5a4702e0d40256ac54c4e1335",
    ]
    assert keys_of(lambda a, b: (a, b))("x", [2, NOON.date()]) == f"t {('x', [2, NOON.date()])}"


PROGRAM = """
import echomq
task = echomq.App("memory://").task(lambda tags, since=object(): None, name="t", unique=True)
tags = {*"abcdefgh"}
print(task.prepare(tags).options.unique)
print(task.using(unique=lambda tags: tags, group=lambda tags: [tags]).prepare(tags).options)
"""


def test_keys_do_not_depend_on_the_process():
    command = [sys.executable, "-c", PROGRAM]
    envs = ({**os.environ, "PYTHONHASHSEED": seed} for seed in "12")
    first, second = (subprocess.check_output(command, env=env) for env in envs)
    assert first == second


def test_a_function_takes_all_the_arguments_in_order_or_some_by_name(app):
    task = app.task(lambda user, text, copies: None)

    def group(function):
        return task.using(group=function).prepare(11, "a", 2).options.group

    assert group(lambda user, words="", n=0: words * n) == "aa"
    assert group(lambda copies, user, /: user - copies) == "9"
    assert group(lambda user, shards=8: user % shards) == "3"


@pytest.mark.parametrize(
    "group",
    [
        lambda a, b, c: f"{a}{b}{c}",
        lambda c, b, a: f"{a}{b}{c}",
        lambda a, /, b, *, c: f"{a}{b}{c}",
        lambda x, y, c: f"{x}{y}{c}",
        lambda *args, c: f"{args[0]}{args[1]}{c}",
    ],
)
def test_a_function_gets_each_calls_own_arguments_however_they_are_passed(app, group):
    task = app.task(group=group)(lambda a, b="B", *, c="C": None)
    for a, b, c in ("123", "456"):
        calls = [task.prepare(a), task.prepare(a, b), task.prepare(a, c=c)]
        calls += [task.prepare(c=c, b=b, a=a), task.prepare(a=a, b=b, c=c)]
        expected = [f"{a}BC", f"{a}{b}C", f"{a}B{c}", a + b + c, a + b + c]
        assert [call.options.group for call in calls] == expected


def test_calls_in_one_group_share_their_options_and_equal_values_may_be_other_groups(app):
    task = app.task(group=lambda tenant: tenant)(lambda tenant: None)
    options = [task.prepare(tenant).options for tenant in (1, True, 1.0, None, 1)]
    assert [each.group for each in options] == ["1", "True", "1.0", None, "1"]
    assert options[0] is options[-1]


def test_each_use_of_a_task_keeps_its_own_options(app):
    task = app.task(group=lambda tenant: tenant)(lambda tenant: None)
    options = [task.using(priority=n).prepare("a").options for n in (1, 2, 1)]
    assert [(each.group, each.priority) for each in options] == [("a", 1), ("a", 2), ("a", 1)]
    assert options[0] is options[-1]
    with pytest.raises(InvalidInput, match="priority must be a whole number"):
        task.using(priority=True)


def test_ever_new_groups_and_delays_take_bounded_memory(app):
    task = app.task(group=lambda tenant: tenant)(lambda tenant: None)
    for n in range(3000):
        assert task.using(delay=n).prepare(n).options.group == str(n)
    assert len(task.derived_options) + len(task.enqueuers) <= 2048
