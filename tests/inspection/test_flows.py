"""What holds a flow up, what its root died of, and what dies with a job."""

from collections import Counter

import pytest

from echomq import JobFailed, inspection, model
from tests.inspection.support import kill_next

SIZES = [199, 1500]  # Each row of the first is read. The second is matched by id.


def finish(queue, count):
    while count and (jobs := queue.claim_many(min(count, 200))):
        count -= len(jobs)
        queue.backend.run(queue.name, model.Exchange([(j.id, j.attempts, b"\x01") for j in jobs]))
        queue.promote()  # Which relays.


def fan_in(app, echo, queues):
    leaves = [echo.using(queue=queue).prepare(n) for n, queue in enumerate(queues)]
    *leaves, root = app.enqueue_many([*leaves, echo.using(after=leaves).prepare()])
    return leaves, root


def status(app, root, **options):
    return inspection.flow_status(app.bus, "default", root.id, **options)


@pytest.mark.parametrize("size", SIZES)
def test_the_one_paused_job_comes_first(app, echo, size):
    half = size // 2
    leaves, root = fan_in(app, echo, ["a"] * half + ["paused"] + ["b"] * (size - half - 1))
    app.queue("paused").pause()
    finish(app.queue("a"), size)
    found = status(app, root)
    assert found.counts == {"pending": size - half, "completed": half}
    assert (found.holding[0].id, found.holding[0].why.code) == (leaves[half].id, "queue-paused")
    assert found.jobs[0] == found.holding[0]
    graph = inspection.flow_graph(app.bus, "default", root.id, 5, found.paths)
    assert (leaves[half].id, root.id) in graph.edges


@pytest.mark.parametrize("size", SIZES)
def test_the_pages_list_each_job_once(app, echo, size):
    leaves, root = fan_in(app, echo, ["a", "b", "c"] * (size // 3))
    finish(app.queue("b"), 50)
    listed, cursor = [], 0
    while cursor is not None:
        page = status(app, root, offset=cursor, limit=size // 4)
        listed, cursor = listed + [job.id for job in page.jobs], page.cursor
    assert sorted(listed) == sorted(leaf.id for leaf in leaves)


@pytest.mark.parametrize("size", SIZES)
def test_a_root_names_a_cause_that_still_holds(app, queue, echo, size):
    leaves = [echo.using(queue="a").prepare(n) for n in range(size)]
    middle = echo.using(queue="b", after=leaves).prepare()
    root, leaf_queue = echo.enqueue(middle.output), app.queue("a")
    finish(leaf_queue, size // 2)
    first, second = kill_next(leaf_queue, "first"), kill_next(leaf_queue, "second")
    finish(leaf_queue, size)
    assert root.why().text == f"it is dead: dependency {first} failed: first"
    assert status(app, root).counts == {"dead": 3, "completed": size - 2}
    leaf_queue.replay(first)
    finish(leaf_queue, 1)
    cause = f"dependency {second} failed: second"
    assert (root.why().text, root.status().last_error) == (f"it is dead: {cause}", cause)
    with pytest.raises(JobFailed, match=second):
        root.result(0)
    assert [job.id for job in status(app, root).holding] == [second]
    assert cause in inspection.replay_job(queue, root.id).text


@pytest.mark.parametrize(
    ("verb", "ending"), [("cancel", "was cancelled"), ("remove", "was removed")]
)
def test_a_cause_may_be_a_job_that_was_cancelled_or_removed(app, echo, verb, ending):
    (dead, other), root = fan_in(app, echo, "aa")
    kill_next(app.queue("a"), "boom")
    getattr(app.queue("a"), verb)(other.id)
    dead.replay()
    assert root.why().text == f"it is dead: dependency {other.id} {ending}"


def test_a_long_chain_is_held_up_by_its_first_job(app, echo):
    call = first = echo.using(queue="a").prepare()
    for _ in range(150):
        call = echo.prepare(call.output)
    first, root = app.enqueue_many([first, call])
    found = status(app, root)
    assert (found.counts, found.whole) == ({"pending": 1, "blocked": 149}, True)
    assert [job.id for job in found.holding] == [first.id]


def test_a_warning_counts_the_dependants_that_then_die(app, queue, echo):
    leaf = echo.prepare()
    middle = [echo.using(queue="a").prepare(leaf.output) for _ in range(3)]
    tolerant = echo.using(allow_failures=True).prepare(leaf.output)
    leaf, *_ = app.enqueue_many([leaf, tolerant, echo.using(after=middle).prepare()])
    change = inspection.cancel_job(queue, leaf.id)
    assert change.text == "is cancelled; 4 jobs that depend on it will die"
    assert queue.counts().dead + app.queue("a").counts().dead == 4


def test_a_warning_says_how_many_it_did_not_look_at(app, queue, echo):
    leaf = echo.prepare()
    leaf, *_ = app.enqueue_many([leaf, *(echo.prepare(leaf.output) for _ in range(1000))])
    warning = inspection.job_detail(queue, leaf.id).dependants.warning
    assert warning == "400 jobs that depend on it will die, and so may 600 more"


def test_a_wide_tree_is_counted_from_its_counters(app, echo, monkeypatch):
    monkeypatch.setattr("echomq.queue.dependencies._LISTED", 0)  # So that the lists are cut short.
    leaves = [echo.using(queue="a").prepare(n) for n in range(1200)]
    merges = [echo.using(after=leaves[n::3]).prepare() for n in range(3)]
    root = echo.using(after=merges).enqueue()
    finish(app.queue("a"), 500)
    every_row = Counter(job.state for job in root.flow().jobs.values() if job.id != root.id)
    assert (status(app, root).counts, every_row["completed"]) == (every_row, 500)
