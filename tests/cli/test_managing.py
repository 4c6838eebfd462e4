import shlex

import pytest

from echomq import State, Worker, current
from tests.inspection.support import kill_next


@pytest.fixture
def dead(queue, echo):
    errors = ("can't find user 1", "can't find user 22", "disk full")
    return [echo.enqueue() and kill_next(queue, error) for error in errors]


def test_replay_goes_on_past_a_refusal_and_reports_it(cli, queue, dead):
    queue.replay(dead[0])
    result = cli("replay", *dead[:2], code=1)
    assert "was already replayed, and is now pending" in result.stderr
    assert result.stdout == f"{dead[1]} is pending again\n"
    assert queue.counts().dead == 1


def test_the_command_that_by_error_suggests_replays_that_kind(cli, queue, dead):
    suggestion = cli("jobs --by-error").stdout.partition("→ echomq ")[2]
    assert cli.json("", *shlex.split(suggestion)) == {
        "matched": 2,
        "replayed": 2,
        "queues": {"default": 2},
    }
    assert [job.id for job in queue.jobs("dead")] == dead[2:]
    assert "no dead job fits" in cli("replay --task other", code=1).stderr
    assert cli("replay --all").stdout == "Replayed 1 job on default.\n"


@pytest.mark.parametrize("line", ["replay", "replay --error ''", "replay JOB0Nc1aZxKq9P --all"])
def test_replay_never_guesses_that_all_were_meant(cli, queue, dead, line):
    cli(line, code=2)
    assert queue.counts().dead == 3


def test_cancel_tells_stopping_from_stopped_and_from_too_late(cli, queue, echo):
    running, waiting = echo.enqueue().id, echo.enqueue().id
    queue.claim(lease=30)
    outcomes = cli.json("cancel", running, waiting)
    assert [each["text"] for each in outcomes] == ["is asked to stop", "is cancelled"]
    assert "already finished" in cli("cancel", waiting, code=1).stderr


def test_cancel_can_take_the_whole_flow(cli, queue, echo):
    last = echo.using(after=[echo.prepare(1), echo.prepare(2)]).enqueue()
    cli("cancel --flow", last.id)
    assert (queue.counts().cancelled, queue.counts().pending) == (3, 0)


def test_remove_checks_every_id_before_it_deletes_any(cli, queue):
    id = queue.enqueue(b"x").id
    cli("remove", id, "typo", code=2)
    cli("remove", id)
    assert queue.get(id) is None
    cli("remove", id, code=1)


def test_a_signal_carries_its_value_once(cli, app):
    handle = app.task(lambda: current().wait_for("go"), name="waits").enqueue()
    cli("signal", handle.id, "go", "-1.5")
    assert "already had" in cli("signal", handle.id, "go", code=1).stderr
    Worker(app).run(burst=True)
    assert handle.result(30) == -1.5


@pytest.mark.parametrize(
    ("options", "reason"),
    [("", "queue-paused"), ("-g acme", "group-paused"), ("--for 600", "queue-held")],
)
def test_a_pause_stops_claims_until_resume(cli, queue, options, reason):
    id = queue.enqueue(b"x", group="acme").id
    cli(f"pause default {options}")
    assert (queue.claim(lease=30), queue.why(id).code) == (None, reason)
    assert "no limits" in cli(f"resume default {options.replace('--for 600', '')}").stdout
    assert queue.claim(lease=30).id == id


def test_a_misspelt_queue_is_not_created(cli, app):
    cli("pause emials", code=1)
    cli("limit emials -c 1", code=1)
    assert app.bus.queue_names() == []
    assert cli("pause emails --create").stdout == "emails: paused\n"


def test_one_group_takes_a_weight(cli):
    assert cli("limit q --create -g gold --weight 3").stdout.endswith(": weight 3\n")
    assert [group["name"] for group in cli.json("groups --limited")] == ["gold"]
    assert "1,000" in cli("limit q -g gold --weight 1001", code=2).stderr
    for scope in ("", "--each-group"):
        assert "--group" in cli(f"limit q {scope} --weight 3", code=2).stderr
    assert cli("limit q -g gold --weight none").stdout.endswith(": no limits\n")
    assert cli.json("groups --limited") == []


def test_a_limit_that_is_left_out_stays_and_none_clears_one(cli):
    assert cli("limit q --create -c 8 -r 600/min").stdout == "q: 8 at once, 600/min\n"
    assert cli("limit q -c none").stdout == cli("limit q").stdout == "q: 600/min\n"
    assert cli.json("limit q --each-group --ordered yes")["group_limits"]["ordered"]
    limits = cli.json("limit q -g acme --ordered no -c 3")["limits"]
    assert (limits["ordered"], limits["concurrency"]) == (False, 3)
    for bad, cause in {
        "-c 0": "concurrency takes",
        "-r fast": "100/s",
        "--ordered yes": "groups",
    }.items():
        assert cause in cli(f"limit q {bad}", code=2).stderr


def test_dead_jobs_are_limited_by_count_and_age(cli, queue, dead):
    shown = cli("limit default --dead-count 1 --dead-age 7d").stdout
    assert shown == "default: no limits\ndefault, dead jobs: at most 1, kept for 7 d\n"
    queue.claim()
    assert queue.counts().dead == 1
    assert "dead jobs at most 1, kept for 7 d" in cli("stats").stdout
    for bad, cause in {
        "--dead-count -1": "dead-count takes",
        "--dead-age 7": "such as 7d",
        "--dead-age 0s -c 3": "more than 0",
        "--dead-count 1 --each-group": "whole queue",
    }.items():
        assert cause in cli(f"limit default {bad}", code=2).stderr
    found = cli.json("limit default --dead-count none")
    assert found["dead_limit"] == {"count": None, "age": 7 * 86_400}
    assert found["limits"]["concurrency"] is None


@pytest.mark.parametrize("answer", ["n\n", "\n", ""])
def test_purge_deletes_nothing_without_a_yes(cli, queue, dead, answer):
    assert (
        "Delete 3 jobs (3 dead) from default" in cli("purge default", input=answer, code=1).stderr
    )
    assert queue.counts().dead == 3


def test_purge_takes_only_the_states_named(cli, queue, dead):
    id = queue.enqueue(b"x").id
    assert "Deleted 3 jobs" in cli("purge default -s dead", input="y\n").stdout
    assert cli.json("purge default -s dead -y")["removed"] == 0
    assert queue.get(id).state is State.PENDING
    assert cli.json("purge default -y")["removed"] == 1
