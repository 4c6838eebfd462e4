"""Random typed signatures and values: each arrives equal and of its type, or is refused."""

import dataclasses
import enum
import functools
import random
import sys
import types
from collections import Counter, OrderedDict, deque, namedtuple
from datetime import date, datetime, timedelta
from decimal import Decimal
from fractions import Fraction
from typing import TypedDict
from uuid import UUID
from zoneinfo import ZoneInfo

import attrs
import msgspec
import pydantic
import pytest

from echomq import App, InvalidArguments, Worker

BERLIN = ZoneInfo("Europe/Berlin")
Hidden = enum.IntEnum("Hidden", "A B")  # No generated module imports it.
Opaque = type("Opaque", (), {})  # It declares no fields.

LEAVES = [
    (int, lambda r: r.choice([0, -1, 2**63, -(2**63) - 1, r.getrandbits(90)])),
    (float, lambda r: r.choice([-0.0, 1.0, float("inf"), r.random()])),
    (bool, lambda r: r.random() < 0.5),
    (str, lambda r: r.choice(["", "ü", "\udcff", "x" * 40])),
    (bytes, lambda r: r.randbytes(3)),
    (Decimal, lambda r: Decimal(r.randrange(1000)).scaleb(-2)),
    (Fraction, lambda r: Fraction(r.randrange(9), 7)),
    (UUID, lambda r: UUID(int=r.getrandbits(128))),
    (date, lambda r: date.fromordinal(r.randrange(1, 10**6))),
    (datetime, lambda r: datetime.fromtimestamp(r.randrange(2**31), r.choice([None, BERLIN]))),
    (timedelta, lambda r: timedelta(r.uniform(-9, 9))),
    (pydantic.SecretStr, lambda r: pydantic.SecretStr(str(r.random()))),
]


RECORDS = [
    lambda name, fields: dataclasses.make_dataclass(name, fields.items()),
    lambda name, fields: dataclasses.make_dataclass(name, fields.items(), frozen=True, slots=True),
    lambda name, fields: attrs.define(type(name, (), {"__annotations__": fields})),
    lambda name, fields: type(name, (namedtuple(name, fields),), {"__annotations__": fields}),
    lambda name, fields: types.new_class(
        name,
        (TypedDict,),
        None,
        lambda body: body.update(__module__="generated", __annotations__=fields),
    ),
    lambda name, fields: msgspec.defstruct(name, fields.items()),
]


class Program:
    """A module of random classes. A hint is its text, with a function that makes values of it."""

    def __init__(self, seed):
        self.random, self.module = random.Random(seed), types.ModuleType("generated")
        self.unsendable = 0  # How many such values have been made.

    def name(self, value):
        name = f"T{len(vars(self.module))}"
        setattr(self.module, name, value(name) if isinstance(value, types.FunctionType) else value)
        return name, getattr(self.module, name)

    def own(self, make):
        name, cls = self.name(make)
        cls.__module__ = self.module.__name__
        return name, cls

    def leaf(self):
        r = self.random
        if r.random() < 0.6:
            cls, make = r.choice(LEAVES)
            return self.name(cls)[0], lambda: make(r)
        if r.random() < 0.3:
            base, value = r.choice([(str, "a"), (int, 7), (float, 0.5), (bytes, b"a")])
            name, cls = self.own(lambda name: type(name, (base,), {}))
            return name, lambda: cls(value)
        kind = r.choice([enum.Enum, enum.IntEnum, enum.StrEnum, enum.Flag, enum.IntFlag])
        name, cls = self.own(lambda name: kind(name, "A B"))
        members = [*cls, cls.A | cls.B, cls(0)] if issubclass(cls, enum.Flag) else [*cls]
        return name, lambda: r.choice(members)

    def refused(self):
        def make():
            self.unsendable += 1
            return value

        opaque = self.name(Opaque)[0], Opaque()
        hint, value = self.random.choice([("Hidden", Hidden.A), ("Alias", Hidden.B), opaque])
        return hint, make

    def hint(self, depth=3, sendable=False):
        r = self.random
        if not depth or r.random() < 0.25:
            return self.leaf() if sendable or r.random() < 0.9 else self.refused()
        (a, one), (b, other) = self.hint(depth - 1, sendable), self.hint(depth - 1, sendable)
        key, make_key = self.leaf()

        def some(make):
            return [make() for _ in range(r.randrange(3))]

        def record():
            name, cls = self.own(lambda name: r.choice(RECORDS)(name, {"a": a, "b": b}))
            return name, lambda: cls(a=one(), b=other())

        def model():
            name, cls = self.own(lambda name: type(name, (pydantic.BaseModel,), body))
            return name, lambda: cls.model_construct(a=one())

        def mapping(cls):
            name = self.name(cls)[0]
            return f"{name}[{key}, {a}]", lambda: cls(
                {k: one() for k in dict.fromkeys(some(make_key))}
            )

        body = {"__annotations__": {"a": a}, "__module__": self.module.__name__}
        body["model_config"] = {"arbitrary_types_allowed": True, "defer_build": True}
        return r.choice(
            [
                *(record, record, model, lambda: mapping(dict), lambda: mapping(OrderedDict)),
                lambda: (f"list[{a}]", lambda: some(one)),
                lambda: (f"tuple[{a}, {b}]", lambda: (one(), other())),
                lambda: (f"{a} | {b} | None", lambda: r.choice([one, other, lambda: None])()),
                lambda: (f"Annotated[{a}, 'note']", one),
                lambda: (f"frozenset[{key}]", lambda: frozenset(some(make_key))),
                lambda: (f"{self.name(deque)[0]}[{a}]", lambda: deque(some(one), 5)),
                lambda: (f"{self.name(Counter)[0]}[{key}]", lambda: Counter(some(make_key))),
            ]
        )()

    def function(self):
        """A function that records its arguments and returns the first, and a maker of calls."""
        r = self.random
        hints = [self.hint(sendable=n == 0) for n in range(5)]
        a, b, c, d, e = (repr(text) for text, _ in hints)
        source = f"""
def f(session, a: {a}, /, b: {b}, *c: {c}, d: {d}, **e: {e}) -> {a}:
    received.append([a, b, c, d, e])
    return a
"""
        self.module.received = []
        exec(source, vars(self.module))

        def call():
            a, b, c, d, e = (make for _, make in hints)
            values = [a(), b(), tuple(c() for _ in range(r.randrange(2))), d(), {"k": e()}]
            first, second, more, keyword, rest = values
            if more or r.random() < 0.5:
                return values, (first, second, *more), {"d": keyword, **rest}
            return values, (first,), {"b": second, "d": keyword, **rest}

        return r.choice([supplied, hidden, lambda f: functools.partial(f, None)])(
            self.module.f
        ), call


def supplied(function):
    @functools.wraps(function)
    def wrapper(*args, **kwargs):
        return function(None, *args, **kwargs)

    return wrapper


def hidden(function):
    return functools.wraps(function)(lambda *args, **kwargs: function(*(None, *args), **kwargs))


def anatomy(value):
    """Equal for two values only if they are, and their types too, at every level."""
    if isinstance(value, dict):
        parts = [*map(anatomy, value.items())]
    elif isinstance(value, frozenset):
        parts = sorted(map(anatomy, value), key=repr)
    elif isinstance(value, list | tuple | deque):
        parts = [*map(anatomy, value)]
    elif isinstance(value, pydantic.SecretStr):
        parts = value.get_secret_value()
    elif hasattr(value, "a"):
        parts = anatomy([value.a, getattr(value, "b", None)])
    else:
        parts = repr(value), value
    return type(value), parts


@pytest.mark.parametrize("seeds", [range(n, n + 40) for n in range(0, 120, 40)], ids=str)
def test_each_value_arrives_equal_and_of_its_type_or_is_refused_at_enqueue(seeds, monkeypatch):
    outcomes = Counter()
    for seed in seeds:
        program = Program(seed)
        monkeypatch.setitem(sys.modules, "generated", program.module)
        function, call = program.function()
        with App("memory://") as app:
            task, sent, handles = app.task(function, name="f"), [], []
            for _ in range(3):
                before = program.unsendable
                values, args, kwargs = call()
                if program.unsendable > before:
                    with pytest.raises(InvalidArguments, match="cannot be sent"):
                        task.enqueue(*args, **kwargs)
                    outcomes["refused"] += 1
                else:
                    handles.append(task.enqueue(*args, **kwargs))
                    sent.append(values)
            Worker(app, concurrency=1).run(burst=True)
            results = [handle.result(0) for handle in handles]
        assert anatomy(program.module.received) == anatomy(sent), seed
        assert anatomy(results) == anatomy([values[0] for values in sent]), seed
        outcomes["arrived"] += len(sent)
    assert min(outcomes["arrived"], outcomes["refused"]) > 10
