"""A value arrives equal and of its type, or is refused at enqueue."""

import dataclasses
import enum
import functools
import os
import re
import subprocess
import sys
from collections import Counter, OrderedDict, defaultdict, deque, namedtuple
from collections.abc import Iterable
from datetime import UTC, date, datetime, time, timedelta, timezone, tzinfo
from decimal import Decimal
from fractions import Fraction
from ipaddress import IPv4Interface
from pathlib import Path, PurePosixPath, PureWindowsPath
from typing import Annotated, Generic, Literal, NamedTuple, TypedDict, TypeVar
from uuid import UUID
from zoneinfo import ZoneInfo

import attrs
import msgpack
import msgspec
import numpy
import pydantic
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from echomq import App, InvalidArguments, InvalidInput, JobFailed, gather
from echomq.inspection.previews import of_payload
from echomq.tasks import envelope

T = TypeVar("T")
BERLIN = ZoneInfo("Europe/Berlin")


class Colour(enum.Enum):
    RED = (255, 0, 0)


class Level(enum.IntEnum):
    HIGH = 2


class Access(enum.Flag):
    READ = 1
    WRITE = 2


class Point(NamedTuple):
    x: int
    colour: Colour = Colour.RED


@dataclasses.dataclass(frozen=True, slots=True)
class Line:
    points: "list[Point]"
    next: "Line | None" = None


@dataclasses.dataclass
class Price:
    cents: int

    def __post_init__(self):
        self.cents *= 100


@dataclasses.dataclass
class Box(Generic[T]):
    item: T


class NewJob(pydantic.BaseModel, extra="allow"):
    id: UUID = pydantic.Field(alias="orderId")
    placed: datetime
    level: Level = Level.HIGH
    revision: int = 0

    def model_post_init(self, _):
        self.revision += 1


class Link(pydantic.BaseModel):
    url: pydantic.HttpUrl


class Login(pydantic.BaseModel):
    password: pydantic.SecretStr


class Row(TypedDict):
    price: Price


class Slug(str):
    pass


class Stack(list):
    pass


class Seasonal(tzinfo):
    def utcoffset(self, when):
        return timedelta(hours=2 if when and 4 <= when.month <= 10 else 1)

    def tzname(self, when):
        return "seasonal"


@dataclasses.dataclass
class Lazy:
    value: int = dataclasses.field(init=False)


@dataclasses.dataclass
class Problem(Exception):
    code: int


class SalePrice(Price):
    pass


@attrs.frozen(cache_hash=True)
class Parcel:
    _grams: int = attrs.field(converter=lambda kilos: kilos * 1000)
    colour: Colour = Colour.RED


class Event(msgspec.Struct, frozen=True, kw_only=True):
    level: Level
    note: str | msgspec.UnsetType = msgspec.UNSET


class Doubling(msgspec.Struct):
    n: int

    def __post_init__(self):
        self.n *= 2


class Account(pydantic.BaseModel):
    database: pydantic.PostgresDsn
    site: pydantic.HttpUrl
    key: pydantic.SecretBytes
    pin: pydantic.Secret[int]


class Celsius(float):
    pass


class Route(list[Point]):
    pass


def echo_of(app, hint):
    def echo(value):
        return value

    echo.__annotations__["value"] = hint
    return app.task(echo)


def arrival(task, value):
    return envelope.read(task.prepare(value).payload, task.codec).args[0]


def anatomy(value):
    """Equal for two values only if their types are too, at every level."""
    if isinstance(value, dict):
        return type(value), [anatomy(item) for item in value.items()]
    if isinstance(value, set | frozenset):
        return type(value), sorted(repr(anatomy(item)) for item in value)
    if isinstance(value, list | tuple):
        return type(value), [anatomy(item) for item in value]
    return type(value), repr(value)


STANDARD = [
    *(None, True, -0.0, float("inf"), "ü\U0001f600", "\udcff", b"\xff", bytearray(b"x")),
    *(2**64 - 1, 2**64, 2**70, -(2**63) - 1, Decimal("1.10"), UUID(int=7), 1 + 2j, range(1, 9, 2)),
    *((), (1, (2, [3])), {1, "a"}, frozenset({(1, 2)})),
    {1: "int", None: "none", (1, 2): "tuple", b"k": "bytes", UUID(int=1): "uuid", 1.5: "float"},
    *(Path("/tmp/a b"), PurePosixPath("a/b"), PureWindowsPath("C:/a")),
    *(date(2030, 1, 2), time(1, 2, 3, 4), time(1, tzinfo=UTC), timedelta(-1, 2, 3)),
    *(datetime(2030, 1, 2, 3, 4, 5, 6), datetime.max, datetime(2030, 1, 2, tzinfo=UTC)),
    datetime(2030, 10, 27, 2, 30, fold=1, tzinfo=BERLIN),
    datetime(2030, 1, 2, tzinfo=timezone(timedelta(hours=5, minutes=45), "NPT")),
]

HINTED = [
    (Colour, Colour.RED),
    (Literal[Level.HIGH], Level.HIGH),
    (Access, Access.READ | Access.WRITE),
    (Point | None, Point(1)),
    (Line, Line([Point(1)], Line([]))),
    (Annotated[Price, "net"], Price(2)),
    (Box[Point], Box(Point(1))),
    (dict[Colour, list[Row]], {Colour.RED: [{"price": Price(1)}]}),
    (NewJob, NewJob(orderId=UUID(int=1), placed="2030-01-02T03:04:05+02:00", note=(1, 2))),
    (Link, Link(url="https://example.com/a")),
    (pydantic.RootModel[list[Point]], pydantic.RootModel[list[Point]]([Point(1)])),
    (Login, Login(password="hunter2")),
    (Account, Account(database="postgres://a,b/c", site="https://a.example", key=b"k", pin=1)),
    (pydantic.HttpUrl, pydantic.HttpUrl("https://example.com/a")),
    (Parcel, Parcel(2)),
    (Event, Event(level=Level.HIGH)),
    (deque[Colour], deque([Colour.RED], 3)),
    (defaultdict[str, list], defaultdict(list, a=[1])),
    (Fraction, Fraction(1, 3)),
    (IPv4Interface, IPv4Interface("10.0.0.1/8")),
    (re.Pattern[str], re.compile("a+", re.I)),
    (ZoneInfo, BERLIN),
    (Celsius, Celsius(1.5)),
    (Route, Route([Point(1)])),
    (Slug, Slug("a-b")),
    (Counter[str], Counter("aab")),
    (OrderedDict, OrderedDict(b=1, a=2)),
]


def test_standard_types_reach_the_handler_and_come_back_unchanged(app, drain):
    received = []
    echo = app.task(lambda value: received.append(value) or value)
    handles = [echo.enqueue(value) for value in STANDARD] + [echo.enqueue(value=STANDARD)]
    drain(concurrency=1)
    assert anatomy(received) == anatomy(gather(handles, 0)) == anatomy([*STANDARD, STANDARD])


@pytest.mark.parametrize(("hint", "value"), HINTED, ids=[type(v).__name__ for _, v in HINTED])
def test_a_class_that_a_hint_names_arrives_as_itself(app, drain, hint, value):
    handle = echo_of(app, hint).enqueue(value)
    drain()
    assert handle.result(0) == value
    assert type(handle.result(0)) is type(value)


ZONES = st.sampled_from([None, UTC, BERLIN, timezone(timedelta(seconds=-1))])
LEAVES = st.one_of(
    *(st.none(), st.booleans(), st.integers(), st.integers(-(2**200), 2**200), st.floats()),
    *(st.text(st.characters(exclude_categories=())), st.binary(), st.uuids(), st.dates()),
    *(st.decimals(allow_nan=False), st.timedeltas(), st.sampled_from([Colour.RED, Point(1)])),
    *(st.datetimes(timezones=ZONES), st.times(timezones=ZONES)),
)
KEYS = LEAVES | st.tuples(LEAVES, LEAVES) | st.frozensets(LEAVES, max_size=2)
VALUES = st.recursive(
    LEAVES | st.sets(KEYS, max_size=3),
    lambda inner: st.lists(inner) | st.tuples(inner, inner) | st.dictionaries(KEYS, inner),
    max_leaves=12,
)


@settings(
    derandomize=True,
    max_examples=200,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)
@given(VALUES)
def test_any_nesting_of_them_arrives_unchanged(value):
    assert anatomy(arrival(echo_of(App("memory://"), Point), value)) == anatomy(value)


@pytest.mark.parametrize("year", [1, 999, 2030])
@pytest.mark.parametrize("microsecond", [0, 1, 120_000])
def test_a_datetime_is_stored_as_its_isoformat(app, year, microsecond):
    naive = datetime(year, 1, 2, microsecond=microsecond)
    stored = msgpack.ExtType(9, msgpack.packb([naive.isoformat(), 0, [0, None]]))
    assert app.codec.encode(naive.replace(tzinfo=UTC)) == msgpack.packb(stored)


def test_sizes_and_numbers_take_their_shortest_form(app):
    numbers = [sign * 2**bits + n for sign in (1, -1) for bits in range(63) for n in (-1, 0)]
    sizes = (15, 16, 31, 32, 255, 256, 65_535, 65_536)
    value = [numbers, 1.5, *(unit * size for unit in ("x", b"x", [0]) for size in sizes)]
    assert app.codec.encode(value) == msgpack.packb(value)


@pytest.mark.parametrize("value", [1, [1]])
def test_a_keyword_may_be_a_subclass_of_str(app, value):
    call = app.task(lambda **named: None).prepare(**{Slug("a"): value})
    assert anatomy(call.kwargs) == anatomy({"a": value})


def test_plain_arguments_are_plain_msgpack(app):
    value = {"a": [1, 2.5, None, b"x"]}
    task = echo_of(app, dict)
    assert task.prepare(value).payload == msgpack.packb([task.name, [value], {}])


@pytest.mark.parametrize(
    ("value", "base"),
    [(Slug("a"), "a"), (Level.HIGH, 2), (defaultdict(list, a=[]), {"a": []}), (Stack([1]), [1])],
)
def test_a_subclass_that_no_hint_names_travels_as_its_base(app, value, base):
    assert anatomy(arrival(echo_of(app, object), value)) == anatomy(base)


@pytest.mark.parametrize(
    ("hint", "value", "reason"),
    [
        (object, Point(1), "a Point cannot be sent: name it in the task's type hints"),
        (object, {"deep": [Colour.RED]}, "a Colour cannot be sent"),
        (Seasonal, Seasonal(), "not a dataclass or another class with declared fields"),
        (Price, SalePrice(1), "the hint Price does not cover its subclasses"),
        (type[Price], Price, "only instances travel"),
        (Doubling, Doubling(1), "running its __post_init__ again"),
        (object, numpy.zeros(2), r"pass its \.tolist\(\)"),
        (object, numpy.datetime64(1, "ns"), "no value of Python's own is equal"),
        (object, numpy.datetime64("NaT", "s"), "no value of Python's own is equal"),
        (object, numpy.timedelta64(1, "M"), "no value of Python's own is equal"),
        (object, memoryview(b""), "a memoryview cannot be sent"),
        (object, msgpack.ExtType(1, b"\x90"), "cannot be sent"),
        (datetime, datetime(2030, 7, 1, tzinfo=Seasonal()), "use zoneinfo.ZoneInfo"),
        (defaultdict, defaultdict(lambda: 1), "factory is code"),
        (Lazy, Lazy(), "a field that is not set"),
        (Problem, Problem(1), "extends a built-in type"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_would_change_is_refused_with_the_arguments_name(app, hint, value, reason):
    task = echo_of(app, hint)
    for args, kwargs in (([value], {}), ([], {"value": value})):
        with pytest.raises(InvalidArguments, match=f"argument 'value' of .*echo: .*{reason}"):
            task.enqueue(*args, **kwargs)
    assert app.queue().counts().pending == 0


@pytest.mark.parametrize("wrap", [lambda v: [v], lambda v: (v,), lambda v: {1: v}, Box])
def test_a_value_may_nest_a_hundred_levels(app, wrap):
    task, value = echo_of(app, Box), 1
    for _ in range(100):
        value = wrap(value)
    assert arrival(task, value) == value
    with pytest.raises(InvalidArguments, match="limit of 100 levels"):
        task.prepare(wrap(value))


def test_a_value_that_contains_itself_is_refused(app):
    loop = []
    loop.append(loop)
    with pytest.raises(InvalidArguments, match="contains itself"):
        echo_of(app, list).prepare(loop)


def test_a_registered_class_needs_no_hint(app):
    app.register(Price)
    app.register(Fraction, encode=Fraction.as_integer_ratio, decode=lambda pair: Fraction(*pair))
    value = [Price(1), Fraction(1, 3)]
    assert anatomy(arrival(echo_of(app, object), value)) == anatomy(value)
    with pytest.raises(InvalidInput, match="takes both encode= and decode="):
        app.register(Seasonal)


def stored(task, name, parts):
    instance = msgpack.ExtType(64, msgpack.packb([name, parts]))
    return msgpack.packb([task.name, [instance], {}])


def test_a_name_in_a_payload_is_never_imported(app, drain, tmp_path, monkeypatch):
    (tmp_path / "uninvited.py").write_text("class Guest(dict): ...")
    monkeypatch.syspath_prepend(tmp_path)
    receipt = app.queue().enqueue(stored(echo_of(app, object), "uninvited.Guest", {}))
    drain()
    status = app.handle(receipt.id).status()
    assert status.state == "scheduled"
    assert "uninvited.Guest, which no type hint or registration" in status.last_error
    assert "uninvited" not in sys.modules


@pytest.mark.parametrize("kind", ["dataclass", "named tuple", "model"])
def test_a_waiting_job_survives_changes_to_its_class(app, kind):
    body = {"__annotations__": {"x": int, "added": int}, "added": 5, "__module__": __name__}
    cls = {
        "dataclass": lambda: dataclasses.dataclass(type("Item", (), body)),
        "named tuple": lambda: namedtuple("Item", "x added", defaults=[5]),
        "model": lambda: type("Item", (pydantic.BaseModel,), body),
    }[kind]()
    task = echo_of(app, cls)

    def read(fields):
        parts = [fields, [*fields], None, None] if kind == "model" else fields
        return envelope.read(stored(task, "old_module.Item", parts), task.codec).args[0]

    assert read({"x": 1, "removed": 2}) == cls(x=1)
    with pytest.raises(ValueError, match="Item was stored without its field 'x'"):
        read({"added": 1})


def test_json_arguments_become_what_the_hints_name(app, drain):
    @app.task
    def typed(day: date, where: Path, link: Link, numbers: Iterable[int], *levels: Level, **more):
        return day, where, link, numbers, levels, more

    args = ["2030-01-02", "/a", {"url": "https://example.com/"}, [1], 2]
    good, bad = (
        app.handle(app.queue().enqueue(envelope.as_json(typed.name, a, {"k": 1}), keep=60).id)
        for a in (args, ["never", *args[1:]])
    )
    drain()
    link = Link(url="https://example.com/")
    expected = date(2030, 1, 2), Path("/a"), link, [1], (Level.HIGH,), {"k": 1}
    assert anatomy(good.result(0)) == anatomy(expected)
    with pytest.raises(JobFailed, match="argument 'day'"):
        bad.result(0)


@pytest.mark.parametrize(
    ("value", "plain"),
    [
        (numpy.mean([1, 2]), 1.5),
        (numpy.float32(0.5), 0.5),
        (numpy.longdouble(0.25), 0.25),
        (numpy.uint64(2**64 - 1), 2**64 - 1),
        (numpy.True_, True),
        (numpy.complex64(1j), 1j),
        (numpy.str_("a"), "a"),
        (numpy.bytes_(b"a"), b"a"),
        (numpy.datetime64("2030-01-02"), date(2030, 1, 2)),
        (numpy.datetime64("2030-01-02T03:04:05", "ns"), datetime(2030, 1, 2, 3, 4, 5)),
        (numpy.timedelta64(5000, "ns"), timedelta(microseconds=5)),
        ({numpy.int8(1): (numpy.float16(2),)}, {1: (2.0,)}),
    ],
    ids=repr,
)
def test_numpys_scalars_travel_as_pythons(value, plain):
    task = echo_of(App("memory://"), type(value))
    assert anatomy(arrival(task, value)) == anatomy(plain)


def test_a_task_may_return_numpys_numbers(app, drain):
    mean = app.task(lambda n: numpy.mean([n, 2]), cost=lambda n: numpy.int64(n))
    handle = mean.enqueue(1)
    drain()
    assert anatomy(handle.result(0)) == anatomy(1.5)


def test_a_secret_is_shown_in_no_preview_or_error(app, drain):
    class Strict(Login):
        user: str

    task = echo_of(app, Strict)
    _, shown, _ = of_payload(task.prepare(Strict(user="ada", password="hunter2")).payload)
    assert "ada" in shown.text
    assert "hunter2" not in f"{shown.text} {shown.data}"
    id = app.queue().enqueue(envelope.as_json(task.name, [{"password": "hunter2"}], {})).id
    drain()
    [fault] = app.queue().errors(id)
    assert "Strict.user: Field required" in fault.error
    assert "hunter2" not in fault.error + fault.traceback


def test_a_model_that_can_be_stored_as_json_still_is(app):
    task = echo_of(app, Link)
    [instance] = msgpack.unpackb(task.prepare(Link(url="https://example.com/")).payload)[1]
    assert msgpack.unpackb(instance.data)[1] == '{"url":"https://example.com/"}'


def test_a_model_is_not_stored_as_json_if_that_would_lose_a_zone(app):
    class Visit(Link):
        at: datetime

    visit = Visit(url="https://example.com/", at=datetime(2030, 1, 2, tzinfo=BERLIN))
    assert arrival(echo_of(app, Visit), visit).at.tzinfo is BERLIN


def test_hints_count_through_partials_methods_and_callable_objects(app, drain):
    class Shop:
        def __call__(self, tag, login: Login) -> Point:
            return Point(len(login.password))

    functions = functools.partial(Shop(), "a"), functools.partial(Shop().__call__, "a")
    tasks = [app.task(function, name=str(n)) for n, function in enumerate(functions)]
    handles = [task.enqueue(Login(password="abc")) for task in tasks]
    drain()
    assert anatomy(gather(handles, 0)) == anatomy([Point(3)] * 2)


THREADS = """
import sys
from concurrent.futures import ThreadPoolExecutor
import msgpack, echomq

task = echomq.App("memory://").task(lambda *values: None, name="t")
sys.setswitchinterval(1e-5)

def wrong(thread):
    calls = ([thread, n, "x" * thread] for n in range(2000))
    return sum(task.prepare(*args).payload != msgpack.packb(["t", args, {}]) for args in calls)

print(sum(ThreadPoolExecutor(4).map(wrong, range(4))))
"""


def test_threads_do_not_share_an_encoder_that_is_written_in_python():
    env = {**os.environ, "MSGPACK_PUREPYTHON": "1"}
    assert subprocess.check_output([sys.executable, "-c", THREADS], env=env) == b"0\n"
