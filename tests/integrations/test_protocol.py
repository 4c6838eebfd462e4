"""Producers that are not EchoMQ's client, doing what docs/reference/protocol.md says."""

import functools
import itertools
import json
import os
import re
import subprocess
import sys
from datetime import date
from pathlib import Path

import msgpack
import pytest
import redis
from click.testing import CliRunner

from echomq import App, Fail, Worker
from echomq.cli import main
from echomq.queue.needs import MAX_NEEDS, Need, write_needs
from echomq.queue.validation import MAX_COUNT, MAX_NAME
from tools.servers import Server

ROOT = Path(__file__).parents[2]


@functools.cache
def described(name):
    return CliRunner().invoke(main, ["script", name, "--json"], catch_exceptions=False).stdout


@pytest.fixture(scope="module")
def server():
    """A local one, for its command-line client; with a password, as real ones have."""
    with Server(password="p@ss word") as server:
        yield server


@pytest.fixture
def app(url):
    app = App(url)
    app.task(lambda a, b: a + b, name="tasks.add")
    app.task(lambda value: value, name="echo")

    @app.task(name="weekday")
    def weekday(day: date) -> str:
        if day.year < 2000:
            raise Fail("too long ago")
        return f"{day:%A}"

    with app:
        yield app


@pytest.fixture
def node(url, tmp_path):
    for name in ("push", "number", "register"):
        (tmp_path / f"{name}.json").write_text(described(name))

    def node(task, args, kwargs=None, url=url):
        command = ["node", ROOT / "examples" / "enqueue.mjs", "default", task]
        command += map(json.dumps, (args, kwargs or {}))
        env = {**os.environ, "ECHOMQ_URL": url}
        run = subprocess.run(command, cwd=tmp_path, env=env, capture_output=True, timeout=60)
        return json.loads(run.stdout)["result"] if run.returncode == 0 else run.stderr.decode()

    return node


def test_the_manuals_shell_session_enqueues_one_job_that_a_worker_runs(
    app, server, prefix, tmp_path
):
    manual = (ROOT / "docs/reference/protocol.md").read_text()
    [session] = re.findall(r"## With valkey-cli\n.*?```sh\n(.*?)```", manual, re.DOTALL)
    setup = f"""
        echomq() {{ "$PYTHON" -m echomq "$@"; }}
        valkey-cli() {{ "$CLI" -p {server.port} "$@"; }}
    """
    env = {"PYTHON": sys.executable, "CLI": str(server.cli), "REDISCLI_AUTH": server.password}
    command = ["bash", "-ec", setup + session.replace("echomq:", f"{prefix}:")]
    output = subprocess.check_output(command, cwd=tmp_path, env=os.environ | env, text=True)
    first, resent = re.findall(r"JOB\w{11}", output)
    assert (first, app.queue().counts().pending) == (resent, 1)
    Worker(app).run(burst=True)
    assert app.handle(first).result(0) == 3


def test_node_gets_results_of_every_size_and_kind(work, node):
    work()
    numbers = [0, -1, 200, -200, 70_000, -70_000, 2**40, -(2**40), 1.5]
    texts = ["", "naïve ☃", "x" * 40, "x" * 300, "x" * 70_000]
    value = [None, True, False, numbers * 2, texts, {"a": {}}, {str(n): n for n in range(20)}]
    assert node("echo", [value]) == value
    assert node("weekday", [], {"day": "2026-06-01"}) == "Monday"
    assert "failed: Fail: too long ago" in node("weekday", ["1999-01-01"])
    assert "argument 'day'" in node("weekday", ["soon"])


def test_node_resends_after_a_lost_reply_and_makes_one_job(app, work, node, proxy, prefix):
    work()
    assert node("tasks.add", [1, 1]) == 2
    dropped = proxy.drop_reply(b"tasks.add")
    assert node("tasks.add", [2, 2], url=f"{proxy.url}?prefix={prefix}") == 4
    assert dropped.is_set()
    assert app.queue().counts() == (0, 0, 0, 0, 0, 2, 0)


@pytest.fixture
def evaluate(server, prefix):
    def evaluate(name, *argv):
        script = json.loads(described(name))
        parts = {"prefix": prefix, "queue": "default", "sender": "me"}
        keys = [re.sub(r"<(\w+)>", lambda match: parts[match[1]], key) for key in script["keys"]]
        assert server.call("SCRIPT", "LOAD", script["source"]).decode() == script["sha"]
        return server.call("EVALSHA", script["sha"], len(keys), *keys, *argv)

    return evaluate


def test_the_documented_errors_are_the_ones_given(evaluate, server, prefix):
    def refusal(*argv):
        with pytest.raises(redis.ResponseError) as raised:
            evaluate("push", *argv)
        return str(raised.value).split()[0]

    assert refusal(2, 60_000, "", 0, "[]") == "ECHOMQ_UNREGISTERED"
    evaluate("register", "default", evaluate("number", "default"))
    assert len(evaluate("push", 2, 60_000, "", 0, "[]", "[]").split()) == 2
    assert refusal(1, 60_000, "", 0, "[]") == "ECHOMQ_SUPERSEDED"
    assert refusal(2, 60_000, "", 0, "[][]") == "ECHOMQ_SUPERSEDED"
    assert refusal("a" * 16 + "b" * 16, 60_000, "", 0, "[]") == "ECHOMQ_SUPERSEDED"
    assert refusal(3, 60_000, "", "soon", "[]") == "ECHOMQ_ARGUMENTS"
    server.call("HSET", f"{prefix}:{{default}}:meta", "format", 99)
    assert refusal(3, 60_000, "", 0, "[]") == "ECHOMQ_FORMAT"


def test_the_enqueue_script_takes_options(app, evaluate, prefix):
    evaluate("register", "default", evaluate("number", "default"))
    options = {"keep": 60, "delay": 3_600_000_000, "priority": 5, "group": "g", "unique": "echo k"}
    request = msgpack.packb([f"{prefix}:events:0", 0, [[options, 2]]])
    ids, unusual = msgpack.unpackb(evaluate("enqueue", 1, 60_000, "", request, *['["echo"]'] * 2))
    id, same = ids.split()
    assert (same, unusual) == (id, [1, "duplicate"])
    job = app.queue().get(id)
    assert (job.state, job.keep, job.priority, job.group) == ("scheduled", 60, 5, "g")
    assert app.tasks["echo"].using(unique="k").enqueue(0).id == id


def test_a_number_repeats_a_run_in_a_call_of_1000_payloads(app, evaluate, prefix):
    evaluate("register", "default", evaluate("number", "default"))
    runs = [[{"group": "a"}, 1], [{"group": "b", "cost": 2}, 1], *[1, 2] * 499]
    request = msgpack.packb([f"{prefix}:events:0", 0, runs])
    reply = evaluate("enqueue", 1, 60_000, "", request, *['["echo"]'] * 1000)
    ids = msgpack.unpackb(reply)[0].split()
    jobs = {job.id: job for job in app.queue().jobs("pending", limit=1000)}
    assert [(jobs[id].group, jobs[id].cost) for id in ids] == [("a", 1), ("b", 2)] * 500


@pytest.mark.parametrize("position", [0, 2, 3, "1"])
def test_a_number_that_is_no_run_is_refused_with_nothing_written(app, evaluate, prefix, position):
    evaluate("register", "default", evaluate("number", "default"))
    request = msgpack.packb([f"{prefix}:events:0", 0, [[{}, 1], position]])
    with pytest.raises(redis.ResponseError, match=r"^ECHOMQ_ARGUMENTS .*position of a run"):
        evaluate("enqueue", 1, 60_000, "", request, "[]", "[]")
    assert not any(app.queue().counts())


@pytest.fixture
def enqueue(evaluate, prefix):
    """Sends one `echo` for each set of options, and gives the ids."""
    evaluate("register", "default", evaluate("number", "default"))
    tokens = ["0" * 16, "1" * 16]

    def enqueue(*options):
        request = [f"{prefix}:events:0", 0, [[{"keep": 60, **each}, 1] for each in options]]
        packed = msgpack.packb(request, unicode_errors="surrogateescape")
        payloads = ['["echo", [1]]'] * len(options)
        reply = evaluate("enqueue", "".join(tokens), 60_000, "", packed, *payloads)
        tokens[:] = tokens[1], os.urandom(8).hex()
        return msgpack.unpackb(reply)[0].split()

    return enqueue


def test_a_job_gets_its_tasks_limiters_and_keeps_those_that_it_was_given(url, enqueue):
    with App(url) as app:
        api, tenant = app.limiter("api", rate="1000/h"), app.limiter("tenant", rate="10/h")
        app.task(lambda value: value, name="echo", retries=0, limits=api.using(cost=7))
        own = {"needs": 'api tenant\n[null,"acme"]', "costs": "500 1"}
        ids = enqueue({}, own, {"needs": "tenant"}, {"needs": 'tenant api\n[ "\\u00e9\\t☃",null ]'})
        Worker(app).run(burst=True)
        assert [app.handle(id).result(0) for id in ids] == [1] * 4
        assert api.status().used == {"1000/h": 7 + 500 + 7 + 1}
        assert [tenant.using(key=key).status().used["10/h"] for key in ("acme", "é\t☃")] == [1, 1]


def test_jobs_that_are_put_back_for_another_limiter_do_not_pay_twice(url, enqueue):
    async def echo(value):
        return value

    with App(url) as app:
        api, tenant = app.limiter("api", rate="1000/h"), app.limiter("tenant", rate="1000/h")
        app.task(echo, name="echo", limits=api)
        enqueue(*[{"needs": "tenant"}] * 100)
        Worker(app).run(burst=True)
        assert api.status().used == {"1000/h": 100}
        # A report that comes between a job's start and its check counts that job.
        assert 100 <= tenant.status().used["1000/h"] < 200


def test_malformed_needs_are_refused_with_nothing_written(enqueue, server, prefix):
    names = ["", " ", "a  b", "a ", "a a", "a\tb", "a,b", "a" * 257, "a\udcff", 5, ["a"], True]
    names += [" ".join("abcdefghi"), "\n[]"]
    keys = ["", "[", "[]", '"k"', '{"1":"k"}', '["k","k"]', '[""]', "[1]", '[["k"]]', '["k"]x']
    keys += ['["\t"]', '["k"]\n', '["\\ud800"]', '["\\udc00"]', json.dumps(["k" * 257])]
    keys += ['["\udcc3"]', '["\udced\udca0\udc80"]', '["\udcc0\udc80"]', '["\udce2é\udc80"]']
    costs = ["", "0", "-1", "1.5", "1 1", "1e3", "x", " 1", str(10**12 + 1), 2, [2]]
    malformed = [{"needs": each} for each in (*names, *(f"a\n{text}" for text in keys))]
    malformed += [{"needs": "a", "costs": each} for each in costs] + [{"costs": "2"}]
    for options in malformed:
        with pytest.raises(redis.ResponseError, match=r"^ECHOMQ_ARGUMENTS .*(needs|costs)"):
            enqueue({}, options)
    assert server.call("KEYS", f"{prefix}:{{default}}:*") == [f"{prefix}:{{default}}:meta".encode()]
    assert server.call("HGET", f"{prefix}:{{default}}:meta", "format") == b"1"


def test_the_largest_needs_that_python_writes_are_accepted(enqueue):
    keys = [None, "k" * MAX_NAME, "\0\n\x7f", "é" * (MAX_NAME // 2), '"\\', "😀\U0010ffff", " "]
    names = ["n" * MAX_NAME, "._:-/@+=", "नाम", *map(str, range(MAX_NEEDS - 3))]
    needs, costs = write_needs(map(Need, names, itertools.cycle(keys), [MAX_COUNT] * MAX_NEEDS))
    assert len(enqueue({"needs": needs, "costs": costs})) == 1
