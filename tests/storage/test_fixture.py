"""Every release must open and drain what each format version stored."""

import json
import re
from datetime import timedelta
from pathlib import Path

import msgpack
import pytest

import echomq
from echomq import model
from echomq.backends.valkey.rows import FORMAT
from echomq.tasks.codec.values import FORMS
from echomq.testing import FakeClock
from tests.storage.sample import LARGE, QUEUES, UPLOADED, VALUES, WRITTEN_AT, Sample
from tools import dump_fixture
from tools.servers import Server

ROOT = Path(__file__).parents[2]
LUA = "".join(file.read_text() for file in (ROOT / "lua").rglob("*.lua"))
KEYS = set(re.findall(r"\bK\.(\w+)", re.sub(r"--.*", "", LUA))) - {"registry", "sender"} | {
    "queues"
}

STATES = {
    "completed": ["completed", "large result", "charged"],
    "dead": ["dead"],
    "cancelled": ["cancelled"],
    "active": ["active", "cancelling", "first in line"],
    "scheduled": ["asleep", "retrying", "delayed", "expiring", "debounced", "needs later"],
    "blocked": ["awaiting", "parent", "flow", "half-written"],
}
RESULTS = {  # Any other job returns its label.
    "large result": LARGE,
    "large payload": LARGE,
    "stowed payload": UPLOADED,
    "typed": VALUES,
    "awaiting": ["drafted", "late"],
    "signalled": ["drafted", "early"],
    "asleep": "rested",
    "parent": ["child"],
    "flow": ["done", "pending"],
    "headers": {"trace": "1"},
}


@pytest.fixture(scope="module")
def fresh():
    return dump_fixture.generate()


@pytest.fixture(params=[*range(1, FORMAT + 1), "fresh"])
def dump(request):
    if request.param == "fresh":
        return request.getfixturevalue("fresh")
    return json.loads((dump_fixture.FOLDER / f"format-{request.param}.json").read_text())


@pytest.fixture
def clock():
    return FakeClock(WRITTEN_AT + timedelta(seconds=3))


@pytest.fixture
def sample(dump, clock):
    with Server() as server:
        dump_fixture.load(dump, server)
        sample = Sample(server.url, clock)
        sample.server = server
        with sample.app:
            yield sample


@pytest.fixture
def jobs(dump, sample):
    return {label: sample.app.handle(id, queue) for label, (queue, id) in dump["jobs"].items()}


def test_it_opens(dump, sample, jobs):
    app, states = sample.app, {label: state for state in STATES for label in STATES[state]}
    assert {label: job.status().state for label, job in jobs.items()} == {
        label: states.get(label, "pending") for label in jobs
    }
    assert app.bus.queue_names() == sorted(dump["keys"]["echomq:{#}:queues"]["hash"])
    assert app.handle(jobs["completed"].id).result(0) == "completed"
    assert jobs["active"].status().progress == {"done": 3}
    with pytest.raises(echomq.JobFailed, match="ValueError: bad") as caught:
        jobs["dead"].result(0)
    assert caught.value.traceback == "its traceback"
    assert [(s.name, s.declared) for s in app.schedules("main")] == [
        ("hourly", False),
        ("nightly", True),
    ]
    limits = app.bus.backend.run("limited", model.Stats())
    assert (limits.own.concurrency, limits.own.rate[0], limits.defaults.ordered) == (3, 100, True)
    for key in ("unique", "throttled"):
        assert sample.echo.using(unique=key).enqueue("again").id == jobs[key].id
    assert sample.echo.enqueue("new").id > jobs["half-written"].id  # The last that was minted.


def test_it_drains(sample, jobs, clock):
    jobs["awaiting"].signal("go", "late")
    jobs["dead"].replay()
    clock.advance(timedelta(hours=3))
    for name in QUEUES:
        sample.app.queue(name).reap()
    sample.work()
    assert jobs["paused"].status().state == "pending"
    sample.app.queue("limited").group("paused").resume()
    sample.work()

    for label in ("cancelled", "cancelling", "expiring"):
        with pytest.raises(echomq.JobCancelled):
            jobs.pop(label).result(0)
    with pytest.raises(echomq.ResultExpired):
        jobs.pop("half-written").status()
    results = {label: job.result(0) for label, job in jobs.items()}
    assert results == {label: RESULTS.get(label, label) for label in jobs}
    assert [*map(repr, results["typed"])] == [*map(repr, VALUES)]
    log = sample.log
    assert log[0] == "urgent"
    assert [entry for entry in log if "in line" in entry] == [
        f"{place} in line" for place in ("first", "second", "third")
    ]
    once = ["drafted", "hourly", "nightly"]  # The other draft was saved, and is not made again.
    assert [log.count(entry) for entry in once] == [1, 1, 1]
    assert not {"completed", "done", "never admitted"} & set(map(str, log))
    assert all(sample.app.queue(name).counts()[:5] == (0, 0, 0, 0, 0) for name in QUEUES)
    assert not sample.server.call("KEYS", "*:outbox")


@pytest.mark.parametrize("dump", [*range(2, FORMAT + 1), "fresh"], indirect=True)
def test_its_limiters_weights_and_caps_are_in_force(sample, jobs):
    api, backend = sample.api.status(), sample.app.bus.backend
    assert (api.active, api.used["1000/h"]) == (1, 5 + 2)
    assert sample.tenant.using(key="large").status().concurrency == 5
    assert sample.tenant.using(key="held").status().held_until
    [(_, free)] = backend.run("limited", model.Groups(["free"]))
    calls = backend.run("calls", model.Stats())
    assert (free.weight, free.max_pending) == (3, 10)
    assert (calls.own.max_pending, calls.defaults.max_pending) == (100, 50)
    sample.work("calls")
    assert sample.log == []


def records(dump, key):
    fields = dump["keys"][key]["hash"]
    return {name: msgpack.unpackb(value.encode("latin-1")) for name, value in fields.items()}


def test_the_sample_has_every_kind_of_waiting_for_a_limiter(fresh):
    entries = records(fresh, "echomq:{calls}:subqueues").values()
    assert {entry["place"][0] for entry in entries if "place" in entry} == {"s", "k", "g"}
    assert {field for entry in entries for field in entry} >= {"closed", "offered"}
    limiters = records(fresh, "echomq:{#limiters}:limiters").values()
    fields = {field for limiter in limiters for field in limiter}
    brief = {"paused", "credit", "part_ends", "part_left"}
    assert fields == {*model.state.SharedLimiter._fields} - brief


def test_only_a_queue_whose_jobs_have_needed_a_limiter_has_left_format_1(fresh):
    formats = {name: fresh["keys"][f"echomq:{{{name}}}:meta"]["hash"]["format"] for name in QUEUES}
    assert formats == dict.fromkeys(QUEUES, "1") | {"calls": "2"}


def test_the_sample_has_every_kind_of_key_and_of_value(fresh):
    assert {name.rpartition(":")[2] for name in fresh["keys"]} == KEYS
    assert {*map(type, VALUES)} >= FORMS.keys()


def test_the_docs_name_every_key_and_extension_code():
    page = (ROOT / "docs/reference/storage.md").read_text()
    assert set(re.findall(r"^\| `(\w+)` \| (?:hash|sorted set|list|set) \|", page, re.M)) == KEYS
    for kind, form in FORMS.items():
        name = "Path" if kind is type(Path()) else kind.__name__
        assert f"| {form.code} | `{name}` |" in page
