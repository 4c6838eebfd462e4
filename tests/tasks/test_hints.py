"""Hints that are lazy, or that cannot be resolved in whole or in part."""

import enum
import sys
import types
from collections import defaultdict
from http import HTTPStatus

import pytest

from echomq import InvalidArguments, JobFailed
from echomq.tasks import envelope

PRELUDE = """
import dataclasses, enum, os, typing

if typing.TYPE_CHECKING:
    from collections.abc import Sequence
    from elsewhere import Level, Level as Rank, Page, Session, models

class Known(enum.IntEnum):
    ONE = 1
"""
LAZY = "from __future__ import annotations"
needs_314 = pytest.mark.skipif(sys.version_info < (3, 14), reason="annotations are not deferred")


class Level(enum.IntEnum):
    HIGH = 2


@pytest.fixture(params=[LAZY, pytest.param("", marks=needs_314)], ids=["strings", "deferred"])
def load(request, app, monkeypatch):
    def load(source):
        module = types.ModuleType("hinted")
        module.app = app
        monkeypatch.setitem(sys.modules, "hinted", module)
        exec(f"{request.param}\n{PRELUDE}\n{source}", vars(module))
        return module

    return load


def echo(hint):
    return f"@app.task\ndef echo(value: {hint}): return repr(value)"


@pytest.mark.parametrize(
    ("hint", "name"),
    [
        ("Level", "Level"),
        ("Rank | None", "Rank"),
        ("models.Level", "models.Level"),
        ("os.Level", "os.Level"),
        ("list[Known | Level]", "Level"),
        ("typing.Optional['Level']", "Level"),
        ("typing.Literal[Level.HIGH]", "Level.HIGH"),
    ],
)
def test_a_value_that_needs_a_missing_import_is_refused_with_its_name(load, hint, name):
    task = load(echo(hint)).echo
    with pytest.raises(InvalidArguments, match=f"'value'.*names {name}, .*TYPE_CHECKING"):
        task.enqueue([Level.HIGH])
    assert task.enqueue(2)


@pytest.mark.parametrize(
    "hint",
    [
        "list[Known | Level]",
        "Sequence[Known]",
        "Page[Known]",
        "list[os.Missing | Known]",
        "typing.Annotated[list[Known], Session(1)]",
    ],
)
def test_the_part_of_a_hint_that_resolves_still_counts(load, drain, hint):
    module = load(echo(hint))
    handle = module.echo.enqueue([module.Known.ONE])
    drain()
    assert handle.result(0) == "[<Known.ONE: 1>]"


def test_a_missing_import_does_not_stop_values_that_do_not_need_it(load, drain):
    module = load("@app.task\ndef f(a: int, b: Page, c: Session = None): return repr([a, b])")
    handle = module.f.enqueue(HTTPStatus.OK, defaultdict(list))
    drain()
    assert handle.result(0) == "[200, {}]"


def test_fields_results_and_json_are_refused_likewise(app, load, drain):
    module = load(
        "@dataclasses.dataclass\nclass Alarm:\n    level: Rank\n"
        "@app.task\ndef ring(alarm: Alarm): ...\n"
        "@app.task\ndef measure() -> Rank: return found\n" + echo("Level")
    )
    module.found = Level.HIGH
    with pytest.raises(InvalidArguments, match="names Rank"):
        module.ring.enqueue(module.Alarm(Level.HIGH))
    raw = app.queue().enqueue(envelope.as_json(module.echo.name, [2], {}))
    result = module.measure.enqueue()
    drain()
    for handle, name in ((result, "Rank"), (app.handle(raw.id), "Level")):
        with pytest.raises(JobFailed, match=f"names {name}"):
            handle.result(0)


def test_a_registered_class_needs_no_import(app, load, drain):
    task = load(echo("Level")).echo
    app.register(Level)
    handle = task.enqueue(Level.HIGH)
    drain()
    assert handle.result(0) == repr(Level.HIGH)


FURTHER_DOWN = """
import functools

def tenant(order: Order) -> Later: return order.line.name

def logged(function):
    @functools.wraps(function)
    def wrapper(*args: Later, **kwargs): return function(*args, **kwargs)
    return wrapper

@app.task(group=tenant, unique=True)
@logged
def ship(order: Order) -> Order: return order

@app.batch(wait=0)
def ship_all(orders: list[Order]) -> list[Order]: return orders

@dataclasses.dataclass
class Order:
    line: Later

class Later(enum.IntEnum):
    ONE = 1
"""


def test_a_hint_may_name_a_class_that_is_defined_further_down(load, drain):
    module = load(FURTHER_DOWN)
    order = module.Order(module.Later.ONE)
    handles = [module.ship.enqueue(order), module.ship_all.enqueue(order)]
    drain()
    assert [repr(handle.result(0)) for handle in handles] == [repr(order)] * 2


@pytest.mark.skipif(sys.version_info < (3, 12), reason="it has no type statement")
def test_aliases_and_type_parameters_count(load, drain):
    module = load(
        "type Tree = Known | list[Tree]\ntype Broken = Level | None\n"
        "@app.task\ndef f[T: Tree](a: T, b: Broken = None): return repr(a)"
    )
    handle = module.f.enqueue([module.Known.ONE])
    with pytest.raises(InvalidArguments, match="names Level"):
        module.f.enqueue([], Level.HIGH)
    drain()
    assert handle.result(0) == "[<Known.ONE: 1>]"


def test_a_local_class_that_the_function_uses_is_found(app, drain):
    class Size(enum.IntEnum):
        SMALL = 1

    @app.task
    def is_small(size: "Size"):
        return size is Size.SMALL

    handle = is_small.enqueue(Size.SMALL)
    drain()
    assert handle.result(0) is True
