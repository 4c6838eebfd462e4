import pytest

from echomq import Worker, connect, current
from tests.inspection.support import kill_next


@pytest.fixture
def flow(app, echo):
    leaves = [echo.prepare(n) for n in range(30)]
    return app.enqueue_many([*leaves, echo.using(after=leaves).prepare()])


def test_a_flow_shows_its_cause_its_counts_and_pages(cli, queue, flow):
    dead, root = kill_next(queue, "boom"), flow[-1].id
    text = cli("job", root).stdout
    assert "it depends on 30 jobs: 1 dead, 29 pending" in text
    assert text.endswith(f"→ echomq replay {dead}\n")
    assert "--cursor 25" in text
    found = cli.json("job --cursor 25", root)["dependencies"]
    assert (found["holding"][0]["id"], len(found["jobs"]), found["cursor"]) == (dead, 5, None)
    assert dead in cli("replay", root, code=1).stderr


@pytest.mark.parametrize("verb", ["cancel", "remove"])
def test_a_change_by_id_says_how_many_dependants_die(cli, queue, flow, verb):
    assert "1 job that depends on it will die" in cli(verb, flow[0].id).stdout
    assert queue.counts().dead == 1


def test_a_job_shows_its_runs_and_its_stream(cli, app, queue):
    @app.task(name="talk", backoff=600)
    def talk():
        current().emit("hello, ")
        current().emit("world")
        assert current().attempt > 1

    id = talk.enqueue().id
    queue.release(id, queue.claim().attempts)
    Worker(app).run(burst=True)
    assert cli("promote", id).stdout == f"{id} is pending now\n"
    Worker(app).run(burst=True)
    found = cli.json("job", id)
    assert (found["attempts"], found["token"]) == (2, 3)
    assert [run["outcome"] for run in found["timeline"]] == ["failed", "completed"]
    text = cli("job", id).stdout
    assert text.count("hello, world") == 2
    assert "attempt 1, " in text
    assert "is not scheduled" in cli("promote", id, code=1).stderr


def test_a_list_blames_no_job_that_has_been_replayed(cli, queue, flow):
    first, _ = kill_next(queue, "one"), kill_next(queue, "two")

    def error():
        [root] = (job for job in cli.json("jobs -s dead")["jobs"] if job["stranded"])
        return root["last_error"]

    assert first in error()
    queue.replay(first)
    assert error() == "a job that it depends on did not complete"


def test_a_list_marks_an_expired_lease(cli, queue):
    queue.enqueue(b"x")
    queue.claim(lease=0.000001)
    assert "lease expired" in cli("jobs -s active").stdout


def test_a_runs_times_are_as_exact_as_on_its_page(cli, url, clock):
    with connect(url, clock=clock) as bus:
        id = bus.queue("default").enqueue(b"x").id
        clock.advance(3.9)
        bus.queue("default").claim()
    assert " 3.9s " in cli("job", id).stdout


def test_a_kind_of_several_lines_can_be_copied_from_the_counts(cli, queue):
    queue.enqueue(b"x")
    id = kill_next(queue, "Invalid order\n  email is missing")
    assert "Invalid order email is missing" in cli("jobs --by-error").stdout
    assert id in cli("jobs --state dead --kind", "Invalid order email is missing").stdout
