import dataclasses

import pytest

from echomq import Fail, InvalidInput, gather
from tests.support import PATIENCE, reaches


@dataclasses.dataclass
class Row:
    n: int


def test_a_batch_takes_up_to_its_size_in_one_slot(app, drain):
    sizes = []

    @app.batch(size=10, wait=60)
    async def double(rows: list[Row]):
        sizes.append(len(rows))
        return [2 * row.n for row in rows]

    handles = app.enqueue_many(double.prepare(Row(n)) for n in range(25))
    drain(concurrency=1)
    assert gather(handles, 0) == [*range(0, 50, 2)]
    assert (max(sizes), sum(sizes)) == (10, 25)


def test_a_batch_gathers_jobs_that_come_one_by_one(app, work):
    size = app.batch(size=3, wait=60)(lambda items: [len(items)] * len(items))
    work()
    handles = []
    for n in range(2):
        handles.append(size.enqueue(n))
        reaches(handles[-1], "active")
    assert gather([*handles, size.enqueue(2)], PATIENCE) == [3, 3, 3]


def test_a_batch_that_is_not_full_starts_after_its_wait(app, work):
    store = app.batch(size=100, wait=0.05)(lambda items: None)
    work()
    assert store.enqueue(1).result(PATIENCE) is None


def test_a_forming_batch_goes_back_when_the_worker_stops(app, work):
    handle = app.batch(size=100, wait=60)(lambda items: None).enqueue(1)
    worker = work()
    reaches(handle, "active")
    worker.stop()
    reaches(handle, "pending")
    assert handle.status().failures == 0


def test_single_items_fail_and_are_retried_alone(app, drain):
    batches = []

    @app.batch(size=3, backoff=0)
    def send(items):
        batches.append(items)
        errors = {"flaky": OSError(), "bad": Fail("no such address")} if len(batches) == 1 else {}
        return [errors.get(item, "sent") for item in items]

    handles = app.enqueue_many(send.prepare(item) for item in ("good", "flaky", "bad"))
    drain()
    good, flaky, bad = gather(handles, 0, return_exceptions=True)
    assert (good, flaky, bad.error) == ("sent", "sent", "Fail: no such address")
    assert batches == [["good", "flaky", "bad"], ["flaky"]]


@pytest.mark.parametrize(
    ("handler", "error"),
    [
        (lambda items, _: 1 / 0, "ZeroDivisionError"),
        (lambda items, _: [1], "the batch had 2 items, but its handler returned 1"),
        (lambda items, gate: gate.wait(), "JobTimeout"),
    ],
)
def test_a_failure_of_the_handler_fails_every_item(app, drain, gate, handler, error):
    task = app.batch(size=2, retries=0, timeout=0.3)(lambda items: handler(items, gate))
    handles = app.enqueue_many(task.prepare(n) for n in range(2))
    drain()
    assert [error in f.error for f in gather(handles, 0, return_exceptions=True)] == [True, True]


def test_a_batch_handler_takes_one_list(app):
    with pytest.raises(InvalidInput, match="must take one argument"):
        app.batch()(lambda a, b: None)
