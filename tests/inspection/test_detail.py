import dataclasses
import json
import random
from datetime import UTC, datetime
from decimal import Decimal

import pytest

from echomq import InvalidInput, State, Worker, current, inspection
from echomq.inspection import previews
from tests.inspection.support import kill_next

OWN_ID = "JOB0Nc1aZxKq9P"


@dataclasses.dataclass
class Invoice:
    total: Decimal


def test_a_job_shows_its_arguments_steps_progress_and_result(app, queue):
    @app.task(name="bill")
    def bill(invoice: Invoice, lines):
        current().step("tax", lambda: (19, "%"))
        current().progress({"done": 1})
        return {1: datetime(2030, 1, 2, tzinfo=UTC)}

    id = bill.using(headers={"trace": "t1"}).enqueue(Invoice(Decimal("9.50")), lines={3}).id
    assert inspection.job_detail(queue, id).why.code == "no-worker"
    Worker(app).run(burst=True)
    detail = inspection.job_detail(queue, id)
    assert detail.arguments.text == "Invoice(total=Decimal('9.50')), lines={3}"
    assert detail.arguments.data == {"args": [{"total": "9.50"}], "kwargs": {"lines": [3]}}
    assert detail.result.data == {"1": "2030-01-02T00:00:00+00:00"}
    assert inspection.result_of(queue.get(id)) == detail.result.data
    assert detail.headers == {"trace": "t1"}


def test_a_waiting_job_shows_what_it_has_saved_and_what_it_waits_for(app, queue):
    @app.task(name="approve")
    def approve():
        current().step("tax", lambda: (19, "%"))
        current().progress({"done": 1})
        current().wait_for("boss", timeout=60)

    id = approve.enqueue().id
    Worker(app).run(burst=True)
    detail = inspection.job_detail(queue, id)
    assert detail.steps[0] == inspection.Step("step", "tax", "(19, '%')")
    assert detail.steps[1].value.startswith("until 20")
    assert (detail.why.code, detail.progress.data) == ("signal", {"done": 1})


def test_a_raw_job_shows_its_bytes_and_its_errors(queue):
    id = queue.enqueue(b"build \xff42").id
    kill_next(queue, "boom", "line 1\nline 2")
    detail = inspection.job_detail(queue, id)
    assert (detail.job.task, detail.arguments.text) == (None, "build \\xff42")
    assert [(e.error, e.traceback) for e in detail.errors] == [("boom", "line 1\nline 2")]


@pytest.mark.parametrize(
    "value",
    ["x" * 10**6, list(range(10**5)), {"k" * 10**5: 1}, 10**6000, {1.5: float("nan")}, "\ud800"],
    ids=["text", "list", "key", "integer", "nan", "surrogate"],
)
def test_any_argument_is_shown_briefly_and_as_strict_json(queue, echo, value):
    detail = inspection.job_detail(queue, echo.enqueue(value).id)
    assert detail.job.task == "shop.echo"
    assert not detail.arguments.text.startswith("\\x93")
    assert len(json.dumps(inspection.to_json(detail), allow_nan=False)) < 6000


def test_any_bytes_can_be_shown():
    chance = random.Random(7)
    payloads = [b"", b"[]", b'["a",1]', b"[" * 5000, b"\x93\xa1a\xdd\xff\xff\xff\xff"]
    payloads += (b"\x93\xa1a\x91" + chance.randbytes(chance.randrange(9)) for _ in range(500))
    for payload in payloads:
        assert len(previews.of_payload(payload, 100)[1].text) <= 101


def test_a_job_is_found_by_its_id_alone_whoever_chose_it(app):
    minted = app.queue("a").enqueue(b"x").id
    assert inspection.find_job(app.bus, OWN_ID) is None
    app.queue("b").enqueue(b"x", id=OWN_ID)
    assert [inspection.find_job(app.bus, id).name for id in (minted, OWN_ID)] == ["a", "b"]
    app.queue("a").enqueue(b"x", id=OWN_ID)
    with pytest.raises(InvalidInput, match="name one of a, b"):
        inspection.find_job(app.bus, OWN_ID)
    assert inspection.find_job(app.bus, OWN_ID, "b").name == "b"
    assert inspection.find_job(app.bus, minted, "b") is None


def test_a_flow_is_followed_both_ways_and_across_queues(app, echo):
    top = echo.prepare()
    left, right = echo.using(queue="other").prepare(top.output), echo.prepare(top.output)
    bottom = echo.prepare(left.output, right.output)
    top, left, right, bottom = (h.id for h in app.enqueue_many([top, left, right, bottom]))
    graph = inspection.flow_graph(app.bus, "other", left)
    assert {node.id: node.depth for node in graph.nodes} == {top: 0, left: 1, right: 1, bottom: 2}
    assert {*graph.edges} == {(top, left), (top, right), (left, bottom), (right, bottom)}
    assert (graph.nodes[0].task, graph.nodes[0].state) == ("shop.echo", State.PENDING)
    assert not graph.truncated
    assert not inspection.flow_graph(app.bus, "other", left, limit=4).truncated


def test_a_wide_flow_is_cut_at_the_limit(app, echo):
    last = echo.using(after=[echo.prepare(n) for n in range(300)]).enqueue()
    graph = inspection.flow_graph(app.bus, "default", last.id, limit=10)
    assert (len(graph.nodes), len(graph.edges), graph.truncated) == (10, 9, True)
    assert graph.nodes[-1].id == last.id
