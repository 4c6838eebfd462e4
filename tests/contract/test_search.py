"""Tags, searches, and the record of each attempt."""

import asyncio
import json
from dataclasses import dataclass
from datetime import UTC, date, datetime, timedelta
from decimal import Decimal
from uuid import UUID

import msgpack
import pytest
from pydantic import SecretStr

import echomq
from echomq import InvalidInput, TooLarge, inspection, model
from echomq.model import Options, RunStart
from echomq.model.job import SECOND
from echomq.model.tuning import BATCH, MAX_NAMES, MAX_RUNS, SCAN_BATCH

ADA = {"customer": "ada"}
ORDER = UUID("12345678-1234-5678-1234-567812345678")


@dataclass
class Login:
    user: str
    password: SecretStr


@pytest.fixture
def app(backend_url, clock):
    with echomq.App(backend_url, clock=clock) as app:
        yield app


def found(app, **criteria):
    return [handle.id for handle in app.find(**criteria)]


def end(queue, how):
    job = queue.claim()
    getattr(queue, how)(job.id, job.attempts)
    return job.id


ROUTES = {
    "completed": lambda queue, id, clock: end(queue, "complete"),
    "cancelled": lambda queue, id, clock: queue.cancel(id),
    "removed": lambda queue, id, clock: queue.remove(id),
    "purged": lambda queue, id, clock: queue.purge(),
    "too long dead": lambda queue, id, clock: (end(queue, "fail"), queue.limit_dead(count=0)),
}


@pytest.mark.parametrize("route", ROUTES.values(), ids=ROUTES)
@pytest.mark.parametrize("options", [{}, {"keep": 5}, {"group": "g", "keep": 5}], ids=str)
def test_a_tag_goes_with_its_job(queue, clock, stored, route, options):
    id = queue.enqueue(b"x", tags={"b": 2, "a": "é"}, **options).id
    assert queue.get(id).tags == (("a", "é"), ("b", "2"))
    assert "tags" in stored()
    route(queue, id, clock)
    clock.advance(6)
    queue.promote()
    assert stored() == set()


def test_a_debounced_job_takes_the_tags_of_its_new_payload(app):
    for name in ("old", "new"):
        id = app.queue().enqueue(b"x", unique="k", debounce=5, tags={"v": name}).id
    assert (found(app, tags={"v": "old"}), found(app, tags={"v": "new"})) == ([], [id])


@pytest.mark.parametrize(
    ("tags", "error"),
    [
        (["a"], "must be a mapping"),
        ({"": "x"}, "not empty"),
        ({"a=b": "x"}, "may not hold ="),
        ({"a": "x\0"}, "NUL"),
        ({"a": 1.5}, "not float"),
        ({"a": SecretStr("x")}, "not SecretStr"),
        ({"a" * 65: "x"}, "limit of 64 bytes"),
        ({"a": "é" * 129}, "limit of 256 bytes"),
        (dict.fromkeys("abcdefghijk", 1), "limit of 10"),
    ],
)
def test_bad_tags_are_refused(tags, error):
    with pytest.raises((InvalidInput, TooLarge), match=error):
        echomq.connect("memory://").queue().enqueue(b"x", tags=tags)


@pytest.mark.parametrize(
    "criteria",
    [{"tags": {}}, {"tags": {"a": None, "b": 1}}, {"text": ""}, {"task": ""}, {"tag": ADA}],
    ids=str,
)
def test_an_empty_criterion_does_not_choose_every_job(criteria):
    with pytest.raises(InvalidInput):
        echomq.App("memory://").find(**criteria)


@pytest.mark.parametrize("by", [{"tags": ADA}, {"text": "ADA"}, {}], ids=str)
def test_jobs_come_newest_first_in_any_state_and_queue(app, clock, by):
    ids, times = [], []
    for name, how in zip("abab", ["complete", "fail", "extend", "release"], strict=True):
        times.append(datetime.fromtimestamp(clock(), UTC))
        app.queue(name).enqueue(b"for ada", tags=ADA, keep=100, group=how)
        ids.append(end(app.queue(name), how))
        clock.advance(1)
    if by:
        app.queue("a").enqueue(b"other", tags={"customer": "adam"})
    assert found(app, **by) == ids[::-1]
    assert found(app, **by, since=times[1], until=times[3]) == [ids[2], ids[1]]
    assert found(app, **by, state="dead") == [ids[1]]
    assert found(app, **by, state="pending", queue="b") == [ids[3]]
    assert found(app, **by, since=datetime(2199, 1, 1, tzinfo=UTC)) == []
    clock.advance(100)
    assert ids[0] not in found(app, **by)

    async def collect():
        return [handle.id async for handle in app.afind(**by)]

    assert asyncio.run(collect()) == ids[:0:-1]


def test_a_tag_is_read_lazily_and_by_the_rarer_of_two(app):
    queue = app.queue()
    rare = queue.enqueue(b"x", tags={**ADA, "order": 7}).id
    newest = queue.enqueue_many([b"x"] * BATCH * 2, tags=ADA)[-1].id
    search = app.find(tags=ADA)
    assert (search.scanned, next(search).id, search.scanned) == (0, newest, BATCH)
    search = app.find(tags={**ADA, "order": "7"})
    assert ([handle.id for handle in search], search.scanned) == ([rare], 1)


def test_two_common_tags_skip_what_only_one_has(app):
    queue, both = app.queue(), []
    for name in "aba":
        both.append(queue.enqueue(b"x", tags={"a": 1, "b": 1}).id)
        queue.enqueue_many([b"x"] * (BATCH + 1), tags={name: 1})
    assert found(app, tags={"a": 1, "b": 1}) == both[::-1]


@pytest.mark.parametrize("by", [{"tags": ADA}, {}, {"state": "pending"}], ids=str)
def test_no_job_is_skipped_or_repeated_while_others_change(app, by):
    queue = app.queue()
    queue.enqueue_many([b"moves"] * 400, tags=ADA, priority=1)
    stay = [r.id for g in (None, "g") for r in queue.enqueue_many([b"x"] * 600, tags=ADA, group=g)]
    search, seen = app.find(**by), []
    for page in echomq.styles.iterate(search.pages(echomq.styles.BLOCKING)):
        seen += [match.id for match in page]
        for n, job in enumerate(queue.claim_many(40)):
            queue.fail(job.id, job.attempts) if n % 2 else queue.remove(job.id)
        queue.enqueue_many([b"new"] * 150, tags=ADA, priority=-1)
    assert len(stay) > SCAN_BATCH * 2
    assert len(seen) == len({*seen})
    assert {*stay} <= {*seen}


def test_text_is_sought_in_the_arguments_alone(app):
    def handler(value: object = None, login: Login | None = None):
        pass

    task = app.task(handler, name="shop.invoice")
    jobs = {
        "zoë@": task.enqueue({"to": ["ZOË@example.com"]}),
        "4711": task.enqueue(4711),
        "2.5": task.enqueue((2.5,)),
        str(ORDER): task.enqueue(ORDER),
        "2031-05": task.enqueue(date(2031, 5, 6)),
        "19.99": task.enqueue(Decimal("19.99")),
        "long": task.enqueue("x" * 600 + "long"),
        "huge": task.enqueue("x" * 20_000 + "huge"),
        "grace": task.enqueue(login=Login("grace", SecretStr("hunter2"))),
        'é"': app.queue().enqueue(json.dumps(["other", ['café"'], {}]).encode()),
        "object": app.queue().enqueue(b'{"key": "object"}'),
        "raw": app.queue().enqueue(b"\xff raw"),
    }
    unreadable = ["broken", ["hunter2", msgpack.ExtType(7, msgpack.packb("no number"))], {}]
    app.queue().enqueue(msgpack.packb(unreadable))
    task.using(headers={"trace": "header"}).enqueue([ord("q"), ord("z"), 47110])
    assert {text: found(app, text=text) for text in jobs} == {t: [j.id] for t, j in jobs.items()}
    for text in ("hunter2", "secret", "invoice", "header", "qz", "Login", "471", "u00e9"):
        assert found(app, text=text) == [], text
    assert found(app, task="other") == [jobs['é"'].id]
    assert len(found(app, task=task)) == len(found(app, task="invoice")) == 10
    assert found(app, task="voice") == []
    search = app.find(text="huge", task=task)
    assert (search.count(), search.scanned, search.total) == (1, 14, 14)


def test_cancel_and_replay_touch_only_the_jobs_that_were_counted(app):
    queue = app.queue()
    queue.enqueue_many([b"x"] * 3, tags=ADA, keep=60)
    dead, _ = end(queue, "fail"), end(queue, "complete")
    other = queue.enqueue(b"x").id
    assert app.find(tags=ADA).replay() == 1
    assert queue.get(dead).state == "pending"
    search = app.find(tags=ADA)
    assert search.counts() == {"pending": 2, "completed": 1}
    late = queue.enqueue(b"x", tags=ADA).id
    assert search.cancel() == 2
    assert found(app, state="pending") == [late, other]


def test_a_flow_inherits_tags_and_is_cancelled_whole(app):
    task = app.task(lambda *parts: None, name="part")
    leaf = task.using(tags={"customer": "own"}, queue="other").prepare()
    middle = task.prepare(leaf.output)
    task.using(tags={**ADA, "flow": 1}).enqueue(middle.output)
    tags = sorted(handle.status().tags["customer"] for handle in app.find(tags={"flow": 1}))
    assert tags == ["ada", "ada", "own"]
    assert app.find(tags={"flow": 1}).cancel() == 3
    assert app.find().counts() == {"cancelled": 3}


def test_no_job_of_a_flow_dies_when_it_is_cancelled_across_queues(app):
    task = app.task(lambda *parts: None, name="part")
    call = task.prepare()
    for queue in "ababab":
        call = task.using(queue=queue, tags=ADA).prepare(call.output)
    call.enqueue()
    assert app.find(tags=ADA).cancel() == 7
    assert [inspection.task_totals(app.queue(q))["part"].dead for q in "ab"] == [0, 0]


@pytest.mark.parametrize("options", [Options(9), Options(9, 1), Options(9, group="g")])
@pytest.mark.parametrize("renewed", [False, True])
def test_an_attempt_has_its_start_and_worker(app, clock, options, renewed):
    def run(command):
        return app.bus.backend.run("default", command)

    name = "host:1:abc"
    key, began = model.worker_key(name), datetime.fromtimestamp(clock(), UTC)
    run(model.Heartbeat(name, 30 * SECOND))
    handle = app.handle(run(model.Enqueue([(options, [b"x"])])).ids[0])
    assert handle.status()[-4:] == (began, None, None, None)
    clock.advance(1)
    run(model.Exchange(want=1, lease=9 * SECOND, worker=key))
    clock.advance(2)
    if renewed:
        run(model.Extend([(handle.id, 1)], SECOND, key))
    started = began + timedelta(seconds=1)
    assert handle.status()[-3:] == (started, None, name if renewed else None)
    run(model.Exchange([(handle.id, 1, b"")], worker=key))
    run(model.Heartbeat(name, 0))
    assert handle.status()[-4:] == (began, started, began + timedelta(seconds=3), name)


def test_a_job_has_its_last_attempts(queue, clock):
    id, runs = queue.enqueue(b"x", keep=60).id, []
    for _ in range(MAX_RUNS + 1):
        job = queue.claim(lease=1)
        runs.append(RunStart(job.attempts, job.at, 0))
        clock.advance(2)
        queue.fail(id, job.attempts, retry_in=0) if job.attempts % 2 else queue.reap()
    assert queue.get(id).runs == tuple(runs[1:])


def test_the_names_of_workers_are_bounded(world, clock):
    for n in range(MAX_NAMES + 1):
        clock.advance(0.001)
        world.tap.run("jobs", model.Heartbeat(str(n), 1))
    assert world.tap.run("jobs", model.WorkerNames()) == [*map(str, range(1, MAX_NAMES + 1))]


def test_entries_whose_rows_are_gone_are_not_found_and_are_swept(deployment, primary, prefix):
    with echomq.App(f"{deployment.url}?prefix={prefix}") as app:
        *gone, kept = [r.id for r in app.queue("jobs").enqueue_many([b"x"] * 600, tags=ADA)]
        primary.call("HDEL", f"{prefix}:{{jobs}}:rows", *gone)
        assert found(app, tags=ADA) == found(app, state="pending") == [kept]
        app.bus.backend.run("jobs", model.Heartbeat("w", SECOND))
    assert primary.call("ZCARD", f"{prefix}:{{jobs}}:tags") == 1
