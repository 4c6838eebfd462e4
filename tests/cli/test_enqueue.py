import json
import re
import subprocess
from datetime import UTC, datetime

import pytest

from tools.servers import Server


def sent(queue):
    return [json.loads(job.payload)[1:] for job in queue.jobs("pending")]


def test_words_are_json_arguments_and_the_id_is_printed(cli, queue):
    id = cli("""enqueue t -1 '"a=b"' '[1, 2]' to='{"x": null}' --priority 4 -g acme""").stdout
    assert sent(queue) == [[[-1, "a=b", [1, 2]], {"to": {"x": None}}]]
    job = queue.get(id.strip())
    assert (job.priority, job.group, job.keep) == (4, "acme", 86_400)


def test_a_time_and_a_unique_key_apply(cli, queue):
    first = cli.json("enqueue t --at 2100-01-31T09:00+01:00 --expires 2101-01-01T00:00Z --unique k")
    assert queue.get(first["id"]).since == datetime(2100, 1, 31, 8, tzinfo=UTC)
    assert cli.json("enqueue t --unique k") == {**first, "admission": "duplicate"}


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("hello", "text needs its quotes"),
        ("NaN", "not a finite number"),
        ("a=1 a=2", "given twice"),
        ("--dealy 5", "no option '--dealy'"),
        ("--delay nan", "delay must be"),
        ("--keep 0 --wait", "no result to wait for"),
        ("1 --file -", "no other arguments"),
    ],
)
def test_bad_words_write_nothing(cli, app, line, cause):
    assert cause in cli(f"enqueue t {line}", code=2).stderr
    assert app.bus.queue_names() == []


@pytest.mark.parametrize(
    "saved",
    [
        '[1, "é\u2028"]\n{"b": 2}\n',
        '\ufeff[1, "é\u2028"]\r\n\r\n  \t\r\n{"b": 2}',
        '\n [1, "é\u2028"] \r{"b": 2}\r',
    ],
)
def test_lines_are_read_as_people_save_them(cli, queue, saved, tmp_path):
    (file := tmp_path / "jobs.jsonl").write_bytes(saved.encode())
    assert "Enqueued 2 jobs." in cli("enqueue t --file", str(file)).stderr
    assert len(cli.json("enqueue t --file -", input=saved.encode())) == 2
    assert sent(queue) == [[[1, "é\u2028"], {}], [[], {"b": 2}]] * 2


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        (b"[1,", "line 3 is not JSON: expecting value at column 4"),
        (b"7", "line 3 must be an array"),
        (b'["\xe9"]', "line 3 is not UTF-8"),
        (b"[1e999]", "line 3 is not JSON: '1e999' is not a finite number"),
        (b'{"a": 1, "a": 2}', "line 3 is not JSON: the key 'a' is there twice"),
        (b"[" * 200 + b"]" * 200, "line 3: the arguments nest deeper"),
    ],
)
def test_a_bad_line_is_named_before_anything_is_written(cli, app, line, cause):
    assert cause in cli("enqueue t -f -", input=b"[1]\n\n" + line + b"\n[2]", code=2).stderr
    assert app.bus.queue_names() == []


def test_a_server_that_fills_up_names_the_line_to_go_on_from(cli):
    lines = "\n" + f'["{"x" * 100_000}"]\n' * 100
    with Server("--maxmemory", "6mb") as server:
        error = cli("enqueue t -f - --url", server.url, input=lines, code=3).stderr
        [stats] = cli.json("stats --url", server.url)
    stop = re.search(r"stopped at line (\d+); no line from there on was written", error)
    assert 2 < int(stop[1]) == stats["counts"]["pending"] + 2


def test_with_the_app_lines_are_checked_and_the_tasks_options_apply(cli, app):
    def run(lines):
        pipes = dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.PIPE)
        return cli.start("enqueue weekday -f - --app sample_app:app", **pipes).communicate(lines)

    assert b"line 2: weekday: argument 'day'" in run(b'["2030-01-01"]\n["soon"]')[1]
    assert app.bus.queue_names() == []
    id = run(b'["2030-01-01"]')[0].decode().strip()
    assert app.queue("dates").get(id).priority == 3


def test_waiting_gives_results_failures_and_timeouts_their_own_codes(cli):
    assert "no worker is serving" in cli("enqueue weekday --timeout 0.05", code=4).stderr
    cli.start("worker sample_app:app --log-level critical")
    line = "enqueue weekday -q dates --timeout 60"
    assert cli(line, '"2030-01-01"').stdout == '{"name": "Tuesday"}\n'
    good, bad = cli.json(f"{line} -f -", input='["2030-01-02"]\n["soon"]', code=1)
    assert good["result"] == {"name": "Wednesday"}
    assert "argument 'day'" in bad["error"]


def test_a_cap_is_set_shown_and_enforced(cli, queue):
    cli("enqueue t -g a")
    assert "at most 1 pending" in cli("limit default --max-pending 1").stdout
    cli("limit default --each-group --max-pending 1")
    refused = cli("enqueue t --wait-for-room 0.01", code=1)
    assert "the queue 'default' is full" in refused.stderr
    shown = cli("stats").stdout
    assert "enqueues are refused" in shown
    assert "1 full group" in shown
    assert 'echomq_full{queue="default"} 1' in cli("metrics --once").stdout
    cli("limit default --max-pending none")
    cli("enqueue t")
