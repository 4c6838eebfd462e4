"""`echomq limiters` and `limiter`, and what the other commands say of limiters."""

import pytest

from echomq import inspection
from echomq.model.tuning import BATCH
from tests.inspection.support import beat, limited


@pytest.fixture
def api(app):
    app.bus.limiter("api").limit(concurrency=2, rate="10/h")
    return app.bus.limiter("api")


def lines(result):
    return [" ".join(line.split()) for line in result.stdout.splitlines()]


def findings(cli, code):
    found = cli.json("doctor", code=code)["findings"]
    return [(f["level"], f["text"], f["advice"]) for f in found if f["check"] == "limiter"]


def test_the_list_has_use_against_limits_and_who_waits(cli, app, api):
    limited(app.queue("a"), "api", count=5)
    limited(app.queue("b"), "api", count=3)
    limited(app.queue("b"), "typo")
    with api.using(cost=3).acquire():
        assert lines(cli("limiters"))[1:] == [
            "api open 1/2 3 of 10/h 8 4 jobs on a, 2 jobs on b",
            "typo undefined 0 1 1 job on b",
        ]
    [found] = cli.json("limiters AP")
    assert found["rates"] == [{"rate": "10/h", "amount": 10, "window": 3600, "used": 3}]
    assert [(w["queue"], w["reasons"]) for w in found["queues"]] == [
        ("a", {"full": 3}),
        ("b", {"full": 1}),
    ]
    assert "a: 3 jobs wait for the limiter 'api', which has no room" in cli("stats").stdout
    assert cli("limiters nothing").stdout == "No limiter matches.\n"


def test_every_limiter_is_listed_however_many_there_are(cli, app):
    assert cli("limiters").stdout == "There are no named limiters.\n"
    for n in range(BATCH + 2):
        app.bus.limiter(f"n{n}").limit(concurrency=1)
    assert len({each["name"] for each in cli.json("limiters")}) == BATCH + 2


def test_limits_are_changed_for_a_limiter_or_one_key(cli, api):
    assert "limits 2 at once, 5/s, 90/min" in lines(cli("limiter api -r 90/min -r 5/s"))
    assert "limits 7 at once, 5/s, 90/min (its own)" in lines(cli("limiter api -k acme -c 7"))
    assert (api.status().concurrency, api.using(key="acme").status().concurrency) == (2, 7)
    assert cli.json("limiter api -k acme -c none")["limiter"]["concurrency"] == 2
    assert cli.json("limiter api --rate none")["limiter"]["rates"] == []


def test_it_is_paused_held_and_resumed_whole_or_by_key(cli, api):
    assert lines(cli("limiter api --pause"))[0] == "api paused"
    assert "whole limiter is paused" in cli("limiter api -k acme --hold 600").stderr
    assert lines(cli("limiter api --resume"))[0] == "api open"
    assert (api.status().paused, bool(api.using(key="acme").status().held_until)) == (False, True)


def test_a_raised_limit_lets_a_waiting_worker_go_on(cli, app, work):
    task = app.task(lambda: 7, name="ask", limits=[app.limiter("api", rate="1/h")])
    work()
    assert task.enqueue().result(timeout=60) == 7
    waiting = task.enqueue()
    assert "Code declares 1/h" in cli("limiter api --rate 5/h").stderr
    assert waiting.result(timeout=60) == 7


@pytest.mark.parametrize(
    "options",
    [
        "-c 0",
        "-c 9 --rate fast --pause",
        "-c 9 -r 1/s -r 2/s",
        "-c 9 -r 1/s -r none",
        "-c 9 --pause --resume",
        "-c 9 --hold -1",
        "-c 9 --hold nan",
        "-c 9 --key ''",
        "-c 9 --cursor ''",
    ],
)
def test_bad_input_changes_nothing(cli, api, options):
    before = api.status()
    cli(f"limiter api {options}", code=2)
    assert api.status() == before


def test_a_name_must_be_known_or_needed_or_created(cli, app, queue, api):
    assert "did you mean api?" in cli("limiter apy --pause", code=1).stderr
    cli("limiter 'api acme' --create -c 1", code=2)
    limited(queue, "needed")
    cli("limiter needed -c 1")
    cli("limiter new --create -c 1")
    assert [each.name for each in inspection.limiters(app.bus)] == ["api", "needed", "new"]


def test_keys_come_in_pages_and_stay_text(cli, app, api):
    keys = ["-a b", "[red]\x1b[2J", "é"]
    for key in keys:
        api.using(key=key).pause()
    app.bus.limiter("api2").using(key="other").pause()
    first = cli.json("limiter api -n 2")
    rest = cli.json("limiter api -n 2 --cursor", first["cursor"])
    assert [each["key"] for each in first["keys"] + rest["keys"]] == keys
    assert (first["limiter"]["keys"], rest["cursor"]) == (3, None)
    assert "[red]\\x1b[2J paused 0/2 0 of 10/h" in lines(cli("limiter api"))
    assert "--cursor='-a b'" in cli("limiter api -n 1").stdout


def test_a_job_shows_its_limiters_and_costs(cli, queue):
    [id] = limited(queue, "api", "acme", cost=1500)
    assert "limiter api, key 'acme', cost 1,500" in lines(cli("job", id))
    assert cli.json("job", id)["limiters"] == [{"name": "api", "key": "acme", "cost": 1500}]


def test_doctor_names_the_limiters_that_jobs_would_wait_for_for_ever(cli, queue, api):
    beat(queue)
    assert findings(cli, 0) == [("ok", "2 at once, 10/h", "")]
    api.pause()
    assert findings(cli, 0) == [("warn", "paused", "echomq limiter api --resume")]
    limited(queue, "api", "acme", count=2)
    text = "2 jobs wait for the limiter 'api', which "
    assert findings(cli, 0) == [("warn", text + "is paused", "echomq limiter api --resume")]
    api.resume()
    api.using(key="acme").pause()
    assert findings(cli, 0)[0] == ("warn", text + "has a paused key", "echomq limiter api")
    limited(queue, "typo")
    text = "1 job waits for the limiter 'typo', which has not been given limits"
    assert findings(cli, 1)[1][:2] == ("fail", text)
