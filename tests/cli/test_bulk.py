"""The commands that list or change all the jobs that match."""

import re

import pytest

import echomq
from tests.inspection.support import bury, kill_next


@pytest.fixture
def app(url):
    with echomq.App(url) as app:
        yield app


def test_errors_are_totalled_across_queues(cli, app):
    bury(app.queue("a"), "HTTP 503", 3), bury(app.queue("a"), "HTTP 404", 4)
    bury(app.queue("b"), "HTTP 503", 2)
    for groups in cli.json("jobs --by-error")["groups"], cli.json("top -n 1")["deaths"]:
        assert {g["kind"]: g["count"] for g in groups} == {"HTTP 503": 5, "HTTP 404": 4}
    assert cli.json("jobs --by-error --until 1h")["groups"] == []
    result = cli(cli("jobs --by-error").stdout.partition("→ echomq ")[2])
    assert "Replay 5 jobs (5 dead)" in result.stderr
    assert app.queue("a").counts().dead == 4


def test_a_list_takes_part_of_a_task_and_a_change_does_not(cli, app):
    for name in ("shop.send", "shop.resend"):
        app.task(lambda: None, name=name).enqueue()
        kill_next(app.queue(), "boom")
    for command in ("jobs", "find"):
        assert len(cli.json(f"{command} -t 'SEND '")["jobs"]) == 2
        assert len(cli.json(f"{command} -t shop.send")["jobs"]) == 1
    for command in ("replay", "remove -y", "find --cancel -y"):
        assert "did you mean shop.resend or shop.send" in cli(f"{command} -t sen", code=1).stderr
    assert cli.json("replay -t 'send '")["replayed"] == 1


def test_cancel_and_remove_ask_with_the_number(cli, app):
    queue = app.queue()
    bury(queue, "boom", 2, tags={"a": 1})
    queue.enqueue_many([b"x"] * 3, group="g")
    assert len(cli.json("jobs --search a:1 --since 1h")["jobs"]) == 2
    assert re.search(r"\d\d:\d\d:\d\d +a=1", cli("jobs -s dead").stdout)
    assert "Remove 2 jobs (2 dead)" in cli("remove -e boom", input="n\n", code=1).stderr
    assert cli.json("remove -s dead --until 1h -y", code=1) == {"matched": 0, "removed": 0}
    assert cli.json("cancel -g g -y") == {"matched": 3, "cancelled": 3}
    assert queue.counts().dead == 2
    for line in ("remove", "cancel -y", "remove -g '' -y", "cancel -g g --flow"):
        cli(line, code=2)


def test_a_list_has_just_the_jobs_that_a_change_with_its_task_would_take(cli, app):
    for name in ("send", "shop.send", "shop.resend", "shop.bill", "shop.bill_all"):
        app.task(lambda: None, name=name).enqueue()
    for typed, tasks in (("send", {"send", "shop.send"}), ("bill", {"shop.bill"})):
        for command in ("jobs", "find"):
            assert {job["task"] for job in cli.json(f"{command} -t {typed}")["jobs"]} == tasks
        assert cli.json(f"remove -y -t {typed}")["removed"] == len(tasks)
