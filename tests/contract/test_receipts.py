"""A row of a database outbox makes exactly one job, however it is sent."""

import msgpack
import pytest

import echomq
from echomq import ids, model
from echomq.model import Admission
from echomq.model.tuning import MAX_FORGOTTEN, MAX_SENDERS
from echomq.outbox.delivery import STALE, Delivery, Sent
from echomq.outbox.rows import Batch, Row


@pytest.fixture
def app(backend_url, clock):
    with echomq.App(backend_url, clock=clock) as app:
        yield app


@pytest.fixture
def ran():
    return []


@pytest.fixture
def task(app, ran):
    return app.task(lambda *values: ran.append(values) or len(values), name="note", keep=0)


@pytest.fixture
def delivery(app, clock):
    return Delivery(app.bus, clock)


@pytest.fixture
def rows_for(clock):
    def make(*calls, first=1):
        batch = Batch(calls, {}, int(clock() * 1e6))
        return batch.numbered(range(first, first + len(batch.rows)))

    return make


def send(delivery, rows):
    """As a relay does, for rows that are still unsent when it reads them again."""
    for _ in range(3):
        if STALE not in (results := delivery.send(rows, delivery.marks())):
            return results
    pytest.fail("the marks stay stale")


def drain(app):
    echomq.Worker(app, app.bus.queue_names()).run(burst=True)


def test_a_row_that_is_sent_again_after_its_job_has_gone_makes_no_job(
    app, task, ran, delivery, rows_for
):
    rows, found = rows_for(call := task.prepare(1))
    for _ in range(2):
        assert send(delivery, rows) == [Sent(found[call], Admission.ENQUEUED)]
        drain(app)
    assert ran == [(1,)]


def test_a_sender_that_was_held_up_is_refused_once_the_receipt_has_gone(
    app, task, ran, delivery, rows_for, clock
):
    rows, _ = rows_for(task.prepare(1))
    send(delivery, rows)
    old = delivery.marks()
    drain(app)
    delivery.forget(rows)
    assert type(delivery.send(rows, old)[0]) is Sent
    clock.advance(11)
    delivery.forget(rows_for(task.prepare(2))[0])
    assert delivery.send(rows, old) == [STALE]
    drain(app)
    assert ran == [(1,)]


def test_forgotten_receipts_are_bounded_and_others_stay(app, task, delivery, rows_for):
    kept, _ = rows_for(task.prepare("kept"))
    many, _ = rows_for(*[task.prepare(0)] * (MAX_FORGOTTEN + 256), first=2)
    send(delivery, kept + many[:1] + many[-1:])
    delivery.forget(many)
    app.queue().purge("pending")
    send(delivery, kept + many[:1] + many[-1:])
    assert [job.id for job in app.queue().jobs("pending")] == [many[0].id_at()]


def test_a_clash_of_ids_drops_no_job(app, task, ran, delivery, rows_for):
    [one], [other] = (rows_for(task.prepare(n))[0] for n in (1, 2))
    assert one.id_at() == other.id_at()
    first, second = send(delivery, [one, other])
    assert (first.id, second.admission) == (one.id_at(), Admission.ENQUEUED)
    assert send(delivery, [other]) == [second] != [first]
    drain(app)
    assert sorted(ran) == [(1,), (2,)]


def test_a_clash_in_a_flow_leaves_both_whole(app, task, ran, delivery, rows_for):
    flows = [rows_for(task.prepare(task.prepare(*[0] * n).output))[0][0] for n in (2, 3)]
    send(delivery, flows)
    drain(app)
    assert sorted(ran) == [(0, 0), (0, 0, 0), (2,), (3,)]


def test_a_queue_never_mints_the_id_of_a_rows_job(app, task, delivery, rows_for):
    queue = app.queue()
    number = ids.node_of(queue.enqueue(b"").id)
    rows, _ = rows_for(task.prepare(), first=number << 11)
    send(delivery, rows)
    minted = {receipt.id for receipt in queue.enqueue_many([b""] * 3000)}
    assert max(minted) > rows[0].id_at() not in minted
    assert queue.counts().pending == 3002


def test_options_hold_and_times_count_from_the_call(app, task, delivery, rows_for, clock):
    options = {"group": "g", "priority": 3, "tags": {"a": "b"}, "delay": 100, "expires": 500}
    began = int(clock() * 1e6)
    rows, _ = rows_for(task.using(**options).prepare(b"x" * 40_000))
    clock.advance(60)
    job = app.queue().get(send(delivery, rows)[0].id)
    assert (job.group, job.priority, job.tags) == ("g", 3, (("a", "b"),))
    assert (job.at - began, job.expires - began) == pytest.approx((100e6, 500e6), abs=2)
    assert len(job.payload) > 40_000


def test_a_duplicate_is_told_of_the_same_job_each_time(app, task, ran, delivery, rows_for):
    first = task.using(unique="k").enqueue(1)
    rows, _ = rows_for(task.using(unique="k").prepare(2))
    for _ in range(2):
        assert send(delivery, rows) == [Sent(first.id, Admission.DUPLICATE)]
        drain(app)
    assert ran == [(1,)]


@pytest.mark.parametrize("commands", range(7))
def test_any_sender_finishes_a_flow_that_another_began(
    app, task, ran, delivery, rows_for, monkeypatch, commands
):
    leaves = [task.using(queue="other").prepare(*[0] * n) for n in (1, 2)]
    root = task.using(queue="jobs", keep=60).prepare(*(leaf.output for leaf in leaves))
    rows, found = rows_for(root)
    send(
        delivery, rows_for(*(task.using(queue=q).prepare() for q in ("other", "jobs")), first=9)[0]
    )
    left, real = iter(range(commands)), app.bus.backend.send

    async def failing(*args, **options):
        if next(left, None) is None:
            raise echomq.NotWritten("down")
        return await real(*args, **options)

    with monkeypatch.context() as patch:
        patch.setattr(app.bus.backend, "send", failing)
        [result] = delivery.send(rows, delivery.marks())
    assert type(result) is (Sent if commands == 6 else echomq.NotWritten)
    for _ in range(2):
        drain(app)
        assert send(delivery, rows) == [Sent(found[root], Admission.ENQUEUED)]
    assert sorted(ran) == [(), (), (0,), (0, 0), (1, 2)]
    assert app.handle(found[root]).result(0) == 2


def test_a_wide_flow_keeps_the_order_of_its_inputs_and_forgets_every_receipt(
    app, task, delivery, rows_for, clock
):
    same = app.task(lambda value: value, name="same")
    rows, found = rows_for(root := same.prepare([same.prepare(n).output for n in range(1100)]))
    send(delivery, rows)
    drain(app)
    assert app.handle(found[root]).result(0) == [*range(1100)]
    delivery.forget(rows)
    clock.advance(11)
    for _ in range(2):
        mark = app.bus.backend.run("default", model.Forget([]))
    member = model.Member(ids.outbox_id(0, 7), model.Options(), b"x")
    keys = [f"{rows[0].key}.{end}" for end in ("0", "0.0", "1100", "1100.0", "1100.1000")]
    app.bus.backend.run("default", model.WriteOnce(mark, [model.Write(k, member) for k in keys]))
    assert app.queue().counts().pending == len(keys)


@pytest.mark.parametrize(
    "damage",
    [
        {"body": b""},
        {"body": b"\x09new"},
        {"body": b"\x01\x92\x81\xa4keep\xa1x\xc4\x00"},
        {"queue": "{"},
    ],
)
def test_a_row_that_cannot_be_sent_stops_no_other(task, delivery, rows_for, damage):
    (bad, good), _ = rows_for(task.prepare(1), task.prepare(2))
    results = send(delivery, [bad._replace(**damage), good])
    assert isinstance(results[0], echomq.InvalidInput)
    assert results[1] == Sent(good.id_at(), Admission.ENQUEUED)


def test_a_call_that_is_given_twice_makes_two_jobs_unless_it_is_in_a_flow(task):
    plain, leaf = task.prepare(), task.prepare()
    batch = Batch([plain, leaf, task.prepare(leaf.output), plain, leaf], {}, 1_800_000_000_000_000)
    given = batch.ids_given(*batch.numbered([1, 2, 3]))
    assert (len(set(given)), given[1]) == (4, given[4])


def test_a_queue_remembers_the_latest_labels_of_its_senders(app):
    labels = [f"host-{n}" for n in range(MAX_SENDERS + 1)]
    for label in [*labels, "", labels[5]]:
        app.bus.backend.run("default", model.Forget(["-a"], label))
    assert app.bus.backend.run("default", model.Senders()) == labels[1:]


def test_rows_in_the_stored_format_are_read(app, task, ran, delivery):
    leaf, root = b"\x93\xa4note\x91\x01\x80", b"\x93\xa4note\x91\x02\x80"
    flow = [("default", {}, leaf, [], False), ("default", {"keep": 5}, root, [0], False)]
    bodies = {
        "-a": b"\x01" + msgpack.packb([{"priority": 1}, root]),
        "+b": b"\x02" + msgpack.packb(flow),
    }
    rows = [
        Row(n, key, 1_800_000_000_000_000, "default", "note", bodies[key])
        for n, key in enumerate(bodies)
    ]
    assert [sent.id for sent in send(delivery, rows)] == ["JOB0TircqimzYG", "JOB0TircqimzYH"]
    drain(app)
    assert sorted(ran) == [(1,), (2,), (2,)]


@pytest.mark.parametrize("number", [1, 2047, 2048, 2**21 - 1, 2**21 + 5])
def test_an_id_tells_its_rows_number(number):
    id = ids.outbox_id(1_800_000_000_000, number)
    assert (ids.is_from_outbox(id), ids.number_bits(id)) == (True, number % 2**21)
